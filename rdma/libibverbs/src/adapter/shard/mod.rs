//! A shard: one engine and its queues. Posting and polling take only its lock.

mod cq;
mod post;

use std::sync::Arc;
use std::task::Waker;

use enara_rdma_abi::{ibv_qp_attr, ibv_srq_attr};
use enara_rdma_engine::{CompletionQueue, Engine, Error, Progress, Qp, ReceiveQueue, Service};

use super::channel::Source;
use super::table::{Handle, Table};
use crate::usage::Usage;
use crate::{Result, errno};

pub struct Shard {
    pub progress: Arc<Progress>,
    pub engine: Engine,
    pub is_lost: bool,
    /// The thread that last polled it.
    pub poller: usize,
    /// Why the device was lost, until the adapter has told the program.
    pub(super) loss: Option<Error>,
    /// Whether the adapter has timers, which the first shard's bursts run.
    pub(super) has_timers: bool,
    pub(super) timers_are_due: bool,
    pub(super) cqs: Table<Cq>,
    pub(super) srqs: Table<Srq>,
    pub(super) qps: Table<QueuePair>,
    usage: Usage,
    /// The doorbells since the last [`Shard::drive`].
    doorbells: u32,
    is_streaming: bool,
}

/// This shard's part of a completion queue.
pub(super) struct Cq {
    pub queue: CompletionQueue,
    /// What raises an event on its completion channel.
    pub notifier: Option<Waker>,
}

pub(super) struct QueuePair {
    pub source: Source,
    pub qp: Qp,
    pub service: Service,
    pub signals_all: bool,
    pub has_srq: bool,
    /// Its state and limits, and all that the program has set.
    pub attributes: ibv_qp_attr,
    /// The identifier that last connected it, or 0.
    pub id: Handle,
}

pub(super) struct Srq {
    pub source: Source,
    pub queue: ReceiveQueue,
    pub attributes: ibv_srq_attr,
}

impl Shard {
    pub(super) fn new(engine: Engine) -> Result<Self> {
        Ok(Self {
            progress: Arc::new(Progress::new().map_err(|error| errno(error.into()))?),
            engine,
            is_lost: false,
            poller: 0,
            loss: None,
            has_timers: false,
            timers_are_due: false,
            cqs: Table::default(),
            srqs: Table::default(),
            qps: Table::default(),
            usage: Usage::on_open(),
            doorbells: 0,
            is_streaming: false,
        })
    }

    /// Receives a burst and sends one.
    #[inline]
    pub fn drive(&mut self) {
        self.reset_doorbells();
        self.timers_are_due = self.has_timers;
        self.record_usage();
        if let Err(error) = self.engine.progress()
            && !self.is_lost
        {
            self.is_lost = true;
            self.loss = Some(error);
        }
    }

    /// Sends a burst. A lost device shows at the next [`Shard::drive`].
    #[inline]
    pub(super) fn flush(&mut self) {
        let _ = self.engine.flush();
    }

    /// Whether the adapter has events or timers to handle. Completions go to the program's CQs, so
    /// the default one has only connection events.
    #[inline]
    pub fn needs_adapter(&self) -> bool {
        self.engine.cq_len(CompletionQueue::default()).is_ok_and(|len| len > 0)
            || self.timers_are_due
            || self.loss.is_some()
    }

    #[inline]
    pub(super) fn record_usage(&mut self) {
        self.usage.update(&self.engine);
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.record_usage();
        self.progress.stop();
    }
}
