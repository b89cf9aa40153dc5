//! The trials of `auto` on a small dataset. The approaches that linear probes have not eliminated
//! are trained on one part of the training split, and scored on another part.

use std::fmt;

use flcnn_data::Dataset;
use flcnn_runtime::{Error, Result};

use super::AutoPlanner;
use super::scratch::{has_many_images, list_input_sizes};
use crate::planner::probe::{
    LinearProbe, ProbeSplitConfig, compute_accuracy, compute_accuracy_difference,
};
use crate::recipe::{Mirror, Recipe};

const MAX_TRAINING_IMAGE_COUNT: usize = 500;
const SPLIT_CONFIG: ProbeSplitConfig =
    ProbeSplitConfig { max_class_count: 50, held_out_fraction: 0.25, max_scored_count: 300 };
/// With fewer training images, the held-out part is too small to separate the approachs.
const MIN_IMAGE_COUNT: usize = 200;
/// No further approach is trained once the best has this accuracy.
const SUFFICIENT_ACCURACY: f64 = 0.97;
/// The cost of the gradient trial over all its epochs, per pixel of a training image.
const GRADIENT_MACS_PER_PIXEL: f64 = 1e6;
/// The trials are skipped if the gradient trial would exceed this fraction of the MAC budget.
const MAX_BUDGET_FRACTION: f64 = 0.15;

/// A way to obtain the units of a model.
#[derive(Clone, Copy, PartialEq)]
pub enum Approach {
    Pretrained,
    LeastSquares,
    Gradient,
}

impl fmt::Display for Approach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pretrained => "pretrained units",
            Self::LeastSquares => "least squares",
            Self::Gradient => "gradient descent",
        })
    }
}

impl AutoPlanner<'_> {
    /// Returns the best approach and the accuracies as text, or `None` if the dataset, the options or the
    /// budgets rule out the trials. `pretrained` is a backbone's recipe and input size. Later calls
    /// return the first outcome.
    ///
    /// The approachs run in order of increasing cost. One replaces pretrained units only if it is
    /// more accurate by over one standard error. Gradient descent replaces least squares already at
    /// equal accuracy, because it gains more from the images and epochs that the trial omits.
    pub(super) fn compare_approaches(
        &mut self,
        data: &Dataset,
        pretrained: Option<(&Recipe, [usize; 2])>,
    ) -> Result<Option<(Approach, String)>> {
        let scratch_size =
            self.overrides.img_size.unwrap_or(list_input_sizes(data.train.shape())[0]);
        let image_count = data.train.len().min(MAX_TRAINING_IMAGE_COUNT);
        let pixel_count = image_count * scratch_size[0] * scratch_size[1];
        let is_affordable = GRADIENT_MACS_PER_PIXEL * pixel_count as f64
            <= MAX_BUDGET_FRACTION * self.compute_mac_budget();
        let is_allowed =
            !self.overrides.keep_sums && !self.has_fine_tuning() && !has_many_images(data);
        let is_needed = self.comparison_result.is_none() && data.train.len() >= MIN_IMAGE_COUNT;
        let probe = LinearProbe::new(self.planner, data, SPLIT_CONFIG);
        let Some(probe) = probe.filter(|_| is_needed && is_allowed && is_affordable) else {
            return Ok(self.comparison_result.clone());
        };
        let trials = [
            pretrained.map(|(recipe, size)| (Approach::Pretrained, recipe.clone(), size)),
            Some((Approach::LeastSquares, Recipe::find("least-squares")?, scratch_size)),
            Some((Approach::Gradient, Self::create_trial_recipe(image_count)?, scratch_size)),
        ];
        let mut best = None;
        let mut accuracies = Vec::new();
        for (approach, mut recipe, size) in trials.into_iter().flatten() {
            recipe.augment.mirror = Mirror::Off;
            let predictions = match probe.run_recipe(&recipe, image_count, size, false) {
                Err(Error::MemoryBudgetExceeded { .. }) => continue,
                predictions => predictions?,
            };
            let accuracy = compute_accuracy(&predictions);
            accuracies.push(format!("{:.0}% with {approach}", 100.0 * accuracy));
            let is_best = best.as_ref().is_none_or(|(best, best_predictions): &(_, Vec<_>)| {
                let difference = compute_accuracy_difference(&predictions, best_predictions);
                match best {
                    Approach::LeastSquares => difference.mean >= 0.0,
                    _ => difference.mean > difference.standard_error(),
                }
            });
            if is_best {
                best = Some((approach, predictions));
                if accuracy >= SUFFICIENT_ACCURACY {
                    break;
                }
            }
        }
        self.comparison_result = best.map(|(approach, predictions)| {
            let scored_count = predictions.len();
            (
                approach,
                format!("trial accuracy on {scored_count} images is {}", accuracies.join(", ")),
            )
        });
        Ok(self.comparison_result.clone())
    }
}
