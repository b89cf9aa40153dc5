//! The backward pass on AMX. The weight gradient is the transposed output gradient times the patch
//! matrix of the forward pass. Its depth dimension is pixels, so each word holds the same pixel of
//! two strip groups: a group pair.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::AmxConv;
use crate::activations::{Destination, PixelSource, Reader};
use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::conv::{ConvArgs, Direction};
use crate::gemm::{AmxDst, AmxTiles};
use crate::parallel::{ParallelContext, split_chunks};
use crate::simd::{gather_blocks, pack_bf16, transpose_tile};

/// The maximum number of blocks staged for one pass over the partial sums: half of an L2 cache.
const MAX_STAGED_BLOCKS: usize = 16 << 10;

impl AmxConv {
    pub fn backward(
        &self,
        mut args: ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
        input_gradient: Option<&mut Destination>,
    ) {
        let forward_conv = Self::new(self.amx, self.geometry, Direction::Forward);
        forward_conv.compute_weight_gradient(&mut args, gradient, weight_gradient);
        if let Some(input_gradient) = input_gradient {
            let weights = self.pack_weights(args.context, args.weights, &mut args.workspace.packed);
            self.convolve(args.context, args.image_count, gradient, weights, input_gradient);
        }
    }

    fn compute_weight_gradient(
        &self,
        args: &mut ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
    ) {
        let ConvArgs { ref mut context, ref mut workspace, image_count, input, .. } = *args;
        let [x_blocks, dy_blocks] = self.pixel_lens();
        let width = self.columns.position_count;
        let plane_len = self.plane_len();
        let strips_per_pair = 2 * self.strips_per_group();
        let sum_len = x_blocks * self.geometry.window.tap_count() * dy_blocks * LANES;
        let (x_len, dy_len) = (x_blocks * plane_len, dy_blocks * width * LANES);
        // If the partial sums are small, stage few group pairs, so that both stay in cache.
        let max_pairs = (MAX_STAGED_BLOCKS.min(sum_len) / (x_len + dy_len)).max(1);

        let mut taps = Vec::from_iter(self.iter_phases().flatten());
        taps.sort_by_key(|tap| tap.kernel_index);
        let tap_offsets = |block| taps.iter().map(move |tap| block * plane_len + tap.staged_offset);
        let x_panels = Vec::from_iter((0..x_blocks).flat_map(tap_offsets));
        let x_offsets = |pair| self.iter_column_offsets().map(move |offset| pair * x_len + offset);
        let x_depth = Vec::from_iter((0..max_pairs).flat_map(x_offsets));
        let dy_panels = Vec::from_iter((0..dy_blocks).map(|block| block * width * LANES));
        let dy_offsets = |pair| (0..width).map(move |column| pair * dy_len + column * LANES);
        let dy_depth = Vec::from_iter((0..max_pairs).flat_map(dy_offsets));
        let row_buffer_len = 2 * (self.columns.padded_len() * x_blocks).max(width * dy_blocks);

        let partitions = context.partition(image_count * self.strips_per_image());
        context.run_tasks(partitions.iter().cloned(), |scratch, partition| {
            let lens = [sum_len, row_buffer_len, max_pairs * x_len, max_pairs * dy_len];
            let [partial_sum, row_buffer, x, dy] = scratch.reserve_slices(lens);
            for pairs in split_chunks(0..partition.len().div_ceil(strips_per_pair), max_pairs) {
                let staging_buffers = x.chunks_mut(x_len).zip(dy.chunks_mut(dy_len));
                for (pair, (x, dy)) in pairs.clone().zip(staging_buffers) {
                    let start = partition.start + pair * strips_per_pair;
                    let strips = start..partition.end.min(start + strips_per_pair);
                    self.amx.simd().vectorize(
                        #[inline(always)]
                        || {
                            self.stage_inputs(input, &strips, row_buffer, x);
                            self.stage_gradients(gradient, &strips, row_buffer, dy);
                        },
                    );
                }
                let tile_count = pairs.len() * width;
                self.amx.gemm(
                    AmxTiles { blocks: dy, panels: &dy_panels, depth: &dy_depth[..tile_count] },
                    AmxTiles { blocks: x, panels: &x_panels, depth: &x_depth[..tile_count] },
                    AmxDst {
                        blocks: partial_sum,
                        lhs_stride: LANES,
                        rhs_stride: dy_blocks * LANES,
                        row_stride: 1,
                        accumulate: pairs.start > 0,
                    },
                );
            }
        });
        let total = workspace.packed.reserve_blocks(sum_len);
        context.reduce_partial_sums(partitions.len(), total);
        self.unpack_weight_gradient(context, total, weight_gradient);
    }

