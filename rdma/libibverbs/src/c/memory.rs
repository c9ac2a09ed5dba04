//! Protection domains and memory regions.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

use enara_rdma_abi::*;
use enara_rdma_engine::{Domain, MrAttributes};
use rustix::mm::{Advice, madvise};

use super::*;
use crate::convert::rights;
use crate::require;

const REMOTE_CHANGES: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
/// Flags that ask for nothing that we would do differently.
const HINTS: u32 = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
const SUPPORTED: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_READ
    | REMOTE_CHANGES
    | IBV_ACCESS_MW_BIND
    | IBV_ACCESS_ZERO_BASED
    | HINTS;

/// A region's handle, lkey and rkey are all the engine's key.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Region {
    c: ibv_mr,
    iova: u64,
    access: u32,
}

impl Region {
    /// Checks the region, and faults its pages in. That may take long, and needs no adapter.
    fn memory(&self) -> Result<NonNull<[u8]>> {
        let Self { c: ibv_mr { addr, length, .. }, access, .. } = *self;
        require(access & !SUPPORTED == 0, Errno::OPNOTSUPP)?;
        let is_writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        require(is_writable || access & REMOTE_CHANGES == 0, Errno::INVAL)?;
        let ends = addr.addr().checked_add(length).and(self.start().checked_add(length as u64));
        require(ends.is_some(), Errno::INVAL)?;
        require(length == 0 || populate(addr.addr(), length, is_writable), Errno::FAULT)?;
        Ok(NonNull::slice_from_raw_parts(
            NonNull::new(addr.cast()).unwrap_or(NonNull::dangling()),
            length,
        ))
    }

    fn start(&self) -> u64 {
        if self.access & IBV_ACCESS_ZERO_BASED == 0 { self.iova } else { 0 }
    }

    fn attributes(&self, domain: Domain) -> MrAttributes {
        let local_write = self.access & IBV_ACCESS_LOCAL_WRITE != 0;
        let mw_bind = self.access & IBV_ACCESS_MW_BIND != 0;
        MrAttributes {
            domain,
            iova: self.start(),
            rights: rights(self.access),
            local_write,
            mw_bind,
        }
    }
}

/// Faults the pages in, as pinning them would. Returns whether they can all be used in this way.
/// Before Linux 5.14 that can only be assumed.
fn populate(start: usize, len: usize, is_writable: bool) -> bool {
    let advice = if is_writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    let skew = start % rustix::param::page_size();
    let page = ptr::without_provenance_mut(start - skew);
    // SAFETY: this advice changes no contents, and the kernel checks the range.
    start != 0
        && unsafe { madvise(page, skew + len, advice).is_ok() || madvise(page, 0, advice).is_err() }
}

/// `struct ibv_buf`, which programs cannot see into.
struct Allocation {
    pd: *mut ibv_pd,
    start: *mut u8,
    layout: Layout,
}

impl Allocation {
    unsafe fn check(
        this: *const Self,
        pd: *mut ibv_pd,
        start: *mut c_void,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the contract covers `this`, `pd` and `start`.
        unsafe {
            let this = this.as_ref().filter(|this| this.pd == pd).ok_or(Errno::INVAL)?;
            let end =
                start.addr().checked_sub(this.start.addr()).and_then(|at| at.checked_add(len));
            require(end.is_some_and(|end| end <= this.layout.size()), Errno::INVAL)
        }
    }
}

