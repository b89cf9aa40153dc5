//! The operations that a device implements.
//!
//! The operations are coarse so that a device can fuse layers. Batch norm, bias and activation
//! need no separate pass over memory: an operation applies them while reading ([`FusedInput`],
//! [`Gradient`]) and accumulates their statistics while writing ([`Output`], [`GradientOutput`]).
//!
//! Every sum over samples is written to a [`PersistentBuffer`] by one operation and read by a later
//! one. An [`Op::HostSync`] between the two lets distributed training all-reduce the sum.

use serde::{Deserialize, Serialize};

use crate::{ActivationBuffer, PersistentBuffer, Window};

/// An elementwise activation function of z.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    /// max(z, 0).
    Relu,
    /// z·Φ(z), with the exact normal CDF.
    Gelu,
    /// The hyperbolic tangent.
    Tanh,
    /// 1 / (1 + e⁻ᶻ).
    Sigmoid,
    /// √(max(z, 0) + 0.003), which has a bounded derivative.
    Sqrt,
    /// z·sigmoid(z), also called swish.
    Silu,
    /// z·hard-sigmoid(z). The derivative is 0 for z ≤ −3 and 1 for z ≥ 3.
    HardSwish,
    /// clamp(z / 6 + ½, 0, 1). The derivative is 0 for |z| ≥ 3.
    HardSigmoid,
}

/// The reduction over a pooling window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pooling {
    /// The maximum. In a tie, the first pixel receives the gradient.
    Max,
    /// The mean, excluding padding.
    Average,
}

/// The border mode for pixels that a shift moves in from outside the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fill {
    /// Reflects the image about its edge pixel.
    #[default]
    Reflect,
    /// Replicates the edge pixel.
    Edge,
}

/// Stored values y, read as activation(z) with z = y · scale + shift. Padding is added afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedInput {
    /// The stored values y.
    pub buffer: ActivationBuffer,
    /// The per-channel scale, or 1 if `None`.
    pub scale: Option<PersistentBuffer>,
    /// The per-channel shift, or 0 if `None`.
    pub shift: Option<PersistentBuffer>,
    /// The activation function, or the identity if `None`.
    pub activation: Option<Activation>,
}

impl From<ActivationBuffer> for FusedInput {
    fn from(buffer: ActivationBuffer) -> Self {
        Self { buffer, scale: None, shift: None, activation: None }
    }
}

/// Two per-channel sums, over all pixels of the batch, of the values v that an operation stores.
#[derive(Clone, Copy, Debug)]
pub struct ChannelSums {
    /// Σ v.
    pub sum: PersistentBuffer,
    /// Σ v · y, where y is v in an [`Output`], and the [`FusedInput::buffer`] of the differentiated
    /// input in a [`GradientOutput`].
    pub product_sum: PersistentBuffer,
}

/// The destination of a forward operation.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    /// The buffer that receives the result.
    pub buffer: ActivationBuffer,
    /// The sums to compute for a subsequent batch norm.
    pub sums: Option<ChannelSums>,
}

impl From<ActivationBuffer> for Output {
    fn from(buffer: ActivationBuffer) -> Self {
        Self { buffer, sums: None }
    }
}

/// The destination of the loss gradient with respect to the pre-activation z of a [`FusedInput`].
#[derive(Clone, Copy, Debug)]
pub struct GradientOutput {
    /// The buffer that receives the gradient, and the gradient's sums.
    pub output: Output,
    /// Whether to add to the buffer's contents, because several operations read the input.
    pub accumulate: bool,
}

/// The loss gradient with respect to stored values y.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gradient {
    /// The gradient g with respect to z, as written through a [`GradientOutput`].
    pub buffer: ActivationBuffer,
    /// The values y, and the concatenated per-channel coefficients a, b and c that backpropagate g
    /// through a normalization: the gradient is a·g + b·y + c. If `None`, the gradient is g.
    pub norm: Option<(ActivationBuffer, PersistentBuffer)>,
}

/// A convolution without bias. A dense layer is a convolution with a [`Window::global`] window.
/// A depthwise convolution has as many `groups` as input channels and as output channels.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    /// The input.
    pub input: FusedInput,
    /// The kernel size, stride and padding.
    pub window: Window,
    /// The number of independent groups into which input and output channels are split.
    pub groups: usize,
    /// The weights, as kernel rows × kernel columns × input channels per group × output channels.
    pub weights: PersistentBuffer,
}

/// A pooling layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    /// The input.
    pub input: FusedInput,
    /// The window size, stride and padding.
    pub window: Window,
    /// The reduction.
    pub kind: Pooling,
}

/// One term of an [`Op::WeightedSum`].
#[derive(Clone, Copy, Debug)]
pub struct Term {
    /// The input.
    pub input: FusedInput,
    /// The multiplier of every input value.
    pub weight: f32,
    /// The dropout to apply to the term.
    pub dropout: Option<Dropout>,
}

