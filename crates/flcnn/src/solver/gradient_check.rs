//! Compares the gradients of lowered graphs with central finite differences.

use std::sync::Arc;

use flcnn_compute::{
    Activation, Axis, Device, Fill, Loss, Pooling, Precision, Reference, Sample, Shape, Step,
    Window,
};
use flcnn_cpu::Cpu;
use flcnn_model::{Graph, Layer, Lowering, Mode, ParameterKind, Parametrization};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use crate::recipe::{Recipe, append_layers};

const BATCH_SIZE: usize = 4;
const CLASS_COUNT: usize = 3;
const CROSS_ENTROPY: Loss = Loss::CrossEntropy { smoothing: 0.1 };
const BATCH_NORM: Layer = Layer::BatchNorm { epsilon: 1e-3 };
const LAYER_NORM: Layer = Layer::LayerNorm { epsilon: 1e-2 };
const RELU: Layer = Layer::Activation { function: Activation::Relu };
const GELU: Layer = Layer::Activation { function: Activation::Gelu };
const TANH: Layer = Layer::Activation { function: Activation::Tanh };
const SIGMOID: Layer = Layer::Activation { function: Activation::Sigmoid };

fn create_conv(size: usize, stride: usize, channels: usize, groups: usize, bias: bool) -> Layer {
    let axis = Axis { size, stride, padding_before: (size - 1) / 2, padding_after: size / 2 };
    Layer::Conv { window: Window::square(axis), channels, groups, bias }
}

fn create_pool(kind: Pooling, size: usize) -> Layer {
    let axis = Axis { size, stride: 2, padding_before: 0, padding_after: size - 2 };
    Layer::Pool { kind, window: Window::square(axis) }
}

fn build_chain(input_shape: Shape, layers: &[Layer]) -> Graph {
    let mut graph = Graph::new(input_shape);
    layers.iter().for_each(|&layer| graph.push(layer).unwrap());
    graph
}

/// Builds the recipe layers in `layers_toml` after a convolution, so that each block also computes
/// an input gradient. ReLU and max pooling are replaced with smooth layers, because finite
/// differences would cross their non-differentiable points.
fn build_smooth_blocks(input_shape: Shape, width: usize, layers_toml: &str) -> Graph {
    let text = format!("solver.type = 'gradient'\nunits = [{{ layers = [{layers_toml}] }}]");
    let recipe = Recipe::parse("blocks", &text).unwrap();
    let mut original = build_chain(input_shape, &[create_conv(1, 1, width, 1, false)]);
    append_layers(&mut original, &recipe.units[0].layers, width).unwrap();
    let mut graph = Graph::new(input_shape);
    for node in original.nodes() {
        let layer = match node.layer {
            Layer::Activation { .. } => GELU,
            Layer::Pool { window, .. } => Layer::Pool { kind: Pooling::Average, window },
            Layer::BatchNorm { .. } => BATCH_NORM,
            Layer::LayerNorm { .. } => LAYER_NORM,
            layer => layer,
        };
        graph.connect(layer, node.inputs.clone()).unwrap();
    }
    graph
}

/// Returns the mean loss of a fixed batch, and its gradient with respect to each trainable tensor.
fn compute_loss_and_gradients(
    graph: &Graph,
    loss: Loss,
    mode: Mode,
    device: &dyn Device,
) -> (f32, Vec<Vec<f32>>) {
    let (mut lowering, images) = Lowering::new(BATCH_SIZE, graph.input_shape(), Fill::Edge);
    let logits = lowering.lower_chain([graph], images, mode);
    let loss_accumulator = lowering.add_backward_pass(&logits, loss);
    let mut runner = device.load(lowering.program).unwrap();
    let byte_count = BATCH_SIZE * graph.input_shape().value_count();
    let pixels: Vec<u8> = ChaCha8Rng::seed_from_u64(1).random_iter().take(byte_count).collect();
    runner.set_images(Arc::new(pixels)).unwrap();
    let samples = (0..BATCH_SIZE as u32).map(|index| Sample {
        image_index: index,
        label: index % CLASS_COUNT as u32,
        dropout_seed: index,
        ..Sample::default()
    });
    runner.run(&Vec::from_iter(samples), Step::FIRST).unwrap();
    let gradients = Vec::from_iter(lowering.parameters.iter().map(|parameter| {
        let device_gradient = runner.read(parameter.gradient).unwrap();
        let Parametrization::Scaled(factors) = &parameter.parametrization else {
            return device_gradient;
        };
        let pairs = device_gradient.iter().zip(factors.iter().cycle());
        pairs.map(|(gradient, factor)| gradient / factor).collect()
    }));
    (runner.read(loss_accumulator).unwrap()[0] / BATCH_SIZE as f32, gradients)
}

