//! The device, its contexts, what can be asked of them, and their asynchronous events.

use std::ffi::{c_char, c_int, c_uint};
use std::mem::offset_of;
use std::ptr;
use std::sync::OnceLock;

use enara_rdma_abi::*;
use rustix::io::Errno;

use super::*;
use crate::device::{PORT, Settings};
use crate::require;
use crate::sysfs::{CHARACTER_DEVICE, CHARACTER_DEVICES, DEVICES, NAME};

/// The only partition: the default one, with full membership.
const PARTITION_KEY: u16 = 0xffff;

#[repr(C)]
#[derive(Default)]
struct Device {
    c: ibv_device,
    /// Vendors' libraries look behind the struct, to see whether the device is theirs.
    not_theirs: [u64; 32],
    guid: u64,
}

#[repr(C)]
#[derive(Default)]
struct Context {
    extended: verbs_context,
    handle: Handle,
}

impl Object for ibv_context {
    unsafe fn handle(this: *const Self) -> Handle {
        // SAFETY: the contract covers `this`.
        unsafe { (*Context::around(this)).handle }
    }
}

impl Context {
    const OFFSET: usize = offset_of!(Self, extended.context);

    fn around(context: *const ibv_context) -> *mut Self {
        context.wrapping_byte_sub(Self::OFFSET).cast_mut().cast()
    }
}

/// It is made once, and never freed.
fn device(settings: &Settings) -> *mut ibv_device {
    static DEVICE: OnceLock<Token> = OnceLock::new();
    from_token(*DEVICE.get_or_init(|| {
        let mut device = Device { guid: settings.guid(), ..Device::default() };
        device.c.node_type = if settings.is_iwarp { IBV_NODE_RNIC } else { IBV_NODE_CA };
        device.c.transport_type =
            if settings.is_iwarp { IBV_TRANSPORT_IWARP } else { IBV_TRANSPORT_IB };
        for (field, text) in [
            (&mut device.c.name[..], NAME),
            (&mut device.c.dev_name, CHARACTER_DEVICE),
            (&mut device.c.dev_path, &format!("{CHARACTER_DEVICES}/{CHARACTER_DEVICE}")),
            (&mut device.c.ibdev_path, &format!("{DEVICES}/{NAME}")),
        ] {
            field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
        }
        Box::into_raw(Box::new(device)).expose_provenance()
    }))
}

pub(super) fn new_context(adapter: &mut Adapter) -> Result<*mut ibv_context> {
    let (handle, async_fd) = adapter.create_channel(None)?;
    let context = ibv_context {
        device: device(&adapter.device.settings),
        ops: ibv_context_ops {
            alloc_mw: Some(windows::alloc_mw),
            bind_mw: Some(windows::bind_mw),
            dealloc_mw: Some(windows::dealloc_mw),
            poll_cq: Some(completion::poll_cq),
            req_notify_cq: Some(completion::req_notify_cq),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            post_srq_recv: Some(post::post_srq_recv),
            ..Default::default()
        },
        cmd_fd: async_fd, // There are no commands, but programs expect a descriptor.
        async_fd,
        num_comp_vectors: completion::VECTORS as c_int,
        abi_compat: ptr::without_provenance_mut(usize::MAX), // The extended table is in front.
        ..Default::default()
    };
    // The headers answer EOPNOTSUPP themselves for every slot that is left empty.
    let extended = verbs_context {
        query_port: Some(query_port),
        query_device_ex: Some(query_device_ex),
        create_cq_ex: Some(completion::create_cq_ex),
        create_qp_ex: Some(qp::create_qp_ex),
        sz: size_of::<verbs_context>(),
        context,
        ..Default::default()
    };
    Ok(Box::into_raw(Box::new(Context { extended, handle }))
        .wrapping_byte_add(Context::OFFSET)
        .cast())
}

/// A list of one, ended by a null.
pub(super) unsafe fn list_of<T>(only: Result<*mut T>, count: *mut c_int) -> *mut *mut T {
    // SAFETY: the contract covers `count`.
    unsafe {
        let _ = output(count, only.is_ok().into());
        null_or(only.map(|only| Box::into_raw(Box::new([only, ptr::null_mut()]))))
    }
}

pub(super) unsafe fn free_list<T>(list: *mut *mut T) {
    // SAFETY: the contract covers `list`.
    unsafe {
        if !list.is_null() {
            drop(Box::from_raw(list.cast::<[*mut T; 2]>()));
        }
    }
}

