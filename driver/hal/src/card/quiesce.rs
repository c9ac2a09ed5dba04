//! Stops whatever the device's last owner left running.
//!
//! A killed program leaves receive buffers posted. Their addresses now mean someone else's memory,
//! or ours, so the device must forget them before bus mastering comes back on. The driver's own
//! reset is too late for that: it reads registers by DMA. An ENA has no function-level reset, and
//! nothing says that the kernel's other kinds make it forget, so this always uses its own.

use std::thread;
use std::time::{Duration, Instant};

use enara_base::SharedMemory;
use enara_defs::regs::status::RESETTING;
use enara_defs::regs::{CONTROL, ResetReason, STATUS};

use super::config::Config;
use super::error::Fault;
use crate::Register;

/// The longest reset timeout that a device can advertise.
const RESET_TIMEOUT: Duration = Duration::from_millis(3100);

pub fn stop_leftovers(config: &Config, registers: &SharedMemory) -> Result<(), Fault> {
    if reset(registers).is_ok() {
        return Ok(());
    }
    // Amazon's drivers reset only with bus mastering on, so firmware may depend on that.
    config.start_mastering()?;
    let outcome = reset(registers);
    config.decode_memory_only()?;
    outcome
}

fn reset(registers: &SharedMemory) -> Result<(), Fault> {
    let register = |offset| Register::new(registers, offset).ok_or(Fault::NoReset);
    let (control, status) = (register(CONTROL)?, register(STATUS)?);
    control.write(ResetReason::NORMAL.control());
    wait_for(&status, RESETTING)?;
    control.write(0);
    wait_for(&status, 0)
}

fn wait_for(status: &Register, progress: u32) -> Result<(), Fault> {
    let deadline = Instant::now() + RESET_TIMEOUT;
    loop {
        let late = Instant::now() > deadline;
        if status.read() & RESETTING == progress {
            return Ok(());
        } else if late {
            return Err(Fault::NoReset);
        }
        thread::sleep(Duration::from_millis(1));
    }
}
