//! The layer types, with their output shapes and their tensors.

use std::fmt;

use flcnn_compute::{Activation, Axis, Pooling, Shape, Window};

const MAX_CHANNEL_COUNT: usize = 1 << 16;
const MAX_WINDOW_SIZE: usize = 4096;
const MAX_STRIDE: usize = 64;
const MAX_VALUE_COUNT: usize = 1 << 28;

/// One operation of a network, with all sizes resolved.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Layer {
    /// Standardizes each channel with a stored mean and standard deviation. Pixels range from 0 to 1.
    Normalize,
    /// Standardizes each image over all its pixels and channels. `epsilon` is added to the variance.
    /// The layer has no gradient, so it can only be the first of a model.
    ImageNorm { epsilon: f32 },
    /// A convolution with `channels` output channels in `groups` groups.
    Conv { window: Window, channels: usize, groups: usize, bias: bool },
    /// A fully connected layer from the input, flattened in HWC order, to `channels` outputs.
    Dense { channels: usize, bias: bool },
    /// Batch normalization. `epsilon` is added to the variance.
    BatchNorm { epsilon: f32 },
    /// Standardizes each pixel over its channels, then applies a scale and a bias to each channel.
    /// `epsilon` is added to the variance.
    LayerNorm { epsilon: f32 },
    /// Layer scale: multiplies each channel by a learned factor.
    Scale,
    /// Applies `function` elementwise.
    Activation { function: Activation },
    /// Divides each pixel by √(the mean square of its channels + `epsilon`).
    ContrastNorm { epsilon: f32 },
    /// Pools each channel over `window`.
    Pool { kind: Pooling, window: Window },
    /// In training, zeroes each value with probability `rate`.
    Dropout { rate: f32 },
    /// Adds inputs of equal shape.
    Add,
    /// Concatenates inputs of equal height and width along the channel axis.
    Concat,
    /// Multiplies each channel of the first input by that channel of the second, which has one pixel.
    Gate,
}

/// The purpose of a tensor, which determines its initialization and its optimizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    /// A convolution's weights: rows × columns × input channels of a group × output channels.
    Kernel,
    /// A dense layer's weights: inputs × outputs.
    Matrix,
    /// A batch norm's factor for each channel.
    Scale,
    /// The factor for each channel of a layer norm or a layer scale.
    LayerScale,
    /// An offset for each channel.
    Bias,
    /// A statistic of the data for each channel. It is not trainable.
    Statistic,
}

/// The description of one tensor of a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// The name in a model file.
    pub name: &'static str,
    /// The purpose of the tensor.
    pub kind: ParameterKind,
    /// The size of each axis, in row-major order.
    pub dimensions: Vec<usize>,
}

impl TensorSpec {
    /// Returns the product of the dimensions.
    pub fn value_count(&self) -> usize {
        self.dimensions.iter().product()
    }

    /// Returns whether the tensor is the kernel or the matrix of a linear layer.
    pub(super) fn is_linear(&self) -> bool {
        matches!(self.kind, ParameterKind::Kernel | ParameterKind::Matrix)
    }
}

impl Layer {
    /// Returns whether the layer standardizes a model's input images.
    pub fn standardizes_input(&self) -> bool {
        matches!(self, Self::Normalize | Self::ImageNorm { .. })
    }

    /// Returns the shape of the combined `inputs`. `Gate` requires two, and only `Add` and `Concat`
    /// also accept more than one.
    pub(super) fn merge_input_shapes(&self, inputs: &[Shape]) -> Result<Shape, String> {
        if *self == Self::Gate && inputs.len() != 2 {
            return Err(format!("expected 2 inputs, found {}", inputs.len()));
        }
        let (&first, rest) = inputs.split_first().ok_or("expected at least one input")?;
        rest.iter().try_fold(first, |merged, &next| match self {
            Self::Add if next == first => Ok(merged),
            Self::Gate if next == Shape::new(1, 1, first.channels) => Ok(merged),
            Self::Concat if (next.height, next.width) == (first.height, first.width) => {
                Ok(Shape { channels: merged.channels + next.channels, ..merged })
            }
            _ => Err(format!("the input shapes {first} and {next} are incompatible")),
        })
    }

    /// Returns the output shape for `input`. Fails if a setting is out of range for that shape.
    pub fn output_shape(&self, input: Shape) -> Result<Shape, String> {
        let output = match *self {
            Self::Conv { window, channels, groups, .. } => {
                if !input.channels.is_multiple_of(groups) || !channels.is_multiple_of(groups) {
                    return Err(format!(
                        "{groups} groups must divide {} input and {channels} output channels",
                        input.channels
                    ));
                }
                compute_window_output(window, input, channels)?
            }
            Self::Dense { channels, .. } => Shape::new(1, 1, channels),
            Self::Pool { window, .. } => compute_window_output(window, input, input.channels)?,
            Self::BatchNorm { epsilon }
            | Self::LayerNorm { epsilon }
            | Self::ImageNorm { epsilon }
                if !(epsilon > 0.0 && epsilon.is_finite()) =>
            {
                return Err(format!("epsilon must be above 0, not {epsilon}"));
            }
            // Recipes call this setting `floor`.
            Self::ContrastNorm { epsilon } if !(epsilon > 0.0 && epsilon.is_finite()) => {
                return Err(format!("the floor must be above 0, not {epsilon}"));
            }
            Self::Dropout { rate } if !(0.0..1.0).contains(&rate) => {
                return Err(format!("the rate must be from 0 to below 1, not {rate}"));
            }
            _ => input,
        };
        if !(1..=MAX_CHANNEL_COUNT).contains(&output.channels) {
            return Err(format!(
                "channels must be from 1 to {MAX_CHANNEL_COUNT}, not {}",
                output.channels
            ));
        }
        if output.value_count() > MAX_VALUE_COUNT {
            return Err(format!(
                "the output, {output}, is over the limit of {MAX_VALUE_COUNT} values"
            ));
        }
        Ok(output)
    }

