//! `enara rdma devices`

use std::collections::BTreeMap;
use std::fmt;

use enara_hal::pci::Function;
use enara_rdma::{Capabilities, Capability, Support};
use serde::Serialize;

use crate::host::Host;
use crate::output::{Report, table};

#[derive(Serialize)]
pub struct Devices {
    devices: Vec<RdmaDeviceRow>,
}

#[derive(Clone, Serialize)]
struct RdmaDeviceRow {
    name: String,
    state: &'static str,
    /// Why it is unavailable.
    reason: Option<String>,
    interface: Option<String>,
    transport: Option<String>,
    protocol: Option<String>,
    max_queue_pairs: Option<usize>,
    max_depth: Option<usize>,
    max_message: Option<usize>,
    capabilities: BTreeMap<String, String>,
    #[serde(skip)]
    offer: Option<Capabilities>,
}

pub fn run() -> Devices {
    let mut devices: Vec<_> = enara_rdma::devices().into_iter().map(describe).collect();
    if let Some(software) = devices.iter().find(|device| device.name == "udp").cloned() {
        let host = Host::this();
        devices.extend(host.enas().iter().map(|ena| on_ena(ena, host.interface(ena), &software)));
    }
    Devices { devices }
}

fn describe(device: enara_rdma::Device) -> RdmaDeviceRow {
    let offer = device.capabilities.as_ref().ok();
    let support = |offer: &Capabilities| {
        Capability::ALL.iter().map(|&it| (it.to_string(), offer.support(it).to_string())).collect()
    };
    RdmaDeviceRow {
        state: if offer.is_some() { "active" } else { "unavailable" },
        reason: device.capabilities.as_ref().err().map(ToString::to_string),
        transport: offer.map(|offer| offer.transport.to_string()),
        max_queue_pairs: offer.map(|offer| offer.max_queue_pairs),
        max_depth: offer.map(|offer| offer.max_depth),
        max_message: offer.map(|offer| offer.max_message),
        capabilities: offer.map(support).unwrap_or_default(),
        offer: offer.cloned(),
        name: device.name,
        interface: device.interface,
        protocol: device.protocol.map(|protocol| protocol.to_string()),
    }
}

/// An ENA runs software RoCE: through AF_XDP while it is bound to the kernel, otherwise through
/// VFIO or UIO.
fn on_ena(ena: &Function, interface: Option<String>, software: &RdmaDeviceRow) -> RdmaDeviceRow {
    let name = interface.as_ref().map_or(ena.address().to_string(), |name| format!("xdp:{name}"));
    let usable = interface.is_some() || ena.is_bound_to_userspace();
    let (state, reason) = match usable {
        true => (software.state, None),
        false => ("unavailable", Some(format!("it has no driver: run `enara bind {name}`"))),
    };
    RdmaDeviceRow { name, interface, state, reason, ..software.clone() }
}

impl Report for Devices {}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = ["DEVICE", "STATE", "INTERFACE", "PROTOCOL", "QUEUE PAIRS", "CAPABILITIES"];
        let rows = self.devices.iter().map(|device| {
            [
                Some(device.name.clone()),
                Some(device.state.into()),
                device.interface.clone(),
                device.protocol.clone(),
                device.max_queue_pairs.map(|most| most.to_string()),
                device.reason.clone().or(device.offer.as_ref().map(summary)),
            ]
            .map(|cell| cell.unwrap_or_else(|| "-".into()))
        });
        table(f, [header.map(String::from)].into_iter().chain(rows))
    }
}

/// One line for each level of support that some capability has.
fn summary(offer: &Capabilities) -> String {
    let lines = [Support::Native, Support::Emulated, Support::Absent].map(|support| {
        let having = Capability::ALL.iter().filter(|&&it| offer.support(it) == support);
        let names: Vec<_> = having.map(ToString::to_string).collect();
        (!names.is_empty()).then(|| format!("{support}: {}", names.join(", ")))
    });
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
