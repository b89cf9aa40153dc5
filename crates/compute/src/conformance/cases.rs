//! The generators of the cases: each operation together with its backward pass.

use rand::prelude::*;

use super::Case;
use super::builder::{ACTIVATIONS, CaseBuilder};
use crate::*;

type Generator = fn(CaseBuilder) -> Case;

/// Each generator with its number of cases.
const GENERATORS: [(Generator, u64); 18] = [
    (generate_image_loading, 12),
    (generate_convolution, 80),
    (generate_unit_stride_convolution, 60),
    (generate_grouped_convolution, 40),
    (generate_depthwise_convolution, 28),
    (generate_pooled_convolution, 30),
    (generate_dense, 16),
    (generate_pool, 60),
    (generate_weighted_sum, 20),
    (generate_concat, 20),
    (generate_contrast_norm, 10),
    (generate_layer_norm, 16),
    (generate_gate, 16),
    (generate_batch_norm, 4),
    (generate_fusable_batch_norm, 6),
    (generate_loss, 12),
    (generate_update, 36),
    (generate_image_norm, 10),
];

/// Returns a lazy iterator over all cases.
pub fn generate_cases() -> impl Iterator<Item = Case> {
    let random_cases = GENERATORS.into_iter().flat_map(|(generate, case_count)| {
        (0..case_count).map(move |seed| generate(CaseBuilder::new(seed, 1 + seed as usize % 5)))
    });
    random_cases.chain(generate_large_cases())
}

/// Returns one small case per generator, which suffices to detect a broken driver or library.
pub fn generate_smoke_cases() -> impl Iterator<Item = Case> {
    GENERATORS.into_iter().map(|(generate, _)| generate(CaseBuilder::new(1, 2)))
}

/// Returns cases that a device must split into several blocks, in each dimension.
fn generate_large_cases() -> impl Iterator<Item = Case> {
    let same = |size, stride, side| Window::square(Axis::same(size, stride, side));
    let spatial = Shape::new(7, 6, 19);
    let flat = Shape::new(1, 1, 300);
    // The image count, input shape, window and output channel count.
    let convolutions = [
        (2, Shape::new(67, 67, 9), same(3, 1, 67), 12),
        (70, Shape::new(5, 5, 16), same(3, 1, 5), 16),
        (1, Shape::new(8, 8, 130), same(3, 1, 8), 140),
        (2, Shape::new(23, 23, 12), same(5, 1, 23), 20),
        (2, Shape::new(91, 91, 3), Window::square(Axis::valid(5, 2)), 18),
        (3, Shape::new(17, 17, 64), same(3, 2, 17), 96),
        (90, Shape::new(3, 3, 32), same(1, 1, 3), 64),
        (37, spatial, Window::global(spatial), 270),
        (300, flat, Window::global(flat), 70),
        (3, flat, Window::global(flat), 2100),
        (3, Shape::new(7, 7, 90), same(3, 1, 7), 84),
        (33, spatial, Window::global(spatial), 150),
        (3, Shape::new(9, 9, 32), same(3, 1, 9), 300),
        (2, Shape::new(14, 14, 601), same(1, 1, 14), 150),
        (1, Shape::new(7, 7, 70), same(3, 2, 7), 300),
    ];
    let pools =
        [(Shape::new(61, 61, 20), same(5, 2, 61)), (Shape::new(64, 64, 32), same(2, 2, 64))];
    let convolutions = convolutions.into_iter().zip(0..).map(|(parameters, seed)| {
        let (image_count, shape, window, output_channels) = parameters;
        build_convolution(CaseBuilder::new(seed, image_count), shape, window, output_channels, 1)
    });
    let pools = pools.into_iter().flat_map(|(shape, window)| {
        [Pooling::Max, Pooling::Average]
            .map(|kind| build_pool(CaseBuilder::new(0, 2), shape, window, kind))
    });
    let grouped = [1, 2].into_iter().map(move |stride| {
        let shape = Shape::new(24, 24, 48);
        build_convolution(CaseBuilder::new(1, 3), shape, same(3, stride, 24), 48, 12)
    });
    // The seed, which selects constant or variable weights, the input shape and the window.
    let depthwise = [
        (0, Shape::new(29, 29, 24), same(7, 1, 29)),
        (1, Shape::new(33, 33, 20), same(5, 2, 33)),
        (2, Shape::new(5, 5, 296), same(7, 1, 5)),
    ];
    let depthwise = depthwise.into_iter().map(|(seed, shape, window)| {
        build_convolution(CaseBuilder::new(seed, 2), shape, window, shape.channels, shape.channels)
    });
    let channelwise =
        [Shape::new(41, 41, 24), Shape::new(5, 5, 770)].into_iter().flat_map(|shape| {
            [build_layer_norm, build_gate].map(|build| build(CaseBuilder::new(1, 2), shape))
        });
    convolutions.chain(grouped).chain(pools).chain(depthwise).chain(channelwise)
}

