//! Translates a program into tasks: kernel launches, cuDNN convolutions and cuBLAS GEMMs.

mod batch_norm;
mod convolution;
mod dependencies;
mod launch;
mod layers;
mod optimizers;

use std::ffi::CStr;
use std::ops::Range;

use flcnn_compute::*;

use crate::ffi::{Address, ConvGeometry, ConvPass, Gemm, Gpu, LaunchShape, Queue, Result};
pub use dependencies::compute_dependencies;

/// The fastest cuDNN and cuBLAS kernels require a multiple of this channel count.
const CHANNEL_ALIGNMENT: usize = 8;
/// The alignment that cuDNN and cuBLAS require of every buffer.
const BUFFER_ALIGNMENT_BYTES: usize = 256;
/// Kernels index values with 31 bits.
const MAX_BUFFER_LEN: usize = i32::MAX as usize;

/// The size of `Batch` in `activations.cu`, in 32-bit words.
pub const BATCH_WORDS: usize = 6;
/// The size of `Sample` in `activations.cu`, in 32-bit words.
pub const SAMPLE_WORDS: usize = 10;

/// The index of a buffer in the arena. The program's persistent buffers have the first indices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BufferId(pub usize);

impl From<PersistentBuffer> for BufferId {
    fn from(buffer: PersistentBuffer) -> Self {
        Self(buffer.index)
    }
}

/// The arena buffer and the element type, f32 or bf16, of an [`ActivationBuffer`].
#[derive(Clone, Copy)]
pub struct ActivationStorage {
    pub id: BufferId,
    pub is_f32: bool,
}

pub struct Task {
    call: Call,
    /// The buffers that the task reads or writes.
    accesses: Vec<BufferId>,
    writes: Vec<BufferId>,
}

enum Call {
    /// `words` are the packed parameters. Each of `pointers` is the index of the first of two words
    /// that receive the address of a buffer.
    Kernel {
        name: &'static CStr,
        shape: LaunchShape,
        words: Vec<u32>,
        pointers: Vec<(usize, BufferId)>,
    },
    Convolution(ConvGeometry, ConvPass, [BufferId; 4]),
    Gemm(Gemm, [BufferId; 4]),
}

impl Task {
    pub fn enqueue(
        &self,
        queue: &mut Queue,
        get_address: impl Fn(BufferId) -> Address,
    ) -> Result<()> {
        match &self.call {
            Call::Kernel { name, shape, words, pointers } => {
                let mut words = words.clone();
                for &(index, buffer) in pointers {
                    words[index..][..2]
                        .copy_from_slice(bytemuck::cast_slice(&[get_address(buffer)]));
                }
                queue.kernels.launch(&queue.stream, name, *shape, &words)
            }
            Call::Convolution(geometry, pass, buffers) => {
                queue.cudnn.run_convolution(*geometry, *pass, buffers.map(get_address))
            }
            Call::Gemm(gemm, buffers) => queue.cublas.run_gemm(gemm, buffers.map(get_address)),
        }
    }
}

/// The tasks and buffers of one program.
#[derive(Default)]
pub struct LaunchPlan {
    /// The tasks that run once, when the program is loaded.
    pub setup_tasks: Vec<Task>,
    /// The tasks that run for each batch.
    pub tasks: Vec<Task>,
    /// The ranges of `tasks` between host synchronizations.
    pub segments: Vec<Range<usize>>,
    /// The buffer that contains the samples and the step.
    pub batch_buffer: BufferId,
    /// The program's activation buffers, followed by the planner's temporary ones.
    pub activations: Vec<ActivationStorage>,
    buffer_sizes: Vec<usize>,
    /// The indices of the buffers whose values persist across batches. They start as zeros.
    pinned_indices: Vec<usize>,
}

impl LaunchPlan {
    /// Plans `program`. If `is_f32`, no buffer is bf16.
    pub fn new(program: &Program, gpu: &Gpu, is_f32: bool) -> Result<Self> {
        let mut planner = Planner::new(program, gpu, is_f32);
        program.ops.iter().try_for_each(|op| planner.plan_op(op))?;
        planner.end_segment();
        planner.validate_buffer_sizes()?;
        Ok(planner.plan)
    }

