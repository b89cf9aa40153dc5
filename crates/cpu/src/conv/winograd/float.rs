//! The Winograd forward pass, input gradient and weight gradient, with f32 or bf16 operands.
//!
//! The input gradient is a forward pass over the output gradient, and the weight gradient is the
//! adjoint of that pass. Both reuse one transform of the output gradient.

use std::ops::Range;

use super::tile_layout::TileLayout;
use super::{Routines, TILE_AREA, WinogradConv};
use crate::activations::{Destination, PixelSource, Reader, Strips, Writer};
use crate::block::{ChannelBlock, LANES};
use crate::conv::weight_layout::{GroupBlock, WeightLayout};
use crate::conv::{ConvArgs, Direction};
use crate::gemm::{Dst, Lhs, OffsetTable, Rhs};
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::parallel::{ParallelContext, split_chunks};

/// The operands of one thread's partition.
struct Operands<'a, 'b> {
    src: &'a Reader<'a>,
    /// The transformed weights to convolve `src` with, and the writer of the result.
    convolution: Option<(&'a [ChannelBlock], &'a mut Writer<'b>)>,
    /// The input of the forward pass, which is correlated with `src` for the weight gradient.
    forward_input: Option<&'a Reader<'a>>,
}

impl WinogradConv {
    /// Convolves `src` with `weights`, which must come from [`Self::transform_weights`].
    pub fn forward(
        &self,
        context: &mut ParallelContext,
        image_count: usize,
        src: &Reader,
        weights: &[ChannelBlock],
        destination: &mut Destination,
    ) {
        let isa = context.isa;
        let strips = Strips { image_count, height: self.dst_tile_size };
        destination.write_strips(context, strips, |scratch, partition, writer| {
            let operands =
                Operands { src, convolution: Some((weights, writer)), forward_input: None };
            self.run_partition(isa, scratch, partition, operands);
        });
    }

    pub fn backward(
        &self,
        args: ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
        input_gradient: Option<&mut Destination>,
    ) {
        let ConvArgs { context, workspace, image_count, input, weights } = args;
        let isa = context.isa;
        let partitions = context.partition(image_count * self.strips_per_image);
        let forward_input = Some(input);
        if let Some(input_gradient) = input_gradient {
            let weights = self.transform_weights(context, weights, workspace);
            let strips = Strips { image_count, height: self.dst_tile_size };
            input_gradient.write_strips(context, strips, |scratch, partition, writer| {
                let convolution = Some((weights, writer));
                let operands = Operands { src: gradient, convolution, forward_input };
                self.run_partition(isa, scratch, partition, operands);
            });
        } else {
            context.run_tasks(partitions.iter().cloned(), |scratch, partition| {
                let operands = Operands { src: gradient, convolution: None, forward_input };
                self.run_partition(isa, scratch, partition, operands);
            });
        }
        let sum_layout = self.get_transformed_weight_layout(1);
        let total =
            workspace.transformed.reserve_blocks(self.dst_blocks().len() * sum_layout.block_stride);
        context.reduce_partial_sums(partitions.len(), total);
        let packed = workspace.packed.reserve_blocks(self.weight_layout.packed_len());
        let layout = self.get_packed_weight_layout();
        let tile_count = self.weight_layout.group_depth;
        context.for_each_chunk(packed, layout.block_stride, |block, out| {
            let src = (&total[block * sum_layout.block_stride..], sum_layout);
            (self.routines.transform_kernel_adjoint)(isa, src, (out, layout), tile_count, LANES);
        });
        self.weight_layout.unpack_weights(context, packed, weight_gradient);
    }

