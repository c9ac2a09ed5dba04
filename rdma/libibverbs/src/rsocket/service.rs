//! The thread that takes rdma_cm's events and completion events.
//!
//! With it a connection comes up while the program is elsewhere, as the kernel's would. It is also
//! the channels' only reader, so that no thread can take the event that another is waiting for.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::bell::lock;
use super::socket::Socket;
use super::verbs::{Channels, Token};
use crate::Result;

pub struct Service {
    channels: Arc<Channels>,
    /// Tokens are not used again, so a late event finds no socket.
    next_token: AtomicUsize,
    sockets: Mutex<FxHashMap<Token, Weak<Socket>>>,
}

impl Service {
    /// Opens the device. The thread runs until the process ends.
    pub fn start() -> Result<Arc<Self>> {
        let channels = Channels::open()?;
        let this = Arc::new(Self { channels, next_token: 1.into(), sockets: Mutex::default() });
        let service = this.clone();
        enara_rdma_engine::spawn_without_signals("enara-rsocket", move || service.run())
            .map_err(|_| Errno::NOMEM)?;
        Ok(this)
    }

    pub fn create_socket(&self, is_ipv6: bool) -> Result<Arc<Socket>> {
        let socket = Arc::new(Socket::new(self.channels.create_id(self.fresh_token())?, is_ipv6));
        self.register(&socket);
        Ok(socket)
    }

    fn fresh_token(&self) -> Token {
        self.next_token.fetch_add(1, Relaxed)
    }

    fn register(&self, socket: &Arc<Socket>) {
        let mut sockets = lock(&self.sockets);
        if sockets.len() == sockets.capacity() {
            sockets.retain(|_, it| it.strong_count() > 0);
        }
        sockets.insert(socket.token, Arc::downgrade(socket));
    }

    fn find(&self, token: Token) -> Option<Arc<Socket>> {
        lock(&self.sockets).get(&token)?.upgrade()
    }

    fn run(&self) {
        let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut sources = self.channels.descriptors().map(watch);
        loop {
            // An event may have been withdrawn since the poll. Other failures are for good.
            let [events, completions] = sources.each_ref().map(|it| !it.revents().is_empty());
            if (events && self.take_event().is_err_and(|errno| errno != Errno::AGAIN))
                || (completions && self.take_completion().is_err_and(|it| it != Errno::AGAIN))
            {
                return crate::warn("rsockets have lost their event channels");
            }
            let _ = poll(&mut sources, None);
        }
    }

    fn take_event(&self) -> Result<()> {
        let event = self.channels.next_event(|| self.fresh_token())?;
        if let Some(accepted) = self.find(event.token).and_then(|socket| socket.on_event(event)) {
            self.register(&accepted);
        }
        Ok(())
    }

    fn take_completion(&self) -> Result<()> {
        if let Some(socket) = self.find(self.channels.next_completion_event()?) {
            socket.on_completion_event();
        }
        Ok(())
    }
}
