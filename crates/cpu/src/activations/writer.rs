//! The epilogue of every operation. It backpropagates a gradient through the nonlinearity, stores
//! the f32 results in the buffer's format, and accumulates the channel sums for batch norm.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use flcnn_compute::{
    Activation, ChannelSums, FusedInput, GradientOutput, HostBuffers, Output, Shape,
};

use super::arena::{Arena, ArenaView};
use super::nonlinearity::{backpropagate_activation, specialize};
use super::{FusedMaxPool, Reader};
use crate::block::{BlockFormat, BlockSliceMut, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;
use crate::simd::{prefetch, prefetch_ahead};

/// The activation buffer that an operation writes, with its epilogue.
pub struct Destination<'a> {
    blocks: BlockSliceMut<'a>,
    epilogue: Epilogue<'a>,
    sums: Vec<BlockSums>,
}

struct Epilogue<'a> {
    shape: Shape,
    /// In a backward operation, the input whose gradient is written.
    forward_input: Option<Reader<'a>>,
    accumulate: bool,
    max_pool: Option<FusedMaxPool>,
    sums: Option<ChannelSums>,
    isa: IsaToken,
}

/// The two [`ChannelSums`] of one block of channels. Aligned to avoid false sharing.
#[derive(Clone, Copy)]
#[repr(align(128))]
struct BlockSums([ChannelBlock; 2]);

/// A batch divided into strips of `height` rows, which are the unit of work that is partitioned
/// among threads. A strip never spans two images.
#[derive(Clone, Copy)]
pub struct Strips {
    pub image_count: usize,
    pub height: usize,
}

impl<'a> Destination<'a> {
    /// Returns the destination of a forward operation, and a view of all other buffers.
    pub fn for_output(
        output: &Output,
        arena: &'a mut Arena,
        isa: IsaToken,
    ) -> (Self, ArenaView<'a>) {
        let (blocks, view) = arena.split_mut(output.buffer);
        let Output { buffer: flcnn_compute::ActivationBuffer { shape, .. }, sums } = *output;
        let epilogue =
            Epilogue { shape, forward_input: None, accumulate: false, max_pool: None, sums, isa };
        (Self { blocks, sums: epilogue.create_sums(), epilogue }, view)
    }

    /// Returns the destination for the gradient of `input`, and a view of all other buffers.
    pub fn for_gradient(
        gradient: &GradientOutput,
        input: &FusedInput,
        arena: &'a mut Arena,
        buffers: &HostBuffers,
        isa: IsaToken,
    ) -> (Self, ArenaView<'a>) {
        let (mut destination, view) = Self::for_output(&gradient.output, arena, isa);
        destination.epilogue.forward_input = Some(Reader::for_input(input, view, buffers, isa));
        destination.epilogue.accumulate = gradient.accumulate;
        (destination, view)
    }

    /// Applies `max_pool` before storing. Rows must then be written in pairs, through
    /// [`Writer::write_channels`].
    pub fn set_max_pool(&mut self, max_pool: Option<FusedMaxPool>) {
        self.epilogue.max_pool = max_pool;
    }

    /// Returns whether [`Writer::write_channels`] accepts a subrange of each pixel's blocks.
    pub fn supports_channel_ranges(&self) -> bool {
        self.epilogue.forward_input.is_none() && self.epilogue.sums.is_none()
    }

    pub fn shape(&self) -> Shape {
        self.epilogue.shape
    }

