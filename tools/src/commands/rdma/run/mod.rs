//! `enara rdma run`

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use enara::net::Address;

use crate::failure::Failure;
use crate::host::Defaults;
use crate::port::{self, kind};
use crate::units;

const LIBRARY: &str = "libenara_verbs.so";

#[derive(clap::Args)]
pub struct Args {
    /// udp, tcp, a PCI address, xdp:IFACE or model,tap=NAME [default: $ENARA_DEVICE, or udp]
    #[arg(short, long, value_parser = port::device)]
    device: Option<String>,

    /// The device's own address; may be repeated [default: on udp, the machine's; on a port, the
    /// interface's, or as `enara bind` recorded]
    #[arg(long, value_name = "IP/LEN", value_delimiter = ',')]
    address: Vec<Address>,

    /// A port's router for other subnets; one for each family [default: as recorded]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    gateway: Vec<IpAddr>,

    /// The link's MTU, which bounds the path MTU [default: on udp, the interface's; on a port, as recorded, or 1500]
    #[arg(long, value_name = "BYTES", value_parser = units::count::<usize>)]
    mtu: Option<usize>,

    /// Accept a device with no IOMMU, if it was not bound with `enara bind --no-iommu`
    #[arg(long)]
    no_iommu: bool,

    /// The library, or its folder [default: beside this program, or in a library folder]
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,

    /// A program that uses libibverbs or librdmacm, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Executes the program in place of this process, so it returns only on failure.
pub fn run(args: &Args) -> Failure {
    match prepare(args) {
        Ok(mut command) => Failure::new(format!(
            "cannot run `{}` ({}): check its name, and that it is installed",
            args.command[0].display(),
            command.exec()
        )),
        Err(failure) => failure,
    }
}

fn prepare(args: &Args) -> Result<Command, Failure> {
    let named = args.device.clone().or_else(|| env::var("ENARA_DEVICE").ok());
    let device = named.filter(|device| !device.trim().is_empty()).unwrap_or_else(|| "udp".into());
    if let kind @ ("auto" | "verbs") = &*kind(&device) {
        return Err(Failure::usage(format!(
            "`{kind}` is not a software device: choose udp, tcp, xdp:IFACE or a PCI address. A card needs no `enara rdma run`"
        )));
    }
    let given = enara_rdma_engine::DeviceSettings::parse(&device).map_err(Failure::usage)?;
    let defaults = Defaults::of(&given.device)?;
    let mut addresses: Vec<_> = args.address.iter().map(Address::to_string).collect();
    if addresses.is_empty() && given.addresses.is_empty() {
        addresses.extend(defaults.addresses.iter().map(|(ip, prefix)| format!("{ip}/{prefix}")));
    }
    // If a setting repeats, the last MTU and the first gateway win.
    let mut settings = vec![given.device];
    settings.extend(defaults.mtu.map(|mtu| format!("mtu={mtu}")));
    settings.extend(device.split(',').filter(|part| is_setting(part)).map(str::to_owned));
    settings.extend(addresses.iter().map(|address| format!("address={address}")));
    settings
        .extend(args.gateway.iter().chain(&defaults.gateways).map(|ip| format!("gateway={ip}")));
    settings.extend(args.mtu.map(|mtu| format!("mtu={mtu}")));

    // Existing preloads stay in front, because a sanitizer's runtime must be first.
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(find_library(args.library.as_deref())?);
    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .env("LD_PRELOAD", preload)
        .env("ENARA_DEVICE", settings.join(","));
    if args.no_iommu || defaults.allow_no_iommu {
        command.env("ENARA_NO_IOMMU", "1");
    }
    Ok(command)
}

fn is_setting(part: &str) -> bool {
    enara_rdma_engine::DeviceSettings::parse(part).is_ok_and(|rest| rest.device.is_empty())
}

fn find_library(given: Option<&Path>) -> Result<PathBuf, Failure> {
    let found = match given {
        Some(given) => [given.join(LIBRARY), given.into()].into_iter().find(|it| it.is_file()),
        None => folders().into_iter().map(|folder| folder.join(LIBRARY)).find(|it| it.is_file()),
    };
    let Some(found) = found else {
        let place = given.map_or("beside this program or in a library folder".into(), |given| {
            format!("at {}", given.display())
        });
        return Err(Failure::new(format!(
            "there is no {LIBRARY} {place}, and `cargo install` cannot install one: in enara's source, \
             run `cargo build --release --package enara-verbs`, and then copy target/release/{LIBRARY} \
             beside this program or name it with --library"
        )));
    };
    // The path must be absolute: the program may change directory before it starts others.
    let found = std::path::absolute(found)?;
    if found.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(Failure::new(format!(
            "the loader cannot preload a path with a space or a colon: move {} elsewhere",
            found.display()
        )));
    }
    Ok(found)
}

/// This program's folder, then the library folders of its prefix and of the system's prefixes.
fn folders() -> Vec<PathBuf> {
    let ours = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let prefixes = [
        ours.as_deref().and_then(Path::parent),
        Some("/usr/local".as_ref()),
        Some("/usr".as_ref()),
    ];
    let names = [format!("lib/{}-linux-gnu", env::consts::ARCH), "lib64".into(), "lib".into()];
    let usual = prefixes
        .into_iter()
        .flatten()
        .flat_map(|prefix| names.iter().map(|name| prefix.join(name)));
    ours.iter().cloned().chain(usual).collect()
}
