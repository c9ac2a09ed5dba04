//! Receiving, sending, allocating and freeing.

use std::ffi::c_int;

use enara::{Error, Sent};

use crate::boundary::{Burst, Result, disown, enara_packet, owned, required, slots, status};
use crate::queue::enara_queue;

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_recv(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    status(|| {
        let queue = required(queue, "queue")?;
        // SAFETY: the contract.
        let mut burst = unsafe { Burst::empty(slots(packets, count, "packets")?) };
        Ok(queue.inner.recv(&mut burst)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_send(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    status(|| {
        let queue = required(queue, "queue")?;
        // SAFETY: the contract.
        let packets = unsafe { owned(packets, count) }?;
        // SAFETY: `packets` is used again only after the burst's last use.
        let mut burst = unsafe { Burst::full(packets) };
        match queue.inner.send(&mut burst) {
            Ok(sent) if sent.refusal().is_none() => {
                disown(packets);
                Ok(packets.len())
            }
            outcome => stopped(queue, burst.len(), packets, outcome),
        }
    })
}

/// A batch moves the `left` packets that were not sent to its front. C expects them where they were.
#[cold]
#[inline(never)]
fn stopped(
    queue: &mut enara_queue,
    left: usize,
    packets: &mut [enara_packet],
    outcome: std::result::Result<Sent, Error>,
) -> Result<usize> {
    let taken = packets.len() - left;
    packets.rotate_right(taken);
    disown(&mut packets[..taken]);
    queue.finish_send(taken, outcome)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_alloc(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    status(|| {
        let queue = required(queue, "queue")?;
        // SAFETY: the contract.
        let mut burst = unsafe { Burst::empty(slots(packets, count, "packets")?) };
        let count = burst.capacity();
        Ok(queue.inner.alloc_batch(&mut burst, count))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_free(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    status(|| {
        let queue = required(queue, "queue")?;
        // SAFETY: the contract.
        let packets = unsafe { owned(packets, count) }?;
        // SAFETY: `packets` is used again only after the burst's last use.
        let mut burst = unsafe { Burst::full(packets) };
        queue.inner.recycle(&mut burst);
        disown(packets);
        Ok(())
    })
}
