//! The trade-off between answering more images and answering them correctly.

use super::LabeledPrediction;

const THRESHOLDS: [f32; 8] = [0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99];

/// The predictions whose probability reaches a threshold.
#[derive(Clone, Copy)]
pub struct Coverage {
    pub threshold: f32,
    pub answered_count: usize,
    pub error_count: usize,
}

impl Coverage {
    pub fn accuracy(&self) -> f64 {
        1.0 - self.error_count as f64 / self.answered_count as f64
    }
}

/// Returns the coverage at increasing thresholds, from 0. A threshold is omitted if it answers no
/// image, or the same images as the previous one.
pub fn list_coverages(predictions: &[LabeledPrediction]) -> Vec<Coverage> {
    let measure_coverage = |threshold| {
        let answered = predictions.iter().filter(|prediction| prediction.probability >= threshold);
        let error_count = answered.clone().filter(|prediction| !prediction.is_correct()).count();
        Coverage { threshold, answered_count: answered.count(), error_count }
    };
    let mut coverages = THRESHOLDS.map(measure_coverage).to_vec();
    coverages.retain(|coverage| coverage.answered_count > 0);
    coverages.dedup_by_key(|coverage| coverage.answered_count);
    coverages
}
