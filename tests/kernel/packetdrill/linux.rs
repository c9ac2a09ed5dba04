//! Linux's TCP behind a TAP interface, in real time. It needs a network namespace of its own.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use enara_net::tcp::Micros;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use crate::packet::Ends;
use crate::script::{Call, Outcome, Script, Variable, sysctls};
use crate::target::Target;

pub struct Linux {
    tap: File,
    start: Instant,
    sockets: HashMap<i64, OwnedFd>,
}

impl Linux {
    /// `defaults` is the shell code that every script starts with.
    pub fn new(script: &Script, defaults: &str, mtu: u16) -> Self {
        let routes = fs::read_to_string("/proc/net/route").unwrap();
        assert_eq!(routes.lines().skip(1).count(), 0, "this is not a new network namespace");
        let tap = enara_hal::tap::open("tap0").unwrap();
        let commands = format!(
            "link set tap0 address 02:00:00:00:00:01 mtu {mtu} addrgenmode none
             link set tap0 up
             link set lo up
             address add 192.0.2.1/24 dev tap0
             address add 2001:db8::1/64 dev tap0 nodad
             neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev tap0
             neighbour add 2001:db8::2 lladdr 02:00:00:00:00:02 dev tap0\n"
        );
        let mut ip =
            Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        ip.stdin.take().unwrap().write_all(commands.as_bytes()).unwrap();
        assert!(ip.wait().unwrap().success());
        // A namespace may be refused CUBIC as its default, so each socket asks for it.
        let settings = sysctls(defaults).chain(script.sysctls.iter().cloned());
        for (name, value) in settings.filter(|it| it.0 != "tcp_congestion_control") {
            fs::write(format!("/proc/sys/net/ipv4/{name}"), value).expect(&name);
        }
        Self { tap, start: Instant::now(), sockets: HashMap::new() }
    }

    fn try_call(&mut self, fd: i64, call: Call, new: i64, ends: &Ends) -> io::Result<i64> {
        if let Call::Socket = call {
            let family = if ends.ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
            let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            sockopt::set_tcp_congestion(&socket, "cubic")?;
            self.sockets.insert(fd, socket);
        }
        let socket = &self.sockets[&fd];
        match call {
            Call::Socket => {}
            Call::Listen(backlog) => {
                net::bind(socket, &SocketAddr::new(ends.local_ip(), ends.local_port))?;
                net::listen(socket, backlog)?;
            }
            Call::Accept => {
                let accepted = net::accept_with(socket, SocketFlags::NONBLOCK)?;
                self.sockets.insert(new, accepted);
                return Ok(new);
            }
            Call::Connect => {
                net::connect(socket, &SocketAddr::new(ends.remote_ip(), ends.remote_port))?;
            }
            Call::Write(len) => return Ok(io::write(socket, &vec![0; len])? as i64),
            Call::Read(len) => return Ok(io::read(socket, &mut vec![0; len][..])? as i64),
            Call::Shutdown => net::shutdown(socket, Shutdown::Write)?,
            Call::Close => drop(self.sockets.remove(&fd)),
            Call::Unread => return Ok(io::ioctl_fionread(socket)? as i64),
            Call::SendBuffer(size) => sockopt::set_socket_send_buffer_size(socket, size)?,
            Call::ReceiveBuffer(size) => sockopt::set_socket_recv_buffer_size(socket, size)?,
            Call::UserTimeout(time) => sockopt::set_tcp_user_timeout(socket, time)?,
        }
        Ok(0)
    }
}

impl Target for Linux {
    /// What Linux's own runner allows on a slow machine.
    const TOLERANCE: Micros = 14_000;
    const IS_LINUX: bool = true;

    fn now(&self) -> Micros {
        self.start.elapsed().as_micros() as Micros
    }

    fn output(&mut self, until: Micros) -> Option<(Micros, Vec<u8>)> {
        let left = Duration::from_micros(until.saturating_sub(self.now()));
        let timeout = Timespec::try_from(left).unwrap();
        poll(&mut [PollFd::new(&self.tap, PollFlags::IN)], Some(&timeout)).unwrap();
        let mut frame = vec![0; 1 << 14];
        let len = self.tap.read(&mut frame).ok()?;
        frame.truncate(len);
        Some((self.now(), frame))
    }

    fn input(&mut self, frame: &[u8]) {
        self.tap.write_all(frame).unwrap();
    }

    fn call(&mut self, fd: i64, call: Call, new: i64, ends: &Ends) -> Outcome {
        self.try_call(fd, call, new, ends).map_err(|errno| match errno {
            Errno::AGAIN => "EAGAIN".into(),
            Errno::INPROGRESS | Errno::ALREADY => "EINPROGRESS".into(),
            other => other.to_string(),
        })
    }

    fn variable(&self, fd: i64, variable: Variable) -> u64 {
        // Offsets in `struct tcp_info`, which only ever grows.
        let info = tcp_info(&self.sockets[&fd]);
        let word = |at: usize| u32::from_ne_bytes(*info[at..].first_chunk().unwrap()).into();
        match variable {
            Variable::Mss => word(16),
            Variable::Cwnd => word(80),
            Variable::BytesReceived => u64::from_ne_bytes(*info[128..].first_chunk().unwrap()),
        }
    }
}

#[expect(unsafe_code, reason = "rustix has no TCP_INFO")]
fn tcp_info(socket: &OwnedFd) -> [u8; 136] {
    let mut info = [0; 136];
    let (fd, mut len) = (socket.as_raw_fd(), info.len() as libc::socklen_t);
    let into = info.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes, which `info` has.
    let status = unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, into, &raw mut len) };
    assert_eq!((status, len as usize), (0, info.len()));
    info
}
