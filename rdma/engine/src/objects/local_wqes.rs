//! Binds and local invalidations, which send nothing, but complete in the send queue's order.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::{Completion, MwBind, Qp};

/// A WQE that has been executed.
pub(crate) struct LocalWqe {
    pub completion: Completion,
    pub signalled: bool,
    pub bind: Option<MwBind>,
}

#[derive(Default)]
struct Queue {
    /// Each with the value that `completed` has when it is due.
    waiting: VecDeque<(usize, LocalWqe)>,
    /// Counts the transport's WQEs.
    completed: usize,
}

/// Those that wait for earlier WQEs.
#[derive(Default)]
pub(crate) struct LocalWqes(FxHashMap<Qp, Queue>);

impl LocalWqes {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self, qp: Qp) -> usize {
        self.0.get(&qp).map_or(0, |queue| queue.waiting.len())
    }

    /// `ahead` is the number of WQEs that the transport has.
    pub fn push(&mut self, qp: Qp, ahead: usize, wqe: LocalWqe) {
        let queue = self.0.entry(qp).or_default();
        queue.waiting.push_back((queue.completed + ahead, wqe));
    }

    /// One of the transport's WQEs has completed.
    pub fn advance(&mut self, qp: Qp) {
        self.0.entry(qp).and_modify(|queue| queue.completed += 1);
    }

    pub fn pop_due(&mut self, qp: Qp) -> Option<LocalWqe> {
        let Queue { waiting, completed } = self.0.get_mut(&qp)?;
        let (_, wqe) = waiting.pop_front_if(|(due, _)| due <= completed)?;
        if waiting.is_empty() {
            self.0.remove(&qp);
        }
        Some(wqe)
    }
}
