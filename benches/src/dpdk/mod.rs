//! DPDK's side: Debian's unmodified libraries, driven by `harness.c`, which `benches/run` preloads.

#![expect(unsafe_code, reason = "calls the C harness")]

mod bars;
mod sysfs;

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

use anyhow::{Context, Result, bail, ensure};
use enara_base::SharedMemory;
use enara_model::{Level, Model};
use libloading::os::unix::Library;

use crate::cpu;
use crate::frames::Expected;
use crate::testbed::{self, Driver, Job, RING, ROUND, Shape, Testbed};

pub const NAME: &str = "dpdk";

/// `struct setup` in the harness.
#[repr(C)]
struct Setup<'a> {
    folder: *const c_char,
    address: *const c_char,
    bar0: NonNull<u8>,
    model: &'a Model,
    map_dma: unsafe extern "C" fn(&Model, NonNull<u8>, usize),
    core: u32,
    ring: u32,
    round: u32,
    mtu: u32,
    entry_bytes: u32,
}

type CheckFn = unsafe extern "C" fn(&mut Expected, *const u8, usize);

struct Dpdk {
    run: unsafe extern "C" fn(&Job) -> usize,
    inspect: unsafe extern "C" fn(&Job, CheckFn, &mut Expected) -> usize,
}

/// Starts DPDK, which a process can do only once. It pins this thread, so open other ports first.
pub fn testbed(shape: Shape) -> Result<Testbed> {
    let model = testbed::model().level(Level::Required).build()?;
    let folder = tempfile::tempdir()?;
    let (bar0, bar2) = model.with_device(|device| (device.bar0().clone(), device.bar2().cloned()));
    sysfs::write(folder.path(), &bar0, &bar2.context("the model has no LLQ")?)?;
    let (path, address) =
        (CString::new(folder.path().as_os_str().as_bytes())?, CString::new(sysfs::ADDRESS)?);
    let setup = Setup {
        folder: path.as_ptr(),
        address: address.as_ptr(),
        bar0: bar0.as_ptr(),
        model: &model,
        map_dma,
        core: *cpu::CORES.first().context("there is no core to run on")? as u32,
        ring: RING as u32,
        round: ROUND as u32,
        mtu: shape.mtu() as u32,
        entry_bytes: shape.entry_bytes() as u32,
    };
    // SAFETY: the types are those in the harness, and `setup` outlives the call that reads it.
    let driver = unsafe {
        let start: unsafe extern "C" fn(&Setup) -> *const c_char = function("harness_start")?;
        let error = bars::serving(&model, || start(&setup));
        if !error.is_null() {
            bail!("DPDK cannot {}", CStr::from_ptr(error).to_string_lossy());
        }
        Dpdk { run: function("harness_run")?, inspect: function("harness_inspect")? }
    };
    // DPDK's own threads may touch the BARs for as long as the process lives.
    std::mem::forget(model.clone());
    check_rings(&model, shape)?;
    Ok(Testbed::new(model, driver))
}

/// DPDK may pick another LLQ entry size or shrink a ring, which would spoil the comparison.
fn check_rings(model: &Model, shape: Shape) -> Result<()> {
    let rings = model.with_device(|device| [device.tx_queues(), device.rx_queues()].concat());
    let shapes: Vec<_> = rings.iter().map(|it| (it.depth.into(), it.llq_entry_bytes)).collect();
    let ours = [(RING, Some(shape.entry_bytes())), (RING, None)];
    ensure!(shapes == ours, "DPDK's depths and entry sizes are {shapes:?}, and ours {ours:?}");
    Ok(())
}

impl Driver for Dpdk {
    fn run(&mut self, job: &Job) -> usize {
        // SAFETY: the port has started, and this is the thread that started it.
        unsafe { (self.run)(job) }
    }

    fn inspect(&mut self, job: &Job, expected: &mut Expected) -> usize {
        // SAFETY: as in `run`.
        unsafe { (self.inspect)(job, see, expected) }
    }
}

/// # Safety
/// `F` is the type of the harness's function `name`.
unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller guarantees the type. A preloaded library is never unloaded.
    let symbol = unsafe { Library::this().get::<F>(name) };
    Ok(*symbol.context("DPDK is not loaded: start this with benches/run")?)
}

/// # Safety
/// The memory is never unmapped.
unsafe extern "C" fn map_dma(model: &Model, start: NonNull<u8>, len: usize) {
    // SAFETY: the caller guarantees the mapping, and Rust references to DPDK's memory are
    // short-lived.
    let memory = unsafe { SharedMemory::from_raw(start, len) };
    model.with_device(|device| device.map_dma(start.addr().get() as u64, memory));
}

/// # Safety
/// `frame` has `len` bytes.
unsafe extern "C" fn see(expected: &mut Expected, frame: *const u8, len: usize) {
    // SAFETY: the caller guarantees the length.
    expected.check(unsafe { std::slice::from_raw_parts(frame, len) });
}
