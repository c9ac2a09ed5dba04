//! The VFIO calls that vfio-ioctls keeps private, or makes without returning their errors.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};

use vfio_bindings::bindings::vfio::*;

/// Offsets from `VFIO_BASE`, as in `linux/vfio.h`.
#[derive(Clone, Copy)]
enum Request {
    SetIommu = 2,
    GroupStatus = 3,
    SetContainer = 4,
    DeviceFd = 6,
    RegionInfo = 8,
    SetIrqs = 10,
}

/// # Safety
/// `argument` must be what `request` expects: a number, or a pointer to all that it reads or writes.
unsafe fn call<T>(fd: RawFd, request: Request, argument: *const T) -> io::Result<i32> {
    let number = u32::from(VFIO_TYPE) << 8 | (VFIO_BASE + request as u32);
    // SAFETY: the caller guarantees the argument.
    match unsafe { libc::ioctl(fd, number as _, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

const fn argsz<T>() -> u32 {
    size_of::<T>() as u32
}

pub fn group_is_viable(group: &File) -> io::Result<bool> {
    let mut status = vfio_group_status { argsz: argsz::<vfio_group_status>(), flags: 0 };
    // SAFETY: the kernel writes at most `argsz` bytes.
    unsafe { call(group.as_raw_fd(), Request::GroupStatus, &raw mut status) }?;
    Ok(status.flags & VFIO_GROUP_FLAGS_VIABLE != 0)
}

pub fn set_container(group: &File, container: &impl AsRawFd) -> io::Result<()> {
    let container = container.as_raw_fd();
    // SAFETY: the kernel reads one descriptor number.
    unsafe { call(group.as_raw_fd(), Request::SetContainer, &raw const container) }.map(drop)
}

pub fn set_iommu(container: &impl AsRawFd, kind: u32) -> io::Result<()> {
    let kind = std::ptr::without_provenance::<()>(kind as usize);
    // SAFETY: the argument is a number.
    unsafe { call(container.as_raw_fd(), Request::SetIommu, kind) }.map(drop)
}

pub fn open_device(group: &File, name: &CStr) -> io::Result<File> {
    // SAFETY: the kernel reads a C string, and returns a new descriptor that nobody else owns.
    unsafe { Ok(File::from_raw_fd(call(group.as_raw_fd(), Request::DeviceFd, name.as_ptr())?)) }
}

pub fn region(device: &File, index: u32) -> io::Result<vfio_region_info> {
    let argsz = argsz::<vfio_region_info>();
    let mut info = vfio_region_info { argsz, index, ..Default::default() };
    // SAFETY: the kernel writes at most `argsz` bytes.
    unsafe { call(device.as_raw_fd(), Request::RegionInfo, &raw mut info) }?;
    Ok(info)
}

/// Points the first interrupts of kind `index` at `events`, or turns that kind off if there are none.
pub fn set_irqs(device: &File, index: u32, events: &[BorrowedFd<'_>]) -> io::Result<()> {
    let data = if events.is_empty() { VFIO_IRQ_SET_DATA_NONE } else { VFIO_IRQ_SET_DATA_EVENTFD };
    let (flags, start, count) = (data | VFIO_IRQ_SET_ACTION_TRIGGER, 0, events.len() as u32);
    let argsz = argsz::<vfio_irq_set>() + count * argsz::<RawFd>();
    let mut words = vec![argsz, flags, index, start, count];
    words.extend(events.iter().map(|event| event.as_raw_fd() as u32));
    // SAFETY: `words` is a `vfio_irq_set` and its descriptors, `argsz` bytes in all.
    match unsafe { call(device.as_raw_fd(), Request::SetIrqs, words.as_ptr()) }? {
        0 => Ok(()),
        spare => Err(io::Error::other(format!("the kernel has {spare} of {count} vectors"))),
    }
}
