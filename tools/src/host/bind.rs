//! Plans the move of a function from the kernel's driver to vfio-pci or uio_pci_generic.

use enara_hal::pci::Function;

use super::error::Hazard;
use super::hugepages::{Pool, Reservation};
use super::net::{Network, Settings};
use super::record::Record;
use super::unbind::KERNEL_DRIVER;
use super::{Error, Host, Plan, Step};

/// The options of `bind`.
#[derive(Default)]
pub struct BindOptions {
    pub force: bool,
    pub no_iommu: bool,
    pub uio: bool,
    /// `None` keeps what an earlier bind reserved, or else takes the default.
    pub hugepages: Option<u64>,
    pub user: Option<u32>,
}

impl BindOptions {
    pub const DEFAULT_HUGEPAGES: u64 = 128;
}

impl Host {
    /// Plans a bind. Binding again finishes an interrupted bind, or changes its options.
    pub fn plan_bind(
        &self,
        ena: &Function,
        options: &BindOptions,
        network: &dyn Network,
    ) -> Result<Plan, Error> {
        let interface = self.settings(ena, network)?;
        let hazards = match &interface {
            Some(interface) => self.hazards(interface, network)?,
            None if ena.driver().as_deref() == Some(KERNEL_DRIVER) => vec![Hazard::Hidden],
            None => Vec::new(),
        };
        if let Some(hazard) = hazards.first().filter(|_| !options.force) {
            return Err(Error::Hazard(hazard.clone()));
        }
        let earlier = self.record(ena.address())?;
        let record = self.new_record(ena, options, interface, earlier.clone())?;
        if ena.driver().as_deref() != Some(record.new_driver()) && self.in_use(ena) {
            return Err(Error::InUse(ena.address()));
        }
        Ok(Plan {
            address: ena.address(),
            steps: self.bind_steps(ena, &record, earlier.as_ref())?,
            warnings: hazards.iter().map(Hazard::to_string).collect(),
        })
    }

    /// Executes the plan. If it fails for a function that had no record, every step is undone.
    pub fn bind(&self, plan: &mut Plan) -> Result<(), Error> {
        let first = self.record(plan.address)?.is_none();
        let stays = !plan.steps.iter().any(|step| matches!(step, Step::Attach(_)));
        self.execute(plan).map_err(|cause| {
            let undo = || {
                let mut undo = self.plan_unbind(plan.address, false)?;
                // The function had its new driver before this bind, so leave it there.
                undo.steps.retain(|step| !(stays && step.moves_the_function()));
                self.execute(&mut undo)
            };
            match first.then(undo) {
                Some(Err(undo)) => Error::NotUndone { cause: cause.into(), undo: undo.into() },
                _ => cause,
            }
        })
    }

    fn new_record(
        &self,
        ena: &Function,
        options: &BindOptions,
        interface: Option<Settings>,
        earlier: Option<Record>,
    ) -> Result<Record, Error> {
        let address = ena.address();
        let others = self.other_records(address);
        let mut record = earlier.unwrap_or_else(|| {
            let pool = Pool { node: ena.numa_node() };
            let hugepages = Reservation::new(
                self,
                pool,
                BindOptions::DEFAULT_HUGEPAGES,
                &self.other_reservations(address),
            );
            Record { driver: ena.driver(), hugepages, ..Record::default() }
        });
        if let (Some(recorded), Some(present)) = (&record.interface, &interface)
            && recorded.index != present.index
        {
            return Err(Error::Unfinished(address));
        }
        record.interface = interface.or(record.interface);
        record.hugepages.added = options.hugepages.unwrap_or(record.hugepages.added);
        record.user = options.user.or(record.user);
        record.uio |= options.uio;
        if ena.has_iommu() {
            return if record.uio { Err(Error::UioBehindIommu(address)) } else { Ok(record) };
        }

        record.no_iommu |= options.no_iommu;
        record.no_iommu_was_off |= !record.uio
            && (self.no_iommu_mode() != Some(true) || others.iter().any(|it| it.no_iommu_was_off));
        if !record.no_iommu {
            Err(Error::NoIommu(address))
        } else if record.user.is_some_and(|user| user != 0) {
            Err(Error::UserNeedsIommu(address))
        } else if !record.uio && self.has_module("vfio") && self.no_iommu_mode().is_none() {
            Err(Error::NoIommuModeMissing)
        } else {
            Ok(record)
        }
    }

