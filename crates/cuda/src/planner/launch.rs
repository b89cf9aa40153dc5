//! Packs a kernel's parameters in the layout of the structs in `kernels/`, and records the buffers
//! that the launch accesses.

use std::ffi::CStr;

use flcnn_compute::*;

use super::batch_norm::PartialSums;
use super::{BufferId, CHANNEL_ALIGNMENT, Call, Planner, Task, pad_channel_count};
use crate::ffi::LaunchShape;

/// Must equal `MAX_BLOCK_THREADS` in `activations.cu`.
pub const MAX_BLOCK_THREADS: usize = 256;
/// This many blocks saturate a multiprocessor. Threads loop over any further work, which amortizes
/// their setup.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

/// Where a kernel writes activations or gradients: `Destination` in `activations.cu`.
#[derive(Clone, Copy)]
pub struct Destination {
    pub output: Output,
    /// For a gradient, the input of the forward pass, if the derivative or the sums depend on it.
    pub forward_input: Option<FusedInput>,
    pub accumulate: bool,
    /// If false, the kernel computes only the sums.
    pub stores_values: bool,
}

impl From<Output> for Destination {
    fn from(output: Output) -> Self {
        Self { output, forward_input: None, accumulate: false, stores_values: true }
    }
}

impl From<ActivationBuffer> for Destination {
    fn from(buffer: ActivationBuffer) -> Self {
        Output::from(buffer).into()
    }
}

impl From<(FusedInput, GradientOutput)> for Destination {
    fn from((input, GradientOutput { output, accumulate }): (FusedInput, GradientOutput)) -> Self {
        let reads_input = input.activation.is_some() || output.sums.is_some();
        Self {
            output,
            forward_input: reads_input.then_some(input),
            accumulate,
            stores_values: true,
        }
    }
}

/// Builds one kernel launch. Each method named after a type appends a parameter of that type, and a
/// `submit` method adds the task to the plan.
#[must_use]
pub struct LaunchBuilder<'a, 'b> {
    planner: &'a mut Planner<'b>,
    name: &'static CStr,
    words: Vec<u32>,
    pointers: Vec<(usize, BufferId)>,
    writes: Vec<BufferId>,
}

impl<'b> Planner<'b> {
    /// Starts a launch of the kernel `name`.
    pub fn launch(&mut self, name: &'static CStr) -> LaunchBuilder<'_, 'b> {
        let (words, pointers, writes) = Default::default();
        LaunchBuilder { planner: self, name, words, pointers, writes }
    }

    /// Returns the block count of a grid-stride loop over `value_count` values.
    pub fn count_blocks(&self, value_count: usize) -> usize {
        let max_block_count = BLOCKS_PER_MULTIPROCESSOR * self.gpu.info.multiprocessor_count;
        value_count.div_ceil(MAX_BLOCK_THREADS).min(max_block_count)
    }
}

impl LaunchBuilder<'_, '_> {
    fn word(mut self, word: u32) -> Self {
        self.words.push(word);
        self
    }

    pub fn unsigned(self, value: usize) -> Self {
        self.word(value as u32)
    }

    pub fn signed(self, value: isize) -> Self {
        self.word(value as u32)
    }

    pub fn flag(self, value: bool) -> Self {
        self.word(value.into())
    }

    pub fn float(self, value: f32) -> Self {
        self.word(value.to_bits())
    }

    pub fn divisor(self, value: usize) -> Self {
        let value = value as u64;
        let power_of_two = value.next_power_of_two();
        let multiplier = ((power_of_two - value) << 32) / value + 1;
        self.word(value as u32).word(multiplier as u32).word(power_of_two.ilog2())
    }

    /// Pads to 8 bytes, as C does before a pointer and at the end of a struct that contains one.
    pub fn align(mut self) -> Self {
        self.words.resize(self.words.len().next_multiple_of(2), 0);
        self
    }

    /// Appends the address of `buffer`, or a null pointer for `None`.
    pub fn pointer(mut self, buffer: Option<BufferId>, is_written: bool) -> Self {
        self = self.align();
        self.pointers.extend(buffer.map(|buffer| (self.words.len(), buffer)));
        self.writes.extend(buffer.filter(|_| is_written));
        self.word(0).word(0)
    }

    pub fn const_pointer(self, buffer: impl Into<BufferId>) -> Self {
        self.pointer(Some(buffer.into()), false)
    }

    pub fn mut_pointer(self, buffer: impl Into<BufferId>) -> Self {
        self.pointer(Some(buffer.into()), true)
    }

    pub fn batch_pointer(self) -> Self {
        let buffer = self.planner.plan.batch_buffer;
        self.const_pointer(buffer)
    }

