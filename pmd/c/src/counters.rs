//! Counters by name, so that a release can add some without changing a struct.

use std::ffi::{c_char, c_int};

use enara::Port;

use crate::boundary::{Failure, Handle, Out, Result, Text, c_string, required, slots, status};
use crate::port::enara_port;
use crate::queue::enara_queue;

#[repr(C)]
struct enara_counter {
    name: [c_char; 56],
    value: u64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_port_counters(
    port: Handle<enara_port>,
    counters: *mut enara_counter,
    count: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the contract.
        let slots = unsafe { slots(counters, count, "counters") }?;
        let all = all(&port.get()?.0);
        for (slot, (name, value)) in slots.iter_mut().zip(&all) {
            slot.write(enara_counter { name: c_string(name), value: *value });
        }
        Ok(all.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn enara_port_counter(port: Handle<enara_port>, name: Text, value: Out<u64>) -> c_int {
    status(|| find(all(&port.get()?.0), &name, value, "enara_port_counters"))
}

#[unsafe(no_mangle)]
extern "C" fn enara_queue_counter(
    queue: Option<&enara_queue>,
    name: Text,
    value: Out<u64>,
) -> c_int {
    status(|| {
        find(required(queue, "queue")?.inner.stats().iter(), &name, value, "enara_port_counters")
    })
}

fn all(port: &Port) -> Vec<(String, u64)> {
    let stats = port.stats();
    let totals = stats.total.iter().chain([("buffers_free", stats.buffers_free as u64)]);
    totals.map(|(name, value)| (name.to_owned(), value)).chain(stats.iter()).collect()
}

/// `list` says where the names are.
pub(crate) fn find(
    counters: impl IntoIterator<Item = (impl AsRef<str>, u64)>,
    name: &Text,
    value: Out<u64>,
    list: &str,
) -> Result<()> {
    let (name, value) = (name.get("name")?, required(value, "value")?);
    let Some((_, found)) = counters.into_iter().find(|(it, _)| it.as_ref() == name) else {
        let message = format_args!("there is no counter {name:?}: {list} lists them");
        return Err(Failure::new(libc::ENOENT, message));
    };
    value.write(found);
    Ok(())
}
