//! Checks of one device.

use std::path::Path;

use enara_defs::pci::LLQ_BAR;
use enara_hal::card::PAT_LIST;
use enara_hal::pci::{Function, UIO_DRIVER};
use rustix::fs::{Access, access};

use super::Finding;
use crate::host::Host;

const CAP_SYS_RAWIO: u32 = 17;
const CAP_SYS_ADMIN: u32 = 21;
const AS_ROOT: &str = "sudo enara doctor";
const UNLOCK: &str = "boot without Secure Boot and without lockdown=";

impl Host {
    pub(super) fn check_driver(&self, ena: &Function) -> Finding {
        if is_on_uio(ena) {
            return Finding::passed("bound to uio_pci_generic, which has no interrupts");
        } else if ena.is_bound_to_userspace() {
            return Finding::passed("bound to vfio-pci");
        }
        let driver = ena.driver().unwrap_or_else(|| "no driver".into());
        let name = self.interface(ena).map(|name| format!(" as {name}")).unwrap_or_default();
        Finding::failed(format_args!("bound to {driver}{name}"), self.bind_command(ena))
    }

    pub(super) fn check_iommu(&self, ena: &Function) -> Finding {
        let accepted = matches!(self.record(ena.address()), Ok(Some(record)) if record.no_iommu);
        let bind = self.bind_command(ena);
        match self.no_iommu_mode() {
            _ if ena.has_iommu() && is_on_uio(ena) => {
                Finding::failed("uio_pci_generic cannot map memory through the IOMMU", bind)
            }
            _ if accepted && is_on_uio(ena) => Finding::passed("no IOMMU, which was accepted"),
            _ if ena.has_iommu() => Finding::passed("an IOMMU confines the device's DMA"),
            Some(true) if accepted => Finding::passed("no IOMMU; no-IOMMU mode is on and accepted"),
            None if self.has_module("vfio") && !is_on_uio(ena) => Finding::failed(
                "no IOMMU, and this kernel was built without CONFIG_VFIO_NOIOMMU, as Debian's are",
                bind,
            ),
            _ => Finding::failed("no IOMMU, and no-IOMMU mode has not been accepted", bind),
        }
    }

    pub(super) fn check_permissions(&self, ena: &Function) -> Finding {
        let privileged = self.capable(CAP_SYS_RAWIO) && self.capable(CAP_SYS_ADMIN);
        let node = ena.group().map(|group| group.node(&self.path("dev")));
        if !ena.has_iommu() && !privileged {
            Finding::failed("without an IOMMU only root can drive the device", AS_ROOT)
        } else if is_on_uio(ena) && self.is_locked_down() {
            Finding::failed("the kernel is locked down, so UIO cannot map the registers", UNLOCK)
        } else if privileged || node.is_some_and(|node| may_write(&node)) {
            Finding::passed("this user may open the device")
        } else {
            Finding::failed("this user may not open the device", grant(ena))
        }
    }

    pub(super) fn check_write_combining(&self, ena: &Function) -> Finding {
        let file = ena.write_combining_file();
        let no_pat =
            self.read("proc/cmdline").is_some_and(|it| it.split(' ').any(|it| it == "nopat"));
        let verifiable = self.read(PAT_LIST.trim_start_matches('/')).is_some();
        if ena.bar(LLQ_BAR).is_none() {
            Finding::passed("not needed: the device has no LLQ window")
        } else if self.is_locked_down() {
            let detail = "the kernel is locked down, so the LLQ window will be uncached";
            Finding::warning(detail, UNLOCK)
        } else if no_pat || !file.exists() {
            let detail = "the kernel offers no write-combining, so the LLQ window will be uncached";
            Finding::warning(detail, "boot a kernel that has it, and without nopat")
        } else if !may_write(&file) {
            let remedy = if ena.has_iommu() { grant(ena) } else { AS_ROOT.into() };
            Finding::warning("this user can map the LLQ window only uncached", remedy)
        } else if !cfg!(target_arch = "x86_64") && !is_on_uio(ena) && self.may_withhold_bars() {
            let detail =
                "this kernel may keep sysfs from an open device, leaving the LLQ window uncached";
            Finding::warning(detail, "if `enara info` says so, boot with iomem=relaxed")
        } else if !verifiable && cfg!(target_arch = "x86_64") && self.capable(CAP_SYS_ADMIN) {
            let remedy = "sudo mount -t debugfs debugfs /sys/kernel/debug";
            Finding::warning("on offer, but it cannot be verified without debugfs", remedy)
        } else {
            Finding::passed("on offer; `enara info` shows the mapping obtained")
        }
    }

    fn is_locked_down(&self) -> bool {
        self.read("sys/kernel/security/lockdown").is_some_and(|it| !it.contains("[none]"))
    }

    fn bind_command(&self, ena: &Function) -> String {
        let vfio_lacks_the_mode = self.has_module("vfio") && self.no_iommu_mode().is_none();
        let flags = match ena.has_iommu() {
            true => "",
            false if vfio_lacks_the_mode || is_on_uio(ena) => "--no-iommu --uio ",
            false => "--no-iommu ",
        };
        format!("sudo enara bind {flags}{}", ena.address())
    }

    /// Kernels after 6.12 can claim every BAR for VFIO, and this option then blocks mapping them
    /// through sysfs.
    fn may_withhold_bars(&self) -> bool {
        let release = self.read("proc/sys/kernel/osrelease").unwrap_or_default();
        let version: Vec<u32> = release.split('.').map_while(|it| it.parse().ok()).collect();
        let has = |file: &str, word: &str| {
            self.read(file).is_some_and(|text| text.split_whitespace().any(|it| it == word))
        };
        version >= vec![6, 13]
            && has(&format!("boot/config-{release}"), "CONFIG_IO_STRICT_DEVMEM=y")
            && !has("proc/cmdline", "iomem=relaxed")
    }
}

fn may_write(path: &Path) -> bool {
    access(path, Access::READ_OK | Access::WRITE_OK).is_ok()
}

fn is_on_uio(ena: &Function) -> bool {
    ena.driver().as_deref() == Some(UIO_DRIVER)
}

fn grant(ena: &Function) -> String {
    format!("sudo enara bind --user $USER {}", ena.address())
}

#[cfg(test)]
mod tests {
    use crate::host::fake::FakeHost;

    #[test]
    fn only_new_strict_kernels_withhold_bars() {
        let machine = FakeHost::new();
        for (release, withholds) in [("6.12.9-arm64", false), ("7.3.0-arm64", true)] {
            machine.put("proc/sys/kernel/osrelease", release);
            assert!(!machine.may_withhold_bars());
            machine.put(&format!("boot/config-{release}"), "CONFIG_IO_STRICT_DEVMEM=y");
            assert_eq!(machine.may_withhold_bars(), withholds);
        }
        machine.put("proc/cmdline", "quiet iomem=relaxed");
        assert!(!machine.may_withhold_bars());
    }
}
