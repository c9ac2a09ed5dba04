//! TimeWait (IBTA 12.9.8.4): a late copy of a REQ gets a REJ, and does not become a new request.
//! Likewise a copy of a SIDR_REQ gets the same reply.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use enara_rdma_proto::cm::{Body, Reason};

/// Long enough for Linux to repeat a REQ whose REJ was lost.
const LIFETIME: Duration = Duration::from_secs(10);

/// Beyond this many, the oldest entries end early.
const CAPACITY: usize = 1024;

/// A client's address and its communication id.
pub(super) type Client = (IpAddr, u32);

#[derive(Default)]
pub(super) struct TimeWait {
    /// When each connection ended, and our REJ or SIDR_REP if that is how.
    entries: BTreeMap<Client, (Duration, Option<Box<Body>>)>,
    order: VecDeque<Client>,
}

impl TimeWait {
    pub fn insert(&mut self, now: Duration, client: Client, answer: Option<&Body>) {
        if self.order.len() == CAPACITY
            && let Some(oldest) = self.order.pop_front()
        {
            self.entries.remove(&oldest);
        }
        if self.entries.insert(client, (now, answer.cloned().map(Box::new))).is_none() {
            self.order.push_back(client);
        }
    }

    /// The answer to a request that ended lately.
    pub fn answer(&self, now: Duration, client: Client) -> Option<Body> {
        let (_, answer) = self.entries.get(&client).filter(|(at, _)| now < *at + LIFETIME)?;
        Some(answer.as_deref().cloned().unwrap_or(Body::reject(Reason::Stale)))
    }
}
