//! A group's shared files: who its members are, what each has claimed, and their connections.
//!
//! Every change is one write of one small record, so a member may be killed at any moment.

use std::fs::{File, TryLockError};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use enara_rdma_proto::cm::Established;
use enara_rdma_proto::wire::gid;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// How long another member may hold the lock. It takes a stopped process to get near that.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The connections in one page of their file.
pub const PAGE: usize = 1024;

/// The kinds of [`Claim`]. One of kind 0 is free.
pub const MEMBER: u32 = 1;
pub const SOCKET: u32 = 2;
pub const KEY: u32 = 3;
pub const CONNECTIONS: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Claim {
    pub member: u64,
    pub kind: u32,
    /// The member's place in the order of joining, a socket's index, a steering key or a page's number.
    pub value: u32,
}

/// A connection that another member ends if its owner is killed. One with id 0 is free.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Connection {
    peer: [u8; 16],
    ids: [u32; 4],
}

pub struct Registry {
    /// Our own open file description of the claims, whose lock is ours alone.
    claims: File,
    connections: File,
}

impl Registry {
    pub fn open(claims: &OwnedFd, connections: &OwnedFd) -> io::Result<Self> {
        let path = format!("/proc/thread-self/fd/{}", claims.as_raw_fd());
        let claims = File::options().read(true).write(true).open(path)?;
        Ok(Self { claims, connections: connections.try_clone()?.into() })
    }

    /// Keeps the other members out, and reads the claims.
    pub fn lock(&mut self) -> io::Result<Locked<'_>> {
        let start = Instant::now();
        loop {
            match self.claims.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                    let pause = start.elapsed() / 4;
                    std::thread::sleep(
                        pause.clamp(Duration::from_micros(50), Duration::from_millis(20)),
                    );
                }
                Err(TryLockError::WouldBlock) => return Err(io::ErrorKind::TimedOut.into()),
                locked => break locked?,
            }
        }
        let mut locked = Locked { registry: self, claims: Vec::new() };
        let count = self.claims.metadata()?.len() as usize / size_of::<Claim>();
        locked.claims.resize(count, Claim::new_zeroed());
        self.claims.read_exact_at(locked.claims.as_mut_bytes(), 0)?;
        Ok(locked)
    }

    /// Writes or clears a slot of a page that we have claimed, which needs no lock.
    pub fn set_connection(
        &self,
        slot: usize,
        connection: Option<(IpAddr, Established)>,
    ) -> io::Result<()> {
        let record = connection.map_or_else(Connection::new_zeroed, |(peer, it)| Connection {
            peer: gid(peer),
            ids: [it.id, it.peer_id, it.peer_qp, 0],
        });
        self.connections.write_all_at(record.as_bytes(), (slot * size_of::<Connection>()) as u64)
    }
}

impl AsFd for Registry {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.claims.as_fd()
    }
}

pub struct Locked<'a> {
    registry: &'a Registry,
    claims: Vec<Claim>,
}

impl Locked<'_> {
    pub fn all(&self, kind: u32) -> impl Iterator<Item = Claim> + Clone {
        self.claims.iter().copied().filter(move |claim| claim.kind == kind)
    }

    /// The lowest value of a kind that nobody has.
    pub fn lowest_free(&self, kind: u32) -> u32 {
        let mut taken: Vec<_> = self.all(kind).map(|claim| claim.value).collect();
        taken.sort_unstable();
        (0..).zip(&taken).take_while(|(nth, value)| nth == *value).count() as u32
    }

    pub fn insert(&mut self, claim: Claim) -> io::Result<()> {
        let free = self.claims.iter().position(|it| it.kind == 0).unwrap_or(self.claims.len());
        self.claims.resize(self.claims.len().max(free + 1), claim);
        self.write(free, claim)
    }

    /// Returns whether any claim matched.
    pub fn remove(&mut self, matches: impl Fn(Claim) -> bool) -> io::Result<bool> {
        let is_match = |&at: &usize| self.claims[at].kind != 0 && matches(self.claims[at]);
        let found: Vec<_> = (0..self.claims.len()).filter(is_match).collect();
        found.iter().try_for_each(|&at| self.write(at, Claim::new_zeroed()))?;
        Ok(!found.is_empty())
    }

    /// The connections in a page, each with its peer.
    pub fn connections(
        &self,
        page: u32,
    ) -> io::Result<impl Iterator<Item = (IpAddr, Established)> + use<>> {
        let mut records = vec![Connection::new_zeroed(); PAGE];
        self.registry.connections.read_at(records.as_mut_bytes(), page_offset(page))?;
        Ok(records.into_iter().filter(|it| it.ids[0] != 0).map(|Connection { peer, ids }| {
            let [id, peer_id, peer_qp, _] = ids;
            (Ipv6Addr::from(peer).to_canonical(), Established { id, peer_id, peer_qp })
        }))
    }

    pub fn clear_page(&self, page: u32) -> io::Result<()> {
        let zeros = vec![Connection::new_zeroed(); PAGE];
        self.registry.connections.write_all_at(zeros.as_bytes(), page_offset(page))
    }

    fn write(&mut self, at: usize, claim: Claim) -> io::Result<()> {
        self.claims[at] = claim;
        self.registry.claims.write_all_at(claim.as_bytes(), (at * size_of::<Claim>()) as u64)
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let _ = self.registry.claims.unlock();
    }
}

fn page_offset(page: u32) -> u64 {
    u64::from(page) * (PAGE * size_of::<Connection>()) as u64
}
