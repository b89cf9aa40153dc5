//! Executes a loaded program: binds each operation's buffers and dispatches to its kernel.

use std::sync::Arc;

use flcnn_compute::*;

use crate::activations::{Arena, Destination, FusedMaxPool, Reader};
use crate::conv::{ConvArgs, Workspace};
use crate::denormals::FlushToZeroGuard;
use crate::elementwise::{self, read_contiguous, write_contiguous};
use crate::image_norm::standardize_images;
use crate::memory::AlignedBuffer;
use crate::normalization::PixelNorm;
use crate::parallel::ParallelContext;
use crate::planner::{OpPlan, plan_program};
use crate::{concat, gate, optimizer, pooling};

pub struct CpuRunner {
    ops: Vec<Op>,
    plans: Vec<OpPlan>,
    cursor: Cursor,
    pixels: Pixels,
    state: ExecutionState,
}

/// The threads and the memory that operations modify.
struct ExecutionState {
    context: ParallelContext,
    arena: Arena,
    buffers: HostBuffers,
    workspace: Workspace,
    optimizer_scratch: AlignedBuffer,
}

impl CpuRunner {
    pub fn new(
        context: ParallelContext,
        mut program: Program,
        precision: Precision,
    ) -> Result<Self, DeviceError> {
        let _flush_to_zero = FlushToZeroGuard::new();
        let plans = plan_program(&mut program, &context);
        #[cfg(target_os = "linux")]
        for buffer in &mut program.persistent_buffers {
            crate::memory::advise_huge_pages(&mut buffer.values);
        }
        let state = ExecutionState {
            context,
            arena: Arena::new(&program, precision)?,
            buffers: HostBuffers::new(program.persistent_buffers),
            workspace: Workspace::default(),
            optimizer_scratch: AlignedBuffer::default(),
        };
        let cursor = Cursor::new(&[], Step::FIRST);
        Ok(Self { ops: program.ops, plans, cursor, pixels: Arc::new([]), state })
    }
}

impl Runner for CpuRunner {
    fn set_images(&mut self, pixels: Pixels) -> Result<(), DeviceError> {
        self.pixels = pixels;
        Ok(())
    }

    fn run(&mut self, samples: &[Sample], step: Step) -> Result<(), DeviceError> {
        self.cursor = Cursor::new(samples, step);
        self.resume()
    }

    fn resume(&mut self) -> Result<(), DeviceError> {
        let Self { ops, plans, cursor, pixels, state } = self;
        let _flush_to_zero = FlushToZeroGuard::new();
        for index in cursor.advance(ops) {
            state.run_op(&ops[index], &plans[index], (**pixels).as_ref(), cursor);
        }
        Ok(())
    }

    fn read(&mut self, buffer: PersistentBuffer) -> Result<Vec<f32>, DeviceError> {
        Ok(self.state.buffers[buffer].clone())
    }

    fn finish(
        mut self: Box<Self>,
        buffers: &[PersistentBuffer],
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        Ok(buffers.iter().map(|&buffer| std::mem::take(&mut self.state.buffers[buffer])).collect())
    }

    fn write(&mut self, buffer: PersistentBuffer, values: &[f32]) -> Result<(), DeviceError> {
        self.state.buffers[buffer].copy_from_slice(values);
        Ok(())
    }

    fn read_activations(
        &mut self,
        buffer: ActivationBuffer,
        image_count: usize,
    ) -> Result<Vec<f32>, DeviceError> {
        let ExecutionState { context, arena, buffers, .. } = &self.state;
        let reader = Reader::for_input(&buffer.into(), arena.view(), buffers, context.isa);
        let mut values = vec![0.0; image_count * buffer.shape.value_count()];
        let _flush_to_zero = FlushToZeroGuard::new();
        read_contiguous(context, &reader, &mut values);
        Ok(values)
    }

