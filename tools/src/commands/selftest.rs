//! `enara selftest`

use std::fs::{self, File};
use std::path::PathBuf;
use std::{env, fmt};

use enara_hal::pci;
use serde::Serialize;

use crate::failure::{self, Failure};
use crate::host::Host;
use crate::output::{Report, table};
use crate::selftest::{self, Destination, Findings, Status};
use crate::stop::Stop;
use crate::traffic::PortArgs;
use crate::units::{self, Peer};

const REPORT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// A running `enara echo`. Without it a card sends nothing, and most checks are skipped
    #[arg(long, value_name = "IP:PORT", value_parser = units::peer)]
    to: Option<Peer>,

    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "enara-selftest.json")]
    report: PathBuf,

    #[command(flatten)]
    port: PortArgs,
}

#[derive(Serialize)]
pub struct Selftest {
    version: u32,
    device: String,
    passed: bool,
    machine: Machine,
    #[serde(flatten)]
    findings: Findings,
    #[serde(skip)]
    file: PathBuf,
}

#[derive(Serialize)]
struct Machine {
    enara: &'static str,
    kernel: String,
    architecture: &'static str,
    /// On EC2, the instance type.
    product: Option<String>,
    /// Whether the card is behind an IOMMU.
    iommu: Option<bool>,
}

pub fn run(args: &Args) -> Result<Selftest, Failure> {
    let file = args.report.clone();
    let unwritable = |error| {
        let file = args.report.display();
        Failure::new(format!("cannot write {file}: {error}; name another file with --report"))
    };
    let stop = Stop::on_signals()?;
    let device = &args.port.device;
    if !args.port.is_model() && device.parse::<pci::Address>().is_err() {
        return Err(Failure::usage(format!(
            "{device:?} is not an ENA: give a PCI address that `enara devices` lists, or `model`"
        )));
    }
    let opened = match args.port.open_port() {
        Err(mistake) if mistake.status == failure::Status::Usage => return Err(mistake),
        opened => opened,
    };
    // Only a model has a peer by default.
    let destination = match (&opened, args.port.peer(args.to)) {
        (Ok(port), Ok(to)) => Some(Destination { host: args.port.host(port)?, to: to.socket() }),
        _ => None,
    };
    // Found out now and not after the run, but an earlier report stays until there is a new one.
    File::options().create(true).append(true).open(&file).map_err(unwritable)?;

    let findings = selftest::run(opened, destination, &stop);
    let failed = findings.checks.iter().any(|check| check.status == Status::Failed);
    let report = Selftest {
        version: REPORT_VERSION,
        device: device.clone(),
        passed: !failed && !stop.requested(),
        machine: Machine::around(device),
        findings,
        file,
    };
    fs::write(&report.file, serde_json::to_string_pretty(&report)? + "\n").map_err(unwritable)?;
    Ok(report)
}

impl Machine {
    fn around(device: &str) -> Self {
        let product = fs::read_to_string("/sys/class/dmi/id/product_name");
        let address = device.parse().ok();
        Self {
            enara: env!("CARGO_PKG_VERSION"),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            architecture: env::consts::ARCH,
            product: product.ok().map(|name| name.trim().into()),
            iommu: address.and_then(|it| Host::this().ena_at(it).ok()).map(|ena| ena.has_iommu()),
        }
    }
}

impl Report for Selftest {
    fn passed(&self) -> bool {
        self.passed
    }
}

impl fmt::Display for Selftest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings { info, checks, .. } = &self.findings;
        let rows =
            checks.iter().map(|it| [it.status.word(), it.name, &it.detail].map(String::from));
        table(f, rows)?;
        let [passed, failed, skipped] = [Status::Passed, Status::Failed, Status::Skipped]
            .map(|status| checks.iter().filter(|check| check.status == status).count());
        let subject = info.as_ref().map_or(self.device.clone(), |info| info.subject());
        writeln!(f, "\n{subject}: {passed} passed, {failed} failed, {skipped} skipped")?;
        writeln!(f, "The report is in {}.", self.file.display())
    }
}