    /// Lays out all buffers in one arena. Tasks that reuse memory cannot run concurrently, so
    /// memory is reused only if separate buffers would exceed `max_bytes_without_reuse`.
    pub fn plan_arena(&self, max_bytes_without_reuse: usize) -> ArenaLayout {
        let sizes = &self.buffer_sizes;
        if sizes.iter().sum::<usize>() <= max_bytes_without_reuse {
            let append = |end: &mut usize, size| Some(std::mem::replace(end, *end + size)..*end);
            return ArenaLayout { ranges: sizes.iter().copied().scan(0, append).collect() };
        }
        let list_indices = |task: &Task| task.accesses.iter().map(|buffer| buffer.0).collect();
        let accesses = Vec::from_iter(self.tasks.iter().map(list_indices));
        ArenaLayout::plan(sizes, &accesses, &self.pinned_indices, BufferReuse::AnySize)
    }
}

/// Returns the number of stored values per pixel of `shape`, including padding.
pub fn pad_channel_count(shape: Shape) -> usize {
    shape.channels.next_multiple_of(CHANNEL_ALIGNMENT)
}

struct Planner<'a> {
    program: &'a Program,
    gpu: &'a Gpu,
    is_f32: bool,
    plan: LaunchPlan,
    /// The value count of the largest buffer.
    max_buffer_len: usize,
    cache: IntermediateCache,
    /// The channel sums that no task has reduced yet.
    pending_sums: Vec<batch_norm::PartialSums>,
}

/// Intermediate results that a backward pass, or another reader of the same input, can reuse.
#[derive(Default)]
struct IntermediateCache {
    inputs: Vec<(FusedInput, ActivationBuffer)>,
    padded_inputs: Vec<((ActivationBuffer, Window), ActivationBuffer)>,
    gradients: Vec<(Gradient, ActivationBuffer)>,
    packed_weights: Vec<(PersistentBuffer, BufferId)>,
    pool_argmaxes: Vec<(Pool, ActivationBuffer)>,
}

impl<'a> Planner<'a> {
    fn new(program: &'a Program, gpu: &'a Gpu, is_f32: bool) -> Self {
        let (plan, cache, pending_sums) = Default::default();
        let mut planner =
            Self { program, gpu, is_f32, plan, max_buffer_len: 0, cache, pending_sums };
        for buffer in &program.persistent_buffers {
            planner.allocate_pinned(buffer.values.len(), true);
        }
        planner.plan.batch_buffer =
            planner.allocate_pinned(BATCH_WORDS + program.batch_size * SAMPLE_WORDS, true);
        let dense_outputs = Vec::from_iter(program.ops.iter().filter_map(|op| match op {
            Op::Conv { convolution, output } => {
                convolution::is_dense(convolution).then_some(output.buffer)
            }
            _ => None,
        }));
        for &buffer in &program.activations {
            let is_host_visible = program.host_visible.contains(&buffer);
            // Logits are small, and rounding them to bf16 would create ties.
            let requires_f32 = buffer.shape.pixel_count() == 1
                && (is_host_visible || dense_outputs.contains(&buffer));
            planner.allocate_activation(buffer.shape, is_f32 || requires_f32);
            let BufferId(index) = planner.get_storage(buffer).id;
            planner.plan.pinned_indices.extend(is_host_visible.then_some(index));
        }
        planner
    }

