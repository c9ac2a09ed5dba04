//! The descriptors that all of a group's members hold, and how a newcomer gets them.
//!
//! The kernel renumbers a `SO_REUSEPORT` group when one of its sockets closes, so none may. Each is
//! therefore also in flight in the queue of a Unix socket, the store. That lasts while any member
//! holds it, and the kernel frees all of it with the last.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use enara_base::lock;
use enara_base::sys::set_option;
use enara_rdma_proto::wire::PORT;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Resource, Rlimit, Uid, geteuid, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::wire::udp::sources::SOCKET_BUFFER;

/// How long the members may take to answer, and how long the sockets of a group that has just ended
/// may take to close.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSING_TIME: Duration = Duration::from_millis(200);

const UDP_NO_CHECK6_RX: i32 = 102;

/// The most descriptors in a message.
const HANDLES: usize = 4;

/// A name in the abstract namespace, which like a port belongs to the network namespace.
pub fn name(of: impl std::fmt::Display) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("enara/roce/1/{of}"))
}

/// Whether an option failed because an emulator, such as qemu-user, lacks it. A group of one needs none.
pub fn is_emulated(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOPROTOOPT)
}

pub struct Handles {
    /// Where newcomers ask. Whichever member wakes first answers.
    pub listener: UnixListener,
    store: OwnedFd,
    pub claims: OwnedFd,
    pub connections: OwnedFd,
    /// The kernel lets only one user's sockets share a port.
    user: Uid,
}

impl Handles {
    /// Those of the group on `address`, which this starts if there is none.
    pub fn get(address: IpAddr) -> io::Result<Self> {
        let (name, start) = (name(format_args!("address/{address}"))?, Instant::now());
        loop {
            let (outcome, patience) = match UnixListener::bind_addr(&name) {
                Ok(listener) => (Self::create(listener, address), CLOSING_TIME),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    (Self::ask(&name), ANSWER_TIMEOUT)
                }
                Err(error) => return Err(error),
            };
            // A group may be starting or ending.
            let is_passing = |error: &io::Error| {
                use ErrorKind::{
                    AddrInUse, ConnectionRefused, ConnectionReset, Interrupted, UnexpectedEof,
                };
                matches!(
                    error.kind(),
                    AddrInUse | ConnectionRefused | ConnectionReset | Interrupted | UnexpectedEof
                )
            };
            match outcome {
                Err(error) if is_passing(&error) && start.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                outcome => return outcome,
            }
        }
    }

    /// Answers the newcomers that are waiting.
    pub fn serve(&self) -> io::Result<()> {
        loop {
            let newcomer = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted?.0,
            };
            if self.is_ours(&newcomer) && send(newcomer.as_fd(), &self.all()).is_err() {
                let _ = send(newcomer.as_fd(), &[]); // It takes that for a lack of descriptors.
            }
        }
    }

    /// Whether a connection is from the group's user.
    pub fn is_ours(&self, connection: &UnixStream) -> bool {
        socket_peercred(connection).is_ok_and(|peer| peer.uid == self.user)
    }

    /// The group's socket with this index, which is the next one if it does not exist yet.
    pub fn socket(&self, address: IpAddr, index: u32) -> io::Result<UdpSocket> {
        // Each message is one byte long, so the offset counts them.
        match set_option(self.store.as_fd(), libc::SOL_SOCKET, libc::SO_PEEK_OFF, &index) {
            Err(error) if index == 0 && is_emulated(&error) => {}
            outcome => outcome?,
        }
        match receive(self.store.as_fd(), RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let socket = bind(address)?;
                send(self.store.as_fd(), &[socket.as_fd()]).map(|()| socket.into())
            }
            stored => stored.map(|[socket]| socket.into()),
        }
    }

    pub fn all(&self) -> [BorrowedFd<'_>; HANDLES] {
        [self.listener.as_fd(), self.store.as_fd(), self.claims.as_fd(), self.connections.as_fd()]
    }

    fn create(listener: UnixListener, address: IpAddr) -> io::Result<Self> {
        // Without `SO_REUSEPORT`, this fails if any other socket has the port.
        drop(UdpSocket::bind((address, PORT))?);
        listener.set_nonblocking(true)?;
        // Connected to itself, it takes nobody else's messages, and has no limit on their number.
        let store = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
        store.bind(&socket2::SockAddr::unix("")?)?;
        store.connect(&store.local_addr()?)?;
        store.set_send_buffer_size(SOCKET_BUFFER)?;
        let file = || memfd_create("enara-roce", MemfdFlags::CLOEXEC);
        let store = store.into();
        Ok(Self { listener, store, claims: file()?, connections: file()?, user: geteuid() })
    }

    fn ask(name: &net::SocketAddr) -> io::Result<Self> {
        let group = UnixStream::connect_addr(name)?;
        let user = socket_peercred(&group)?.uid;
        if user != geteuid() {
            return Err(io::Error::new(
                ErrorKind::ResourceBusy,
                format!("user {} has it", user.as_raw()),
            ));
        }
        group.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let [listener, store, claims, connections] = receive(group.as_fd(), RecvFlags::empty())
            .map_err(|it| {
                if it.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { it }
            })?;
        Ok(Self { listener: listener.into(), store, claims, connections, user })
    }
}

fn bind(ip: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, PORT);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    let enable = |level, option| set_option(socket.as_fd(), level, option, &1);
    if ip.is_ipv4() {
        enable(libc::IPPROTO_IP, libc::IP_RECVTOS)?;
        // What it sends then has IPv4 id 0, as its ICRC assumes.
        set_option(socket.as_fd(), libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_DO)?;
    } else {
        enable(libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS)?;
        enable(libc::SOL_UDP, UDP_NO_CHECK6_RX)?; // RoCE peers send no UDP checksum.
    }
    enable(libc::SOL_UDP, libc::UDP_GRO)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into()).map(|()| socket)
}

fn send(to: BorrowedFd<'_>, handles: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(HANDLES))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(handles));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let mut attempt = || sendmsg(to, &[IoSlice::new(&[0])], &mut control, flags).map(drop);
    match attempt() {
        // The soft limit on a process's descriptors also bounds all that its user has in flight.
        Err(Errno::TOOMANYREFS) => {
            static RAISING: Mutex<()> = Mutex::new(());
            let (_alone, limit) = (lock(&RAISING), getrlimit(Resource::Nofile));
            setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
            Ok(attempt().and(setrlimit(Resource::Nofile, limit))?)
        }
        outcome => Ok(outcome?),
    }
}

fn receive<const N: usize>(from: BorrowedFd<'_>, flags: RecvFlags) -> io::Result<[OwnedFd; N]> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(HANDLES))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    if recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?.bytes == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let handles = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(handles)) => handles.collect(),
        _ => Vec::new(),
    };
    // The kernel leaves out those that we have no room for.
    handles.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))
}
