//! Direct convolution on AMX, for any kernel size, stride and padding.
//!
//! An AMX tile holds one column of 16 rows of window positions. The rows form a strip group: one
//! strip of a tall image, or the interleaved strips of several short images. A strip group is
//! staged in column-major order, so the tile that any tap reads is 16 consecutive blocks, and no
//! patch is ever copied.

mod backward;
mod packing;

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, f32x16};

use super::indexing::AxisIndexing;
use super::{Direction, Geometry};
use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::gemm::{AmxDst, AmxTiles, AmxToken};
use crate::parallel::ParallelContext;
use crate::simd::pack_bf16;

pub struct AmxConv {
    amx: AmxToken,
    geometry: Geometry,
    direction: Direction,
    rows: AxisIndexing,
    columns: AxisIndexing,
    /// The number of rows of window positions in a strip: a power of two.
    strip_height: usize,
}

#[derive(Clone, Copy)]
struct Tap {
    /// The offset of the tap's tile within a staged plane.
    staged_offset: usize,
    kernel_index: usize,
}

impl AmxConv {
    pub fn new(amx: AmxToken, geometry: Geometry, direction: Direction) -> Self {
        let [rows, columns] = AxisIndexing::from_geometry(geometry, direction);
        // Shorter strips compute fewer unused rows below the image, but read more rows twice.
        let estimate_cost = |&height: &usize| {
            rows.position_count.div_ceil(height) * (3 * height + rows.get_src_extent(height))
        };
        let strip_height = [16, 8, 4, 2].into_iter().min_by_key(estimate_cost).unwrap_or(LANES);
        Self { amx, geometry, direction, rows, columns, strip_height }
    }

    fn strips_per_group(&self) -> usize {
        LANES / self.strip_height
    }

    fn strips_per_image(&self) -> usize {
        self.rows.position_count.div_ceil(self.strip_height)
    }

    fn src_rows_per_strip(&self) -> usize {
        self.rows.get_src_extent(self.strip_height)
    }

    /// Returns the image that contains `strip`, and the strip's first row of window positions.
    fn locate_strip(&self, strip: usize) -> (usize, usize) {
        (strip / self.strips_per_image(), strip % self.strips_per_image() * self.strip_height)
    }

    /// Returns the length of a staged column. An odd length spreads a row over the cache sets.
    fn column_len(&self) -> usize {
        (self.src_rows_per_strip().next_multiple_of(self.rows.stride) * self.strips_per_group()) | 1
    }

    /// Returns the length of a plane: all staged columns of a strip group, for one channel block.
    fn plane_len(&self) -> usize {
        self.columns.padded_len() * self.column_len()
    }

    /// Returns the offset within a staged column of source row `row` of a group's first strip. Rows
    /// that are one stride apart are adjacent.
    fn get_row_offset(&self, row: usize) -> usize {
        let stride = self.rows.stride;
        let rows_per_phase = self.src_rows_per_strip().div_ceil(stride);
        (row % stride * rows_per_phase + row / stride) * self.strips_per_group()
    }

    /// Returns the offset within a plane of the patches of each column of window positions.
    fn iter_column_offsets(&self) -> impl Iterator<Item = usize> {
        let stride = self.columns.stride * self.column_len();
        (0..self.columns.position_count).map(move |column| column * stride)
    }

    /// Returns the taps of each phase. The phases are in row-major order.
    fn iter_phases(&self) -> impl Iterator<Item = Vec<Tap>> {
        let kernel_width = self.geometry.window.columns.size;
        self.rows.phases.iter().flat_map(move |rows| {
            self.columns.phases.iter().map(move |columns| {
                let taps =
                    columns.iter().flat_map(|column| rows.iter().map(move |row| (row, column)));
                taps.map(|(&(y, kernel_row), &(x, kernel_column))| Tap {
                    staged_offset: x * self.column_len() + self.get_row_offset(y),
                    kernel_index: kernel_row * kernel_width + kernel_column,
                })
                .collect()
            })
        })
    }

    /// Returns the number of blocks in a source pixel and in a destination pixel.
    fn pixel_lens(&self) -> [usize; 2] {
        self.geometry.get_src_and_dst(self.direction).map(|shape| count_blocks(shape.channels))
    }

