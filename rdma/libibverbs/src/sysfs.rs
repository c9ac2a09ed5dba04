//! The device's files in /sys and /dev, which programs read beside their verbs calls.
//!
//! They are generated in a folder of the user's when a program first looks for one.

use std::io::Write;
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use enara_base::files::{Content, generate};
use enara_rdma_proto::wire::gid;
use rustix::io::Errno;

use crate::device::Settings;
use crate::{Result, warn};

pub const NAME: &str = "enara0";
pub const CHARACTER_DEVICE: &str = "uverbs0";
pub const DEVICES: &str = "/sys/class/infiniband";
pub const CHARACTER_DEVICES: &str = "/sys/class/infiniband_verbs";

/// The folders that are replaced. The last three tell programs that a card can reach GPU memory,
/// which we cannot, so they do not exist.
const COVERED: [&str; 6] = [
    DEVICES,
    CHARACTER_DEVICES,
    "/dev/infiniband",
    "/sys/kernel/mm/memory_peers",
    "/sys/module/nv_peer_mem",
    "/sys/module/nvidia_peermem",
];

#[inline]
pub fn covers(path: &[u8]) -> bool {
    let mut rests = COVERED.iter().filter_map(|folder| path.strip_prefix(folder.as_bytes()));
    rests.any(|rest| matches!(rest, [] | [b'/', ..]))
}

/// Writes where `path` really is, as a C string.
pub fn locate(path: &[u8], mut into: &mut [u8]) -> Result<()> {
    static ROOT: OnceLock<Option<PathBuf>> = OnceLock::new();
    let root = ROOT.get_or_init(|| {
        let explain =
            |error: &_| warn(format_args!("the device has no sysfs ({error}): set TMPDIR"));
        generate(&files(&Settings::read().ok()?)).inspect_err(explain).ok()
    });
    let parts = [root.as_ref().ok_or(Errno::NOENT)?.as_os_str().as_bytes(), path, b"\0"];
    parts.iter().try_for_each(|part| into.write_all(part)).map_err(|_| Errno::NAMETOOLONG)
}

/// As Linux has them for a software device, which has no `device` link to a PCI function.
fn files(settings: &Settings) -> Vec<(String, Content)> {
    let guid = groups(&settings.guid().to_ne_bytes());
    let (node_type, gid_type) =
        if settings.is_iwarp { ("4: RNIC", "IB/RoCE v1") } else { ("1: CA", "RoCE v2") };
    let mut files = Vec::new();
    let mut add = |path: String, text: &str| {
        files.push((path[1..].to_owned(), Content::Bytes(format!("{text}\n").into())));
    };
    for (name, text) in [
        ("fw_ver", env!("CARGO_PKG_VERSION")),
        ("node_desc", "enara"),
        ("node_guid", &guid),
        ("node_type", node_type),
        ("sys_image_guid", &guid),
        ("ports/1/lid", "0x0"),
        ("ports/1/link_layer", "Ethernet"),
        ("ports/1/phys_state", "5: LinkUp"),
        ("ports/1/pkeys/0", "0xffff"),
        ("ports/1/rate", settings.rate().name),
        ("ports/1/state", "4: ACTIVE"),
    ] {
        add(format!("{DEVICES}/{NAME}/{name}"), text);
    }
    for index in 0..settings.gid_table_len() {
        let (port, address) = (format!("{DEVICES}/{NAME}/ports/1"), settings.gid(index));
        let bytes = gid(address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()));
        add(format!("{port}/gids/{index}"), &groups(&bytes));
        if let Some(address) = address {
            add(format!("{port}/gid_attrs/types/{index}"), gid_type);
            add(format!("{port}/gid_attrs/ndevs/{index}"), &settings.interface(address));
        }
    }
    add(format!("{CHARACTER_DEVICES}/abi_version"), "6");
    add(format!("{CHARACTER_DEVICES}/{CHARACTER_DEVICE}/ibdev"), NAME);
    // Programs check only that these are character devices which they may open.
    let nodes = [CHARACTER_DEVICE, "rdma_cm"];
    files.extend(
        nodes.map(|it| (format!("dev/infiniband/{it}"), Content::Link("/dev/null".into()))),
    );
    files
}

/// Such as `fe80:0000`.
fn groups(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes.chunks(2).map(|it| format!("{:02x}{:02x}", it[0], it[1])).collect();
    groups.join(":")
}
