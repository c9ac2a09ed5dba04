//! Socket addresses.

use std::net::SocketAddr;

use libc::{AF_INET, AF_INET6, in_addr, in6_addr, sockaddr, sockaddr_in, sockaddr_in6};

use super::failure::{Result, invalid};
use super::values::null;

/// A `const struct sockaddr *`, which is as long as its family says.
#[repr(transparent)]
pub(crate) struct Sockaddr(*const sockaddr);

impl Sockaddr {
    pub fn get(&self, name: &str) -> Result<SocketAddr> {
        if self.0.is_null() {
            return Err(null(name));
        }
        // SAFETY: by the contract it starts with its family, and is that family's struct.
        unsafe {
            match self.0.cast::<libc::sa_family_t>().read().into() {
                AF_INET => {
                    let v4 = self.0.cast::<sockaddr_in>().read_unaligned();
                    Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
                }
                AF_INET6 => {
                    let v6 = self.0.cast::<sockaddr_in6>().read_unaligned();
                    Ok((v6.sin6_addr.s6_addr, u16::from_be(v6.sin6_port)).into())
                }
                other => Err(invalid(format_args!(
                    "`{name}` has the address family {other}: set AF_INET or AF_INET6"
                ))),
            }
        }
    }
}

#[repr(C)]
pub(crate) union enara_sockaddr {
    any: sockaddr,
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

impl From<SocketAddr> for enara_sockaddr {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        let port = address.port().to_be();
        match address {
            SocketAddr::V4(address) => Self {
                v4: sockaddr_in {
                    sin_family: AF_INET as _,
                    sin_port: port,
                    sin_addr: in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(address) => Self {
                v6: sockaddr_in6 {
                    sin6_family: AF_INET6 as _,
                    sin6_port: port,
                    sin6_flowinfo: 0,
                    sin6_addr: in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: 0,
                },
            },
        }
    }
}
