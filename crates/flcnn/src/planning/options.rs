//! The seed, the budgets and the cancellation token of a run.

use std::time::{Duration, Instant};

use flcnn_runtime::Cancel;

/// The training settings that are not part of the recipe.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The random seed. Equal seeds, devices and thread counts give byte-identical models.
    pub seed: u64,
    /// Whether to train all units in one stage, with the last unit's head and solver.
    pub end_to_end: bool,
    /// The peak memory of the whole process, in bytes. If `None`, least squares uses up to half of
    /// the machine's memory or 6 GB, and gradient stages are not limited.
    pub memory_budget: Option<usize>,
    /// The maximum duration of the whole run. Stages are shortened or skipped to meet it.
    pub time_budget: Option<Duration>,
    /// The start of `time_budget`. If `None`, the budget starts with the call that receives it.
    pub start_time: Option<Instant>,
    /// Cancels the training from another thread.
    pub cancel: Cancel,
}

impl Options {
    /// Returns a note for the user if `elapsed` exceeds [`time_budget`](Self::time_budget).
    pub fn describe_time_overrun(&self, elapsed: Duration) -> Option<String> {
        let budget = self.time_budget.filter(|&budget| elapsed > budget)?;
        Some(format!(
            "the time budget of {} s was exceeded: the run took {:.1} s",
            budget.as_secs_f64(),
            elapsed.as_secs_f64()
        ))
    }

    /// Returns a copy whose `start_time` is the current time, unless it was already set.
    pub(crate) fn start_clock(&self) -> Self {
        Self { start_time: self.start_time.or(Some(Instant::now())), ..self.clone() }
    }

    /// Returns the unspent part of `time_budget` by this rank's clock, or `None` without a budget.
    pub(crate) fn get_remaining_time(&self) -> Option<Duration> {
        let elapsed = self.start_time.map_or(Duration::ZERO, |start_time| start_time.elapsed());
        Some(self.time_budget?.saturating_sub(elapsed))
    }
}
