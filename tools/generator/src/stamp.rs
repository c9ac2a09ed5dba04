//! The payload of a generated datagram.

/// The header of a generated datagram's payload. The rest of the payload is zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The flow's number: its UDP source port, if nothing else varies.
    pub flow: u16,
    /// Sequence number within the flow, from 0. Only the low 48 bits are sent.
    pub sequence: u64,
    /// Run id, which distinguishes one stream's datagrams from those of other streams and runs.
    pub run: u16,
    /// Scheduled send time, in nanoseconds since the run began. Only the low 48 bits are sent.
    pub due: u64,
}

impl Stamp {
    /// Encoded length in bytes.
    pub const LEN: usize = 16;

    /// Encodes the stamp.
    #[inline(always)]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        Words::from(self).to_bytes()
    }

    /// Decodes the stamp at the start of a payload.
    #[inline(always)]
    pub fn read(payload: &[u8]) -> Option<Self> {
        let bits = u128::from_le_bytes(*payload.first_chunk()?);
        let (place, time) = (bits as u64, (bits >> 64) as u64);
        Some(Self { flow: place as u16, sequence: place >> 16, run: time as u16, due: time >> 16 })
    }

    /// Nanoseconds from the scheduled send time to `now`.
    #[inline(always)]
    pub fn age(self, now: u64) -> u64 {
        now.wrapping_sub(self.due) << 16 >> 16
    }
}

/// A stamp as it is sent. The generator counts in this form, which takes two registers.
#[derive(Clone, Copy, Debug)]
pub struct Words {
    /// The sequence number above the flow's.
    pub place: u64,
    /// The due time above the run id.
    pub time: u64,
}

impl From<Stamp> for Words {
    #[inline(always)]
    fn from(Stamp { flow, sequence, run, due }: Stamp) -> Self {
        Self { place: sequence << 16 | u64::from(flow), time: due << 16 | u64::from(run) }
    }
}

impl Words {
    #[inline(always)]
    pub fn flow(self) -> u16 {
        self.place as u16
    }

    #[inline(always)]
    pub fn to_bytes(self) -> [u8; Stamp::LEN] {
        (u128::from(self.time) << 64 | u128::from(self.place)).to_le_bytes()
    }
}

/// Small payloads, where speed matters most, take two overlapping stores and no call to memset.
#[inline(always)]
pub fn write_payload(payload: &mut [u8], stamp: Words) {
    if payload.len() > 2 * Stamp::LEN {
        payload[Stamp::LEN..].fill(0);
    } else if let Some(tail) = payload.last_chunk_mut() {
        *tail = [0; Stamp::LEN];
    }
    if let Some(head) = payload.first_chunk_mut() {
        *head = stamp.to_bytes();
    }
}
