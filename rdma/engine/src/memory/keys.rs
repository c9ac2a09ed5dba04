//! The table of keys. Every remote access goes through [`Keys::open`].

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{Receiver, Sender, channel};

use enara_rdma_abi::ibv_sge;
use enara_rdma_proto::iwarp::SINK_STAG;
use enara_rdma_proto::wire::Remote;
use rand_chacha::rand_core::Rng;
use rustc_hash::FxHashMap;

use super::memory_windows::{MemoryWindows, MwBind, MwType, SharedWindows};
use super::region::Grant;
use super::window::Window;
use super::words::Words;
use super::{
    Buffer, DeviceKey, Exposure, Extent, External, Frozen, Loan, Payload, Piece, Region, Rights,
};
use crate::{Domain, Error, Qp, RemoteRegion};

/// The memory behind a key.
#[derive(Clone)]
pub(crate) enum Memory {
    Live(Arc<Words>),
    Frozen(Frozen),
    External(Arc<Extent>),
}

impl Memory {
    /// Where it is, if it is the pool's.
    pub fn piece(&self) -> Option<Piece<'_>> {
        match self {
            Self::Live(words) => Some(words.piece()),
            Self::Frozen(frozen) => Some(frozen.piece()),
            Self::External(_) => None,
        }
    }

    /// Copies out a range that [`Keys::open`] allowed.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        match self {
            Self::Live(words) => _ = words.read(offset, into),
            Self::Frozen(frozen) => into.copy_from_slice(&frozen[offset..][..into.len()]),
            Self::External(extent) => extent.visit().read(offset, into),
        }
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> bool {
        match self {
            Self::Live(words) => words.write(offset, bytes),
            other => other.write_external(offset, bytes),
        }
    }

    pub fn window(&self, offset: usize, len: usize) -> Option<Window<'_>> {
        match self {
            Self::Live(words) => words.window(offset, len),
            Self::Frozen(_) => None,
            Self::External(extent) => extent.visit().window(offset, len),
        }
    }

    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        match self {
            Self::Live(words) => words.word(offset),
            Self::Frozen(_) => None,
            Self::External(extent) => extent.visit().word(offset),
        }
    }

    #[inline(never)]
    fn write_external(&self, offset: usize, bytes: &[u8]) -> bool {
        matches!(self, Self::External(extent) if extent.visit().write(offset, bytes))
    }
}

/// The attributes of a [keyed region](crate::Engine::register_memory).
#[derive(Clone, Copy, Debug)]
pub struct MrAttributes {
    /// Its protection domain.
    pub domain: Domain,
    /// The address that SGEs and peers call its first byte by.
    pub iova: u64,
    /// What peers may do.
    pub rights: Rights,
    /// Whether receives, reads and atomics may write to it.
    pub local_write: bool,
    /// Whether memory windows may be bound to it.
    pub mw_bind: bool,
}

/// The queue pair that a peer's access comes by.
pub(crate) struct Accessor {
    pub domain: Domain,
    pub qp: Qp,
}

struct Entry {
    memory: Memory,
    address: u64,
    len: u64,
    domain: Domain,
    rights: Rights,
    device: Option<DeviceKey>,
    /// Set if the key is an lkey too, to whether that allows writes.
    local_write: Option<bool>,
    mw_bind: bool,
    /// Whether peers of every domain may use it.
    is_global: bool,
}

impl Entry {
    fn external(extent: Arc<Extent>, domain: Domain, address: u64, rights: Rights) -> Self {
        let len = extent.len() as u64;
        Self {
            memory: Memory::External(extent),
            address,
            len,
            domain,
            rights,
            device: None,
            local_write: None,
            mw_bind: false,
            is_global: false,
        }
    }

    #[inline]
    fn keyed(&self) -> Option<&Arc<Extent>> {
        match &self.memory {
            Memory::External(extent) if self.local_write.is_some() => Some(extent),
            _ => None,
        }
    }
}

