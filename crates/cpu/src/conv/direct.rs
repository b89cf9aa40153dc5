//! Direct convolution for any kernel size, stride and padding, as an implicit im2col: a chunk of
//! padded rows is staged in cache, and the GEMM reads its patches in place through offset tables.

use std::ops::Range;

use super::indexing::AxisIndexing;
use super::weight_layout::WeightLayout;
use super::{ConvArgs, Direction, Geometry};
use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{ChannelBlock, LANES, count_blocks};
use crate::gemm::{Dst, Lhs, OffsetTable, Offsets, Rhs, gemm};
use crate::parallel::{ParallelContext, split_by_image, split_chunks};

/// Pixels per GEMM: enough to amortize a pass over the weights, and few enough to stay in cache.
const CHUNK_PIXELS: usize = 192;

/// One combination of a row phase and a column phase.
struct Phase {
    /// The offset of the phase's first pixel in the destination rows.
    dst_offset: usize,
    /// The phase's first row in the packed weights.
    weight_offset: usize,
    /// The offset of each patch element in the staged rows.
    patch_offsets: OffsetTable,
}

pub struct DirectConv {
    rows: AxisIndexing,
    columns: AxisIndexing,
    phases: Vec<Phase>,
    pub layout: WeightLayout,
    /// The length of a padded source row.
    src_pitch: usize,
    /// The length of a destination row, including all phases of its last position.
    dst_pitch: usize,
    /// The number of rows of window positions in a chunk.
    pub chunk_height: usize,
}

impl DirectConv {
    pub fn new(geometry: Geometry, direction: Direction) -> Self {
        let [rows, columns] = AxisIndexing::from_geometry(geometry, direction);
        let [src_pixel_len, dst_pixel_len] =
            geometry.get_src_and_dst(direction).map(|shape| count_blocks(shape.channels));
        let src_pitch = columns.padded_len() * src_pixel_len;
        let dst_pitch = columns.position_count * columns.phases.len() * dst_pixel_len;

        let group_depth = WeightLayout::compute_group_depth(geometry, direction);
        let mut phases = Vec::new();
        let mut tap_order = Vec::new();
        for (row_phase, row_taps) in rows.phases.iter().enumerate() {
            for (column_phase, column_taps) in columns.phases.iter().enumerate() {
                let weight_offset = tap_order.len() * group_depth;
                let mut patch_offsets = OffsetTable::default();
                for (y, kernel_row) in row_taps {
                    for (x, kernel_column) in column_taps {
                        tap_order.push(kernel_row * geometry.window.columns.size + kernel_column);
                        let start = (y * src_pitch + x * src_pixel_len) * LANES;
                        patch_offsets.push_strided(start, group_depth, 1);
                    }
                }
                let dst_offset = row_phase * dst_pitch + column_phase * dst_pixel_len;
                phases.push(Phase { dst_offset, weight_offset, patch_offsets });
            }
        }
        let chunk_height = CHUNK_PIXELS.div_ceil(columns.position_count);
        let layout = WeightLayout::new(geometry, direction, tap_order);
        Self { rows, columns, phases, layout, src_pitch, dst_pitch, chunk_height }
    }

