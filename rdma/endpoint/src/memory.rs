//! Allocating registered memory, and opening it to peers.

#![expect(unsafe_code, reason = "takes the program's word for its memory")]

use std::ptr::NonNull;

use enara_rdma_engine::{
    Buffer, Domain, Error, Exposure, External, Frozen, Refused, Region, Rights,
};

use crate::endpoint::Endpoint;

/// # Memory
impl Endpoint {
    /// `len` zero bytes of registered memory. The pool grows when it must, which takes system calls.
    ///
    /// # Errors
    /// If that would pass [`max_memory`](crate::Config::max_memory), or the system has no more.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Result<Buffer, Error> {
        self.0.alloc(len)
    }

    /// As [`Endpoint::alloc`], but empty, to be [extended](Buffer::extend_from_slice) up to
    /// `capacity` bytes. Nothing is zeroed.
    ///
    /// # Errors
    /// As for [`Endpoint::alloc`].
    #[inline]
    pub fn alloc_empty(&mut self, capacity: usize) -> Result<Buffer, Error> {
        self.0.alloc_empty(capacity)
    }

    /// A copy of `bytes` in registered memory.
    ///
    /// # Errors
    /// As for [`Endpoint::alloc`].
    #[inline]
    pub fn alloc_from(&mut self, bytes: &[u8]) -> Result<Buffer, Error> {
        self.0.alloc_from(bytes)
    }

    /// Opens `buffer` to the peers of `domain` that are given its [key](Region::remote).
    ///
    /// # Errors
    /// If a card will not register it. The buffer is in the refusal.
    pub fn register(
        &mut self,
        domain: Domain,
        buffer: Buffer,
        rights: Rights,
    ) -> Result<Region, Refused> {
        self.0.register(domain, buffer, rights)
    }

    /// Lets the peers of `domain` that are given the [key](Exposure::remote) read `frozen`.
    ///
    /// # Errors
    /// As for [`Endpoint::register`].
    pub fn expose(&mut self, domain: Domain, frozen: Frozen) -> Result<Exposure, Refused> {
        self.0.expose(domain, frozen)
    }

    /// Invalidates a region's key and returns its buffer, which no peer can then touch. An access under way
    /// fails.
    ///
    /// # Errors
    /// Another endpoint's region is handed back, as is one whose key a card will not kill.
    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Region> {
        self.0.revoke(region)
    }

    /// Registers memory that the program owns, such as a mapped file or a page cache. Requests and
    /// receives can [borrow](External::lend) it, and peers can reach it as `rights` allow.
    ///
    /// No device maps it, so a port copies payloads to and from it. A write lands behind earlier ones, with
    /// its last eight bytes last, and one that fits a packet and 512 bytes lands in ascending order.
    ///
    /// ```
    /// use std::ptr::NonNull;
    ///
    /// use enara_rdma::{Config, Domain, Endpoint, Rights};
    ///
    /// let mut cache = vec![0_u8; 4096];
    /// let mut endpoint = Endpoint::open("tcp", Config::new())?;
    /// let memory = NonNull::from(&mut cache[..]);
    /// // SAFETY: `cache` outlives the endpoint, and is left alone until it has been released.
    /// let external = unsafe { endpoint.register_external(Domain::default(), memory, Rights::READ) }?;
    ///
    /// let loan = external.lend(0..512)?; // For a request or a receive.
    /// let external = endpoint.release_external(external).unwrap_err();
    /// drop(loan);
    /// assert!(endpoint.release_external(external).is_ok());
    /// # Ok::<(), enara_rdma::Error>(())
    /// ```
    ///
    /// # Errors
    /// On a card.
    ///
    /// # Safety
    /// Until [`Endpoint::release_external`] succeeds, or the endpoint is dropped:
    /// - The memory stays valid to read, and also to write if it is lent to a receive or a read, or
    ///   if `rights` let peers change it.
    /// - Any call on the endpoint may access the bytes that are on loan or open to peers, through
    ///   `memory`. No reference and no other thread may conflict with that.
    pub unsafe fn register_external(
        &mut self,
        domain: Domain,
        memory: NonNull<[u8]>,
        rights: Rights,
    ) -> Result<External, Error> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.register_external(domain, memory, rights) }
    }

    /// Invalidates the key, after which the memory is the program's alone.
    ///
    /// # Errors
    /// It is handed back while a [`Loan`](crate::Loan) of it exists, or if it is another endpoint's.
    pub fn release_external(&mut self, external: External) -> Result<(), External> {
        self.0.release_external(external)
    }
}
