//! A fake machine for tests: files in a temporary folder, with one ENA on the kernel's driver.

use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::{fs, io};

use enara_hal::pci::{Address, Function, UIO_DRIVER, VFIO_DRIVER};
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_packet_route::route::RouteMessage;
use tempfile::TempDir;

use super::machine::NO_IOMMU_MODE;
use super::net::{self, Network, Routing, Settings, Tuning};
use super::{BindOptions, Host, Step};

pub const ADDRESS: &str = "0000:00:06.0";
pub const POOL: &str = "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages";
const INDEX: u32 = 3;

pub struct FakeHost {
    host: Host,
    _folder: TempDir,
    pub routes: Vec<RouteMessage>,
}

pub fn address() -> Address {
    ADDRESS.parse().unwrap()
}

pub fn settings() -> Settings {
    FakeHost::new().settings(INDEX).unwrap()
}

fn attribute(name: &str) -> String {
    format!("sys/bus/pci/devices/{ADDRESS}/{name}")
}

impl FakeHost {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let routes = vec![
            net::route(2, "198.51.100.254", 254, 512),
            net::route(INDEX, "192.0.2.254", 254, 522),
        ];
        let machine = Self { host: Host { root: folder.path().into() }, _folder: folder, routes };
        for (name, value) in [
            ("vendor", "0x1d0f"),
            ("device", "0xec20"),
            ("numa_node", "-1"),
            ("driver_override", "(null)"),
            ("resource", "0xfe800000 0xfe803fff 0x0\n0x0 0x0 0x0\n0xfd000000 0xfd0fffff 0x0"),
            ("resource0", ""),
            ("resource2_wc", ""),
            ("net/eth1/ifindex", "3"),
        ] {
            machine.put(&attribute(name), value);
        }
        machine.link(&attribute("driver"), "../drivers/ena");
        machine.put("sys/module/ena/refcnt", "0");
        machine.put("proc/sys/kernel/random/boot_id", "this-boot");
        machine.put(POOL, "10");
        machine
    }

    pub fn with_iommu(self) -> Self {
        self.link(&attribute("iommu_group"), "../iommu_groups/5");
        self
    }

    /// The machine in the state that a bind leaves.
    pub fn bound(self) -> Self {
        self.put(NO_IOMMU_MODE, "N");
        self.bind_to(VFIO_DRIVER);
        self.load_vfio();
        self
    }

    /// The same after `bind --uio`.
    pub fn bound_to_uio(self) -> Self {
        self.bind_to(UIO_DRIVER);
        self.put("sys/module/uio_pci_generic/refcnt", "0");
        self
    }

    fn bind_to(&self, driver: &str) {
        let options =
            BindOptions { no_iommu: true, uio: driver == UIO_DRIVER, ..BindOptions::default() };
        let mut plan = self.plan_bind(&self.ena(), &options, self).unwrap();
        plan.steps
            .retain(|step| !matches!(step, Step::Load(_) | Step::Detach(_) | Step::Attach(_)));
        self.execute(&mut plan).unwrap();
        fs::remove_dir_all(self.path(attribute("net"))).unwrap();
        self.remove(&attribute("driver"));
        self.link(&attribute("driver"), &format!("../drivers/{driver}"));
    }

    pub fn load_vfio(&self) {
        for module in ["vfio", "vfio_pci", "vfio_iommu_type1"] {
            self.put(&format!("sys/module/{module}/refcnt"), "0");
        }
    }

    pub fn ena(&self) -> Function {
        self.ena_at(address()).unwrap()
    }

    pub fn put(&self, path: &str, text: &str) {
        fs::write(self.prepare(path), format!("{text}\n")).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        symlink(target, self.prepare(path)).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
    }

    fn prepare(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

impl Deref for FakeHost {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Network for FakeHost {
    fn settings(&self, index: u32) -> io::Result<Settings> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.attributes = vec![LinkAttribute::IfName("eth1".into()), LinkAttribute::Mtu(9001)];
        Ok(Settings::pick(&link, self.addresses()?, self.routes()?))
    }

    fn tuning(&self, _: &Settings) -> io::Result<Tuning> {
        Ok(Tuning::default())
    }
}

impl Routing for FakeHost {
    fn addresses(&self) -> io::Result<Vec<AddressMessage>> {
        Ok(vec![net::address(2, "198.51.100.1", 24), net::address(INDEX, "192.0.2.1", 24)])
    }

    fn routes(&self) -> io::Result<Vec<RouteMessage>> {
        Ok(self.routes.clone())
    }

    fn way_out(&self, _: IpAddr, to: IpAddr) -> Option<u32> {
        Some(if matches!(to, IpAddr::V4(to) if to.octets()[..3] == [192, 0, 2]) {
            INDEX
        } else {
            2
        })
    }
}
