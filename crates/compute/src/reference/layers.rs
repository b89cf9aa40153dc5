//! The naive definition of each layer. A linear layer is enumerated as connections from inputs to
//! outputs, and its backward pass iterates over the same connections.

use std::f64::consts::{SQRT_2, TAU};

use crate::formulas::SQRT_EPSILON;
use crate::{Activation, Convolution, Pool, Pooling, Sample, Shape, Term, Window};

pub fn apply_activation(activation: Option<Activation>, z: f64) -> f64 {
    match activation {
        None => z,
        Some(Activation::Relu) => z.max(0.0),
        Some(Activation::Gelu) => z * normal_cdf(z),
        Some(Activation::Tanh) => z.tanh(),
        Some(Activation::Sigmoid) => sigmoid(z),
        Some(Activation::Sqrt) => (z.max(0.0) + f64::from(SQRT_EPSILON)).sqrt(),
        Some(Activation::Silu) => z * sigmoid(z),
        Some(Activation::HardSwish) => z * hard_sigmoid(z),
        Some(Activation::HardSigmoid) => hard_sigmoid(z),
    }
}

/// Returns the derivative of `activation` at `z`.
pub fn compute_derivative(activation: Option<Activation>, z: f64) -> f64 {
    let value = apply_activation(activation, z);
    match activation {
        None => 1.0,
        Some(Activation::Relu) => f64::from(z > 0.0),
        Some(Activation::Gelu) => normal_cdf(z) + z * (-z * z / 2.0).exp() / TAU.sqrt(),
        Some(Activation::Tanh) => 1.0 - value * value,
        Some(Activation::Sigmoid) => value * (1.0 - value),
        Some(Activation::Sqrt) => f64::from(z > 0.0) * 0.5 / value,
        Some(Activation::Silu) => sigmoid(z) + value * (1.0 - sigmoid(z)),
        Some(Activation::HardSwish) => hard_sigmoid(z) + z * f64::from(z.abs() < 3.0) / 6.0,
        Some(Activation::HardSigmoid) => f64::from(z.abs() < 3.0) / 6.0,
    }
}

fn sigmoid(z: f64) -> f64 {
    1.0 / (1.0 + (-z).exp())
}

fn hard_sigmoid(z: f64) -> f64 {
    (z / 6.0 + 0.5).clamp(0.0, 1.0)
}

fn normal_cdf(z: f64) -> f64 {
    libm::erfc(-z / SQRT_2) / 2.0
}

/// Yields, for each output pixel of a batch, the (tap, input pixel) index pairs outside the
/// padding.
fn list_receptive_fields(
    window: Window,
    input: Shape,
    image_count: usize,
) -> impl Iterator<Item = Vec<(usize, usize)>> {
    let Window { rows, columns } = window;
    let output = window.output_shape(input, 1);
    (0..image_count * output.pixel_count()).map(move |index| {
        let (image, pixel) = (index / output.pixel_count(), index % output.pixel_count());
        let top = pixel / output.width * rows.stride;
        let left = pixel % output.width * columns.stride;
        let locate_tap = |tap: usize| {
            let row = (top + tap / columns.size).checked_sub(rows.padding_before)?;
            let column = (left + tap % columns.size).checked_sub(columns.padding_before)?;
            let is_inside = row < input.height && column < input.width;
            is_inside.then_some((tap, image * input.pixel_count() + row * input.width + column))
        };
        (0..window.tap_count()).filter_map(locate_tap).collect()
    })
}

/// Calls `visit(input_index, weight_index, output_index)` for each product in `convolution`.
pub fn for_each_conv_connection(
    convolution: &Convolution,
    output: Shape,
    image_count: usize,
    mut visit: impl FnMut(usize, usize, usize),
) {
    let input = convolution.input.buffer.shape;
    let inputs_per_group = input.channels / convolution.groups;
    let outputs_per_group = output.channels / convolution.groups;
    let receptive_fields = list_receptive_fields(convolution.window, input, image_count);
    for (output_pixel, taps) in receptive_fields.enumerate() {
        for (tap, input_pixel) in taps {
            for input_channel in 0..input.channels {
                let group = input_channel / inputs_per_group;
                let weight_row = tap * inputs_per_group + input_channel % inputs_per_group;
                for output_channel in group * outputs_per_group..(group + 1) * outputs_per_group {
                    visit(
                        input_pixel * input.channels + input_channel,
                        weight_row * output.channels + output_channel,
                        output_pixel * output.channels + output_channel,
                    );
                }
            }
        }
    }
}

