//! The C API's side: `loops.c`, which `benches/run` compiles against `enara.h`.
//!
//! It is a shared object that calls this program's copy of the library, through the GOT as it would
//! call `libenara.so`. That lets the queue be on a model that the testbed steps.

#![expect(unsafe_code, reason = "calls the loops in C")]

use std::env;
use std::ffi::c_int;

use anyhow::{Context, Result};
use enara::{Config, Port};
use enara_c::enara_queue;
use libloading::Library;

use crate::case::Work;
use crate::frames::{Expected, HEAD};
use crate::testbed::{self, Driver, Job, Testbed};

pub const NAME: &str = "enara-c";

/// `struct work` in the loops.
#[repr(C)]
struct Arguments<'a> {
    queue: &'a mut enara_queue,
    head: &'a [u8; HEAD],
    len: u32,
    burst: u32,
    calls: u32,
    first_number: u32,
}

type Loop = unsafe extern "C" fn(&mut Arguments) -> c_int;
type See = unsafe extern "C" fn(&mut Expected, *const u8, usize);

struct Loops {
    queue: enara_queue,
    transmit: Loop,
    receive: Loop,
    forward: Loop,
    inspect: unsafe extern "C" fn(&mut Arguments, See, &mut Expected) -> c_int,
    _library: Library,
}

pub fn testbed(config: Config) -> Result<Testbed> {
    let model = testbed::model().build()?;
    let port = Port::open_model(&model.clone().into(), config)?;
    let path = env::current_exe()?.with_file_name("c-loops.so");
    // SAFETY: the file is `loops.c`, which has no initialisers, and these are its functions' types.
    let loops = unsafe {
        let library = Library::new(&path).context("no loops in C: start this with benches/run")?;
        Loops {
            queue: port.take_queue(0)?.into(),
            transmit: *library.get("loops_transmit")?,
            receive: *library.get("loops_receive")?,
            forward: *library.get("loops_forward")?,
            inspect: *library.get("loops_inspect")?,
            _library: library,
        }
    };
    Ok(Testbed::new(model, loops))
}

fn arguments<'a>(queue: &'a mut enara_queue, job: &'a Job) -> Arguments<'a> {
    /// `MAX_BURST` in the loops.
    const MAX_BURST: u16 = 32;
    Arguments {
        queue,
        head: &job.head,
        len: job.case.len.max(HEAD as u16).into(),
        burst: job.case.burst.min(MAX_BURST).into(),
        calls: job.calls,
        first_number: job.first_number,
    }
}

impl Driver for Loops {
    fn run(&mut self, job: &Job) -> usize {
        let run = match job.case.work {
            Work::Tx => self.transmit,
            Work::Rx => self.receive,
            Work::Forward => self.forward,
        };
        // SAFETY: the burst fits the loop's array, and a frame has room for the head.
        unsafe { run(&mut arguments(&mut self.queue, job)) as usize }
    }

    fn inspect(&mut self, job: &Job, expected: &mut Expected) -> usize {
        // SAFETY: as in `run`.
        unsafe { (self.inspect)(&mut arguments(&mut self.queue, job), see, expected) as usize }
    }
}

/// # Safety
/// `frame` has `len` bytes.
unsafe extern "C" fn see(expected: &mut Expected, frame: *const u8, len: usize) {
    // SAFETY: the caller guarantees the length.
    expected.check(unsafe { std::slice::from_raw_parts(frame, len) });
}
