//! Builds a graph from the layer specifications of a recipe, given the input shape.

use std::collections::BTreeMap;

use flcnn_compute::{Activation, Axis, Pooling, Shape, Window};
use flcnn_model::{Graph, Layer};

use super::validation::validate_kernel_source;
use super::{KernelSource, LayerSpec, Padding, Pair, blocks};

/// The maximum number of weights per filter for kernels that are computed from patches.
const MAX_PATCH_LENGTH: usize = 8192;

/// The default `epsilon` of batch norms and layer norms, as in PyTorch.
const DEFAULT_EPSILON: f64 = 1e-5;

/// The kernel source of each convolution that specifies one, by node index.
pub type KernelSources = BTreeMap<usize, KernelSource>;

/// Appends `layers` to `graph`, and returns their kernel sources. `width` is the default number of
/// output channels of a convolution.
pub fn append_layers(
    graph: &mut Graph,
    layers: &[LayerSpec],
    width: usize,
) -> Result<KernelSources, String> {
    let output_index = graph.nodes().len();
    let mut builder = GraphBuilder { graph, kernel_sources: KernelSources::new() };
    builder.add_sequence(layers, width, output_index)?;
    Ok(builder.kernel_sources)
}

/// Each `add_` method takes the graph index of its input value, and returns its output's index.
struct GraphBuilder<'a> {
    graph: &'a mut Graph,
    kernel_sources: KernelSources,
}

impl GraphBuilder<'_> {
    fn add_sequence(
        &mut self,
        layers: &[LayerSpec],
        width: usize,
        input: usize,
    ) -> Result<usize, String> {
        layers.iter().try_fold(input, |input, spec| self.add_layer(spec, width, input))
    }

    fn add_node(&mut self, layer: Layer, inputs: Vec<usize>) -> Result<usize, String> {
        self.graph.connect(layer, inputs).map(|()| self.graph.nodes().len())
    }

    fn add_layer(&mut self, spec: &LayerSpec, width: usize, input: usize) -> Result<usize, String> {
        let shape = self.graph.shapes()[input];
        let create_pool = |kind, size: Pair, stride: Option<Pair>, padding: Option<Padding>| {
            let padding = padding.unwrap_or(Padding::Valid);
            Layer::Pool { kind, window: build_window(shape, size, stride.unwrap_or(size), padding) }
        };
        let layer = match *spec {
            LayerSpec::Conv { size, channels, stride, padding, groups, bias, kernels } => {
                let stride = stride.unwrap_or(Pair::Square(1));
                let window = build_window(shape, size, stride, padding.unwrap_or(Padding::Same));
                let channels = channels.unwrap_or(width);
                let groups = groups.unwrap_or(1);
                let node_index = self.graph.nodes().len();
                self.kernel_sources.extend(kernels.map(|source| (node_index, source)));
                match kernels {
                    Some(KernelSource::Random { zero_mean: true }) if window.tap_count() == 1 => {
                        return Err("conv: `zero_mean` would make a 1×1 kernel zero".into());
                    }
                    None | Some(KernelSource::Random { .. }) => {
                        Layer::Conv { window, channels, groups, bias: bias.unwrap_or(false) }
                    }
                    Some(_) if groups != 1 || bias == Some(false) => {
                        return Err("conv: closed-form kernels need one group and a bias".into());
                    }
                    Some(source) => build_closed_form_conv(source, shape, window, channels)?,
                }
            }
            LayerSpec::DepthwiseConv { size, stride, padding, bias } => {
                let groups = Some(shape.channels);
                let conv = LayerSpec::Conv {
                    size,
                    channels: groups,
                    stride,
                    padding,
                    groups,
                    bias,
                    kernels: None,
                };
                return self.add_layer(&conv, width, input);
            }
            LayerSpec::Dense { channels, bias } => {
                Layer::Dense { channels, bias: bias.unwrap_or(true) }
            }
            LayerSpec::BatchNorm { epsilon } => {
                Layer::BatchNorm { epsilon: epsilon.unwrap_or(DEFAULT_EPSILON) as f32 }
            }
            LayerSpec::LayerNorm { epsilon } => {
                Layer::LayerNorm { epsilon: epsilon.unwrap_or(DEFAULT_EPSILON) as f32 }
            }
            LayerSpec::LayerScale {} => Layer::Scale,
            LayerSpec::Relu {} => Layer::Activation { function: Activation::Relu },
            LayerSpec::Gelu {} => Layer::Activation { function: Activation::Gelu },
            LayerSpec::Tanh {} => Layer::Activation { function: Activation::Tanh },
            LayerSpec::Sigmoid {} => Layer::Activation { function: Activation::Sigmoid },
            LayerSpec::Silu {} => Layer::Activation { function: Activation::Silu },
            LayerSpec::HardSwish {} => Layer::Activation { function: Activation::HardSwish },
            LayerSpec::HardSigmoid {} => Layer::Activation { function: Activation::HardSigmoid },
            LayerSpec::Sqrt {} => Layer::Activation { function: Activation::Sqrt },
            LayerSpec::Contrast { floor } => Layer::ContrastNorm { epsilon: floor as f32 },
            LayerSpec::GridPool { cells: 0 } => {
                return Err("grid-pool: expected at least one cell, found 0".into());
            }
            LayerSpec::GridPool { cells } => {
                let [rows, columns] = [shape.height, shape.width].map(|length| {
                    let cell_count = cells.min(length);
                    let stride = if cell_count == 1 { 1 } else { length / cell_count };
                    Axis::valid(length - (cell_count - 1) * stride, stride)
                });
                Layer::Pool { kind: Pooling::Average, window: Window { rows, columns } }
            }
            LayerSpec::MaxPool { size, stride, padding } => {
                create_pool(Pooling::Max, size, stride, padding)
            }
            LayerSpec::AveragePool { size, stride, padding } => {
                create_pool(Pooling::Average, size, stride, padding)
            }
            LayerSpec::GlobalMaxPool {} => {
                Layer::Pool { kind: Pooling::Max, window: Window::global(shape) }
            }
            LayerSpec::GlobalAveragePool {} => {
                Layer::Pool { kind: Pooling::Average, window: Window::global(shape) }
            }
            LayerSpec::Dropout { rate } => Layer::Dropout { rate: rate as f32 },
            LayerSpec::Repeat { times, ref layers } => {
                // Every iteration then adds a node, so the graph's node limit bounds the loop.
                if times == 0 || layers.is_empty() {
                    return Err("repeat: expected at least one layer, and `times` above 0".into());
                }
                return (0..times)
                    .try_fold(input, |input, _| self.add_sequence(layers, width, input));
            }
            LayerSpec::Histogram { bins } => {
                return self.add_sequence(&blocks::create_histogram(bins), width, input);
            }
            LayerSpec::Residual { stride: Some(_), layers: Some(_), .. } => {
                return Err("residual: with `layers`, set `stride` on one of the layers".into());
            }
            LayerSpec::Residual { channels, stride, ref layers } => {
                let layers = layers.clone().unwrap_or_else(|| blocks::create_basic_branch(stride));
                return self.add_residual_block(&layers, channels.unwrap_or(width), input);
            }
            LayerSpec::Resnext { channels, stride, inner, groups } => {
                let width = channels.unwrap_or(width);
                let layers = blocks::create_bottleneck_branch(width, stride, inner, groups);
                return self.add_residual_block(&layers, width, input);
            }
            LayerSpec::SqueezeExcitation { inner } => {
                let layers = blocks::create_gate_branch(shape.channels, inner);
                let gate = self.add_sequence(&layers, width, input)?;
                return self.add_node(Layer::Gate, vec![input, gate]);
            }
            LayerSpec::Inception { channels, ref branches } => {
                let width = channels.unwrap_or(width);
                let branches =
                    branches.clone().unwrap_or_else(|| blocks::create_inception_branches(width));
                let outputs = branches.iter().map(|branch| self.add_sequence(branch, width, input));
                let outputs = outputs.collect::<Result<_, _>>()?;
                return self.add_node(Layer::Concat, outputs);
            }
        };
        self.add_node(layer, vec![input])
    }

    /// Adds `relu(layers(input) + shortcut(input))` (He et al. 2016).
    fn add_residual_block(
        &mut self,
        layers: &[LayerSpec],
        width: usize,
        input: usize,
    ) -> Result<usize, String> {
        let branch = self.add_sequence(layers, width, input)?;
        let [input_shape, output_shape] = [input, branch].map(|index| self.graph.shapes()[index]);
        let mut shortcut = input;
        if input_shape != output_shape {
            let stride = Pair::PerAxis(self.compute_total_stride(input, branch));
            let projection = blocks::create_projection(Some(stride));
            shortcut = self.add_sequence(&projection, output_shape.channels, input)?;
        }
        if self.graph.shapes()[shortcut] != output_shape {
            return Err(format!(
                "residual: the layers map {input_shape} to {output_shape}, which no shortcut \
                 matches; give them \"same\" padding"
            ));
        }
        let sum = self.add_node(Layer::Add, vec![branch, shortcut])?;
        self.add_layer(&LayerSpec::Relu {}, width, sum)
    }

    /// Returns the product of the strides on the path from the value `input` to the value `output`.
    fn compute_total_stride(&self, input: usize, mut output: usize) -> [usize; 2] {
        let mut stride = [1usize; 2];
        while output > input {
            let node = &self.graph.nodes()[output - 1];
            if let Layer::Conv { window, .. } | Layer::Pool { window, .. } = node.layer {
                stride[0] = stride[0].saturating_mul(window.rows.stride);
                stride[1] = stride[1].saturating_mul(window.columns.stride);
            }
            output = node.inputs[0];
        }
        stride
    }
}