fn generate_image_loading(mut case: CaseBuilder) -> Case {
    let shape = Shape { channels: case.choose(&[1, 3, 17]), ..case.draw_shape() };
    case.pixels = (0..4 * shape.value_count()).map(|_| case.rng.random()).collect();
    for sample in &mut case.samples {
        sample.image_index = case.rng.random_range(0..4);
        sample.shift = [(); 2].map(|()| case.rng.random_range(-4..=4));
        sample.flip = case.rng.random();
        sample.cutout = [0..3, 2..6].map(|lengths| [1, case.rng.random_range(lengths) + 1]);
    }
    let fill = case.choose(&[Fill::Edge, Fill::Reflect]);
    let output = case.add_activation(shape, false);
    case.program.ops.push(Op::LoadImages { fill, output });
    case.finish(format!("image loading {shape}"))
}

fn generate_convolution(mut case: CaseBuilder) -> Case {
    let groups = case.choose(&[1, 1, 1, 2, 3]);
    let mut shape = case.draw_shape();
    shape.channels = shape.channels.next_multiple_of(groups);
    let window = case.draw_window(shape);
    let output_channels = case.draw_channel_count().next_multiple_of(groups);
    build_convolution(case, shape, window, output_channels, groups)
}

/// Covers the square kernels of stride 1 that have fast algorithms, with any padding.
fn generate_unit_stride_convolution(mut case: CaseBuilder) -> Case {
    let size = case.choose(&[3, 3, 5]);
    let groups = case.choose(&[1, 1, 1, 2]);
    let [rows, columns] = [(); 2].map(|()| {
        let [padding_before, padding_after] = [(); 2].map(|()| case.rng.random_range(0..size));
        Axis { size, stride: 1, padding_before, padding_after }
    });
    let [input_channels, output_channels] =
        [(); 2].map(|()| case.draw_channel_count().max(8).next_multiple_of(groups));
    let [height, width] = [(); 2].map(|()| case.rng.random_range(size..12));
    let shape = Shape::new(height, width, input_channels);
    build_convolution(case, shape, Window { rows, columns }, output_channels, groups)
}

/// Covers groups that fill whole SIMD vectors, singly or several together, and groups that do not.
fn generate_grouped_convolution(mut case: CaseBuilder) -> Case {
    let [groups, inputs_per_group, outputs_per_group] =
        case.choose(&[[8, 4, 4], [12, 4, 8], [32, 1, 1], [3, 32, 16], [4, 24, 8], [10, 4, 4]]);
    let side = case.choose(&[4, 7, 8]);
    let shape = Shape::new(side, side + 1, groups * inputs_per_group);
    let windows = [Window::square(Axis::same(3, 1, side)), case.draw_window(shape)];
    let window = case.choose(&windows);
    build_convolution(case, shape, window, groups * outputs_per_group, groups)
}

/// Covers each kernel size and stride of the pretrained backbones with constant and with variable
/// weights, and the 1×1 kernel with which a per-channel scale is trained.
fn generate_depthwise_convolution(mut case: CaseBuilder) -> Case {
    const SIZES_AND_STRIDES: [(usize, usize); 7] =
        [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2), (1, 1)];
    let (size, stride) = SIZES_AND_STRIDES[case.seed as usize % SIZES_AND_STRIDES.len()];
    let channels = case.choose(&[7, 16, 17, 24, 40, 48, 72]);
    let shape = Shape { channels, ..case.draw_shape() };
    let padding = size / 2;
    let symmetric = Axis { size, stride, padding_before: padding, padding_after: padding };
    let [rows, columns] =
        [shape.height, shape.width].map(|length| Axis::same(size, stride, length));
    let window = case.choose(&[Window::square(symmetric), Window { rows, columns }]);
    build_convolution(case, shape, window, channels, channels)
}

