//! A directed acyclic graph of layers with their weights. Each unit and each head is one graph.

mod layer;

use flcnn_compute::Shape;

pub use layer::{Layer, ParameterKind, TensorSpec};

const MAX_NODE_COUNT: usize = 2000;
const MAX_PARAMETER_COUNT: usize = 1 << 29;

/// Layers in execution order. Value 0 is the graph's input, value n + 1 is the output of node n, and
/// the last value is the graph's output.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    /// The shape of each value.
    shapes: Vec<Shape>,
}

/// A layer in a graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The operation.
    pub layer: Layer,
    /// The indices of the input values.
    pub inputs: Vec<usize>,
    /// The description of each tensor.
    pub tensors: Vec<TensorSpec>,
    /// The values of each tensor.
    pub weights: Vec<Vec<f32>>,
}

impl Graph {
    /// Returns a graph without layers.
    pub fn new(input_shape: Shape) -> Self {
        Self { nodes: Vec::new(), shapes: vec![input_shape] }
    }

    /// Appends `layer`, with the last value as its input and with empty weights.
    pub fn push(&mut self, layer: Layer) -> Result<(), String> {
        self.connect(layer, vec![self.nodes.len()])
    }

    /// Appends `layer`, with the value indices `inputs` and with empty weights.
    pub fn connect(&mut self, layer: Layer, inputs: Vec<usize>) -> Result<(), String> {
        let add_context = |reason: String| format!("{layer}: {reason}");
        let get_shape = |&index: &usize| {
            let shape = self.shapes.get(index).copied();
            shape.ok_or_else(|| add_context(format!("input value {index} does not exist")))
        };
        let input_shapes = inputs.iter().map(get_shape).collect::<Result<Vec<_>, _>>()?;
        let input_shape = layer.merge_input_shapes(&input_shapes).map_err(add_context)?;
        let output_shape = layer.output_shape(input_shape).map_err(add_context)?;
        let tensors = layer.list_tensors(input_shape);
        let added_count: usize = tensors.iter().map(TensorSpec::value_count).sum();
        if self.parameter_count() + added_count > MAX_PARAMETER_COUNT
            || self.nodes.len() == MAX_NODE_COUNT
        {
            return Err(add_context(format!(
                "a unit or head may have {MAX_NODE_COUNT} layers and {MAX_PARAMETER_COUNT} weights"
            )));
        }
        self.nodes.push(Node::new(layer, inputs, tensors));
        self.shapes.push(output_shape);
        Ok(())
    }

    /// Returns a copy of the first `node_count` nodes.
    pub fn clone_prefix(&self, node_count: usize) -> Self {
        let nodes = self.nodes[..node_count].to_vec();
        Self { nodes, shapes: self.shapes[..=node_count].to_vec() }
    }

    /// Returns a copy with empty weights.
    pub fn without_weights(&self) -> Self {
        let copy_node =
            |node: &Node| Node::new(node.layer, node.inputs.clone(), node.tensors.clone());
        Self { nodes: self.nodes.iter().map(copy_node).collect(), shapes: self.shapes.clone() }
    }

    /// Returns a copy whose per-channel tensors are ones, and whose kernels and matrices are empty.
    /// It lowers to a program with the real activation buffers, which can be measured but not run.
    pub fn with_placeholder_weights(&self) -> Self {
        let mut graph = self.without_weights();
        for (_, tensor, values) in graph.iter_weights_mut() {
            values.resize(if tensor.is_linear() { 0 } else { tensor.value_count() }, 1.0);
        }
        graph
    }

    /// Replaces the values of all tensors of the node at `node_index`.
    pub fn set_weights(&mut self, node_index: usize, weights: Vec<Vec<f32>>) {
        self.nodes[node_index].weights = weights;
    }

    /// Replaces the last node by a dense layer with `matrix` and one output for each `bias` value.
    pub fn replace_last_with_dense(&mut self, matrix: Vec<f32>, bias: Vec<f32>) {
        let layer = Layer::Dense { channels: bias.len(), bias: true };
        let index = self.nodes.len() - 1;
        self.shapes[index + 1] = Shape::new(1, 1, bias.len());
        let tensors = layer.list_tensors(self.shapes[index]);
        self.nodes[index] =
            Node { layer, inputs: vec![index], tensors, weights: vec![matrix, bias] };
    }

    /// Returns the nodes in execution order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Returns the shape of each value.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// Returns the shape of the graph's input.
    pub fn input_shape(&self) -> Shape {
        self.shapes[0]
    }

    /// Returns the shape of the graph's output.
    pub fn output_shape(&self) -> Shape {
        self.shapes[self.nodes.len()]
    }

    /// Returns the shape of the value that precedes the last node.
    pub fn last_input_shape(&self) -> Shape {
        self.shapes[self.nodes.len().saturating_sub(1)]
    }

    /// Returns the number of trainable weights.
    pub fn parameter_count(&self) -> usize {
        self.nodes.iter().map(Node::parameter_count).sum()
    }

    /// Returns the multiply-accumulates of the convolutions and dense layers, for one image.
    pub fn mac_count(&self) -> usize {
        self.nodes.iter().zip(&self.shapes[1..]).map(|(node, &shape)| node.mac_count(shape)).sum()
    }

    /// Yields the node index, the description and the values of each tensor, in graph order.
    pub fn iter_weights(&self) -> impl Iterator<Item = (usize, &TensorSpec, &Vec<f32>)> {
        self.nodes.iter().enumerate().flat_map(|(index, node)| {
            let tensors = node.tensors.iter().zip(&node.weights);
            tensors.map(move |(tensor, values)| (index, tensor, values))
        })
    }

    /// Like [`Self::iter_weights`], with mutable values.
    pub fn iter_weights_mut(
        &mut self,
    ) -> impl Iterator<Item = (usize, &TensorSpec, &mut Vec<f32>)> {
        self.nodes.iter_mut().enumerate().flat_map(|(index, node)| {
            let tensors = node.tensors.iter().zip(&mut node.weights);
            tensors.map(move |(tensor, values)| (index, tensor, values))
        })
    }

    /// Yields the weights of each node whose layer satisfies `predicate`.
    pub fn filter_weights_mut(
        &mut self,
        predicate: fn(&Layer) -> bool,
    ) -> impl Iterator<Item = &mut [Vec<f32>]> {
        let nodes = self.nodes.iter_mut().filter(move |node| predicate(&node.layer));
        nodes.map(|node| &mut node.weights[..])
    }

    /// Returns the number of node inputs that refer to `value_index`.
    pub(crate) fn count_consumers(&self, value_index: usize) -> usize {
        let inputs = self.nodes.iter().flat_map(|node| &node.inputs);
        inputs.filter(|&&input| input == value_index).count()
    }
}

impl Node {
    fn new(layer: Layer, inputs: Vec<usize>, tensors: Vec<TensorSpec>) -> Self {
        Self { layer, inputs, weights: vec![Vec::new(); tensors.len()], tensors }
    }

    /// Returns the number of trainable weights.
    pub fn parameter_count(&self) -> usize {
        let trainable = self.tensors.iter().filter(|spec| spec.kind != ParameterKind::Statistic);
        trainable.map(TensorSpec::value_count).sum()
    }

    /// Returns the multiply-accumulates for one image, given the node's `output_shape`.
    pub fn mac_count(&self, output_shape: Shape) -> usize {
        let linear = self.tensors.iter().filter(|tensor| tensor.is_linear());
        linear.map(|tensor| tensor.value_count() * output_shape.pixel_count()).sum()
    }
}
