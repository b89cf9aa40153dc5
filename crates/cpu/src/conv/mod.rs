//! Convolution algorithms, and the choice among them. The choice is a fixed function of the shape
//! and the instruction set, so results are reproducible.
//!
//! A pass reads `src` and writes `dst`: the layer's input and output in the forward pass, and the
//! output gradient and the input gradient in the backward pass.

#[cfg(amx)]
mod amx;
mod dense;
mod dense_int16;
mod depthwise;
mod direct;
mod direct_int16;
mod indexing;
mod quantized_weights;
mod weight_layout;
mod winograd;

use flcnn_compute::{Convolution, Shape, Window};

use crate::activations::{Destination, Reader};
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;
#[cfg(amx)]
use amx::AmxConv;
use dense_int16::Int16Dense;
use depthwise::DepthwiseConv;
use direct::DirectConv;
use direct_int16::Int16DirectConv;
use winograd::{Int16WinogradConv, WinogradConv};

/// The shapes and hyperparameters of a convolution.
#[derive(Clone, Copy)]
pub struct Geometry {
    input: Shape,
    output: Shape,
    window: Window,
    groups: usize,
}

impl Geometry {
    pub fn new(convolution: &Convolution, output: Shape) -> Self {
        let Convolution { input, window, groups, .. } = *convolution;
        Self { input: input.buffer.shape, output, window, groups }
    }

    fn is_dense(&self) -> bool {
        self.groups == 1 && self.window == Window::global(self.input)
    }

    /// Returns the shapes that a pass in `direction` reads and writes.
    fn get_src_and_dst(&self, direction: Direction) -> [Shape; 2] {
        match direction {
            Direction::Forward => [self.input, self.output],
            Direction::Backward => [self.output, self.input],
        }
    }
}

/// The input gradient is also a convolution: of the output gradient, with the kernels flipped and
/// their input and output channels swapped.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Forward,
    Backward,
}

/// Temporary buffers that all convolutions of a program reuse.
#[derive(Default)]
pub struct Workspace {
    /// Packed weights or weight gradients, or the input of a dense layer.
    packed: AlignedBuffer,
    /// Winograd-transformed weights or weight gradients, or the output of a dense layer.
    transformed: AlignedBuffer,
}

/// The arguments that the forward and the backward pass have in common.
pub struct ConvArgs<'a> {
    pub context: &'a mut ParallelContext,
    pub workspace: &'a mut Workspace,
    pub image_count: usize,
    pub input: &'a Reader<'a>,
    pub weights: &'a [f32],
}

enum Algorithm {
    Dense,
    Depthwise(DepthwiseConv),
    Direct(DirectConv),
    Winograd(WinogradConv),
    #[cfg(amx)]
    Amx(AmxConv),
}

impl Algorithm {
    fn choose(geometry: Geometry, direction: Direction, isa: IsaToken, is_trainable: bool) -> Self {
        if geometry.is_dense() {
            return Self::Dense;
        }
        if DepthwiseConv::is_supported(&geometry) {
            return Self::Depthwise(DepthwiseConv::new(geometry, direction));
        }
        #[cfg(amx)]
        if let Some(amx) = crate::gemm::AmxToken::new(isa).filter(|_| geometry.groups == 1) {
            return Self::Amx(AmxConv::new(amx, geometry, direction));
        }
        if WinogradConv::is_supported(&geometry) {
            // The Winograd transforms amplify bf16 rounding errors, which only training tolerates.
            let allows_bf16 = isa.allows_bf16() && is_trainable;
            Self::Winograd(WinogradConv::new(geometry, direction, allows_bf16))
        } else {
            Self::Direct(DirectConv::new(geometry, direction))
        }
    }
}

/// The algorithm of a forward pass. Constant weights are prepacked once, and stored in the plan.
pub enum ForwardPlan {
    Dense,
    Int16Dense(Int16Dense),
    Depthwise(DepthwiseConv),
    Direct(DirectConv, Option<AlignedBuffer>),
    Int16Direct(Int16DirectConv),
    Winograd(WinogradConv, Option<AlignedBuffer>),
    Int16Winograd(Int16WinogradConv),
    #[cfg(amx)]
    Amx(AmxConv, Option<AlignedBuffer>),
}

