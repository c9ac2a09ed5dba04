//! Internal to enara, with no stable API: the layouts of the ENA device.