    /// Fills the two halves of `out` with the same row of strip `group_index` of each group of the
    /// pair `strips`. A missing strip reads as zero. `get_row` maps a strip's first row of window
    /// positions to the source row.
    #[inline(always)]
    fn read_row_pair(
        &self,
        src: &Reader,
        (strips, group_index): (&Range<usize>, usize),
        (get_row, left): (impl Fn(usize) -> isize, isize),
        out: &mut [ChannelBlock],
    ) {
        for (half, out) in out.chunks_mut(out.len() / 2).enumerate() {
            let strip = strips.start + half * self.strips_per_group() + group_index;
            let (image, top) = self.locate_strip(strip);
            let row = if strip < strips.end { get_row(top) } else { -1 };
            src.read_padded_row(image, row, left, out);
        }
    }

    /// Stages the input rows of the group pair `strips` in `out`, one plane per channel block.
    #[inline(always)]
    fn stage_inputs(
        &self,
        input: &Reader,
        strips: &Range<usize>,
        row_buffer: &mut [ChannelBlock],
        out: &mut [ChannelBlock],
    ) {
        let simd = self.amx.simd();
        let pixel_len = input.blocks_per_pixel();
        let column_len = self.column_len();
        let row_len = self.columns.padded_len() * pixel_len;
        let rows = &mut row_buffer[..2 * row_len];
        for group_index in 0..self.strips_per_group() {
            for row in 0..self.src_rows_per_strip() {
                let get_row =
                    |top: usize| self.rows.src_start + (top * self.rows.stride + row) as isize;
                let left = self.columns.src_start;
                self.read_row_pair(input, (strips, group_index), (get_row, left), rows);
                let mut dst = self.get_row_offset(row) + group_index;
                for block in 0..pixel_len {
                    let mut src = block;
                    while src < row_len {
                        let words = pack_bf16(rows[src].load(simd), rows[row_len + src].load(simd));
                        out[dst].store(words);
                        (src, dst) = (src + pixel_len, dst + column_len);
                    }
                }
            }
        }
    }

    /// Stages the output gradient of the group pair `strips` in `out`, as transposed tiles.
    #[inline(always)]
    fn stage_gradients(
        &self,
        gradient: &Reader,
        strips: &Range<usize>,
        row_buffer: &mut [ChannelBlock],
        out: &mut [ChannelBlock],
    ) {
        let simd = self.amx.simd();
        let pixel_len = gradient.blocks_per_pixel();
        let row_len = self.columns.position_count * pixel_len;
        let rows = &mut row_buffer[..2 * row_len];
        for group_index in 0..self.strips_per_group() {
            for row in 0..self.strip_height {
                let get_row = |top: usize| (top + row) as isize;
                self.read_row_pair(gradient, (strips, group_index), (get_row, 0), rows);
                let mut dst = row * self.strips_per_group() + group_index;
                for block in 0..pixel_len {
                    let mut src = block;
                    while src < row_len {
                        let words = pack_bf16(rows[src].load(simd), rows[row_len + src].load(simd));
                        out[dst].store(words);
                        (src, dst) = (src + pixel_len, dst + LANES);
                    }
                }
            }
        }
        for blocks in out.as_chunks_mut::<LANES>().0 {
            let mut tile = [ZERO_BLOCK.load(simd); LANES];
            for i in 0..LANES {
                tile[i] = blocks[i].load(simd);
            }
            tile = transpose_tile(tile);
            for i in 0..LANES {
                blocks[i].store(tile[i]);
            }
        }
    }

    /// Fills `out` from `packed`, whose order is: block of input channels, tap, output channel.
    fn unpack_weight_gradient(
        &self,
        context: &ParallelContext,
        packed: &[ChannelBlock],
        out: &mut [f32],
    ) {
        let simd = self.amx.simd();
        let (fan_in, fan_out) = (self.geometry.input.channels, self.geometry.output.channels);
        let tap_count = self.geometry.window.tap_count();
        let panel_len = count_blocks(fan_out) * LANES;
        context.for_each_chunk(out, fan_in * fan_out, |tap, out| {
            for (input_block, rows) in out.chunks_mut(LANES * fan_out).enumerate() {
                let panel = &packed[(input_block * tap_count + tap) * panel_len..][..panel_len];
                let tiles = panel.as_chunks::<LANES>().0;
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for (start, blocks) in (0..fan_out).step_by(LANES).zip(tiles) {
                            let mut tile = [ZERO_BLOCK.load(simd); LANES];
                            for i in 0..LANES {
                                tile[i] = blocks[i].load(simd);
                            }
                            let end = fan_out.min(start + LANES);
                            for (row, values) in rows.chunks_mut(fan_out).zip(transpose_tile(tile))
                            {
                                let mut block = ZERO_BLOCK;
                                block.store(values);
                                gather_blocks(&[block], 1, &mut row[start..end]);
                            }
                        }
                    },
                );
            }
        });
    }
}
