//! Frames in several buffers, and TSO.

use std::ffi::c_int;

use enara::Chain;
use enara_base::driver::chain_parts;

use crate::boundary::{enara_packet, invalid, owned, required, slots, status};
use crate::queue::enara_queue;

const ENARA_MAX_SEGMENTS: usize = 31;
const _: () = assert!(ENARA_MAX_SEGMENTS == Chain::MAX_SEGMENTS);

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_recv_chain(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
) -> c_int {
    status(|| {
        let queue = required(queue, "queue")?;
        // SAFETY: the contract.
        let slots = unsafe { slots(packets, count, "packets") }?;
        if slots.len() < ENARA_MAX_SEGMENTS {
            return Err(invalid(format_args!(
                "a chain may not fit in {count} packets: give room for ENARA_MAX_SEGMENTS"
            )));
        }
        queue.inner.recv_chain(&mut queue.chain)?;
        let segments = chain_parts(&mut queue.chain).0.drain();
        let count = segments.len();
        for (slot, segment) in slots.iter_mut().zip(segments) {
            slot.write(segment.into());
        }
        Ok(count)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_send_chain(
    queue: Option<&mut enara_queue>,
    packets: *mut enara_packet,
    count: c_int,
    mss: u16,
) -> c_int {
    status(|| {
        let queue = required(queue, "queue")?;
        // SAFETY: the contract.
        let packets = unsafe { owned(packets, count) }?;
        if !(1..=ENARA_MAX_SEGMENTS).contains(&packets.len()) {
            return Err(invalid(format_args!(
                "a chain cannot have {count} segments: give from 1 to {ENARA_MAX_SEGMENTS}"
            )));
        }
        packets.iter().try_for_each(enara_packet::check)?;
        for packet in &mut *packets {
            let _ = queue.chain.push(packet.take()?); // There is room, as checked above.
        }
        queue.chain.request_segmentation(mss);
        let outcome = queue.inner.send_chain(&mut queue.chain);
        let refused = chain_parts(&mut queue.chain).0.drain();
        let is_taken = refused.len() == 0;
        for (packet, segment) in packets.iter_mut().zip(refused) {
            *packet = segment.into();
        }
        queue.finish_send(is_taken.into(), outcome)
    })
}