    /// Partitions `strips` among the threads, and calls `kernel(scratch, strip_range, writer)` on
    /// each partition. `kernel` must write each pixel of its strips exactly once.
    pub fn write_strips(
        &mut self,
        context: &mut ParallelContext,
        strips: Strips,
        kernel: impl Fn(&mut AlignedBuffer, Range<usize>, &mut Writer) + Sync,
    ) {
        let Shape { height, width, channels } = self.shape();
        let epilogue = &self.epilogue;
        let (unpooled_height, stored_strip_height) = match &epilogue.max_pool {
            Some(max_pool) => (max_pool.input_shape.height, strips.height / 2),
            None => (height, strips.height),
        };
        let strips_per_image = unpooled_height.div_ceil(strips.height);
        let get_offset = |strip: usize| {
            let top = (strip % strips_per_image * stored_strip_height).min(height);
            (strip / strips_per_image * height + top) * width * count_blocks(channels)
        };
        let mut remaining = self.blocks.reborrow();
        let partitions = context.partition(strips.image_count * strips_per_image);
        let create_writer = |partition: &Range<usize>| {
            let offset = get_offset(partition.start);
            let blocks = remaining.split_off_front(get_offset(partition.end) - offset);
            Writer { blocks, offset, epilogue, sums: epilogue.create_sums() }
        };
        let mut writers: Vec<_> = partitions.iter().map(create_writer).collect();
        let tasks = partitions.into_iter().zip(&mut writers);
        context.run_tasks(tasks, |scratch, (partition, writer)| kernel(scratch, partition, writer));
        for writer in writers {
            for (total, partial) in self.sums.iter_mut().zip(writer.sums) {
                let pairs = total.0.as_flattened_mut().iter_mut().zip(partial.0.as_flattened());
                pairs.for_each(|(total, partial)| *total += partial);
            }
        }
    }

    /// Stores the channel sums of all written values in `buffers`, if the output requests them.
    pub fn store_sums(self, buffers: &mut HostBuffers) {
        let Some(ChannelSums { sum, product_sum }) = self.epilogue.sums else { return };
        for (index, buffer) in [sum, product_sum].into_iter().enumerate() {
            for (values, sums) in buffers[buffer].chunks_mut(LANES).zip(&self.sums) {
                values.copy_from_slice(&sums.0[index][..values.len()]);
            }
        }
    }
}

/// One thread's partition of a [`Destination`].
pub struct Writer<'a> {
    blocks: BlockSliceMut<'a>,
    /// The offset of `blocks` within the batch.
    offset: usize,
    epilogue: &'a Epilogue<'a>,
    /// One element per block of a pixel.
    sums: Vec<BlockSums>,
}

impl Writer<'_> {
    /// Writes whole pixels, starting at `first_pixel`, indexed across the batch.
    pub fn write_pixels(&mut self, first_pixel: usize, values: &[ChannelBlock]) {
        let Self { blocks, offset, epilogue, sums } = self;
        let start = first_pixel * sums.len();
        let range = start - *offset..start - *offset + values.len();
        dispatch!(epilogue.isa.level(), simd => match blocks {
            BlockSliceMut::F32(out) => epilogue.apply(simd, start, values, &mut out[range], sums),
            BlockSliceMut::Bf16(out) => epilogue.apply(simd, start, values, &mut out[range], sums),
        });
    }

    /// Writes rows of `image`, starting at row `top`. The rows of `values` are `pitch` blocks
    /// apart. Rows and columns outside the image are ignored.
    pub fn write_rows(&mut self, image: usize, top: usize, values: &[ChannelBlock], pitch: usize) {
        let Shape { height, width, .. } = self.epilogue.shape;
        let first_pixel = (image * height + top) * width;
        let row_len = width * self.sums.len();
        let values = &values[..values.len().min((height - top) * pitch)];
        if pitch == row_len {
            return self.write_pixels(first_pixel, values);
        }
        for row in 0..(height - top).min(values.len() / pitch) {
            self.write_pixels(first_pixel + row * width, &values[row * pitch..][..row_len]);
        }
    }

    /// Like [`Self::write_rows`], for pixels that hold only the blocks in `block_range`. A proper
    /// subrange requires [`Destination::supports_channel_ranges`].
    pub fn write_channels(
        &mut self,
        image: usize,
        top: usize,
        block_range: Range<usize>,
        values: &[ChannelBlock],
        pitch: usize,
    ) {
        let Self { blocks, offset, epilogue, sums } = &mut *self;
        if epilogue.max_pool.is_none() && block_range.len() == sums.len() {
            return self.write_rows(image, top, values, pitch);
        }
        let Shape { height, width, .. } = epilogue.shape;
        let row_len = width * sums.len();
        let pool_height = 1 + usize::from(epilogue.max_pool.is_some());
        let input_rows = values.chunks_exact(pool_height * pitch);
        for (row, values) in (top / pool_height..height).zip(input_rows) {
            let start = (image * height + row) * row_len - *offset;
            let range = block_range.clone();
            dispatch!(epilogue.isa.level(), simd => match blocks {
                BlockSliceMut::F32(out) => {
                    epilogue.store_channels(simd, range, values, &mut out[start..][..row_len])
                }
                BlockSliceMut::Bf16(out) => {
                    epilogue.store_channels(simd, range, values, &mut out[start..][..row_len])
                }
            });
        }
    }
}

