//! The spinning ends of a TCP or RDMA connection.

use std::io::{self, ErrorKind, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use enara_rdma::{Buffer, Endpoint, Event, Qp, Request};

/// The length of a bulk write.
pub const WRITE: usize = 1 << 20;

const TIMEOUT: Duration = Duration::from_secs(10);

pub fn spinning(socket: TcpStream) -> Result<TcpStream> {
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub fn pattern() -> Vec<u8> {
    let mut bytes = vec![0; WRITE];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Repeats `step` until it has a result.
pub fn spin<T>(mut step: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut since = None;
    for polls in 1u64.. {
        if let Some(result) = step()? {
            return Ok(result);
        } else if polls.is_multiple_of(1 << 12)
            && since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT
        {
            break;
        }
    }
    bail!("the other end did not answer")
}

pub fn progress(outcome: io::Result<usize>) -> Result<usize> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        outcome => Ok(outcome?),
    }
}

pub fn write_all(mut socket: &TcpStream, mut bytes: &[u8]) -> Result<()> {
    spin(|| {
        bytes = &bytes[progress(socket.write(bytes))?..];
        Ok(bytes.is_empty().then_some(()))
    })
}

/// An end of one RDMA connection, with two receives of `len` bytes posted.
pub struct Connection {
    pub endpoint: Endpoint,
    pub qp: Qp,
}

impl Connection {
    pub fn new(mut endpoint: Endpoint, qp: Qp, len: usize) -> Result<Self> {
        for _ in 0..2 {
            let buffer = endpoint.alloc(len)?;
            endpoint.post_receive(qp, buffer)?;
        }
        Ok(Self { endpoint, qp })
    }

    /// Sends a copy of `bytes`, at once.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let buffer = self.endpoint.alloc_from(bytes)?;
        self.endpoint.post(self.qp, Request::send(buffer).unsignalled())?;
        Ok(self.endpoint.flush()?)
    }

    /// Returns a message if one has arrived. The caller must post the buffer again.
    pub fn try_receive(&mut self) -> Result<Option<Buffer>> {
        match self.endpoint.poll()? {
            Some(Event::Completed(done)) => Ok(done.outcome().map(|()| done.into_buffer())?),
            Some(Event::Closed { reason, .. }) => bail!("the connection ended: {reason:?}"),
            _ => Ok(None),
        }
    }
}
