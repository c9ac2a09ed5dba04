//! The wire format: a greeting in each end's private data, and a header on each message.

const MAGIC: [u8; 4] = *b"ENST";
/// Each end sends its highest version, and the lesser is used.
const VERSION: u8 = 1;

/// The size of each receive, and so the longest message.
pub(crate) const MESSAGE: usize = 32 << 10;
pub(crate) const HEADER: usize = 8;

/// With fewer, each message that only returns credits would cause another.
const MIN_RECEIVES: u16 = 4;

/// A rejection's private data.
const REJECTION: usize = 148;

/// A rule that the peer broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

/// What an end can take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub receives: u16,
    /// The most bytes that it holds for its reader.
    pub window: u32,
}

impl Greeting {
    pub fn emit(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, 0], &self.receives.to_be_bytes(), &self.window.to_be_bytes()]
            .concat()
    }

    /// Whatever follows is padding, or is for later versions.
    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        let Some(&[VERSION..=u8::MAX, _, high, low, ref window @ ..]) =
            data.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk::<8>)
        else {
            return Err(Violation("the greeting is not a stream's"));
        };
        let (receives, window) = (u16::from_be_bytes([high, low]), u32::from_be_bytes(*window));
        if receives < MIN_RECEIVES || window == 0 {
            return Err(Violation("the greeting leaves no room for data"));
        }
        Ok(Self { receives, window })
    }
}

pub(crate) fn emit_rejection(reason: &str) -> Vec<u8> {
    MAGIC.into_iter().chain(reason.bytes()).take(REJECTION).collect()
}

/// The text is the peer's, so it may not control a terminal.
pub(crate) fn parse_rejection(data: &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(data.strip_prefix(&MAGIC)?).replace(char::is_control, ""))
}

bitflags::bitflags! {
    /// A flag that has been set stays set on every later message.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u8 {
        /// No data follows this message's.
        const FIN = 1;
        /// The peer's FIN has arrived, and so has all its data.
        const FIN_ACK = 2;
        /// The program reads no more.
        const STOP = 4;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub flags: Flags,
    /// The receives that were posted again since the last message.
    pub credits: u16,
    /// The bytes that the program has read since the last message.
    pub freed: u32,
}

impl Header {
    pub fn emit(self) -> [u8; HEADER] {
        let ([high, low], [a, b, c, d]) = (self.credits.to_be_bytes(), self.freed.to_be_bytes());
        [self.flags.bits(), 0, high, low, a, b, c, d]
    }

    /// Splits a message into its header and its data.
    pub fn parse(message: &[u8]) -> Result<(Self, &[u8]), Violation> {
        let (&[flags, _, high, low, freed @ ..], data) =
            message.split_first_chunk::<HEADER>().ok_or(Violation("a message has no header"))?;
        let flags = Flags::from_bits(flags).ok_or(Violation("a flag is unknown"))?;
        let (credits, freed) = (u16::from_be_bytes([high, low]), u32::from_be_bytes(freed));
        Ok((Self { flags, credits, freed }, data))
    }
}
