//! The forward operations of each layer type.

use flcnn_compute::formulas::Moments;
use flcnn_compute::{BatchNorm, Convolution, Dropout, Op, Pool, Shape, Window};

use super::fusion::{Affine, Value};
use super::parameter::{Parametrization, normalize_filters};
use super::{Lowering, Mode};
use crate::graph::{Layer, Node, ParameterKind};

impl Lowering {
    /// Lowers `node` on the values `inputs`, and returns its output.
    pub(super) fn lower_node(
        &mut self,
        node: &Node,
        inputs: Vec<Value>,
        output_shape: Shape,
        mode: Mode,
    ) -> Value {
        let input = inputs[0].clone();
        let weights = &node.weights;
        match node.layer {
            Layer::Normalize => self.fuse_constant_affine(input, |channel| {
                let [mean, std] = [0, 1].map(|index| weights[index][channel]);
                [1.0 / std, -mean / std]
            }),
            Layer::Conv { window, groups, .. } => {
                self.lower_linear(node, input, window, groups, output_shape, mode)
            }
            Layer::Dense { .. } => {
                let window = Window::global(input.buffer.shape);
                self.lower_linear(node, input, window, 1, output_shape, mode)
            }
            Layer::BatchNorm { epsilon } if matches!(mode, Mode::Frozen | Mode::FineTune) => {
                let output = self.fuse_constant_affine(input, |channel| {
                    let [gamma, beta, mean, variance] =
                        [0, 1, 2, 3].map(|index| weights[index][channel]);
                    let moments = Moments { mean: mean.into(), variance: variance.into() };
                    moments.to_affine(gamma, beta, epsilon)
                });
                if mode == Mode::FineTune { self.unfreeze_bias(node, output) } else { output }
            }
            Layer::BatchNorm { epsilon } => self.lower_batch_norm(node, input, epsilon, mode),
            Layer::LayerNorm { epsilon } => self.lower_layer_norm(node, input, epsilon, mode),
            Layer::Scale => self.lower_scale(node, input, mode),
            Layer::Activation { function } => {
                let is_fusable = input.activation.is_none();
                Value { activation: Some(function), ..self.materialize_unless(input, is_fusable) }
            }
            Layer::Pool { kind, window } => {
                let pool = Pool { input: self.add_consumer(&input), window, kind };
                let buffer = self.program.add_activation(output_shape);
                self.program.ops.push(Op::Pool { pool, output: buffer.into() });
                Value::from_buffer(buffer, input.requires_grad)
            }
            Layer::ContrastNorm { epsilon } | Layer::ImageNorm { epsilon } => {
                let input = self.add_consumer(&input);
                let buffer = self.program.add_activation(output_shape);
                let output = buffer.into();
                self.program.ops.push(match node.layer {
                    Layer::ImageNorm { .. } => Op::ImageNorm { input, epsilon, output },
                    _ => Op::ContrastNorm { input, epsilon, output },
                });
                Value::from_buffer(buffer, false)
            }
            Layer::Dropout { rate } if mode.is_training() && rate > 0.0 => {
                let dropout = Dropout { rate, salt: self.program.ops.len() as u32 };
                self.add_weighted_sum(vec![(1.0, input)], Some(dropout))
            }
            Layer::Dropout { .. } => input,
            Layer::Add => {
                self.add_weighted_sum(inputs.into_iter().map(|input| (1.0, input)).collect(), None)
            }
            Layer::Concat => {
                let requires_grad = inputs.iter().any(|input| input.requires_grad);
                let buffer = self.program.add_activation(output_shape);
                let inputs = inputs.iter().map(|input| self.add_consumer(input)).collect();
                self.program.ops.push(Op::Concat { inputs, output: buffer.into() });
                Value::from_buffer(buffer, requires_grad)
            }
            Layer::Gate => {
                let requires_grad = inputs.iter().any(|input| input.requires_grad);
                let buffer = self.program.add_activation(output_shape);
                let [input, gate] = [0, 1].map(|index| self.add_consumer(&inputs[index]));
                self.program.ops.push(Op::Gate { input, gate, output: buffer.into() });
                Value::from_buffer(buffer, requires_grad)
            }
        }
    }

    /// Lowers a convolution, a dense layer or a trainable scale. In [`Mode::FineTune`] a convolution
    /// has unit-norm filters, and their norms stay pending as a scale.
    fn lower_linear(
        &mut self,
        node: &Node,
        input: Value,
        window: Window,
        groups: usize,
        output_shape: Shape,
        mode: Mode,
    ) -> Value {
        let is_normalized = mode == Mode::FineTune && matches!(node.layer, Layer::Conv { .. });
        let (weights, filter_norms) = if is_normalized {
            let (normalized_filters, norms) =
                normalize_filters(&node.weights[0], output_shape.channels);
            let parametrization = Parametrization::Scaled(norms.clone());
            (self.add_parameter(&node.tensors[0], normalized_filters, parametrization), Some(norms))
        } else {
            (self.add_tensor(node, 0, mode), None)
        };
        let buffer = self.program.add_activation(output_shape);
        let convolution = Convolution { input: self.add_consumer(&input), window, groups, weights };
        self.program.ops.push(Op::Conv { convolution, output: buffer.into() });
        let output = Value::from_buffer(buffer, mode.is_training());
        match (filter_norms, node.weights.get(1)) {
            (Some(norms), None) => self.fuse_constant_affine(output, |index| [norms[index], 0.0]),
            (Some(norms), Some(bias)) => {
                let scaled = self.fuse_constant_affine(output, |index| [norms[index], bias[index]]);
                self.unfreeze_bias(node, scaled)
            }
            (None, None) => output,
            (None, Some(_)) if mode.is_training() => {
                Value { affine: Affine::Bias(self.add_tensor(node, 1, mode)), ..output }
            }
            (None, Some(bias)) => self.fuse_constant_affine(output, |index| [1.0, bias[index]]),
        }
    }

