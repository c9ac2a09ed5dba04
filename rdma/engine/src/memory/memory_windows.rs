//! Memory windows (IBTA 10.6.7): rkeys for parts of keyed regions, which WQEs bind and invalidate.

use std::sync::{Arc, Mutex, MutexGuard};

use enara_base::lock;
use rustc_hash::FxHashMap;

use super::Rights;
use crate::{Domain, Qp};

/// The low bits of a window's rkey, which each bind chooses. The rest is its index.
const KEY_BITS: u32 = 8;

/// The types of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MwType {
    /// It serves its whole domain, and can be bound again at any time.
    Type1,
    /// Type 2B. It serves only the queue pair that bound it, until it is invalidated.
    Type2,
}

/// What a window is bound to.
#[derive(Clone, Copy, Debug)]
pub struct MwBind {
    /// Any rkey that the window has had.
    pub window: u32,
    /// The window's type, as the call that binds it implies.
    pub kind: MwType,
    /// Its low eight bits become those of the window's rkey.
    pub rkey: u32,
    /// The region's key.
    pub region: u32,
    /// The first byte, as the region numbers it.
    pub address: u64,
    /// With no bytes, a window of type 1 is unbound.
    pub len: u64,
    /// What peers may do.
    pub rights: Rights,
    /// Whether peers call the first byte 0.
    pub is_zero_based: bool,
}

struct Mw {
    domain: Domain,
    kind: MwType,
    bound: Option<(Qp, MwBind)>,
}

/// The windows of the engines that have the same regions. There is no table, and so no lock, until
/// the first window is allocated.
#[derive(Clone, Default)]
pub(crate) struct SharedWindows(Option<Arc<Mutex<MemoryWindows>>>);

impl SharedWindows {
    #[inline]
    pub fn lock(&self) -> Option<MutexGuard<'_, MemoryWindows>> {
        self.0.as_deref().map(lock)
    }

    pub fn insert(&mut self, key: u32, domain: Domain, kind: MwType) {
        let window = Mw { domain, kind, bound: None };
        lock(self.0.get_or_insert_default()).all.insert(key >> KEY_BITS, window);
    }

    #[inline]
    pub fn contains(&self, key: u32) -> bool {
        self.lock().is_some_and(|windows| windows.all.contains_key(&(key >> KEY_BITS)))
    }

    pub fn are_on(&self, region: u32) -> bool {
        self.lock().is_some_and(|windows| windows.counts.contains_key(&region))
    }
}

/// By index.
#[derive(Default)]
pub(crate) struct MemoryWindows {
    all: FxHashMap<u32, Mw>,
    /// The number of windows on each region that has any.
    counts: FxHashMap<u32, usize>,
}

impl MemoryWindows {
    /// All the rkeys of the window that has `key`.
    pub fn keys_of(key: u32) -> impl Iterator<Item = u32> {
        (0..1 << KEY_BITS).map(move |low| with_low_bits(key, low))
    }

    pub fn in_domains(&self, matches: impl Fn(Domain) -> bool) -> Vec<u32> {
        self.all.iter().filter(|it| matches(it.1.domain)).map(|it| it.0 << KEY_BITS).collect()
    }

    pub fn remove(&mut self, key: u32) -> Option<Domain> {
        self.unbind(key);
        self.all.remove(&(key >> KEY_BITS)).map(|window| window.domain)
    }

    /// Returns whether the window allows it. The caller has checked the region.
    pub fn bind(&mut self, domain: Domain, qp: Qp, bind: MwBind) -> bool {
        let is_allowed = self.all.get(&(bind.window >> KEY_BITS)).is_some_and(|window| {
            (window.domain, window.kind) == (domain, bind.kind)
                && match bind.kind {
                    MwType::Type1 => !bind.is_zero_based,
                    MwType::Type2 => window.bound.is_none() && bind.len > 0,
                }
        });
        if is_allowed {
            self.unbind(bind.window);
        }
        if is_allowed && bind.len > 0 {
            let bind = MwBind { rkey: with_low_bits(bind.window, bind.rkey), ..bind };
            self.all.entry(bind.window >> KEY_BITS).and_modify(|it| it.bound = Some((qp, bind)));
            *self.counts.entry(bind.region).or_default() += 1;
        }
        is_allowed
    }

    /// The binding that `key` opens to the peer of `qp`.
    pub fn get(&self, domain: Domain, qp: Qp, key: u32) -> Option<&MwBind> {
        let window = self.all.get(&(key >> KEY_BITS)).filter(|it| it.domain == domain)?;
        let (binder, bind) = window.bound.as_ref()?;
        (bind.rkey == key && (window.kind == MwType::Type1 || *binder == qp)).then_some(bind)
    }

    /// Unbinds a window of type 2, and returns whether `key` is one's. A peer may do that only through
    /// the queue pair that it is bound to.
    pub fn invalidate(&mut self, domain: Domain, peer_of: Option<Qp>, key: u32) -> bool {
        let is_allowed = self.all.get(&(key >> KEY_BITS)).is_some_and(|window| {
            (window.domain, window.kind) == (domain, MwType::Type2)
                && window.bound.is_some_and(|(binder, bind)| {
                    bind.rkey == key && peer_of.is_none_or(|qp| qp == binder)
                })
        });
        if is_allowed {
            self.unbind(key);
        }
        is_allowed
    }

    /// Takes back a bind whose WQE has been flushed, unless a later one has replaced it.
    pub fn revoke(&mut self, MwBind { window, rkey, .. }: MwBind) {
        let bound = self.all.get(&(window >> KEY_BITS)).and_then(|window| window.bound);
        if bound.is_some_and(|(_, bind)| bind.rkey == with_low_bits(window, rkey)) {
            self.unbind(window);
        }
    }

    fn unbind(&mut self, key: u32) {
        let bound = self.all.get_mut(&(key >> KEY_BITS)).and_then(|window| window.bound.take());
        if let Some((_, MwBind { region, .. })) = bound
            && let Some(count @ 2..) = self.counts.remove(&region)
        {
            self.counts.insert(region, count - 1);
        }
    }
}

fn with_low_bits(key: u32, low: u32) -> u32 {
    let mask = (1 << KEY_BITS) - 1;
    (key & !mask) | (low & mask)
}
