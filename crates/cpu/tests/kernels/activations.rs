//! Tests the vectorized activations over a wider range of inputs than the conformance cases draw.

use flcnn_compute::*;
use flcnn_cpu::{Cpu, Isa};

/// The maximum error, relative to the larger of 1 and the expected magnitude.
const TOLERANCE: f32 = 2e-6;

/// Returns the values and the derivatives of `activation` at `inputs`.
fn evaluate_activation(
    device: &dyn Device,
    activation: Activation,
    inputs: &[f32],
) -> [Vec<f32>; 2] {
    let mut program = Program::new(1);
    let shape = Shape::new(1, 1, inputs.len());
    let [x, y, dy, dx] = [(); 4].map(|()| program.add_host_visible_activation(shape));
    let input = FusedInput { activation: Some(activation), ..x.into() };
    let term = Term { input, weight: 1.0, dropout: None };
    let gradient = Gradient { buffer: dy, norm: None };
    let input_gradient = GradientOutput { output: dx.into(), accumulate: false };
    program.ops.extend([
        Op::WeightedSum { terms: vec![term], output: y.into() },
        Op::WeightedSumBackward { term, gradient, input_gradient },
    ]);
    let mut runner = device.load(program).unwrap();
    runner.write_activations(x, inputs).unwrap();
    runner.write_activations(dy, &vec![1.0; inputs.len()]).unwrap();
    runner.run(&[Sample::default()], Step::FIRST).unwrap();
    [y, dx].map(|buffer| runner.read_activations(buffer, 1).unwrap())
}

#[test]
fn values_and_derivatives_match_the_reference_including_at_breakpoints() {
    use Activation::*;
    let grid = (-1280..=1280).map(|index| index as f32 / 64.0);
    let inputs = Vec::from_iter(grid.chain([-1e10, -100.0, 100.0, 1e10]));
    for isa in Isa::ALL.into_iter().filter(|isa| isa.is_available()) {
        let cpu = Cpu::with_isa(isa, 1, Precision::F32).unwrap();
        for activation in [Gelu, Silu, HardSwish, HardSigmoid] {
            let expected = evaluate_activation(&Reference, activation, &inputs).concat();
            let actual = evaluate_activation(&cpu, activation, &inputs).concat();
            for (z, (actual, expected)) in inputs.iter().cycle().zip(actual.iter().zip(expected)) {
                assert!(
                    (actual - expected).abs() <= TOLERANCE * expected.abs().max(1.0),
                    "{activation:?} at {z} on {isa}: expected {expected}, found {actual}"
                );
            }
        }
    }
}