/// Appends a classifier to `graph`, randomizes the weights, and checks both training modes.
fn assert_gradients_match(mut graph: Graph, loss: Loss) {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    graph.push(Layer::Dense { channels: CLASS_COUNT, bias: true }).unwrap();
    for (_, tensor, values) in graph.iter_weights_mut() {
        let range = match tensor.kind {
            ParameterKind::Scale | ParameterKind::LayerScale | ParameterKind::Statistic => 0.5..1.5,
            _ => -0.4..0.4,
        };
        *values = (0..tensor.value_count()).map(|_| rng.random_range(range.clone())).collect();
    }
    for mode in [Mode::Train, Mode::FineTune] {
        compare_with_finite_differences(&graph, loss, mode, &mut rng);
    }
}

/// Checks six random weights of each trainable tensor, on the reference device and on the CPU.
fn compare_with_finite_differences(graph: &Graph, loss: Loss, mode: Mode, rng: &mut ChaCha8Rng) {
    const STEP_SIZE: f32 = 1e-3;
    let cpu = Cpu::new(Some(2), Precision::F32).unwrap();
    let (mean_loss, reference_gradients) =
        compute_loss_and_gradients(graph, loss, mode, &Reference);
    let (_, cpu_gradients) = compute_loss_and_gradients(graph, loss, mode, &cpu);
    // The rounding error of an f32 loss, divided by the step size.
    let rounding_error = 3e-4 * mean_loss.max(2.0) / 2.0;
    for (tensor_index, gradient) in reference_gradients.iter().enumerate() {
        let max_magnitude = gradient.iter().map(|value| value.abs()).fold(0.0, f32::max);
        for weight_index in (0..gradient.len()).sample(rng, 6) {
            let compute_perturbed_loss = |delta: f32| {
                let mut graph = graph.clone();
                let (.., values) = (graph.iter_weights_mut())
                    .filter(|(_, tensor, _)| mode.is_trainable(tensor.kind))
                    .nth(tensor_index)
                    .unwrap();
                values[weight_index] += delta;
                compute_loss_and_gradients(&graph, loss, mode, &Reference).0
            };
            let expected = (compute_perturbed_loss(STEP_SIZE) - compute_perturbed_loss(-STEP_SIZE))
                / (2.0 * STEP_SIZE);
            for actual in [gradient[weight_index], cpu_gradients[tensor_index][weight_index]] {
                assert!(
                    (actual - expected).abs() <= 0.01 * max_magnitude + rounding_error,
                    "{mode:?}, tensor {tensor_index}, weight {weight_index}: expected {expected}, found {actual}"
                );
            }
        }
    }
}