    /// Returns the offset of each element of a forward patch in the staged rows.
    pub fn patch_offsets(&self) -> Offsets<'_> {
        self.phases[0].patch_offsets.view()
    }

    /// Returns the capacity needed to stage any chunk, even if each row is from a different image.
    pub fn staging_len(&self) -> usize {
        self.chunk_height * self.rows.window_size.max(self.rows.stride) * self.src_pitch
    }

    /// Reads the padded source rows of `chunk` into `staged`, and sets `patch_starts` to the offset
    /// of each position's patch.
    fn stage_chunk(
        &self,
        src: &Reader,
        chunk: Range<usize>,
        staged: &mut [ChannelBlock],
        patch_starts: &mut OffsetTable,
    ) {
        patch_starts.clear();
        split_by_image(chunk, self.rows.position_count).fold(0, |staged_rows, image_rows| {
            self.stage_image(src, image_rows, (staged, staged_rows), patch_starts)
        });
    }

    /// Like [`Self::stage_chunk`] for the row `positions` of one image, but appends after the first
    /// `staged_rows` rows. Returns the new number of staged rows.
    pub fn stage_image(
        &self,
        src: &impl PixelSource,
        (image, positions): (usize, Range<usize>),
        (staged, staged_rows): (&mut [ChannelBlock], usize),
        patch_starts: &mut OffsetTable,
    ) -> usize {
        let Self { rows, columns, src_pitch, .. } = self;
        let patch_stride = columns.stride * src.blocks_per_pixel() * LANES;
        for position in 0..positions.len() {
            let start = (staged_rows + position * rows.stride) * src_pitch * LANES;
            patch_starts.push_strided(start, columns.position_count, patch_stride);
        }
        let top = rows.src_start + (positions.start * rows.stride) as isize;
        let row_count = rows.get_src_extent(positions.len());
        let out_rows = staged.chunks_mut(*src_pitch).skip(staged_rows).take(row_count);
        for (row, out) in (top..).zip(out_rows) {
            src.read_padded_row(image, row, columns.src_start, out);
        }
        staged_rows + row_count
    }

    /// Convolves `src` with `weights`, which must be packed by `self.layout`.
    pub fn convolve(
        &self,
        context: &mut ParallelContext,
        image_count: usize,
        src: &Reader,
        weights: &[ChannelBlock],
        destination: &mut Destination,
    ) {
        let isa = context.isa;
        let strips = Strips { image_count, height: self.rows.phases.len() };
        let strip_len = strips.height * self.dst_pitch;
        let pixel_stride = self.columns.phases.len() * count_blocks(self.layout.dst_channels);
        let mut pixel_offsets = OffsetTable::default();
        for row in 0..self.chunk_height {
            pixel_offsets.push_strided(row * strip_len, self.columns.position_count, pixel_stride);
        }
        destination.write_strips(context, strips, |scratch, partition, writer| {
            let [staged, result] =
                scratch.reserve_slices([self.staging_len(), self.chunk_height * strip_len]);
            let depth = self.layout.depth();
            let mut patch_starts = OffsetTable::default();
            for chunk in split_chunks(partition, self.chunk_height) {
                self.stage_chunk(src, chunk.clone(), staged, &mut patch_starts);
                let rows = patch_starts.view();
                for phase in &self.phases {
                    for group in self.layout.group_blocks() {
                        let values = staged[group.src_offset..].as_flattened();
                        let lhs = Lhs { values, rows, depth: phase.patch_offsets.view() };
                        let weights = &weights[group.dst_offset * depth + phase.weight_offset..];
                        let blocks = &mut result[phase.dst_offset + group.dst_offset..];
                        let rows = pixel_offsets.prefix(rows.len());
                        let dst = Dst { blocks, rows, block_stride: 1, accumulate: false };
                        gemm(isa, lhs, Rhs::packed(weights, depth, group.column_count), dst);
                    }
                }
                let mut remaining = &*result;
                for (image, positions) in split_by_image(chunk, self.rows.position_count) {
                    let values;
                    (values, remaining) = remaining.split_at(positions.len() * strip_len);
                    let top = positions.start * strips.height;
                    writer.write_rows(image, top, values, self.dst_pitch);
                }
            }
        });
    }

    /// Computes the transposed patch matrix of the forward pass, times the output `gradient`.
    pub fn compute_weight_gradient(
        &self,
        args: &mut ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
    ) {
        let ConvArgs { ref mut context, ref mut workspace, image_count, input, .. } = *args;
        let Self { ref layout, dst_pitch, chunk_height, .. } = *self;
        let isa = context.isa;
        let depth = layout.depth();
        let weight_rows = OffsetTable::strided(depth, 1);
        let partitions = context.partition(image_count * self.rows.position_count);
        context.run_tasks(partitions.iter().cloned(), |scratch, partition| {
            let lens = [layout.packed_len(), self.staging_len(), chunk_height * dst_pitch];
            let [partial_sum, staged, dy] = scratch.reserve_slices(lens);
            let pixel_len = gradient.blocks_per_pixel();
            let mut patch_starts = OffsetTable::default();
            for (index, chunk) in split_chunks(partition, chunk_height).enumerate() {
                let dy = &mut dy[..chunk.len() * dst_pitch];
                gradient.read_pixels(chunk.start * self.columns.position_count, dy);
                self.stage_chunk(input, chunk, staged, &mut patch_starts);
                for group in layout.group_blocks() {
                    let values = staged[group.src_offset..].as_flattened();
                    let lhs =
                        Lhs { values, rows: self.patch_offsets(), depth: patch_starts.view() };
                    let rhs =
                        Rhs::row_major(&dy[group.dst_offset..], pixel_len, group.column_count);
                    let blocks = &mut partial_sum[group.dst_offset * depth..];
                    let rows = weight_rows.view();
                    let dst = Dst { blocks, rows, block_stride: depth, accumulate: index > 0 };
                    gemm(isa, lhs, rhs, dst);
                }
            }
        });
        let total = workspace.packed.reserve_blocks(layout.packed_len());
        context.reduce_partial_sums(partitions.len(), total);
        layout.unpack_weights(context, total, weight_gradient);
    }
}
