//! The counters of a port's TCP stacks, where the monitor's thread can find them.

use std::sync::{Arc, Mutex, Weak};

use enara_base::lock;
use enara_net::tcp::Counters;

#[derive(Default)]
pub(crate) struct TcpStacks(Mutex<Vec<(usize, Weak<Counters>)>>);

impl TcpStacks {
    pub fn add(&self, queue: usize, counters: &Arc<Counters>) {
        let mut stacks = lock(&self.0);
        stacks.retain(|(_, counters)| counters.strong_count() > 0);
        stacks.push((queue, Arc::downgrade(counters)));
    }

    /// Each stack that still exists, with its queue's number.
    pub fn all(&self) -> Vec<(usize, Arc<Counters>)> {
        lock(&self.0).iter().filter_map(|(queue, it)| Some((*queue, it.upgrade()?))).collect()
    }
}