impl Epilogue<'_> {
    fn create_sums(&self) -> Vec<BlockSums> {
        vec![BlockSums([ZERO_BLOCK; 2]); count_blocks(self.shape.channels)]
    }

    /// Applies the epilogue to `values` and stores them in `out`, which begins at block `start` of
    /// the batch.
    #[inline(always)]
    fn apply<S: Simd, B: BlockFormat>(
        &self,
        simd: S,
        start: usize,
        values: &[ChannelBlock],
        out: &mut [B],
        sums: &mut [BlockSums],
    ) {
        match &self.forward_input {
            Some(input) => {
                let blocks = &B::downcast(input.blocks)[start..][..values.len()];
                specialize!(input.activation, activation => {
                    let backward =
                        BackwardEpilogue { input, blocks, activation, accumulate: self.accumulate };
                    store_and_sum(simd, Some(backward), values, out, sums)
                })
            }
            None if self.sums.is_some() => store_and_sum(simd, None, values, out, sums),
            None => {
                for (out, values) in out.iter_mut().zip(values) {
                    prefetch_ahead(out);
                    out.store(values.load(simd));
                }
            }
        }
    }

    /// Stores `values` in the blocks `block_range` of each pixel of the row `out`.
    #[inline(always)]
    fn store_channels<S: Simd, B: BlockFormat>(
        &self,
        simd: S,
        block_range: Range<usize>,
        values: &[ChannelBlock],
        out: &mut [B],
    ) {
        if let Some(max_pool) = &self.max_pool {
            let rows = values.split_at(values.len() / 2).into();
            return max_pool.pool_rows(simd, rows, block_range, out);
        }
        let pixels = out.chunks_exact_mut(count_blocks(self.shape.channels));
        for (pixel, values) in pixels.zip(values.chunks_exact(block_range.len())) {
            for (out, block) in pixel[block_range.clone()].iter_mut().zip(values) {
                prefetch(std::ptr::from_ref(out).wrapping_add(block_range.len()));
                out.store(block.load(simd));
            }
        }
    }
}

/// The operands for backpropagating a gradient through the nonlinearity of `input`.
struct BackwardEpilogue<'a, B> {
    input: &'a Reader<'a>,
    /// The stored values of `input` at the pixels being written.
    blocks: &'a [B],
    activation: Option<Activation>,
    accumulate: bool,
}

/// Stores `values` in `out` and adds them to `sums`. The outer loop is over the blocks of a pixel,
/// so that each block's sums stay in registers.
#[inline(always)]
fn store_and_sum<S: Simd, B: BlockFormat>(
    simd: S,
    backward: Option<BackwardEpilogue<B>>,
    values: &[ChannelBlock],
    out: &mut [B],
    sums: &mut [BlockSums],
) {
    let pixel_len = sums.len();
    let zero = f32x16::splat(simd, 0.0);
    let out = &mut out[..values.len()];
    for (block, BlockSums([total, product_total])) in sums.iter_mut().enumerate() {
        let (mut sum, mut product_sum, mut scale, mut shift) = (zero, zero, zero, zero);
        if let Some(backward) = &backward {
            let affine = &backward.input.coefficients[block];
            (scale, shift) = (affine.scale.load(simd), affine.shift.load(simd));
        }
        let mut i = block;
        while i < values.len() {
            let mut value = values[i].load(simd);
            let mut forward_value = None;
            if let Some(backward) = &backward {
                let y = backward.blocks[i].load(simd);
                let z = y.mul_add(scale, shift);
                value = backpropagate_activation(backward.activation, z, value);
                if backward.accumulate {
                    value += out[i].load(simd);
                }
                forward_value = Some(y);
            }
            prefetch_ahead(&out[i]);
            let value = out[i].store(value);
            sum += value;
            product_sum = value.mul_add(forward_value.unwrap_or(value), product_sum);
            i += pixel_len;
        }
        total.store(total.load(simd) + sum);
        product_total.store(product_total.load(simd) + product_sum);
    }
}
