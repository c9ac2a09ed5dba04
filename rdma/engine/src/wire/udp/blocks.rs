//! The blocks of queue pair numbers that an endpoint has, which no other on the host has.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;

use rustix::rand::{GetRandomFlags, getrandom};

use super::group::name;
use super::group::steering::{BLOCK_BITS, BLOCKS};
use crate::{Error, ErrorKind};

/// A block is held by an abstract socket of its name, which the kernel frees with the process.
#[derive(Default)]
pub(super) struct Blocks(Vec<(u32, UnixDatagram)>);

impl Blocks {
    /// Whether `count` numbers leave the blocks half empty, so that a random one is soon found free.
    pub fn hold(&self, count: usize) -> bool {
        count < self.0.len() << (BLOCK_BITS - 1)
    }

    /// Takes a random free block. The first and the last have numbers that are reserved.
    pub fn grow(&mut self) -> Result<u32, Error> {
        let mut random = [0; 4];
        getrandom(&mut random, GetRandomFlags::empty()).map_err(io::Error::from)?;
        let start = u32::from_ne_bytes(random) % BLOCKS;
        for block in (start..BLOCKS - 1).chain(0..start).filter(|&block| block > 0) {
            let name = name(format_args!("block/{block}"))?;
            match UnixDatagram::bind_addr(&name) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                socket => {
                    self.0.push((block, socket?));
                    return Ok(block);
                }
            }
        }
        let message = "this host has no queue pair numbers left for `udp`: close some endpoints";
        Err(Error::new(ErrorKind::Exhausted, message))
    }

    /// Forgets the latest block.
    pub fn shrink(&mut self) {
        self.0.pop();
    }

    /// A number in one of the blocks, chosen by the bits of `random`.
    pub fn number(&self, random: u32) -> u32 {
        let (block, _) = self.0[(random >> BLOCK_BITS) as usize % self.0.len()];
        (block << BLOCK_BITS) | (random % (1 << BLOCK_BITS))
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|&(block, _)| block)
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|(_, socket)| socket.as_fd())
    }
}
