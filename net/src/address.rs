//! An address on a subnet.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use enara_base::{Error, ErrorKind};

use crate::wire::is_unicast;

/// One of a host's addresses with the length of its subnet's prefix, written `192.0.2.1/24`.
///
/// ```
/// let address: enara::net::Address = "192.0.2.1/24".parse()?;
/// assert!(address.contains([192, 0, 2, 200].into()));
/// # Ok::<(), enara::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    ip: IpAddr,
    prefix: u8,
}

impl Address {
    /// `ip` on the subnet of its first `prefix` bits.
    ///
    /// # Errors
    /// If `ip` is not unicast, or has fewer bits than `prefix`.
    pub fn new(ip: impl Into<IpAddr>, prefix: u8) -> Result<Self, Error> {
        let ip = ip.into();
        let bits = if ip.is_ipv4() { 32 } else { 128 };
        let message = if !is_unicast(ip) {
            format!("a host cannot have the address {ip}: give a unicast one")
        } else if prefix > bits {
            format!("{ip} cannot have a prefix of {prefix} bits: give at most {bits}")
        } else {
            return Ok(Self { ip, prefix });
        };
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// The address itself.
    pub fn ip(self) -> IpAddr {
        self.ip
    }

    /// The length of the prefix in bits.
    pub fn prefix(self) -> u8 {
        self.prefix
    }

    /// Whether `other` is on the same subnet.
    pub fn contains(self, other: IpAddr) -> bool {
        let shared = match (self.ip, other) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        shared >= u32::from(self.prefix)
    }

    /// The subnet's broadcast address. IPv6 has none, nor has a subnet of two (RFC 3021).
    pub(crate) fn broadcast(self) -> Option<IpAddr> {
        match self.ip {
            IpAddr::V4(ip) if self.prefix < 31 => {
                Some(IpAddr::V4((ip.to_bits() | u32::MAX >> self.prefix).into()))
            }
            _ => None,
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts = text.split_once('/');
        match parts.map(|(ip, prefix)| (ip.trim().parse::<IpAddr>(), prefix.trim().parse())) {
            Some((Ok(ip), Ok(prefix))) => Self::new(ip, prefix),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format!(
                    "{text:?} is not an address with its prefix length: give one such as \
                     192.0.2.1/24 or 2001:db8::1/64"
                ),
            )),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.ip, self.prefix)
    }
}
