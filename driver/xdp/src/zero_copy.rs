//! When an interface may work on our buffers in place.
//!
//! With zero-copy every frame of a queue lands in our buffers, the kernel's own included, and
//! drivers drop a frame that needs two of them before our program can pass it on.

use enara_base::{Error, ErrorKind, XdpMode, fail};

use crate::interface::Interface;
use crate::options::Options;

/// The largest MTU at which ENA's kernel driver, among others, runs XDP in one buffer.
pub(super) const SINGLE_BUFFER_MTU: usize = 3498;

/// Built as a module, virtio_net can take the header of each zero-copy frame from a wrong address,
/// and then all that is sent is lost.
const UNRELIABLE_DRIVERS: [&str; 1] = ["virtio_net"];

/// What to ask of the kernel: zero-copy, copying, or `None` for whichever the driver has.
/// `multi_buffer` is whether the sockets take frames in pieces.
pub(super) fn choose(
    interface: &Interface,
    options: &Options<'_>,
    multi_buffer: bool,
) -> Result<Option<bool>, Error> {
    let frames_fit = multi_buffer || interface.mtu <= SINGLE_BUFFER_MTU;
    match options.zero_copy {
        Some(true) if !frames_fit => {
            let Interface { name, mtu, .. } = interface;
            let message = format!(
                "with zero-copy {name} would drop its longer frames, as its MTU is {mtu}: leave \
                 out zero-copy=on, or run `ip link set {name} mtu {SINGLE_BUFFER_MTU}`"
            );
            Err(Error::new(ErrorKind::InvalidInput, message))
        }
        Some(choice) => Ok(Some(choice)),
        None => {
            let harmless = frames_fit
                && options.filter.takes_everything()
                && options.mode != Some(XdpMode::Generic)
                && !UNRELIABLE_DRIVERS.contains(&&*interface.driver);
            Ok(if harmless { None } else { Some(false) })
        }
    }
}

/// Refuses to share an interface with fewer buffers than its own ring holds. Amazon's driver keeps
/// the buffer of a frame for the kernel until the ring comes round, which it then never would.
pub(super) fn check_ring(
    interface: &Interface,
    options: &Options<'_>,
    rx_ring: usize,
) -> Result<(), Error> {
    let Interface { name, rx_ring: own, .. } = interface;
    if options.zero_copy == Some(true) && !options.filter.takes_everything() && rx_ring < *own {
        fail!(
            InvalidInput,
            "with zero-copy {name} would stop receiving, as its Rx ring is deeper than the port's: \
             make the port's {own} deep, or run `ethtool -G {name} rx {rx_ring}`"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(device: &str, driver: &str, mtu: usize, split: bool) -> Result<Option<bool>, Error> {
        let interface = Interface { driver: driver.into(), mtu, ..Interface::default() };
        choose(&interface, &Options::parse(device)?, split)
    }

    #[test]
    fn a_shared_interface_copies_unless_asked() {
        assert_eq!(choice("eth0", "ena", 1500, false).unwrap(), None);
        assert_eq!(choice("eth0,udp=9000", "ena", 1500, false).unwrap(), Some(false));
        assert_eq!(choice("eth0,tcp=9000,mode=native", "ena", 9001, true).unwrap(), Some(false));
        assert_eq!(choice("eth0,udp=9000,zero-copy=on", "ena", 1500, false).unwrap(), Some(true));
    }

    #[test]
    fn the_interfaces_longest_frame_decides_and_not_the_ports() {
        assert_eq!(choice("eth0", "ena", 3498, false).unwrap(), None);
        assert_eq!(choice("eth0", "ena", 9001, false).unwrap(), Some(false));
        assert_eq!(choice("eth0", "ena", 9001, true).unwrap(), None);
        let error = choice("eth0,udp=9000,zero-copy=on", "ena", 9001, false).unwrap_err();
        assert!(error.to_string().contains("mtu 3498"), "{error}");
    }

    #[test]
    fn a_shared_interface_needs_a_buffer_for_each_slot_of_its_ring() {
        let interface = Interface { name: "eth0".into(), rx_ring: 2048, ..Interface::default() };
        let check = |device, depth| check_ring(&interface, &Options::parse(device).unwrap(), depth);
        let error = check("eth0,udp=9000,zero-copy=on", 1024).unwrap_err();
        assert!(error.to_string().contains("ethtool -G eth0 rx 1024"), "{error}");
        assert!(check("eth0,udp=9000,zero-copy=on", 2048).is_ok());
        assert!(check("eth0,udp=9000", 256).is_ok() && check("eth0,zero-copy=on", 256).is_ok());
    }

    #[test]
    fn virtio_net_copies_unless_asked() {
        assert_eq!(choice("eth0", "virtio_net", 1500, false).unwrap(), Some(false));
        assert_eq!(choice("eth0,zero-copy=on", "virtio_net", 1500, false).unwrap(), Some(true));
    }
}
