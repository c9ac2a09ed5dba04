//! The formats of rdma-core's rsockets, version 1 (`librdmacm/docs/rsocket`).

const VERSION: u8 = 1;
const RS_CONN_FLAG_NET: u8 = 1;

const RS_OP_DATA: u32 = 0;
const RS_OP_SGL: u32 = 4;
const RS_OP_CTRL: u32 = 7;
const OP_SHIFT: u32 = 29;

const RS_CTRL_DISCONNECT: u32 = 0;
const RS_CTRL_SHUTDOWN: u32 = 2;

/// `rs_sge`: a range of one end's memory that the other may write.
#[derive(Clone, Copy, Default)]
pub struct Sge {
    pub addr: u64,
    pub key: u32,
    pub length: u32,
}

impl Sge {
    pub const SIZE: usize = 16;

    pub fn emit(self, is_big_endian: bool) -> [u8; Self::SIZE] {
        let (addr, key, length) = (self.addr as u128, self.key as u128, self.length as u128);
        if is_big_endian {
            (addr << 64 | key << 32 | length).to_be_bytes()
        } else {
            (length << 96 | key << 64 | addr).to_le_bytes()
        }
    }

    /// `None` if the range is empty or wraps around.
    pub fn parse(bytes: [u8; Self::SIZE], is_big_endian: bool) -> Option<Self> {
        let sge = if is_big_endian {
            let all = u128::from_be_bytes(bytes);
            Self { addr: (all >> 64) as u64, key: (all >> 32) as u32, length: all as u32 }
        } else {
            let all = u128::from_le_bytes(bytes);
            Self { addr: all as u64, key: (all >> 64) as u32, length: (all >> 96) as u32 }
        };
        (sge.length > 0 && sge.addr.checked_add(sge.length.into()).is_some()).then_some(sge)
    }
}

/// `rs_conn_data`: the private data of the request and of the reply. We offer no iomap.
#[derive(Clone, Copy)]
pub struct ConnData {
    /// The byte order of the entries in `target_sgl`.
    pub is_big_endian: bool,
    /// How many data messages may be sent to this end, before it grants more.
    pub credits: u16,
    /// Where this end is told of its peer's buffers. The length counts entries.
    pub target_sgl: Sge,
    /// This end's first receive buffer, which stands for entry 0 of its peer's list.
    pub data_buf: Sge,
}

impl ConnData {
    pub fn emit(&self) -> Vec<u8> {
        let flags = if self.is_big_endian { RS_CONN_FLAG_NET } else { 0 };
        let [high, low] = self.credits.to_be_bytes();
        let header = [VERSION, flags, high, low, 0, 0, 0, 0];
        [&header[..], &self.target_sgl.emit(true), &self.data_buf.emit(true)].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[version, flags, high, low, ..], rest) = bytes.split_first_chunk::<8>()?;
        let (&target_sgl, rest) = rest.split_first_chunk()?;
        let data = Self {
            is_big_endian: flags & RS_CONN_FLAG_NET != 0,
            credits: u16::from_be_bytes([high, low]),
            target_sgl: Sge::parse(target_sgl, true)?,
            data_buf: Sge::parse(*rest.first_chunk()?, true)?,
        };
        let Sge { addr, length: entries, .. } = data.target_sgl;
        addr.checked_add(u64::from(entries) * Sge::SIZE as u64)?;
        (version == VERSION && data.credits > 0 && entries >= 2).then_some(data)
    }
}

/// A write's immediate. iWARP has none, so there it is a send of four bytes behind the write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Message {
    /// This many bytes have been written behind the last.
    Data(u32),
    /// The count of data messages, modulo 2^16, that the sender may reach. It also follows each
    /// write to the target SGL.
    Credits(u16),
    /// The sender will write no more.
    Shutdown,
    /// The sender will neither write nor read.
    Disconnect,
}

impl Message {
    pub const SIZE: usize = 4;

    pub fn emit(self) -> u32 {
        let (op, value) = match self {
            Self::Data(len) => (RS_OP_DATA, len),
            Self::Credits(limit) => (RS_OP_SGL, limit.into()),
            Self::Shutdown => (RS_OP_CTRL, RS_CTRL_SHUTDOWN),
            Self::Disconnect => (RS_OP_CTRL, RS_CTRL_DISCONNECT),
        };
        op << OP_SHIFT | value
    }

    pub fn parse(word: u32) -> Option<Self> {
        match (word >> OP_SHIFT, word & ((1 << OP_SHIFT) - 1)) {
            (RS_OP_DATA, len) => Some(Self::Data(len)),
            (RS_OP_SGL, limit) => Some(Self::Credits(limit as u16)),
            (RS_OP_CTRL, RS_CTRL_SHUTDOWN) => Some(Self::Shutdown),
            (RS_OP_CTRL, RS_CTRL_DISCONNECT) => Some(Self::Disconnect),
            _ => None,
        }
    }
}
