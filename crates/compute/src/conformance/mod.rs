//! The tests that every device must pass: each operation, on random shapes and edge cases, must
//! match the [`Reference`].

mod builder;
mod cases;
mod matrix_cases;

use crate::{
    ActivationBuffer, Axis, Device, DeviceError, Op, PersistentBuffer, Pixels, Precision, Program,
    Reference, Sample, Step, Window,
};

pub use cases::{generate_cases, generate_smoke_cases};
pub use matrix_cases::{MatrixCase, generate_matrix_cases};

/// Returns the maximum error of a result, relative to the result's largest magnitude.
///
/// For [`Precision::F32`] the bound covers Winograd's transforms. For [`Precision::Auto`] it covers
/// rounding both operands of each product, and the stored result, to 16 bits.
pub fn get_tolerance(precision: Precision) -> f32 {
    match precision {
        Precision::F32 => 5e-5,
        Precision::Auto => 1.2e-2,
    }
}

/// The tolerance for a trainable 3×3 or 5×5 convolution on a device whose
/// [`rounds_winograd_training`](Device::rounds_winograd_training) is true. Winograd's transforms
/// amplify the rounding errors.
pub const WINOGRAD_TRAINING_TOLERANCE: f32 = 5e-2;

/// The name and the values of each output buffer of a case.
type NamedOutputs = Vec<(String, Vec<f32>)>;

/// One small program with its inputs.
pub struct Case {
    /// The description of the operations and the seed.
    pub name: String,
    program: Program,
    pixels: Pixels,
    samples: Vec<Sample>,
    /// The initial values of all host-visible activation buffers. Outputs start as NaN.
    activations: Vec<(ActivationBuffer, Vec<f32>)>,
}

/// A case with its outputs on the [`Reference`].
pub struct ReferenceResults {
    case: Case,
    outputs: NamedOutputs,
}

impl Case {
    /// Runs the case on the [`Reference`]. The result can be compared with any number of devices.
    pub fn run_reference(self) -> ReferenceResults {
        let outputs = self.run(&Reference).expect("the reference cannot fail");
        ReferenceResults { case: self, outputs }
    }

    /// Whether the program trains a convolution that is eligible for Winograd's algorithm.
    fn trains_winograd_convolution(&self) -> bool {
        let is_eligible_axis = |axis: Axis| axis.stride == 1 && matches!(axis.size, 3 | 5);
        let is_eligible =
            |window: Window| is_eligible_axis(window.rows) && is_eligible_axis(window.columns);
        self.program.ops.iter().any(|op| match op {
            Op::Conv { convolution, .. } => {
                is_eligible(convolution.window)
                    && !self.program.persistent_buffers[convolution.weights.index].is_constant
            }
            Op::ConvBackward { convolution, .. } => is_eligible(convolution.window),
            _ => false,
        })
    }

    /// Runs the program twice on `device`, to expose state that leaks from the first run.
    fn run(&self, device: &dyn Device) -> Result<NamedOutputs, DeviceError> {
        let mut runner = device.load(self.program.clone())?;
        runner.set_images(self.pixels.clone())?;
        for update_count in [1, 2] {
            for (buffer, values) in &self.activations {
                runner.write_activations(*buffer, values)?;
            }
            runner.run(&self.samples, Step { update_count, learning_rate_factor: 0.75 })?;
        }
        let mut outputs = Vec::new();
        for (buffer, _) in &self.activations {
            let values = runner.read_activations(*buffer, self.samples.len())?;
            outputs.push((format!("activation buffer {}", buffer.index), values));
        }
        for (index, init) in self.program.persistent_buffers.iter().enumerate() {
            if !init.is_constant {
                let values = runner.read(PersistentBuffer { index, len: init.values.len() })?;
                outputs.push((format!("persistent buffer {index}"), values));
            }
        }
        Ok(outputs)
    }
}

impl ReferenceResults {
    /// Runs the case on `device`. Returns the largest error as a fraction of the tolerance, or a
    /// message that names the first output outside the tolerance.
    pub fn check_device(&self, device: &dyn Device, precision: Precision) -> Result<f32, String> {
        let rounds_winograd = precision == Precision::Auto
            && device.rounds_winograd_training()
            && self.case.trains_winograd_convolution();
        let tolerance =
            if rounds_winograd { WINOGRAD_TRAINING_TOLERANCE } else { get_tolerance(precision) };
        let actual = self.case.run(device).map_err(|error| error.to_string());
        actual
            .and_then(|actual| compare_outputs(&self.outputs, &actual, tolerance))
            .map_err(|message| format!("{} on {}: {message}", self.case.name, device.name()))
    }
}

/// Returns the largest relative error as a fraction of `tolerance`, or a message if it exceeds 1.
fn compare_outputs(
    expected: &NamedOutputs,
    actual: &NamedOutputs,
    tolerance: f32,
) -> Result<f32, String> {
    let mut max_error = 0f32;
    for ((name, expected), (_, actual)) in expected.iter().zip(actual) {
        let error = compute_relative_error(expected, actual);
        if error > tolerance {
            return Err(format!(
                "{name} has relative error {error:e}, expected at most {tolerance:e}"
            ));
        }
        max_error = max_error.max(error);
    }
    Ok(max_error / tolerance)
}

/// Returns the largest absolute error divided by the largest magnitude in `expected`, or infinity
/// if the lengths differ or any value is NaN.
fn compute_relative_error(expected: &[f32], actual: &[f32]) -> f32 {
    let errors = expected.iter().zip(actual).map(|(expected, actual)| (expected - actual).abs());
    if expected.len() != actual.len() || errors.clone().any(f32::is_nan) {
        return f32::INFINITY;
    }
    let max_magnitude = expected.iter().fold(f32::MIN_POSITIVE, |max, value| max.max(value.abs()));
    errors.fold(0.0, f32::max) / max_magnitude
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_error_is_infinite_for_nan_or_length_mismatch() {
        assert_eq!(compute_relative_error(&[4.0, 1.0], &[4.0, 2.0]), 0.25);
        assert_eq!(compute_relative_error(&[1.0, 1.0], &[f32::NAN, 1.0]), f32::INFINITY);
        assert_eq!(compute_relative_error(&[f32::NAN], &[f32::NAN]), f32::INFINITY);
        assert_eq!(compute_relative_error(&[1.0, 1.0], &[1.0]), f32::INFINITY);
    }

    #[test]
    fn winograd_tolerance_is_not_granted_to_a_device_that_does_not_round() {
        let case = generate_smoke_cases().find(Case::trains_winograd_convolution).unwrap();
        let mut results = case.run_reference();
        assert_eq!(results.check_device(&Reference, Precision::Auto), Ok(0.0));
        results.outputs[0].1.iter_mut().for_each(|value| *value *= 1.03);
        let message = results.check_device(&Reference, Precision::Auto).unwrap_err();
        assert!(message.ends_with("expected at most 1.2e-2"), "{message}");
    }
}