    /// For each chunk of `partition`: transforms the source tiles, runs the GEMMs of each tile
    /// element, and applies the output transform. A partial weight gradient is stored at the start
    /// of `scratch`.
    fn run_partition(
        &self,
        isa: IsaToken,
        scratch: &mut AlignedBuffer,
        partition: Range<usize>,
        Operands { src, mut convolution, forward_input }: Operands,
    ) {
        let WeightLayout { src_channels, dst_channels, group_depth, .. } = self.weight_layout;
        let Routines { values_per_word, transform_src, transform_dst_adjoint, gemm, .. } =
            self.routines;
        // In the backward pass, a group of bf16 tiles has a second block, for the weight gradient.
        let group_len = if self.direction == Direction::Backward { values_per_word } else { 1 };
        let src_layout = self.get_grouped_layout(src_channels, values_per_word, group_len);
        let dst_layout = self.get_chunk_layout(dst_channels);
        // The tiles of `forward_input` are stored in `dst_tiles`, until the convolution overwrites
        // them.
        let input_stride = self.get_grouped_layout(dst_channels, values_per_word, 1).block_stride;
        let input_layout = TileLayout { block_stride: input_stride, ..dst_layout };
        let weight_layout = self.get_transformed_weight_layout(values_per_word);
        let sum_layout = self.get_transformed_weight_layout(1);

        let block_words = LANES / values_per_word;
        let tile_rows: OffsetTable = (0..self.tiles_per_chunk())
            .map(|i| i / values_per_word * group_len * LANES + i % values_per_word * block_words)
            .collect();
        let channel_depth: OffsetTable = (0..group_depth / values_per_word)
            .map(|k| k / block_words * src_layout.block_stride * LANES + k % block_words)
            .collect();
        let channel_rows = OffsetTable::blocked(group_depth, src_layout.block_stride);
        let tile_depth = OffsetTable::strided(self.tiles_per_chunk(), group_len * LANES);

        let sum_len =
            forward_input.map_or(0, |_| self.dst_blocks().len() * sum_layout.block_stride);
        let [ring_len, src_len, dst_len, rows_len] =
            self.get_scratch_lens(src_channels, src_layout);
        let [partial_sum, ring_buffer, src_tiles, dst_tiles, rows] =
            scratch.reserve_slices([sum_len, ring_len, src_len, dst_len, rows_len]);

        for (index, chunk) in split_chunks(partition.clone(), self.strips_per_chunk).enumerate() {
            for strip in self.iter_strips(&partition, chunk.clone()) {
                let tiles = (&mut *src_tiles, src_layout);
                let transform = (isa, transform_src);
                self.read_strip(transform, (src, src_channels), strip, ring_buffer, tiles);
                let Some(input) = forward_input else { continue };
                let (layout, row_len) = self.get_dst_strip_layout(self.dst_blocks().len());
                for (y, out) in (strip.top..).zip(rows.chunks_mut(row_len)) {
                    input.read_padded_row(strip.image, y as isize, 0, out);
                }
                let tiles = (&mut *dst_tiles, input_layout.starting_at(strip.first_tile));
                let tile_count = self.tiles_per_strip;
                transform_dst_adjoint(isa, (rows, layout), tiles, tile_count, dst_channels);
            }

            let tile_count = chunk.len() * self.tiles_per_strip;
            for element in 0..TILE_AREA {
                let src_plane = &src_tiles[element * src_layout.column_stride..];
                let dst_plane = &mut dst_tiles[element * dst_layout.column_stride..];
                // In bf16 the input tiles have a smaller stride, so a group block's result
                // overwrites the input tiles of later group blocks, which must run first.
                for group in self.weight_layout.group_blocks().rev() {
                    let GroupBlock { src_offset, dst_offset, column_count } = group;
                    let src_blocks = &src_plane[src_offset * src_layout.block_stride..];
                    if forward_input.is_some() {
                        let values = src_blocks[group_len - 1..].as_flattened();
                        let depth = tile_depth.prefix(tile_count.div_ceil(values_per_word));
                        let lhs = Lhs { values, rows: channel_rows.view(), depth };
                        let input_blocks = &dst_plane[dst_offset * input_stride..];
                        let rhs = Rhs::packed(input_blocks, input_stride, column_count);
                        let TileLayout { column_stride, block_stride, .. } = sum_layout;
                        let blocks =
                            &mut partial_sum[element * column_stride + dst_offset * block_stride..];
                        let rows = self.unit_offsets.prefix(group_depth);
                        let dst = Dst { blocks, rows, block_stride, accumulate: index > 0 };
                        gemm(isa, lhs, rhs, dst);
                    }
                    if let Some((weights, _)) = &convolution {
                        let values = src_blocks.as_flattened();
                        let depth = channel_depth.view();
                        let lhs = Lhs { values, rows: tile_rows.prefix(tile_count), depth };
                        let TileLayout { column_stride, block_stride, .. } = weight_layout;
                        let offset = element * column_stride + dst_offset * block_stride;
                        let rhs = Rhs::packed(&weights[offset..], block_stride, column_count);
                        let block_stride = dst_layout.block_stride;
                        let blocks = &mut dst_plane[dst_offset * block_stride..];
                        let rows = self.unit_offsets.prefix(tile_count);
                        gemm(isa, lhs, rhs, Dst { blocks, rows, block_stride, accumulate: false });
                    }
                }
            }

            if let Some((_, writer)) = &mut convolution {
                for strip in self.iter_strips(&partition, chunk) {
                    self.write_strip(isa, (dst_tiles, self.dst_blocks()), strip, rows, writer);
                }
            }
        }
    }
}
