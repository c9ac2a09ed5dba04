//! One stream as the user describes it. `--stream` and a stream file have the same keys.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use enara::net::Mac;

use crate::failure::Failure;
use crate::traffic::sizes::{self, Size};
use crate::units::{self, Rate};

pub const MAX_STREAMS: usize = 256;
/// Source ports, without the privileged ones.
pub const MAX_PORTS: u16 = u16::MAX - 1023;
/// A stamp numbers a stream's flows in 16 bits.
pub const MAX_FLOWS: u64 = 1 << 16;
const MAX_NAME: usize = 64;
const KEYS: &str = "name, to, to_port, from, from_port, flows, size, rate, count, burst, vlan, \
                    priority, dscp, ttl or mac";

/// What is `None` has its default.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub name: Option<String>,
    pub to: Option<Span<IpAddr>>,
    pub to_port: Option<Span<u16>>,
    pub from: Option<Span<IpAddr>>,
    pub from_port: Option<Span<u16>>,
    pub flows: Option<u16>,
    pub size: Option<Size>,
    pub rate: Option<Rate>,
    pub count: Option<u64>,
    pub burst: Option<u64>,
    pub vlan: Option<u16>,
    pub priority: Option<u8>,
    pub dscp: Option<u8>,
    pub ttl: Option<u8>,
    pub mac: Option<Mac>,
    /// Where the stream was written. Plain flags have no place.
    pub place: Option<String>,
    /// The keys that were given, each with its own place.
    pub given: BTreeMap<String, Option<String>>,
}

impl Spec {
    /// Sets `key`, which is written at `place` if that is not the stream's.
    pub fn set(&mut self, key: &str, text: &str, place: Option<String>) -> Result<(), String> {
        let key = key.trim().to_lowercase().replace('-', "_");
        let port = || ports(text).map(Some);
        let set = match &*key {
            "name" => name(text).map(|it| self.name = Some(it)),
            "to" => addresses(text).map(|(ips, port)| {
                (self.to, self.to_port) = (Some(ips), port.or(self.to_port));
            }),
            "from" => addresses(text).map(|(ips, port)| {
                (self.from, self.from_port) = (Some(ips), port.or(self.from_port));
            }),
            "to_port" => port().map(|it| self.to_port = it),
            "from_port" => port().map(|it| self.from_port = it),
            "flows" => flows(text).map(|it| self.flows = Some(it)),
            "size" => sizes::parse(text).map(|it| self.size = Some(it)),
            "rate" => units::rate(text).map(|it| self.rate = Some(it)),
            "count" => units::count(text).map(|it| self.count = Some(it)),
            "burst" => units::count(text).map(|it| self.burst = Some(it)),
            "vlan" => vlan(text).map(|it| self.vlan = Some(it)),
            "priority" => within(text, 0, 7).map(|it| self.priority = Some(it)),
            "dscp" => dscp(text).map(|it| self.dscp = Some(it)),
            "ttl" => within(text, 1, 255).map(|it| self.ttl = Some(it)),
            "mac" => mac(text).map(|it| self.mac = Some(it)),
            _ => return Err(format!("a stream has no key {key:.MAX_NAME$?}: use {KEYS}")),
        };
        set.map_err(|why| format!("{key} is wrong: {why}"))?;
        let is_port_twice = |ip: &str, is_in_text: bool| {
            key == ip && is_in_text && self.given.contains_key(&format!("{ip}_port"))
        };
        let has_port = units::peer(text).is_ok_and(|peer| peer.port.is_some());
        if self.given.contains_key(&key)
            || ["to", "from"].iter().any(|ip| is_port_twice(ip, has_port))
        {
            return Err(format!("{key} or its port is given twice: keep one"));
        }
        if has_port && ["to", "from"].contains(&&*key) {
            self.given.insert(format!("{key}_port"), place.clone());
        }
        self.given.insert(key, place);
        Ok(())
    }

    /// Takes what is missing from the plain flags.
    pub fn or(self, flags: &Self) -> Self {
        Self {
            to: self.to.or(flags.to),
            to_port: self.to_port.or(flags.to_port),
            flows: self.flows.or(flags.flows.filter(|_| self.from_port.is_none())),
            size: self.size.or(flags.size),
            rate: self.rate.or(flags.rate),
            count: self.count.or(flags.count),
            burst: self.burst.or(flags.burst),
            vlan: self.vlan.or(flags.vlan),
            dscp: self.dscp.or(flags.dscp),
            ..self
        }
    }

    /// Adds where `key`, or else the stream, was written.
    pub fn blame(&self, key: &str, mut failure: Failure) -> Failure {
        if let Some(place) = self.given.get(key).and_then(Option::as_ref).or(self.place.as_ref()) {
            failure.message = format!("{place}: {}", failure.message);
        }
        failure
    }
}

