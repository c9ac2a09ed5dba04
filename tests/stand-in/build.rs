//! Has the tests look for libraries first in a folder where they put the stand-in, under both names.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The loader gives up on a folder that is not there when the program starts.
    let folder = std::env::var("OUT_DIR").expect("cargo sets it");
    println!("cargo::rustc-link-arg-tests=-Wl,-rpath,{folder}");
}
