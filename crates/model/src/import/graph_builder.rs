//! Builds a graph from the PyTorch modules of a checkpoint, for any architecture.

use std::collections::BTreeSet;

use flcnn_compute::{Activation, Axis, Shape, Window};
use flcnn_image::compute_rgb_weights;

use super::checkpoint::Checkpoint;
use super::timm_config::Normalization;
use crate::graph::{Graph, Layer, TensorSpec};

/// The graph of one unit under construction.
pub struct GraphBuilder<'a> {
    pub graph: Graph,
    checkpoint: &'a Checkpoint,
    /// The tensors of the unit that no layer has consumed yet.
    unread_names: BTreeSet<String>,
}

/// Returns a square window with PyTorch's symmetric padding.
pub fn create_padded_window(size: usize, stride: usize) -> Window {
    Window::square(Axis { size, stride, padding_before: size / 2, padding_after: size / 2 })
}

impl<'a> GraphBuilder<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        unread_names: BTreeSet<String>,
        input_shape: Shape,
    ) -> Self {
        Self { graph: Graph::new(input_shape), checkpoint, unread_names }
    }

    /// Returns the graph. Fails if a tensor is unread, because the graph then lacks a layer.
    pub fn finish(self) -> Result<Graph, String> {
        match self.unread_names.first() {
            Some(name) => {
                Err(format!("unsupported architecture variant: unexpected tensor `{name}`"))
            }
            None => Ok(self.graph),
        }
    }

    /// Returns the index of the last value of the graph.
    pub fn output_index(&self) -> usize {
        self.graph.nodes().len()
    }

    /// Returns whether the unit has an unread module named `module`.
    pub fn has_module(&self, module: &str) -> bool {
        self.has_tensor(&format!("{module}.weight"))
    }

    /// Returns whether the unit has an unread tensor named `name`.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.unread_names.contains(name)
    }

    /// Maps any other channels to RGB, and applies `normalization`.
    pub fn add_input_normalization(&mut self, normalization: Normalization) -> Result<(), String> {
        let channel_count = self.graph.input_shape().channels;
        if channel_count != 3 {
            let to_rgb =
                Layer::Conv { window: Window::POINTWISE, channels: 3, groups: 1, bias: false };
            self.add_layer(to_rgb, 0, vec![compute_rgb_weights(channel_count).into_flattened()])?;
        }
        let Normalization { mean, std } = normalization;
        self.add_layer(Layer::Normalize, self.output_index(), vec![mean.into(), std.into()])
    }

    /// Adds the `Conv2d` named `module`, with symmetric padding, on the value at `input_index`. If
    /// `may_be_grouped`, the group count is inferred from the kernel.
    pub fn add_conv(
        &mut self,
        module: &str,
        input_index: usize,
        stride: usize,
        may_be_grouped: bool,
    ) -> Result<(), String> {
        self.add_linear_layer(module, input_index, may_be_grouped, |size| {
            create_padded_window(size, stride)
        })
    }

    /// Adds the `Conv2d` named `module` on the last value. Its kernel size and its stride are
    /// `patch_size`, and it has no padding.
    pub fn add_patch_conv(&mut self, module: &str, patch_size: usize) -> Result<(), String> {
        let window = Window::square(Axis::valid(patch_size, patch_size));
        self.add_linear_layer(module, self.output_index(), false, |_| window)
    }

    /// Adds the 1×1 `Conv2d` or the per-pixel `Linear` named `module` on the last value.
    pub fn add_pointwise_conv(&mut self, module: &str) -> Result<(), String> {
        self.add_patch_conv(module, 1)
    }

    /// Adds the `BatchNorm2d` named `module` on the last value.
    pub fn add_batch_norm(&mut self, module: &str, epsilon: f32) -> Result<(), String> {
        let names = ["weight", "bias", "running_mean", "running_var"];
        self.add_channel_layer(
            Layer::BatchNorm { epsilon },
            &names.map(|name| format!("{module}.{name}")),
        )
    }

    /// Adds the `LayerNorm` named `module` on the last value.
    pub fn add_layer_norm(&mut self, module: &str, epsilon: f32) -> Result<(), String> {
        let names = ["weight", "bias"].map(|name| format!("{module}.{name}"));
        self.add_channel_layer(Layer::LayerNorm { epsilon }, &names)
    }

    /// Multiplies the channels of the last value by the tensor `name`.
    pub fn add_layer_scale(&mut self, name: &str) -> Result<(), String> {
        self.add_channel_layer(Layer::Scale, &[name.into()])
    }

    /// Applies `function` to the last value.
    pub fn add_activation(&mut self, function: Activation) -> Result<(), String> {
        self.graph.push(Layer::Activation { function })
    }

    /// Adds `module` as a convolution, with its bias if it has one. `create_window` takes the
    /// kernel size.
    fn add_linear_layer(
        &mut self,
        module: &str,
        input_index: usize,
        may_be_grouped: bool,
        create_window: impl FnOnce(usize) -> Window,
    ) -> Result<(), String> {
        let (dimensions, values) = self.take_tensor(&format!("{module}.weight"))?;
        let (channels, group_input_count, size) = match dimensions[..] {
            [outputs, inputs] if !values.is_empty() => (outputs, inputs, 1),
            [outputs, inputs, size, _] if !values.is_empty() => (outputs, inputs, size),
            _ => {
                return Err(format!(
                    "`{module}`: expected 2 or 4 nonzero dimensions, found {dimensions:?}"
                ));
            }
        };
        let input = self.graph.shapes()[input_index];
        let groups = if may_be_grouped { input.channels / group_input_count } else { 1 };
        if input.channels != groups * group_input_count {
            return Err(format!(
                "`{module}` takes {group_input_count} channels, but is given {input}"
            ));
        }
        let mut weights = vec![transpose_to_hwio(&values, channels, group_input_count)];
        let bias_name = format!("{module}.bias");
        let bias = self.has_tensor(&bias_name);
        if bias {
            weights.push(self.take_tensor(&bias_name)?.1);
        }
        let layer = Layer::Conv { window: create_window(size), channels, groups, bias };
        self.add_layer(layer, input_index, weights)
            .map_err(|reason| format!("`{module}`: {reason}"))
    }

    /// Adds `layer` on the last value, with the per-channel tensors `names` as its weights.
    fn add_channel_layer(&mut self, layer: Layer, names: &[String]) -> Result<(), String> {
        let mut weights = Vec::new();
        for name in names {
            weights.push(self.take_tensor(name)?.1);
        }
        self.add_layer(layer, self.output_index(), weights)
            .map_err(|reason| format!("`{}`: {reason}", names[0]))
    }

    fn add_layer(
        &mut self,
        layer: Layer,
        input_index: usize,
        weights: Vec<Vec<f32>>,
    ) -> Result<(), String> {
        let node_index = self.graph.nodes().len();
        self.graph.connect(layer, vec![input_index])?;
        let tensors = &self.graph.nodes()[node_index].tensors;
        let expected = Vec::from_iter(tensors.iter().map(TensorSpec::value_count));
        let actual = Vec::from_iter(weights.iter().map(Vec::len));
        if actual != expected {
            return Err(format!("{layer}: expected tensor lengths {expected:?}, found {actual:?}"));
        }
        self.graph.set_weights(node_index, weights);
        Ok(())
    }

    fn take_tensor(&mut self, name: &str) -> Result<(Vec<usize>, Vec<f32>), String> {
        self.unread_names.remove(name);
        self.checkpoint.read_tensor(name)
    }
}

/// Transposes the nonempty `values` from PyTorch's OIHW order to HWIO order.
fn transpose_to_hwio(values: &[f32], output_count: usize, input_count: usize) -> Vec<f32> {
    /// The number of filters that are transposed together, so that the writes fill a cache line.
    const BLOCK_SIZE: usize = 16;
    let filter_length = values.len() / output_count;
    let tap_count = filter_length / input_count;
    let mut transposed = vec![0.0; values.len()];
    for (block_index, filters) in values.chunks(BLOCK_SIZE * filter_length).enumerate() {
        for offset in 0..filter_length {
            let row = offset % tap_count * input_count + offset / tap_count;
            let targets = &mut transposed[row * output_count + block_index * BLOCK_SIZE..];
            for (&value, target) in filters[offset..].iter().step_by(filter_length).zip(targets) {
                *target = value;
            }
        }
    }
    transposed
}
