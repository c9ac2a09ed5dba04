//! Watches the device and resets it: the controller's side of the watchdog.

use std::time::Duration;

use enara_base::{Error, ErrorKind, Event, ResetCause, driver};
use enara_defs::aenq::{self, Advisories, Group, Groups, LinkChange};
use enara_defs::regs::ResetReason;

use super::Controller;
use crate::data::Attention;

/// How long a faulty device gets to report its counters, before a reset clears them.
const LAST_STATS_TIMEOUT: Duration = Duration::from_millis(20);

impl Controller {
    /// Reads events, looks for faults, and resets the device if it is time to.
    pub fn tick(&mut self) {
        if self.closed.is_none() && self.device.bus.removal_requested() {
            self.stop_queues(); // Under UIO another driver may have the device already.
            let message = "the kernel wants the device back: drop the port and its queues";
            self.close_for_good(Error::new(ErrorKind::Gone, message));
        }
        if self.closed.is_none() {
            self.device.dma.retire_registered();
        }
        if self.check_running().is_ok()
            && let Some(cause) = self.inspect()
        {
            self.go_down(cause);
        }
        if self.closed.is_none() && self.watchdog.attempt_is_due(self.device.bus.now()) {
            let _ = self.attempt_recovery(); // Announced as an event.
        }
        self.shared_queues.iter().for_each(|shared| while shared.old_rings.pop().is_some() {});
        if self.wakes_queues() {
            self.shared_queues.iter().for_each(|shared| shared.wake_owner());
        }
    }

    /// Resets without waiting for a back-off. If it fails, the watchdog takes over.
    pub fn reset_now(&mut self, cause: ResetCause) -> Result<(), Error> {
        if let Some(error) = &self.closed {
            return Err(error.clone());
        }
        self.go_down(cause);
        self.attempt_recovery()
    }

    /// Asks the device for its counters. A timeout shows at the next tick.
    pub fn refresh_stats(&mut self) {
        if self.check_running().is_ok() && !self.device.admin.dead {
            let _ = self.counters.refresh(&mut self.device, self.features.attributes.capabilities);
        }
        self.status.lock().device = self.counters.total();
    }

    /// The last step of bring-up. `groups` are the events that were enabled.
    pub(super) fn come_up(&mut self, groups: Groups) {
        self.unhealthy = false;
        let now = self.device.bus.now();
        let outage =
            self.watchdog.on_up(now, groups.contains(Groups::KEEP_ALIVE), &self.features.hints);
        if let Some((cause, gap)) = outage {
            self.counters.note_recovery(cause);
            self.status.lock().device = self.counters.total();
            self.status.push_event(driver::reset_event(cause, gap));
        }
        if !groups.contains(Groups::LINK) {
            self.set_link(true); // The device will never say.
        }
        if let Some(cause) = self.read_events() {
            self.go_down(cause);
        }
    }

    fn go_down(&mut self, cause: ResetCause) {
        let now = self.device.bus.now();
        if cause == ResetCause::Requested {
            self.refresh_stats();
        } else {
            self.stop_queues();
            let usual = std::mem::replace(&mut self.device.admin.timeout, LAST_STATS_TIMEOUT);
            self.refresh_stats();
            self.device.admin.timeout = usual;
        }
        self.watchdog.on_fault(now, cause);
        self.stop_queues();
    }

    fn attempt_recovery(&mut self) -> Result<(), Error> {
        let reason =
            reset_reason(self.watchdog.cause().unwrap_or(ResetCause::Requested), self.unhealthy);
        let Err(error) = self.reset(reason).and_then(|()| self.bring_up()) else { return Ok(()) };
        self.stop_queues();
        self.counters.note_failure();
        self.status.lock().device = self.counters.total();
        self.status.push_event(Event::ResetFailed(error.clone()));
        if !self.watchdog.on_failure(self.device.bus.now(), error.kind()) {
            self.close_for_good(error.clone());
        }
        Err(error)
    }

    fn close_for_good(&mut self, error: Error) {
        let _ = self.close(error.clone());
        self.status.push_event(Event::Closed(error));
    }

