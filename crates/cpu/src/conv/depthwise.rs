//! Depthwise convolution, for any kernel size, stride and padding. Channels are independent, so
//! each lane convolves its own channel, and no GEMM is involved.

use std::array::from_fn;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use super::indexing::AxisIndexing;
use super::{ConvArgs, Direction, Geometry};
use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{BlockFormat, ChannelBlock, ZERO_BLOCK, count_blocks};
use crate::parallel::split_by_image;
use crate::simd::{gather_blocks, load_padded};

/// The two widths of a register tile, in window positions. They divide the feature map widths of
/// 160-pixel and 224-pixel images, and both fit in the registers of AVX2.
const NARROW_TILE: usize = 5;
const WIDE_TILE: usize = 7;

/// A depthwise convolution in one direction.
pub struct DepthwiseConv {
    geometry: Geometry,
    rows: AxisIndexing,
    /// Its position count is rounded up to a multiple of `tile_width`.
    columns: AxisIndexing,
    tile_width: usize,
    /// The number of blocks in a pixel.
    pixel_len: usize,
}

#[derive(Clone, Copy)]
struct Tap {
    /// The offset in the ring buffer of the pixel that the row's first position reads.
    src_offset: usize,
    kernel_index: usize,
}

impl DepthwiseConv {
    pub fn is_supported(Geometry { input, output, groups, .. }: &Geometry) -> bool {
        *groups > 1 && input.channels == *groups && output.channels == *groups
    }

    pub fn new(geometry: Geometry, direction: Direction) -> Self {
        let [rows, mut columns] = AxisIndexing::from_geometry(geometry, direction);
        let round_up = |tile_width| columns.position_count.next_multiple_of(tile_width);
        let tile_width =
            if round_up(NARROW_TILE) < round_up(WIDE_TILE) { NARROW_TILE } else { WIDE_TILE };
        columns.position_count = round_up(tile_width);
        Self { geometry, rows, columns, tile_width, pixel_len: count_blocks(geometry.groups) }
    }

    /// Returns the length of a padded source row.
    fn src_pitch(&self) -> usize {
        self.columns.padded_len() * self.pixel_len
    }

    /// Returns the length of a destination row, including all phases of its last tile.
    fn dst_pitch(&self) -> usize {
        self.columns.position_count * self.columns.phases.len() * self.pixel_len
    }

    /// Returns the length of the ring buffer that holds the source rows under the window.
    fn ring_len(&self) -> usize {
        self.rows.window_size * self.src_pitch()
    }

    /// Returns the source row at `index` in the window of row `position`, with its offset in the
    /// ring buffer. Returns `None` for a row in the padding.
    fn locate_row(&self, src: &Reader, position: usize, index: usize) -> Option<(usize, usize)> {
        let row = (position * self.rows.stride + index).checked_add_signed(self.rows.src_start)?;
        (row < src.shape.height).then(|| (row, row % self.rows.window_size * self.src_pitch()))
    }

    /// Reads the window of row `position` into `ring`. If `has_previous_window` is set, `ring`
    /// holds the window of `position - 1`, and only the other rows are read.
    fn load_window(
        &self,
        src: &Reader,
        (image, position): (usize, usize),
        has_previous_window: bool,
        ring: &mut [ChannelBlock],
    ) {
        let AxisIndexing { window_size, stride, .. } = self.rows;
        let first_index = if has_previous_window { window_size.saturating_sub(stride) } else { 0 };
        for index in first_index..window_size {
            if let Some((row, offset)) = self.locate_row(src, position, index) {
                let out = &mut ring[offset..][..self.src_pitch()];
                src.read_padded_row(image, row as isize, self.columns.src_start, out);
            }
        }
    }

