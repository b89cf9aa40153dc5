//! The inputs and the outputs of a solver's `fit` method.

use flcnn_data::Split;
use flcnn_model::{Graph, Head, RidgeState};
use flcnn_runtime::Ranks;

use super::timing::TimeAllowance;
use super::{FitJob, FitReport};
use crate::recipe::{Augment, ClassWeights};

/// The inputs of a solver, apart from the stage that it fits.
pub struct FitContext<'a> {
    pub job: &'a FitJob<'a>,
    /// The frozen units that precede the stage.
    pub frozen_units: Vec<&'a Graph>,
    /// The number of leading `frozen_units` that are pretrained.
    pub pretrained_unit_count: usize,
    /// The training images.
    pub images: Split,
    pub class_weighting: ClassWeights,
    pub augment: Augment,
    /// `None` if the run has no time budget.
    pub time_allowance: Option<TimeAllowance>,
}

/// The results of a solver, apart from the weights of the stage.
pub struct SolverOutput {
    pub report: FitReport,
    /// Heads of earlier stages whose logits are added to the logits of the new head.
    pub joined_heads: Vec<Head>,
    pub ridge_state: Option<RidgeState>,
}

impl FitContext<'_> {
    pub fn ranks(&self) -> &Ranks {
        self.images.ranks()
    }

    /// Returns the weight of one training image of each class.
    pub fn compute_class_weights(&self) -> Vec<f64> {
        let classes = &self.job.data.classes;
        self.class_weighting.compute_weights(classes, &self.images.count_per_class(classes.len()))
    }
}