/// The value of `--stream`, such as `name=probe,rate=1k`.
pub fn parse(text: &str) -> Result<Spec, String> {
    // A comma that no key follows is part of a value, as in `rate=1,000`.
    let mut pairs: Vec<(&str, String)> = Vec::new();
    for part in text.trim().trim_end_matches(',').split(',') {
        match (part.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key, value.into())),
            (None, Some((_, value))) => *value += &format!(",{part}"),
            (None, None) => return Err("expected keys and values, such as size=128,rate=1k".into()),
        }
    }
    let mut spec = Spec { place: Some(format!("--stream {text:?}")), ..Spec::default() };
    pairs.iter().try_for_each(|(key, value)| spec.set(key, value, None))?;
    Ok(spec)
}

/// `len` addresses or ports in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<T> {
    pub first: T,
    pub len: u64,
}

pub trait Step: Copy {
    fn step(self, by: u64) -> Self;
}

impl Step for u16 {
    fn step(self, by: u64) -> Self {
        self + by as u16
    }
}

impl Step for IpAddr {
    fn step(self, by: u64) -> Self {
        match self {
            Self::V4(ip) => Self::V4((ip.to_bits() + by as u32).into()),
            Self::V6(ip) => Self::V6((ip.to_bits() + u128::from(by)).into()),
        }
    }
}

impl<T: Step> Span<T> {
    pub fn one(first: T) -> Self {
        Self { first, len: 1 }
    }

    pub fn last(self) -> T {
        self.first.step(self.len - 1)
    }

    /// Takes one digit, in base `len`, from `number`.
    pub fn pick(self, number: &mut u64) -> T {
        let digit = *number % self.len;
        *number /= self.len;
        self.first.step(digit)
    }
}

impl<T: Step + fmt::Display> fmt::Display for Span<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.len > 1 { write!(f, "-{}", self.last()) } else { Ok(()) }
    }
}

/// An address with or without a port, or a range of addresses.
fn addresses(text: &str) -> Result<(Span<IpAddr>, Option<Span<u16>>), String> {
    if let Ok(peer) = units::peer(text) {
        return Ok((Span::one(peer.ip), peer.port.map(Span::one)));
    }
    let ip = |text: &str| {
        let peer = units::peer(text).ok().filter(|peer| peer.port.is_none());
        peer.map(|peer| peer.ip).ok_or_else(|| {
            "expected an address such as 192.0.2.2 or 192.0.2.2:7, or a range such as \
             192.0.2.2-192.0.2.9; ranges of ports go in to_port and from_port"
                .to_owned()
        })
    };
    let (first, last) = units::range(text, ip)?;
    let more = match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => last.to_bits() - first.to_bits(),
        (IpAddr::V6(first), IpAddr::V6(last)) if first.to_bits() >> 32 == last.to_bits() >> 32 => {
            (last.to_bits() - first.to_bits()) as u32
        }
        _ => return Err("expected ends of one family that differ only in the last 32 bits".into()),
    };
    if first.is_multicast() != last.is_multicast() {
        return Err("expected only hosts or only multicast groups: make two streams".into());
    }
    Ok((Span { first, len: u64::from(more) + 1 }, None))
}

fn ports(text: &str) -> Result<Span<u16>, String> {
    let (first, last) = units::range(text, |text| within(text, 1, u16::MAX))?;
    Ok(Span { first, len: u64::from(last - first) + 1 })
}

fn name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_good =
        (1..=MAX_NAME).contains(&name.chars().count()) && !name.contains(char::is_control);
    is_good
        .then(|| name.into())
        .ok_or(format!("expected from 1 to {MAX_NAME} printable characters"))
}

fn mac(text: &str) -> Result<Mac, String> {
    let mut mac = Mac::default();
    hex::decode_to_slice(text.trim().replace([':', '-', '.'], ""), &mut mac)
        .map_err(|_| "expected a MAC address, such as 02:00:00:00:00:fe")?;
    Ok(mac)
}

pub fn flows(text: &str) -> Result<u16, String> {
    let flows = units::count(text).ok().filter(|&flows| flows <= MAX_PORTS);
    flows.ok_or_else(|| format!("expected from 1 to {MAX_PORTS}, as each takes a source port"))
}

pub fn vlan(text: &str) -> Result<u16, String> {
    within(text, 0, 4094)
}

pub fn dscp(text: &str) -> Result<u8, String> {
    within(text, 0, 63)
}

fn within<T>(text: &str, least: T, most: T) -> Result<T, String>
where
    T: Copy + PartialOrd + fmt::Display + std::str::FromStr,
{
    let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("expected a number from {least} to {most}"))
}
