//! What commands assume about a device that `enara bind` took from the kernel, or shares with it.

use std::net::IpAddr;

use super::net::Settings;
use super::record::Record;
use super::{Error, Host, xdp};

/// The library's, which a veth or a loopback can exceed.
const MAX_MTU: u32 = 9216;

#[derive(Debug, Default, PartialEq)]
pub struct Defaults {
    /// The name that the interface had.
    pub interface: Option<String>,
    /// Its addresses and their prefix lengths: primary first, and none link-local.
    pub addresses: Vec<(IpAddr, u8)>,
    /// The gateways of its default routes, preferred first.
    pub gateways: Vec<IpAddr>,
    pub mtu: Option<u32>,
    /// The user accepted no-IOMMU mode.
    pub allow_no_iommu: bool,
}

impl Defaults {
    /// For a `--device` value. Nothing is assumed about a model, or a device bound by other means.
    pub fn of(device: &str) -> Result<Self, Error> {
        let Ok(address) = device.parse() else {
            let interface = xdp::look_up(device)?.map(|(interface, _)| interface);
            return Ok(Record { interface, ..Record::default() }.into());
        };
        Ok(Host::this().record(address)?.map(Self::from).unwrap_or_default())
    }
}

impl From<Record> for Defaults {
    fn from(record: Record) -> Self {
        let interface = record.interface.as_ref();
        Self {
            interface: interface.map(|it| it.name.clone()),
            addresses: interface.map(Settings::routable_addresses).unwrap_or_default(),
            gateways: interface.map(Settings::gateways).unwrap_or_default(),
            mtu: interface.map(|it| it.mtu.min(MAX_MTU)),
            allow_no_iommu: record.no_iommu,
        }
    }
}