/// Inverted dropout: zeroes random values and scales the others by 1 / (1 − `rate`).
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// The probability that a value is zeroed, below 1.
    pub rate: f32,
    /// Hashed with the sample's seed, so that different layers have different masks.
    pub salt: u32,
}

/// The operand with respect to which an [`Op::GateBackward`] differentiates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateOperand {
    /// The feature map. Its gradient is the output gradient times the gate.
    Input,
    /// The gate. Its gradient is the output gradient times the map, summed over each image's pixels.
    Gate,
}

/// A batch norm in training mode, which uses the statistics of the batch.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    /// The sums of the normalized buffer.
    pub sums: ChannelSums,
    /// The number of pixels per image of the normalized buffer.
    pub pixel_count: usize,
    /// The per-channel scale γ.
    pub gamma: PersistentBuffer,
    /// The per-channel bias β.
    pub beta: PersistentBuffer,
    /// The constant added to the variance.
    pub epsilon: f32,
}

/// A loss function of a head's logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// Softmax cross-entropy.
    CrossEntropy {
        /// The label smoothing: the fraction of each target that is spread over all classes.
        smoothing: f32,
    },
    /// The multi-class hinge loss with margin 1 (Weston and Watkins 1999), averaged over classes.
    Hinge,
}

/// One optimizer step on one weight buffer.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// The weights to update.
    pub weights: PersistentBuffer,
    /// The loss gradient with respect to `weights`.
    pub gradient: PersistentBuffer,
    /// The momentum buffer, or Adam's first moment.
    pub velocity: PersistentBuffer,
    /// The decay rate of `velocity`, which is β₁ in Adam.
    pub momentum: f32,
    /// The base learning rate, which
    /// [`Step::learning_rate_factor`](crate::Step::learning_rate_factor) multiplies.
    pub learning_rate: f32,
    /// The algorithm and its remaining parameters.
    pub optimizer: OptimizerKind,
}

/// An optimization algorithm with its specific parameters.
#[derive(Clone, Copy, Debug)]
pub enum OptimizerKind {
    /// SGD with momentum.
    Sgd {
        /// The L2 coefficient: this multiple of the weights is added to the gradient.
        weight_decay: f32,
        /// Whether to use Nesterov momentum.
        nesterov: bool,
    },
    /// Adam, or AdamW if `weight_decay` is nonzero.
    Adam {
        /// The moving average of the squared gradient.
        second_moment: PersistentBuffer,
        /// The decay rate of `second_moment`.
        beta2: f32,
        /// The constant added to the square root of `second_moment`.
        epsilon: f32,
        /// Whether `epsilon` is added before the bias correction, as in Keras, instead of after it.
        epsilon_before_correction: bool,
        /// The decoupled weight decay, as a multiple of the learning rate.
        weight_decay: f32,
    },
    /// Muon: rescales the weights to norm √`column_count`, then steps along the Nesterov direction,
    /// orthogonalized by Newton–Schulz iterations.
    Muon {
        /// The number of columns of the weight matrix.
        column_count: usize,
        /// The number of Newton–Schulz iterations.
        iteration_count: usize,
    },
}

