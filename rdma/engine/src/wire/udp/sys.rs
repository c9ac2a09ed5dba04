//! The socket calls that no safe wrapper makes without allocating or copying.

#![expect(unsafe_code, reason = "passes message headers to the kernel")]

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use enara_rdma_proto::wire::PORT;
use libc::{c_int, cmsghdr, iovec, mmsghdr, msghdr, sockaddr_in, sockaddr_in6};

/// The most messages in one call.
pub(super) const MESSAGES: usize = 16;

/// Room for the control messages that we send or ask for.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Control([[u8; 32]; 3]);

#[derive(Clone, Copy)]
#[repr(C)]
union Name {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

impl Name {
    /// RoCE's port at `ip`.
    fn new(ip: IpAddr) -> Self {
        // SAFETY: both are plain data, for which all zeros is a value.
        let mut name: Self = unsafe { zeroed() };
        match ip {
            IpAddr::V4(ip) => {
                name.v4.sin_family = libc::AF_INET as _;
                name.v4.sin_port = PORT.to_be();
                name.v4.sin_addr.s_addr = ip.to_bits().to_be();
            }
            IpAddr::V6(ip) => {
                name.v6.sin6_family = libc::AF_INET6 as _;
                name.v6.sin6_port = PORT.to_be();
                name.v6.sin6_addr.s6_addr = ip.octets();
            }
        }
        name
    }

    fn get(&self) -> SocketAddr {
        // SAFETY: every `Name` starts as zeros, and any bytes are a value of both.
        let (v4, v6) = unsafe { (self.v4, self.v6) };
        let ip = match c_int::from(v4.sin_family) {
            libc::AF_INET => Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr)).into(),
            _ => Ipv6Addr::from(v6.sin6_addr.s6_addr).into(),
        };
        SocketAddr::new(ip, u16::from_be(v4.sin_port))
    }
}

/// One message to send.
pub(super) struct Outgoing {
    pub to: IpAddr,
    /// How many of the call's pieces it has.
    pub pieces: usize,
    /// The size that GSO cuts it into.
    pub segment: Option<u16>,
    pub hop_limit: Option<u8>,
}

/// A datagram that has been received.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    /// Its sender or, from the error queue, where it was sent.
    pub peer: SocketAddr,
    pub len: usize,
    /// The size of the datagrams that GRO has joined in it.
    pub segment: usize,
    pub ds_field: u8,
    /// From the error queue: the error.
    pub errno: c_int,
}

/// The headers of a call, which are kept so that a call need not clear them.
pub(super) struct Headers {
    messages: [mmsghdr; MESSAGES],
    names: [Name; MESSAGES],
    controls: [Control; MESSAGES],
    vectors: Vec<iovec>,
}

// SAFETY: its pointers are set for each call, and mean nothing in between.
unsafe impl Send for Headers {}

impl Headers {
    /// `pieces` is the most that one call will send.
    pub fn new(pieces: usize) -> Box<Self> {
        // SAFETY: both are plain data, for which all zeros is a value.
        let (messages, names) = unsafe { zeroed() };
        let vectors = Vec::with_capacity(pieces.max(MESSAGES));
        Box::new(Self { messages, names, controls: Default::default(), vectors })
    }

