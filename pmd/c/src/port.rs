//! Opening and controlling a port.

use std::ffi::{c_char, c_int};
use std::time::SystemTime;

use enara::Port;

use crate::boundary::{Handle, Out, Text, nanos, required, status};
use crate::config::{self, enara_config};

#[derive(Clone)]
pub(crate) struct enara_port(pub Port);

#[unsafe(no_mangle)]
extern "C" fn enara_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_port_open(
    device: Text,
    config: *const enara_config,
    size: usize,
    port: Out<Handle<enara_port>>,
) -> c_int {
    status(|| {
        Handle::open(port, "port", || {
            // SAFETY: the contract.
            let config = unsafe { config::read(config, size) }?;
            Ok(enara_port(Port::open(device.get("device")?, config)?))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_close(port: Handle<enara_port>) -> c_int {
    status(|| Ok(port.close()?.map_or(Ok(()), |port| port.0.close())?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_port_reconfigure(
    port: Handle<enara_port>,
    config: *const enara_config,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: the contract.
        let config = unsafe { config::read(config, size) }?;
        Ok(port.get()?.0.reconfigure(|_| config)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_reset(port: Handle<enara_port>) -> c_int {
    status(|| Ok(port.get()?.0.reset()?))
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_tick(port: Handle<enara_port>) -> c_int {
    status(|| port.get().map(|port| port.0.tick()))
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_read_clock(
    port: Handle<enara_port>,
    time_ns: Out<u64>,
    error_bound_ns: Out<u64>,
) -> c_int {
    status(|| {
        let time_ns = required(time_ns, "time_ns")?;
        let reading = port.get()?.0.read_clock()?;
        let time = reading.time.duration_since(SystemTime::UNIX_EPOCH);
        time_ns.write(nanos(time.unwrap_or_default()));
        if let Some(error_bound_ns) = error_bound_ns {
            error_bound_ns.write(reading.error_bound.map_or(u64::MAX, nanos));
        }
        Ok(())
    })
}
