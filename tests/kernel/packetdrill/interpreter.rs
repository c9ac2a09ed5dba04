//! Plays a script's remote end and its program, and checks what the target does.

use std::collections::{HashMap, VecDeque};

use enara_net::tcp::{Flags, Micros};

use crate::packet::{Ends, Packet};
use crate::script::{Action, Call, Event, Outcome, Script};
use crate::target::Target;

/// The longest wait for a segment that may come at any time.
const PATIENCE: Micros = 1_000_000;
const LINUX_ACK_DELAY: Micros = 40_000;
const PORT: u16 = 8080;

/// The line at which a target left its script, and how.
pub type Departure = (usize, String);

struct Interpreter<'a, T> {
    target: T,
    script: &'a Script,
    start: Micros,
    ends: Ends,
    /// The frames that have been sent and not yet compared, with their times.
    sent: VecDeque<(Micros, Vec<u8>)>,
    /// The target's ISS, which is 0 in the script.
    initial_seq: u32,
    /// The real TSval for each of the script's, and how far apart the first pair was.
    timestamps: HashMap<u32, u32>,
    clock_offset: Option<u32>,
    /// The connection that assertions are about.
    fd: i64,
    /// A call that blocks, and when it should return.
    blocked: Option<(i64, Call, &'a Outcome, Micros)>,
}

pub fn run<T: Target>(script: &Script, ipv6: bool, target: T) -> Result<(), Departure> {
    let mut interpreter = Interpreter {
        start: target.now(),
        target,
        script,
        ends: Ends { ipv6, local_port: PORT, remote_port: 40_000 },
        sent: VecDeque::new(),
        initial_seq: 0,
        timestamps: HashMap::new(),
        clock_offset: None,
        fd: 0,
        blocked: None,
    };
    for event in &script.events {
        let outcome = interpreter.play(event).and_then(|()| interpreter.retry());
        outcome.map_err(|how| (event.line, how))?;
    }
    let last = script.events.last().expect("a script has events");
    interpreter.require_unblocked().map_err(|how| (last.line, how))
}

impl<'a, T: Target> Interpreter<'a, T> {
    fn play(&mut self, event: &'a Event) -> Result<(), String> {
        let now = self.target.now();
        let (at, end) = event.time.map_or((now, Some(now + PATIENCE)), |time| {
            let base = if time.is_relative { now } else { self.start };
            (base + time.start, time.end.map(|end| base + end))
        });
        if !matches!(event.action, Action::Outbound(_)) {
            while let Some(frame) = self.target.output(at) {
                self.sent.push_back(frame);
            }
        }
        match &event.action {
            Action::Outbound(packet) => {
                // Linux's timer wheel may be late by an eighth of the wait.
                let slack = if T::IS_LINUX { at.saturating_sub(now) / 8 } else { 0 };
                self.expect(packet, event.time.map_or(0, |_| at), end.unwrap_or(at) + slack)?;
            }
            Action::Inbound(packet) => self.inject(packet.clone()),
            Action::TooBig { seq, mtu } => {
                self.target.input(&self.ends.too_big(seq.wrapping_add(self.initial_seq), *mtu));
            }
            &Action::Call(fd, call, ref expected) => {
                self.require_unblocked()?;
                if let Call::Socket = call {
                    self.ends.remote_port += 1;
                }
                match end {
                    Some(end) => self.blocked = Some((fd, call, expected, end)),
                    None => same("the result", &self.call(fd, call, expected), expected)?,
                }
            }
            Action::Assert(assertions) => {
                for &(variable, expected) in assertions {
                    let actual = self.target.variable(self.fd, variable);
                    same(&format!("{variable:?}"), actual, expected)?;
                }
            }
        }
        Ok(())
    }

    fn call(&mut self, fd: i64, call: Call, expected: &Outcome) -> Outcome {
        let new = *expected.as_ref().unwrap_or(&-1);
        match call {
            Call::Accept => self.fd = new,
            Call::Connect => self.fd = fd,
            _ => {}
        }
        self.target.call(fd, call, new, &self.ends)
    }

    fn retry(&mut self) -> Result<(), String> {
        let Some((fd, call, expected, end)) = self.blocked else { return Ok(()) };
        let outcome = self.call(fd, call, expected);
        if outcome.as_ref().is_err_and(|errno| errno == "EAGAIN" || errno == "EINPROGRESS") {
            return Ok(());
        }
        self.blocked = None;
        same("the result", &outcome, expected)?;
        Self::timely(self.target.now(), end, end)
    }