pub(crate) struct Keys {
    /// We or a card choose the keys, so a fast hash is safe.
    entries: FxHashMap<u32, Entry>,
    pub windows: SharedWindows,
    dropped: (Sender<u32>, Receiver<u32>),
    /// The packets by which peers have reached external memory.
    pub accesses: Arc<AtomicU64>,
}

impl Keys {
    pub fn new() -> Self {
        let (entries, windows) = Default::default();
        Self { entries, windows, dropped: channel(), accesses: Arc::default() }
    }

    /// `device` asks a card for its key to the memory, if there is a card. If that refuses,
    /// the memory comes back with its reason.
    pub fn register(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        buffer: Buffer,
        rights: Rights,
        device: impl FnMut(&Memory) -> Result<Option<DeviceKey>, Error>,
    ) -> Result<Region, (Error, Payload)> {
        let words = Arc::new(Words::new(buffer));
        match self.insert(random, domain, Memory::Live(words.clone()), rights, device) {
            Ok(grant) => Ok(Region { grant, words }),
            Err(cause) => {
                let buffer = Arc::into_inner(words).map(Words::into_buffer);
                Err((cause, buffer.map(Into::into).unwrap_or_default()))
            }
        }
    }

    pub fn expose(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        frozen: Frozen,
        device: impl FnMut(&Memory) -> Result<Option<DeviceKey>, Error>,
    ) -> Result<Exposure, (Error, Payload)> {
        self.insert(random, domain, Memory::Frozen(frozen.clone()), Rights::READ, device)
            .map(Exposure)
            .map_err(|cause| (cause, frozen.into()))
    }

    pub fn register_external(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        extent: Extent,
        rights: Rights,
    ) -> External {
        let key = self.free_key(random, None);
        // It lies as far into its page as it really does, so that aligned words are aligned.
        let address = made_up_address(random) | extent.address() & 0xfff;
        let extent = Arc::new(extent);
        let grant = self.grant(key, Entry::external(extent.clone(), domain, address, rights));
        External { extent, grant }
    }

    /// Registers memory that has no handle, under `key` if that is free.
    pub fn register_keyed(
        &mut self,
        random: &mut impl Rng,
        extent: Extent,
        attributes: MrAttributes,
        key: Option<u32>,
    ) -> u32 {
        let MrAttributes { domain, iova, rights, local_write, mw_bind } = attributes;
        let key = self.free_key(random, key);
        let entry = Entry::external(Arc::new(extent), domain, iova, rights);
        self.entries.insert(key, Entry { local_write: Some(local_write), mw_bind, ..entry });
        key
    }

    /// Each keyed region, with its key.
    pub fn keyed(&self) -> impl Iterator<Item = (u32, NonNull<[u8]>, MrAttributes)> {
        self.entries.iter().filter_map(|(&key, entry)| {
            let &Entry { domain, address: iova, rights, local_write, mw_bind, .. } = entry;
            let attributes =
                MrAttributes { domain, iova, rights, local_write: local_write?, mw_bind };
            Some((key, entry.keyed()?.memory(), attributes))
        })
    }

    /// Lets every peer read `extent` from address 0.
    pub fn publish(&mut self, key: u32, extent: Extent) {
        let entry = Entry::external(Arc::new(extent), Domain::unique(), 0, Rights::READ);
        self.entries.entry(key).or_insert(Entry { is_global: true, ..entry });
    }

    /// Withdraws a keyed region that has no windows, and returns its domain.
    pub fn deregister(&mut self, key: u32) -> Option<Domain> {
        self.entries.get(&key).filter(|_| !self.windows.are_on(key))?.keyed()?.withdraw();
        self.entries.remove(&key).map(|entry| entry.domain)
    }

    pub fn in_domains(&self, matches: impl Fn(Domain) -> bool) -> Vec<u32> {
        self.entries
            .iter()
            .filter(|(_, entry)| matches(entry.domain))
            .map(|(&key, _)| key)
            .collect()
    }

