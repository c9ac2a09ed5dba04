//! Owning wrappers for the library's C functions.
//!
//! Comments call this "ownership": a wrapper's pointer came from the library, and stays valid until
//! the wrapper is dropped. The library's calls are thread-safe.

#![expect(unsafe_code, reason = "calls the library's C functions")]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use enara_rdma_abi::*;
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use rustix::io::Errno;
use socket2::SockAddr;

use crate::{Result, require};

const RESOLVE_TIMEOUT_MS: c_int = 2000;
const MAX_INLINE: u32 = 16;

type Pointer = *mut c_void;

unsafe extern "C" {
    safe fn rdma_get_devices(count: &mut c_int) -> *mut *mut ibv_context;
    fn rdma_free_devices(list: *mut *mut ibv_context);
    safe fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel);
    fn rdma_get_cm_event(channel: *mut rdma_event_channel, out: &mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
    fn rdma_create_id(
        channel: *mut rdma_event_channel,
        out: &mut *mut rdma_cm_id,
        context: Pointer,
        ps: u32,
    ) -> c_int;
    fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
    fn rdma_set_option(
        id: *mut rdma_cm_id,
        level: c_int,
        option: c_int,
        value: *const u8,
        len: usize,
    ) -> c_int;
    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> c_int;
    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
    fn rdma_resolve_addr(
        id: *mut rdma_cm_id,
        from: *const sockaddr,
        to: *const sockaddr,
        timeout: c_int,
    ) -> c_int;
    fn rdma_resolve_route(id: *mut rdma_cm_id, timeout: c_int) -> c_int;
    fn rdma_connect(id: *mut rdma_cm_id, offer: &mut rdma_conn_param) -> c_int;
    fn rdma_accept(id: *mut rdma_cm_id, offer: &mut rdma_conn_param) -> c_int;
    fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int;
    fn rdma_create_qp(id: *mut rdma_cm_id, pd: *mut ibv_pd, wanted: &mut ibv_qp_init_attr)
    -> c_int;
    fn rdma_destroy_qp(id: *mut rdma_cm_id);
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(
        context: *mut ibv_context,
        cqe: u32,
        cq_context: Pointer,
        channel: *mut ibv_comp_channel,
        vector: u32,
    ) -> *mut ibv_cq;
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel,
        cq: &mut *mut ibv_cq,
        cq_context: &mut Pointer,
    ) -> c_int;
    fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32);
    fn ibv_reg_mr(pd: *mut ibv_pd, addr: Pointer, length: usize, access: u32) -> *mut ibv_mr;
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
}

/// Names a socket in its events.
pub type Token = usize;

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(last_errno()) }
}

fn made<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(last_errno()) } else { Ok(object) }
}

/// # Safety
///
/// `address` is null, or has `len` readable bytes.
pub unsafe fn read_address(address: *const sockaddr, len: socklen_t) -> Result<SocketAddr> {
    let len = (len as usize).min(size_of::<sockaddr_in6>());
    require(!address.is_null() && len >= size_of::<sockaddr_in>(), Errno::INVAL)?;
    // SAFETY: the caller vouches for `len` bytes, and the storage is longer and starts as zeros.
    let copied = unsafe {
        SockAddr::try_init(|storage, _| {
            storage.cast::<u8>().copy_from(address.cast(), len);
            Ok(())
        })
    };
    copied.ok().and_then(|((), address)| address.as_socket()).ok_or(Errno::AFNOSUPPORT)
}

fn stored_address(storage: sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: the length is its own.
    unsafe { read_address((&raw const storage).cast(), size_of_val(&storage) as socklen_t).ok() }
}

/// An event of rdma_cm's, which has been acknowledged.
pub struct Event {
    /// For a request, the listener's.
    pub token: Token,
    pub kind: u32,
    pub status: c_int,
    pub private_data: Vec<u8>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub request: Option<Id>,
}

/// The event channel and the completion channel that all sockets share. Neither blocks.
pub struct Channels {
    events: *mut rdma_event_channel,
    completions: *mut ibv_comp_channel,
}

// SAFETY: ownership.
unsafe impl Send for Channels {}
// SAFETY: ownership.
unsafe impl Sync for Channels {}

