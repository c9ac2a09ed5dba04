//! The table of keys. Every remote access goes through [`Keys::open`].

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use enara_rdma_proto::wire::Remote;
use rand_chacha::rand_core::Rng;
use rustc_hash::FxHashMap;

use super::region::Grant;
use super::words::Words;
use super::{Buffer, DeviceKey, Exposure, Frozen, Piece, Region, Rights};
use crate::{Domain, Refusal, Refused, RemoteRegion};

/// What a key opens.
#[derive(Clone)]
pub(crate) enum Memory {
    Live(Arc<Words>),
    Frozen(Frozen),
}

impl Memory {
    pub fn piece(&self) -> Piece<'_> {
        match self {
            Self::Live(words) => words.piece(),
            Self::Frozen(frozen) => frozen.piece(),
        }
    }
}

struct Entry {
    memory: Memory,
    address: u64,
    len: u64,
    domain: Domain,
    rights: Rights,
    device: Option<DeviceKey>,
}

pub(crate) struct Keys {
    /// We or a card choose the keys, so a fast hash is safe.
    entries: FxHashMap<u32, Entry>,
    dropped: (Sender<u32>, Receiver<u32>),
}

impl Keys {
    pub fn new() -> Self {
        Self { entries: FxHashMap::default(), dropped: channel() }
    }

    /// `device` asks a card for its key to the memory, if there is a card.
    pub fn register(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        buffer: Buffer,
        rights: Rights,
        device: impl FnMut(&Memory) -> Result<Option<DeviceKey>, Refusal>,
    ) -> Result<Region, Refused> {
        let words = Arc::new(Words::new(buffer));
        match self.insert(random, domain, Memory::Live(words.clone()), rights, device) {
            Ok(grant) => Ok(Region { grant, words }),
            Err(reason) => {
                let buffer = Arc::into_inner(words).map(Words::into_buffer);
                Err(Refused { reason, payload: buffer.map(Into::into).unwrap_or_default() })
            }
        }
    }

    pub fn expose(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        frozen: Frozen,
        device: impl FnMut(&Memory) -> Result<Option<DeviceKey>, Refusal>,
    ) -> Result<Exposure, Refused> {
        self.insert(random, domain, Memory::Frozen(frozen.clone()), Rights::READ, device)
            .map(Exposure)
            .map_err(|reason| Refused { reason, payload: frozen.into() })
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
        grant.device.iter().for_each(DeviceKey::kill);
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
        let Some(entry) = entry else { return false };
        entry.rights = Rights::empty();
        entry.device.iter().for_each(DeviceKey::kill);
        true
    }

    /// A card's key and address go in the table, so that one [`RemoteRegion`] serves over TCP too.
    fn insert(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        memory: Memory,
        rights: Rights,
        mut device: impl FnMut(&Memory) -> Result<Option<DeviceKey>, Refusal>,
    ) -> Result<Grant, Refusal> {
        // A card may reuse a key that is dead but still reserved here. Holding it gets us another.
        let mut taken = Vec::new();
        let (key, device) = loop {
            let device = device(&memory)?;
            let key = device.as_ref().map_or_else(|| random.next_u32(), |device| device.key);
            if key != 0 && !self.entries.contains_key(&key) {
                break (key, device);
            }
            taken.extend(device);
        };
        let Piece { address, len, .. } = memory.piece();
        // A made-up address is one more thing to guess, and says nothing of our own address space.
        let address = if device.is_some() { address } else { random.next_u64() >> 2 & !0xfff };
        let len = len as u64;
        let entry = Entry { memory, address, len, domain, rights, device: device.clone() };
        self.entries.insert(key, entry);
        let dropped = Some(self.dropped.0.clone());
        Ok(Grant { remote: RemoteRegion::new(address, len, key), dropped, device })
    }
}
