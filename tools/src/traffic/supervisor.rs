//! Runs on the main thread: prints progress, and decides when a run is over.

use std::time::Duration;

use enara::Port;

use super::interface::link_down;
use super::workers::{Action, Progress};
use crate::failure::Failure;
use crate::output::progress;
use crate::stop::Stop;
use crate::units::scaled;

const LINE_EVERY: Duration = Duration::from_secs(1);
/// One or two unanswered packets are a loss, not a dead peer.
const UNANSWERED: u64 = 3;

const LINK_CHECK_EVERY: Duration = Duration::from_millis(200);
/// The minimum time for which a device may refuse every frame. It allows for a reset.
const MIN_BLOCKED_TIMEOUT: Duration = Duration::from_secs(30);
/// The most that continuing arrivals can extend the linger.
const MAX_EXTRA_LINGER: Duration = Duration::from_secs(1);
/// The longest wait for replies after a signal.
const LINGER_AFTER_SIGNAL: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    stop: &'a Stop,
    ports: &'a [Port],
    /// How long to wait for late replies once the counts stop changing.
    linger: Duration,
    /// How long the link may be down, and the peer silent if it must answer.
    timeout: Option<Duration>,
    expects_replies: bool,
    quiet: bool,
    /// Progress and time at the last printed line, and at the last change.
    shown: (Progress, Duration),
    moved: (Progress, Duration),
    /// Progress at the last reply, and when unanswered sends were first seen.
    answered: Progress,
    silent_since: Option<Duration>,
    link_checked: Duration,
    down_since: Option<Duration>,
    blocked_since: Option<Duration>,
    /// When sending ended, and when a signal came.
    sent_all_at: Option<Duration>,
    signalled_at: Option<Duration>,
}

impl<'a> Supervisor<'a> {
    pub fn new(stop: &'a Stop, ports: &'a [Port], linger: Duration) -> Self {
        Self {
            stop,
            ports,
            linger,
            timeout: None,
            expects_replies: false,
            quiet: false,
            shown: Default::default(),
            moved: Default::default(),
            answered: Progress::default(),
            silent_since: None,
            link_checked: Duration::ZERO,
            down_since: None,
            blocked_since: None,
            sent_all_at: None,
            signalled_at: None,
        }
    }

    /// Fails the run if the link is down for this long, or the device stops taking frames.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Also fails the run if the peer is silent for the timeout.
    pub fn expecting_replies(self, expects_replies: bool) -> Self {
        Self { expects_replies, ..self }
    }

    /// Prints events, but no line each second.
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    pub fn tick(&mut self, now: Progress, time: Duration) -> Result<Action, Failure> {
        while let Some(event) = self.ports.iter().find_map(Port::next_event) {
            progress(format_args!("{:6.1} s  {event}", time.as_secs_f64()));
        }
        if !self.quiet
            && time.as_secs() > self.shown.1.as_secs()
            && time >= self.shown.1 + LINE_EVERY / 2
        {
            self.show(now, time);
        }
        if !now.blocked || now.sent != self.moved.0.sent {
            self.blocked_since = None;
        }
        if now != self.moved.0 {
            self.moved = (now, time);
        }
        let is_over = self.is_over(now, time);
        self.check_link(time, is_over && !self.stop.requested())?;
        self.check_device(now, time)?;
        self.check_peer(now, time)?;
        Ok(if is_over {
            Action::End
        } else if self.stop.requested() {
            Action::StopSending
        } else {
            Action::Continue
        })
    }

    fn is_over(&mut self, now: Progress, time: Duration) -> bool {
        if self.stop.requested()
            && time - *self.signalled_at.get_or_insert(time) >= LINGER_AFTER_SIGNAL
        {
            return true;
        }
        !now.sending
            && (now.received >= now.sent
                || time - self.moved.1 >= self.linger
                || time - *self.sent_all_at.get_or_insert(time) >= self.linger + MAX_EXTRA_LINGER)
    }

    /// A run also fails if the link is still down when it ends.
    fn check_link(&mut self, time: Duration, is_last: bool) -> Result<(), Failure> {
        let Some(timeout) = self.timeout else { return Ok(()) };
        if time < self.link_checked + LINK_CHECK_EVERY && !is_last {
            return Ok(());
        }
        self.link_checked = time;
        let Some(port) = self.port_with_link_down() else {
            self.down_since = None;
            return Ok(());
        };
        if is_last || time - *self.down_since.get_or_insert(time) >= timeout {
            return Err(link_down(port));
        }
        Ok(())
    }

    fn port_with_link_down(&self) -> Option<&'a Port> {
        self.ports.iter().find(|port| !port.info().link_up)
    }

    fn check_device(&mut self, now: Progress, time: Duration) -> Result<(), Failure> {
        if now.blocked
            && let Some(limit) = self.timeout.map(|timeout| timeout.max(MIN_BLOCKED_TIMEOUT))
            && time - *self.blocked_since.get_or_insert(time) >= limit
        {
            return Err(Failure::new(format!(
                "the device has taken no frame for {limit:?}: look at `enara stats` and the kernel's log"
            )));
        }
        Ok(())
    }

    fn show(&mut self, now: Progress, time: Duration) {
        let (then, since) = std::mem::replace(&mut self.shown, (now, time));
        let rate = |count: u64, unit| scaled(count as f64 / (time - since).as_secs_f64(), unit);
        progress(format_args!(
            "{:6.1} s  tx {:>11} {:>11}   rx {:>11}   sent {}, received {}",
            time.as_secs_f64(),
            rate(now.sent - then.sent, "pps"),
            rate((now.bytes - then.bytes) * 8, "bps"),
            rate(now.received - then.received, "pps"),
            now.sent,
            now.received,
        ));
    }

    fn check_peer(&mut self, now: Progress, time: Duration) -> Result<(), Failure> {
        if now.received > self.answered.received {
            self.answered = now;
            self.silent_since = None;
        }
        if now.sent - self.answered.sent >= UNANSWERED
            && let Some(timeout) = self.timeout.filter(|_| self.expects_replies)
            && time - *self.silent_since.get_or_insert(time) >= timeout
        {
            if let Some(port) = self.port_with_link_down() {
                return Err(link_down(port));
            }
            return Err(Failure::new(format!(
                "the peer was silent for {timeout:?}: {NO_REPLY_HINT}"
            )));
        }
        Ok(())
    }
}

/// The remedy printed when there are no replies.
pub const NO_REPLY_HINT: &str =
    "check that `enara echo` runs there, and that UDP may pass in both directions";