    /// The record is written first, and the interface is removed only after every other step
    /// succeeds.
    fn bind_steps(
        &self,
        ena: &Function,
        record: &Record,
        earlier: Option<&Record>,
    ) -> Result<Vec<Step>, Error> {
        let mut steps = Vec::new();
        if earlier != Some(record) {
            steps.push(Step::Save(record.clone().into()));
        }
        let new_driver = record.new_driver();
        let modules = [Some(new_driver), ena.has_iommu().then_some("vfio_iommu_type1")];
        let missing = modules.into_iter().flatten().filter(|module| !self.has_module(module));
        steps.extend(missing.map(|module| Step::Load(module.into())));
        if record.needs_no_iommu_mode() && self.no_iommu_mode() != Some(true) {
            steps.push(Step::NoIommuMode(true));
        }

        let (pool, others) = (record.hugepages.pool, self.other_reservations(ena.address()));
        let (size, wanted) = (pool.size(self), record.hugepages.size_with(&others));
        let before = earlier.map_or(0, |earlier| earlier.hugepages.added);
        let surplus = before.saturating_sub(record.hugepages.added);
        if size < wanted {
            self.can_spare_hugepages(wanted - size)?;
            steps.push(Step::Reserve { pool, size: wanted, required: record.no_iommu });
        } else if size > wanted && surplus > 0 {
            steps.push(Step::Release { pool, size: wanted.max(size.saturating_sub(surplus)) });
        }

        let driver = ena.driver();
        if driver.as_deref() != Some(new_driver) {
            steps.push(Step::Override(Some(new_driver)));
            steps.extend(driver.map(Step::Detach));
            steps.push(Step::Attach(new_driver.into()));
        }
        steps.extend(record.user.map(Step::Grant));
        Ok(steps)
    }
}

