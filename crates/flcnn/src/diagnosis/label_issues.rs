//! Selects the images whose labels are probably wrong, from predictions that contradict them.

use std::collections::{HashMap, HashSet};

use flcnn_data::Dataset;
use serde::{Deserialize, Serialize};

use crate::metrics::{LabeledPrediction, compute_wilson_bounds};

/// The margin of the estimated error rate, in standard deviations.
const ESTIMATE_MARGIN: f64 = 1.5;
/// An error rate is estimated from at least this fraction of the predictions. Fewer may all be
/// correct by chance.
const MIN_CONFIDENT_FRACTION: f64 = 0.5;
/// A weak model also errs when it is confident, so the list is limited to a tenth of the images, or to
/// this count if that is larger.
const MIN_ISSUE_LIMIT: usize = 100;
const MIN_STRATUM_SIZE: usize = 15;

/// An image whose label contradicts a confident prediction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LabelIssue {
    /// The name of the image.
    pub path: String,
    /// The class of the image in the dataset.
    pub label: String,
    /// The predicted class.
    #[serde(rename = "likely")]
    pub predicted_class: String,
    /// The probability of `predicted_class`.
    pub probability: f32,
}

impl LabelIssue {
    /// Describes `prediction` on an image of `data`.
    pub fn from_prediction(prediction: &LabeledPrediction, data: &Dataset) -> Self {
        Self {
            path: data.train.name(prediction.example).into(),
            label: data.classes[prediction.example.label as usize].clone(),
            predicted_class: data.classes[prediction.predicted_class as usize].clone(),
            probability: prediction.probability,
        }
    }
}

/// Returns as many of the incorrect `predictions` as labels are estimated to be wrong, by decreasing
/// logit margin. Images that the user has already reviewed in `data` are omitted, and so are images
/// whose class has no other image, which no model can predict. A model that contradicts most labels
/// is too weak to judge any.
pub fn rank_label_issues(
    predictions: &[LabeledPrediction],
    data: &Dataset,
) -> Vec<LabeledPrediction> {
    let reviewed: HashSet<_> = data.corrections.iter().map(|row| row.example.image_index).collect();
    let class_sizes = data.merge_splits().count_per_class(data.classes.len());
    let mut candidates = predictions.to_vec();
    candidates.retain(|LabeledPrediction { example, .. }| {
        !reviewed.contains(&example.image_index) && class_sizes[example.label as usize] > 1
    });
    if 2 * candidates.iter().filter(|prediction| prediction.is_correct()).count() < candidates.len()
    {
        return Vec::new();
    }
    let issue_count =
        estimate_wrong_label_count(&candidates).min(MIN_ISSUE_LIMIT.max(predictions.len() / 10));
    candidates.retain(|prediction| !prediction.is_correct());
    candidates.sort_by(|left, right| right.logit_margin.total_cmp(&left.logit_margin));
    candidates.truncate(issue_count);
    candidates
}

/// A model rarely errs on its most confident predictions, whereas wrong labels are as common there as
/// anywhere. So the lowest upper bound on the disagreement rate above any confidence estimates the
/// rate of wrong labels (after Garg et al. 2021).
fn estimate_wrong_label_count(predictions: &[LabeledPrediction]) -> usize {
    let predictions = sort_by_relative_confidence(predictions);
    let total_count = predictions.len() as f64;
    let mut error_count = 0.0;
    let mut min_bound = 1f64;
    for (prediction, count) in predictions.iter().zip(1u32..) {
        error_count += f64::from(!prediction.is_correct());
        let count = f64::from(count);
        if count >= MIN_CONFIDENT_FRACTION * total_count {
            min_bound = min_bound
                .min(compute_wilson_bounds(error_count / count, count, ESTIMATE_MARGIN)[1]);
        }
    }
    (min_bound * total_count).round() as usize
}

/// Sorts by the percentile of each probability among the predictions of the same class, from the highest.
/// Wrong labels lower the confidence in their classes, which would otherwise all come last. Rarely
/// predicted classes share one ranking.
fn sort_by_relative_confidence(predictions: &[LabeledPrediction]) -> Vec<LabeledPrediction> {
    let mut class_sizes = HashMap::<_, usize>::new();
    predictions
        .iter()
        .for_each(|prediction| *class_sizes.entry(prediction.predicted_class).or_default() += 1);
    let get_stratum = |prediction: &LabeledPrediction| {
        Some(prediction.predicted_class).filter(|class| class_sizes[class] >= MIN_STRATUM_SIZE)
    };
    let mut sorted = predictions.to_vec();
    sorted.sort_by(|left, right| {
        get_stratum(left)
            .cmp(&get_stratum(right))
            .then(right.probability.total_cmp(&left.probability))
    });
    let strata = sorted.chunk_by(|left, right| get_stratum(left) == get_stratum(right));
    let mut ranked = Vec::from_iter(strata.flat_map(|stratum| {
        (1u32..)
            .zip(stratum)
            .map(|(rank, &prediction)| (f64::from(rank) / stratum.len() as f64, prediction))
    }));
    ranked.sort_by(|left, right| left.0.total_cmp(&right.0));
    ranked.into_iter().map(|(_, prediction)| prediction).collect()
}

#[cfg(test)]
mod tests {
    use flcnn_data::Example;
    use rand::prelude::*;
    use rand::rngs::ChaCha8Rng;

    use super::*;

    #[test]
    fn wrong_labels_within_one_uncertain_class_are_counted() {
        let predictions = Vec::from_iter((0..1000).map(|image_index| {
            let (class, margin) = if image_index < 800 { (0, 8.0) } else { (1, 2.0) };
            let label = if class == 1 && image_index % 10 == 0 { 0 } else { class };
            let mut logits = [0.0; 2];
            logits[class as usize] = margin + 1e-3 * image_index as f32;
            LabeledPrediction::from_logits(Example { image_index, label }, &logits)
        }));
        assert!((20..30).contains(&estimate_wrong_label_count(&predictions)));
    }

    #[test]
    fn estimate_follows_the_wrong_labels_and_not_the_errors_of_the_model() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for wrong_count in [0, 250, 1000] {
            // A calibrated model that misclassifies about a tenth of the images.
            let predictions = Vec::from_iter((0..10_000).map(|image_index| {
                let margin: f32 = rng.random_range(0.0..8.0);
                let is_error = rng.random_bool(1.0 / (1.0 + f64::from(margin).exp()));
                let label = u32::from(is_error != (image_index < wrong_count));
                LabeledPrediction::from_logits(Example { image_index, label }, &[margin, 0.0])
            }));
            let estimate = estimate_wrong_label_count(&predictions) as f64;
            let expected = f64::from(wrong_count);
            assert!(
                (0.8 * expected..1.3 * expected + 100.0).contains(&estimate),
                "{estimate} for {expected}"
            );
        }
    }
}
