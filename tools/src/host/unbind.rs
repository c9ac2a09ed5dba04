//! Plans the return of a function to the kernel, from wherever a bind or an unbind stopped.

use enara_hal::pci::{Address, Function, is_userspace_driver};

use super::record::Record;
use super::{Error, Host, Plan, Step};

pub const KERNEL_DRIVER: &str = "ena";

impl Host {
    /// As [`Host::ena_called`], but records are searched first: their devices may be gone, and
    /// their names reused.
    pub fn bound_as(&self, name: &str) -> Result<Address, Error> {
        let recorded = name.parse().ok().filter(|&address| self.has_record_file(address));
        match recorded.or_else(|| self.recorded_as(name.trim())) {
            Some(address) => Ok(address),
            None => Ok(self.ena_called(name)?.address()),
        }
    }

    /// With `force`, continues despite an unreadable record or settings that cannot be restored.
    pub fn plan_unbind(&self, address: Address, force: bool) -> Result<Plan, Error> {
        let mut plan = Plan { address, steps: Vec::new(), warnings: Vec::new() };
        let record = match self.record(address) {
            Err(Error::BadRecord { reason, .. }) if force => {
                plan.warnings.push(format!("nothing is restored from the record: {reason}"));
                None
            }
            record => record?,
        };
        match self.ena_at(address) {
            Ok(ena) if self.in_use(&ena) => return Err(Error::InUse(address)),
            Ok(ena) => plan.steps = self.device_steps(&ena, record.as_ref(), force),
            Err(_) => plan.warnings.push(format!("there is no ENA at {address} any more")),
        }
        plan.steps.extend(record.iter().flat_map(|record| self.machine_steps(address, record)));
        plan.steps.extend(self.has_record_file(address).then_some(Step::Forget));
        Ok(plan)
    }

    fn device_steps(&self, ena: &Function, record: Option<&Record>, force: bool) -> Vec<Step> {
        let mut steps = Vec::new();
        let present = ena.driver();
        let is_bound = ena.is_bound_to_userspace();
        steps.extend(record.and_then(|record| record.user).map(|_| Step::Revoke));
        if self.read(ena.attribute("driver_override")).as_deref().is_some_and(is_userspace_driver) {
            steps.push(Step::Override(None));
        }
        steps.extend(present.clone().filter(|_| is_bound).map(Step::Detach));

        let home = match record.map(|record| record.driver.as_deref()) {
            Some(recorded) if !recorded.is_some_and(is_userspace_driver) => recorded,
            _ => is_bound.then_some(KERNEL_DRIVER),
        };
        if let Some(driver) = home.filter(|_| is_bound || present.is_none()) {
            steps.extend((!self.has_module(driver)).then(|| Step::Load(driver.into())));
            steps.push(Step::Attach(driver.into()));
        }
        let settings = record.and_then(|record| record.interface.clone());
        steps.extend(settings.map(|it| Step::Restore { settings: it.into(), required: !force }));
        steps
    }

    fn machine_steps(&self, address: Address, record: &Record) -> Vec<Step> {
        let (pool, others) = (record.hugepages.pool, self.other_records(address));
        let size =
            record.hugepages.size_after_release(pool.size(self), &self.other_reservations(address));
        let release = (size < pool.size(self)).then_some(Step::Release { pool, size });
        let last = record.no_iommu_was_off && !others.iter().any(Record::needs_no_iommu_mode);
        release.into_iter().chain(last.then_some(Step::NoIommuMode(false))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::{ADDRESS, FakeHost, POOL, address};

    const RESTORE: &str = "restore eth1: 192.0.2.1/24, MTU 9001, routes: 1";
    const SHRINK: &str = "shrink the pool of 2 MiB pages to 10";

    fn lines(machine: &FakeHost, force: bool) -> Vec<String> {
        machine.plan_unbind(address(), force).unwrap().steps.iter().map(Step::to_string).collect()
    }

    #[test]
    fn everything_is_put_back_and_the_record_goes_last() {
        let machine = FakeHost::new().bound();
        assert_eq!(machine.bound_as("eth1").unwrap(), address());
        let expected = [
            "let any driver take the device",
            "detach it from vfio-pci",
            "attach it to ena",
            RESTORE,
            SHRINK,
            "turn VFIO's no-IOMMU mode off",
            "delete the record",
        ];
        assert_eq!(lines(&machine, false), expected);
    }

    #[test]
    fn uio_gives_the_device_back_once_no_program_has_it() {
        let machine = FakeHost::new().bound_to_uio();
        let expected = ["detach it from uio_pci_generic", "attach it to ena", RESTORE, SHRINK];
        assert_eq!(lines(&machine, false)[1..5], expected);
        assert_eq!(lines(&machine, false).len(), 6, "VFIO's no-IOMMU mode is left alone");

        let program = std::fs::File::open(machine.ena().uio_lock_file()).unwrap();
        program.lock().unwrap();
        assert!(matches!(machine.plan_unbind(address(), false), Err(Error::InUse(_))));
    }

    #[test]
    fn a_bind_that_died_between_drivers_is_undone() {
        let machine = FakeHost::new().with_iommu().bound();
        machine.remove(&format!("sys/bus/pci/devices/{ADDRESS}/driver"));
        assert_eq!(
            lines(&machine, false)[1..],
            ["attach it to ena", RESTORE, SHRINK, "delete the record"]
        );
    }

    #[test]
    fn a_device_that_was_never_bound_needs_nothing() {
        assert_eq!(lines(&FakeHost::new(), false), [""; 0]);
    }

    #[test]
    fn a_detached_device_still_gives_its_hugepages_back() {
        let machine = FakeHost::new().with_iommu().bound();
        machine.remove(&format!("sys/bus/pci/devices/{ADDRESS}/vendor"));
        let mut plan = machine.plan_unbind(machine.bound_as(ADDRESS).unwrap(), false).unwrap();
        machine.execute(&mut plan).unwrap();
        assert_eq!(machine.read(POOL).unwrap(), "10");
        assert!(!machine.has_record_file(address()));
    }

    #[test]
    fn no_iommu_mode_stays_on_for_another_device() {
        let machine = FakeHost::new().bound();
        let other = Record { no_iommu: true, ..Record::default() };
        machine.save("00:07.0".parse().unwrap(), &other).unwrap();
        assert!(!lines(&machine, false).concat().contains("no-IOMMU"));
    }

    #[test]
    fn a_damaged_record_needs_force() {
        let machine = FakeHost::new().bound();
        machine.put(&format!("run/enara/{ADDRESS}.json"), "");
        assert!(matches!(machine.plan_unbind(address(), false), Err(Error::BadRecord { .. })));
        assert_eq!(lines(&machine, true)[2..], ["attach it to ena", "delete the record"]);
    }
}
