//! Parses frames where they arrived. Only one that spans messages is copied.

use crate::frame::{Frame, Violation};

#[derive(Default)]
pub(crate) struct Inbox {
    /// The start of a frame whose end is yet to come.
    partial: Vec<u8>,
}

impl Inbox {
    /// Gives `handle` each frame that `bytes` completes, and where it ends if it lies wholly there.
    #[inline(always)]
    pub fn for_each_frame(
        &mut self,
        bytes: &[u8],
        mut handle: impl FnMut(Frame<'_>, Option<usize>) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        let mut unparsed = bytes;
        if !self.partial.is_empty() && !self.join(&mut unparsed, &mut handle)? {
            return Ok(());
        }
        while let Some(frame) = Frame::parse(&mut unparsed)? {
            handle(frame, Some(bytes.len() - unparsed.len()))?;
        }
        self.partial.extend_from_slice(unparsed);
        Ok(())
    }

    /// Takes the rest of the partial frame off `bytes`. Returns whether that completed it.
    #[inline(always)]
    fn join(
        &mut self,
        bytes: &mut &[u8],
        handle: &mut impl FnMut(Frame<'_>, Option<usize>) -> Result<(), Violation>,
    ) -> Result<bool, Violation> {
        // Once for the header, which has the length, and once for the rest.
        for _ in 0..2 {
            let missing = Frame::announced_len(&self.partial).saturating_sub(self.partial.len());
            let (piece, rest) = bytes.split_at(missing.min(bytes.len()));
            self.partial.extend_from_slice(piece);
            *bytes = rest;
        }
        let Some(frame) = Frame::parse(&mut &self.partial[..])? else { return Ok(false) };
        handle(frame, None)?;
        self.partial.clear();
        Ok(true)
    }
}
