//! Scalar arithmetic that is too cheap to optimize per device. Every device that computes on the
//! host calls these functions, and the gradient tests verify them.

use std::ops::Range;

use crate::{Dropout, Fill, Loss, Sample, Shape};

/// The coefficients of Muon's iteration X ← aX + X(bS + cS²), with S = XᵀX (Jordan et al. 2024).
pub const NEWTON_SCHULZ_COEFFICIENTS: [f32; 3] = [3.4445, -4.7750, 2.0315];

/// The constant that Muon adds to a norm before dividing by it.
pub const MUON_EPSILON: f32 = 1e-7;

/// The constant that [`Activation::Sqrt`](crate::Activation::Sqrt) adds under the square root.
pub const SQRT_EPSILON: f32 = 0.003;

/// The grey level of the pixels in [`Sample::cutout`].
pub const CUTOUT_VALUE: u8 = 120;

impl Fill {
    /// Maps `position`, which may be out of bounds, to a pixel index in `0..length`.
    #[inline]
    fn resolve_index(self, position: isize, length: usize) -> usize {
        let last_index = length as isize - 1;
        let reflected = match self {
            Self::Reflect => last_index - (last_index - position.abs()).abs(),
            Self::Edge => position,
        };
        reflected.clamp(0, last_index) as usize
    }
}

impl Sample {
    /// Returns the columns of `row` that are inside the cutout.
    #[inline]
    pub fn cutout_columns(&self, row: usize) -> Range<usize> {
        let [rows, columns] = self.cutout.map(|[start, end]| start.into()..end.into());
        if rows.contains(&row) { columns } else { 0..0 }
    }

    /// Returns the offset, in the pixels of all images, of the source row for output `row`.
    #[inline]
    pub fn row_offset(&self, shape: Shape, fill: Fill, row: usize) -> usize {
        let row = fill.resolve_index(row as isize - self.shift[0] as isize, shape.height);
        (self.image_index as usize * shape.height + row) * shape.width * shape.channels
    }

    /// Returns the offset, within a source row, of the source pixel for output `column`.
    #[inline]
    pub fn column_offset(&self, shape: Shape, fill: Fill, column: usize) -> usize {
        let column = if self.flip { shape.width - 1 - column } else { column };
        fill.resolve_index(column as isize - self.shift[1] as isize, shape.width) * shape.channels
    }
}

impl Dropout {
    /// Returns the multiplier, 0 or 1 / (1 − `rate`), of value `index` in the sample with `seed`.
    #[inline]
    pub fn compute_multiplier(self, seed: u32, index: usize) -> f32 {
        let random = mix_bits(mix_bits(seed ^ mix_bits(self.salt)).wrapping_add(index as u32));
        let uniform = (random >> 8) as f32 / (1 << 24) as f32;
        if uniform < self.rate { 0.0 } else { 1.0 / (1.0 - self.rate) }
    }
}

/// Hashes `x` with MurmurHash3's 32-bit finalizer.
#[inline]
fn mix_bits(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// The statistics of one channel.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    /// The mean.
    pub mean: f64,
    /// The variance, without Bessel's correction.
    pub variance: f64,
}

impl Moments {
    /// Computes the moments of `count` values from their `sum` and `sum_of_squares`.
    pub fn from_sums(sum: f64, sum_of_squares: f64, count: f64) -> Self {
        let mean = sum / count;
        Self { mean, variance: (sum_of_squares / count - mean * mean).max(0.0) }
    }

    /// Returns the scale and the shift that apply a batch norm with these statistics.
    pub fn to_affine(self, gamma: f32, beta: f32, epsilon: f32) -> [f32; 2] {
        let scale = f64::from(gamma) / (self.variance + f64::from(epsilon)).sqrt();
        [scale as f32, (f64::from(beta) - self.mean * scale) as f32]
    }

    /// Returns the gradient with respect to `gamma`, then the coefficients a, b and c of a
    /// [`Gradient`](crate::Gradient). `sums` are the gradient's two sums over `count` values.
    pub(crate) fn backpropagate(
        self,
        gamma: f32,
        epsilon: f32,
        sums: [f32; 2],
        count: f64,
    ) -> [f32; 4] {
        let [sum, product_sum] = sums.map(f64::from);
        let inverse_std = (self.variance + f64::from(epsilon)).sqrt().recip();
        let gamma_gradient = inverse_std * (product_sum - self.mean * sum);
        let a = f64::from(gamma) * inverse_std;
        let b = -a * inverse_std * gamma_gradient / count;
        [gamma_gradient, a, b, -a * sum / count - b * self.mean].map(|value| value as f32)
    }
}