/// Looks at the device behind a context.
unsafe fn ask<T>(
    context: *mut ibv_context,
    question: impl FnOnce(&crate::device::Device) -> Result<T>,
) -> Result<T> {
    // SAFETY: the contract covers `context`.
    unsafe {
        call(|adapter| adapter.channel_fd(handle(context)?).and_then(|_| question(&adapter.device)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the contract covers `count`.
    unsafe { list_of(shielded(|| Settings::read().map(|settings| device(&settings))), count) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: the contract covers `list`.
    unsafe { free_list(list) };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    device.wrapping_byte_add(offset_of!(ibv_device, name)).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: the contract covers `device`.
    unsafe { device.cast::<Device>().as_ref().map_or(0, |device| device.guid) }
}

/// The index is the kernel's, which does not know the device.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: the contract covers `device`.
    unsafe { null_or(input(device).and_then(|_| shielded(|| runtime::open(new_context)))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the contract covers `context`.
    unsafe {
        let closed = shielded(|| runtime::close(handle(context)?));
        minus_one_or_zero(closed.map(|()| drop(Box::from_raw(Context::around(context)))))
    }
}

/// Registered memory is reached through this process's own mappings, which `fork` leaves alone.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe { errno_or_zero(ask(context, |device| output(out, device.attributes()))) }
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _: *const u32,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        errno_or_zero(ask(context, |device| {
            let orig_attr = device.attributes();
            let (device_cap_flags_ex, phys_port_cnt_ex) =
                (orig_attr.device_cap_flags.into(), PORT.into());
            let all = ibv_device_attr_ex {
                orig_attr,
                device_cap_flags_ex,
                phys_port_cnt_ex,
                ..Default::default()
            };
            output_sized(out, size, all)
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe { query_port(context, port, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        errno_or_zero(ask(context, |device| output_sized(out, size, device.port(port.into())?)))
    }
}

/// The older calls show an empty entry as zeros.
unsafe fn gid_or_zeros(context: *mut ibv_context, port: u8, index: u32) -> Result<ibv_gid_entry> {
    // SAFETY: the contract covers `context`.
    unsafe {
        match ask(context, |device| device.gid(port.into(), index)) {
            Err(Errno::NODATA) => Ok(ibv_gid_entry::default()),
            entry => entry,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_uint,
    out: *mut ibv_gid,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        minus_one_or_zero(
            gid_or_zeros(context, port, index).and_then(|entry| output(out, entry.gid)),
        )
    }
}

/// It is private to rdma-core, but its tools use it. 1 is RoCEv2, and 0 anything else.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: c_uint,
    out: *mut u32,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        let is_v2 =
            gid_or_zeros(context, port, index).map(|entry| entry.gid_type == IBV_GID_TYPE_ROCE_V2);
        minus_one_or_zero(is_v2.and_then(|is_v2| output(out, is_v2.into())))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        errno_or_zero(ask(context, |device| {
            require(flags == 0, Errno::INVAL)?;
            output_sized(out, size, device.gid(port, index)?)
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        let count = ask(context, |device| {
            let entries = (0..).map_while(|index| device.gid(PORT.into(), index).ok());
            require(flags == 0 && entries.clone().count() <= room, Errno::INVAL)?;
            entries.enumerate().try_fold(0, |count, (index, entry)| {
                output_sized(out.wrapping_byte_add(index * size), size, entry).map(|()| count + 1)
            })
        });
        count.unwrap_or_else(|errno| -set_errno(errno) as isize)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    let exists = require(port == PORT && index == 0, Errno::INVAL);
    // SAFETY: the contract covers `context` and `out`.
    unsafe { minus_one_or_zero(ask(context, |_| exists.and_then(|()| output(out, PARTITION_KEY)))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, key: u16) -> c_int {
    // SAFETY: the contract covers `context`.
    unsafe {
        minus_one_or_zero(ask(context, |_| {
            require(port == PORT && key == PARTITION_KEY, Errno::NOENT)
        }))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    let convert = |_: &mut _, it: Notice| {
        Ok(ibv_async_event { element: from_token(it.token), event_type: it.kind })
    };
    // SAFETY: the contract covers `context` and `out`.
    unsafe {
        minus_one_or_zero(handle(context).and_then(|it| output(out, next_event(it, convert)?)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the contract covers `event`.
    unsafe {
        let _ = call(|adapter| {
            let ibv_async_event { element, event_type } = input(event)?;
            let object = match event_type {
                IBV_EVENT_CQ_ERR => handle(element.cast::<ibv_cq>()),
                IBV_EVENT_SRQ_LIMIT_REACHED => handle(element.cast::<ibv_srq>()),
                _ => handle(element.cast::<ibv_qp>()),
            };
            object.map(|object| adapter.acknowledge(object, 1))
        });
    }
}
