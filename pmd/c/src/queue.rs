//! Taking a queue, its refusals, and waiting on it.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::time::Duration;

use enara::{Chain, Error, Queue, Refusal, Sent};

use crate::boundary::{Failure, Handle, Out, Result, required, status};
use crate::port::enara_port;

const ENARA_REFUSAL_NONE: usize = 0;
const ENARA_REFUSAL_RING_FULL: usize = 1;
const ENARA_REFUSAL_RESETTING: usize = 2;
const ENARA_REFUSAL_POOL_EMPTY: usize = 3;
const ENARA_REFUSAL_OTHER: usize = 16;
const ENARA_REFUSAL_TOO_LONG: usize = 17;
const ENARA_REFUSAL_TOO_SHORT: usize = 18;
const ENARA_REFUSAL_HEADERS_TOO_LONG: usize = 19;
const ENARA_REFUSAL_TOO_MANY_SEGMENTS: usize = 20;
const ENARA_REFUSAL_CANNOT_SEGMENT: usize = 21;

/// What C's `enara_queue *` points to.
#[repr(C)] // The queue comes first, so that a burst needs no offset.
pub struct enara_queue {
    pub(crate) inner: Queue,
    /// Empty between calls.
    pub(crate) chain: Chain,
    refusal: Option<Refusal>,
}

/// The benchmarks start from a queue on a model of their own.
impl From<Queue> for enara_queue {
    fn from(inner: Queue) -> Self {
        Self { inner, chain: Chain::new(), refusal: None }
    }
}

impl enara_queue {
    /// The result of a send that took `taken` frames. An error must mean that it took none, so one
    /// that came later is left for the next call: a closed queue stays closed.
    pub(crate) fn finish_send(
        &mut self,
        taken: usize,
        outcome: std::result::Result<Sent, Error>,
    ) -> Result<usize> {
        match outcome {
            Ok(sent) => self.refusal = sent.refusal().or(self.refusal),
            Err(error) if taken == 0 => return Err(error.into()),
            Err(_) => self.refusal = Some(Refusal::Resetting),
        }
        Ok(taken)
    }
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_open(
    port: Handle<enara_port>,
    index: u32,
    queue: Out<Handle<enara_queue>>,
) -> c_int {
    status(|| Handle::open(queue, "queue", || Ok(port.get()?.0.take_queue(index as usize)?.into())))
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_close(queue: Handle<enara_queue>) -> c_int {
    status(|| queue.close().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_refusal(queue: Option<&enara_queue>) -> c_int {
    status(|| {
        let Some(refusal) = required(queue, "queue")?.refusal else {
            return Ok(ENARA_REFUSAL_NONE);
        };
        Failure::new(libc::EIO, refusal); // Only for its message.
        Ok(match refusal {
            Refusal::RingFull => ENARA_REFUSAL_RING_FULL,
            Refusal::Resetting => ENARA_REFUSAL_RESETTING,
            Refusal::PoolEmpty => ENARA_REFUSAL_POOL_EMPTY,
            Refusal::TooLong => ENARA_REFUSAL_TOO_LONG,
            Refusal::TooShort => ENARA_REFUSAL_TOO_SHORT,
            Refusal::HeadersTooLong => ENARA_REFUSAL_HEADERS_TOO_LONG,
            Refusal::TooManySegments => ENARA_REFUSAL_TOO_MANY_SEGMENTS,
            Refusal::CannotSegment => ENARA_REFUSAL_CANNOT_SEGMENT,
            _ => ENARA_REFUSAL_OTHER,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_poll_sent(queue: Option<&mut enara_queue>) -> c_int {
    status(|| Ok(required(queue, "queue")?.inner.poll_sent()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_wait(
    queue: Option<&mut enara_queue>,
    spin_ns: u64,
    timeout_ns: u64,
) -> c_int {
    let [spin, timeout] = [spin_ns, timeout_ns].map(Duration::from_nanos);
    status(|| Ok(required(queue, "queue")?.inner.wait(spin, timeout)?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_arm(queue: Option<&mut enara_queue>) -> c_int {
    status(|| Ok(required(queue, "queue")?.inner.arm()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_fd(queue: Option<&enara_queue>) -> c_int {
    status(|| Ok(required(queue, "queue")?.inner.as_raw_fd() as usize))
}

#[unsafe(no_mangle)]
extern "C" fn enara_pin_to_core(core: u32) -> c_int {
    status(|| Ok(enara::pin_to_core(core as usize)?))
}
