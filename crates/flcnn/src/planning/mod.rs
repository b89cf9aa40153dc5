//! The immutable description of a training run: its resolved recipe, its stages, and their cost.
//!
//! A [`Plan`] only stores and validates decisions. The planner, a layer above training, downloads
//! the weights and trains the probes that the decisions require.

mod auxiliary_datasets;
mod config;
mod folds;
mod options;
mod pretrained;
mod stage_schedule;

use flcnn_data::{Dataset, SkippedFile};
use flcnn_model::Model;
use flcnn_runtime::Result;

use crate::metrics::SELECTION_BIAS_NOTE;
use crate::recipe::Recipe;
pub(crate) use config::{PlannedStage, TrainingConfig};
pub(crate) use folds::{HEAD_FOLD_COUNT, UNIT_FOLD_COUNT};
pub use options::Options;
pub use pretrained::resolve_sizing;
pub(crate) use pretrained::{create_empty_model, load_base_model, measure_backbone_files};
pub(crate) use stage_schedule::StageKind;

/// A fully resolved recipe that fits its dataset and its budgets, ready to [`train`](Self::train).
pub struct Plan {
    pub(crate) config: TrainingConfig,
    /// The recipe's pretrained units, without a head. They are stored outside `config` so that
    /// training can take ownership of the weights without a copy.
    pub(crate) base_model: Model,
}

impl Plan {
    /// Returns the resolved recipe.
    pub fn recipe(&self) -> &Recipe {
        &self.config.recipe
    }

    /// Returns the automatic choices and the warnings to show before training on `data`.
    pub fn notes(&self, data: &Dataset) -> Vec<String> {
        let mut all_notes = Vec::new();
        for Dataset { name, skipped, notes, .. } in self.config.auxiliary_datasets.iter() {
            all_notes.extend(skipped.first().map(|SkippedFile { path, reason }| {
                format!("{name}: {} files were skipped, such as {path}: {reason}", skipped.len())
            }));
            all_notes.extend(notes.iter().map(|note| format!("{name}: {note}")));
        }
        all_notes
            .extend(self.config.selects_by_validation(data).then(|| SELECTION_BIAS_NOTE.into()));
        [all_notes, self.config.notes.clone()].concat()
    }

    /// Returns the plan of a model that is only scored, and so needs no novelty detector.
    pub(crate) fn without_assessment(mut self) -> Self {
        self.config.assesses_result = false;
        self
    }

    /// Calls [`TrainingConfig::validate`] for all stages, and returns their estimated MACs.
    pub(crate) fn validate(&self, data: &Dataset) -> Result<f64> {
        self.config.validate(&self.base_model, &[], data)
    }
}
