//! The groups whose datagrams are delivered, for the data path to look up without a lock.

use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Twice the most groups, which keeps searches short.
const SLOTS: usize = 2048;
const FREE: u64 = 0;

/// An open-addressed table with one writer at a time. No entry ever moves, so a change to one
/// group cannot hide another from a reader.
pub struct GroupSet {
    slots: Box<[[AtomicU64; 2]]>,
    /// The most slots that an insertion has tried, and so the most that a search must.
    reach: AtomicUsize,
}

impl GroupSet {
    pub fn new() -> Self {
        Self { slots: (0..SLOTS).map(|_| Default::default()).collect(), reach: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn contains(&self, group: IpAddr) -> bool {
        self.find(group).is_some()
    }

    /// `group` is not in the set.
    pub fn insert(&self, group: IpAddr) {
        let key = key(group);
        let mut slots = self.probe(key, SLOTS).zip(1..);
        if let Some(([high, low], tried)) = slots.find(|([high, _], _)| high.load(Acquire) == FREE)
        {
            self.reach.fetch_max(tried, Release);
            low.store(key[1], Release);
            high.store(key[0], Release);
        }
    }

    pub fn remove(&self, group: IpAddr) {
        if let Some([high, _]) = self.find(group) {
            high.store(FREE, Release);
        }
    }

    #[inline]
    fn find(&self, group: IpAddr) -> Option<&[AtomicU64; 2]> {
        let key = key(group);
        self.probe(key, self.reach.load(Acquire))
            .find(|[high, low]| high.load(Acquire) == key[0] && low.load(Acquire) == key[1])
    }

    #[inline]
    fn probe(&self, [high, low]: [u64; 2], count: usize) -> impl Iterator<Item = &[AtomicU64; 2]> {
        // Fibonacci hashing. The program chooses the entries, so no peer can make them collide.
        let first = (high.swap_bytes() ^ low).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let first = (first >> (u64::BITS - SLOTS.ilog2())) as usize;
        (first..first + count).filter_map(|at| self.slots.get(at % SLOTS))
    }
}

/// The first word of a group's key is never [`FREE`].
#[inline]
fn key(group: IpAddr) -> [u64; 2] {
    match group {
        IpAddr::V4(group) => [1, group.to_bits().into()],
        IpAddr::V6(group) => [(group.to_bits() >> 64) as u64, group.to_bits() as u64],
    }
}

impl fmt::Debug for GroupSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupSet").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn it_agrees_with_a_hash_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let groups: Vec<IpAddr> = (0..1024)
            .map(|number| match number % 2 {
                0 => [239, random.u8(..), random.u8(..), random.u8(..)].into(),
                _ => Ipv6Addr::from_bits(0xff << 120 | random.u128(..)).into(),
            })
            .collect();
        let (set, mut expected) = (GroupSet::new(), HashSet::new());
        for _ in 0..20 {
            for &group in groups.iter().filter(|_| random.bool()) {
                if expected.insert(group) {
                    set.insert(group);
                } else {
                    expected.remove(&group);
                    set.remove(group);
                }
            }
            assert!(groups.iter().all(|group| set.contains(*group) == expected.contains(group)));
        }
    }
}
