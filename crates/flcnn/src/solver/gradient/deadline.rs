//! Shortens the schedule of gradient descent, while it runs, to meet a time budget.

use std::time::{Duration, Instant};

use super::batch_norm::MAX_STATISTICS_IMAGES;
use crate::solver::timing::TimeAllowance;

/// The time per image to recompute batch norm statistics, relative to inference.
const STATISTICS_TIME_FACTOR: f64 = 2.0;
/// The fraction of a fit's time that is spent on batch norm statistics.
const STATISTICS_TIME_FRACTION: f64 = 0.03;
const MIN_STATISTICS_IMAGES: usize = 128;

/// The time limit of gradient descent.
#[derive(Clone, Copy)]
pub struct Deadline {
    /// When the last step must end.
    pub end: Instant,
    /// The number of images on which batch norm statistics are recomputed after the last step.
    pub statistics_image_count: usize,
}

impl Deadline {
    /// Reserves time for the work after the last step. A fit exceeds its fraction of the remaining
    /// time rather than spend most of that fraction on scoring.
    pub fn from_allowance(allowance: TimeAllowance) -> Self {
        let remaining_seconds = allowance.get_remaining_seconds();
        let fit_seconds = allowance.budget.fraction * remaining_seconds;
        let seconds_per_image = STATISTICS_TIME_FACTOR * allowance.throughput.seconds_per_image;
        let statistics_image_count = ((STATISTICS_TIME_FRACTION * fit_seconds / seconds_per_image)
            as usize)
            .clamp(MIN_STATISTICS_IMAGES, MAX_STATISTICS_IMAGES);
        let reserved_seconds = allowance.estimate_finalization_seconds()
            + allowance.throughput.load_seconds
            + seconds_per_image * statistics_image_count as f64;
        let min_seconds = reserved_seconds.min(remaining_seconds - reserved_seconds).max(0.0);
        let seconds = (fit_seconds - reserved_seconds).max(min_seconds);
        Self { end: Instant::now() + Duration::from_secs_f64(seconds), statistics_image_count }
    }
}

/// Estimates how many more steps fit before a deadline.
pub struct StepTimer {
    end: Instant,
    /// The first step is slower than the others, so timing starts when it ends.
    first_step_end: Option<Instant>,
    timed_step_count: u32,
}

impl StepTimer {
    /// `elapsed` is the training time before the fit was resumed, which counts against `deadline`.
    pub fn new(deadline: Deadline, elapsed: Duration) -> Self {
        let end = deadline.end.checked_sub(elapsed).unwrap_or_else(Instant::now);
        Self { end, first_step_end: None, timed_step_count: 0 }
    }

    /// Records the end of a step, and returns the number of further steps that fit.
    pub fn record_step(&mut self) -> usize {
        let now = Instant::now();
        let elapsed = now - *self.first_step_end.get_or_insert(now);
        let step_duration = elapsed.checked_div(self.timed_step_count).unwrap_or_default();
        self.timed_step_count = self.timed_step_count.saturating_add(1);
        // With a zero `step_duration`, 0 / 0 is NaN and casts to 0; infinity casts to `usize::MAX`.
        self.end.saturating_duration_since(now).div_duration_f64(step_duration) as usize
    }
}
