//! Prints a C file that compiles only if the system's headers agree with this crate.

use enara_rdma_abi::{Fact, HEADERS, facts};

fn main() {
    for header in ["stddef.h"].iter().chain(HEADERS) {
        println!("#include <{header}>");
    }
    for Fact { expression, value } in facts() {
        println!("_Static_assert({expression} == {value}, \"{expression} is {value} in Rust\");");
    }
}
