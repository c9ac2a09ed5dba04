//! Echoes one UDP socket's datagrams.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use super::counts::{Counts, Settings};
use crate::failure::Failure;
use crate::traffic::kernel::{RECEIVE_BUFFER, is_transient};
use crate::traffic::sizes::Framing;
use crate::traffic::workers::{Progress, Task};

const MAX_BURST: usize = 64;

#[repr(align(128))]
pub struct EchoTask<'a> {
    pub counts: Counts,
    socket: UdpSocket,
    index: usize,
    settings: Settings<'a>,
    buffer: Vec<u8>,
    progress: Progress,
}

/// Opens `count` sockets, among which the kernel divides the flows. Returns their address too.
pub fn listen(
    mut address: SocketAddr,
    count: usize,
    settings: Settings<'_>,
) -> io::Result<(Vec<EchoTask<'_>>, SocketAddr)> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let task = |index| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = UdpSocket::from(socket_with(family, SocketType::DGRAM, flags, None)?);
        sockopt::set_socket_reuseport(&socket, count > 1)?;
        sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER)?;
        bind(&socket, &address)?;
        address = socket.local_addr()?;
        let progress = Progress { sending: true, ..Progress::default() };
        let (counts, buffer) = (Counts::default(), vec![0; 1 << 16]);
        Ok(EchoTask { counts, socket, index, settings, buffer, progress })
    };
    let tasks = (0..count).map(task).collect::<io::Result<_>>()?;
    Ok((tasks, address))
}

impl EchoTask<'_> {
    fn echo(&mut self, now: u64) -> io::Result<()> {
        let (len, from) = self.socket.recv_from(&mut self.buffer)?;
        self.progress.received += 1;
        let payload = &self.buffer[..len];
        let answer = self.settings.tally.note(self.index, payload, now);
        let reply = match &answer {
            Some(answer) => &answer[..],
            None => {
                self.counts.add(len);
                if self.settings.sink {
                    return Ok(());
                }
                payload
            }
        };
        // One sender that cannot be reached must not end the service for the others.
        if self.socket.send_to(reply, from).is_ok() {
            let framing = Framing { ipv6: from.is_ipv6(), tagged: false, mtu: 0 };
            self.progress.sent += 1;
            self.progress.bytes += (len + framing.overhead()) as u64;
        }
        Ok(())
    }
}

impl Task for EchoTask<'_> {
    fn poll(&mut self, clock: &impl Fn() -> u64, may_send: bool) -> Result<(), Failure> {
        self.progress.sending = may_send;
        let (now, most) = (clock(), if may_send { MAX_BURST } else { 0 });
        match (0..most).try_for_each(|_| self.echo(now)) {
            Err(error) if !is_transient(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn wakeup(&self) -> Option<io::Result<OwnedFd>> {
        Some(self.socket.as_fd().try_clone_to_owned())
    }
}