/// One operation on a batch. An operation writes at most one [`ActivationBuffer`], and reads that
/// buffer only to accumulate.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Op {
    /// Writes the samples' images, with shift, flip and cutout applied, as values from 0 to 255.
    LoadImages { fill: Fill, output: ActivationBuffer },
    /// Computes `convolution`.
    Conv { convolution: Convolution, output: Output },
    /// Computes the gradient with respect to the weights and, optionally, to the input.
    ConvBackward {
        convolution: Convolution,
        gradient: Gradient,
        weight_gradient: PersistentBuffer,
        input_gradient: Option<GradientOutput>,
    },
    /// Computes `pool`.
    Pool { pool: Pool, output: Output },
    /// Computes the input gradient of `pool`. Must follow the [`Op::Pool`] of the same `pool`.
    PoolBackward { pool: Pool, gradient: Gradient, input_gradient: GradientOutput },
    /// Adds `terms`, which have one shape.
    WeightedSum { terms: Vec<Term>, output: Output },
    /// Computes the gradient with respect to the input of `term`.
    WeightedSumBackward { term: Term, gradient: Gradient, input_gradient: GradientOutput },
    /// Concatenates `inputs` along the channel axis.
    Concat { inputs: Vec<FusedInput>, output: Output },
    /// Computes the gradient with respect to `input`, which starts at `channel_offset` in the
    /// concatenation.
    ConcatBackward {
        input: FusedInput,
        channel_offset: usize,
        gradient: Gradient,
        input_gradient: GradientOutput,
    },
    /// Divides each pixel by √(the mean square of its channels + `epsilon`). Has no backward pass.
    ContrastNorm { input: FusedInput, epsilon: f32, output: Output },
    /// Standardizes each image over all its pixels and channels: (x − mean) / √(variance +
    /// `epsilon`). Has no backward pass.
    ImageNorm { input: FusedInput, epsilon: f32, output: Output },
    /// Standardizes each pixel over its channels: (x − mean) / √(variance + `epsilon`), without
    /// Bessel's correction. The consumer's [`FusedInput`] applies any scale and bias.
    LayerNorm { input: FusedInput, epsilon: f32, output: Output },
    /// Computes the input gradient of an [`Op::LayerNorm`], whose statistics it recomputes.
    LayerNormBackward {
        input: FusedInput,
        epsilon: f32,
        gradient: Gradient,
        input_gradient: GradientOutput,
    },
    /// Multiplies each channel of `input` by that channel of the same image's one-pixel `gate`.
    Gate { input: FusedInput, gate: FusedInput, output: Output },
    /// Computes the gradient of an [`Op::Gate`] with respect to `operand`. `input_gradient` has the
    /// shape of that operand.
    GateBackward {
        input: FusedInput,
        gate: FusedInput,
        operand: GateOperand,
        gradient: Gradient,
        input_gradient: GradientOutput,
    },
    /// Computes the `scale` and `shift` with which a [`FusedInput`] applies `norm`.
    BatchNorm { norm: BatchNorm, scale: PersistentBuffer, shift: PersistentBuffer },
    /// Computes `gamma_gradient` and the `coefficients` of a [`Gradient`] from the `sums` of a
    /// [`GradientOutput`]. The gradient with respect to beta is `sums.sum`.
    BatchNormBackward {
        norm: BatchNorm,
        sums: ChannelSums,
        gamma_gradient: PersistentBuffer,
        coefficients: PersistentBuffer,
    },
    /// Evaluates `loss` on the one-pixel `logits` and the samples' labels. Adds the total loss and
    /// the number of correct predictions to `accumulator`, and writes the mean loss's gradient.
    Loss {
        logits: FusedInput,
        loss: Loss,
        accumulator: PersistentBuffer,
        input_gradient: GradientOutput,
    },
    /// Applies one optimizer step.
    Update(Update),
    /// Returns control to the host, which may read and write persistent buffers before resuming.
    HostSync,
}

impl Op {
    /// Returns the output of a differentiable forward operation, or `None` for other operations.
    pub fn output_mut(&mut self) -> Option<&mut Output> {
        match self {
            Self::Conv { output, .. }
            | Self::Pool { output, .. }
            | Self::WeightedSum { output, .. }
            | Self::LayerNorm { output, .. }
            | Self::Gate { output, .. }
            | Self::Concat { output, .. } => Some(output),
            _ => None,
        }
    }

    /// Returns the activation buffers that the operation reads or writes. Buffer lifetimes, and
    /// therefore allocation and memory estimates, are derived from this list.
    pub fn list_activations(&self) -> Vec<ActivationBuffer> {
        let list_backward =
            |input: &FusedInput, gradient: &Gradient, destination: Option<&GradientOutput>| {
                let mut buffers = vec![input.buffer, gradient.buffer];
                buffers.extend(gradient.norm.map(|(buffer, _)| buffer));
                buffers.extend(destination.map(|destination| destination.output.buffer));
                buffers
            };
        match self {
            Self::LoadImages { output, .. } => vec![*output],
            Self::Conv { convolution: Convolution { input, .. }, output }
            | Self::Pool { pool: Pool { input, .. }, output }
            | Self::ContrastNorm { input, output, .. }
            | Self::ImageNorm { input, output, .. }
            | Self::LayerNorm { input, output, .. }
            | Self::Loss { logits: input, input_gradient: GradientOutput { output, .. }, .. } => {
                vec![input.buffer, output.buffer]
            }
            Self::WeightedSum { terms, output } => {
                terms.iter().map(|term| term.input.buffer).chain([output.buffer]).collect()
            }
            Self::Concat { inputs, output } => {
                inputs.iter().map(|input| input.buffer).chain([output.buffer]).collect()
            }
            Self::Gate { input, gate, output } => vec![input.buffer, gate.buffer, output.buffer],
            Self::GateBackward { input, gate, gradient, input_gradient, .. } => {
                let mut buffers = list_backward(input, gradient, Some(input_gradient));
                buffers.push(gate.buffer);
                buffers
            }
            Self::ConvBackward { convolution, gradient, input_gradient, .. } => {
                list_backward(&convolution.input, gradient, input_gradient.as_ref())
            }
            Self::PoolBackward { pool: Pool { input, .. }, gradient, input_gradient }
            | Self::WeightedSumBackward { term: Term { input, .. }, gradient, input_gradient }
            | Self::LayerNormBackward { input, gradient, input_gradient, .. }
            | Self::ConcatBackward { input, gradient, input_gradient, .. } => {
                list_backward(input, gradient, Some(input_gradient))
            }
            Self::BatchNorm { .. }
            | Self::BatchNormBackward { .. }
            | Self::Update(_)
            | Self::HostSync => Vec::new(),
        }
    }
}
