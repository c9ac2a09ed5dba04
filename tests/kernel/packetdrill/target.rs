//! What the interpreter needs of a TCP.

use enara_net::tcp::Micros;

use crate::packet::Ends;
use crate::script::{Call, Outcome, Variable};

pub trait Target {
    /// How far from its time an event may be.
    const TOLERANCE: Micros;
    /// Scripts have Linux's windows, and its delay of an acknowledgement. Others may choose their own.
    const IS_LINUX: bool;

    fn now(&self) -> Micros;

    /// The next frame that it sends and when it did, or `None` once the time is `until`.
    fn output(&mut self, until: Micros) -> Option<(Micros, Vec<u8>)>;

    fn input(&mut self, frame: &[u8]);

    /// Makes a call that does not block. `connect` may be repeated until it succeeds, and `accept`
    /// gives its connection the descriptor `new`.
    fn call(&mut self, fd: i64, call: Call, new: i64, ends: &Ends) -> Outcome;

    fn variable(&self, fd: i64, variable: Variable) -> u64;
}