    /// Stages the strip group `strips`. Each word pairs a channel with the same lane of the next
    /// block.
    #[inline(always)]
    fn stage_group(
        &self,
        src: &Reader,
        strips: Range<usize>,
        row_buffer: &mut [ChannelBlock],
        staged: &mut [ChannelBlock],
    ) {
        let simd = self.amx.simd();
        let channel_count = src.shape.channels;
        let pixel_len = src.blocks_per_pixel();
        let (column_len, plane_len) = (self.column_len(), self.plane_len());
        let mask_valid_lanes = |block: usize| {
            f32x16::from_fn(simd, |lane| lane as f32)
                .simd_lt(channel_count as f32 - (block * LANES) as f32)
        };
        let zero: f32x16<Avx512> = ZERO_BLOCK.load(simd);
        for (group_index, strip) in strips.enumerate() {
            let (image, top) = self.locate_strip(strip);
            for row in 0..self.src_rows_per_strip() {
                let y = self.rows.src_start + (top * self.rows.stride + row) as isize;
                src.read_padded_row(image, y, self.columns.src_start, row_buffer);
                let row_offset = self.get_row_offset(row) + group_index;
                for (even, plane) in (0..pixel_len).step_by(2).zip(staged.chunks_mut(plane_len)) {
                    let masks = [mask_valid_lanes(even), mask_valid_lanes(even + 1)];
                    let odd = (even + 1).min(pixel_len - 1);
                    let (mut pixel, mut dst) = (0, row_offset);
                    while dst < plane.len() {
                        let low = masks[0].select(row_buffer[pixel + even].load(simd), zero);
                        let high = masks[1].select(row_buffer[pixel + odd].load(simd), zero);
                        plane[dst].store(pack_bf16(low, high));
                        (pixel, dst) = (pixel + pixel_len, dst + column_len);
                    }
                }
            }
        }
    }

    /// Convolves `src` with `weights`, which must come from [`Self::pack_weights`].
    pub fn convolve(
        &self,
        context: &mut ParallelContext,
        image_count: usize,
        src: &Reader,
        weights: &[ChannelBlock],
        destination: &mut Destination,
    ) {
        let [src_pixel_len, dst_pixel_len] = self.pixel_lens();
        let plane_count = src_pixel_len.div_ceil(2);
        let plane_len = self.plane_len();
        let group_size = self.strips_per_group();
        let (row_phases, column_phases) = (self.rows.phases.len(), self.columns.phases.len());
        let row_len = (self.columns.position_count * column_phases * dst_pixel_len) | 1;
        // Each row phase has 16 result rows. The slice of a strip's last row may extend past them.
        let result_len = (row_phases * LANES + group_size) * row_len;
        let row_buffer_len = self.columns.padded_len() * src_pixel_len;
        let phase_depths = Vec::from_iter(self.iter_phases().map(|taps| {
            let offsets = |plane| taps.iter().map(move |tap| plane * plane_len + tap.staged_offset);
            Vec::from_iter((0..plane_count).flat_map(offsets))
        }));
        let tile_count = phase_depths.iter().map(Vec::len).sum::<usize>();
        let column_offsets = Vec::from_iter(self.iter_column_offsets());
        let weight_panels = Vec::from_iter((0..dst_pixel_len).map(|j| j * tile_count * LANES));
        let weight_depths = Vec::from_iter((0..tile_count).map(|tile| tile * LANES));
        let height = destination.shape().height;
        let strips = Strips { image_count, height: self.strip_height * row_phases };
        destination.write_strips(context, strips, |scratch, partition, writer| {
            let [row_buffer, staged, result] =
                scratch.reserve_slices([row_buffer_len, plane_count * plane_len, result_len]);
            for start in partition.clone().step_by(group_size) {
                let group = start..partition.end.min(start + group_size);
                self.amx.simd().vectorize(
                    #[inline(always)]
                    || self.stage_group(src, group.clone(), row_buffer, staged),
                );
                let mut remaining = &weight_depths[..];
                for (phase, depth) in phase_depths.iter().enumerate() {
                    let weight_depth;
                    (weight_depth, remaining) = remaining.split_at(depth.len());
                    let (row_phase, column_phase) = (phase / column_phases, phase % column_phases);
                    let offset = row_phase * LANES * row_len + column_phase * dst_pixel_len;
                    self.amx.gemm(
                        AmxTiles { blocks: staged, panels: &column_offsets, depth },
                        AmxTiles { blocks: weights, panels: &weight_panels, depth: weight_depth },
                        AmxDst {
                            blocks: &mut result[offset..],
                            lhs_stride: column_phases * dst_pixel_len,
                            rhs_stride: 1,
                            row_stride: row_len,
                            accumulate: false,
                        },
                    );
                }
                let pitch = group_size * row_len;
                for (group_index, strip) in group.enumerate() {
                    let (image, top) = self.locate_strip(strip);
                    let values = &result[group_index * row_len..];
                    if row_phases == 1 {
                        let values = &values[..self.strip_height * pitch];
                        writer.write_channels(image, top, 0..dst_pixel_len, values, pitch);
                        continue;
                    }
                    for (row, y) in (top * row_phases..height).take(strips.height).enumerate() {
                        let offset = row % row_phases * LANES * row_len + row / row_phases * pitch;
                        writer.write_rows(image, y, &values[offset..][..row_len], row_len);
                    }
                }
            }
        });
    }
}
