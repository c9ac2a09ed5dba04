//! The data path. Nothing here allocates, locks, logs or panics once a queue is built.

mod gate;
mod interrupt;
mod position;
mod queue;
mod rx;
mod shared;
mod tx;
mod tx_stamps;

pub(crate) use gate::{Attention, Gate};
pub(crate) use interrupt::Interrupt;
pub use queue::Queue;
pub(crate) use rx::{RxConfig, RxRing, Stamping};
pub(crate) use shared::{Generation, QueueShared};

pub(crate) use tx::{LlqConfig, MAX_TX_DEPTH, Submissions, TxConfig, TxRing, TxTimeout};
pub(crate) use tx_stamps::TxStamps;
