//! enara's TCP as a [`Network`].

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use enara::tcp::{Listener, Ready, Stack, StackStats, Stream, StreamStats};

use super::network::{Network, News, Socket, listens_at};

pub struct OnPort {
    stack: Stack,
    /// A listener takes connections to any of the host's addresses, so it has the one to keep.
    listener: Option<(Listener, IpAddr)>,
}

impl OnPort {
    pub fn new(stack: Stack) -> Self {
        Self { stack, listener: None }
    }
}

impl Network for OnPort {
    fn listen(&mut self, at: SocketAddr, backlog: u16) -> io::Result<()> {
        self.listener = Some((self.stack.listen(at.port(), backlog.into())?, at.ip()));
        Ok(())
    }

    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>> {
        let Some((listener, ip)) = &mut self.listener else { return Ok(None) };
        while let Some(stream) = listener.accept(Duration::ZERO)? {
            if listens_at(*ip, stream.local_addr().ip()) {
                return Ok(Some(socket(stream)));
            }
            stream.abort();
        }
        Ok(None)
    }

    fn connect(&mut self, to: SocketAddr) -> io::Result<Box<dyn Socket>> {
        self.stack.start_connect(to).map(socket)
    }

    fn poll(&mut self, mut timeout: Duration, news: &mut Vec<News>) -> io::Result<()> {
        self.stack.poll()?;
        self.stack.datagrams(|_| {}); // Or they would keep their buffers.
        while let Some(ready) = self.stack.next_ready(std::mem::take(&mut timeout))? {
            match ready {
                Ready::Stream(id) => news.push(News::Socket(id.index())),
                Ready::Listener(_) => news.push(News::Listener),
                _ => {}
            }
        }
        Ok(())
    }

    fn stats(&self) -> Option<StackStats> {
        Some(self.stack.stats())
    }
}

fn socket(mut stream: Stream) -> Box<dyn Socket> {
    stream.set_timeout(Duration::ZERO);
    Box::new(stream)
}

impl Socket for Stream {
    fn id(&self) -> usize {
        Stream::id(self).index()
    }

    fn peer(&self) -> SocketAddr {
        self.peer_addr()
    }

    fn shutdown(&mut self) -> io::Result<()> {
        Stream::shutdown(self)
    }

    fn close(&mut self) -> io::Result<()> {
        Stream::close(self)
    }

    fn abort(self: Box<Self>) {
        Stream::abort(*self);
    }

    fn stats(&self) -> Option<StreamStats> {
        Some(Stream::stats(self))
    }
}
