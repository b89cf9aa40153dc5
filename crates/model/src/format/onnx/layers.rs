//! Converts each layer to ONNX operators. Every value is N×C×H×W, including a dense layer's output.
//! Each `add_` method returns the name of the output that it adds.

use std::f32::consts::SQRT_2;

use flcnn_compute::formulas::SQRT_EPSILON;
use flcnn_compute::{Activation, Pooling, Shape, Window};

use super::messages::{Attribute, GraphProto, NodeProto, TensorProto};
use crate::graph::{Graph, Layer, Node};

// Axes of the NCHW layout.
const CHANNEL_AXES: &[usize] = &[1];
const IMAGE_AXES: &[usize] = &[1, 2, 3];

impl GraphProto {
    /// Adds the layers of `graph` on the value named `input`. Returns the names of all its values.
    pub fn add_graph(&mut self, graph: &Graph, input: String) -> Vec<String> {
        let mut names = vec![input];
        for node in graph.nodes() {
            let inputs = Vec::from_iter(node.inputs.iter().map(|&index| names[index].as_str()));
            names.push(self.add_layer(node, &inputs, graph.shapes()[node.inputs[0]]));
        }
        names
    }

    pub fn add_op(&mut self, op_type: &str, inputs: &[&str], attributes: Vec<Attribute>) -> String {
        let output = format!("{}_{}", op_type.to_lowercase(), self.node.len());
        self.node.push(NodeProto {
            input: inputs.iter().map(|&name| name.to_owned()).collect(),
            output: output.clone(),
            op_type: op_type.into(),
            attribute: attributes,
        });
        output
    }

    /// Adds a binary operator on `input` and `scalar`.
    pub fn add_scalar_op(&mut self, op_type: &str, input: &str, scalar: f32) -> String {
        self.add_op_with_constants(op_type, input, [TensorProto::from_f32(&[], [scalar])], vec![])
    }

    pub fn add_sum(&mut self, terms: &[&str]) -> String {
        let add_term = |sum: String, term: &&str| self.add_op("Add", &[&sum, term], vec![]);
        terms[1..].iter().fold(terms[0].to_owned(), add_term)
    }

    /// Adds a binary operator on `input` and `values`, which has one value for each channel.
    pub fn add_channel_op(&mut self, op_type: &str, input: &str, values: &[f32]) -> String {
        let tensor = TensorProto::from_f32(&[values.len(), 1, 1], values.iter().copied());
        self.add_op_with_constants(op_type, input, [tensor], vec![])
    }

    /// Adds `tensor` as an initializer, and returns its name.
    pub fn add_constant(&mut self, mut tensor: TensorProto) -> String {
        let name = format!("constant_{}", self.initializer.len());
        tensor.name.clone_from(&name);
        self.initializer.push(tensor);
        name
    }

    /// Adds an operator whose inputs are `input`, followed by `constants`.
    pub fn add_op_with_constants(
        &mut self,
        op_type: &str,
        input: &str,
        constants: impl IntoIterator<Item = TensorProto>,
        attributes: Vec<Attribute>,
    ) -> String {
        let mut inputs = vec![input.to_owned()];
        inputs.extend(constants.into_iter().map(|tensor| self.add_constant(tensor)));
        self.add_op(op_type, &Vec::from_iter(inputs.iter().map(String::as_str)), attributes)
    }

    /// `shape` is the shape of the first of the `inputs`.
    fn add_layer(&mut self, node: &Node, inputs: &[&str], shape: Shape) -> String {
        let input = inputs[0];
        let weights = &node.weights;
        let to_vector = |values: &Vec<f32>| TensorProto::from_f32(&[values.len()], values.clone());
        let append_bias = |tensor| [tensor].into_iter().chain(weights.get(1).map(to_vector));
        match node.layer {
            Layer::Normalize => {
                let centered = self.add_channel_op("Sub", input, &weights[0]);
                self.add_channel_op("Div", &centered, &weights[1])
            }
            Layer::Conv { window, channels, groups, .. } => {
                let dimensions =
                    [channels, shape.channels / groups, window.rows.size, window.columns.size];
                let kernel =
                    TensorProto::from_f32(&dimensions, transpose_to_oihw(&weights[0], dimensions));
                let mut attributes = list_window_attributes(window);
                attributes.push(Attribute::int("group", groups));
                self.add_op_with_constants("Conv", input, append_bias(kernel), attributes)
            }
            Layer::Dense { channels, .. } => {
                let dimensions = [channels, shape.channels, shape.height, shape.width];
                let values = transpose_to_oihw(&weights[0], dimensions);
                let matrix = TensorProto::from_f32(&[channels, shape.value_count()], values);
                let flat_input = self.add_op("Flatten", inputs, vec![]);
                let attributes = vec![Attribute::int("transB", 1)];
                let output = self.add_op_with_constants(
                    "Gemm",
                    &flat_input,
                    append_bias(matrix),
                    attributes,
                );
                let axes = TensorProto::from_indices(&[2, 3]);
                self.add_op_with_constants("Unsqueeze", &output, [axes], vec![])
            }
            Layer::BatchNorm { epsilon } => {
                let constants = weights.iter().map(to_vector);
                let attributes = vec![Attribute::float("epsilon", epsilon)];
                self.add_op_with_constants("BatchNormalization", input, constants, attributes)
            }
            Layer::Activation { function } => self.add_activation(function, input),
            Layer::LayerNorm { epsilon } => {
                let standardized = self.add_standardization(input, CHANNEL_AXES, epsilon);
                let scaled = self.add_channel_op("Mul", &standardized, &weights[0]);
                self.add_channel_op("Add", &scaled, &weights[1])
            }
            Layer::Scale => self.add_channel_op("Mul", input, &weights[0]),
            Layer::ContrastNorm { epsilon } => self.add_rms_norm(input, CHANNEL_AXES, epsilon),
            Layer::ImageNorm { epsilon } => self.add_standardization(input, IMAGE_AXES, epsilon),
            Layer::Pool { kind: Pooling::Max, window } => {
                self.add_op("MaxPool", inputs, list_window_attributes(window))
            }
            // ONNX excludes the padding from the average by default, like `Pooling::Average`.
            Layer::Pool { kind: Pooling::Average, window } => {
                self.add_op("AveragePool", inputs, list_window_attributes(window))
            }
            Layer::Dropout { .. } => input.to_owned(),
            Layer::Add => self.add_sum(inputs),
            Layer::Concat => self.add_op("Concat", inputs, vec![Attribute::int("axis", 1)]),
            Layer::Gate => self.add_op("Mul", inputs, vec![]),
        }
    }

