//! The kernel's TCP as a [`Network`], for `--kernel`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use enara::tcp::{StackStats, StreamStats};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

use super::network::{Network, News, Socket, unless_blocked};

const LISTENER: Token = Token(usize::MAX);

pub struct Kernel {
    poll: Poll,
    events: Events,
    listener: Option<TcpListener>,
}

impl Kernel {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poll: Poll::new()?, events: Events::with_capacity(256), listener: None })
    }

    fn watch(&self, stream: TcpStream, peer: SocketAddr) -> io::Result<Box<dyn Socket>> {
        stream.set_nodelay(true)?; // Ours holds nothing back either.
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let mut socket = KernelSocket { stream, peer };
        let (token, both) = (Token(socket.id()), Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut socket.stream, token, both)?;
        Ok(Box::new(socket))
    }
}

impl Network for Kernel {
    fn listen(&mut self, at: SocketAddr, backlog: u16) -> io::Result<()> {
        let mut listener = TcpListener::bind(at).map_err(|error| {
            let remedy = "give --listen one of this machine's addresses and a free port";
            io::Error::new(error.kind(), format!("cannot listen on {at} ({error}): {remedy}"))
        })?;
        rustix::net::listen(&listener, backlog.into())?;
        self.poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        self.listener = Some(listener);
        Ok(())
    }

    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>> {
        let Some(listener) = &self.listener else { return Ok(None) };
        unless_blocked(listener.accept())?.map(|(it, peer)| self.watch(it, peer)).transpose()
    }

    fn connect(&mut self, to: SocketAddr) -> io::Result<Box<dyn Socket>> {
        self.watch(TcpStream::connect(to).map_err(|error| explain(to, error))?, to)
    }

    fn poll(&mut self, timeout: Duration, news: &mut Vec<News>) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            outcome => outcome?,
        }
        news.extend(self.events.iter().map(|event| match event.token() {
            LISTENER => News::Listener,
            Token(id) => News::Socket(id),
        }));
        Ok(())
    }

    fn stats(&self) -> Option<StackStats> {
        None
    }
}

struct KernelSocket {
    stream: TcpStream,
    peer: SocketAddr,
}

impl Read for KernelSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).map_err(|error| explain(self.peer, error))
    }
}

impl Write for KernelSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes).map_err(|error| explain(self.peer, error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl Socket for KernelSocket {
    fn id(&self) -> usize {
        self.stream.as_raw_fd() as usize
    }

    fn peer(&self) -> SocketAddr {
        self.peer
    }

    fn shutdown(&mut self) -> io::Result<()> {
        self.stream.shutdown(Shutdown::Write).map_err(|error| explain(self.peer, error))
    }

    /// The kernel goes on sending after the process has gone.
    fn close(&mut self) -> io::Result<()> {
        self.shutdown()
    }

    fn abort(self: Box<Self>) {
        let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
    }

    fn stats(&self) -> Option<StreamStats> {
        None
    }
}

/// Names the peer, as our own stack's errors do.
fn explain(peer: SocketAddr, error: io::Error) -> io::Error {
    let message = match error.kind() {
        ErrorKind::WouldBlock => return error,
        ErrorKind::ConnectionRefused => {
            format!("{peer} did not accept the connection: check that it listens there")
        }
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::NotConnected => {
            format!("the connection to {peer} was reset")
        }
        _ => format!("the kernel cannot reach {peer} ({error}): check the routes and firewalls"),
    };
    io::Error::new(error.kind(), message)
}
