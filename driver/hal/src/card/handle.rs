//! A function as either kernel driver hands it over.

use std::fs::File;
use std::io;

use enara_base::SharedMemory;

use super::error::Fault;
use super::{uio, vfio};

pub enum Handle {
    Vfio(vfio::Device),
    Uio(uio::Device),
}

impl Handle {
    /// Maps a BAR, without asking for write-combining.
    pub fn map_bar(&self, index: u32) -> Result<SharedMemory, Fault> {
        match self {
            Self::Vfio(device) => device.map_bar(index),
            Self::Uio(device) => device.map_bar(index),
        }
    }

    /// A file, and the offset in it at which configuration space starts.
    pub fn config_space(&self) -> io::Result<(File, u64)> {
        match self {
            Self::Vfio(device) => device.config_space(),
            Self::Uio(device) => device.config_space(),
        }
    }

    /// The device, if it can route MSI-X interrupts.
    pub fn with_msix(&self) -> Option<&vfio::Device> {
        match self {
            Self::Vfio(device) => Some(device),
            Self::Uio(_) => None,
        }
    }

    /// Whether the kernel wants the function back, or has taken it.
    pub fn removal_requested(&self) -> bool {
        match self {
            Self::Vfio(device) => device.removal_requested(),
            Self::Uio(device) => device.check_removal(),
        }
    }

    /// Whether another driver may have the function by now, so that it must not be touched.
    pub fn is_lost(&self) -> bool {
        matches!(self, Self::Uio(device) if device.is_removed())
    }
}