/// Calls `visit(input_index, weight, output_index)` for each value of `x` that contributes to an
/// output of `pool`.
pub fn for_each_pool_connection(pool: &Pool, x: &[f64], mut visit: impl FnMut(usize, f64, usize)) {
    let input = pool.input.buffer.shape;
    let receptive_fields = list_receptive_fields(pool.window, input, x.len() / input.value_count());
    for (output_pixel, taps) in receptive_fields.enumerate() {
        for channel in 0..input.channels {
            let output_index = output_pixel * input.channels + channel;
            let indices = taps.iter().map(|(_, pixel)| pixel * input.channels + channel);
            match pool.kind {
                Pooling::Average => {
                    indices.for_each(|index| visit(index, 1.0 / taps.len() as f64, output_index))
                }
                Pooling::Max => {
                    let argmax = indices.reduce(|i, j| if x[j] > x[i] { j } else { i });
                    visit(argmax.expect("a window covers an input pixel"), 1.0, output_index);
                }
            }
        }
    }
}

/// Gives `values` mean 0 and variance 1. Returns 1 / √(variance + `epsilon`).
pub fn standardize_values(values: &mut [f64], epsilon: f32) -> f64 {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let variance = values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
    let inverse_std = (variance + f64::from(epsilon)).sqrt().recip();
    values.iter_mut().for_each(|x| *x = (*x - mean) * inverse_std);
    inverse_std
}

/// Returns the gradient of [`standardize_values`] with respect to `pixel`, given the gradient `dy`
/// of its result.
pub fn backpropagate_layer_norm(pixel: &[f64], epsilon: f32, dy: &[f64]) -> Vec<f64> {
    let mut y = pixel.to_vec();
    let inverse_std = standardize_values(&mut y, epsilon);
    let count = y.len() as f64;
    let mean = dy.iter().sum::<f64>() / count;
    let projection = dy.iter().zip(&y).map(|(dy, y)| dy * y).sum::<f64>() / count;
    dy.iter().zip(&y).map(|(dy, y)| inverse_std * (dy - mean - y * projection)).collect()
}

/// Returns the index of the gate value that multiplies value `index` in a batch of `shape`.
pub fn get_gate_index(shape: Shape, index: usize) -> usize {
    index / shape.value_count() * shape.channels + index % shape.channels
}

/// Returns the multiplier of each input value of `term`: its weight times its dropout mask.
pub fn compute_term_multipliers(term: &Term, samples: &[Sample]) -> Vec<f64> {
    let value_count = term.input.buffer.shape.value_count();
    let multipliers = (0..samples.len() * value_count).map(|index| {
        let seed = samples[index / value_count].dropout_seed;
        let mask = term
            .dropout
            .map_or(1.0, |dropout| dropout.compute_multiplier(seed, index % value_count));
        f64::from(term.weight * mask)
    });
    multipliers.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: f64 = 1e-6;

    #[test]
    fn swish_activations_match_known_values_and_finite_differences() {
        let inputs = [-4.0, -1.5, 1.5, 4.0];
        let cases = [
            (Activation::Silu, [-0.071_945, -0.273_638, 1.226_362, 3.928_055]),
            (Activation::HardSwish, [0.0, -0.375, 1.125, 4.0]),
            (Activation::HardSigmoid, [0.0, 0.25, 0.75, 1.0]),
        ];
        for (activation, expected_values) in cases {
            let apply = |z| apply_activation(Some(activation), z);
            for (z, expected) in inputs.into_iter().zip(expected_values) {
                assert!((apply(z) - expected).abs() < 1e-6, "{activation:?} at {z}");
                let slope = (apply(z + STEP) - apply(z - STEP)) / (2.0 * STEP);
                let derivative = compute_derivative(Some(activation), z);
                assert!((derivative - slope).abs() < 1e-6, "{activation:?} at {z}");
            }
        }
    }

    #[test]
    fn layer_norm_matches_known_values_and_finite_differences() {
        // The mean is 2, and the variance plus `epsilon` is 4.
        let pixel = [0.0, 1.0, 2.0, 5.0];
        let epsilon = 0.5;
        let mut standardized = pixel;
        assert_eq!(standardize_values(&mut standardized, epsilon), 0.5);
        assert_eq!(standardized, [-1.0, -0.5, 0.0, 1.5]);
        let dy = [0.3, -1.0, 2.0, 0.7];
        for (index, actual) in backpropagate_layer_norm(&pixel, epsilon, &dy).iter().enumerate() {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut y = pixel;
                y[index] += step;
                standardize_values(&mut y, epsilon);
                y.iter().zip(dy).map(|(y, dy)| y * dy).sum::<f64>()
            });
            assert!((actual - (above - below) / (2.0 * STEP)).abs() < 1e-6, "channel {index}");
        }
    }
}