impl Channels {
    pub fn open() -> Result<Arc<Self>> {
        let mut this = Self { events: made(rdma_create_event_channel())?, completions: null_mut() };
        let devices = made(rdma_get_devices(&mut 0))?;
        // SAFETY: the list has the one device, whose context outlives the list.
        unsafe {
            let context = *devices;
            rdma_free_devices(devices);
            this.completions = made(ibv_create_comp_channel(context))?;
        }
        for fd in this.descriptors() {
            rustix::io::ioctl_fionbio(fd, true)?;
        }
        Ok(Arc::new(this))
    }

    /// The event channel's, and the completion channel's.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: ownership, and a channel's descriptor lives as long as it does.
        unsafe { [(*self.events).fd, (*self.completions).fd].map(|fd| BorrowedFd::borrow_raw(fd)) }
    }

    pub fn create_id(self: &Arc<Self>, token: Token) -> Result<Id> {
        let (mut id, context) = (null_mut(), ptr::without_provenance_mut(token));
        // SAFETY: ownership.
        check(unsafe { rdma_create_id(self.events, &mut id, context, RDMA_PS_TCP) })?;
        Ok(Id { id, channels: self.clone() })
    }

    /// If it is a request, its new identifier is given `fresh`.
    pub fn next_event(self: &Arc<Self>, fresh: impl FnOnce() -> Token) -> Result<Event> {
        let mut taken = null_mut();
        // SAFETY: ownership. An event, its data and its identifier last until it is acknowledged.
        unsafe {
            check(rdma_get_cm_event(self.events, &mut taken))?;
            let rdma_cm_event { id, event: kind, status, param, .. } = *taken;
            let data = ptr::slice_from_raw_parts(
                param.conn.private_data.cast::<u8>(),
                param.conn.private_data_len.into(),
            );
            let mut event = Event {
                token: (*id).context.addr(),
                kind,
                status,
                private_data: data.as_ref().unwrap_or_default().to_vec(),
                local: stored_address((*id).route.addr.src_storage),
                peer: stored_address((*id).route.addr.dst_storage),
                request: None,
            };
            if kind == RDMA_CM_EVENT_CONNECT_REQUEST {
                (*id).context = ptr::without_provenance_mut(fresh());
                event.request = Some(Id { id, channels: self.clone() });
            }
            rdma_ack_cm_event(taken);
            Ok(event)
        }
    }

    /// The socket whose armed queue has a completion.
    pub fn next_completion_event(&self) -> Result<Token> {
        let (mut cq, mut context) = (null_mut(), null_mut());
        // SAFETY: ownership. The queue lasts until its event is acknowledged.
        unsafe {
            check(ibv_get_cq_event(self.completions, &mut cq, &mut context))?;
            ibv_ack_cq_events(cq, 1);
        }
        Ok(context.addr())
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        // SAFETY: ownership, and every identifier and queue holds a reference.
        unsafe {
            if !self.completions.is_null() {
                ibv_destroy_comp_channel(self.completions);
            }
            rdma_destroy_event_channel(self.events);
        }
    }
}

/// An `rdma_cm_id`. Dropping a request's rejects it.
pub struct Id {
    id: *mut rdma_cm_id,
    channels: Arc<Channels>,
}

// SAFETY: ownership.
unsafe impl Send for Id {}
// SAFETY: ownership. A socket's lock orders the calls that change the struct.
unsafe impl Sync for Id {}

impl Id {
    pub fn token(&self) -> Token {
        // SAFETY: ownership.
        unsafe { (*self.id).context.addr() }
    }