    fn inspect(&mut self) -> Option<ResetCause> {
        // Read before the events, so that a pause in this thread is not taken for a missed
        // keep-alive.
        let now = self.device.bus.now();
        let cause = self
            .read_events()
            .or_else(|| self.io_queues.iter().find_map(|io_queue| io_queue.fault.get().copied()));
        if cause.is_some() {
            return cause;
        }
        if self.watchdog.keep_alive_is_late(now) {
            return Some(ResetCause::KeepAliveLost);
        }
        // No command is sent here: firmware may pause for as long as the keep-alive's timeout.
        if self.watchdog.audit_is_due(now) {
            let idle_rings =
                self.shared_queues.iter().filter(|shared| shared.take_rx_idle()).count();
            if self.watchdog.rx_is_stuck(
                self.counters.total().rx_overruns,
                idle_rings == self.shared_queues.len(),
            ) {
                return Some(ResetCause::RxStuck);
            }
            for (shared, io_queue) in self.shared_queues.iter().zip(&self.io_queues) {
                shared.set_tx_timeout(self.watchdog.tx_timeout);
                io_queue.gate.raise(Attention::Audit);
                shared.wake_owner(); // This also bounds the cost of a lost interrupt.
            }
        }
        self.device.admin.dead.then_some(ResetCause::AdminTimeout)
    }

    fn read_events(&mut self) -> Option<ResetCause> {
        let events = self.device.events.drain(&self.device.registers);
        events.iter().fold(None, |cause, event| self.handle_event(event).or(cause))
    }

    fn handle_event(&mut self, event: &aenq::Event) -> Option<ResetCause> {
        match event.group {
            Group::LINK => self.set_link(event.data::<LinkChange>().flags & LinkChange::UP != 0),
            Group::FATAL_ERROR => self.status.push_event(driver::DEVICE_ERROR),
            Group::WARNING => self.status.push_event(driver::DEVICE_WARNING),
            Group::NOTIFICATION if event.syndrome == aenq::Event::UPDATE_HINTS => {
                self.device.take_hints(&event.data());
                self.watchdog.on_hints(&event.data());
            }
            Group::KEEP_ALIVE => {
                self.watchdog.on_keep_alive(self.device.bus.now());
                self.counters.note_drops(event.data());
                self.status.lock().device = self.counters.total();
            }
            Group::ADVISORY => {
                let codes = event.data::<Advisories>().codes;
                for bit in (0..64).filter(|bit| codes >> bit & 1 != 0) {
                    self.status.push_event(driver::advisory_event(bit + 1));
                }
            }
            Group::REFRESH_CAPABILITIES | Group::RESET_REQUEST => {
                self.unhealthy |= event.group == Group::RESET_REQUEST;
                return Some(ResetCause::DeviceRequest);
            }
            _ => {}
        }
        None
    }

    fn set_link(&self, up: bool) {
        if std::mem::replace(&mut self.status.lock().info.link_up, up) != up {
            self.status.push_event(if up { Event::LinkUp } else { Event::LinkDown });
        }
    }
}

/// The reset reason that the device is given. As in Linux, a refresh of capabilities is a normal one.
fn reset_reason(cause: ResetCause, unhealthy: bool) -> ResetReason {
    match cause {
        ResetCause::Requested => ResetReason::USER,
        ResetCause::DeviceRequest if unhealthy => ResetReason::DEVICE_REQUEST,
        ResetCause::DeviceRequest => ResetReason::NORMAL,
        ResetCause::KeepAliveLost => ResetReason::KEEP_ALIVE_TIMEOUT,
        ResetCause::AdminTimeout => ResetReason::ADMIN_TIMEOUT,
        ResetCause::FailedChange => ResetReason::BAD_DRIVER_STATE,
        ResetCause::TxStuck => ResetReason::MISSING_TX_COMPLETIONS,
        ResetCause::BadTxId => ResetReason::BAD_TX_ID,
        ResetCause::BadTxCompletion => ResetReason::MALFORMED_TX_COMPLETION,
        ResetCause::BadRxId => ResetReason::BAD_RX_ID,
        ResetCause::BadRxCompletion => ResetReason::MALFORMED_RX_COMPLETION,
        ResetCause::TooManyRxBuffers => ResetReason::TOO_MANY_RX_DESCRIPTORS,
        _ => ResetReason::GENERIC,
    }
}