    /// Returns the taps of one row phase and one column phase at row `position`, except those in
    /// the top and bottom padding.
    fn list_taps(
        &self,
        src: &Reader,
        position: usize,
        [row_phase, column_phase]: [usize; 2],
    ) -> Vec<Tap> {
        let window = self.geometry.window;
        let mut taps = Vec::with_capacity(window.tap_count());
        for &(y, kernel_row) in &self.rows.phases[row_phase] {
            let Some((_, row_offset)) = self.locate_row(src, position, y) else { continue };
            taps.extend(self.columns.phases[column_phase].iter().map(|&(x, kernel_column)| Tap {
                src_offset: row_offset + x * self.pixel_len,
                kernel_index: kernel_row * window.columns.size + kernel_column,
            }));
        }
        taps
    }

    /// Convolves `src` with `args.weights`.
    pub fn convolve(&self, args: ConvArgs, src: &Reader, destination: &mut Destination) {
        let ConvArgs { context, workspace, image_count, weights, .. } = args;
        let Self { geometry, ref rows, ref columns, pixel_len, .. } = *self;
        let level = context.isa.level();
        let tap_count = geometry.window.tap_count();
        // The packed order is: block of channels, then tap.
        let kernels = workspace.packed.reserve_blocks(pixel_len * tap_count);
        dispatch!(level, simd => for (tap, weights) in weights.chunks(geometry.groups).enumerate() {
            for block in 0..pixel_len {
                kernels[block * tap_count + tap].store(load_padded(simd, weights, block));
            }
        });
        let dst_pitch = self.dst_pitch();
        let strips = Strips { image_count, height: rows.phases.len() };
        destination.write_strips(context, strips, |scratch, partition, writer| {
            let [ring, result] =
                scratch.reserve_slices([self.ring_len(), strips.height * dst_pitch]);
            for (image, positions) in split_by_image(partition, rows.position_count) {
                for position in positions.clone() {
                    self.load_window(src, (image, position), position > positions.start, ring);
                    for (row_phase, row) in result.chunks_mut(dst_pitch).enumerate() {
                        for column_phase in 0..columns.phases.len() {
                            let taps = self.list_taps(src, position, [row_phase, column_phase]);
                            let out = &mut row[column_phase * pixel_len..];
                            dispatch!(level, simd => if self.tile_width == NARROW_TILE {
                                self.convolve_row::<_, NARROW_TILE>(simd, ring, &taps, kernels, out)
                            } else {
                                self.convolve_row::<_, WIDE_TILE>(simd, ring, &taps, kernels, out)
                            });
                        }
                    }
                    writer.write_rows(image, position * strips.height, result, dst_pitch);
                }
            }
        });
    }

    /// Computes the pixels of one column phase of a destination row, in tiles of `WIDTH` positions.
    #[inline(always)]
    fn convolve_row<S: Simd, const WIDTH: usize>(
        &self,
        simd: S,
        ring: &[ChannelBlock],
        taps: &[Tap],
        kernels: &[ChannelBlock],
        out: &mut [ChannelBlock],
    ) {
        let Self { geometry, ref columns, pixel_len, .. } = *self;
        let tap_count = geometry.window.tap_count();
        let src_stride = columns.stride * pixel_len;
        let dst_stride = columns.phases.len() * pixel_len;
        let max_offset = taps.iter().map(|tap| tap.src_offset).max().unwrap_or(0);
        assert!(taps.iter().all(|tap| tap.kernel_index < tap_count));
        for (block, kernel) in kernels.chunks_exact(tap_count).enumerate() {
            for first_position in (0..columns.position_count).step_by(WIDTH) {
                let src = &ring[first_position * src_stride + block..];
                assert!(max_offset + (WIDTH - 1) * src_stride < src.len());
                let pixels: [_; WIDTH] = from_fn(|x| src.as_ptr().wrapping_add(x * src_stride));
                let mut sums = [f32x16::splat(simd, 0.0); WIDTH];
                for tap in taps {
                    // SAFETY: the assertions cover every `kernel_index` and every `src_offset`.
                    unsafe {
                        let weight = kernel.get_unchecked(tap.kernel_index).load(simd);
                        for x in 0..WIDTH {
                            let value = (*pixels[x].add(tap.src_offset)).load(simd);
                            sums[x] = value.mul_add(weight, sums[x]);
                        }
                    }
                }
                for x in 0..WIDTH {
                    out[(first_position + x) * dst_stride + block].store(sums[x]);
                }
            }
        }
    }

