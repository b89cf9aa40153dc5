//! Generates the random operands of a case.

use std::sync::Arc;

use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::Case;
use crate::*;

pub const ACTIVATIONS: [Option<Activation>; 9] = [
    None,
    Some(Activation::Relu),
    Some(Activation::Gelu),
    Some(Activation::Tanh),
    Some(Activation::Sigmoid),
    Some(Activation::Sqrt),
    Some(Activation::Silu),
    Some(Activation::HardSwish),
    Some(Activation::HardSigmoid),
];

pub struct CaseBuilder {
    pub rng: ChaCha8Rng,
    pub program: Program,
    pub samples: Vec<Sample>,
    pub pixels: Vec<u8>,
    pub seed: u64,
    activations: Vec<(ActivationBuffer, Vec<f32>)>,
}

impl CaseBuilder {
    /// Starts a case with `image_count` samples. For two seeds in three, the batch is partial.
    pub fn new(seed: u64, image_count: usize) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let draw_sample = |_| Sample { dropout_seed: rng.random(), ..Sample::default() };
        let samples = (0..image_count).map(draw_sample).collect();
        let program = Program::new(image_count + seed as usize % 3);
        Self { rng, program, samples, pixels: Vec::new(), activations: Vec::new(), seed }
    }

    pub fn finish(self, description: String) -> Case {
        let Self { program, samples, activations, pixels, seed, .. } = self;
        let name = format!("{description}, {} images (seed {seed})", samples.len());
        Case { name, program, pixels: Arc::new(pixels), samples, activations }
    }

    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.random_range(0..options.len())]
    }

    /// Returns `len` multiples of 1/64. They are exact in bf16, so all devices agree on signs and
    /// ties.
    pub fn draw_values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.rng.random_range(-100..=128) as f32 / 64.0).collect()
    }

    /// Adds a buffer that is randomly constant or variable, since devices may treat these
    /// differently.
    pub fn add_operand(&mut self, len: usize) -> PersistentBuffer {
        let buffer = self.add_variable(len);
        self.program.persistent_buffers[buffer.index].is_constant = self.rng.random();
        buffer
    }

    /// Adds a buffer that is constant if the seed is even.
    pub fn add_weights(&mut self, len: usize) -> PersistentBuffer {
        let buffer = self.add_variable(len);
        self.program.persistent_buffers[buffer.index].is_constant = self.seed.is_multiple_of(2);
        buffer
    }

    pub fn add_variable(&mut self, len: usize) -> PersistentBuffer {
        let values = self.draw_values(len);
        self.program.add_variable(values)
    }

    /// Adds a buffer of NaNs, which the program must overwrite.
    pub fn add_result(&mut self, len: usize) -> PersistentBuffer {
        self.program.add_variable(vec![f32::NAN; len])
    }

    /// Adds a host-visible buffer of random values if `is_input`, or else of NaNs.
    pub fn add_activation(&mut self, shape: Shape, is_input: bool) -> ActivationBuffer {
        let len = self.samples.len() * shape.value_count();
        let values = if is_input { self.draw_values(len) } else { vec![f32::NAN; len] };
        let buffer = self.program.add_host_visible_activation(shape);
        self.activations.push((buffer, values));
        buffer
    }

    /// Adds an input with one of `activations`, and optionally a scale and a shift.
    pub fn add_input(&mut self, shape: Shape, activations: &[Option<Activation>]) -> FusedInput {
        let [scale, shift] =
            [(); 2].map(|()| self.rng.random_bool(0.7).then(|| self.add_operand(shape.channels)));
        let buffer = self.add_activation(shape, true);
        FusedInput { buffer, scale, shift, activation: self.choose(activations) }
    }

    pub fn add_gradient(&mut self, shape: Shape) -> Gradient {
        let has_norm = self.rng.random_bool(0.7);
        let norm = has_norm
            .then(|| (self.add_activation(shape, true), self.add_operand(3 * shape.channels)));
        Gradient { buffer: self.add_activation(shape, true), norm }
    }

    pub fn add_output(&mut self, shape: Shape) -> Output {
        Output { buffer: self.add_activation(shape, false), sums: self.add_optional_sums(shape) }
    }

    pub fn add_gradient_output(&mut self, shape: Shape) -> GradientOutput {
        let accumulate = self.rng.random_bool(0.3);
        let buffer = self.add_activation(shape, accumulate);
        GradientOutput {
            output: Output { buffer, sums: self.add_optional_sums(shape) },
            accumulate,
        }
    }

    /// Returns `None` for up to 4 channels: all their sums may cancel to almost zero, which makes
    /// the relative error meaningless.
    fn add_optional_sums(&mut self, shape: Shape) -> Option<ChannelSums> {
        (shape.channels > 4 && self.rng.random_bool(0.7)).then(|| ChannelSums {
            sum: self.add_result(shape.channels),
            product_sum: self.add_result(shape.channels),
        })
    }

    pub fn draw_shape(&mut self) -> Shape {
        let channel_count = self.draw_channel_count();
        Shape::new(self.rng.random_range(1..14), self.rng.random_range(1..14), channel_count)
    }

    /// Returns a channel count near the boundary of a SIMD vector or a register tile.
    pub fn draw_channel_count(&mut self) -> usize {
        self.choose(&[1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 48, 65])
    }

    /// Returns a random window that fits the padded `input`.
    pub fn draw_window(&mut self, input: Shape) -> Window {
        let [rows, columns] = [input.height, input.width].map(|length| {
            let size = self.rng.random_range(1..=5);
            let [padding_before, padding_after] = [(); 2].map(|()| self.rng.random_range(0..size));
            let size = size.min(length + padding_before + padding_after);
            Axis { size, stride: self.rng.random_range(1..=3), padding_before, padding_after }
        });
        Window { rows, columns }
    }
}