impl ForwardPlan {
    /// `constant_weights` is `None` if the weights are trainable.
    pub fn new(
        geometry: Geometry,
        constant_weights: Option<&[f32]>,
        context: &ParallelContext,
    ) -> Self {
        let may_quantize = context.isa.allows_quantization();
        let is_trainable = constant_weights.is_none();
        let algorithm = Algorithm::choose(geometry, Direction::Forward, context.isa, is_trainable);
        let mut workspace = Workspace::default();
        match (algorithm, constant_weights) {
            #[cfg(amx)]
            (Algorithm::Amx(conv), weights) => {
                let prepacked = weights.map(|weights| {
                    conv.pack_weights(context, weights, &mut workspace.packed);
                    workspace.packed
                });
                Self::Amx(conv, prepacked)
            }
            (Algorithm::Dense, Some(weights)) if may_quantize => {
                Self::Int16Dense(Int16Dense::new(geometry, context, weights))
            }
            (Algorithm::Dense, _) => Self::Dense,
            (Algorithm::Depthwise(conv), _) => Self::Depthwise(conv),
            (Algorithm::Direct(_), Some(weights))
                if may_quantize && Int16DirectConv::is_supported(&geometry) =>
            {
                Self::Int16Direct(Int16DirectConv::new(geometry, context, weights))
            }
            (Algorithm::Direct(conv), weights) => {
                let prepacked = weights.map(|weights| {
                    conv.layout.pack_weights(context, weights, &mut workspace.packed);
                    workspace.packed
                });
                Self::Direct(conv, prepacked)
            }
            (Algorithm::Winograd(conv), Some(weights)) if may_quantize && geometry.groups == 1 => {
                Self::Int16Winograd(Int16WinogradConv::new(conv, context, weights))
            }
            (Algorithm::Winograd(conv), weights) => {
                let prepacked = weights.map(|weights| {
                    conv.transform_weights(context, weights, &mut workspace);
                    workspace.transformed
                });
                Self::Winograd(conv, prepacked)
            }
        }
    }

    /// Returns whether the plan stores a copy of the weights, and so ignores [`ConvArgs::weights`].
    pub fn has_prepacked_weights(&self) -> bool {
        match self {
            Self::Dense | Self::Depthwise(_) | Self::Direct(_, None) | Self::Winograd(_, None) => {
                false
            }
            #[cfg(amx)]
            Self::Amx(_, None) => false,
            _ => true,
        }
    }

    /// Returns whether every strip has an even height, as a fused 2×2 max pool requires.
    pub fn supports_fused_pool(&self) -> bool {
        match self {
            Self::Winograd(..) | Self::Int16Winograd(_) => true,
            #[cfg(amx)]
            Self::Amx(..) => true,
            _ => false,
        }
    }

    pub fn run(&self, args: ConvArgs, destination: &mut Destination) {
        let ConvArgs { image_count, input, weights, .. } = args;
        match self {
            Self::Dense => dense::forward(args, destination),
            Self::Int16Dense(dense) => dense.forward(args, destination),
            Self::Depthwise(conv) => conv.convolve(args, input, destination),
            Self::Direct(conv, prepacked) => {
                let buffer = &mut args.workspace.packed;
                let weights = match prepacked {
                    Some(prepacked) => prepacked.blocks(),
                    None => conv.layout.pack_weights(args.context, weights, buffer),
                };
                conv.convolve(args.context, image_count, input, weights, destination);
            }
            Self::Int16Direct(conv) => conv.forward(args, destination),
            Self::Winograd(conv, prepacked) => {
                let weights = match prepacked {
                    Some(prepacked) => prepacked.blocks(),
                    None => conv.transform_weights(args.context, weights, args.workspace),
                };
                conv.forward(args.context, image_count, input, weights, destination);
            }
            Self::Int16Winograd(conv) => conv.forward(args, destination),
            #[cfg(amx)]
            Self::Amx(conv, prepacked) => {
                let weights = match prepacked {
                    Some(prepacked) => prepacked.blocks(),
                    None => conv.pack_weights(args.context, weights, &mut args.workspace.packed),
                };
                conv.convolve(args.context, image_count, input, weights, destination);
            }
        }
    }
}

/// The algorithm of a backward pass.
pub struct BackwardPlan {
    algorithm: Algorithm,
    /// A direct convolution computes the weight gradient from the patches of its forward pass.
    forward_conv: DirectConv,
}

impl BackwardPlan {
    pub fn new(geometry: Geometry, isa: IsaToken) -> Self {
        let algorithm = Algorithm::choose(geometry, Direction::Backward, isa, true);
        Self { algorithm, forward_conv: DirectConv::new(geometry, Direction::Forward) }
    }

    /// Computes `weight_gradient` from the output `gradient`, and `input_gradient` if it is given.
    pub fn run(
        &self,
        mut args: ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
        input_gradient: Option<&mut Destination>,
    ) {
        match &self.algorithm {
            Algorithm::Dense => dense::backward(args, gradient, weight_gradient, input_gradient),
            Algorithm::Depthwise(conv) => {
                conv.backward(args, gradient, weight_gradient, input_gradient)
            }
            Algorithm::Winograd(conv) => {
                conv.backward(args, gradient, weight_gradient, input_gradient)
            }
            #[cfg(amx)]
            Algorithm::Amx(conv) => conv.backward(args, gradient, weight_gradient, input_gradient),
            Algorithm::Direct(conv) => {
                self.forward_conv.compute_weight_gradient(&mut args, gradient, weight_gradient);
                if let Some(input_gradient) = input_gradient {
                    let ConvArgs { context, workspace, image_count, weights, .. } = args;
                    let weights = conv.layout.pack_weights(context, weights, &mut workspace.packed);
                    conv.convolve(context, image_count, gradient, weights, input_gradient);
                }
            }
        }
    }
}