    /// `sendmmsg`, of up to [`MESSAGES`] of `messages`. Returns how many the kernel took. It only
    /// reads the pieces, and a bad one is an error.
    pub fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        messages: impl Iterator<Item = Outgoing>,
        mut pieces: impl Iterator<Item = NonNull<[u8]>>,
    ) -> io::Result<usize> {
        self.vectors.clear();
        let mut count = 0;
        for (index, message) in messages.take(MESSAGES).enumerate() {
            let before = self.vectors.len();
            self.vectors.extend(pieces.by_ref().take(message.pieces).map(vector));
            self.names[index] = Name::new(message.to);
            let (control, mut len) = (&mut self.controls[index], 0);
            if let Some(size) = message.segment {
                len = control.put(len, libc::SOL_UDP, libc::UDP_SEGMENT, size);
            }
            if let Some(hops) = message.hop_limit.map(c_int::from) {
                len = match message.to {
                    IpAddr::V4(_) => control.put(len, libc::IPPROTO_IP, libc::IP_TTL, hops),
                    IpAddr::V6(_) => {
                        control.put(len, libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT, hops)
                    }
                };
            }
            self.messages[index].msg_hdr.msg_iovlen = (self.vectors.len() - before) as _;
            self.messages[index].msg_hdr.msg_controllen = len as _;
            count += 1;
        }
        let messages = self.link(count);
        // SAFETY: each header points to a name, vectors and control messages of the stated lengths.
        check(unsafe { libc::sendmmsg(socket.as_raw_fd(), messages, count as u32, 0) })
    }

    /// `recvmmsg` into up to [`MESSAGES`] of `slots`. Returns how many it filled.
    pub fn receive<'a>(
        &mut self,
        socket: BorrowedFd<'_>,
        slots: impl Iterator<Item = &'a mut [u8]>,
        flags: c_int,
    ) -> io::Result<usize> {
        self.vectors.clear();
        self.vectors.extend(slots.take(MESSAGES).map(|slot| vector(slot.into())));
        let count = self.vectors.len();
        for message in &mut self.messages[..count] {
            message.msg_hdr.msg_iovlen = 1;
            message.msg_hdr.msg_controllen = size_of::<Control>() as _;
        }
        let (fd, messages) = (socket.as_raw_fd(), self.link(count));
        // SAFETY: each header points to a name, a slot and room for control messages, all of the
        // stated lengths and all borrowed mutably.
        check(unsafe { libc::recvmmsg(fd, messages, count as u32, flags as _, ptr::null_mut()) })
    }

    /// What the last [`Headers::receive`] put in slot `index`.
    pub fn arrival(&self, index: usize) -> Arrival {
        let (len, peer) = (self.messages[index].msg_len as usize, self.names[index].get());
        let mut arrival = Arrival { peer, len, segment: len, ds_field: 0, errno: 0 };
        let filled = self.messages[index].msg_hdr.msg_controllen as _;
        for (level, kind, value) in self.controls[index].iter(filled) {
            let number = value.first_chunk().map_or(0, |&bytes| c_int::from_ne_bytes(bytes));
            match (level, kind) {
                (libc::SOL_UDP, libc::UDP_GRO) => arrival.segment = number as usize,
                (libc::IPPROTO_IP, libc::IP_TOS) => arrival.ds_field = *value.first().unwrap_or(&0),
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => arrival.ds_field = number as u8,
                (libc::IPPROTO_IP, libc::IP_RECVERR) | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR) => {
                    arrival.errno = number;
                }
                _ => {}
            }
        }
        arrival
    }

    /// Points the first `count` headers at their parts.
    fn link(&mut self, count: usize) -> *mut mmsghdr {
        let mut vectors = self.vectors.as_mut_ptr();
        let parts = self.names.iter_mut().zip(&mut self.controls);
        for (message, (name, control)) in self.messages[..count].iter_mut().zip(parts) {
            let header: &mut msghdr = &mut message.msg_hdr;
            header.msg_name = ptr::from_mut(name).cast();
            header.msg_namelen = size_of::<Name>() as u32;
            header.msg_control = ptr::from_mut(control).cast();
            header.msg_iov = vectors;
            vectors = vectors.wrapping_add(header.msg_iovlen as _);
        }
        self.messages.as_mut_ptr()
    }
}

impl Control {
    const HEADER: usize = size_of::<cmsghdr>();

    /// Writes a control message at offset `at`, and returns the offset of the next.
    fn put<T: Copy>(&mut self, at: usize, level: c_int, kind: c_int, value: T) -> usize {
        let len = Self::HEADER + size_of::<T>();
        let start = self.0.as_flattened_mut()[at..at + len].as_mut_ptr();
        // SAFETY: the header is plain data, and it and the value fit the bytes sliced above.
        unsafe {
            let mut header: cmsghdr = zeroed();
            header.cmsg_len = len as _;
            header.cmsg_level = level;
            header.cmsg_type = kind;
            start.cast::<cmsghdr>().write_unaligned(header);
            start.add(Self::HEADER).cast::<T>().write_unaligned(value);
        }
        at + len.next_multiple_of(size_of::<usize>())
    }

    /// The level, type and value of each control message in the first `filled` bytes.
    fn iter(&self, filled: usize) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = self.0.as_flattened().get(..filled).unwrap_or_default();
        std::iter::from_fn(move || {
            let start = rest.get(..Self::HEADER)?.as_ptr();
            // SAFETY: those bytes are as long as a header, and any bytes are a value of one.
            let header = unsafe { start.cast::<cmsghdr>().read_unaligned() };
            let len: usize = header.cmsg_len as _;
            let value = rest.get(Self::HEADER..len)?;
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            Some((header.cmsg_level, header.cmsg_type, value))
        })
    }
}

/// The MTU of an interface in the network namespace of `socket`.
pub(super) fn interface_mtu(socket: BorrowedFd<'_>, name: &str) -> io::Result<usize> {
    let mut request = enara_base::sys::ifreq(name);
    // SAFETY: this request reads an `ifreq`, and writes the member that is read here.
    unsafe {
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request))?;
        Ok(request.ifr_ifru.ifru_mtu as usize)
    }
}

fn vector(bytes: NonNull<[u8]>) -> iovec {
    iovec { iov_base: bytes.as_ptr().cast(), iov_len: bytes.len() }
}

fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
