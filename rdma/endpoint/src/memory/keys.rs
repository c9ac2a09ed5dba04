//! The table of keys. Every remote access goes through [`Keys::open`].

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use enara_rdma_proto::wire::Remote;
use rand_chacha::rand_core::Rng;
use rustc_hash::FxHashMap;

use super::region::Grant;
use super::words::Words;
use super::{Buffer, Exposure, Frozen, Region, Rights};
use crate::{Domain, RemoteRegion};

/// What a key opens.
pub(crate) enum Memory {
    Live(Arc<Words>),
    Frozen(Frozen),
}

struct Entry {
    memory: Memory,
    address: u64,
    len: u64,
    domain: Domain,
    rights: Rights,
}

pub(crate) struct Keys {
    /// We choose the keys at random, so a fast hash is safe.
    entries: FxHashMap<u32, Entry>,
    dropped: (Sender<u32>, Receiver<u32>),
}

impl Keys {
    pub fn new() -> Self {
        Self { entries: FxHashMap::default(), dropped: channel() }
    }

    pub fn register(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        buffer: Buffer,
        rights: Rights,
    ) -> Region {
        let words = Arc::new(Words::new(buffer));
        Region {
            grant: self.insert(random, domain, words.len(), Memory::Live(words.clone()), rights),
            words,
        }
    }

    pub fn expose(&mut self, random: &mut impl Rng, domain: Domain, frozen: Frozen) -> Exposure {
        Exposure(self.insert(random, domain, frozen.len(), Memory::Frozen(frozen), Rights::READ))
    }

    /// Kills the region's key and returns its buffer, if it is in this table.
    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Region> {
        let key = region.remote().key;
        if !matches!(self.entries.get(&key), Some(Entry { memory: Memory::Live(words), .. }) if Arc::ptr_eq(words, &region.words))
        {
            return Err(region);
        }
        self.entries.remove(&key);
        let Region { words, mut grant } = region;
        grant.dropped = None;
        Arc::try_unwrap(words).map(Words::into_buffer).map_err(|words| Region { words, grant })
    }

    /// Kills a key whose handle has been dropped, if there is one, and returns its memory.
    #[inline]
    pub fn reap(&mut self) -> Option<Memory> {
        let key = self.dropped.1.try_recv().ok()?;
        self.entries.remove(&key).map(|entry| entry.memory)
    }

    /// The memory and the offset in it, if the key, domain, rights and bounds all allow the access.
    #[inline]
    pub fn open(&self, domain: Domain, remote: Remote, needed: Rights) -> Option<(&Memory, usize)> {
        let entry = self
            .entries
            .get(&remote.key)
            .filter(|entry| entry.domain == domain && entry.rights.contains(needed))?;
        let offset = remote.address.checked_sub(entry.address)?;
        (offset.checked_add(remote.len.into())? <= entry.len)
            .then_some((&entry.memory, offset as usize))
    }

    /// Takes every right from a key, if the peer may. The key stays reserved until its handle goes.
    pub fn invalidate(&mut self, domain: Domain, key: u32) -> bool {
        let entry = self
            .entries
            .get_mut(&key)
            .filter(|entry| entry.domain == domain && entry.rights.contains(Rights::INVALIDATE));
        entry.map(|entry| entry.rights = Rights::empty()).is_some()
    }

    fn insert(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        len: usize,
        memory: Memory,
        rights: Rights,
    ) -> Grant {
        let key = loop {
            let key = random.next_u32();
            if key != 0 && !self.entries.contains_key(&key) {
                break key;
            }
        };
        // A made-up address is one more thing to guess, and says nothing of our own address space.
        let (address, len) = (random.next_u64() >> 2 & !0xfff, len as u64);
        self.entries.insert(key, Entry { memory, address, len, domain, rights });
        Grant {
            remote: RemoteRegion::new(address, len, key),
            dropped: Some(self.dropped.0.clone()),
        }
    }
}
