//! The metrics that training records. The serialized field names are the keys of the JSON output,
//! and must stay stable.

use flcnn_data::Split;
use serde::{Deserialize, Serialize};

use crate::metrics::Score;

/// The size and the settings of a ridge regression.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RidgeReport {
    /// The solution method: `primal`, `dual` or `blocks`.
    #[serde(rename = "form")]
    pub method: String,
    /// The number of training images times the number of augmented copies.
    #[serde(rename = "rows")]
    pub row_count: usize,
    /// The number of features in each row.
    #[serde(rename = "features")]
    pub feature_count: usize,
    /// The L2 penalty, from the recipe or from cross-validation.
    pub penalty: f64,
    /// The fractions of the successive stratified samples that select the images from the training
    /// split. Empty if all are used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sample_fractions: Vec<f64>,
}

/// The metrics of one epoch over the augmented training images.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EpochReport {
    /// The mean training loss.
    pub loss: f64,
    /// The training accuracy.
    pub accuracy: f64,
    /// The accuracy on up to 2,000 validation images, or `None` without a validation split.
    pub val_accuracy: Option<f64>,
    /// The wall time, excluding validation and the checkpoint at the end of the epoch.
    pub seconds: f64,
}

/// The metrics of one stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageReport {
    /// The number of units in the model at the end of the stage.
    #[serde(rename = "unit")]
    pub unit_count: usize,
    /// The name of the auxiliary dataset that trained and scored the stage, or `None` for the
    /// primary dataset.
    pub data: Option<String>,
    /// Whether the stage fine-tuned all units.
    #[serde(rename = "fine_tuned")]
    pub is_fine_tuning: bool,
    /// Whether the stage's model became the run's result. This is false on an auxiliary dataset, and
    /// if validation rejected the model.
    #[serde(rename = "adopted")]
    pub is_selected: bool,
    /// Why growth or the run stopped after this stage, if it stopped early.
    #[serde(rename = "ending")]
    pub stop_reason: Option<StopReason>,
    /// The validation accuracy, or `None` without a validation split. The last stage of a
    /// cross-validated run has the out-of-fold accuracy.
    pub val_accuracy: Option<f64>,
    /// The test accuracy, or `None` without a test split.
    pub test_accuracy: Option<f64>,
    /// All validation metrics.
    pub val: Option<Score>,
    /// All test metrics.
    pub test: Option<Score>,
    /// The wall time of the fit, excluding scoring.
    pub seconds: f64,
    /// The multiply-accumulate operations per image of the units and the heads that the stage
    /// trained. `None` for a stage of run format 1 or 2.
    #[serde(rename = "trained_multiplications")]
    pub trained_mac_count: Option<usize>,
    /// The highest sampled resident memory of the process during the stage, on the root rank.
    pub peak_memory_bytes: Option<u64>,
    /// The fraction of the planned gradient steps, or of the least-squares images, that the time
    /// budget allowed.
    #[serde(rename = "share")]
    pub completed_fraction: f64,
    /// The trial results of the unit's candidates.
    pub candidates: Vec<CandidateReport>,
    /// The epochs of a gradient stage.
    pub epochs: Vec<EpochReport>,
    /// The ridge regression of a least-squares stage.
    pub ridge: Option<RidgeReport>,
    /// Whether the stage's model stores the sufficient statistics that
    /// [`update`](crate::update) requires.
    #[serde(rename = "keeps_sums", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_updatable: bool,
}

impl StageReport {
    /// Returns the images of the training split `train` on which the stage fitted its head.
    pub(crate) fn select_head_images(&self, train: &Split) -> Split {
        let fractions = self.ridge.iter().flat_map(|ridge| &ridge.sample_fractions);
        fractions.fold(train.clone(), |images, &fraction| images.subsample_stratified(fraction))
    }

    /// Returns the stage whose model is the result of a run that has finished `stages`.
    pub fn result(stages: &[Self]) -> Option<&Self> {
        Self::find_result_index(stages).map(|index| &stages[index])
    }

    /// Returns the index of [`result`](Self::result) in `stages`.
    pub fn find_result_index(stages: &[Self]) -> Option<usize> {
        stages.iter().rposition(|stage| stage.is_selected)
    }
}

/// Why growth or the whole run stopped after a stage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StopReason {
    /// Additional units did not improve the validation accuracy.
    #[serde(rename = "no-gain")]
    NoImprovement,
    /// Another unit cannot be built, or exceeds the memory budget.
    #[serde(rename = "no-room")]
    ResourceLimit,
    /// The remaining time budget is too short for another stage.
    #[serde(rename = "time")]
    TimeLimit,
}

/// The trial results of one candidate of a unit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CandidateReport {
    /// The settings that the candidate overrides.
    pub name: String,
    /// The validation accuracy in each round that the candidate reached, or `None` if it diverged.
    pub accuracies: Vec<Option<f64>>,
    /// Whether the candidate was selected.
    #[serde(rename = "chosen")]
    pub is_selected: bool,
}