#[test]
fn gradients_match_for_the_layers_of_the_paper() {
    let dense = Layer::Dense { channels: 6, bias: true };
    let first_block = [Layer::Normalize, create_conv(3, 1, 8, 1, false), BATCH_NORM, RELU];
    let second_block =
        [create_conv(3, 1, 9, 1, false), BATCH_NORM, RELU, create_pool(Pooling::Max, 2)];
    let head = [dense, RELU, Layer::Dropout { rate: 0.3 }, dense, RELU];
    let layers = [&first_block[..], &second_block, &head].concat();
    assert_gradients_match(build_chain(Shape::new(4, 4, 3), &layers), CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_strides_groups_and_smooth_activations() {
    let first = [create_conv(5, 2, 6, 1, true), GELU, create_conv(2, 1, 4, 2, true), TANH];
    let second =
        [create_pool(Pooling::Average, 3), create_conv(1, 1, 5, 1, false), BATCH_NORM, SIGMOID];
    assert_gradients_match(
        build_chain(Shape::new(9, 12, 1), &[first, second].concat()),
        CROSS_ENTROPY,
    );
}

#[test]
fn gradients_match_for_layer_orders_that_cannot_be_fused() {
    let first = [BATCH_NORM, create_conv(3, 1, 4, 1, true), BATCH_NORM, GELU];
    let second = [TANH, BATCH_NORM, create_pool(Pooling::Max, 3), BATCH_NORM];
    let dense = Layer::Dense { channels: 5, bias: false };
    let third = [Layer::Normalize, Layer::Dropout { rate: 0.5 }, dense, BATCH_NORM];
    assert_gradients_match(
        build_chain(Shape::new(5, 6, 2), &[first, second, third].concat()),
        CROSS_ENTROPY,
    );
}

#[test]
fn gradients_match_for_values_with_several_consumers() {
    let conv = create_conv(3, 1, 8, 1, false);
    let mut graph = build_chain(Shape::new(5, 4, 3), &[conv, BATCH_NORM, GELU, conv, BATCH_NORM]);
    graph.connect(Layer::Add, vec![2, 3, 5]).unwrap();
    graph.push(GELU).unwrap();
    assert_gradients_match(graph, CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_residual_blocks() {
    let layers = "{ type = 'residual' }, { type = 'residual', channels = 5, stride = 2 }";
    assert_gradients_match(build_smooth_blocks(Shape::new(5, 4, 2), 8, layers), CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_a_resnext_block() {
    let layers = "{ type = 'resnext', inner = 32 }";
    assert_gradients_match(build_smooth_blocks(Shape::new(4, 4, 3), 8, layers), CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_inception_blocks() {
    let custom = "{ type = 'inception', branches = [[], [{ type = 'conv', size = 1 }], []] }";
    let layers = format!("{{ type = 'inception' }}, {custom}, {{ type = 'batch-norm' }}");
    assert_gradients_match(build_smooth_blocks(Shape::new(3, 4, 2), 9, &layers), CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_a_histogram_with_the_hinge_loss() {
    let layers = "{ type = 'histogram', bins = 10 }";
    assert_gradients_match(build_smooth_blocks(Shape::new(4, 4, 3), 6, layers), Loss::Hinge);
}

#[test]
fn gradients_match_for_a_convnext_block() {
    let layers = "{ type = 'layer-norm' }, { type = 'residual', layers = [
        { type = 'depthwise-conv', size = 7, bias = true }, { type = 'layer-norm' },
        { type = 'conv', size = 1, channels = 12, bias = true }, { type = 'gelu' },
        { type = 'conv', size = 1, bias = true }, { type = 'layer-scale' },
    ] }";
    assert_gradients_match(build_smooth_blocks(Shape::new(4, 3, 3), 7, layers), CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_squeeze_and_excitation() {
    let layers = "{ type = 'depthwise-conv', size = 3, stride = 2 }, { type = 'batch-norm' },
        { type = 'gelu' }, { type = 'squeeze-excitation' }, { type = 'batch-norm' }";
    assert_gradients_match(build_smooth_blocks(Shape::new(5, 6, 3), 9, layers), CROSS_ENTROPY);
}

#[test]
fn gradients_match_for_swish_activations_and_unfused_scales() {
    let [silu, hard_swish, hard_sigmoid] =
        [Activation::Silu, Activation::HardSwish, Activation::HardSigmoid]
            .map(|function| Layer::Activation { function });
    // The inputs of the hard activations stay between their non-differentiable points, −3 and 3.
    let first = [LAYER_NORM, create_conv(3, 1, 6, 1, true), TANH, Layer::Scale, hard_swish];
    let second = [hard_sigmoid, Layer::Scale, BATCH_NORM, LAYER_NORM, silu];
    assert_gradients_match(
        build_chain(Shape::new(3, 4, 3), &[first, second].concat()),
        CROSS_ENTROPY,
    );
}
