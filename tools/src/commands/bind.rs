//! `enara bind` and `enara unbind`

use std::fmt;

use nix::unistd::User;
use serde::Serialize;

use crate::failure::Failure;
use crate::host::net::Kernel;
use crate::host::{self, BindOptions, Host, Plan, Step};
use crate::output::Report;
use crate::stop::Stop;

#[derive(clap::Args)]
pub struct BindArgs {
    #[command(flatten)]
    target: Target,

    /// Bind the interface even if it carries the default route or an SSH connection
    #[arg(long)]
    force: bool,

    /// Allow a machine with no IOMMU, where the device's DMA is unrestricted
    #[arg(long)]
    no_iommu: bool,

    /// Use uio_pci_generic, for a kernel whose VFIO has no no-IOMMU mode; it has no interrupts
    #[arg(long)]
    uio: bool,

    /// How many 2 MiB pages to add to the kernel's pool [default: 128]
    #[arg(long, value_name = "COUNT")]
    hugepages: Option<u32>,

    /// Let this user open the device without root; needs an IOMMU
    #[arg(long, value_name = "NAME|ID", value_parser = user_id)]
    user: Option<u32>,
}

#[derive(clap::Args)]
pub struct UnbindArgs {
    #[command(flatten)]
    target: Target,

    /// Finish even if the record cannot be read or a setting cannot be restored
    #[arg(long)]
    force: bool,

    /// Has no effect, so that bind's flags can be repeated
    #[arg(long)]
    no_iommu: bool,

    /// Has no effect either
    #[arg(long)]
    uio: bool,
}

#[derive(clap::Args)]
struct Target {
    /// A PCI address or an interface name
    device: String,

    /// Print the steps without performing them
    #[arg(long)]
    dry_run: bool,
}

#[derive(Default, Serialize)]
pub struct Changes {
    device: String,
    /// The driver that has the device now.
    driver: Option<String>,
    dry_run: bool,
    steps: Vec<String>,
    warnings: Vec<String>,
}

pub fn bind(args: &BindArgs) -> Result<Changes, Failure> {
    let options = BindOptions {
        force: args.force,
        no_iommu: args.no_iommu,
        uio: args.uio,
        hugepages: args.hugepages.map(Into::into),
        user: args.user,
    };
    let plan = |host: &Host, name: &str| host.plan_bind(&host.ena_called(name)?, &options, &Kernel);
    args.target.change(plan, Host::bind)
}

pub fn unbind(args: &UnbindArgs) -> Result<Changes, Failure> {
    let plan = |host: &Host, name: &str| host.plan_unbind(host.bound_as(name)?, args.force);
    args.target.change(plan, Host::execute)
}

impl Target {
    fn change(
        &self,
        make_plan: impl Fn(&Host, &str) -> Result<Plan, host::Error>,
        execute: fn(&Host, &mut Plan) -> Result<(), host::Error>,
    ) -> Result<Changes, Failure> {
        let host = Host::this();
        // Plan once before locking, so that a refusal needs no privilege and leaves no lock file.
        let mut plan = make_plan(&host, &self.device)?;
        if !self.dry_run && !plan.steps.is_empty() {
            let _lock = host.lock()?;
            let _finish_first = Stop::on_signals()?;
            plan = make_plan(&host, &plan.address.to_string())?;
            execute(&host, &mut plan)?;
        }
        Ok(Changes {
            device: plan.address.to_string(),
            driver: host.ena_at(plan.address).ok().and_then(|ena| ena.driver()),
            dry_run: self.dry_run,
            steps: plan.steps.iter().map(Step::to_string).collect(),
            warnings: plan.warnings,
        })
    }
}

fn user_id(name: &str) -> Result<u32, String> {
    let by_name = || User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
    name.parse().ok().or_else(by_name).ok_or_else(|| "there is no such user".into())
}

impl Report for Changes {}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.dry_run { "would" } else { "done:" };
        self.steps.iter().try_for_each(|step| writeln!(f, "{prefix} {step}"))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        let unchanged =
            if self.dry_run || self.steps.is_empty() { "; nothing changed" } else { "" };
        let driver = self.driver.as_deref().unwrap_or("no driver");
        writeln!(f, "{} is bound to {driver}{unchanged}", self.device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::released::{assert_kept, keys};

    #[test]
    fn no_released_key_is_lost() {
        let object = serde_json::to_value(Changes::default()).unwrap();
        assert_kept("keys-of-bind", keys("bind ", &object));
    }
}
