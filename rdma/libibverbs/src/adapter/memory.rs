//! Memory regions and windows. Every shard has all of them, under the same keys.

#![expect(unsafe_code, reason = "passes on the program's word for its memory")]

use std::ptr::NonNull;

use enara_rdma_engine::{Domain, MrAttributes, MwType, can_share_addresses};
use rustix::io::Errno;

use super::Adapter;
use crate::device::Device;
use crate::{Result, errno, require};

impl Adapter {
    /// Returns the key.
    ///
    /// # Safety
    /// As for `Engine::register_memory`.
    pub unsafe fn register(&mut self, memory: NonNull<[u8]>, given: MrAttributes) -> Result<u32> {
        let mut key = None;
        for shard in self.shards.all() {
            // SAFETY: the caller makes the same promise.
            key = Some(unsafe { shard.engine.register_memory(memory, given, key) }.map_err(errno)?);
        }
        key.ok_or(Errno::NODEV)
    }

    /// # Safety
    /// As for `Engine::register_memory`.
    pub unsafe fn reregister(
        &mut self,
        key: u32,
        memory: NonNull<[u8]>,
        given: MrAttributes,
    ) -> Result<()> {
        self.check_no_windows(key)?;
        self.shards.all().try_for_each(|shard| {
            // SAFETY: the caller makes the same promise.
            require(unsafe { shard.engine.reregister_memory(key, memory, given) }, Errno::INVAL)
        })
    }

    pub fn deregister(&mut self, key: u32) -> Result<()> {
        self.check_no_windows(key)?;
        self.shards.all().try_for_each(|it| require(it.engine.deregister_memory(key), Errno::INVAL))
    }

    /// Returns its first rkey.
    pub fn allocate_window(&mut self, domain: Domain, kind: MwType) -> Result<u32> {
        let mut all = self.shards.all();
        let first = &mut all.next().ok_or(Errno::NODEV)?.engine;
        let key = first.allocate_window(domain, kind);
        all.for_each(|shard| shard.engine.share_windows(first));
        Ok(key)
    }

    pub fn deallocate_window(&mut self, key: u32) -> Result<()> {
        // No shard may be halfway through an access by the window.
        self.shards.take_all();
        require(self.shards.first().engine.deallocate_window(key), Errno::INVAL)
    }

    /// Opens another shard, with the memory of the first. Returns its index.
    pub(super) fn open_shard(&mut self) -> Result<usize> {
        let settings = &self.device.settings;
        // A port has one queue. On `udp` a failure to share would show only when connecting.
        require(settings.is_iwarp || (!settings.is_port && can_share_addresses()), Errno::BUSY)?;
        let mut engine = Device::open_engine(settings).map_err(errno)?;
        // SAFETY: the regions are deregistered from every shard at once.
        unsafe { engine.copy_regions(&self.shards.first().engine) };
        self.shards.add(engine)
    }

    /// It takes every shard, so that none can bind a window before the call ends.
    fn check_no_windows(&mut self, region: u32) -> Result<()> {
        self.shards.take_all();
        require(!self.shards.first().engine.has_windows(region), Errno::BUSY)
    }
}