pub(super) unsafe fn new_domain(
    adapter: &mut Adapter,
    context: *mut ibv_context,
) -> Result<*mut ibv_pd> {
    // SAFETY: the contract covers `context`.
    unsafe { create(|_| Ok(ibv_pd { context, handle: adapter.create_domain(handle(context)?)? })) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the contract covers `context`.
    unsafe { null_or(call(|adapter| new_domain(adapter, context))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the contract covers `pd`.
    unsafe { errno_or_zero(destroy(pd, |adapter| adapter.destroy_domain(handle(pd)?))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    address: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the contract covers `pd` and `addr`.
    unsafe {
        null_or(create(|_| {
            let c = ibv_mr { context: input(pd)?.context, pd, addr, length, ..Default::default() };
            let region = Region { c, iova: address, access };
            let memory = region.memory()?;
            let key = call(|adapter| {
                let attributes = region.attributes(adapter.domain(handle(pd)?)?);
                adapter.register(memory, attributes)
            })?;
            Ok(Region { c: ibv_mr { handle: key, lkey: key, rkey: key, ..c }, ..region })
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    address: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the contract covers `pd` and `addr`.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, address, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the contract covers `pd` and `addr`.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    out: *mut *mut Allocation,
) -> *mut c_void {
    let layout = Layout::from_size_align(size, rustix::param::page_size()).ok();
    let layout = layout.filter(|_| size > 0 && !pd.is_null() && !out.is_null());
    // SAFETY: the contract covers `pd` and `out`.
    unsafe {
        null_or(layout.ok_or(Errno::INVAL).and_then(|layout| {
            let start = alloc_zeroed(layout);
            require(!start.is_null(), Errno::NOMEM)?;
            output(out, Box::into_raw(Box::new(Allocation { pd, start, layout }))).map(|()| start)
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_buf(allocation: *mut Allocation) {
    // SAFETY: the contract covers `allocation`.
    unsafe {
        if !allocation.is_null() {
            let Allocation { start, layout, .. } = *Box::from_raw(allocation);
            dealloc(start, layout);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    allocation: *mut Allocation,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the contract covers `pd`, `allocation` and `addr`.
    unsafe {
        let checked = Allocation::check(allocation, pd, addr, length);
        null_or(checked.map(|()| ibv_reg_mr(pd, addr, length, access)))
    }
}

/// No allocation is a dma-buf.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_export_buf_dmabuf_fd(_: *mut Allocation) -> c_int {
    minus_one_or_zero(Err(Errno::NODATA))
}

/// The struct has grown over time, so only the fields that its mask names are read.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: *mut ibv_pd, wanted: *mut ibv_mr_init_attr) -> *mut ibv_mr {
    const ADDRESS: u64 = IBV_REG_MR_MASK_ADDR as u64;
    const IOVA: u64 = IBV_REG_MR_MASK_IOVA as u64;
    const ALLOCATION: u64 = IBV_REG_MR_MASK_BUF as u64;
    const FILE: u64 = IBV_REG_MR_MASK_FD as u64;
    // SAFETY: the contract covers `pd` and `wanted`.
    unsafe {
        let checked = require(!wanted.is_null(), Errno::INVAL).and_then(|()| {
            let mask = (*wanted).comp_mask;
            require(mask & (ADDRESS | FILE) != ADDRESS | FILE, Errno::INVAL)?;
            require(mask & !(ADDRESS | IOVA | ALLOCATION) == 0, Errno::OPNOTSUPP)?;
            require(mask & ADDRESS != 0, Errno::INVAL)?;
            if mask & ALLOCATION != 0 {
                Allocation::check((*wanted).buf.cast(), pd, (*wanted).addr, (*wanted).length)?;
            }
            Ok(if mask & IOVA == 0 { (*wanted).addr.addr() as u64 } else { (*wanted).iova })
        });
        match checked {
            Ok(iova) => ibv_reg_mr_iova2(
                pd,
                (*wanted).addr,
                (*wanted).length,
                iova,
                (*wanted).access as u32,
            ),
            Err(errno) => null_or::<(), _>(Err(errno)),
        }
    }
}

/// After a failure the region is as it was, which is what -1 means here.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> c_int {
    // SAFETY: the contract covers `mr`, `pd` and `addr`.
    unsafe {
        minus_one_or_zero(call(|adapter| {
            require(flags != 0 && flags & !IBV_REREG_MR_FLAGS_SUPPORTED == 0, Errno::INVAL)?;
            let mut region = input(mr.cast::<Region>())?;
            if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
                region.c = ibv_mr { addr, length, ..region.c };
                region.iova = addr.addr() as u64;
            }
            if flags & IBV_REREG_MR_CHANGE_PD != 0 {
                region.c.pd = pd;
            }
            if flags & IBV_REREG_MR_CHANGE_ACCESS != 0 {
                region.access = access;
            }
            let attributes = region.attributes(adapter.domain(handle(region.c.pd)?)?);
            adapter.reregister(region.c.handle, region.memory()?, attributes)?;
            output(mr.cast(), region)
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the contract covers `mr`.
    unsafe {
        errno_or_zero(destroy(mr.cast::<Region>(), |adapter| adapter.deregister(input(mr)?.handle)))
    }
}
