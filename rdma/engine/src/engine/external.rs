//! Registering memory that the engine did not allocate.

#![expect(unsafe_code, reason = "takes the program's word for its memory")]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use crate::memory::Extent;
use crate::{Domain, Error, ErrorKind, External, MrAttributes, Rights};

/// # The program's own memory
///
/// No device maps it, and a card cannot use it.
impl Engine {
    /// Registers memory that requests borrow through the handle.
    ///
    /// # Safety
    /// Until it is released or withdrawn, or the engine is dropped, the memory stays valid to read.
    /// It is also valid to write if it is lent to a receive or a read, or if `rights` let peers change
    /// it. Any call on the engine may access it, and nothing may conflict with that.
    pub unsafe fn register_external(
        &mut self,
        domain: Domain,
        memory: NonNull<[u8]>,
        rights: Rights,
    ) -> Result<External, Error> {
        // SAFETY: the caller makes the same promise.
        let extent = unsafe { self.extent(memory) }?;
        Ok(self.objects.keys.register_external(&mut self.objects.random, domain, extent, rights))
    }

    /// As [`Engine::withdraw_external`], but hands the memory back while a loan of it exists.
    pub fn release_external(&mut self, external: External) -> Result<(), External> {
        self.end_borrows();
        // One reference is its own, and one is its key's.
        if Arc::strong_count(&external.extent) > 2 {
            return Err(external);
        }
        self.withdraw_external(external)
    }

    /// Deregisters memory, unless it is another engine's. A WQE that still needs it fails with
    /// [`Failure::LocalProtection`](crate::Failure::LocalProtection), and does not touch it.
    pub fn withdraw_external(&mut self, external: External) -> Result<(), External> {
        self.end_borrows();
        self.objects.keys.withdraw(external)
    }

    /// `ibv_reg_mr`: registers memory under one key, which is both its lkey and its rkey. That is
    /// `key` if it is given and free, and otherwise random.
    ///
    /// # Safety
    /// As for [`Engine::register_external`], until it is deregistered. It is valid to write if
    /// `attributes` allow any write.
    pub unsafe fn register_memory(
        &mut self,
        memory: NonNull<[u8]>,
        attributes: MrAttributes,
        key: Option<u32>,
    ) -> Result<u32, Error> {
        // SAFETY: the caller makes the same promise.
        let extent = unsafe { self.extent(memory) }?;
        self.objects.users.acquire(attributes.domain.into());
        Ok(self.objects.keys.register_keyed(&mut self.objects.random, extent, attributes, key))
    }

    /// Gives a new engine the keyed regions of `other`, under the same keys, and shares its windows.
    ///
    /// # Safety
    /// The promise for each region holds until it is deregistered from this engine too.
    pub unsafe fn copy_regions(&mut self, other: &Self) {
        for (key, memory, attributes) in other.objects.keys.keyed() {
            // SAFETY: the caller makes the same promise.
            let _ = unsafe { self.register_memory(memory, attributes, Some(key)) };
        }
        self.share_windows(other);
    }

    /// Lets the peers of every domain read `bytes` from address 0, under `key` if that is free.
    pub fn publish(&mut self, key: u32, bytes: &'static [u8]) -> Result<(), Error> {
        // SAFETY: the bytes last for ever, and the key allows no write.
        unsafe { self.extent(bytes.into()) }.map(|extent| self.objects.keys.publish(key, extent))
    }

    /// `ibv_rereg_mr`: changes a keyed region, and returns whether it exists. WQEs that are posted
    /// on it survive only a change of rights that leaves it as writable as it was.
    ///
    /// # Safety
    /// As for [`Engine::register_memory`].
    pub unsafe fn reregister_memory(
        &mut self,
        key: u32,
        memory: NonNull<[u8]>,
        attributes: MrAttributes,
    ) -> bool {
        self.end_borrows();
        self.objects.keys.change_rights(key, memory, attributes)
            || (self.deregister_memory(key)
                // SAFETY: the caller makes the same promise.
                && unsafe { self.register_memory(memory, attributes, Some(key)) }.is_ok())
    }

    /// Withdraws a keyed region, and returns whether it existed and had no windows.
    pub fn deregister_memory(&mut self, key: u32) -> bool {
        self.end_borrows();
        let domain = self.objects.keys.deregister(key);
        domain.inspect(|&domain| self.objects.users.release(domain.into())).is_some()
    }

    /// Withdraws the windows and keyed regions of every domain that matches.
    pub fn deregister_domains(&mut self, matches: impl Fn(Domain) -> bool) {
        let windows = self.objects.keys.windows.lock().map(|it| it.in_domains(&matches));
        for key in windows.unwrap_or_default() {
            self.deallocate_window(key);
        }
        for key in self.objects.keys.in_domains(matches) {
            self.deregister_memory(key);
        }
    }

    /// The number of packets by which peers have accessed the program's own memory.
    #[inline]
    pub fn remote_accesses(&self) -> u64 {
        self.objects.keys.accesses.load(Relaxed)
    }

    fn end_borrows(&mut self) {
        self.router.all_mut().for_each(|backend| backend.end_borrows());
    }

    /// # Safety
    /// As for [`Engine::register_external`].
    unsafe fn extent(&mut self, memory: NonNull<[u8]>) -> Result<Extent, Error> {
        if self.router.card_mut().is_some() {
            let message = "a card cannot use external memory: copy to and from a `Buffer`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the caller vouches for the memory until it is withdrawn.
        Ok(unsafe { Extent::new(memory, self.objects.keys.accesses.clone()) })
    }
}
