//! Appends the loss and the backward pass to a program. Frozen layers receive no gradient.

use flcnn_compute::{
    ActivationBuffer, ChannelSums, FusedInput, GateOperand, Gradient, GradientOutput, Loss, Op,
    Output, PersistentBuffer,
};

use super::Lowering;
use super::fusion::{Affine, Value};

/// The progress of the backward pass for one activation buffer that requires a gradient.
pub(super) struct GradientState {
    /// The transform that is fused into the buffer's consumers.
    pub affine: Affine,
    /// The number of consumers that have not yet accumulated into `gradient`.
    pub consumer_count: usize,
    pub gradient: Option<Output>,
}

impl Lowering {
    /// Appends the operations that compute the gradient of `loss` on `logits` for every parameter.
    /// Returns the buffer that accumulates the loss and the number of correct predictions.
    pub fn add_backward_pass(&mut self, logits: &Value, loss: Loss) -> PersistentBuffer {
        let forward_ops = self.program.ops.clone();
        let logits = self.add_consumer(logits);
        let accumulator = self.program.add_zeros(2);
        let input_gradient =
            self.add_gradient_output(&logits).expect("the last layer of a head is trainable");
        self.program.ops.push(Op::Loss { logits, loss, accumulator, input_gradient });
        for mut op in forward_ops.into_iter().rev() {
            let Some(output) = op.output_mut() else { continue };
            let Some(gradient) = self.finalize_gradient(output.buffer) else { continue };
            let backward_ops = self.differentiate_op(&op, gradient);
            self.program.ops.extend(backward_ops);
        }
        accumulator
    }

    /// Returns the backward operations of `op`, given the `gradient` of its output.
    fn differentiate_op(&mut self, op: &Op, gradient: Gradient) -> Vec<Op> {
        match *op {
            Op::Conv { convolution, .. } => {
                let weight_gradient = self.find_parameter_gradient(convolution.weights);
                let input_gradient = self.add_gradient_output(&convolution.input);
                let Some(weight_gradient) = weight_gradient else { return Vec::new() };
                vec![Op::ConvBackward { convolution, gradient, weight_gradient, input_gradient }]
            }
            Op::Pool { pool, .. } => {
                let create_op =
                    |input_gradient| Op::PoolBackward { pool, gradient, input_gradient };
                Vec::from_iter(self.add_gradient_output(&pool.input).map(create_op))
            }
            Op::WeightedSum { ref terms, .. } => Vec::from_iter(terms.iter().filter_map(|&term| {
                let input_gradient = self.add_gradient_output(&term.input)?;
                Some(Op::WeightedSumBackward { term, gradient, input_gradient })
            })),
            Op::Concat { ref inputs, .. } => {
                let mut next_offset = 0;
                Vec::from_iter(inputs.iter().filter_map(|&input| {
                    let channel_offset = next_offset;
                    next_offset += input.buffer.shape.channels;
                    let input_gradient = self.add_gradient_output(&input)?;
                    Some(Op::ConcatBackward { input, channel_offset, gradient, input_gradient })
                }))
            }
            Op::LayerNorm { input, epsilon, .. } => {
                let create_op = |input_gradient| Op::LayerNormBackward {
                    input,
                    epsilon,
                    gradient,
                    input_gradient,
                };
                Vec::from_iter(self.add_gradient_output(&input).map(create_op))
            }
            Op::Gate { input, gate, .. } => {
                let operands = [(GateOperand::Input, input), (GateOperand::Gate, gate)];
                Vec::from_iter(operands.into_iter().filter_map(|(operand, value)| {
                    let input_gradient = self.add_gradient_output(&value)?;
                    Some(Op::GateBackward { input, gate, operand, gradient, input_gradient })
                }))
            }
            _ => Vec::new(),
        }
    }

    /// Returns the output to which one consumer of `input` adds its gradient, or `None` if `input`
    /// requires none. The last consumer completes the gradient, so it also computes the channel sums.
    fn add_gradient_output(&mut self, input: &FusedInput) -> Option<GradientOutput> {
        let state = self.gradient_states.get(&input.buffer.index)?;
        let bias = match state.affine {
            Affine::BatchNorm { norm, .. } => Some(norm.beta),
            _ => input.shift,
        };
        let bias_gradient = bias.and_then(|bias| self.find_parameter_gradient(bias));
        let shape = input.buffer.shape;
        let previous = state.gradient;
        let buffer =
            previous.map_or_else(|| self.program.add_activation(shape), |output| output.buffer);
        let sums = bias_gradient
            .filter(|_| state.consumer_count == 1)
            .map(|sum| ChannelSums { sum, product_sum: self.program.add_zeros(shape.channels) });
        let output = Output { buffer, sums };
        let state = self.gradient_states.get_mut(&input.buffer.index)?;
        state.consumer_count -= 1;
        state.gradient = Some(output);
        Some(GradientOutput { output, accumulate: previous.is_some() })
    }

    /// Returns the gradient with respect to `buffer`. All its consumers must be differentiated.
    fn finalize_gradient(&mut self, buffer: ActivationBuffer) -> Option<Gradient> {
        let state = self.gradient_states.remove(&buffer.index)?;
        let output = state.gradient?;
        let channel_count = buffer.shape.channels;
        let coefficients = match state.affine {
            Affine::Identity | Affine::Bias(_) => None,
            Affine::Constant { scale, .. } | Affine::ScaledBias { scale, .. } => {
                Some(self.program.add_constant([scale, vec![0.0; 2 * channel_count]].concat()))
            }
            Affine::BatchNorm { norm, .. } => {
                let sums = output.sums?;
                let gamma_gradient = self.find_parameter_gradient(norm.gamma)?;
                let coefficients = self.program.add_zeros(3 * channel_count);
                let op = Op::BatchNormBackward { norm, sums, gamma_gradient, coefficients };
                self.program.ops.push(op);
                Some(coefficients)
            }
        };
        let norm = coefficients.map(|coefficients| (buffer, coefficients));
        Some(Gradient { buffer: output.buffer, norm })
    }

    /// Returns the gradient buffer of `weights`, or `None` if they are not trainable.
    fn find_parameter_gradient(&self, weights: PersistentBuffer) -> Option<PersistentBuffer> {
        let parameter = self.parameters.iter().find(|parameter| parameter.weights == weights)?;
        Some(parameter.gradient)
    }
}
