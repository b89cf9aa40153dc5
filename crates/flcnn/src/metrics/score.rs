//! Accuracy with confidence intervals, and per-class recall and precision.

use serde::{Deserialize, Serialize};

use super::LabeledPrediction;

/// The 97.5% quantile of the standard normal distribution.
const Z_95: f64 = 1.959_964;

/// A model's accuracy on a set of images. The intervals are 95% Wilson score intervals.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// The number of scored images.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The fraction of correct predictions.
    pub accuracy: f64,
    /// The confidence interval of `accuracy`.
    pub interval: [f64; 2],
    /// The mean recall over the classes that have images.
    pub balanced_accuracy: f64,
    /// The confidence interval of `balanced_accuracy`.
    pub balanced_interval: [f64; 2],
    /// The accuracy of always predicting the largest class of the scored images.
    pub majority_baseline: f64,
}

/// A model's metrics for one class.
#[derive(Clone, Debug, Serialize)]
pub struct ClassMetrics {
    /// The class name.
    pub class: String,
    /// The number of scored images with this label.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The recall, or `None` if no image has this label.
    pub recall: Option<f64>,
    /// The precision, or `None` if the model never predicted this class.
    pub precision: Option<f64>,
}

impl ClassMetrics {
    /// Returns the metrics of each of the `classes`.
    pub fn from_predictions(predictions: &[LabeledPrediction], classes: &[String]) -> Vec<Self> {
        let mut class_counts = vec![[0; 3]; classes.len()];
        for prediction in predictions {
            let predicted_class = prediction.predicted_class as usize;
            class_counts[prediction.example.label as usize][0] += 1;
            class_counts[predicted_class][1] += 1;
            class_counts[predicted_class][2] += usize::from(prediction.is_correct());
        }
        let metrics = classes.iter().zip(class_counts).map(|(class, counts)| {
            let [image_count, predicted_count, correct_count] = counts;
            let divide_by = |total: usize| (total > 0).then(|| correct_count as f64 / total as f64);
            let recall = divide_by(image_count);
            let precision = divide_by(predicted_count);
            Self { class: class.clone(), image_count, recall, precision }
        });
        metrics.collect()
    }
}

impl Score {
    /// Returns the score of `predictions` over `classes`, or `None` if `predictions` is empty.
    pub fn from_predictions(predictions: &[LabeledPrediction], classes: &[String]) -> Option<Self> {
        let mut per_class = ClassMetrics::from_predictions(predictions, classes);
        per_class.retain(|class| class.image_count > 0);
        let majority_count = per_class.iter().map(|class| class.image_count).max()?;
        let image_count = predictions.len() as f64;
        let class_count = per_class.len() as f64;
        let correct_count = predictions.iter().filter(|prediction| prediction.is_correct()).count();
        let accuracy = correct_count as f64 / image_count;
        let balanced_accuracy =
            per_class.iter().filter_map(|class| class.recall).sum::<f64>() / class_count;
        // A mean of recalls has the variance of one proportion over Kish's effective sample size.
        let effective_count = class_count * class_count
            / per_class.iter().map(|class| 1.0 / class.image_count as f64).sum::<f64>();
        Some(Self {
            image_count: predictions.len(),
            accuracy,
            interval: compute_wilson_interval(accuracy, image_count),
            balanced_accuracy,
            balanced_interval: compute_wilson_interval(balanced_accuracy, effective_count),
            majority_baseline: majority_count as f64 / image_count,
        })
    }

    /// Formats the accuracy and its interval as percentages.
    pub fn format_accuracy(&self) -> String {
        format_with_interval(self.accuracy, self.interval)
    }

    /// Formats the balanced accuracy and its interval as percentages.
    pub fn format_balanced_accuracy(&self) -> String {
        format_with_interval(self.balanced_accuracy, self.balanced_interval)
    }
}

fn format_with_interval(fraction: f64, [lower, upper]: [f64; 2]) -> String {
    format!("{} ({:.1} to {:.1})", format_percent(Some(fraction)), 100.0 * lower, 100.0 * upper)
}

/// Formats `fraction` as a percentage, or as a dash if it is `None`.
pub fn format_percent(fraction: Option<f64>) -> String {
    fraction.map_or("-".into(), |fraction| format!("{:.2}%", 100.0 * fraction))
}

fn compute_wilson_interval(proportion: f64, sample_size: f64) -> [f64; 2] {
    compute_wilson_bounds(proportion, sample_size, Z_95)
}

/// Returns the Wilson score interval of `proportion` at `z` standard deviations.
pub(crate) fn compute_wilson_bounds(proportion: f64, sample_size: f64, z: f64) -> [f64; 2] {
    let z_term = z.powi(2) / sample_size;
    let margin = (z_term * proportion * (1.0 - proportion) + z_term * z_term / 4.0).sqrt();
    [-margin, margin]
        .map(|offset| ((proportion + z_term / 2.0 + offset) / (1.0 + z_term)).clamp(0.0, 1.0))
}

#[cfg(test)]
mod tests {
    use flcnn_data::Example;

    use super::*;

    #[test]
    fn constant_prediction_on_two_classes_has_balanced_accuracy_of_one_half() {
        let predict = |label| {
            LabeledPrediction::from_logits(Example { image_index: 0, label }, &[1.0, 0.0, 0.0])
        };
        let predictions = [vec![predict(0); 81], vec![predict(1); 182]].concat();
        let classes = ["a", "b", "empty"].map(String::from);
        let score = Score::from_predictions(&predictions, &classes).unwrap();
        assert_eq!(score.balanced_accuracy, 0.5);
        assert_eq!(score.majority_baseline, 182.0 / 263.0);
        // SciPy's binomtest(81, 263).proportion_ci(method="wilson").
        assert_eq!(score.interval.map(|bound| (bound * 1e4).round()), [2553.0, 3662.0]);
        assert_eq!(score.format_balanced_accuracy(), "50.00% (43.5 to 56.5)");
        assert_eq!(Score::from_predictions(&[], &[]), None);
    }
}
