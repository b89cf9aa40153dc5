//! Converts the progress of a single fit into progress of the whole run, and polls for cancellation.

use flcnn_runtime::{Cancel, Result};

use super::{Event, Observer, Phase, Progress};

/// Delivers the events of the trainer and the solvers to the observer.
pub struct Reporter<'a> {
    observer: &'a mut Observer<'a>,
    cancel: &'a Cancel,
    /// The number of the current stage, starting at 1.
    pub stage: usize,
    /// The number of the current candidate, during a trial.
    pub candidate: Option<usize>,
    /// Whether a cross-validation fold is being trained. Its epochs are not reported.
    is_in_fold: bool,
    /// The estimated MACs of all fits after the current fit.
    remaining_macs: f64,
    /// The completed fractions of the run at the start and at the end of the current fit.
    fit_range: [f64; 2],
}

impl<'a> Reporter<'a> {
    pub fn new(cancel: &'a Cancel, observer: &'a mut Observer<'a>) -> Self {
        Self {
            observer,
            cancel,
            stage: 0,
            candidate: None,
            is_in_fold: false,
            remaining_macs: 0.0,
            fit_range: [0.0; 2],
        }
    }

    /// Starts `stage`. `remaining_macs` covers that stage and all later stages.
    pub fn begin_stage(&mut self, stage: usize, remaining_macs: f64) {
        self.stage = stage;
        self.remaining_macs = remaining_macs;
    }

    /// Starts a fit of `estimated_macs`, and returns its fraction of the remaining MACs.
    pub fn begin_fit(&mut self, estimated_macs: f64) -> f64 {
        let fraction = estimated_macs / self.remaining_macs.max(estimated_macs);
        let [_, start] = self.fit_range;
        self.fit_range = [start, start + fraction * (1.0 - start)];
        self.remaining_macs -= estimated_macs;
        fraction
    }

    pub fn emit(&mut self, event: Event) -> Result<()> {
        match event {
            Event::FoldStarted { .. } => self.is_in_fold = true,
            Event::EpochEnded { .. } if self.is_in_fold => return Ok(()),
            _ => {}
        }
        (self.observer)(event)
    }

    /// Fails with `Error::Cancelled` if cancellation was requested.
    pub fn check_cancelled(&self) -> Result<()> {
        self.cancel.check()
    }

    /// Calls [`check_cancelled`](Self::check_cancelled), then [`emit_progress`](Self::emit_progress).
    pub fn emit_progress_or_cancel(&mut self, phase: Phase, fit_fraction: f64) -> Result<()> {
        self.check_cancelled()?;
        self.emit_progress(phase, fit_fraction)
    }

    /// Reports that `fit_fraction` of the current fit is complete.
    pub fn emit_progress(&mut self, phase: Phase, fit_fraction: f64) -> Result<()> {
        let Self { stage, candidate, fit_range: [start, end], .. } = *self;
        let completed_fraction = start * (1.0 - fit_fraction) + end * fit_fraction;
        self.emit(Event::Progress(Progress { stage, candidate, phase, completed_fraction }))
    }
}