/// Returns the index of the first maximum of `values`.
pub fn argmax(values: &[f32]) -> usize {
    (1..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

/// Converts `logits` to probabilities in place, and returns their log-sum-exp.
pub fn softmax(logits: &mut [f32]) -> f32 {
    let max_logit = logits[argmax(logits)];
    logits.iter_mut().for_each(|logit| *logit = (*logit - max_logit).exp());
    let total: f32 = logits.iter().sum();
    logits.iter_mut().for_each(|logit| *logit /= total);
    max_logit + total.ln()
}

impl Loss {
    /// Replaces one sample's `logits` with the gradient of the mean loss over `image_count`
    /// samples. Returns the sample's loss, and 1 if the largest logit is at `label` or else 0.
    pub fn compute_gradient(self, logits: &mut [f32], label: u32, image_count: usize) -> [f32; 2] {
        let label = label as usize;
        let is_correct = argmax(logits) == label;
        let loss = match self {
            Self::CrossEntropy { smoothing } => compute_cross_entropy(logits, label, smoothing),
            Self::Hinge => compute_hinge_loss(logits, label),
        };
        logits.iter_mut().for_each(|derivative| *derivative /= image_count as f32);
        [loss, f32::from(is_correct)]
    }
}

/// Returns the loss, and replaces `logits` with its gradient.
fn compute_cross_entropy(logits: &mut [f32], label: usize, smoothing: f32) -> f32 {
    let off_target = smoothing / logits.len() as f32;
    let target = |class| if class == label { 1.0 - smoothing + off_target } else { off_target };
    let target_logit: f32 =
        logits.iter().enumerate().map(|(class, logit)| target(class) * logit).sum();
    let loss = softmax(logits) - target_logit;
    logits.iter_mut().enumerate().for_each(|(class, probability)| *probability -= target(class));
    loss
}

/// Returns the loss, and replaces `logits` with its gradient.
fn compute_hinge_loss(logits: &mut [f32], label: usize) -> f32 {
    let label_logit = logits[label];
    let class_weight = 1.0 / logits.len() as f32;
    let mut loss = 0.0;
    for (class, logit) in logits.iter_mut().enumerate() {
        let violation = 1.0 + *logit - label_logit;
        *logit = f32::from(class != label && violation > 0.0) * class_weight;
        // Multiplying instead of branching propagates a non-finite logit to the loss.
        loss += *logit * violation;
    }
    logits[label] = -logits.iter().sum::<f32>();
    loss
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn column_offset_applies_shift_border_mode_and_flip() {
        let list_offsets = |fill, shift, flip| {
            let sample = Sample { shift: [0, shift], flip, ..Sample::default() };
            [0, 1, 2, 3].map(|column| sample.column_offset(Shape::new(1, 4, 1), fill, column))
        };
        assert_eq!(list_offsets(Fill::Reflect, 2, false), [2, 1, 0, 1]);
        assert_eq!(list_offsets(Fill::Reflect, -1, false), [1, 2, 3, 2]);
        assert_eq!(list_offsets(Fill::Edge, 2, false), [0, 0, 0, 1]);
        assert_eq!(list_offsets(Fill::Edge, -1, true), [3, 3, 2, 1]);
    }

    #[test]
    fn dropout_zeroes_values_at_its_rate_and_preserves_the_mean() {
        let build_mask = |seed, salt| {
            let dropout = Dropout { rate: 0.25, salt };
            Vec::from_iter((0..20_000).map(|index| dropout.compute_multiplier(seed, index)))
        };
        let mask = build_mask(1, 0);
        let zero_count = mask.iter().filter(|&&multiplier| multiplier == 0.0).count();
        assert!((4_800..5_200).contains(&zero_count), "{zero_count}");
        assert!((mask.iter().sum::<f32>() / 20_000.0 - 1.0).abs() < 0.02);
        assert_ne!(mask, build_mask(2, 0));
        assert_ne!(mask, build_mask(1, 1));
    }

    #[test]
    fn hinge_loss_counts_only_margin_violations() {
        let mut logits = [2.5, 2.0, 1.5, 0.5];
        assert_eq!(Loss::Hinge.compute_gradient(&mut logits, 1, 2), [(1.5 + 0.5) / 4.0, 0.0]);
        assert_eq!(logits, [0.125, -0.25, 0.125, 0.0]);
        assert!(Loss::Hinge.compute_gradient(&mut [f32::NAN, 0.0], 1, 1)[0].is_nan());
    }

    #[test]
    fn cross_entropy_matches_known_probabilities() {
        // The probabilities are ¼ and ¾, and the smoothed targets 0.1 and 0.9.
        let mut logits = [1000.0, 1000.0 + 3f32.ln()];
        let [loss, correct_count] =
            Loss::CrossEntropy { smoothing: 0.2 }.compute_gradient(&mut logits, 1, 2);
        assert!((loss + 0.1 * 0.25f32.ln() + 0.9 * 0.75f32.ln()).abs() < 1e-3);
        assert_eq!(correct_count, 1.0);
        assert!((logits[0] - 0.075).abs() < 1e-4 && (logits[1] + 0.075).abs() < 1e-4);
    }
}