    /// Computes `weight_gradient` from the output `gradient`, and `input_gradient` if it is given.
    pub fn backward(
        &self,
        mut args: ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
        input_gradient: Option<&mut Destination>,
    ) {
        let forward_conv = Self::new(self.geometry, Direction::Forward);
        forward_conv.compute_weight_gradient(&mut args, gradient, weight_gradient);
        if let Some(input_gradient) = input_gradient {
            self.convolve(args, gradient, input_gradient);
        }
    }

    /// Correlates the input with the output `gradient`. `self` must have the forward direction.
    fn compute_weight_gradient(
        &self,
        args: &mut ConvArgs,
        gradient: &Reader,
        weight_gradient: &mut [f32],
    ) {
        let ConvArgs { ref mut context, ref mut workspace, image_count, input, .. } = *args;
        let level = context.isa.level();
        let tap_count = self.geometry.window.tap_count();
        let packed_len = self.pixel_len * tap_count;
        let partitions = context.partition(image_count * self.rows.position_count);
        context.run_tasks(partitions.iter().cloned(), |scratch, partition| {
            let [partial_sum, ring, dy] =
                scratch.reserve_slices([packed_len, self.ring_len(), self.dst_pitch()]);
            partial_sum.fill(ZERO_BLOCK);
            for (image, positions) in split_by_image(partition, self.rows.position_count) {
                for position in positions.clone() {
                    self.load_window(input, (image, position), position > positions.start, ring);
                    gradient.read_padded_row(image, position as isize, 0, dy);
                    let taps = self.list_taps(input, position, [0, 0]);
                    dispatch!(level, simd => if self.tile_width == NARROW_TILE {
                        self.correlate_row::<_, NARROW_TILE>(simd, ring, &taps, dy, partial_sum)
                    } else {
                        self.correlate_row::<_, WIDE_TILE>(simd, ring, &taps, dy, partial_sum)
                    });
                }
            }
        });
        let total = workspace.packed.reserve_blocks(packed_len);
        context.reduce_partial_sums(partitions.len(), total);
        for (tap, out) in weight_gradient.chunks_mut(self.geometry.groups).enumerate() {
            gather_blocks(&total[tap..], tap_count, out);
        }
    }

    /// Adds the contribution of the zero-padded gradient row `dy` to the packed `kernel_gradients`,
    /// in tiles of `WIDTH` positions.
    #[inline(always)]
    fn correlate_row<S: Simd, const WIDTH: usize>(
        &self,
        simd: S,
        ring: &[ChannelBlock],
        taps: &[Tap],
        dy: &[ChannelBlock],
        kernel_gradients: &mut [ChannelBlock],
    ) {
        let Self { geometry, ref columns, pixel_len, .. } = *self;
        let src_stride = columns.stride * pixel_len;
        let zero = f32x16::splat(simd, 0.0);
        for (block, kernel) in kernel_gradients.chunks_mut(geometry.window.tap_count()).enumerate()
        {
            for first_position in (0..columns.position_count).step_by(WIDTH) {
                let mut gradients = [zero; WIDTH];
                for x in 0..WIDTH {
                    gradients[x] = dy[(first_position + x) * pixel_len + block].load(simd);
                }
                for tap in taps {
                    let src = &ring[tap.src_offset + first_position * src_stride + block..];
                    let mut sum = zero;
                    for x in 0..WIDTH {
                        sum = src[x * src_stride].load(simd).mul_add(gradients[x], sum);
                    }
                    let total = &mut kernel[tap.kernel_index];
                    total.store(total.load(simd) + sum);
                }
            }
        }
    }
}