    fn plan_op(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::LoadImages { fill, output } => {
                self.launch(c"load_images").flag(*fill == Fill::Reflect).submit_per_pixel(*output)
            }
            Op::Conv { convolution, output } => self.plan_conv(convolution, *output)?,
            Op::ConvBackward { convolution, gradient, weight_gradient, input_gradient } => {
                self.plan_conv_backward(convolution, gradient, *weight_gradient, *input_gradient)?
            }
            Op::Pool { pool, output } => self.plan_pool(pool, *output),
            Op::PoolBackward { pool, gradient, input_gradient } => {
                self.plan_pool_backward(pool, gradient, *input_gradient)
            }
            Op::WeightedSum { terms, output } => self.plan_weighted_sum(terms, (*output).into()),
            Op::WeightedSumBackward { term, gradient, input_gradient } => {
                let input = self.materialize_gradient(gradient).into();
                let destination = (term.input, *input_gradient).into();
                self.plan_weighted_sum(&[Term { input, ..*term }], destination)
            }
            Op::Concat { inputs, output } => self.plan_concat(inputs, *output),
            Op::ConcatBackward { input, channel_offset, gradient, input_gradient } => {
                let region = (self.materialize_gradient(gradient), -(*channel_offset as isize));
                self.copy_regions(&[region], [0, 0], (*input, *input_gradient).into())
            }
            Op::ContrastNorm { input, epsilon, output } => {
                let input = self.materialize_input(input);
                self.launch(c"contrast_norm")
                    .tensor(input)
                    .float(*epsilon)
                    .submit_per_pixel(*output)
            }
            Op::ImageNorm { input, epsilon, output } => {
                self.plan_image_norm(input, *epsilon, *output)
            }
            Op::LayerNorm { input, epsilon, output } => {
                self.plan_layer_norm(input, *epsilon, None, (*output).into())
            }
            Op::LayerNormBackward { input, epsilon, gradient, input_gradient } => {
                let destination = (*input, *input_gradient).into();
                self.plan_layer_norm(input, *epsilon, Some(gradient), destination)
            }
            Op::Gate { input, gate, output } => self.plan_gate(*input, *gate, (*output).into()),
            Op::GateBackward { input, gate, operand, gradient, input_gradient } => {
                self.plan_gate_backward(*input, *gate, *operand, gradient, *input_gradient)
            }
            Op::BatchNorm { norm, scale, shift } => self.plan_batch_norm(norm, *scale, *shift),
            Op::BatchNormBackward { norm, sums, gamma_gradient, coefficients } => {
                self.plan_batch_norm_backward(norm, *sums, *gamma_gradient, *coefficients)
            }
            Op::Loss { logits, loss, accumulator, input_gradient } => {
                self.plan_loss(logits, *loss, *accumulator, *input_gradient)
            }
            Op::Update(update) => self.plan_update(update),
            Op::HostSync => self.end_segment(),
        }
        Ok(())
    }

    fn end_segment(&mut self) {
        self.reduce_pending_sums();
        let start = self.plan.segments.last().map_or(0, |segment| segment.end);
        self.plan.segments.push(start..self.plan.tasks.len());
    }

    fn validate_buffer_sizes(&self) -> Result<()> {
        if self.max_buffer_len > MAX_BUFFER_LEN {
            return Err(DeviceError::Unavailable(format!(
                "a layer has {} values in one batch, but the GPU limit is {MAX_BUFFER_LEN}; lower \
                 the batch size or the image size",
                self.max_buffer_len
            )));
        }
        Ok(())
    }

    fn allocate_bytes(&mut self, bytes: usize) -> BufferId {
        self.plan.buffer_sizes.push(bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT_BYTES));
        BufferId(self.plan.buffer_sizes.len() - 1)
    }

    fn allocate_values(&mut self, len: usize, is_f32: bool) -> BufferId {
        self.max_buffer_len = self.max_buffer_len.max(len);
        self.allocate_bytes(len * if is_f32 { 4 } else { 2 })
    }

    fn allocate_pinned(&mut self, len: usize, is_f32: bool) -> BufferId {
        let buffer = self.allocate_values(len, is_f32);
        self.plan.pinned_indices.push(buffer.0);
        buffer
    }

    fn allocate_activation(&mut self, shape: Shape, is_f32: bool) -> ActivationBuffer {
        let len = self.program.batch_size * shape.pixel_count() * pad_channel_count(shape);
        let id = self.allocate_values(len, is_f32);
        self.plan.activations.push(ActivationStorage { id, is_f32 });
        ActivationBuffer { index: self.plan.activations.len() - 1, shape }
    }

    fn get_storage(&self, buffer: ActivationBuffer) -> ActivationStorage {
        self.plan.activations[buffer.index]
    }

    /// Adds a GEMM task. `buffers` are the two operands, the result and the workspace.
    fn plan_gemm(&mut self, gemm: Gemm, buffers: [BufferId; 4]) {
        let call = Call::Gemm(gemm, buffers);
        self.plan.tasks.push(Task { call, accesses: buffers.into(), writes: buffers[2..].into() });
    }
}

fn find_cached<K: PartialEq, V: Copy>(entries: &[(K, V)], key: &K) -> Option<V> {
    entries.iter().find(|(other, _)| other == key).map(|(_, value)| *value)
}