    /// It is for after `bind` and `listen`. Later changes come with an [`Event`].
    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: ownership.
        stored_address(unsafe { (*self.id).route.addr.src_storage })
    }

    pub fn set_option(&self, option: c_int, value: &[u8]) -> Result<()> {
        // SAFETY: ownership, and the value is only read.
        check(unsafe {
            rdma_set_option(self.id, RDMA_OPTION_ID, option, value.as_ptr(), value.len())
        })
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        // SAFETY: ownership, and the address is only read.
        check(unsafe { rdma_bind_addr(self.id, SockAddr::from(address).as_ptr().cast()) })
    }

    pub fn listen(&self, backlog: c_int) -> Result<()> {
        // SAFETY: ownership.
        check(unsafe { rdma_listen(self.id, backlog) })
    }

    pub fn resolve_address(&self, to: SocketAddr) -> Result<()> {
        let to = SockAddr::from(to);
        // SAFETY: ownership, and the address is only read.
        check(unsafe {
            rdma_resolve_addr(self.id, ptr::null(), to.as_ptr().cast(), RESOLVE_TIMEOUT_MS)
        })
    }

    pub fn resolve_route(&self) -> Result<()> {
        // SAFETY: ownership.
        check(unsafe { rdma_resolve_route(self.id, RESOLVE_TIMEOUT_MS) })
    }

    pub fn connect(&self, private_data: &[u8]) -> Result<()> {
        // SAFETY: ownership, and the data outlives the call.
        check(unsafe { rdma_connect(self.id, &mut parameters(private_data)) })
    }

    pub fn accept(&self, private_data: &[u8]) -> Result<()> {
        // SAFETY: ownership, and the data outlives the call.
        check(unsafe { rdma_accept(self.id, &mut parameters(private_data)) })
    }

    /// The context and the domain, which it has once it has a peer.
    fn device(&self) -> Result<(*mut ibv_context, *mut ibv_pd)> {
        // SAFETY: ownership.
        let (context, pd) = unsafe { ((*self.id).verbs, (*self.id).pd) };
        require(!context.is_null() && !pd.is_null(), Errno::NODEV).map(|()| (context, pd))
    }
}

/// A control message may find no receive, so RNR retries have no limit.
fn parameters(private_data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        flow_control: 1,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: ownership, and its queue pair holds a reference.
        unsafe { rdma_destroy_id(self.id) };
    }
}

/// Zeroed, registered memory. The device may change it at any time, so it is never lent out.
pub struct Region {
    start: NonNull<u8>,
    layout: Layout,
    mr: *mut ibv_mr,
}

// SAFETY: ownership.
unsafe impl Send for Region {}

impl Region {
    pub fn new(id: &Id, len: usize, access: u32) -> Result<Self> {
        let (_, pd) = id.device()?;
        let layout = Layout::from_size_align(len.max(1), 64).map_err(|_| Errno::NOMEM)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or(Errno::NOMEM)?;
        let mut this = Self { start, layout, mr: null_mut() };
        // SAFETY: the memory is freed only after it is deregistered.
        this.mr = made(unsafe { ibv_reg_mr(pd, start.as_ptr().cast(), len, access) })?;
        Ok(this)
    }

    pub fn address(&self, offset: usize) -> u64 {
        (self.start.addr().get() + offset) as u64
    }

    pub fn rkey(&self) -> u32 {
        // SAFETY: ownership.
        unsafe { (*self.mr).rkey }
    }

    /// The library checks the range against the key.
    pub fn sge(&self, offset: usize, len: usize) -> ibv_sge {
        // SAFETY: ownership.
        ibv_sge { addr: self.address(offset), length: len as u32, lkey: unsafe { (*self.mr).lkey } }
    }

    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.at(offset, from.len())?;
        // SAFETY: the range is inside, and `from` cannot be.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    }

    /// A peer that writes out of turn changes only which bytes are copied.
    pub fn read(&self, offset: usize, to: &mut [MaybeUninit<u8>]) -> Result<()> {
        let from = self.at(offset, to.len())?;
        // SAFETY: the range is inside, and `to` cannot be.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr().cast(), to.len()) };
        Ok(())
    }

    /// The aligned word at `index`.
    pub fn word(&self, index: usize) -> Result<&AtomicU64> {
        let word = self.at(index.saturating_mul(8), 8)?;
        // SAFETY: it is inside and aligned, and `write` needs the only reference.
        Ok(unsafe { AtomicU64::from_ptr(word.cast()) })
    }