    /// Returns the layer's tensors for the shape `input`.
    pub fn list_tensors(&self, input: Shape) -> Vec<TensorSpec> {
        use ParameterKind::{Bias, Kernel, LayerScale, Matrix, Scale, Statistic};
        let vector = |name, kind, length| TensorSpec { name, kind, dimensions: vec![length] };
        let statistic = |name| vector(name, Statistic, input.channels);
        let linear = |kind, dimensions, channel_count, has_bias: bool| {
            let weights = TensorSpec { name: "weights", kind, dimensions };
            let bias = has_bias.then(|| vector("bias", Bias, channel_count));
            [weights].into_iter().chain(bias).collect()
        };
        match *self {
            Self::Normalize => vec![statistic("mean"), statistic("deviation")],
            Self::Conv { window, channels, groups, bias } => {
                let dimensions =
                    vec![window.rows.size, window.columns.size, input.channels / groups, channels];
                linear(Kernel, dimensions, channels, bias)
            }
            Self::Dense { channels, bias } => {
                linear(Matrix, vec![input.value_count(), channels], channels, bias)
            }
            Self::BatchNorm { .. } => vec![
                vector("gain", Scale, input.channels),
                vector("bias", Bias, input.channels),
                statistic("mean"),
                statistic("variance"),
            ],
            Self::LayerNorm { .. } => {
                vec![
                    vector("scale", LayerScale, input.channels),
                    vector("bias", Bias, input.channels),
                ]
            }
            Self::Scale => vec![vector("scale", LayerScale, input.channels)],
            Self::Activation { .. }
            | Self::ContrastNorm { .. }
            | Self::ImageNorm { .. }
            | Self::Pool { .. }
            | Self::Dropout { .. }
            | Self::Add
            | Self::Concat
            | Self::Gate => Vec::new(),
        }
    }
}

/// Validates `window`, and returns the shape of its output on `input`.
fn compute_window_output(
    window: Window,
    input: Shape,
    channel_count: usize,
) -> Result<Shape, String> {
    for Axis { size, stride, padding_before, padding_after } in [window.rows, window.columns] {
        if !(1..=MAX_WINDOW_SIZE).contains(&size) || !(1..=MAX_STRIDE).contains(&stride) {
            return Err(format!(
                "a window's size must be from 1 to {MAX_WINDOW_SIZE}, and its stride from 1 to \
                 {MAX_STRIDE}; found size {size} and stride {stride}"
            ));
        }
        if padding_before.max(padding_after) >= size {
            return Err(format!("padding must be smaller than the window's size, {size}"));
        }
    }
    let output = window.output_shape(input, channel_count);
    if output.pixel_count() == 0 {
        return Err(format!(
            "the layer's input, {input}, is smaller than its window; use larger images"
        ));
    }
    Ok(output)
}

impl fmt::Display for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&match *self {
            Self::Normalize => "normalize".into(),
            Self::Conv { window, groups: 1, .. } => format!("conv {}", format_window(window)),
            Self::Conv { window, groups, .. } => {
                format!("conv {} in {groups} groups", format_window(window))
            }
            Self::Dense { .. } => "dense".into(),
            Self::BatchNorm { .. } => "batch-norm".into(),
            Self::LayerNorm { .. } => "layer-norm".into(),
            Self::Scale => "layer-scale".into(),
            Self::Activation { function: Activation::HardSwish } => "hard-swish".into(),
            Self::Activation { function: Activation::HardSigmoid } => "hard-sigmoid".into(),
            Self::Activation { function } => format!("{function:?}").to_lowercase(),
            Self::Pool { kind, window } => {
                format!("{kind:?}-pool {}", format_window(window)).to_lowercase()
            }
            Self::Dropout { rate } => format!("dropout {rate}"),
            Self::ContrastNorm { .. } => "contrast".into(),
            Self::ImageNorm { .. } => "image-norm".into(),
            Self::Add => "add".into(),
            Self::Concat => "concat".into(),
            Self::Gate => "gate".into(),
        })
    }
}

fn format_window(Window { rows, columns }: Window) -> String {
    let size = format!("{}×{}", rows.size, columns.size);
    match (rows.stride, columns.stride) {
        (1, 1) => size,
        (vertical, horizontal) if vertical == horizontal => format!("{size}/{vertical}"),
        (vertical, horizontal) => format!("{size}/{vertical}×{horizontal}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gate_requires_a_map_and_one_pixel_with_the_same_channels() {
        let map = Shape::new(4, 5, 6);
        let gate = Shape::new(1, 1, 6);
        assert_eq!(Layer::Gate.merge_input_shapes(&[map, gate]), Ok(map));
        let narrow_gate = Shape::new(1, 1, 5);
        for inputs in [&[map][..], &[map, gate, gate], &[gate, map], &[map, narrow_gate]] {
            assert!(Layer::Gate.merge_input_shapes(inputs).is_err(), "{inputs:?}");
        }
    }
}
