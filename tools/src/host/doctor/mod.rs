//! Checks of everything that a fast, working port needs from the machine. Nothing is changed.

mod device;
mod tuning;

use std::fmt::Display;

use enara_hal::pci::Function;
use serde::Serialize;

use super::Host;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    Passed,
    /// The device works, but slower or less steadily than it could.
    Warning,
    /// The device cannot be opened.
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    /// The PCI address, for a check that is about one device.
    pub device: Option<String>,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub status: CheckStatus,
    pub detail: String,
    /// The command that fixes the problem, if there is one.
    pub remedy: Option<String>,
}

impl Finding {
    fn passed(detail: impl Display) -> Self {
        Self { status: CheckStatus::Passed, detail: detail.to_string(), remedy: None }
    }

    fn warning(detail: impl Display, remedy: impl Display) -> Self {
        Self {
            status: CheckStatus::Warning,
            remedy: Some(remedy.to_string()),
            ..Self::passed(detail)
        }
    }

    fn failed(detail: impl Display, remedy: impl Display) -> Self {
        Self { status: CheckStatus::Failed, ..Self::warning(detail, remedy) }
    }
}

impl Host {
    /// Checks the machine and `chosen`, or else the ENAs that are bound, or else all of them.
    pub fn run_checks(&self, chosen: Option<Function>) -> Vec<Check> {
        let mut enas = chosen.map_or_else(|| self.enas(), |ena| vec![ena]);
        if enas.iter().any(Function::is_bound_to_userspace) {
            enas.retain(Function::is_bound_to_userspace);
        }
        let mut checks = Vec::new();
        let mut add = |name, ena: Option<&Function>, finding| {
            checks.push(Check { name, device: ena.map(|it| it.address().to_string()), finding });
        };

        if enas.is_empty() {
            let detail = "this machine has no ENA, so only the model can be used";
            let remedy = "aws ec2 attach-network-interface --instance-id INSTANCE \
                          --network-interface-id INTERFACE --device-index 1";
            add("driver", None, Finding::failed(detail, remedy));
        }
        for ena in &enas {
            add("driver", Some(ena), self.check_driver(ena));
            add("iommu", Some(ena), self.check_iommu(ena));
            add("permissions", Some(ena), self.check_permissions(ena));
            add("write-combining", Some(ena), self.check_write_combining(ena));
        }
        add("hugepages", None, self.check_hugepages(&enas));
        add("memlock", None, self.check_memlock());
        add("isolated-cores", None, self.check_isolation());
        add("c-states", None, self.check_sleep_states());
        checks
    }

    /// Whether this process has the capability with this number.
    fn capable(&self, capability: u32) -> bool {
        let effective = self.field("proc/self/status", "CapEff:");
        let bits = effective.and_then(|bits| u64::from_str_radix(&bits, 16).ok());
        bits.is_some_and(|bits| bits >> capability & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::FakeHost;

    fn finding(machine: &FakeHost, name: &str) -> (CheckStatus, String) {
        let check = machine.run_checks(None).into_iter().find(|check| check.name == name).unwrap();
        (check.finding.status, check.finding.remedy.unwrap_or_default())
    }

    #[test]
    fn a_fresh_instance_is_told_how_to_bind() {
        let bind = "sudo enara bind --no-iommu 0000:00:06.0";
        assert_eq!(finding(&FakeHost::new(), "driver"), (CheckStatus::Failed, bind.into()));
        assert_eq!(finding(&FakeHost::new(), "iommu"), (CheckStatus::Failed, bind.into()));
        assert_eq!(finding(&FakeHost::new().bound(), "driver").0, CheckStatus::Passed);
        assert_eq!(finding(&FakeHost::new().bound(), "iommu").0, CheckStatus::Passed);
    }

    #[test]
    fn a_kernel_without_no_iommu_mode_is_told_of_uio() {
        let machine = FakeHost::new();
        machine.load_vfio();
        let bind = "sudo enara bind --no-iommu --uio 0000:00:06.0";
        for name in ["driver", "iommu"] {
            assert_eq!(finding(&machine, name), (CheckStatus::Failed, bind.into()));
        }
        let machine = machine.bound_to_uio();
        machine.put("proc/self/status", "CapEff:\t000001ffffffffff");
        for name in ["driver", "iommu", "permissions"] {
            assert_eq!(finding(&machine, name).0, CheckStatus::Passed);
        }
        machine.put("sys/kernel/security/lockdown", "none [integrity] confidentiality");
        assert_eq!(finding(&machine, "permissions").0, CheckStatus::Failed);
        assert_eq!(finding(&machine.with_iommu(), "iommu").0, CheckStatus::Failed);
    }

    #[test]
    fn hugepages_are_required_only_without_an_iommu() {
        let machine = FakeHost::new();
        assert_eq!(finding(&machine, "hugepages").0, CheckStatus::Failed);
        assert_eq!(finding(&FakeHost::new().with_iommu(), "hugepages").0, CheckStatus::Warning);
        machine.put("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "128");
        assert_eq!(finding(&machine, "hugepages").0, CheckStatus::Passed);
    }

    #[test]
    fn a_low_memlock_limit_binds_only_the_unprivileged() {
        let machine = FakeHost::new();
        machine.put("proc/self/limits", "Max locked memory         8388608   8388608   bytes");
        assert_eq!(finding(&machine, "memlock").0, CheckStatus::Failed);
        machine.put("proc/self/status", "CapEff:\t000001ffffffffff");
        assert_eq!(finding(&machine, "memlock").0, CheckStatus::Passed);
    }

    #[test]
    fn only_deep_sleep_states_that_are_enabled_are_a_warning() {
        let machine = FakeHost::new();
        let state = "sys/devices/system/cpu/cpu1/cpuidle/state2";
        for (latency, disabled, status) in [
            ("2", "0", CheckStatus::Passed),
            ("170", "0", CheckStatus::Warning),
            ("170", "1", CheckStatus::Passed),
        ] {
            machine.put(&format!("{state}/latency"), latency);
            machine.put(&format!("{state}/disable"), disabled);
            assert_eq!(finding(&machine, "c-states").0, status);
        }
    }

    #[test]
    fn isolation_is_suggested_for_the_last_core() {
        let machine = FakeHost::new();
        machine.put("sys/devices/system/cpu/online", "0-7");
        assert!(finding(&machine, "isolated-cores").1.contains("isolcpus=7 "));
        machine.put("sys/devices/system/cpu/isolated", "6-7");
        assert_eq!(finding(&machine, "isolated-cores").0, CheckStatus::Passed);
    }

    #[test]
    fn a_locked_down_kernel_gives_no_write_combining() {
        let machine = FakeHost::new();
        machine.put("sys/kernel/debug/x86/pat_memtype_list", "PAT memtype list:");
        assert_eq!(finding(&machine, "write-combining").0, CheckStatus::Passed);
        machine.put("sys/kernel/security/lockdown", "none [integrity] confidentiality");
        assert_eq!(finding(&machine, "write-combining").0, CheckStatus::Warning);
    }
}
