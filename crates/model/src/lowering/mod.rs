//! Lowers graphs to the operations of a device program.
//!
//! Only convolutions, pools, layer, image and contrast norms, gates, sums and concatenations write activation
//! buffers. Biases, constant scales, batch norms and activation functions stay pending on a [`Value`],
//! and are fused into its consumers.

mod backward;
mod fusion;
mod layers;
mod mode;
mod parameter;

use std::collections::HashMap;

use flcnn_compute::{ActivationBuffer, BatchNorm, Fill, Op, Program, Shape};

use crate::graph::Graph;
use crate::model::Head;
use backward::GradientState;
pub use fusion::Value;
pub use mode::Mode;
pub use parameter::{Parameter, Parametrization};

/// A program under construction.
pub struct Lowering {
    /// The operations and buffers that have been added.
    pub program: Program,
    /// The tensors that [`Mode::is_trainable`] selects, in graph order.
    pub parameters: Vec<Parameter>,
    /// The batch norms that use batch statistics, in graph order.
    pub batch_norms: Vec<BatchNorm>,
    /// The activation buffers that require a gradient, keyed by buffer index.
    gradient_states: HashMap<usize, GradientState>,
}

impl Lowering {
    /// Starts a program that loads images of `image_shape`. The returned value ranges from 0 to 1.
    pub fn new(batch_size: usize, image_shape: Shape, fill: Fill) -> (Self, Value) {
        let mut lowering = Self::without_images(batch_size);
        let buffer = lowering.program.add_activation(image_shape);
        lowering.program.ops.push(Op::LoadImages { fill, output: buffer });
        let pixels = Value::from_buffer(buffer, false);
        let images = lowering.fuse_constant_affine(pixels, |_| [1.0 / 255.0, 0.0]);
        (lowering, images)
    }

    /// Starts an empty program.
    pub(crate) fn without_images(batch_size: usize) -> Self {
        Self {
            program: Program::new(batch_size),
            parameters: Vec::new(),
            batch_norms: Vec::new(),
            gradient_states: HashMap::new(),
        }
    }

    /// Adds a host-visible buffer of `shape`, which the host writes before each run.
    pub(crate) fn add_input(&mut self, shape: Shape) -> Value {
        let buffer = self.program.add_activation(shape);
        self.program.host_visible.push(buffer);
        Value::from_buffer(buffer, false)
    }

    /// Lowers `graphs` in sequence, starting from `input`. Returns the output of the last graph.
    pub fn lower_chain<'a>(
        &mut self,
        graphs: impl IntoIterator<Item = &'a Graph>,
        input: Value,
        mode: Mode,
    ) -> Value {
        graphs.into_iter().fold(input, |input, graph| self.lower_graph(graph, 0, input, mode))
    }

    /// Lowers frozen `units` in sequence, and each of the `heads` on its input among them. Returns the
    /// output of the last unit, and the output of each head.
    pub fn lower_frozen(
        &mut self,
        units: &[&Graph],
        heads: &[Head],
        input: Value,
    ) -> (Value, Vec<Value>) {
        let (features, head_values) =
            self.lower_frozen_values(units, &Vec::from_iter(heads), input);
        (features, head_values.into_iter().filter_map(|mut values| values.pop()).collect())
    }

    /// Like [`Self::lower_frozen`], but returns all values of each head.
    pub(crate) fn lower_frozen_values(
        &mut self,
        units: &[&Graph],
        heads: &[&Head],
        input: Value,
    ) -> (Value, Vec<Vec<Value>>) {
        let mut values = vec![input];
        let mut head_values = vec![None; heads.len()];
        for unit_count in 0..=units.len() {
            let output_index = values.len() - 1;
            for (head, output) in heads.iter().zip(&mut head_values) {
                if head.input_unit_count == unit_count {
                    let input = values[head.input_value_index.unwrap_or(output_index)].clone();
                    *output = Some(self.lower_nodes(&head.graph, 0, input, Mode::Frozen));
                }
            }
            if let Some(unit) = units.get(unit_count) {
                values = self.lower_nodes(unit, 0, values.swap_remove(output_index), Mode::Frozen);
            }
        }
        (values.swap_remove(values.len() - 1), head_values.into_iter().flatten().collect())
    }

    /// Lowers the first `frozen_node_count` nodes of `graph` as frozen, and the rest in `mode`.
    /// Returns the graph's output.
    pub fn lower_graph(
        &mut self,
        graph: &Graph,
        frozen_node_count: usize,
        input: Value,
        mode: Mode,
    ) -> Value {
        self.lower_nodes(graph, frozen_node_count, input, mode).pop().expect("a graph has an input")
    }

    /// Like [`Self::lower_graph`], but returns all values of `graph`.
    fn lower_nodes(
        &mut self,
        graph: &Graph,
        frozen_node_count: usize,
        input: Value,
        mode: Mode,
    ) -> Vec<Value> {
        let mut values = vec![input];
        for (index, node) in graph.nodes().iter().enumerate() {
            values[index].is_shared |= graph.count_consumers(index) > 1;
            let inputs = node.inputs.iter().map(|&input| values[input].clone()).collect();
            let mode = if index < frozen_node_count { Mode::Frozen } else { mode };
            values.push(self.lower_node(node, inputs, graph.shapes()[index + 1], mode));
        }
        values
    }

    /// Writes the weighted sum of `terms` to a host-visible buffer, and returns that buffer.
    pub fn add_output(&mut self, terms: Vec<(f32, Value)>) -> ActivationBuffer {
        let buffer = self.add_weighted_sum(terms, None).buffer;
        self.program.host_visible.push(buffer);
        buffer
    }
}
