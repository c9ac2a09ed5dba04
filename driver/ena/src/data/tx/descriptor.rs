//! Tx descriptors as pairs of 64-bit words, so that they are composed in registers.

use enara_defs::io::{TxMeta, meta, meta_headers, tx, tx_offload};

/// A descriptor's two words.
pub(super) type Descriptor = [u64; 2];

/// The deepest ring whose ids fit the low id field.
pub(crate) const MAX_DEPTH: usize = tx_offload::ID_LOW.max() as usize + 1;

/// A packet's offload request. The default requests nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Offload {
    /// The bits of [`tx_offload`], without the id.
    pub work: u32,
    /// The fields of [`meta_headers`], without the MSS.
    pub headers: u32,
    pub mss: u16,
}

impl Offload {
    #[inline(always)]
    pub fn is_wanted(self) -> bool {
        self.work != 0
    }

    /// The meta descriptor, which leads its packet.
    #[inline(always)]
    pub fn meta(self) -> Descriptor {
        let mss = u32::from(self.mss);
        let control = TxMeta::CONTROL | meta::MSS_HIGH.put(mss >> 10);
        [control.into(), (self.headers | meta_headers::MSS_LOW.put(mss)).into()]
    }
}

/// A data descriptor. An address and length of zero name no buffer.
#[inline(always)]
pub(super) fn data(address: u64, len: usize) -> Descriptor {
    [len as u64, address]
}

/// Adds what only a packet's first data descriptor carries.
#[inline(always)]
pub(super) fn leading(
    [low, high]: Descriptor,
    id: u16,
    inline: usize,
    offload: Offload,
) -> Descriptor {
    let (work, id) =
        (u64::from(offload.work) << 32, u64::from(id) << (32 + tx_offload::ID_LOW.shift));
    [low | u64::from(tx::COMPLETION) | work | id, high | (inline as u64) << 56]
}

/// Adds bits of [`tx`].
#[inline(always)]
pub(super) fn flagged([low, high]: Descriptor, flags: u32) -> Descriptor {
    [low | u64::from(flags), high]
}
