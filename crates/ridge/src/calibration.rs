//! Temperature scaling (Guo et al. 2017): one factor on all logits, which calibrates their softmax
//! and changes no predicted class.

use flcnn_compute::formulas::{argmax, softmax};

/// Returns the factor that maximises the likelihood of `labels` under `logits`, which has one row
/// per label.
///
/// As in Platt scaling, n labels are smoothed by 1 / (n + 2). Otherwise a few correct predictions
/// would drive all probabilities to 1.
pub fn fit_inverse_temperature(logits: &[f32], labels: &[u32]) -> f64 {
    let class_count = logits.len() / labels.len();
    let label_smoothing = 1.0 / (labels.len() as f32 + 2.0);
    let rows = logits.chunks(class_count);
    let get_mean = |row: &[f32]| row.iter().sum::<f32>() / class_count as f32;
    let get_target_logit = |(row, &label): (&[f32], &u32)| {
        f64::from((1.0 - label_smoothing) * row[label as usize] + label_smoothing * get_mean(row))
    };
    let target_sum: f64 = rows.clone().zip(labels).map(get_target_logit).sum();
    let margins = rows.clone().map(|row| f64::from(row[argmax(row)] - get_mean(row)));
    let mean_margin = margins.sum::<f64>() / labels.len() as f64;
    if !mean_margin.is_normal() {
        return 1.0;
    }
    // The loss is convex, so bisect on its derivative: `expected_sum - target_sum`.
    let [mut low, mut high] = [1e-2 / mean_margin, 1e3 / mean_margin];
    let mut probabilities = vec![0.0; class_count];
    for _ in 0..16 {
        let middle = (low * high).sqrt();
        let mut expected_sum = 0.0;
        for row in rows.clone() {
            probabilities.iter_mut().zip(row).for_each(|(p, logit)| *p = logit * middle as f32);
            softmax(&mut probabilities);
            let terms = probabilities.iter().zip(row);
            expected_sum += terms.map(|(&p, &logit)| f64::from(p) * f64::from(logit)).sum::<f64>();
        }
        *if expected_sum > target_sum { &mut high } else { &mut low } = middle;
    }
    (low * high).sqrt()
}

/// Returns the summed cross-entropy of `labels` under `logits` times `inverse_temperature`.
pub fn compute_cross_entropy(logits: &[f32], labels: &[u32], inverse_temperature: f64) -> f64 {
    let compute_loss = |(row, &label): (&[f32], &u32)| {
        let max_logit = row[argmax(row)];
        let scale = |logit: f32| inverse_temperature * f64::from(logit - max_logit);
        row.iter().map(|&logit| scale(logit).exp()).sum::<f64>().ln() - scale(row[label as usize])
    };
    logits.chunks(logits.len() / labels.len()).zip(labels).map(compute_loss).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calibrated_probability_equals_the_accuracy() {
        for (correct_count, margin) in [(700, 0.01), (900, 1.0), (990, 50.0)] {
            let labels: Vec<_> = (0..1000).map(|index| u32::from(index >= correct_count)).collect();
            let factor = fit_inverse_temperature(&[3.0 + margin, 3.0].repeat(1000), &labels);
            let probability = 1.0 / (1.0 + (-factor * f64::from(margin)).exp());
            let accuracy = f64::from(correct_count) / 1000.0;
            assert!((probability - accuracy).abs() < 2e-3, "{probability}");
        }
    }

    #[test]
    fn factor_is_finite_and_positive_for_few_wrong_or_tied_predictions() {
        let factor = fit_inverse_temperature(&[1.0, 0.0].repeat(3), &[0; 3]);
        assert!((1.0 / (1.0 + (-factor).exp()) - 0.9).abs() < 1e-2, "{factor}");
        assert!(fit_inverse_temperature(&[1.0, 0.0], &[1]) > 0.0);
        assert_eq!(fit_inverse_temperature(&[2.0, 2.0], &[1]), 1.0);
    }
}
