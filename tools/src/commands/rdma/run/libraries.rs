//! The libraries that a program is given: ours, and a stub in place of each of rdma-core's.
//!
//! All are preloaded. The loader then finds each soname loaded already, whatever RPATH the program
//! has, and so does `dlopen`.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use enara_base::files::{Content, generate};

use super::elf::Stub;
use crate::failure::Failure;

const LIBRARY: &str = "libenara_verbs.so";
const EMBEDDED: &[u8] = enara_embed::shared_library!(enara_verbs);

/// Each line has a symbol version, and then functions that have it.
const VERBS: &str = include_str!("libibverbs.txt");
const RDMA_CM: &str = include_str!("librdmacm.txt");

/// A soname, its functions, and the prefixes of its versions. Programs link to vendors' libraries, whose
/// real ones would need the real libibverbs.
const STUBS: [(&str, &str, &[&str]); 10] = [
    ("libibverbs.so.1", VERBS, &["IBVERBS_1.", "IBVERBS_PRIVATE_"]),
    ("libibverbs.so", VERBS, &["IBVERBS_1."]),
    ("librdmacm.so.1", RDMA_CM, &["RDMACM_1."]),
    ("librdmacm.so", RDMA_CM, &["RDMACM_1."]),
    ("libefa.so.1", "", &["EFA_1."]),
    ("libhns.so.1", "", &["HNS_1."]),
    ("libionic.so.1", "", &["IONIC_1."]),
    ("libmana.so.1", "", &["MANA_1."]),
    ("libmlx4.so.1", "", &["MLX4_1."]),
    ("libmlx5.so.1", "", &["MLX5_1.", "MLX5_1.25."]),
];

/// What follows each prefix. Versions to come are there too, so a newer program loads unless it needs
/// a newer function.
const VERSION_NUMBERS: RangeInclusive<u32> = 0..=99;

/// Their paths, in the order of loading. `given` is a library to use in place of the embedded one.
pub fn unpack(given: Option<&Path>) -> Result<Vec<PathBuf>, Failure> {
    let mut files = vec![(LIBRARY.to_owned(), library(given)?)];
    for (soname, table, prefixes) in STUBS {
        files.push((soname.to_owned(), Content::Bytes(stub(soname, table, prefixes)?)));
    }
    let folder = generate(&files).map_err(|error| {
        Failure::new(format!(
            "cannot unpack the verbs library ({error}): name another folder in TMPDIR"
        ))
    })?;
    Ok(files.iter().map(|(name, _)| folder.join(name)).collect())
}

fn library(given: Option<&Path>) -> Result<Content, Failure> {
    let Some(given) = given else {
        return match EMBEDDED {
            [] => Err(Failure::new(format!(
                "this enara was built for a target that has no shared libraries: name a {LIBRARY} with --library"
            ))),
            bytes => Ok(Content::Bytes(bytes.into())),
        };
    };
    let found = [given.join(LIBRARY), given.into()].into_iter().find(|it| it.is_file());
    let found = found.ok_or_else(|| {
        Failure::new(format!(
            "there is no {LIBRARY} at {}: leave out --library to use the one that is built in",
            given.display()
        ))
    })?;
    Ok(Content::Link(std::path::absolute(found)?))
}

fn stub(soname: &str, table: &str, prefixes: &[&str]) -> Result<Vec<u8>, Failure> {
    let numbered = |prefix| VERSION_NUMBERS.map(move |number| format!("{prefix}{number}"));
    let versions: Vec<_> = prefixes.iter().flat_map(numbered).collect();
    let mut functions = Vec::new();
    for (version, names) in table.lines().filter_map(|line| line.split_once(' ')) {
        let index = versions.iter().position(|it| it == version).expect("it has a prefix's form");
        functions.extend(names.split(' ').map(|name| (name, index)));
    }
    let target = format!("$ORIGIN/{LIBRARY}");
    Ok(Stub { soname, target: &target, versions: &versions, functions: &functions }.write()?)
}