    fn add_activation(&mut self, function: Activation, input: &str) -> String {
        match function {
            Activation::Relu => self.add_op("Relu", &[input], vec![]),
            Activation::Tanh => self.add_op("Tanh", &[input], vec![]),
            Activation::Sigmoid => self.add_op("Sigmoid", &[input], vec![]),
            Activation::Sqrt => {
                let rectified = self.add_op("Relu", &[input], vec![]);
                self.add_sqrt(&rectified, SQRT_EPSILON)
            }
            Activation::HardSigmoid => {
                let attributes =
                    vec![Attribute::float("alpha", 1.0 / 6.0), Attribute::float("beta", 0.5)];
                self.add_op("HardSigmoid", &[input], attributes)
            }
            Activation::Silu => self.add_swish(Activation::Sigmoid, input),
            Activation::HardSwish => self.add_swish(Activation::HardSigmoid, input),
            // Runtimes recognize and fuse this sequence of operators.
            Activation::Gelu => {
                let scaled = self.add_scalar_op("Div", input, SQRT_2);
                let erf = self.add_op("Erf", &[&scaled], vec![]);
                let doubled_cdf = self.add_scalar_op("Add", &erf, 1.0);
                let product = self.add_op("Mul", &[input, &doubled_cdf], vec![]);
                self.add_scalar_op("Mul", &product, 0.5)
            }
        }
    }

    /// Adds `input` · `sigmoid`(`input`). Operator set 13 has no `Swish` or `HardSwish`.
    fn add_swish(&mut self, sigmoid: Activation, input: &str) -> String {
        let factor = self.add_activation(sigmoid, input);
        self.add_op("Mul", &[input, &factor], vec![])
    }

    /// Standardizes `input` over `axes`. Operator set 13 has no `LayerNormalization`.
    fn add_standardization(&mut self, input: &str, axes: &[usize], epsilon: f32) -> String {
        let mean = self.add_mean(input, axes);
        let centered = self.add_op("Sub", &[input, &mean], vec![]);
        self.add_rms_norm(&centered, axes, epsilon)
    }

    /// Divides `input` by √(its mean square over `axes` + `epsilon`).
    fn add_rms_norm(&mut self, input: &str, axes: &[usize], epsilon: f32) -> String {
        let squares = self.add_op("Mul", &[input, input], vec![]);
        let mean_square = self.add_mean(&squares, axes);
        let norm = self.add_sqrt(&mean_square, epsilon);
        self.add_op("Div", &[input, &norm], vec![])
    }

    fn add_mean(&mut self, input: &str, axes: &[usize]) -> String {
        self.add_op("ReduceMean", &[input], vec![Attribute::ints("axes", axes)])
    }

    /// Adds √(`input` + `epsilon`).
    pub fn add_sqrt(&mut self, input: &str, epsilon: f32) -> String {
        let radicand = self.add_scalar_op("Add", input, epsilon);
        self.add_op("Sqrt", &[&radicand], vec![])
    }
}

/// Transposes `values` from HWIO order to OIHW order, in which the dimensions are given.
fn transpose_to_oihw(
    values: &[f32],
    [output_count, input_count, height, width]: [usize; 4],
) -> impl Iterator<Item = f32> {
    let tap_count = height * width;
    (0..values.len()).map(move |index| {
        let tap = index % tap_count;
        let input = index / tap_count % input_count;
        let output = index / (tap_count * input_count);
        values[(tap * input_count + input) * output_count + output]
    })
}

fn list_window_attributes(Window { rows, columns }: Window) -> Vec<Attribute> {
    let padding =
        [rows.padding_before, columns.padding_before, rows.padding_after, columns.padding_after];
    vec![
        Attribute::ints("kernel_shape", &[rows.size, columns.size]),
        Attribute::ints("strides", &[rows.stride, columns.stride]),
        Attribute::ints("pads", &padding),
    ]
}