impl Step {
    fn moves_the_function(&self) -> bool {
        matches!(self, Self::Override(_) | Self::Detach(_) | Self::Load(_) | Self::Attach(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fake::{FakeHost, POOL, address, settings};
    use crate::host::net::route;

    fn plan(machine: &FakeHost, options: BindOptions) -> Result<Plan, Error> {
        machine.plan_bind(&machine.ena(), &options, machine)
    }

    fn lines(plan: Result<Plan, Error>) -> Vec<String> {
        plan.unwrap().steps.iter().map(Step::to_string).collect()
    }

    #[test]
    fn the_record_comes_first_and_the_interface_goes_last() {
        let machine = FakeHost::new().with_iommu();
        let expected = [
            "record eth1: 192.0.2.1/24, MTU 9001, routes: 1",
            "load the module vfio-pci",
            "load the module vfio_iommu_type1",
            "grow the pool of 2 MiB pages to 138",
            "keep the device for vfio-pci",
            "detach it from ena",
            "attach it to vfio-pci",
            "let user 1000 open it",
        ];
        assert_eq!(
            lines(plan(&machine, BindOptions { user: Some(1000), ..<_>::default() })),
            expected
        );
    }

    #[test]
    fn the_preferred_default_route_needs_force() {
        let mut machine = FakeHost::new().with_iommu();
        machine.routes = vec![route(3, "192.0.2.254", 254, 0)];
        let refusal = plan(&machine, BindOptions::default());
        assert!(matches!(refusal, Err(Error::Hazard(Hazard::Traffic(..)))));
        let forced = plan(&machine, BindOptions { force: true, ..<_>::default() }).unwrap();
        assert_eq!(forced.warnings, ["eth1 carries the preferred default route"]);
    }

    #[test]
    fn no_iommu_mode_needs_consent_root_and_a_kernel_that_has_it() {
        let machine = FakeHost::new();
        let consent = || BindOptions { no_iommu: true, ..<_>::default() };
        assert!(matches!(plan(&machine, BindOptions::default()), Err(Error::NoIommu(_))));
        assert!(plan(&machine, consent()).unwrap().steps.contains(&Step::NoIommuMode(true)));
        let as_user = plan(&machine, BindOptions { user: Some(1000), ..consent() });
        assert!(matches!(as_user, Err(Error::UserNeedsIommu(_))));
        machine.put("sys/module/vfio/refcnt", "0");
        assert!(matches!(plan(&machine, consent()), Err(Error::NoIommuModeMissing)));
    }

    #[test]
    fn uio_needs_consent_and_no_iommu_but_nothing_of_vfio() {
        let machine = FakeHost::new();
        machine.load_vfio();
        let uio = |no_iommu| BindOptions { uio: true, no_iommu, ..<_>::default() };
        let expected = [
            "load the module uio_pci_generic",
            "grow the pool of 2 MiB pages to 138",
            "keep the device for uio_pci_generic",
            "detach it from ena",
            "attach it to uio_pci_generic",
        ];
        assert_eq!(lines(plan(&machine, uio(true)))[1..], expected);
        assert!(matches!(plan(&machine, uio(false)), Err(Error::NoIommu(_))));
        assert!(matches!(plan(&machine.with_iommu(), uio(true)), Err(Error::UioBehindIommu(_))));
        assert_eq!(lines(plan(&FakeHost::new().bound_to_uio(), BindOptions::default())), [""; 0]);
    }

    #[test]
    fn hugepages_may_not_take_all_of_memory() {
        let machine = FakeHost::new().with_iommu();
        machine.put("proc/meminfo", "MemAvailable:     262144 kB");
        let refusal = plan(&machine, BindOptions::default());
        assert!(matches!(refusal, Err(Error::TooManyHugepages { wanted: 128, spare: 112 })));
    }

    #[test]
    fn binding_again_changes_only_what_was_asked() {
        let machine = FakeHost::new().with_iommu().bound();
        assert_eq!(lines(plan(&machine, BindOptions::default())), [""; 0]);
        let fewer = lines(plan(&machine, BindOptions { hugepages: Some(28), ..<_>::default() }));
        assert!(fewer[0].starts_with("record eth1: 192.0.2.1/24"));
        assert_eq!(fewer[1..], ["shrink the pool of 2 MiB pages to 38"]);
    }

    #[test]
    fn settings_that_were_never_put_back_are_not_overwritten() {
        let machine = FakeHost::new().with_iommu();
        let interface = Some(Settings { index: 2, ..settings() });
        machine.save(address(), &Record { interface, ..Record::default() }).unwrap();
        assert!(matches!(plan(&machine, BindOptions::default()), Err(Error::Unfinished(_))));
    }

    #[test]
    fn a_bind_that_fails_is_undone() {
        let machine = FakeHost::new().with_iommu();
        machine.remove("sys/bus/pci/devices/0000:00:06.0/driver");
        machine.remove("sys/bus/pci/devices/0000:00:06.0/net/eth1/ifindex");
        machine.load_vfio();
        let error = machine.bind(&mut plan(&machine, BindOptions::default()).unwrap()).unwrap_err();
        assert!(error.to_string().contains("vfio-pci/bind"), "{error}");
        assert_eq!(machine.read(POOL).unwrap(), "10");
        assert_eq!(machine.read(machine.ena().attribute("driver_override")).unwrap(), "");
        assert!(!machine.has_record_file(address()));
    }
}
