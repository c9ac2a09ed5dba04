//! Embeds a dependency's shared library in a program, since `cargo install` installs only programs.
//!
//! Cargo builds every crate type of a dependency, but tells rustc only of the rlib. The shared
//! library lies beside that. Artifact dependencies will replace this once they are stable.

use std::path::{Path, PathBuf};
use std::{env, fs};

use proc_macro::{Literal, TokenStream, TokenTree};

/// The shared library of the named crate, as a byte string. It is empty if the build makes none, as
/// in `cargo check` or for a static target.
#[proc_macro]
pub fn shared_library(name: TokenStream) -> TokenStream {
    let library = rlib(&name.to_string()).and_then(|rlib| fs::read(rlib.with_extension("so")).ok());
    let bytes = library.and_then(strip).unwrap_or_default();
    TokenTree::from(Literal::byte_string(&bytes)).into()
}

/// A macro runs inside rustc, so it sees `--extern NAME=PATH`.
fn rlib(name: &str) -> Option<PathBuf> {
    env::args_os().find_map(|argument| {
        let path = Path::new(argument.to_str()?.strip_prefix(name)?.strip_prefix('=')?);
        (path.extension()? == "rlib").then(|| path.to_owned())
    })
}

/// Cuts a 64-bit little-endian ELF file off after its last segment, which drops its section table.
fn strip(mut elf: Vec<u8>) -> Option<Vec<u8>> {
    const E_PHOFF: usize = 32;
    const E_SHOFF: usize = 40;
    const E_PHNUM: usize = 56;
    const E_SHNUM: usize = 60;
    const PHDR_SIZE: usize = 56;
    const P_OFFSET: usize = 8;
    const P_FILESZ: usize = 32;

    let word = |at: usize| Some(u64::from_le_bytes(*elf.get(at..)?.first_chunk()?) as usize);
    let (table, count) = (word(E_PHOFF)?, word(E_PHNUM)? as u16);
    let mut segments = (0..count.into()).map(|nth: usize| table + nth * PHDR_SIZE);
    let end = segments
        .try_fold(0, |end, at| Some((word(at + P_OFFSET)? + word(at + P_FILESZ)?).max(end)))?;
    elf[E_SHOFF..][..8].fill(0);
    elf[E_SHNUM..][..4].fill(0); // And `e_shstrndx`.
    elf.truncate(end);
    Some(elf)
}
