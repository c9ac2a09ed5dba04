//! A bare UDP socket with GSO and GRO: the most that `udp` could do, with no CRC, no copy into place
//! and no acknowledgements.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::Result;
use enara_base::sys::set_option;
use socket2::SockRef;

use crate::ends::progress;

const PORT: u16 = 7001;
const MAX_DATAGRAM: usize = 65_507;
/// The IP and UDP headers.
const HEADERS: usize = 28;

pub struct Bare {
    socket: UdpSocket,
    peer: SocketAddr,
    /// The bytes of a full GSO message.
    pub batch: usize,
}

impl Bare {
    pub fn open(own: [u8; 4], peer: [u8; 4], mtu: usize) -> Result<Self> {
        let (socket, segment) = (UdpSocket::bind(SocketAddr::from((own, PORT)))?, mtu - HEADERS);
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_recv_buffer_size(8 << 20)?;
        set_option(socket.as_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, &(segment as i32))?;
        set_option(socket.as_fd(), libc::SOL_UDP, libc::UDP_GRO, &1)?;
        Ok(Self { socket, peer: (peer, PORT).into(), batch: MAX_DATAGRAM / segment * segment })
    }

    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        progress(self.socket.send_to(bytes, self.peer))
    }

    pub fn receive(&self, into: &mut [u8]) -> Result<usize> {
        progress(self.socket.recv(into))
    }
}