    pub fn optional_tensor(self, buffer: Option<ActivationBuffer>, is_written: bool) -> Self {
        let storage = buffer.map(|buffer| self.planner.get_storage(buffer));
        self.pointer(storage.map(|storage| storage.id), is_written)
            .flag(storage.is_some_and(|storage| storage.is_f32))
            .unsigned(buffer.map_or(0, |buffer| buffer.shape.channels))
    }

    pub fn tensor(self, buffer: ActivationBuffer) -> Self {
        self.optional_tensor(Some(buffer), false)
    }

    pub fn fused_input(self, input: Option<FusedInput>) -> Self {
        // The values of `enum Activation` in `activations.cu`.
        let activation = match input.and_then(|input| input.activation) {
            None => 0,
            Some(Activation::Relu) => 1,
            Some(Activation::Gelu) => 2,
            Some(Activation::Tanh) => 3,
            Some(Activation::Sigmoid) => 4,
            Some(Activation::Sqrt) => 5,
            Some(Activation::Silu) => 6,
            Some(Activation::HardSwish) => 7,
            Some(Activation::HardSigmoid) => 8,
        };
        self.optional_tensor(input.map(|input| input.buffer), false)
            .pointer(input.and_then(|input| input.scale).map(BufferId::from), false)
            .pointer(input.and_then(|input| input.shift).map(BufferId::from), false)
            .word(activation)
            .align()
    }

    pub fn term(self, term: Option<&Term>) -> Self {
        let dropout = term.and_then(|term| term.dropout);
        self.fused_input(term.map(|term| term.input))
            .float(term.map_or(0.0, |term| term.weight))
            .float(dropout.map_or(0.0, |dropout| dropout.rate))
            .word(dropout.map_or(0, |dropout| dropout.salt))
            .align()
    }

    /// Appends the vertical and the horizontal `Axis` of a pool.
    pub fn pool_axes(self, Pool { input, window, .. }: &Pool) -> Self {
        let Shape { height, width, .. } = input.buffer.shape;
        let axes = [(window.rows, height), (window.columns, width)];
        axes.into_iter().fold(self, |launch, (axis, length)| {
            let launch = launch.unsigned(axis.size).unsigned(axis.padding_before).unsigned(length);
            launch.unsigned(axis.output_length(length)).divisor(axis.stride)
        })
    }

    /// Appends `destination` as the last parameter, and submits a launch that covers its pixels.
    /// Each thread computes one vector of [`CHANNEL_ALIGNMENT`] channels.
    pub fn submit_per_pixel(self, destination: impl Into<Destination>) {
        let Destination { output, forward_input, accumulate, stores_values } = destination.into();
        let shape = output.buffer.shape;
        let storage = self.planner.get_storage(output.buffer);
        let row_count = self.planner.program.batch_size * shape.pixel_count();
        let vector_count = pad_channel_count(shape) / CHANNEL_ALIGNMENT;
        let channel_blocks = vector_count.div_ceil(32);
        let block_width = vector_count.div_ceil(channel_blocks);
        let block_height = MAX_BLOCK_THREADS / block_width;
        let max_row_blocks = self.planner.count_blocks(usize::MAX).div_ceil(channel_blocks);
        let block_count = row_count.div_ceil(block_height).min(max_row_blocks);
        let partial_sums = output.sums.map(|sums| {
            let buffer = self.planner.allocate_values(2 * shape.channels * block_count, true);
            self.planner.pending_sums.push(PartialSums { sums, buffer, block_count });
            buffer
        });
        self.batch_pointer()
            .pointer(stores_values.then_some(storage.id), true)
            .flag(storage.is_f32)
            .unsigned(shape.channels)
            .fused_input(forward_input)
            .pointer(partial_sums, true)
            .divisor(shape.pixel_count())
            .divisor(shape.width)
            .unsigned(row_count)
            .flag(accumulate)
            .submit_with_shape([block_count, channel_blocks], [block_width, block_height]);
    }

    /// Submits a kernel that runs a grid-stride loop over `value_count` values.
    pub fn submit_per_value(self, value_count: usize) {
        let block_count = self.planner.count_blocks(value_count);
        self.submit(block_count, MAX_BLOCK_THREADS);
    }

    /// Submits a one-dimensional launch.
    pub fn submit(self, block_count: usize, threads_per_block: usize) {
        self.submit_with_shape([block_count, 1], [threads_per_block, 1]);
    }

    fn submit_with_shape(self, grid_size: [usize; 2], block_size: [usize; 2]) {
        let Self { planner, name, words, pointers, writes } = self;
        let accesses = pointers.iter().map(|&(_, buffer)| buffer).collect();
        let call =
            Call::Kernel { name, shape: LaunchShape { grid_size, block_size }, words, pointers };
        planner.plan.tasks.push(Task { call, accesses, writes });
    }
}
