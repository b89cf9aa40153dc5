//! Expands the composite blocks of a recipe (residual, ResNeXt, Inception, squeeze-and-excitation,
//! histogram) into layers.

use super::{LayerSpec, Padding, Pair};

const BATCH_NORM: LayerSpec = LayerSpec::BatchNorm { epsilon: None };
const RELU: LayerSpec = LayerSpec::Relu {};

/// The default channels per group of a ResNeXt block, as in the 32×4d model of Xie et al. (2017).
const DEFAULT_GROUP_WIDTH: usize = 4;
const MAX_GROUP_WIDTH: usize = 64;

fn create_conv(
    size: usize,
    channels: Option<usize>,
    stride: Option<Pair>,
    groups: Option<usize>,
) -> LayerSpec {
    let size = Pair::Square(size);
    LayerSpec::Conv { size, channels, stride, padding: None, groups, bias: None, kernels: None }
}

fn create_conv_norm_relu(size: usize, channel_count: usize) -> Vec<LayerSpec> {
    vec![create_conv(size, Some(channel_count), None, None), BATCH_NORM, RELU]
}

/// Returns a 1×1 convolution and a batch norm: a projection shortcut, or the end of a bottleneck.
pub fn create_projection(stride: Option<Pair>) -> Vec<LayerSpec> {
    vec![create_conv(1, None, stride, None), BATCH_NORM]
}

/// Returns the residual branch of a ResNet basic block.
pub fn create_basic_branch(stride: Option<Pair>) -> Vec<LayerSpec> {
    let [first, second] = [stride, None].map(|stride| create_conv(3, None, stride, None));
    vec![first, BATCH_NORM, RELU, second, BATCH_NORM]
}

/// Returns the residual branch of a ResNeXt block with `width` output channels.
pub fn create_bottleneck_branch(
    width: usize,
    stride: Option<Pair>,
    inner_width: Option<usize>,
    group_count: Option<usize>,
) -> Vec<LayerSpec> {
    let alignment = group_count.unwrap_or(DEFAULT_GROUP_WIDTH).max(1);
    let inner_width = inner_width.unwrap_or(width.div_ceil(2).next_multiple_of(alignment));
    let group_width = (DEFAULT_GROUP_WIDTH..=MAX_GROUP_WIDTH)
        .find(|&group_width| inner_width.is_multiple_of(group_width));
    let group_count = group_count.or(group_width.map(|group_width| inner_width / group_width));
    let grouped = vec![create_conv(3, Some(inner_width), stride, group_count), BATCH_NORM, RELU];
    [create_conv_norm_relu(1, inner_width), grouped, create_projection(None)].concat()
}

/// Returns Inception branches with `width` output channels in total, in the proportions of the
/// first block of GoogLeNet (Szegedy et al. 2015).
pub fn create_inception_branches(width: usize) -> Vec<Vec<LayerSpec>> {
    let scale_width = |sixteenths: usize| (width.saturating_mul(sixteenths) / 16).max(1);
    let remaining_width = width.saturating_sub(scale_width(4) + 2 * scale_width(2));
    let stride = Some(Pair::Square(1));
    let pool = LayerSpec::MaxPool { size: Pair::Square(3), stride, padding: Some(Padding::Same) };
    let create_pointwise = |sixteenths| create_conv_norm_relu(1, scale_width(sixteenths));
    vec![
        create_pointwise(4),
        [create_pointwise(6), create_conv_norm_relu(3, remaining_width)].concat(),
        [create_pointwise(1), create_conv_norm_relu(5, scale_width(2))].concat(),
        [vec![pool], create_pointwise(2)].concat(),
    ]
}

/// Returns the layers that compute the gate of a squeeze-and-excitation block (Hu et al. 2018) on
/// `channel_count` channels.
pub fn create_gate_branch(channel_count: usize, inner_width: Option<usize>) -> Vec<LayerSpec> {
    let inner_width = inner_width.unwrap_or(channel_count.div_ceil(4));
    let [reduction, expansion] =
        [inner_width, channel_count].map(|channels| LayerSpec::Dense { channels, bias: None });
    vec![LayerSpec::GlobalAveragePool {}, reduction, RELU, expansion, LayerSpec::Sigmoid {}]
}

/// Returns global average pooling, after a 1×1 convolution to `bin_count` channels if that is set.
pub fn create_histogram(bin_count: Option<usize>) -> Vec<LayerSpec> {
    let binning = bin_count.map(|count| create_conv_norm_relu(1, count)).unwrap_or_default();
    [binning, vec![LayerSpec::GlobalAveragePool {}]].concat()
}
