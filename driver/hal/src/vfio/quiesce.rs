//! Stops whatever the device's last owner left running.
//!
//! A killed program leaves receive buffers posted. Their addresses now mean someone else's memory,
//! or ours, so the device must forget them before bus mastering comes back on. The driver's own
//! reset is too late for that: it reads registers by DMA.

use std::thread;
use std::time::{Duration, Instant};

use enara_defs::regs::status::RESETTING;
use enara_defs::regs::{CONTROL, ResetReason, STATUS};

use super::device::Device;
use super::error::{Fault, Step};
use crate::{Register, SharedMemory};

/// The longest reset timeout that a device can advertise.
const PATIENCE: Duration = Duration::from_millis(3100);

pub fn stop_leftovers(device: &Device, registers: &SharedMemory) -> Result<(), Fault> {
    if device.reset().step("reset it")? {
        return Ok(());
    }
    let register = |offset| Register::new(registers, offset).ok_or(Fault::NoReset);
    let (control, status) = (register(CONTROL)?, register(STATUS)?);
    control.write(ResetReason::NORMAL.control());
    wait_for(&status, RESETTING)?;
    control.write(0);
    wait_for(&status, 0)
}

fn wait_for(status: &Register, progress: u32) -> Result<(), Fault> {
    let deadline = Instant::now() + PATIENCE;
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
