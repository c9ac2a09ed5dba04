//! Types shared by the pcap and pcapng readers.

use pcap_file::DataLink;

use super::error::ReadError;

/// A little over Wireshark's own limit.
const MAX_RECORD: usize = 129 << 20;

/// A frame as stored in the file, without any FCS that the file declares.
#[derive(Debug)]
pub struct Recorded {
    pub link: DataLink,
    pub bytes: Vec<u8>,
    /// The length before truncation to the snap length.
    pub original_len: usize,
    /// Nanoseconds since 1970. A simple packet block has no time.
    pub time: Option<i128>,
}

impl Default for Recorded {
    fn default() -> Self {
        Self { link: DataLink::ETHERNET, bytes: Vec::new(), original_len: 0, time: None }
    }
}

impl Recorded {
    pub(super) fn set(&mut self, link: u16, fcs: usize, bytes: &[u8], original_len: usize) {
        self.link = u32::from(link).into();
        // Some writers leave the original length zero.
        self.original_len = original_len.max(bytes.len()).saturating_sub(fcs);
        bytes[..bytes.len().min(self.original_len)].clone_into(&mut self.bytes);
    }
}

#[derive(Clone, Copy, Default)]
pub enum ByteOrder {
    #[default]
    Little,
    Big,
}

impl ByteOrder {
    /// The `N`-byte number at `at`, if `bytes` has all of it.
    pub fn get<const N: usize>(self, bytes: &[u8], at: usize) -> Option<usize> {
        let mut field: [u8; N] = *bytes.get(at..)?.first_chunk()?;
        if let Self::Little = self {
            field.reverse();
        }
        Some(field.into_iter().fold(0, |number, byte| number << 8 | usize::from(byte)))
    }
}

pub fn check_len(len: usize) -> Result<usize, ReadError> {
    if len > MAX_RECORD {
        return Err(ReadError::Damaged(format!("a record claims {len} bytes")));
    }
    Ok(len)
}
