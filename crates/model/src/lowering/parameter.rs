//! Trainable tensors, and the conversion between their values on the device and in the graph.

use flcnn_compute::PersistentBuffer;

use super::{Lowering, Mode};
use crate::graph::{Node, ParameterKind, TensorSpec};

/// A trainable tensor of a lowered graph.
pub struct Parameter {
    /// The description of the tensor in the graph.
    pub tensor: TensorSpec,
    /// The device values, which the optimizer updates.
    pub weights: PersistentBuffer,
    /// The gradient of the loss with respect to `weights`.
    pub gradient: PersistentBuffer,
    /// The map from `weights` to the values in the graph.
    pub parametrization: Parametrization,
}

/// The per-channel map from the device values of a parameter to the values of its tensor.
pub enum Parametrization {
    /// The values are equal.
    Identity,
    /// Tensor value = device value × the factor of its output channel.
    Scaled(Vec<f32>),
    /// Tensor value = device value + the offset of its channel.
    Offset(Vec<f32>),
}

impl Parametrization {
    /// Converts device `values` to tensor values.
    pub fn decode_values(&self, mut values: Vec<f32>) -> Vec<f32> {
        match self {
            Self::Identity => {}
            Self::Scaled(factors) => {
                for row in values.chunks_mut(factors.len()) {
                    row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
                }
            }
            Self::Offset(offsets) => {
                values.iter_mut().zip(offsets).for_each(|(value, offset)| *value += offset);
            }
        }
        values
    }
}

impl Lowering {
    /// Adds the tensor of `node` at `tensor_index`, as a parameter or a constant according to `mode`.
    pub(super) fn add_tensor(
        &mut self,
        node: &Node,
        tensor_index: usize,
        mode: Mode,
    ) -> PersistentBuffer {
        let tensor = &node.tensors[tensor_index];
        let values = node.weights[tensor_index].clone();
        debug_assert_ne!(tensor.kind, ParameterKind::Statistic);
        if !mode.is_trainable(tensor.kind) {
            return self.program.add_constant(values);
        }
        self.add_parameter(tensor, values, Parametrization::Identity)
    }

    /// Adds a trainable buffer with the initial device `values`, and its gradient buffer.
    pub(super) fn add_parameter(
        &mut self,
        tensor: &TensorSpec,
        values: Vec<f32>,
        parametrization: Parametrization,
    ) -> PersistentBuffer {
        let gradient = self.program.add_zeros(values.len());
        let weights = self.program.add_variable(values);
        let tensor = tensor.clone();
        self.parameters.push(Parameter { tensor, weights, gradient, parametrization });
        weights
    }
}

/// Splits `kernels`, whose last axis has `channel_count` output channels, into filters of unit L2
/// norm and the norm of each filter. An all-zero filter becomes a constant unit-norm filter with norm 0.
pub(super) fn normalize_filters(kernels: &[f32], channel_count: usize) -> (Vec<f32>, Vec<f32>) {
    let mut norms = vec![0f64; channel_count];
    for row in kernels.chunks(channel_count) {
        norms.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
    }
    norms.iter_mut().for_each(|norm| *norm = norm.sqrt());
    let constant_value = (channel_count as f64 / kernels.len() as f64).sqrt();
    let normalized_filters = kernels.iter().zip(norms.iter().cycle()).map(|(&value, &norm)| {
        (if norm == 0.0 { constant_value } else { f64::from(value) / norm }) as f32
    });
    (normalized_filters.collect(), norms.iter().map(|&norm| norm as f32).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalized_filters_have_unit_norm_and_decode_to_the_kernels() {
        let kernels = [3.0, 0.0, 0.0, 0.0, -4.0, 0.0, 0.0, 0.0];
        let (normalized_filters, norms) = normalize_filters(&kernels, 2);
        assert_eq!(normalized_filters, [0.6, 0.5, 0.0, 0.5, -0.8, 0.5, 0.0, 0.5]);
        assert_eq!(Parametrization::Scaled(norms).decode_values(normalized_filters), kernels);
    }
}
