//! Reading and writing datagrams in place.

use std::ffi::c_int;

use enara::net::{Datagram, Mac, UdpTemplate};

use crate::boundary::{Handle, Out, Sockaddr, enara_packet, enara_sockaddr, required, status};
use crate::host::enara_host;
use crate::packet::bytes;

struct enara_udp(UdpTemplate);

#[repr(C)]
pub(crate) struct enara_datagram {
    payload: *mut u8,
    len: usize,
    source: enara_sockaddr,
    destination: enara_sockaddr,
}

impl From<Datagram<'_>> for enara_datagram {
    #[inline(always)]
    fn from(datagram: Datagram<'_>) -> Self {
        Self {
            payload: datagram.payload().as_ptr().cast_mut(),
            len: datagram.payload().len(),
            source: datagram.source().into(),
            destination: datagram.destination().into(),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn enara_host_datagram(
    host: Option<&enara_host>,
    packet: Option<&enara_packet>,
    datagram: Out<enara_datagram>,
) -> c_int {
    status(|| {
        let (host, packet) = (required(host, "host")?, required(packet, "packet")?.get()?);
        let datagram = required(datagram, "datagram")?;
        let Some(found) = host.0.datagram(packet) else { return Ok(false) };
        datagram.write(found.into());
        Ok(true)
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_host_reflect(
    host: Option<&enara_host>,
    packet: Option<&mut enara_packet>,
) -> c_int {
    status(|| Ok(required(host, "host")?.0.reflect(required(packet, "packet")?.get_mut()?)))
}

#[unsafe(no_mangle)]
extern "C" fn enara_udp_open(
    host: Handle<enara_host>,
    source_port: u16,
    to: Sockaddr,
    next_hop: Option<&Mac>,
    udp: Out<Handle<enara_udp>>,
) -> c_int {
    status(|| {
        Handle::open(udp, "udp", || {
            let (to, next_hop) = (to.get("to")?, *required(next_hop, "next_hop")?);
            Ok(enara_udp(host.get()?.0.udp_template(source_port, to, next_hop)?))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_udp_close(udp: Handle<enara_udp>) -> c_int {
    status(|| udp.close().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn enara_udp_write(
    udp: Option<&enara_udp>,
    packet: Option<&mut enara_packet>,
    len: usize,
) -> *mut u8 {
    bytes(|| Ok(required(udp, "udp")?.0.write(required(packet, "packet")?.get_mut()?, len)))
}

#[unsafe(no_mangle)]
extern "C" fn enara_udp_write_stale(
    udp: Option<&enara_udp>,
    packet: Option<&mut enara_packet>,
    len: usize,
) -> *mut u8 {
    bytes(|| {
        let (udp, packet) = (&required(udp, "udp")?.0, required(packet, "packet")?.get_mut()?);
        Ok(udp.write_stale_from(packet, udp.source().port(), len))
    })
}