/// Returns a convolution whose kernels `source` will compute from patches of its input.
fn build_closed_form_conv(
    source: KernelSource,
    input_shape: Shape,
    window: Window,
    mut channels: usize,
) -> Result<Layer, String> {
    validate_kernel_source(source)?;
    let patch_length =
        window.rows.size.saturating_mul(window.columns.size).saturating_mul(input_shape.channels);
    if patch_length > MAX_PATCH_LENGTH {
        return Err(format!(
            "conv: closed-form kernels may have {MAX_PATCH_LENGTH} weights each, not {patch_length}"
        ));
    }
    // Patches have at most `patch_length` principal components.
    if !matches!(source, KernelSource::Clusters { .. }) {
        channels = channels.min(patch_length);
    }
    Ok(Layer::Conv { window, channels, groups: 1, bias: true })
}

fn build_window(input_shape: Shape, size: Pair, stride: Pair, padding: Padding) -> Window {
    let [rows, columns] = [0, 1].map(|axis| {
        let unpadded = Axis::valid(size.to_array()[axis], stride.to_array()[axis]);
        let [padding_before, padding_after] = match padding {
            // A stride of 0 is rejected later, when the layer is added to the graph.
            Padding::Same if unpadded.stride > 0 => {
                let length = [input_shape.height, input_shape.width][axis];
                return Axis::same(unpadded.size, unpadded.stride, length);
            }
            Padding::Same | Padding::Valid => [0; 2],
            Padding::All(pixel_count) => [pixel_count; 2],
            Padding::Sides(sides) => [sides[2 * axis], sides[2 * axis + 1]],
        };
        Axis { padding_before, padding_after, ..unpadded }
    });
    Window { rows, columns }
}
