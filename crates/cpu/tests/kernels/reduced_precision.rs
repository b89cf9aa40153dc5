//! Tests the error bounds and the overflow safety of the int16 and bf16 kernels.

use flcnn_compute::conformance::{WINOGRAD_TRAINING_TOLERANCE, get_tolerance};
use flcnn_compute::*;
use flcnn_cpu::{Cpu, Isa};

use crate::print_uncaptured;

const OUTPUT_CHANNELS: usize = 32;
/// The tolerance of bf16 Winograd if all channels and all weights are equal, so that the rounding
/// errors are correlated and do not cancel.
const CORRELATED_ERROR_TOLERANCE: f32 = 0.2;

#[derive(Clone, Copy, Debug)]
struct Layer {
    input: Shape,
    window: Window,
    is_trainable: bool,
    input_activation: Option<Activation>,
}

/// Returns four frozen layers, which run in int16, followed by the same layers as trainable.
fn list_layers() -> Vec<Layer> {
    let input = Shape::new(6, 6, 256);
    let valid = |size, stride| Window::square(Axis::valid(size, stride));
    let windows = [valid(3, 1), valid(5, 1), Window::global(input), valid(3, 2)];
    let build_layers = |is_trainable| {
        windows.map(|window| Layer { input, window, is_trainable, input_activation: None })
    };
    [false, true].map(build_layers).concat()
}

fn create_devices() -> impl Iterator<Item = Cpu> {
    let available = Isa::ALL.into_iter().filter(|isa| isa.is_available());
    available.map(|isa| Cpu::with_isa(isa, 2, Precision::Auto).unwrap())
}

/// Convolves one image. `get_input` and `get_weight` return the value at each index.
fn convolve(
    device: &dyn Device,
    Layer { input: shape, window, is_trainable, input_activation }: Layer,
    get_input: impl Fn(usize) -> f32,
    get_weight: impl Fn(usize) -> f32,
) -> Vec<f32> {
    let mut program = Program::new(1);
    let input = program.add_host_visible_activation(shape);
    let output = program.add_host_visible_activation(window.output_shape(shape, OUTPUT_CHANNELS));
    let weight_count = window.tap_count() * shape.channels * OUTPUT_CHANNELS;
    let weights = (0..weight_count).map(get_weight).collect();
    let weights =
        if is_trainable { program.add_variable(weights) } else { program.add_constant(weights) };
    let fused_input = FusedInput { activation: input_activation, ..input.into() };
    let convolution = Convolution { input: fused_input, window, groups: 1, weights };
    program.ops.push(Op::Conv { convolution, output: output.into() });
    let mut runner = device.load(program).unwrap();
    let values = Vec::from_iter((0..shape.value_count()).map(get_input));
    runner.write_activations(input, &values).unwrap();
    runner.run(&[Sample::default()], Step::FIRST).unwrap();
    runner.read_activations(output, 1).unwrap()
}

/// Compares `layer` on every device with the reference. `winograd_tolerance` applies only where
/// the layer may run as bf16 Winograd; all other cases get the default tolerance.
fn assert_matches_reference(
    case_name: &str,
    layer: Layer,
    winograd_tolerance: f32,
    get_input: impl Fn(usize) -> f32,
    get_weight: impl Fn(usize) -> f32,
) {
    let expected = convolve(&Reference, layer, &get_input, &get_weight);
    let max_abs = expected.iter().fold(0f32, |max_abs, value| max_abs.max(value.abs()));
    let is_winograd_window = matches!(layer.window.rows, Axis { size: 3 | 5, stride: 1, .. });
    for cpu in create_devices() {
        // AMX runs these ungrouped layers as direct convolutions.
        let is_bf16_winograd =
            cpu.isa() == Isa::Avx512Bf16 && layer.is_trainable && is_winograd_window;
        let tolerance =
            if is_bf16_winograd { winograd_tolerance } else { get_tolerance(Precision::Auto) };
        let max_error = tolerance * max_abs;
        let actual = convolve(&cpu, layer, &get_input, &get_weight);
        for (actual, expected) in actual.iter().zip(&expected) {
            assert!(
                (actual - expected).abs() <= max_error,
                "{case_name}, {layer:?} on {}: expected {expected} ± {max_error}, found {actual}",
                cpu.name()
            );
        }
    }
}

fn assert_all_layers_match(
    case_name: &str,
    get_input: impl Fn(usize) -> f32,
    get_weight: impl Fn(usize) -> f32,
) {
    for layer in list_layers() {
        let tolerance = WINOGRAD_TRAINING_TOLERANCE;
        assert_matches_reference(case_name, layer, tolerance, &get_input, &get_weight);
    }
}