    fn write_activations(
        &mut self,
        buffer: ActivationBuffer,
        values: &[f32],
    ) -> Result<(), DeviceError> {
        let ExecutionState { context, arena, .. } = &mut self.state;
        let (mut dst, _) = Destination::for_output(&buffer.into(), arena, context.isa);
        write_contiguous(context, values, &mut dst);
        Ok(())
    }
}

impl ExecutionState {
    fn run_op(&mut self, op: &Op, plan: &OpPlan, pixels: &[u8], cursor: &Cursor) {
        let Self { context, arena, buffers, workspace, optimizer_scratch } = self;
        let samples = &cursor.samples[..];
        let image_count = samples.len();
        let isa = context.isa;
        let destination = match (op, plan) {
            (Op::LoadImages { fill, output }, _) => {
                let (mut dst, _) = Destination::for_output(&(*output).into(), arena, isa);
                elementwise::load_images(context, pixels, samples, *fill, &mut dst);
                dst
            }
            (Op::Conv { convolution, output }, OpPlan::Conv(plan, pool)) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                dst.set_max_pool(pool.map(|pool| FusedMaxPool::new(&pool, buffers)));
                let input = &Reader::for_input(&convolution.input, view, buffers, isa);
                let weights = &buffers[convolution.weights];
                plan.run(ConvArgs { context, workspace, image_count, input, weights }, &mut dst);
                dst
            }
            (
                Op::ConvBackward { convolution, gradient, weight_gradient, input_gradient },
                OpPlan::ConvBackward(plan),
            ) => {
                let Convolution { input, weights, .. } = convolution;
                let (mut dst, view) = match input_gradient {
                    Some(input_gradient) => {
                        let (dst, view) =
                            Destination::for_gradient(input_gradient, input, arena, buffers, isa);
                        (Some(dst), view)
                    }
                    None => (None, arena.view()),
                };
                let input = &Reader::for_input(input, view, buffers, isa);
                let gradient = Reader::for_gradient(gradient, view, buffers, isa);
                let [weights, weight_gradient] =
                    buffers.get_disjoint_mut([*weights, *weight_gradient]);
                let args = ConvArgs { context, workspace, image_count, input, weights };
                plan.run(args, &gradient, weight_gradient, dst.as_mut());
                let Some(dst) = dst else { return };
                dst
            }
            (Op::Conv { .. } | Op::ConvBackward { .. }, _) => {
                unreachable!("every convolution has a plan")
            }
            (Op::Pool { pool, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let input = Reader::for_input(&pool.input, view, buffers, isa);
                pooling::forward(context, pool, image_count, &input, &mut dst);
                dst
            }
            (Op::PoolBackward { pool, gradient, input_gradient }, _) => {
                let (mut dst, view) =
                    Destination::for_gradient(input_gradient, &pool.input, arena, buffers, isa);
                let input = Reader::for_input(&pool.input, view, buffers, isa);
                let gradient = Reader::for_gradient(gradient, view, buffers, isa);
                pooling::backward(context, pool, image_count, &input, &gradient, &mut dst);
                dst
            }
            (Op::WeightedSum { terms, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let create_reader = |input| Reader::for_input(input, view, buffers, isa);
                let terms =
                    Vec::from_iter(terms.iter().map(|term| (term, create_reader(&term.input))));
                elementwise::sum_terms(context, &terms, samples, &mut dst);
                dst
            }
            (Op::WeightedSumBackward { term, gradient, input_gradient }, _) => {
                let (mut dst, view) =
                    Destination::for_gradient(input_gradient, &term.input, arena, buffers, isa);
                let gradient = Reader::for_gradient(gradient, view, buffers, isa);
                elementwise::sum_terms(context, &[(term, gradient)], samples, &mut dst);
                dst
            }
            (Op::Concat { inputs, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let create_reader = |input| Reader::for_input(input, view, buffers, isa);
                let inputs = Vec::from_iter(inputs.iter().map(create_reader));
                concat::forward(context, image_count, &inputs, &mut dst);
                dst
            }
            (Op::ConcatBackward { input, channel_offset, gradient, input_gradient }, _) => {
                let (mut dst, view) =
                    Destination::for_gradient(input_gradient, input, arena, buffers, isa);
                let gradient = Reader::for_gradient(gradient, view, buffers, isa);
                concat::backward(context, image_count, &gradient, *channel_offset, &mut dst);
                dst
            }
            (Op::ContrastNorm { input, epsilon, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let input = Reader::for_input(input, view, buffers, isa);
                let norm = PixelNorm::for_contrast_norm(*epsilon);
                norm.run(context, image_count, &input, None, &mut dst);
                dst
            }
            (Op::ImageNorm { input, epsilon, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let input = Reader::for_input(input, view, buffers, isa);
                standardize_images(context, image_count, &input, *epsilon, &mut dst);
                dst
            }
            (Op::LayerNorm { input, epsilon, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let input = Reader::for_input(input, view, buffers, isa);
                let norm = PixelNorm::for_layer_norm(*epsilon);
                norm.run(context, image_count, &input, None, &mut dst);
                dst
            }
            (Op::LayerNormBackward { input, epsilon, gradient, input_gradient }, _) => {
                let (mut dst, view) =
                    Destination::for_gradient(input_gradient, input, arena, buffers, isa);
                let input = Reader::for_input(input, view, buffers, isa);
                let gradient = Reader::for_gradient(gradient, view, buffers, isa);
                let norm = PixelNorm::for_layer_norm(*epsilon);
                norm.run(context, image_count, &input, Some(&gradient), &mut dst);
                dst
            }
            (Op::Gate { input, gate, output }, _) => {
                let (mut dst, view) = Destination::for_output(output, arena, isa);
                let input = Reader::for_input(input, view, buffers, isa);
                let gate = Reader::for_input(gate, view, buffers, isa);
                gate::multiply_channels(context, image_count, &input, &gate, &mut dst);
                dst
            }
            (Op::GateBackward { input, gate, operand, gradient, input_gradient }, _) => {
                let (target, factor) = match operand {
                    GateOperand::Input => (input, gate),
                    GateOperand::Gate => (gate, input),
                };
                let (mut dst, view) =
                    Destination::for_gradient(input_gradient, target, arena, buffers, isa);
                let factor = Reader::for_input(factor, view, buffers, isa);
                let gradient = Reader::for_gradient(gradient, view, buffers, isa);
                let kernel = match operand {
                    GateOperand::Input => gate::multiply_channels,
                    GateOperand::Gate => gate::compute_gate_gradient,
                };
                kernel(context, image_count, &gradient, &factor, &mut dst);
                dst
            }
            (Op::Loss { logits, loss, accumulator, input_gradient }, _) => {
                let (mut dst, view) =
                    Destination::for_gradient(input_gradient, logits, arena, buffers, isa);
                let class_count = logits.buffer.shape.channels;
                let mut values = vec![0.0; image_count * class_count];
                let logits = Reader::for_input(logits, view, buffers, isa);
                read_contiguous(context, &logits, &mut values);
                for (row, sample) in values.chunks_mut(class_count).zip(samples) {
                    let metrics = loss.compute_gradient(row, sample.label, image_count);
                    let totals = buffers[*accumulator].iter_mut();
                    totals.zip(metrics).for_each(|(total, metric)| *total += metric);
                }
                write_contiguous(context, &values, &mut dst);
                dst
            }
            (Op::BatchNorm { norm, scale, shift }, _) => {
                return buffers.run_batch_norm(norm, image_count, *scale, *shift);
            }
            (Op::BatchNormBackward { norm, sums, gamma_gradient, coefficients }, _) => {
                return buffers.run_batch_norm_backward(
                    norm,
                    image_count,
                    *sums,
                    *gamma_gradient,
                    *coefficients,
                );
            }
            (Op::Update(update), _) => {
                optimizer::apply_update(context, optimizer_scratch, update, cursor.step, buffers);
                return;
            }
            (Op::HostSync, _) => return,
        };
        destination.store_sums(buffers);
    }
}