    fn at(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.layout.size());
        require(is_inside, Errno::FAULT).map(|()| self.start.as_ptr().wrapping_add(offset))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: ownership. Memory that stays registered is leaked.
        unsafe {
            if self.mr.is_null() || ibv_dereg_mr(self.mr) == 0 {
                dealloc(self.start.as_ptr(), self.layout);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Registered(ibv_sge),
    Inline(&'a [u8]),
}

/// A work request for the send queue.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub wr_id: u64,
    pub opcode: u32,
    pub payload: Payload<'a>,
    pub remote: ibv_send_rdma,
    pub immediate: u32,
}

/// An identifier's queue pair, which signals every request, and its one completion queue.
pub struct QueuePair {
    id: Arc<Id>,
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    ops: ibv_context_ops,
    pub is_iwarp: bool,
}

// SAFETY: ownership.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(id: &Arc<Id>, max_send_wr: u32, max_recv_wr: u32) -> Result<Self> {
        let ((context, pd), channel) = (id.device()?, id.channels.completions);
        let token = ptr::without_provenance_mut(id.token());
        // SAFETY: ownership, and rdma_cm's context is never closed.
        unsafe {
            let cq = made(ibv_create_cq(context, max_send_wr + max_recv_wr, token, channel, 0))?;
            let is_iwarp = (*(*context).device).transport_type == IBV_TRANSPORT_IWARP;
            let mut this =
                Self { id: id.clone(), qp: null_mut(), cq, ops: (*context).ops, is_iwarp };
            let mut wanted = ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                cap: ibv_qp_cap {
                    max_send_wr,
                    max_recv_wr,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: MAX_INLINE,
                },
                qp_type: IBV_QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            check(rdma_create_qp(id.id, pd, &mut wanted))?;
            this.qp = (*id.id).qp;
            Ok(this)
        }
    }

    /// Posts them with one doorbell.
    pub fn post_send<const N: usize>(&self, requests: [Request<'_>; N]) -> Result<()> {
        let post = self.ops.post_send.ok_or(Errno::OPNOTSUPP)?;
        let mut sges = requests.map(|request| match request.payload {
            Payload::Registered(sge) => sge,
            Payload::Inline(bytes) => ibv_sge {
                addr: bytes.as_ptr().expose_provenance() as u64,
                length: bytes.len() as u32,
                lkey: 0,
            },
        });
        let (mut wrs, mut next) = ([ibv_send_wr::default(); N], null_mut());
        for ((wr, sge), request) in wrs.iter_mut().zip(&mut sges).zip(requests).rev() {
            if let Payload::Inline(_) = request.payload {
                wr.send_flags = IBV_SEND_INLINE;
            }
            wr.wr_id = request.wr_id;
            wr.opcode = request.opcode;
            wr.imm_data = request.immediate.to_be();
            wr.wr.rdma = request.remote;
            wr.num_sge = (sge.length > 0).into();
            wr.sg_list = sge;
            wr.next = next;
            next = wr;
        }
        // SAFETY: ownership. The list and the inline bytes outlive the call, and keys guard the rest.
        check(unsafe { post(self.qp, next, &mut null_mut()) })
    }

    pub fn post_recv(&self, wr_id: u64, mut sge: ibv_sge) -> Result<()> {
        let post = self.ops.post_recv.ok_or(Errno::OPNOTSUPP)?;
        let mut wr = ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: ownership. The request outlives the call, and its key guards the memory.
        check(unsafe { post(self.qp, &mut wr, &mut null_mut()) })
    }

    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]> {
        let poll = self.ops.poll_cq.ok_or(Errno::OPNOTSUPP)?;
        let start = room.as_mut_ptr().cast();
        // SAFETY: ownership. It fills as many entries as it returns, and no more than there are.
        unsafe {
            let count = usize::try_from(poll(self.cq, room.len() as c_int, start));
            Ok(std::slice::from_raw_parts(start, count.map_err(|_| Errno::IO)?))
        }
    }

    /// Asks for an event at the next completion.
    pub fn arm(&self) -> Result<()> {
        let arm = self.ops.req_notify_cq.ok_or(Errno::OPNOTSUPP)?;
        // SAFETY: ownership.
        check(unsafe { arm(self.cq, 0) })
    }

    pub fn disconnect(&self) {
        // SAFETY: ownership.
        unsafe { rdma_disconnect(self.id.id) };
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: ownership.
        unsafe {
            if !self.qp.is_null() {
                self.disconnect();
                rdma_destroy_qp(self.id.id);
            }
            ibv_destroy_cq(self.cq);
        }
    }
}
