//! CUBIC's window in congestion avoidance (RFC 9438). Sizes are in segments, as there.

use crate::tcp::settings::{Micros, NEVER, SECOND};

const C: f64 = 0.4;
/// What is kept of the window at a congestion event (section 4.6).
pub const BETA: f64 = 0.7;
/// The growth for each round trip that matches Reno's average rate (section 4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

pub struct Cubic {
    /// The window before the last reduction, where the curve is flat.
    w_max: f32,
    /// The seconds that the curve takes to reach it.
    k: f32,
    /// The window that Reno would have.
    w_est: f64,
    /// When this stage of congestion avoidance began.
    epoch: Micros,
    grown_at: Micros,
}

impl Cubic {
    pub fn new() -> Self {
        Self { w_max: 0.0, k: 0.0, w_est: 0.0, epoch: NEVER, grown_at: 0 }
    }

    /// Records a congestion event at a window of `cwnd`.
    pub fn on_congestion(&mut self, cwnd: f64) {
        // Fast convergence (section 4.7): a flow that is losing ground makes room for a new one.
        let is_shrinking = cwnd < self.w_max.into();
        self.w_max = if is_shrinking { cwnd * (1.0 + BETA) / 2.0 } else { cwnd } as f32;
        self.epoch = NEVER;
    }

    /// How much the window grows for `acked` segments.
    pub fn growth(&mut self, cwnd: f64, acked: f64, rtt: Micros, now: Micros) -> f64 {
        if self.epoch == NEVER {
            self.w_max = self.w_max.max(cwnd as f32);
            self.k = ((f64::from(self.w_max) - cwnd).max(0.0) / C).cbrt() as f32;
            self.w_est = cwnd;
            self.epoch = now;
        } else if now - self.grown_at > 4 * rtt {
            // Time in which the window was not in use does not count (section 5.8).
            self.epoch += now - self.grown_at;
        }
        self.grown_at = now;
        self.w_est += if self.w_est < self.w_max.into() { ALPHA } else { 1.0 } * acked / cwnd;
        if self.curve(now) < self.w_est {
            return (self.w_est - cwnd).max(0.0);
        }
        let target = self.curve(now + rtt).clamp(cwnd, 1.5 * cwnd);
        (target - cwnd) * acked / cwnd
    }

    /// W_cubic (section 4.2).
    fn curve(&self, at: Micros) -> f64 {
        let t = (at - self.epoch) as f64 / SECOND as f64;
        C * (t - f64::from(self.k)).powi(3) + f64::from(self.w_max)
    }
}