    fn require_unblocked(&self) -> Result<(), String> {
        self.blocked.map_or(Ok(()), |(_, call, ..)| Err(format!("{call:?} is still blocked")))
    }

    fn inject(&mut self, mut packet: Packet) {
        let real = |seq: u32| seq.wrapping_add(self.initial_seq);
        if packet.flags.contains(Flags::ACK) {
            packet.ack = real(packet.ack);
        }
        if let Some(options) = &mut packet.options {
            options.sack.iter_mut().for_each(|block| *block = (real(block.0), real(block.1)));
            if let Some((_, echo)) = &mut options.timestamps {
                *echo = self.timestamps.get(echo).copied().unwrap_or(*echo);
            }
        }
        self.target.input(&self.ends.inbound(&packet));
    }

    /// A script's segment may be one that the device is to cut up, so several are joined to match it.
    fn expect(
        &mut self,
        expected: &Packet,
        earliest: Micros,
        latest: Micros,
    ) -> Result<(), String> {
        let (at, mut actual) = self.next_segment(latest)?;
        while 0 < actual.len && actual.len < expected.len {
            let (_, next) = self.next_segment(latest)?;
            same("the next part's sequence number", next.seq, actual.seq + actual.len)?;
            actual.len += next.len;
            actual.flags |= next.flags;
        }
        self.compare(&actual, expected).map_err(|how| format!("{how}, in {actual:?}"))?;
        let is_ack = expected.flags == Flags::ACK && expected.len == 0;
        let allowance = if is_ack && !T::IS_LINUX { LINUX_ACK_DELAY } else { 0 };
        Self::timely(at, earliest.saturating_sub(allowance), latest)
    }

    fn next_segment(&mut self, latest: Micros) -> Result<(Micros, Packet), String> {
        loop {
            let next = self.sent.pop_front().or_else(|| self.target.output(latest + T::TOLERANCE));
            let (at, frame) = next.ok_or("no segment came")?;
            let Some((mut packet, port)) = self.ends.outbound(&frame) else { continue };
            if packet.flags.contains(Flags::SYN) {
                (self.initial_seq, self.ends.local_port) = (packet.seq, port);
            }
            packet.seq = packet.seq.wrapping_sub(self.initial_seq);
            return Ok((at, packet));
        }
    }

    fn compare(&mut self, actual: &Packet, expected: &Packet) -> Result<(), String> {
        // Where PSH falls depends on how Linux has cut the data up for the device.
        same("the flags", actual.flags - Flags::PSH, expected.flags - Flags::PSH)?;
        same("the sequence number", actual.seq, expected.seq)?;
        same("the length", actual.len, expected.len)?;
        same("the acknowledgement", actual.ack, expected.ack)?;
        same("ECN", actual.ecn, expected.ecn.or(actual.ecn))?;
        if T::IS_LINUX {
            same("the window", actual.window, expected.window.or(actual.window))?;
        }
        let (Some(actual), Some(mut expected)) = (&actual.options, expected.options.clone()) else {
            return Ok(());
        };
        if !T::IS_LINUX {
            expected.window_shift =
                expected.window_shift.map(|it| actual.window_shift.unwrap_or(it));
        }
        if let (Some((real, _)), Some((value, _))) = (actual.timestamps, &mut expected.timestamps) {
            self.timestamps.insert(*value, real);
            let offset = real.wrapping_sub(*value);
            let drift = offset.wrapping_sub(*self.clock_offset.get_or_insert(offset)).cast_signed();
            if self.script.checks_clock && Micros::from(drift.unsigned_abs()) > T::TOLERANCE / 1000
            {
                return Err(format!("TSval is off by {drift}"));
            }
            *value = real;
        }
        same("the options", actual, &expected)
    }

    fn timely(at: Micros, earliest: Micros, latest: Micros) -> Result<(), String> {
        match at {
            _ if at + T::TOLERANCE < earliest => Err(format!("{} µs early", earliest - at)),
            _ if at > latest + T::TOLERANCE => Err(format!("{} µs late", at - latest)),
            _ => Ok(()),
        }
    }
}

fn same<V: PartialEq + std::fmt::Debug>(what: &str, actual: V, expected: V) -> Result<(), String> {
    if actual == expected { Ok(()) } else { Err(format!("{what}: {actual:?}, not {expected:?}")) }
}
