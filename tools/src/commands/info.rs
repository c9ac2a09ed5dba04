//! `enara info`

use std::time::Duration;

use enara::{Config, Port};

use crate::description::{Description, await_link};
use crate::failure::Failure;
use crate::host::Defaults;
use crate::output::Report;

#[derive(clap::Args)]
pub struct Args {
    /// A PCI address, `model` or `model:PROFILE`
    #[arg(short, long, default_value = "model")]
    device: String,
}

pub fn run(args: &Args) -> Result<Description, Failure> {
    let defaults = Defaults::of(&args.device)?;
    let port = Port::open(&args.device, Config::new().allow_no_iommu(defaults.allow_no_iommu))?;
    await_link(&port, Duration::from_secs(1));
    let description = Description::of(&port);
    port.close()?;
    Ok(description)
}

impl Report for Description {}
