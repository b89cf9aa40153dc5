//! The events that training emits to its observer, and the reports that they carry.

mod reporter;
mod reports;

use flcnn_model::Model;
use flcnn_runtime::Result;

use crate::metrics::{LabeledPrediction, SplitPredictions};
use crate::recipe::{Candidate, Recipe};
pub(crate) use reporter::Reporter;
pub use reports::{CandidateReport, EpochReport, RidgeReport, StageReport, StopReason};

/// A callback that receives every [`Event`]. Training stops with the first error that it returns.
pub(crate) type Observer<'a> = dyn FnMut(Event) -> Result<()> + 'a;

/// An event of a training run. Stage, round and epoch numbers start at 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Event<'a> {
    /// Before a long first stage on pretrained units, a [`Run`](crate::Run) saved an unscored model
    /// whose head was fitted on `image_count` images. The stage's model will replace it.
    PreliminaryModelSaved { image_count: usize },
    /// Training starts with the fully resolved `recipe`.
    Started { recipe: &'a Recipe },
    /// `stage` starts, and `remaining_stage_count` stages are planned after it. Growth may add more.
    StageStarted { stage: usize, remaining_stage_count: usize },
    /// `candidate` reached this validation `accuracy` in `round` of `stage`. The accuracy is `None`
    /// if the trial diverged.
    TrialEnded { stage: usize, round: usize, candidate: &'a Candidate, accuracy: Option<f64> },
    /// The current stage has advanced.
    Progress(Progress),
    /// An epoch of `stage` ended. `epochs` lists the stage's finished epochs, the latest last.
    EpochEnded { stage: usize, epochs: &'a [EpochReport] },
    /// `stage` ended, and `remaining_stage_count` stages are planned after it. `model` consists of
    /// the frozen units and the stage's head, and made `predictions` on the stage's dataset.
    StageEnded {
        stage: usize,
        remaining_stage_count: usize,
        report: &'a StageReport,
        model: &'a Model,
        predictions: &'a SplitPredictions,
    },
    /// Cross-validation starts `fold`, which repeats all stages and emits only [`Event::Progress`].
    /// The folds follow the last stage.
    FoldStarted { fold: usize, fold_count: usize },
    /// All folds ended. `report` replaces the report of the last `stage`, and has the out-of-fold
    /// score.
    CrossValidationEnded { stage: usize, report: &'a StageReport },
    /// The run's result is `model`, which is calibrated and has its novelty detector. It made
    /// `predictions`, except that under cross-validation `predictions.val` are out of fold.
    TrainingEnded {
        stages: &'a [StageReport],
        model: &'a Model,
        predictions: &'a SplitPredictions,
        audit: &'a LabelAudit,
    },
}

/// The result of searching the training and validation images for wrong labels.
#[derive(Clone, Debug)]
pub struct LabelAudit {
    /// The number of images whose labels were compared with a prediction.
    pub checked_count: usize,
    /// The predictions that contradict a probably wrong label, the most suspect first.
    pub issues: Vec<LabeledPrediction>,
}

/// The progress of a training run.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The number of the current stage.
    pub stage: usize,
    /// The number of the current candidate, during a trial.
    pub candidate: Option<usize>,
    /// The current phase of the stage.
    pub phase: Phase,
    /// The completed fraction of the whole run, estimated from multiply-accumulate counts.
    pub completed_fraction: f64,
}

/// A phase of a stage.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Phase {
    /// Gradient descent in `epoch` of `epoch_count`, with the epoch's running mean `loss`.
    Epoch { epoch: usize, epoch_count: usize, loss: f64 },
    /// Computing convolution kernels in closed form.
    Kernels,
    /// Solving a head by least squares.
    Head,
}