/// Covers a convolution output that only a max pool reads, so that a device may fuse the two.
fn generate_pooled_convolution(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    let shape = Shape::new(shape.height + 3, shape.width + 3, shape.channels.max(8));
    let size = case.choose(&[3, 3, 5]);
    // Devices compute wide outputs in several channel blocks.
    let output_channels = case.draw_channel_count().max(8) + case.choose(&[0, 0, 0, 250]);
    let window = Window::square(Axis::same(size, 1, size));
    let input = case.add_input(shape, &ACTIVATIONS);
    let weights = case.add_operand(window.tap_count() * shape.channels * output_channels);
    let buffer = case.program.add_activation(window.output_shape(shape, output_channels));
    let convolution = Convolution { input, window, groups: 1, weights };
    let input = FusedInput { buffer, ..case.add_input(buffer.shape, &ACTIVATIONS[..3]) };
    let pool = Pool { input, window: Window::square(Axis::valid(2, 2)), kind: Pooling::Max };
    let pooled =
        case.add_activation(pool.window.output_shape(buffer.shape, output_channels), false);
    case.program.ops.extend([
        Op::Conv { convolution, output: buffer.into() },
        Op::Pool { pool, output: pooled.into() },
    ]);
    case.finish(format!("pooled {size}×{size} convolution of {shape} to {output_channels}"))
}

fn generate_dense(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    let output_channels = case.draw_channel_count();
    build_convolution(case, shape, Window::global(shape), output_channels, 1)
}

fn build_convolution(
    mut case: CaseBuilder,
    input_shape: Shape,
    window: Window,
    output_channels: usize,
    groups: usize,
) -> Case {
    let output_shape = window.output_shape(input_shape, output_channels);
    let weights =
        case.add_weights(window.tap_count() * input_shape.channels / groups * output_channels);
    let input = case.add_input(input_shape, &ACTIVATIONS);
    let convolution = Convolution { input, window, groups, weights };
    let output = case.add_output(output_shape);
    let gradient = case.add_gradient(output_shape);
    case.program.ops.push(Op::Conv { convolution, output });
    for input_gradient in [Some(case.add_gradient_output(input_shape)), None] {
        let weight_gradient = case.add_result(weights.len);
        let op = Op::ConvBackward { convolution, gradient, weight_gradient, input_gradient };
        case.program.ops.push(op);
    }
    case.finish(format!("convolution {input_shape} to {output_shape}, {groups} groups, {window:?}"))
}

fn generate_pool(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    let two_by_two = Window::square(Axis::same(2, 2, 2));
    let mut windows = vec![Window::global(shape), case.draw_window(shape), case.draw_window(shape)];
    windows.extend((shape.height > 1 && shape.width > 1).then_some(two_by_two));
    let window = case.choose(&windows);
    let kind = case.choose(&[Pooling::Max, Pooling::Average]);
    build_pool(case, shape, window, kind)
}

fn build_pool(mut case: CaseBuilder, input_shape: Shape, window: Window, kind: Pooling) -> Case {
    // Where a smooth activation saturates, rounding would determine the argmax.
    let activations = if kind == Pooling::Max { &ACTIVATIONS[..2] } else { &ACTIVATIONS[..] };
    let pool = Pool { input: case.add_input(input_shape, activations), window, kind };
    let output_shape = window.output_shape(input_shape, input_shape.channels);
    let output = case.add_output(output_shape);
    let gradient = case.add_gradient(output_shape);
    let input_gradient = case.add_gradient_output(input_shape);
    let ops = [Op::Pool { pool, output }, Op::PoolBackward { pool, gradient, input_gradient }];
    case.program.ops.extend(ops);
    case.finish(format!("{kind:?} pooling {input_shape}, {window:?}"))
}

