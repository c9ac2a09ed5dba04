//! Receiving, sending, allocating and freeing.

use std::ffi::c_int;
use std::ptr::NonNull;

use enara::{Error, Sent};

use crate::boundary::{Burst, Result, disown, enara_packet, owned, required, slots, status};
use crate::queue::enara_queue;

/// The body of a burst call. It checks the arguments without a stack frame and jumps to `$work`, which
/// is compiled twice: for several packets, and for one, where the call's own cost shows most.
macro_rules! burst {
    ($work:ident($queue:ident, $packets:ident, $count:ident)) => {{
        #[inline(never)]
        unsafe extern "C" fn checked<const ONE: bool>(
            queue: &mut enara_queue,
            packets: NonNull<enara_packet>,
            count: c_int,
        ) -> c_int {
            // SAFETY: the contract, and the checks below.
            unsafe {
                std::hint::assert_unchecked(if ONE { count == 1 } else { count > 1 });
                status(|| $work(queue, packets.as_ptr(), count))
            }
        }
        let Some(queue) = $queue else { return no_queue() };
        let Some(packets) = NonNull::new($packets) else { return no_packets($packets, $count) };
        // SAFETY: the contract.
        unsafe {
            if $count == 1 {
                checked::<true>(queue, packets, 1)
            } else if $count > 1 {
                checked::<false>(queue, packets, $count)
            } else {
                no_packets($packets, $count)
            }
        }
    }};
}

#[cold]
#[inline(never)]
extern "C" fn no_queue() -> c_int {
    status(|| required(None::<()>, "queue"))
}

#[cold]
#[inline(never)]
extern "C" fn no_packets(packets: *mut enara_packet, count: c_int) -> c_int {
    // SAFETY: the array is null or its count is not positive, so it is empty or refused.
    status(|| unsafe { slots(packets, count, "packets") }.map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_recv(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    burst!(recv(queue, packets, count))
}

#[inline(always)]
unsafe fn recv(queue: &mut enara_queue, packets: *mut enara_packet, count: c_int) -> Result<usize> {
    // SAFETY: the contract.
    let mut burst = unsafe { Burst::empty(slots(packets, count, "packets")?) };
    Ok(queue.inner.recv(&mut burst)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_alloc(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    burst!(alloc(queue, packets, count))
}

#[inline(always)]
unsafe fn alloc(
    queue: &mut enara_queue,
    packets: *mut enara_packet,
    count: c_int,
) -> Result<usize> {
    // SAFETY: the contract.
    let mut burst = unsafe { Burst::empty(slots(packets, count, "packets")?) };
    let count = burst.capacity();
    Ok(queue.inner.alloc_batch(&mut burst, count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_free(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    burst!(free(queue, packets, count))
}

#[inline(always)]
unsafe fn free(queue: &mut enara_queue, packets: *mut enara_packet, count: c_int) -> Result<()> {
    // SAFETY: the contract.
    let packets = unsafe { owned(packets, count) }?;
    // SAFETY: `packets` is used again only after the burst's last use.
    let mut burst = unsafe { Burst::full(packets) };
    queue.inner.recycle(&mut burst);
    disown(packets);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_send(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    burst!(send(queue, packets, count))
}

#[inline(always)]
unsafe fn send(queue: &mut enara_queue, packets: *mut enara_packet, count: c_int) -> Result<usize> {
    // SAFETY: the contract.
    let packets = unsafe { owned(packets, count) }?;
    // SAFETY: `packets` is used again only after the burst's last use.
    let mut burst = unsafe { Burst::full(packets) };
    match queue.inner.send(&mut burst) {
        Ok(sent) if sent.refusal().is_none() => {
            disown(packets);
            Ok(packets.len())
        }
        Ok(sent) => stopped(queue, burst.len(), packets, Ok(sent)),
        Err(error) => stopped(queue, burst.len(), packets, Err(error)),
    }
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
