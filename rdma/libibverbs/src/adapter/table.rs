//! Objects by the handles that their C structs carry.

use std::sync::atomic::{AtomicU32, Ordering};

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use crate::Result;

/// Names one object of any kind, and is never 0. The count goes on across `fork` and from one
/// adapter to the next, so a stale or inherited object matches nothing.
pub type Handle = u32;

/// The low bits of a queue pair's or SRQ's handle are the index of its shard.
pub const MAX_SHARDS: usize = u16::BITS as usize;

#[inline]
pub fn shard_of(handle: Handle) -> usize {
    handle as usize % MAX_SHARDS
}

/// The indexes in a set of shards.
#[inline]
pub fn members(mut set: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        index
    })
}

/// The address of an object's C struct, which events give back to the program.
pub type Token = usize;

pub struct Table<T>(FxHashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, make: impl FnOnce(Handle) -> Result<T>) -> Result<Handle> {
        self.insert_in(0, make)
    }

    pub fn insert_as(&mut self, handle: Handle, object: T) {
        self.0.insert(handle, object);
    }

    /// As [`Table::insert`], for the table of the shard with this index.
    pub fn insert_in(
        &mut self,
        shard: usize,
        make: impl FnOnce(Handle) -> Result<T>,
    ) -> Result<Handle> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        loop {
            let handle = NEXT.fetch_add(MAX_SHARDS as u32, Ordering::Relaxed) | shard as u32;
            if handle != 0 && !self.0.contains_key(&handle) {
                self.0.insert(handle, make(handle)?);
                return Ok(handle);
            }
        }
    }

    #[inline]
    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(Errno::INVAL)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(Errno::INVAL)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.0.iter().filter(|(_, object)| wanted(object)).map(|(&handle, _)| handle).collect()
    }

    pub fn extract(&mut self, wanted: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
        self.0.extract_if(move |_, object| wanted(object)).map(|(_, object)| object)
    }
}