fn generate_weighted_sum(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    let terms = Vec::from_iter((0..case.choose(&[1, 2, 3])).map(|salt| Term {
        input: case.add_input(shape, &ACTIVATIONS),
        weight: case.choose(&[1.0, -0.5]),
        dropout: case.choose(&[None, Some(Dropout { rate: 0.3, salt })]),
    }));
    let output = case.add_output(shape);
    let gradient = case.add_gradient(shape);
    let input_gradient = case.add_gradient_output(shape);
    case.program.ops.push(Op::WeightedSumBackward { term: terms[0], gradient, input_gradient });
    case.program.ops.push(Op::WeightedSum { terms, output });
    case.finish(format!("weighted sum {shape}"))
}

fn generate_concat(mut case: CaseBuilder) -> Case {
    let mut shape = Shape { channels: 0, ..case.draw_shape() };
    let mut inputs = Vec::new();
    for _ in 0..case.choose(&[1, 2, 4, 6]) {
        let channels = case.draw_channel_count();
        inputs.push((shape.channels, case.add_input(Shape { channels, ..shape }, &ACTIVATIONS)));
        shape.channels += channels;
    }
    let output = case.add_output(shape);
    let gradient = case.add_gradient(shape);
    for &(channel_offset, input) in &inputs {
        let input_gradient = case.add_gradient_output(input.buffer.shape);
        case.program.ops.push(Op::ConcatBackward {
            input,
            channel_offset,
            gradient,
            input_gradient,
        });
    }
    let inputs = inputs.into_iter().map(|(_, input)| input).collect();
    case.program.ops.push(Op::Concat { inputs, output });
    case.finish(format!("concatenation to {shape}"))
}

fn generate_image_norm(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    let input = case.add_input(shape, &ACTIVATIONS);
    let output = case.add_output(shape);
    case.program.ops.push(Op::ImageNorm { input, epsilon: 0.2, output });
    case.finish(format!("image normalization {shape}"))
}

fn generate_contrast_norm(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    let input = case.add_input(shape, &ACTIVATIONS);
    let output = case.add_output(shape);
    case.program.ops.push(Op::ContrastNorm { input, epsilon: 0.2, output });
    case.finish(format!("contrast normalization {shape}"))
}

fn generate_layer_norm(mut case: CaseBuilder) -> Case {
    // With very few channels the gradient cancels to almost zero, so its relative error is large.
    let shape = Shape { channels: case.draw_channel_count().max(7), ..case.draw_shape() };
    build_layer_norm(case, shape)
}

fn build_layer_norm(mut case: CaseBuilder, shape: Shape) -> Case {
    let input = case.add_input(shape, &ACTIVATIONS);
    let epsilon = case.choose(&[1e-6, 0.1]);
    let output = case.add_output(shape);
    let gradient = case.add_gradient(shape);
    let input_gradient = case.add_gradient_output(shape);
    case.program.ops.extend([
        Op::LayerNorm { input, epsilon, output },
        Op::LayerNormBackward { input, epsilon, gradient, input_gradient },
    ]);
    case.finish(format!("layer norm {shape}, epsilon {epsilon}"))
}

fn generate_gate(mut case: CaseBuilder) -> Case {
    let shape = case.draw_shape();
    build_gate(case, shape)
}

fn build_gate(mut case: CaseBuilder, shape: Shape) -> Case {
    let input = case.add_input(shape, &ACTIVATIONS);
    let gate = case.add_input(Shape::new(1, 1, shape.channels), &ACTIVATIONS);
    let output = case.add_output(shape);
    let gradient = case.add_gradient(shape);
    case.program.ops.push(Op::Gate { input, gate, output });
    for (operand, buffer) in [(GateOperand::Input, input.buffer), (GateOperand::Gate, gate.buffer)]
    {
        let input_gradient = case.add_gradient_output(buffer.shape);
        case.program.ops.push(Op::GateBackward { input, gate, operand, gradient, input_gradient });
    }
    case.finish(format!("gate {shape}"))
}

