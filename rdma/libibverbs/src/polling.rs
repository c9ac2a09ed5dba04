//! Polling and arming a completion queue across its shards.
//!
//! A shard's progress thread naps while the program polls that shard. A thread that then waits on
//! another shard may depend on the first, so it goes on driving every shard that it polled last.

use std::cell::Cell;
use std::mem::MaybeUninit;

use enara_rdma_abi::ibv_wc;
use enara_rdma_engine::Notify;

use crate::adapter::{Handle, Parts, Shard, members};
use crate::{Result, runtime};

/// The empty polls of one CQ's shards, in a row, that show that a thread is not visiting its others.
const PATIENCE: u8 = 4;

thread_local! {
    static POLLER: Poller = const { Poller { shards: Cell::new(0), streak: Cell::new((0, 0)) } };
}

struct Poller {
    /// The shards that this thread has polled, unless it has seen that another did so since.
    shards: Cell<u16>,
    /// The shards of its latest polls, and how many of those in a row were empty.
    streak: Cell<(u16, u8)>,
}

impl Poller {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn visit_others(&self, except: u16, visit: impl Fn(&mut Shard)) {
        for index in members(self.shards.get() & !except) {
            let is_ours = runtime::try_with_shard(index, |shard| {
                (shard.poller == self.id()).then(|| visit(shard)).is_some()
            });
            if is_ours == Some(false) {
                self.shards.set(self.shards.get() & !(1 << index));
            }
        }
    }
}

/// Fills the start of `into`, and returns how far.
#[inline]
pub fn poll(cq: Handle, parts: &Parts, into: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
    POLLER.with(|poller| {
        let (shards, mut count) = (parts.shards().max(1), 0);
        let (last, streak) = poller.streak.get();
        // The order of the parts turns, so that a busy one cannot starve another.
        let turn = if shards.is_power_of_two() { 0 } else { next_turn() };
        for index in members(shards.rotate_right(turn)) {
            let polled =
                runtime::with_shard((index + turn as usize) % u16::BITS as usize, |shard| {
                    shard.poller = poller.id();
                    shard.poll(cq, &mut into[count..])
                });
            count += polled.or_else(|errno| if count > 0 { Ok(0) } else { Err(errno) })?;
        }
        let streak = if count == 0 && last == shards { PATIENCE.min(streak + 1) } else { 0 };
        poller.streak.set((shards, streak));
        poller.shards.set(poller.shards.get() | shards);
        if streak == PATIENCE {
            poller.visit_others(shards, |shard| {
                shard.drive();
                shard.progress.on_poll(true);
            });
        }
        Ok(count)
    })
}

pub fn arm(cq: Handle, parts: &Parts, wanted: Notify) -> Result<()> {
    let armed = parts.arm(wanted).max(1);
    members(armed).try_for_each(|it| runtime::with_shard(it, |it| it.arm_cq(cq, wanted)))?;
    POLLER.with(|poller| poller.visit_others(armed, |shard| shard.progress.on_arm()));
    Ok(())
}

fn next_turn() -> u32 {
    thread_local!(static TURN: Cell<u32> = const { Cell::new(0) });
    TURN.replace((TURN.get() + 1) % u16::BITS)
}
