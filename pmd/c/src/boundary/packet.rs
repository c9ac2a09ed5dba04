//! A packet as C holds it. The header's inline accessors make its layout part of the ABI.

use std::{mem, ptr};

use enara::Packet;
use enara_base::{MIN_ROOM, NEAR, PacketFlags};

use super::failure::{Failure, Result, invalid};

const ENARA_WORD_TRANSPORT: u16 = 0x1f;
const ENARA_WORD_TCP: u16 = 12;
const ENARA_WORD_UDP: u16 = 13;
const ENARA_WORD_L4_ERROR: u16 = 0x40;
const ENARA_WORD_FRAGMENT: u16 = 0x80;
const ENARA_WORD_L4_CHECKED: u16 = 0x100;
const ENARA_WORD_FILL_CHECKSUMS: u16 = 0x800;
const ENARA_WORD_MOVED: u16 = 0x1000;
const ENARA_WORD_SURE_ROOM: usize = 1920;

// Programs have these compiled in. To change one, give the library a new soname.
const _: () = assert!(
    ENARA_WORD_TRANSPORT == PacketFlags::TRANSPORT.bits()
        && ENARA_WORD_TCP == PacketFlags::TCP.bits()
        && ENARA_WORD_UDP == PacketFlags::UDP.bits()
        && ENARA_WORD_L4_ERROR == PacketFlags::L4_ERROR.bits()
        && ENARA_WORD_FRAGMENT == PacketFlags::FRAGMENT.bits()
        && ENARA_WORD_L4_CHECKED == PacketFlags::L4_CHECKED.bits()
        && ENARA_WORD_FILL_CHECKSUMS == PacketFlags::FILL_CHECKSUMS.bits()
        && ENARA_WORD_MOVED == PacketFlags::MOVED.bits()
        && ENARA_WORD_SURE_ROOM <= MIN_ROOM - NEAR
);

/// A [`Packet`], or nothing if `data` is null.
#[repr(C)]
pub(crate) struct enara_packet {
    data: *mut u8,
    word: u64,
}

impl enara_packet {
    pub const NONE: Self = Self { data: ptr::null_mut(), word: 0 };

    #[inline(always)]
    pub fn get(&self) -> Result<&Packet> {
        self.check()?;
        // SAFETY: the layouts are the same, and by the contract the program owns the packet.
        Ok(unsafe { &*ptr::from_ref(self).cast() })
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> Result<&mut Packet> {
        self.check()?;
        // SAFETY: as in `get`.
        Ok(unsafe { &mut *ptr::from_mut(self).cast() })
    }

    #[inline(always)]
    pub fn take(&mut self) -> Result<Packet> {
        self.check()?;
        // SAFETY: as in `get`, and the program's handle is cleared.
        Ok(unsafe { mem::transmute::<Self, Packet>(mem::replace(self, Self::NONE)) })
    }

    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.data.is_null() { Err(no_buffer()) } else { Ok(()) }
    }
}

impl From<Packet> for enara_packet {
    #[inline(always)]
    fn from(packet: Packet) -> Self {
        // SAFETY: the layouts are the same, and the program becomes the owner.
        unsafe { mem::transmute(packet) }
    }
}

#[cold]
#[inline(never)]
fn no_buffer() -> Failure {
    invalid(
        "a packet has no buffer, as it was sent or freed already or never filled: pass only \
         packets that you still own",
    )
}
