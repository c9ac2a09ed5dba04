//! Tells `enara rdma run --expect-use` what became of the device.

use std::fs::File;
use std::io::Write;

use enara_rdma_engine::Engine;

/// The file that the command reads, until the device has carried a packet.
pub struct Usage(Option<File>);

impl Usage {
    pub fn on_open() -> Self {
        let file =
            std::env::var_os("ENARA_USAGE").map(|path| File::options().append(true).open(path));
        Self(file.and_then(Result::ok).filter(|mut file: &File| file.write_all(b"o").is_ok()))
    }

    #[inline]
    pub fn update(&mut self, engine: &Engine) {
        if let Some(mut file) = self.0.take_if(|_| engine.stats().tx_packets > 0) {
            let _ = file.write_all(b"u");
        }
    }
}