/// Returns a deterministic pseudorandom value for `index`, uniform from −1 to 1.
fn sample_noise(index: usize) -> f32 {
    let hash = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ (hash >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (hash >> 40) as f32 / (1 << 23) as f32 - 1.0
}

#[test]
fn error_is_within_tolerance_at_any_input_magnitude() {
    for magnitude in [0.0, 1e-20, 1.0, 1e25] {
        assert_all_layers_match(
            &format!("noise of magnitude {magnitude}"),
            |index| magnitude * sample_noise(index),
            |index| sample_noise(index + 99_999),
        );
    }
}

#[test]
fn error_is_within_tolerance_for_relu_inputs_at_any_channel_count() {
    let get_input = |index| (0..3).map(|i| sample_noise(3 * index + i)).sum::<f32>().max(0.0);
    let get_weight = |index| sample_noise(index + 999_999);
    for channel_count in [32, 72, 130, 600] {
        for (kernel_size, is_trainable) in [(3, false), (3, true), (5, false), (5, true)] {
            let input = Shape::new(12, 12, channel_count);
            let window = Window::square(Axis::same(kernel_size, 1, 12));
            let layer = Layer { input, window, is_trainable, input_activation: None };
            let tolerance = WINOGRAD_TRAINING_TOLERANCE;
            assert_matches_reference("ReLU output", layer, tolerance, get_input, get_weight);
        }
    }
}

#[test]
fn worst_case_sums_do_not_overflow() {
    // The signs of the input transform's rows with the largest gain. With equal channels and equal
    // weights, all products of a sum then have the same sign.
    let patterns = [[1, 0, -1, 0, 1, 0], [0, -1, -1, 1, 1, 0], [0, 1, -1, -1, 1, 0], [1; 6]];
    for (signs, min) in patterns.into_iter().flat_map(|signs| [(signs, -1), (signs, 0)]) {
        let get_input =
            |index: usize| (signs[index / 256 / 6] * signs[index / 256 % 6]).max(min) as f32 * 3e4;
        // The first taps have larger weights, so that the outputs do not cancel.
        let get_weight = |index| if index < 8 * 256 * OUTPUT_CHANNELS { 1.0 } else { 0.25 };
        let case_name = format!("signs {signs:?} with minimum {min}");
        for layer in list_layers() {
            let tolerance = CORRELATED_ERROR_TOLERANCE;
            assert_matches_reference(&case_name, layer, tolerance, get_input, get_weight);
        }
    }
}

#[test]
fn quantization_preserves_small_channels_with_large_weights() {
    let get_scale = |channel: usize| 10f32.powi(channel as i32 % 8 - 4);
    assert_all_layers_match(
        "unequal channel scales",
        |index| sample_noise(index) * get_scale(index),
        |index| sample_noise(index + 99_999) / get_scale(index / OUTPUT_CHANNELS),
    );
}

#[test]
fn quantization_range_includes_the_minimum_of_a_non_monotonic_activation() {
    // Each channel has values at −12 and at 0, where the activations are almost zero.
    let get_input = |index: usize| match index / 256 {
        0 => -12.0,
        1 => 0.0,
        _ => sample_noise(index) - 1.5,
    };
    let get_weight = |index| sample_noise(index + 99_999);
    let tolerance = get_tolerance(Precision::Auto);
    for activation in [Activation::Gelu, Activation::Silu, Activation::HardSwish] {
        for layer in list_layers().into_iter().filter(|layer| !layer.is_trainable) {
            let layer = Layer { input_activation: Some(activation), ..layer };
            assert_matches_reference("negative inputs", layer, tolerance, get_input, get_weight);
        }
    }
}

#[test]
fn non_finite_input_propagates_to_the_output() {
    for layer in list_layers() {
        for value in [f32::INFINITY, f32::NAN] {
            let get_input = |index| if index == 7 { value } else { sample_noise(index) };
            for cpu in create_devices() {
                let output = convolve(&cpu, layer, get_input, sample_noise);
                assert!(!output[0].is_finite(), "{value}, {layer:?} on {}", cpu.name());
            }
        }
    }
}

#[test]
fn bf16_kernels_are_selected_when_available() {
    for (isa, baseline_isa) in [(Isa::Avx512Bf16, Isa::Avx512), (Isa::Amx, Isa::Avx512Bf16)] {
        let Ok(cpu) = Cpu::with_isa(isa, 1, Precision::Auto) else {
            print_uncaptured(&format!("skipped: this processor lacks {isa}"));
            continue;
        };
        let baseline = Cpu::with_isa(baseline_isa, 1, Precision::Auto).unwrap();
        // On AMX, only the Winograd layer differs from the baseline by more than summation order.
        let layer_count = if isa == Isa::Amx { 1 } else { usize::MAX };
        for layer in list_layers().into_iter().filter(|layer| layer.is_trainable).take(layer_count)
        {
            let [output, baseline_output] =
                [&cpu, &baseline].map(|cpu| convolve(cpu, layer, sample_noise, sample_noise));
            assert_ne!(output, baseline_output, "{layer:?} on {isa}");
        }
    }
}