fn generate_batch_norm(mut case: CaseBuilder) -> Case {
    let channel_count = case.draw_channel_count();
    let sums_of_squares = case.draw_values(channel_count).iter().map(|value| 5.0 + value).collect();
    let sum = case.add_operand(channel_count);
    let sums = ChannelSums { sum, product_sum: case.program.add_constant(sums_of_squares) };
    let [gamma, beta, sum, product_sum] = [(); 4].map(|()| case.add_operand(channel_count));
    let norm = BatchNorm { sums, pixel_count: 6, gamma, beta, epsilon: 1e-3 };
    let ops = build_batch_norm_ops(&mut case, norm, ChannelSums { sum, product_sum });
    case.program.ops.extend(ops);
    case.finish(format!("batch norm of {channel_count} channels"))
}

/// Covers a batch norm directly after the operations that compute its sums, which a device may
/// fuse.
fn generate_fusable_batch_norm(mut case: CaseBuilder) -> Case {
    let shape = Shape::new(9, 8, case.draw_channel_count().max(7));
    let [sums, gradient_sums] = [(); 2].map(|()| case.program.add_channel_sums(shape.channels));
    let [gamma, beta] = [(); 2].map(|()| case.add_operand(shape.channels));
    let norm = BatchNorm { sums, pixel_count: shape.pixel_count(), gamma, beta, epsilon: 1e-3 };
    let [forward, backward] = build_batch_norm_ops(&mut case, norm, gradient_sums);
    let [x, dy, y, dx] =
        [true, true, false, false].map(|is_input| case.add_activation(shape, is_input));
    let term = Term { input: x.into(), weight: 1.0, dropout: None };
    let gradient = Gradient { buffer: dy, norm: None };
    let output = Output { buffer: dx, sums: Some(gradient_sums) };
    let input_gradient = GradientOutput { output, accumulate: false };
    case.program.ops.extend([
        Op::WeightedSum { terms: vec![term], output: Output { buffer: y, sums: Some(sums) } },
        forward,
        Op::WeightedSumBackward { term, gradient, input_gradient },
        backward,
    ]);
    case.finish(format!("batch norm of {shape}"))
}

/// Returns the forward and backward operations of `norm`, whose gradient has the given `sums`.
fn build_batch_norm_ops(case: &mut CaseBuilder, norm: BatchNorm, sums: ChannelSums) -> [Op; 2] {
    let [scale, shift, gamma_gradient, coefficients] =
        [1, 1, 1, 3].map(|row_count| case.add_result(row_count * norm.gamma.len));
    [
        Op::BatchNorm { norm, scale, shift },
        Op::BatchNormBackward { norm, sums, gamma_gradient, coefficients },
    ]
}

fn generate_loss(mut case: CaseBuilder) -> Case {
    let shape = Shape::new(1, 1, case.draw_channel_count());
    for sample in &mut case.samples {
        sample.label = case.rng.random_range(0..shape.channels as u32);
    }
    let logits = case.add_input(shape, &[None]);
    let input_gradient = case.add_gradient_output(shape);
    let [unsmoothed, smoothed] = [0.0, 0.2].map(|smoothing| Loss::CrossEntropy { smoothing });
    let loss = case.choose(&[unsmoothed, smoothed, Loss::Hinge]);
    let accumulator = case.program.add_zeros(2);
    case.program.ops.push(Op::Loss { logits, loss, accumulator, input_gradient });
    case.finish(format!("{loss:?} of {} classes", shape.channels))
}

fn generate_update(mut case: CaseBuilder) -> Case {
    let row_count = case.choose(&[1, 9, 27, 144, 600]);
    let column_count = case.draw_channel_count();
    let [weights, gradient, velocity] =
        [(); 3].map(|()| case.add_variable(row_count * column_count));
    let second_moment = case.program.add_zeros(weights.len);
    let weight_decay = case.choose(&[0.0, 0.1]);
    let flag = case.rng.random();
    let iteration_count = case.choose(&[1, 3, 3, 5]);
    let optimizer = case.choose(&[
        OptimizerKind::Sgd { weight_decay, nesterov: flag },
        OptimizerKind::Adam {
            second_moment,
            beta2: 0.99,
            epsilon: 0.01,
            epsilon_before_correction: flag,
            weight_decay,
        },
        OptimizerKind::Muon { column_count, iteration_count },
    ]);
    let update =
        Update { weights, gradient, velocity, momentum: 0.8, learning_rate: 0.3, optimizer };
    case.program.ops.push(Op::Update(update));
    case.finish(format!("{optimizer:?} on {row_count}×{column_count}"))
}
