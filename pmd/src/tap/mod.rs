//! The tap through which a port's queues copy frames to its capture.

pub(crate) mod ring;

use std::slice::Chunks;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use enara_base::lock;
use enara_base::settings::MAX_QUEUES;

use self::ring::{Direction, Inlet, Staged};
use crate::{Batch, Chain, Error, ErrorKind, Packet, Sent};

/// The captures running in this process. While there are none, no burst looks at its port.
static CAPTURES: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub(crate) fn is_anyone_capturing() -> bool {
    CAPTURES.load(Relaxed) != 0
}

pub(crate) struct Tap {
    claimed: AtomicBool,
    queues: [QueueTap; MAX_QUEUES],
}

impl Default for Tap {
    fn default() -> Self {
        Self { claimed: AtomicBool::new(false), queues: std::array::from_fn(|_| <_>::default()) }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct QueueTap {
    /// The writer locks it only to put a ring in or take one out. The queue never waits for it.
    inlet: Mutex<Option<Inlet>>,
    missed: AtomicU64,
}

/// A batch or a chain.
pub(crate) trait Frames {
    /// Each frame, as a list of segments.
    fn frames(&self) -> Chunks<'_, Packet>;
}

impl Frames for Batch {
    fn frames(&self) -> Chunks<'_, Packet> {
        self.chunks(1)
    }
}

impl Frames for Chain {
    fn frames(&self) -> Chunks<'_, Packet> {
        self.segments().chunks(Self::MAX_SEGMENTS)
    }
}

impl Tap {
    /// Copies the last `count` frames of `source`, which `queue` has just received.
    pub fn received(&self, queue: usize, source: &impl Frames, count: usize) {
        if let Some(tapped) = self.of_queue(queue).filter(|_| count > 0) {
            let frames = source.frames().skip(source.frames().len() - count);
            let mut inlet = tapped.inlet.try_lock().ok();
            tapped.publish(stage(&mut inlet, frames, Direction::In), count);
        }
    }

    /// Copies the frames that `send` takes from `source`. They are gone by the time that it says
    /// how many, so all are copied first.
    pub fn sending<S: Frames>(
        &self,
        queue: usize,
        source: &mut S,
        send: impl FnOnce(&mut S) -> Result<Sent, Error>,
    ) -> Result<Sent, Error> {
        let Some(tapped) = self.of_queue(queue) else { return send(source) };
        let mut inlet = tapped.inlet.try_lock().ok();
        let staged = stage(&mut inlet, source.frames(), Direction::Out);
        send(source).inspect(|sent| tapped.publish(staged, sent.count()))
    }

    fn of_queue(&self, queue: usize) -> Option<&QueueTap> {
        self.queues.get(queue).filter(|_| self.claimed.load(Relaxed))
    }
}

impl QueueTap {
    fn publish(&self, staged: Option<Staged<'_>>, count: usize) {
        let missed = count - staged.map_or(0, |staged| staged.publish(count));
        if missed > 0 {
            self.missed.fetch_add(missed as u64, Relaxed);
        }
    }
}

fn stage<'a, 'p>(
    inlet: &'a mut Option<MutexGuard<'_, Option<Inlet>>>,
    frames: impl Iterator<Item = &'p [Packet]> + Clone,
    direction: Direction,
) -> Option<Staged<'a>> {
    inlet.as_mut()?.as_mut()?.stage(frames, direction)
}

/// The sole right to a port's [`Tap`]. Dropping it turns the tap off.
pub(crate) struct Claim(Arc<Tap>);

impl Claim {
    /// `inlets` are for the first queues.
    pub fn new(tap: &Arc<Tap>, inlets: impl IntoIterator<Item = Inlet>) -> Result<Self, Error> {
        if tap.claimed.swap(true, AcqRel) {
            let message = "the port is being captured already: stop that capture first";
            return Err(Error::new(ErrorKind::InUse, message));
        }
        let claim = Self(tap.clone());
        (0..).zip(inlets).for_each(|(queue, inlet)| claim.connect(queue, Some(inlet)));
        tap.queues.iter().for_each(|tapped| tapped.missed.store(0, Relaxed));
        CAPTURES.fetch_add(1, Release);
        Ok(claim)
    }

    pub fn connect(&self, queue: usize, inlet: Option<Inlet>) {
        *lock(&self.0.queues[queue].inlet) = inlet;
    }

    /// The frames of each queue that found no room, or no ring.
    pub fn missed(&self) -> [u64; MAX_QUEUES] {
        self.0.queues.each_ref().map(|tapped| tapped.missed.load(Relaxed))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CAPTURES.fetch_sub(1, Release);
        (0..MAX_QUEUES).for_each(|queue| self.connect(queue, None));
        self.0.claimed.store(false, Release);
    }
}
