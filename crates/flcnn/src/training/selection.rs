//! Decides by validation accuracy which candidate and which stage become the run's model.

use flcnn_runtime::Result;

use super::successive_halving::{Trial, run_successive_halving};
use crate::events::{CandidateReport, StageReport};
use crate::metrics::Score;
use crate::planning::StageKind;
use crate::recipe::{Candidate, MAX_UNITS, Recipe};

/// Growth stops after this many consecutive units without an improvement. A single such unit may
/// be sampling noise of the validation split.
const MAX_REJECTED_UNITS: usize = 2;

/// The selection policy of a recipe: candidates, growth, `keep_best`, and rejection of regressions.
#[derive(Clone, Copy)]
pub struct ModelSelector<'a> {
    recipe: &'a Recipe,
}

impl<'a> ModelSelector<'a> {
    pub fn new(recipe: &'a Recipe) -> Self {
        Self { recipe }
    }

    /// Selects one of the candidates of a stage of `kind`, and returns a report for each.
    /// `run_trial` returns a candidate's validation accuracy, or `None` if the trial diverged.
    pub fn select_candidate(
        self,
        kind: StageKind,
        run_trial: impl FnMut(&Candidate, Trial) -> Result<Option<f64>>,
    ) -> Result<Vec<CandidateReport>> {
        run_successive_halving(kind.get_candidates(self.recipe), run_trial)
    }

    /// Returns whether the model of a stage of `kind`, with the validation score `val`, becomes the
    /// run's result.
    ///
    /// Under every recipe, a model that is significantly worse than one of the `finished` stages is
    /// rejected. Growth requires a higher accuracy than the current result, and `keep_best` requires
    /// at least the same accuracy.
    pub fn is_new_best_model(
        self,
        kind: StageKind,
        finished: &[StageReport],
        val: Option<Score>,
    ) -> bool {
        let accuracy = val.map(|score| score.accuracy);
        match StageReport::result(finished) {
            _ if kind.get_dataset_name(self.recipe).is_some() => false,
            _ if find_significantly_better_stage(finished, val).is_some() => false,
            Some(best) if kind.is_growth(self.recipe) => accuracy > best.val_accuracy,
            Some(best) if self.recipe.keep_best => accuracy >= best.val_accuracy,
            _ => true,
        }
    }

    /// Returns whether growth stops after the `finished` stages, the last of which is of `kind`.
    pub fn should_stop_growth(self, kind: StageKind, finished: &[StageReport]) -> bool {
        let primary_stages = finished.iter().rev().filter(|stage| stage.data.is_none());
        let rejected_count = primary_stages.take_while(|stage| !stage.is_selected).count();
        kind.is_growth(self.recipe)
            && (rejected_count >= MAX_REJECTED_UNITS || finished.len() >= MAX_UNITS)
    }

    /// Returns whether the recipe rejects stages routinely, and not only after a regression.
    pub fn expects_rejections(self) -> bool {
        self.recipe.grow || self.recipe.keep_best
    }
}

/// Returns the index of the most accurate of the `stages` on the primary dataset, if its validation
/// accuracy is above the 95% confidence interval of the validation score `val`.
pub fn find_significantly_better_stage(
    stages: &[StageReport],
    val: Option<Score>,
) -> Option<usize> {
    // At an accuracy of 1, rounding can put the upper bound just below the accuracy itself.
    let upper_bound = val.map(|score| score.interval[1].max(score.accuracy))?;
    let primary_stages = stages.iter().enumerate().filter(|(_, stage)| stage.data.is_none());
    let (best_index, best_accuracy) = primary_stages
        .filter_map(|(index, stage)| Some((index, stage.val_accuracy?)))
        .max_by(|left, right| left.1.total_cmp(&right.1))?;
    (best_accuracy > upper_bound).then_some(best_index)
}
