//! Gives a fresh interface the settings that its predecessor had.

use std::time::{Duration, Instant};
use std::{io, thread};

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};

use super::netlink::ask;
use super::{Settings, route};

/// An IPv6 address can be a route's source only once the link is up and the address proved unique.
const PATIENCE: Duration = Duration::from_secs(10);

/// Applies all that it can of `wanted` to the interface that now has the settings `present`, and
/// returns what it could not, with the reasons. What is in place already is left alone.
pub fn restore(wanted: &Settings, present: &Settings) -> Vec<String> {
    let index = present.index;
    let mut failures = Vec::new();
    let mut note = |what: &str, result: io::Result<()>| {
        failures.extend(result.err().map(|error| format!("{what} ({error})")));
    };

    if present.name != wanted.name {
        let name = LinkAttribute::IfName(wanted.name.clone());
        let renamed = set_up(index, false).and_then(|()| set(index, name));
        note(&format!("the name {}", wanted.name), renamed);
    }
    note(&format!("the MTU {}", wanted.mtu), set(index, LinkAttribute::Mtu(wanted.mtu)));
    note("the link's state", set_up(index, wanted.up));
    for address in &wanted.addresses {
        let mut message = address.message.clone();
        message.header.index = index;
        note(&format!("the address {}", address.text), add(Message::NewAddress(message), 0));
    }
    for (route, error) in add_routes(wanted, index) {
        note(&format!("the route {route}"), Err(error));
    }
    failures
}

/// A route can depend on others, so those that fail are tried again.
fn add_routes(wanted: &Settings, index: u32) -> Vec<(&str, io::Error)> {
    let mut deadline = None;
    let mut pending: Vec<_> = wanted.routes.iter().collect();
    loop {
        let mut failures = Vec::new();
        pending.retain(|it| {
            let message = Message::NewRoute(route::moved(it.message.clone(), wanted.index, index));
            let result = add(message, if it.preferred { 0 } else { NLM_F_APPEND });
            result.map_err(|error| failures.push((it.text.as_str(), error))).is_err()
        });
        if pending.is_empty() || Instant::now() > *deadline.get_or_insert(Instant::now() + PATIENCE)
        {
            return failures;
        }
        thread::sleep(Duration::from_millis(100));
    }
}

fn add(message: Message, flags: u16) -> io::Result<()> {
    match ask(message, NLM_F_ACK | NLM_F_CREATE | flags) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.map(drop),
    }
}

fn set(index: u32, attribute: LinkAttribute) -> io::Result<()> {
    change(index, |link| link.attributes.push(attribute))
}

fn set_up(index: u32, up: bool) -> io::Result<()> {
    change(index, |link| {
        link.header.change_mask = LinkFlags::Up;
        link.header.flags.set(LinkFlags::Up, up);
    })
}

fn change(index: u32, edit: impl FnOnce(&mut LinkMessage)) -> io::Result<()> {
    let mut link = LinkMessage::default();
    link.header.index = index;
    edit(&mut link);
    ask(Message::SetLink(link), NLM_F_ACK).map(drop)
}
