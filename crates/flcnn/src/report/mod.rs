//! Describes a model: its metrics on labelled images, its layers, and the HTML report of a run.

mod conclusion;
mod evaluation;
mod out_of_fold;
pub(crate) mod page;
mod stage_costs;
mod summary;

pub use crate::metrics::{
    ClassMetrics, ConfusionMatrix, LabeledPrediction, SELECTION_BIAS_NOTE, Score, SplitPredictions,
    format_percent,
};
pub use conclusion::Conclusion;
pub use evaluation::{EvaluatedSplit, Evaluation, Mistake, evaluate, evaluate_with_folds};
pub use out_of_fold::OutOfFoldPredictions;
pub use stage_costs::StageCost;
pub use summary::{GraphSummary, LayerSummary, Summary};
