//! A program's array of packets, used in place as a [`Batch`].

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::slice;

use enara::{Batch, Packet};
use enara_base::BatchInternals;

use super::failure::{Failure, Result, invalid};
use super::packet::enara_packet;
use super::values::null;

/// An array for the library to fill. An empty one may be null.
///
/// # Safety
/// The contract.
#[inline(always)]
pub(crate) unsafe fn slots<'a, T>(
    first: *mut T,
    count: c_int,
    name: &'static str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    if count <= 0 || first.is_null() {
        return if count == 0 { Ok(&mut []) } else { Err(bad_array(count, name)) };
    }
    // SAFETY: the contract.
    Ok(unsafe { slice::from_raw_parts_mut(first.cast(), count as u32 as usize) })
}

#[cold]
#[inline(never)]
fn bad_array(count: c_int, name: &str) -> Failure {
    if count >= 0 {
        return null(name);
    }
    invalid(format_args!("`count` is {count}: check the call that gave it for an error"))
}

/// An array of packets that the program owns.
///
/// # Safety
/// The contract.
#[inline(always)]
pub(crate) unsafe fn owned<'a>(
    first: *mut enara_packet,
    count: c_int,
) -> Result<&'a mut [enara_packet]> {
    // SAFETY: the contract, by which the packets are initialised too.
    let packets = unsafe { slots(first, count, "packets")?.assume_init_mut() };
    watched(packets).iter().try_for_each(enara_packet::check)?;
    Ok(packets)
}

/// Clears the handles of packets that the library has taken, so that [`owned`] refuses them.
#[inline(always)]
pub(crate) fn disown(packets: &mut [enara_packet]) {
    watched(packets).fill_with(|| enara_packet::NONE);
}

/// Checking and clearing every handle would slow a burst, so a release build takes only the first.
#[inline(always)]
fn watched(packets: &mut [enara_packet]) -> &mut [enara_packet] {
    let len = if cfg!(debug_assertions) { packets.len() } else { packets.len().min(1) };
    &mut packets[..len]
}

/// A batch whose storage is the program's array. What it holds at the end stays the program's.
pub(crate) struct Burst(ManuallyDrop<Batch>);

impl Burst {
    /// # Safety
    /// `array` outlives the burst, and is not otherwise used meanwhile.
    #[inline(always)]
    pub unsafe fn empty(array: &mut [MaybeUninit<enara_packet>]) -> Self {
        // SAFETY: as the caller guarantees, and no packet is claimed.
        unsafe { Self::new(array.as_mut_ptr().cast(), 0, array.len()) }
    }

    /// # Safety
    /// As for [`Burst::empty`], and `array` came from [`owned`].
    #[inline(always)]
    pub unsafe fn full(array: &mut [enara_packet]) -> Self {
        // SAFETY: as the caller guarantees.
        unsafe { Self::new(array.as_mut_ptr().cast(), array.len(), array.len()) }
    }

    #[inline(always)]
    unsafe fn new(first: *mut Packet, len: usize, capacity: usize) -> Self {
        // SAFETY: as the callers guarantee, and nothing in this crate replaces a burst's batch.
        Self(unsafe { Batch::in_array(first, len, capacity) })
    }
}

impl Deref for Burst {
    type Target = Batch;

    #[inline(always)]
    fn deref(&self) -> &Batch {
        &self.0
    }
}

impl DerefMut for Burst {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Batch {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use enara::{Config, Port};

    use super::*;

    #[test]
    fn a_burst_fills_the_array_and_no_more() {
        let mut queue = Port::open("model", Config::new()).unwrap().take_queue(0).unwrap();
        let mut array = [const { enara_packet::NONE }; 4];
        // SAFETY: the array has three slots, and outlives the burst.
        let mut burst = unsafe { Burst::empty(slots(array.as_mut_ptr(), 3, "array").unwrap()) };
        assert_eq!((burst.len(), burst.capacity()), (0, 3));
        assert_eq!(queue.alloc_batch(&mut burst, 4), 3);
        burst[2].extend_from_slice(b"third").unwrap();
        let frames = array.each_mut().map(|packet| packet.take().ok().map(|it| it.to_vec()));
        assert_eq!(frames, [Some(vec![]), Some(vec![]), Some(b"third".to_vec()), None]);
    }
}
