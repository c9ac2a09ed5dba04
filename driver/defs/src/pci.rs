//! What configuration space says about an ENA.

/// Amazon's vendor id.
pub const VENDOR: u16 = 0x1d0f;
/// The virtual function that EC2 instances see.
pub const DEVICE_VF: u16 = 0xec20;
/// Every device id that Linux's driver takes. An id says nothing reliable about LLQ.
pub const DEVICES: [u16; 5] = [DEVICE_VF, 0xec21, 0x0ec2, 0x1ec2, 0x0051];
/// The class code of an Ethernet controller.
pub const CLASS: u32 = 0x02_00_00;

/// The BAR of registers and doorbells. Map it uncached.
pub const REGISTER_BAR: u32 = 0;
/// The BAR of LLQ memory. Map it write-combining. It can be missing though LLQ is advertised.
pub const LLQ_BAR: u32 = 2;

/// Set in the revision id where registers must be read directly, not by readless requests.
pub const REVISION_NO_READLESS: u8 = 1;

/// The MSI-X vector of the admin completion queue and the AENQ.
pub const ADMIN_VECTOR: u32 = 0;

/// Whether these ids are an ENA's.
pub fn is_ena(vendor: u16, device: u16) -> bool {
    vendor == VENDOR && DEVICES.contains(&device)
}
