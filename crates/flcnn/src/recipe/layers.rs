//! The layer specifications of a recipe.

use serde::{Deserialize, Serialize};

use super::KernelSource;

/// A layer whose dimensions may still depend on its input shape and on the width of its unit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", deny_unknown_fields)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum LayerSpec {
    /// A convolution. The defaults are the unit's width, stride 1, "same" padding, one group and no
    /// bias. `kernels` replaces gradient training; every source except `random` adds a bias.
    Conv {
        size: Pair,
        channels: Option<usize>,
        stride: Option<Pair>,
        padding: Option<Padding>,
        groups: Option<usize>,
        bias: Option<bool>,
        kernels: Option<KernelSource>,
    },
    /// A depthwise convolution, which has one filter for each input channel. The defaults are stride
    /// 1, "same" padding and no bias.
    DepthwiseConv { size: Pair, stride: Option<Pair>, padding: Option<Padding>, bias: Option<bool> },
    /// A dense layer with `channels` outputs and, by default, a bias.
    Dense { channels: usize, bias: Option<bool> },
    /// Batch normalization. `epsilon` is 1e-5 by default.
    BatchNorm { epsilon: Option<f64> },
    /// Layer normalization of each pixel over its channels, with a learned scale and bias. `epsilon`
    /// is 1e-5 by default.
    LayerNorm { epsilon: Option<f64> },
    /// A learned factor for each channel.
    LayerScale {},
    /// The ReLU activation.
    Relu {},
    /// The GELU activation.
    Gelu {},
    /// The tanh activation.
    Tanh {},
    /// The logistic sigmoid activation.
    Sigmoid {},
    /// The SiLU activation, also called swish.
    Silu {},
    /// The hard-swish activation.
    HardSwish {},
    /// The hard-sigmoid activation.
    HardSigmoid {},
    /// A square root activation: [`Activation::Sqrt`](flcnn_compute::Activation::Sqrt).
    Sqrt {},
    /// Contrast normalization: divides each pixel by √(the mean square of its channels + `floor`).
    Contrast { floor: f64 },
    /// Max pooling. By default, `stride` equals `size` and there is no padding.
    MaxPool { size: Pair, stride: Option<Pair>, padding: Option<Padding> },
    /// Average pooling, with the defaults of `MaxPool`.
    AveragePool { size: Pair, stride: Option<Pair>, padding: Option<Padding> },
    /// Adaptive average pooling to `cells` × `cells` outputs, or fewer if the input is smaller.
    GridPool { cells: usize },
    /// The maximum of each channel.
    GlobalMaxPool {},
    /// The mean of each channel.
    GlobalAveragePool {},
    /// Dropout, which zeroes each value with probability `rate` during training.
    Dropout { rate: f64 },
    /// Global average pooling, after a learned 1×1 convolution to `bins` channels if that is set.
    Histogram { bins: Option<usize> },
    /// A residual block: the output of `layers` plus the input, then a ReLU. The default `layers`
    /// are two 3×3 convolutions, the first with `stride`. If the shape changes, the shortcut is a
    /// 1×1 convolution.
    Residual { channels: Option<usize>, stride: Option<Pair>, layers: Option<Vec<LayerSpec>> },
    /// A ResNeXt block, whose bottleneck is a 3×3 convolution with `inner` channels in `groups`
    /// groups.
    Resnext {
        channels: Option<usize>,
        stride: Option<Pair>,
        inner: Option<usize>,
        groups: Option<usize>,
    },
    /// Parallel `branches` on one input, concatenated along the channel axis. The default is the
    /// branches of GoogLeNet, with `channels` outputs in total.
    Inception { channels: Option<usize>, branches: Option<Vec<Vec<LayerSpec>>> },
    /// Squeeze-and-excitation: multiplies each channel by a gate that two dense layers compute from
    /// the channel means. `inner` is their hidden width, by default a quarter of the channels.
    SqueezeExcitation { inner: Option<usize> },
    /// `times` consecutive repetitions of `layers`.
    Repeat { times: usize, layers: Vec<LayerSpec> },
}

impl LayerSpec {
    /// Calls `visitor` on each of `layers`, and recursively on their nested layers.
    pub(super) fn visit_layers(layers: &mut [Self], visitor: &mut impl FnMut(&mut Self)) {
        for layer in layers {
            visitor(layer);
            match layer {
                Self::Repeat { layers, .. } | Self::Residual { layers: Some(layers), .. } => {
                    Self::visit_layers(layers, visitor);
                }
                Self::Inception { branches: Some(branches), .. } => {
                    branches.iter_mut().for_each(|branch| Self::visit_layers(branch, visitor));
                }
                _ => {}
            }
        }
    }
}

/// A size along both axes: `3`, or `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a whole number, or [height, width]")]
pub enum Pair {
    /// The same size along both axes.
    Square(usize),
    /// Height, then width.
    PerAxis([usize; 2]),
}

impl Pair {
    /// Returns `[height, width]`.
    pub fn to_array(self) -> [usize; 2] {
        match self {
            Self::Square(size) => [size; 2],
            Self::PerAxis(sizes) => sizes,
        }
    }
}

/// The zero padding of an input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[serde(expecting = r#"expected "same", "valid", a whole number, or [top, bottom, left, right]"#)]
pub enum Padding {
    /// As in TensorFlow: one output per stride, with the odd pixel at the bottom and the right.
    Same,
    /// No padding.
    Valid,
    /// The number of pixels on every side.
    #[serde(untagged)]
    All(usize),
    /// The numbers of pixels at the top, bottom, left and right.
    #[serde(untagged)]
    Sides([usize; 4]),
}
