//! Stops a stale doorbell write from reaching a recreated queue, without making the controller wait
//! for a polling thread that may be asleep.
//!
//! The polling thread holds the gate only while it writes to the device. The controller revokes it
//! permanently, which waits for at most one burst.

#[cfg(not(test))]
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::thread::yield_now;

#[cfg(test)]
use loom::{sync::atomic::AtomicU8, thread::yield_now};

const IDLE: u8 = 0;
const BUSY: u8 = 1;
const REVOKED: u8 = 2;

/// A request from the controller that takes a queue off its fast path.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Attention {
    /// The rings are stopped for good. This is never cleared.
    Stop = 1,
    /// A second has passed: look for overdue Tx completions.
    Audit = 2,
    /// The page cache's limit has changed.
    Retune = 4,
    /// The rings before these still hold frames to deliver.
    Drain = 8,
    /// The Tx completions have timestamps to collect. This is never cleared.
    Stamp = 16,
}

/// The gate of one generation of rings. The owner writes it on each burst, so it has its own lines.
#[repr(align(128))]
#[derive(Default)]
pub(crate) struct Gate {
    attention: AtomicU8,
    state: AtomicU8,
}

/// The right to write to the device, until it is dropped.
pub(crate) struct Pass<'a>(&'a Gate);

impl Gate {
    /// Whether no request is pending. An empty poll costs only this load.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.attention.load(Relaxed) == 0
    }

    #[inline]
    pub fn wants(&self, what: Attention) -> bool {
        self.attention.load(Acquire) & what as u8 != 0
    }

    pub fn raise(&self, what: Attention) {
        self.attention.fetch_or(what as u8, Release);
    }

    pub fn clear(&self, what: Attention) {
        self.attention.fetch_and(!(what as u8), Acquire);
    }

    /// For the owner. It never waits, and fails once the gate is revoked.
    #[inline(always)]
    pub fn enter(&self) -> Option<Pass<'_>> {
        self.state.compare_exchange(IDLE, BUSY, Acquire, Relaxed).ok().map(|_| Pass(self))
    }

    /// For the controller. When it returns, the owner has made its last write to the device.
    pub fn revoke(&self) {
        self.raise(Attention::Stop); // Or a busy owner could win the gate every time.
        while self.state.compare_exchange(IDLE, REVOKED, Acquire, Acquire) == Err(BUSY) {
            yield_now();
        }
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.state.store(IDLE, Release);
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    /// loom fails the run if the two threads' accesses to `doorbell` are ever unordered.
    #[test]
    fn no_doorbell_races_with_or_follows_a_revocation() {
        loom::model(|| {
            let (gate, doorbell) = (Arc::new(Gate::default()), Arc::new(UnsafeCell::new(())));
            let (owners_gate, owners_doorbell) = (gate.clone(), doorbell.clone());
            let owner = thread::spawn(move || {
                for _ in 0..2 {
                    if let Some(_pass) =
                        owners_gate.is_clear().then(|| owners_gate.enter()).flatten()
                    {
                        owners_doorbell.with_mut(|_| ());
                    }
                }
            });
            gate.revoke();
            doorbell.with_mut(|_| ()); // The reset.
            owner.join().unwrap();
            assert!(gate.enter().is_none() && gate.wants(Attention::Stop));
        });
    }

    #[test]
    fn clearing_an_audit_never_loses_a_stop() {
        loom::model(|| {
            let gate = Arc::new(Gate::default());
            gate.raise(Attention::Audit);
            let owners_gate = gate.clone();
            let owner = thread::spawn(move || owners_gate.clear(Attention::Audit));
            gate.revoke();
            owner.join().unwrap();
            assert!(gate.wants(Attention::Stop) && !gate.wants(Attention::Audit));
        });
    }
}
