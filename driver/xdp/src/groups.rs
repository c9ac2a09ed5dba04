//! The multicast addresses that the interface is asked to accept.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use enara_base::sys::set_option;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::interface::Interface;

/// A packet socket that receives nothing. The kernel counts each address that it adds, and takes
/// them back when it closes.
#[derive(Default)]
pub struct Groups(Option<OwnedFd>);

impl Groups {
    /// Adds `mac` to the interface's filter, or takes one addition back.
    pub fn set(&mut self, interface: &str, mac: [u8; 6], accept: bool) -> io::Result<()> {
        // Closing a packet socket takes milliseconds, so a port that joins no group has none.
        let socket = match &self.0 {
            Some(socket) => socket,
            None => {
                let flags = SocketFlags::CLOEXEC;
                self.0.insert(socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?)
            }
        };
        let mut request = libc::packet_mreq {
            mr_ifindex: Interface::named(interface)?.index as i32,
            mr_type: libc::PACKET_MR_MULTICAST as u16,
            mr_alen: mac.len() as u16,
            mr_address: [0; 8],
        };
        request.mr_address[..mac.len()].copy_from_slice(&mac);
        let option =
            if accept { libc::PACKET_ADD_MEMBERSHIP } else { libc::PACKET_DROP_MEMBERSHIP };
        set_option(socket.as_fd(), libc::SOL_PACKET, option, &request)
    }
}
