//! What `bw` and `lat` say to `serve`.
//!
//! The client sends a hello: the magic, the version and the [`Mode`]. The server answers with a line:
//! the magic, and then nothing, or why it refuses. The client then sends until it shuts down, and the
//! server closes when it has answered all of that.

use crate::measure::printable;

pub const DEFAULT_PORT: u16 = 7472;

const MAGIC: &[u8; 8] = b"enaratcp";
const VERSION: u8 = 1;
pub const HELLO_LEN: usize = MAGIC.len() + 2;
const MAX_ANSWER: usize = 256;

/// The number of bytes that a sink has read so far, big-endian.
pub type Receipt = [u8; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The server discards the data. It sends a [`Receipt`] now and then, and at the end.
    Sink,
    /// The server sends the data back.
    Echo,
}

impl Mode {
    pub fn hello(self) -> Vec<u8> {
        [MAGIC, &[VERSION, self as u8][..]].concat()
    }

    /// The error text is sent to the client and shown to its user.
    pub fn from_hello(hello: &[u8]) -> Result<Self, &'static str> {
        match hello.strip_prefix(MAGIC) {
            Some([VERSION, 0]) => Ok(Self::Sink),
            Some([VERSION, 1]) => Ok(Self::Echo),
            Some(&[version, _]) if version != VERSION => {
                Err("the two ends run different versions of enara: use the same on both")
            }
            _ => Err("this server is for `enara tcp bw` and `lat`: use one of those"),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Welcome,
    Refused(String),
    /// The peer is some other server.
    Foreign,
}

impl Answer {
    pub fn line(refusal: Option<&str>) -> Vec<u8> {
        let reason = refusal.map(|reason| format!(" {reason}")).unwrap_or_default();
        [MAGIC, reason.as_bytes(), b"\n"].concat()
    }

    /// `None` if more bytes are needed, which is never so beyond a short line.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        match bytes.strip_prefix(MAGIC) {
            None if MAGIC.starts_with(bytes) => None,
            Some(b"\n") => Some(Self::Welcome),
            Some([b' ', reason @ .., b'\n']) => Some(Self::Refused(printable(reason))),
            Some(rest) if !rest.contains(&b'\n') && bytes.len() < MAX_ANSWER => None,
            _ => Some(Self::Foreign),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        for (mode, hello) in [(Mode::Sink, b"enaratcp\x01\0"), (Mode::Echo, b"enaratcp\x01\x01")] {
            assert_eq!((&mode.hello()[..], Mode::from_hello(hello)), (&hello[..], Ok(mode)));
        }
        assert_eq!(Answer::line(None), b"enaratcp\n");
        assert!(Mode::from_hello(b"enaratcp\x02\0").unwrap_err().contains("versions"));
        assert!(Mode::from_hello(b"enaratcp\x01\x02").is_err());
    }

    #[test]
    fn an_answer_is_whole_bounded_and_printable() {
        let line = Answer::line(Some("busy\x1b[2J"));
        assert!((0..line.len()).all(|len| Answer::parse(&line[..len]).is_none()));
        assert_eq!(Answer::parse(&line), Some(Answer::Refused("busy".into())));
        let endless = [&MAGIC[..], &[b' '; MAX_ANSWER]].concat();
        for foreign in [&b"SSH"[..], b"enaratcp\nmore", &endless] {
            assert_eq!(Answer::parse(foreign), Some(Answer::Foreign));
        }
    }
}
