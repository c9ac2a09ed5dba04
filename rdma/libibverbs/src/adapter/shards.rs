//! The adapter's shards: taking them for a call, opening more, and choosing one for new queues.

use std::cell::Cell;
use std::io;
use std::thread::{Builder, scope};
use std::time::Instant;

use enara_rdma_engine::Engine;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{Pid, sched_getaffinity};

use super::shard::Shard;
use super::table::{Handle, MAX_SHARDS, shard_of};
use crate::Result;
use crate::lock::Lock;

/// Where a shard lies between calls. It is empty while the adapter has the shard, and then other
/// threads wait for the adapter's lock.
pub type Slot = Lock<Option<Box<Shard>>>;

/// Starts the progress thread of the shard with this index.
pub type Start = fn(usize, &Shard) -> io::Result<()>;

/// A thread may have a CQ for each end of a connection.
const SHARDS_PER_CORE: usize = 2;

/// The share of `ulimit -n` that allows a shard. One takes up to 50 descriptors for each address.
const DESCRIPTORS_PER_SHARD: u64 = 128;

thread_local! {
    /// The shard that this thread's last new queues went to.
    static LAST_CHOICE: Cell<Option<usize>> = const { Cell::new(None) };
}

pub struct Shards {
    slots: &'static [Slot; MAX_SHARDS],
    start: Start,
    /// Those that the current call has taken from their slots.
    taken: Vec<Option<Box<Shard>>>,
    /// The queue pairs and SRQs of each.
    pub(super) loads: Vec<usize>,
    /// Cleared when one fails to open, as that can take seconds.
    pub(super) can_grow: bool,
}

impl Shards {
    pub fn new(slots: &'static [Slot; MAX_SHARDS], start: Start) -> Self {
        Self { slots, start, taken: Vec::new(), loads: Vec::new(), can_grow: true }
    }

    pub fn len(&self) -> usize {
        self.taken.len()
    }

    /// Returns the new shard's index.
    pub(super) fn add(&mut self, engine: Engine) -> Result<usize> {
        let (index, shard) = (self.len(), Box::new(Shard::new(engine)?));
        (self.start)(index, &shard).map_err(|_| Errno::AGAIN)?;
        self.taken.push(Some(shard));
        self.loads.push(0);
        Ok(index)
    }

    /// The first one has rdma_cm's listeners, and a part of every CQ.
    pub fn first(&mut self) -> &mut Shard {
        self.get(0)
    }

    /// The shard of a queue pair or SRQ. A stale handle may name none, and matches nothing in the first.
    pub fn of(&mut self, handle: Handle) -> &mut Shard {
        self.get(shard_of(handle))
    }

    pub fn get(&mut self, index: usize) -> &mut Shard {
        let index = if index < self.len() { index } else { 0 };
        self.taken[index].get_or_insert_with(|| take(&self.slots[index]))
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Shard> {
        let all = self.taken.iter_mut().zip(self.slots);
        all.map(|(taken, slot)| &mut **taken.get_or_insert_with(|| take(slot)))
    }

    pub(super) fn take_all(&mut self) {
        self.all().for_each(|_| ());
    }

    /// Takes every shard, or returns `false` if some call on one has not ended by `deadline`.
    pub fn take_all_until(&mut self, deadline: Instant) -> bool {
        self.taken.iter_mut().zip(self.slots).all(|(taken, slot)| {
            if taken.is_none() {
                *taken = slot.lock_until(deadline).and_then(|mut shard| shard.take());
            }
            taken.is_some()
        })
    }

    pub fn taken(&mut self) -> impl Iterator<Item = (usize, &mut Shard)> {
        self.taken
            .iter_mut()
            .enumerate()
            .filter_map(|(index, it)| Some((index, &mut **it.as_mut()?)))
    }

    pub fn put_back(&mut self) {
        for (taken, slot) in self.taken.iter_mut().zip(self.slots) {
            if let Some(shard) = taken.take()
                && let Ok(mut slot) = slot.lock_out_of_turn()
            {
                shard.progress.on_call();
                *slot = Some(shard);
            }
        }
    }

    /// The shard for queues that depend on none that is placed, and whether a new one would be better.
    pub(super) fn least_loaded(&self) -> (usize, bool) {
        let cores = |of| sched_getaffinity(of).map_or(1, |cores| cores.count() as usize);
        // A pinned thread, such as an MPI rank's, makes its queues for itself.
        if let Some(last) = LAST_CHOICE.get().filter(|&last| last < self.len() && cores(None) == 1)
        {
            return (last, false);
        }
        let index = (0..self.len()).min_by_key(|&index| self.loads[index]).unwrap_or(0);
        let most = MAX_SHARDS.min(SHARDS_PER_CORE * cores(Some(Pid::INIT)));
        let affordable =
            getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_PER_SHARD;
        let has_room = self.can_grow && self.len() < most && (self.len() as u64) < affordable;
        (index, self.loads[index] > 0 && has_room)
    }

    pub(super) fn remember_choice(index: usize) {
        LAST_CHOICE.set(Some(index));
    }

    /// Blocks until closed TCP connections have delivered what completed. The shards wait side by
    /// side, as one may be the peer of another.
    pub(super) fn linger(&mut self) {
        let mut all = self.all();
        let first = all.next();
        scope(|threads| {
            for shard in all {
                let _ = Builder::new().spawn_scoped(threads, || shard.engine.linger());
            }
            if let Some(shard) = first {
                shard.engine.linger();
            }
        });
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        for (_, slot) in self.taken.iter().zip(self.slots).filter(|(taken, _)| taken.is_none()) {
            let shard = slot.lock().ok().and_then(|mut slot| slot.take());
            drop(shard);
        }
    }
}

fn take(slot: &Slot) -> Box<Shard> {
    let shard = slot.lock().ok().and_then(|mut slot| slot.take());
    shard.expect("no call on the shard has panicked")
}
