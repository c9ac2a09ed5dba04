//! The calls on one packet that the header does not inline.

use std::ffi::c_int;
use std::ptr;
use std::time::SystemTime;

use enara::{Clock, NoRoom, Timestamp, checksum};

use crate::boundary::{Failure, Out, Result, enara_packet, nanos, or_else, required, status};

const ENARA_CLOCK_NONE: usize = 0;
const ENARA_CLOCK_HARDWARE: usize = 1;
const ENARA_CLOCK_SOFTWARE: usize = 2;

/// The body of a call that returns bytes of a packet, or null.
#[inline(always)]
pub(crate) fn bytes<'a>(
    work: impl FnOnce() -> Result<std::result::Result<&'a mut [u8], NoRoom>>,
) -> *mut u8 {
    let no_room = |error| Failure::new(libc::ENOSPC, error);
    or_else(ptr::null_mut(), || Ok(work()?.map_err(no_room)?.as_mut_ptr()))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_grow(packet: Option<&mut enara_packet>, len: usize) -> *mut u8 {
    bytes(|| Ok(required(packet, "packet")?.get_mut()?.append_stale(len)))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_prepend(packet: Option<&mut enara_packet>, len: usize) -> *mut u8 {
    bytes(|| Ok(required(packet, "packet")?.get_mut()?.prepend(len)))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_trim_front(packet: Option<&mut enara_packet>, len: usize) -> c_int {
    status(|| required(packet, "packet")?.get_mut().map(|packet| packet.trim_front(len)))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_clear(packet: Option<&mut enara_packet>) -> c_int {
    status(|| required(packet, "packet")?.get_mut().map(|packet| packet.clear()))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_headroom(packet: Option<&enara_packet>) -> c_int {
    status(|| Ok(required(packet, "packet")?.get()?.headroom()))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_tailroom(packet: Option<&enara_packet>) -> c_int {
    status(|| Ok(required(packet, "packet")?.get()?.tailroom()))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_checksums_valid(packet: Option<&enara_packet>) -> c_int {
    status(|| Ok(checksum::is_valid(required(packet, "packet")?.get()?)))
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_timestamp(packet: Option<&enara_packet>, time_ns: Out<u64>) -> c_int {
    status(|| write_timestamp(required(packet, "packet")?.get()?.timestamp(), time_ns))
}

/// Returns its clock.
pub(crate) fn write_timestamp(timestamp: Option<Timestamp>, time_ns: Out<u64>) -> Result<usize> {
    let time_ns = required(time_ns, "time_ns")?;
    let Some(timestamp) = timestamp else { return Ok(ENARA_CLOCK_NONE) };
    let time = timestamp.time().duration_since(SystemTime::UNIX_EPOCH);
    time_ns.write(nanos(time.unwrap_or_default()));
    Ok(match timestamp.clock() {
        Clock::Hardware => ENARA_CLOCK_HARDWARE,
        _ => ENARA_CLOCK_SOFTWARE,
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_packet_drop(packet: Option<&mut enara_packet>) -> c_int {
    status(|| required(packet, "packet")?.take().map(drop))
}