    fn lower_layer_norm(&mut self, node: &Node, input: Value, epsilon: f32, mode: Mode) -> Value {
        let buffer = self.program.add_activation(input.buffer.shape);
        let standardized = Value::from_buffer(buffer, input.requires_grad);
        let input = self.add_consumer(&input);
        self.program.ops.push(Op::LayerNorm { input, epsilon, output: buffer.into() });
        self.lower_scale(node, standardized, mode)
    }

    /// Applies the per-channel scale of `node`, and its bias if it has one. A constant scale stays
    /// pending. A trainable scale is the kernel of a 1×1 depthwise convolution, whose backward pass
    /// computes its gradient.
    fn lower_scale(&mut self, node: &Node, input: Value, mode: Mode) -> Value {
        let shape = input.buffer.shape;
        if mode.is_trainable(ParameterKind::LayerScale) {
            return self.lower_linear(node, input, Window::POINTWISE, shape.channels, shape, mode);
        }
        let bias = node.weights.get(1);
        let output = self.fuse_constant_affine(input, |channel| {
            [node.weights[0][channel], bias.map_or(0.0, |bias| bias[channel])]
        });
        let has_trainable_bias = bias.is_some() && mode.is_trainable(ParameterKind::Bias);
        if has_trainable_bias { self.unfreeze_bias(node, output) } else { output }
    }

    /// Makes the pending shift of `value` trainable. `value` is the result of
    /// [`Self::fuse_constant_affine`] for `node`, so that shift is the bias of `node` plus a constant.
    fn unfreeze_bias(&mut self, node: &Node, value: Value) -> Value {
        let Affine::Constant { scale, shift } = value.affine else {
            unreachable!("`fuse_constant_affine` returns a constant scale and shift")
        };
        let offsets = node.weights[1].iter().zip(&shift).map(|(bias, shift)| bias - shift);
        let parametrization = Parametrization::Offset(offsets.collect());
        let shift = self.add_parameter(&node.tensors[1], shift, parametrization);
        Value { affine: Affine::ScaledBias { scale, shift }, requires_grad: true, ..value }
    }

    /// Lowers a batch norm that uses batch statistics. The producer of `input` accumulates them.
    fn lower_batch_norm(&mut self, node: &Node, input: Value, epsilon: f32, mode: Mode) -> Value {
        let is_fusable = input.activation.is_none() && matches!(input.affine, Affine::Identity);
        let input = self.materialize_unless(input, is_fusable);
        let shape = input.buffer.shape;
        let sums = self.program.add_channel_sums(shape.channels);
        let outputs = self.program.ops.iter_mut().filter_map(Op::output_mut);
        for output in outputs.filter(|output| output.buffer == input.buffer) {
            output.sums = Some(sums);
        }
        let [gamma, beta] = [0, 1].map(|index| self.add_tensor(node, index, mode));
        let [scale, shift] = [(); 2].map(|()| self.program.add_zeros(shape.channels));
        let norm = BatchNorm { sums, pixel_count: shape.pixel_count(), gamma, beta, epsilon };
        self.program.ops.push(Op::BatchNorm { norm, scale, shift });
        self.batch_norms.push(norm);
        let affine = Affine::BatchNorm { norm, scale, shift };
        Value { affine, requires_grad: mode == Mode::Train, ..input }
    }
}

#[cfg(test)]
mod tests {
    use flcnn_compute::{Activation, Axis, Fill};

    use super::*;
    use crate::graph::Graph;

    #[test]
    fn frozen_convnext_block_fuses_all_biases_scales_and_activations() {
        let shape = Shape::new(8, 8, 4);
        let create_conv =
            |window, channels, groups| Layer::Conv { window, channels, groups, bias: true };
        let mut graph = Graph::new(shape);
        for layer in [
            create_conv(Window::square(Axis::same(7, 1, 8)), 4, 4),
            Layer::LayerNorm { epsilon: 1e-6 },
            create_conv(Window::POINTWISE, 16, 1),
            Layer::Activation { function: Activation::Gelu },
            create_conv(Window::POINTWISE, 4, 1),
            Layer::Scale,
        ] {
            graph.push(layer).unwrap();
        }
        graph.connect(Layer::Add, vec![6, 0]).unwrap();
        let (mut lowering, images) = Lowering::new(1, shape, Fill::Edge);
        lowering.lower_chain([&graph.with_placeholder_weights()], images, Mode::Frozen);
        std::assert_matches!(
            &lowering.program.ops[1..],
            [
                Op::Conv { .. },
                Op::LayerNorm { .. },
                Op::Conv { .. },
                Op::Conv { .. },
                Op::WeightedSum { .. }
            ]
        );
    }
}
