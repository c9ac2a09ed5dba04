//! `--speed`: turns recorded times into times of sending.

/// A longer step back is a clock that was set, or the start of another capture. A shorter one is
/// frames out of order, as when a capture has several queues.
const MAX_DISORDER: i128 = 1_000_000_000;

/// The value of `--speed`.
pub fn speed(text: &str) -> Result<f64, &'static str> {
    let factor = text.trim().trim_end_matches(['x', 'X', '×']).parse().ok();
    (factor.filter(|factor| (1e-6..=1e9).contains(factor)))
        .ok_or("expected a factor above zero, such as 1, 10 or 0.5")
}

/// Times are in nanoseconds.
pub struct Timeline {
    speed: f64,
    /// The latest recorded time, and its place before the speed is applied.
    latest: Option<i128>,
    elapsed: i128,
    /// Where this pass began, and its frames so far.
    pass_start: i128,
    frames: i128,
}

impl Timeline {
    pub fn new(speed: f64) -> Self {
        Self { speed, latest: None, elapsed: 0, pass_start: 0, frames: 0 }
    }

    /// When to send the next frame. It is never before the one ahead of it.
    pub fn place(&mut self, recorded: Option<i128>) -> u64 {
        self.frames += 1;
        if let Some(time) = recorded {
            let step = time - self.latest.unwrap_or(time);
            self.elapsed = self.elapsed.saturating_add(step.max(0));
            if !(-MAX_DISORDER..0).contains(&step) {
                self.latest = Some(time);
            }
        }
        (self.elapsed as f64 / self.speed) as u64
    }

    /// Starts another pass, one mean gap after the last frame, so that a loop keeps the file's rate.
    pub fn rewind(&mut self) {
        let gap = (self.elapsed - self.pass_start) / (self.frames - 1).max(1);
        let elapsed = self.elapsed.saturating_add(gap);
        *self = Self { elapsed, pass_start: elapsed, ..Self::new(self.speed) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disorder_costs_no_time_and_a_clock_that_is_set_back_keeps_its_gaps() {
        let (mut timeline, late) = (Timeline::new(2.0), 9_000_000_000);
        let times = [Some(late), Some(late + 100), Some(late + 40), None, Some(late + 120)];
        assert_eq!(times.map(|time| timeline.place(time)), [0, 50, 50, 50, 60]);
        assert_eq!([5, 25].map(|time| timeline.place(Some(time))), [60, 70]);
    }

    #[test]
    fn a_loop_keeps_the_rate() {
        let mut timeline = Timeline::new(1.0);
        for start in [0, 30, 60] {
            assert_eq!(
                [7, 17, 27].map(|it| timeline.place(Some(it))),
                [start, start + 10, start + 20]
            );
            timeline.rewind();
        }
    }
}
