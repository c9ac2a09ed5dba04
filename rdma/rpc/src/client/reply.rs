//! What a call gives back.

use enara_rdma::Frozen;

use crate::Status;
use crate::frame::LONGEST_INLINE;

/// Ties a [`Reply`] to the call that was started. A channel counts them upwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId {
    pub(super) serial: u64,
    pub(super) slot: u16,
}

/// Where a reply's body is.
#[derive(Debug)]
pub(super) enum View<'a> {
    Message(&'a [u8]),
    Frozen(&'a Frozen),
    Vec(&'a mut Vec<u8>),
}

/// The outcome of a call. It borrows from its channel, which uses the memory again.
#[derive(Debug)]
#[must_use]
pub struct Reply<'a> {
    pub(super) id: CallId,
    pub(super) body: View<'a>,
    pub(super) failure: &'a Option<Status>,
}

impl Reply<'_> {
    /// What [`Channel::start`](crate::Channel::start) returned.
    #[inline]
    pub fn id(&self) -> CallId {
        self.id
    }

    /// What the handler answered.
    ///
    /// # Errors
    /// If the call failed.
    #[inline]
    pub fn body(&self) -> Result<&[u8], Status> {
        self.failure.clone().map_or(Ok(self.bytes()), Err)
    }

    /// As [`Reply::body`], to keep.
    ///
    /// # Errors
    /// If the call failed.
    pub fn into_body(self) -> Result<Vec<u8>, Status> {
        self.body()?;
        match self.body {
            View::Vec(large) if large.len() > LONGEST_INLINE => Ok(std::mem::take(large)),
            _ => Ok(self.bytes().to_vec()),
        }
    }

    /// A share of the body, if it lies in registered memory of its own. One of over 32 KiB and up
    /// to 2 MiB does, unless the channel has sent or received since it came.
    pub fn frozen(&self) -> Option<Frozen> {
        if let View::Frozen(frozen) = self.body { Some(frozen.clone()) } else { None }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match &self.body {
            View::Message(bytes) => bytes,
            View::Frozen(frozen) => frozen,
            View::Vec(bytes) => bytes,
        }
    }
}
