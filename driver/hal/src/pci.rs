//! PCI addresses, and what sysfs says about a function.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use enara_defs::pci::{LLQ_BAR, REGISTER_BAR, is_ena};

/// The driver that hands a function to userspace.
pub const VFIO_DRIVER: &str = "vfio-pci";
/// The one that does so with no IOMMU and no MSI-X, for kernels that lack VFIO's no-IOMMU mode.
pub const UIO_DRIVER: &str = "uio_pci_generic";

/// Whether `driver` hands its functions to userspace.
pub fn is_userspace_driver(driver: &str) -> bool {
    [VFIO_DRIVER, UIO_DRIVER].contains(&driver)
}

const DEVICES: &str = "bus/pci/devices";

/// Where a function sits: `0000:00:06.0`, or `00:06.0` in domain 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    domain: u32,
    routing_id: u16,
}

/// Text that is no [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a PCI address; write one like 0000:00:06.0 or 00:06.0")]
pub struct AddressError(String);

impl Address {
    /// Bus (bits 15:8), device (7:3) and function (2:0).
    pub fn routing_id(self) -> u16 {
        self.routing_id
    }

    fn parse(text: &str) -> Option<Self> {
        let field = |digits: &str, max: u32| {
            let unsigned = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|&value| unsigned && value <= max)
        };
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
        let routing_id = field(bus, 0xff)? << 8 | field(device, 0x1f)? << 3 | field(function, 7)?;
        Some(Self { domain: field(domain, u32::MAX)?, routing_id: routing_id as u16 })
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Self::parse(text.trim()).ok_or_else(|| AddressError(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bus, slot] = self.routing_id.to_be_bytes();
        f.pad(&format!("{:04x}:{bus:02x}:{:02x}.{}", self.domain, slot >> 3, slot & 7))
    }
}

/// The IOMMU group of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    /// The group's number.
    pub id: u32,
    /// False for the stand-in that VFIO makes up in no-IOMMU mode.
    pub has_iommu: bool,
}

impl Group {
    /// The group's device node, given where `/dev` is.
    pub fn node(self, dev: &Path) -> PathBuf {
        let prefix = if self.has_iommu { "" } else { "noiommu-" };
        dev.join(format!("vfio/{prefix}{}", self.id))
    }
}

/// An ENA's folder in sysfs. Every call reads the present state.
#[derive(Clone, Debug)]
pub struct Function {
    address: Address,
    path: PathBuf,
}

impl Function {
    /// The ENA at `address`, given where sysfs is mounted.
    pub fn find(sysfs: &Path, address: Address) -> io::Result<Self> {
        let function = Self { address, path: sysfs.join(DEVICES).join(address.to_string()) };
        let remedy = "`enara devices` lists this machine's ENAs";
        match function.ids() {
            Some((vendor, device)) if is_ena(vendor, device) => Ok(function),
            Some((vendor, device)) => Err(io::Error::new(
                io::ErrorKind::NotFound,
                format!("{address} is not an ENA but a {vendor:04x}:{device:04x}; {remedy}"),
            )),
            None => Err(io::Error::new(
                io::ErrorKind::NotFound,
                format!("there is no PCI device at {address}; {remedy}"),
            )),
        }
    }

    /// Every ENA, in address order.
    pub fn all(sysfs: &Path) -> Vec<Self> {
        let mut all: Vec<_> = (fs::read_dir(sysfs.join(DEVICES)).into_iter().flatten())
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter_map(|address| Self::find(sysfs, address).ok())
            .collect();
        all.sort_by_key(Self::address);
        all
    }

    /// Where the function sits.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The path of one of its attributes.
    pub fn attribute(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The vendor and device ids.
    pub fn ids(&self) -> Option<(u16, u16)> {
        let id = |name| u16::try_from(hex(&self.read(name)?)?).ok();
        Some((id("vendor")?, id("device")?))
    }

    /// The kernel driver that has the function.
    pub fn driver(&self) -> Option<String> {
        self.link("driver")
    }

    /// Whether a program can open it.
    pub fn is_bound_to_userspace(&self) -> bool {
        self.driver().as_deref().is_some_and(is_userspace_driver)
    }

    /// The NUMA node, where the platform names one.
    pub fn numa_node(&self) -> Option<u32> {
        self.read("numa_node")?.parse().ok()
    }

    /// The IOMMU group. Without an IOMMU there is one only while vfio-pci has the function.
    pub fn group(&self) -> Option<Group> {
        let has_iommu = self.read("iommu_group/name").as_deref() != Some("vfio-noiommu");
        Some(Group { id: self.link("iommu_group")?.parse().ok()?, has_iommu })
    }

    /// Whether an IOMMU stands between the function and memory.
    pub fn has_iommu(&self) -> bool {
        self.group().is_some_and(|group| group.has_iommu)
    }

    /// The physical addresses of a BAR, if the function has it.
    pub fn bar(&self, index: u32) -> Option<Range<u64>> {
        inclusive_range(self.read("resource")?.lines().nth(index as usize)?)
    }

    /// The file that maps a BAR uncached. Only root can open it.
    pub fn bar_file(&self, index: u32) -> PathBuf {
        self.attribute(&format!("resource{index}"))
    }

    /// The file that a program locks while it has the function through UIO, which lets any number
    /// open it. UIO's own node will not do: closing that turns bus mastering off for everyone.
    pub fn uio_lock_file(&self) -> PathBuf {
        self.bar_file(REGISTER_BAR)
    }

    /// The file that maps the LLQ window write-combined. Only a prefetchable BAR has one.
    pub fn write_combining_file(&self) -> PathBuf {
        self.attribute(&format!("resource{LLQ_BAR}_wc"))
    }

    /// Bus addresses that the platform keeps for itself, such as the window for interrupts.
    pub(crate) fn reserved_ranges(&self) -> Vec<Range<u64>> {
        let text = self.read("iommu_group/reserved_regions").unwrap_or_default();
        text.lines().filter_map(inclusive_range).collect()
    }

    fn read(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.attribute(name)).ok()?.trim().to_owned())
    }

    fn link(&self, name: &str) -> Option<String> {
        Some(fs::read_link(self.attribute(name)).ok()?.file_name()?.to_str()?.to_owned())
    }
}

pub(crate) fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// Reads `0xFIRST 0xLAST ...`, where two zeros stand for nothing.
fn inclusive_range(line: &str) -> Option<Range<u64>> {
    let mut numbers = line.split_whitespace().map(hex);
    let (first, last) = (numbers.next()??, numbers.next()??);
    (last > first).then(|| first..last.saturating_add(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (typed, canonical) in [
            ("0000:00:06.0", "0000:00:06.0"),
            ("00:06.0", "0000:00:06.0"),
            (" 0:6.0\n", "0000:00:06.0"),
            ("00AB:Ff:1F.7", "00ab:ff:1f.7"),
            ("10000:01:00.0", "10000:01:00.0"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), canonical);
        }
        assert_eq!("12:06.3".parse::<Address>().unwrap().routing_id(), 0x1233);
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "eth0", "00:06", "00:20.0", "00:06.8", "100:06.0", "+0:06.0", "0:0:0:6.0"]
        {
            assert_eq!(text.parse::<Address>(), Err(AddressError(text.into())));
        }
    }

    #[test]
    fn an_absent_bar_has_no_range() {
        assert_eq!(inclusive_range("0xfe000000 0xfe3fffff 0x14220c"), Some(0xfe000000..0xfe400000));
        assert_eq!(inclusive_range("0x0000000000000000 0x0000000000000000 0x0"), None);
    }
}
