//! `enara rss`

use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU32;

use enara::rss::{self, Key};
use serde::Serialize;

use crate::failure::Failure;
use crate::output::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The sender of the packet
    #[arg(long, value_name = "IP:PORT", value_parser = endpoint)]
    from: SocketAddr,

    /// Its receiver, whose device computes the hash
    #[arg(long, value_name = "IP:PORT", value_parser = endpoint)]
    to: SocketAddr,

    /// 40 bytes, with or without the colons of `ethtool -x` [default: a port's default key]
    #[arg(long, value_name = "HEX", value_parser = key)]
    key: Option<Key>,

    /// Which driver gave the key to the device
    #[arg(long, alias = "flavor", default_value = "standard", ignore_case = true)]
    flavour: Flavour,

    /// The number of entries in the device's table
    #[arg(long, value_name = "ENTRIES", default_value = "128")]
    table_size: NonZeroU32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Flavour {
    /// Ordinary Toeplitz: enara, DPDK and FreeBSD
    #[value(aliases = ["dpdk", "freebsd"])]
    Standard,
    /// Linux and Windows
    #[value(alias = "windows")]
    Linux,
    /// Linux's driver 2.2.11 to 2.6, until a key is set
    LinuxOld,
    /// A device whose key cannot be set; --key has no effect
    Fixed,
}

#[derive(Serialize)]
pub struct Hashed {
    hash: u32,
    entry: u32,
}

pub fn run(args: &Args) -> Result<Hashed, Failure> {
    let flavour = match args.flavour {
        Flavour::Standard => rss::Flavour::Standard,
        Flavour::Linux => rss::Flavour::Linux,
        Flavour::LinuxOld => rss::Flavour::LinuxOld,
        Flavour::Fixed => rss::Flavour::Fixed,
    };
    match flavour.hash(&args.key.unwrap_or(rss::DEFAULT_KEY), args.from, args.to) {
        Ok(hash) => Ok(Hashed { hash, entry: hash % args.table_size }),
        Err(mistake @ rss::Unpredictable::MixedFamilies) => Err(Failure::usage(mistake)),
        Err(unknown) => Err(unknown.into()),
    }
}

fn endpoint(text: &str) -> Result<SocketAddr, &'static str> {
    text.trim().parse().map_err(|_| "write it like 192.0.2.1:7000 or [2001:db8::1]:7000")
}

fn key(text: &str) -> Result<Key, String> {
    let text = text.to_lowercase();
    let groups = text.split(|it: char| it.is_whitespace() || ":,-".contains(it));
    let digits: String = groups.map(|it| it.strip_prefix("0x").unwrap_or(it)).collect();
    let mut key = rss::DEFAULT_KEY;
    match digits.chars().find(|it| !it.is_ascii_hexdigit()) {
        Some(other) => Err(format!("{other:?} is not a hexadecimal digit")),
        None => hex::decode_to_slice(&digits, &mut key)
            .map(|()| key)
            .map_err(|_| format!("a key has 80 hexadecimal digits, not {}", digits.len())),
    }
}

impl Report for Hashed {}

impl fmt::Display for Hashed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "hash {:#010x}, table entry {}", self.hash, self.entry)
    }
}
