//! The status that the controller publishes. Reading it never waits for the device, even during a
//! reset.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use enara_base::rss::Predictor;
use enara_base::{
    Accumulate, DeviceStats, Error, Event, Info, Pool, QueueStats, Stats, driver, fail, lock,
};

use crate::Queue;
use crate::data::QueueShared;

/// Events past this many push out the oldest.
const EVENTS_KEPT: usize = 256;

#[derive(Clone, Default)]
pub(crate) struct SharedStatus(Arc<Mutex<PortStatus>>);

#[derive(Default)]
pub(crate) struct PortStatus {
    pub info: Info,
    pub predictor: Option<Predictor>,
    pub device: DeviceStats,
    pub pool: Option<Pool>,
    pub events: VecDeque<Event>,
    /// Each queue's shared state, and the queue itself while the program does not have it.
    queues: Vec<(Arc<QueueShared>, Option<Queue>)>,
    /// Removed queues that may still be counting, and the sum of those that no longer are.
    removed: Vec<Arc<QueueShared>>,
    removed_total: QueueStats,
}

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, PortStatus> {
        lock(&self.0)
    }

    pub fn push_event(&self, event: Event) {
        tracing::info!("{event}");
        let events = &mut self.lock().events;
        if events.len() == EVENTS_KEPT {
            events.pop_front();
        }
        events.push_back(event);
    }
}

impl PortStatus {
    pub fn add_queue(&mut self, shared: Arc<QueueShared>, queue: Queue) {
        self.queues.push((shared, Some(queue)));
    }

    /// Removes the queues from number `kept` up.
    pub fn truncate_queues(&mut self, kept: usize) {
        self.removed
            .extend(self.queues.drain(kept.min(self.queues.len())..).map(|(shared, _)| shared));
        for shared in self.removed.extract_if(.., |shared| Arc::strong_count(shared) == 1) {
            self.removed_total = self.removed_total.plus(shared.counters.read());
        }
    }

    /// Whether a queue that the program has dropped still has packets to send.
    pub fn idle_queues_are_sending(&mut self) -> bool {
        let mut idle = self.queues.iter_mut().filter_map(|(_, idle)| idle.as_mut());
        idle.any(|queue| queue.poll_sent().is_ok_and(|in_flight| in_flight > 0))
    }

    /// Drops the queues that the program does not have, so that their buffers return to the pool.
    pub fn drop_idle_queues(&mut self) {
        self.queues.iter_mut().for_each(|(_, idle)| *idle = None);
    }

    pub fn take_queue(&mut self, index: usize) -> Result<Queue, Error> {
        let count = self.queues.len();
        let Some((shared, idle)) = self.queues.get_mut(index) else {
            fail!(
                InvalidInput,
                "there is no queue {index}, as the port has {count}: configure more queues"
            );
        };
        match (shared.closed.get(), idle.take()) {
            (Some(closed), _) => Err(closed.error.clone()),
            (None, Some(queue)) => Ok(queue),
            (None, None) => {
                fail!(InUse, "queue {index} is already taken: drop it first, or take another")
            }
        }
    }

    pub fn return_queue(&mut self, queue: Queue) {
        let is_its_own = |shared: &QueueShared| {
            shared.closed.get().is_none() && std::ptr::eq(&shared.counters, queue.counters())
        };
        if let Some((_, idle)) = self.queues.iter_mut().find(|(shared, _)| is_its_own(shared)) {
            *idle = Some(queue);
        }
    }

    pub fn stats(&self) -> Stats {
        let queues = self.queues.iter().map(|(shared, _)| shared.counters.read()).collect();
        let mut stats =
            driver::stats(self.device, queues, self.pool.as_ref().map_or(0, Pool::available));
        stats.total =
            self.removed.iter().fold(stats.total.plus(self.removed_total), |total, shared| {
                total.plus(shared.counters.read())
            });
        stats
    }
}