    /// Changes a keyed region in place, if it only gets other rights and stays writable.
    pub fn change_rights(&mut self, key: u32, memory: NonNull<[u8]>, new: MrAttributes) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        let is_same = entry.keyed().is_some_and(|extent| extent.is_at(memory))
            && (entry.domain, entry.address) == (new.domain, new.iova)
            && entry.local_write <= Some(new.local_write);
        if is_same {
            entry.rights = new.rights;
            entry.mw_bind = new.mw_bind;
            entry.local_write = Some(new.local_write);
        }
        is_same
    }

    /// The memory that `sges` name, if their lkeys, domain, rights and bounds are all right.
    #[inline]
    pub fn lend(&self, domain: Domain, sges: &[ibv_sge], write: bool) -> Option<Payload> {
        let lend = |sge: &ibv_sge| {
            let entry = self
                .entries
                .get(&sge.lkey)
                .filter(|entry| entry.domain == domain && entry.local_write >= Some(write))?;
            let start = sge.addr.checked_sub(entry.address)? as usize;
            Loan::new(entry.keyed()?, start..start.checked_add(sge.length as usize)?).ok()
        };
        // The lkey of an empty SGE does not matter.
        let mut filled = sges.iter().filter(|sge| sge.length > 0);
        match (filled.clone().count(), filled.clone().next()) {
            (_, None) => Some(Payload::None),
            (1, Some(only)) => lend(only).map(Payload::Loan),
            _ => filled.by_ref().map(lend).collect::<Option<_>>().map(Payload::Loans),
        }
    }

    /// Invalidates the key and puts the memory out of every loan's reach, if it is in this table.
    pub fn withdraw(&mut self, mut external: External) -> Result<(), External> {
        let key = external.remote().key;
        if !matches!(self.entries.get(&key), Some(Entry { memory: Memory::External(extent), .. }) if Arc::ptr_eq(extent, &external.extent))
        {
            return Err(external);
        }
        self.entries.remove(&key);
        external.grant.dropped = None;
        external.extent.withdraw();
        Ok(())
    }

    /// Whether every loan in `payload` is of this table's memory. Another endpoint's may be freed,
    /// or written to from another thread, at any time.
    #[inline(always)]
    pub fn vouches_for(&self, payload: &Payload) -> bool {
        payload.loans().iter().all(|loan| loan.is_of(&self.accesses))
    }

    /// Invalidates the region's key and returns its buffer, if it is in this table.
    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Region> {
        let key = region.remote().key;
        if !matches!(self.entries.get(&key), Some(Entry { memory: Memory::Live(words), .. }) if Arc::ptr_eq(words, &region.words))
        {
            return Err(region);
        }
        self.entries.remove(&key);
        let Region { words, mut grant } = region;
        grant.dropped = None;
        if let Some(device) = &grant.device {
            device.invalidate();
        }
        Arc::try_unwrap(words).map(Words::into_buffer).map_err(|words| Region { words, grant })
    }

    /// Invalidates a key whose handle has been dropped, if there is one, and returns its memory.
    #[inline]
    pub fn reap(&mut self) -> Option<Memory> {
        let key = self.dropped.1.try_recv().ok()?;
        self.entries.remove(&key).map(|entry| entry.memory)
    }

    /// The memory and the offset in it, if the key, domain, rights and bounds all allow the access.
    #[inline]
    pub fn open(&self, by: &Accessor, remote: Remote, needed: Rights) -> Option<(&Memory, usize)> {
        let Some(entry) = self.entries.get(&remote.key) else {
            return self.open_window(by, remote, needed);
        };
        if (entry.domain != by.domain && !entry.is_global) || !entry.rights.contains(needed) {
            return None;
        }
        let offset = remote.address.checked_sub(entry.address)?;
        (offset.checked_add(remote.len.into())? <= entry.len)
            .then_some((&entry.memory, offset as usize))
    }

    #[cold]
    fn open_window(
        &self,
        by: &Accessor,
        remote: Remote,
        needed: Rights,
    ) -> Option<(&Memory, usize)> {
        let bind = *self.windows.lock()?.get(by.domain, by.qp, remote.key)?;
        let region = self.entries.get(&bind.region).filter(|_| bind.rights.contains(needed))?;
        let offset =
            remote.address.checked_sub(if bind.is_zero_based { 0 } else { bind.address })?;
        (offset.checked_add(remote.len.into())? <= bind.len)
            .then(|| (&region.memory, (bind.address - region.address + offset) as usize))
    }

    /// Returns the first rkey of a new window.
    pub fn allocate_window(&mut self, random: &mut impl Rng, domain: Domain, kind: MwType) -> u32 {
        loop {
            let key = random.next_u32();
            if MemoryWindows::keys_of(key).all(|key| self.is_free(key)) {
                self.windows.insert(key, domain, kind);
                return key;
            }
        }
    }

    /// Binds a window, if it and the region allow that.
    pub fn bind(&mut self, domain: Domain, qp: Qp, bind: MwBind) -> bool {
        let changes = bind.rights.intersects(Rights::WRITE | Rights::ATOMIC);
        let fits = |region: &Entry| {
            let end =
                bind.address.checked_sub(region.address).and_then(|at| at.checked_add(bind.len));
            (region.domain, region.mw_bind) == (domain, true)
                && region.local_write >= Some(changes)
                && end.is_some_and(|end| end <= region.len)
        };
        (bind.len == 0 || self.entries.get(&bind.region).is_some_and(fits))
            && self.windows.lock().is_some_and(|mut windows| windows.bind(domain, qp, bind))
    }

    /// Takes every right from a key, if the peer may. The key stays reserved until its handle goes.
    pub fn invalidate(&mut self, &Accessor { domain, qp }: &Accessor, key: u32) -> bool {
        let entry = self
            .entries
            .get_mut(&key)
            .filter(|entry| entry.domain == domain && entry.rights.contains(Rights::INVALIDATE));
        let Some(entry) = entry else {
            return self.windows.lock().is_some_and(|mut it| it.invalidate(domain, Some(qp), key));
        };
        entry.rights = Rights::empty();
        if let Some(device) = &entry.device {
            device.invalidate();
        }
        true
    }

    /// A card's key and address go in the table, so that one [`RemoteRegion`] serves over TCP too.
    fn insert(
        &mut self,
        random: &mut impl Rng,
        domain: Domain,
        memory: Memory,
        rights: Rights,
        mut device: impl FnMut(&Memory) -> Result<Option<DeviceKey>, Error>,
    ) -> Result<Grant, Error> {
        // A card may reuse a key that is dead but still reserved here. Holding it gets us another.
        let mut taken = Vec::new();
        let (key, device) = loop {
            let device = device(&memory)?;
            let key = device.as_ref().map_or_else(|| random.next_u32(), |device| device.key);
            if self.is_free(key) {
                break (key, device);
            }
            taken.extend(device);
        };
        let (address, len) = memory.piece().map_or((0, 0), |piece| (piece.address, piece.len));
        let address = if device.is_some() { address } else { made_up_address(random) };
        Ok(self.grant(
            key,
            Entry {
                memory,
                address,
                len: len as u64,
                domain,
                rights,
                device,
                local_write: None,
                mw_bind: false,
                is_global: false,
            },
        ))
    }

    fn free_key(&self, random: &mut impl Rng, mut wanted: Option<u32>) -> u32 {
        loop {
            let key = wanted.take().unwrap_or_else(|| random.next_u32());
            if self.is_free(key) {
                return key;
            }
        }
    }

    fn is_free(&self, key: u32) -> bool {
        key > SINK_STAG && !self.entries.contains_key(&key) && !self.windows.contains(key)
    }

    fn grant(&mut self, key: u32, entry: Entry) -> Grant {
        let remote = RemoteRegion::new(entry.address, entry.len, key);
        let device = entry.device.clone();
        self.entries.insert(key, entry);
        Grant { remote, dropped: Some(self.dropped.0.clone()), device }
    }
}

/// A random base address. An attacker must guess it too, and it reveals nothing of our own.
fn made_up_address(random: &mut impl Rng) -> u64 {
    random.next_u64() >> 2 & !0xfff
}
