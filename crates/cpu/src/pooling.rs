//! Pooling and its gradient. The backward pass recomputes each maximum, so no argmax is stored.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use flcnn_compute::{Pool, Pooling, Shape};

use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{BlockFormat, ChannelBlock, ZERO_BLOCK};
use crate::parallel::{ParallelContext, split_by_image};

/// A ring buffer of the input rows under a window that slides down an image.
struct RowRingBuffer<'a> {
    input: &'a Reader<'a>,
    blocks: &'a mut [ChannelBlock],
    /// All earlier rows of the batch have been loaded or skipped.
    next_batch_row: usize,
    /// The offset in `blocks` of each row of the current window.
    row_offsets: Vec<usize>,
    row_capacity: usize,
}

fn get_row_len(input: &Reader) -> usize {
    input.shape.width * input.blocks_per_pixel()
}

impl<'a> RowRingBuffer<'a> {
    fn new(pool: &Pool, input: &'a Reader, blocks: &'a mut [ChannelBlock]) -> Self {
        let row_capacity = pool.window.rows.size;
        Self { input, blocks, next_batch_row: 0, row_offsets: Vec::new(), row_capacity }
    }

    /// Returns the range of `blocks` that holds `row`.
    fn get_slot(&self, row: usize) -> Range<usize> {
        let start = row % self.row_capacity * get_row_len(self.input);
        start..start + get_row_len(self.input)
    }

    /// Makes the `rows` of `image` the current window, and reads the rows that are not yet loaded.
    fn load_window(&mut self, image: usize, rows: Range<usize>) {
        let Shape { height, width, .. } = self.input.shape;
        self.row_offsets.clear();
        for row in rows {
            let slot = self.get_slot(row);
            let batch_row = image * height + row;
            self.row_offsets.push(slot.start);
            if batch_row >= self.next_batch_row {
                self.input.read_pixels(batch_row * width, &mut self.blocks[slot]);
                self.next_batch_row = batch_row + 1;
            }
        }
    }
}

pub fn forward(
    context: &mut ParallelContext,
    pool: &Pool,
    image_count: usize,
    input: &Reader,
    destination: &mut Destination,
) {
    let level = context.isa.level();
    let output = destination.shape();
    let strips = Strips { image_count, height: 1 };
    destination.write_strips(context, strips, |scratch, partition, writer| {
        let ring_len = pool.window.rows.size * get_row_len(input);
        let lens = [ring_len, get_row_len(input), output.width * input.blocks_per_pixel()];
        let [ring, reduced_row, out] = scratch.reserve_slices(lens);
        let mut ring = RowRingBuffer::new(pool, input, ring);
        for (image, rows) in split_by_image(partition, output.height) {
            for row in rows {
                ring.load_window(image, pool.window.rows.input_range(row, input.shape.height));
                let mut window_rows = (&*ring.blocks, &ring.row_offsets[..]);
                // If windows overlap horizontally, reduce each column once. The whole row is then
                // treated as one pixel.
                if pool.window.columns.size > pool.window.columns.stride {
                    let (x, row_offsets) = window_rows;
                    dispatch!(level, simd => {
                        pool_pixel(simd, pool.kind, x, (row_offsets, 0, 1), reduced_row, None)
                    });
                    window_rows = (reduced_row, &[0]);
                }
                dispatch!(level, simd => pool_row(simd, pool, input, window_rows, out, None));
                writer.write_pixels((image * output.height + row) * output.width, out);
            }
        }
    });
}

/// The input rows are partitioned among the threads. Each thread visits the windows that overlap
/// its rows, and writes a row once no later window contains that row.
pub fn backward(
    context: &mut ParallelContext,
    pool: &Pool,
    image_count: usize,
    input: &Reader,
    gradient: &Reader,
    input_gradient: &mut Destination,
) {
    let level = context.isa.level();
    let output = gradient.shape;
    let Shape { height, width, .. } = input.shape;
    let input_range = |output_row| pool.window.rows.input_range(output_row, height);
    let strips = Strips { image_count, height: 1 };
    input_gradient.write_strips(context, strips, |scratch, partition, writer| {
        let ring_len = pool.window.rows.size * get_row_len(input);
        let lens = [ring_len, ring_len, output.width * input.blocks_per_pixel()];
        let [ring, dx, dy] = scratch.reserve_slices(lens);
        let mut ring = RowRingBuffer::new(pool, input, ring);
        dx.fill(ZERO_BLOCK);
        for (image, rows) in split_by_image(partition, height) {
            let first_overlap = (0..output.height).find(|&y| input_range(y).end > rows.start);
            let top = first_overlap.map_or(rows.start, |y| input_range(y).start.min(rows.start));
            let mut output_row = first_overlap.unwrap_or(output.height);
            for row in top..rows.end {
                while output_row < output.height && input_range(output_row).start == row {
                    ring.load_window(image, input_range(output_row));
                    gradient.read_pixels((image * output.height + output_row) * output.width, dy);
                    let x = (&*ring.blocks, &ring.row_offsets[..]);
                    dispatch!(level, simd => pool_row(simd, pool, input, x, dy, Some(dx)));
                    output_row += 1;
                }
                let finished_row = &mut dx[ring.get_slot(row)];
                if row >= rows.start {
                    writer.write_pixels((image * height + row) * width, finished_row);
                }
                finished_row.fill(ZERO_BLOCK);
            }
        }
    });
}

/// Pools the rows at `row_offsets` in `x` into `y`. If `dx` is given, instead backpropagates the
/// gradient in `y` and adds it to `dx`, which has the layout of `x`.
#[inline(always)]
fn pool_row<S: Simd>(
    simd: S,
    pool: &Pool,
    input: &Reader,
    (x, row_offsets): (&[ChannelBlock], &[usize]),
    y: &mut [ChannelBlock],
    mut dx: Option<&mut [ChannelBlock]>,
) {
    let pixel_len = input.blocks_per_pixel();
    for (position, pixel) in y.chunks_exact_mut(pixel_len).enumerate() {
        let columns = pool.window.columns.input_range(position, input.shape.width);
        let start = columns.start * pixel_len;
        let dx = dx.as_deref_mut();
        // The common 2×2 window gets a specialized copy of the loops, which the compiler unrolls.
        match (row_offsets, columns.len()) {
            (&[top, bottom], 2) => {
                pool_pixel(simd, pool.kind, x, (&[top, bottom], start, 2), pixel, dx)
            }
            (rows, width) => pool_pixel(simd, pool.kind, x, (rows, start, width), pixel, dx),
        }
    }
}

/// Like [`pool_row`], for the one window that is `width` pixels wide and starts `column_offset`
/// blocks into each row.
#[inline(always)]
fn pool_pixel<S: Simd>(
    simd: S,
    kind: Pooling,
    x: &[ChannelBlock],
    (row_offsets, column_offset, width): (&[usize], usize, usize),
    pixel: &mut [ChannelBlock],
    mut dx: Option<&mut [ChannelBlock]>,
) {
    let pixel_len = pixel.len();
    let zero = f32x16::splat(simd, 0.0);
    let weight = 1.0 / (row_offsets.len() * width) as f32;
    for (block, y) in pixel.iter_mut().enumerate() {
        let index = |row: usize, column: usize| row + column_offset + column * pixel_len + block;
        let mut value =
            if kind == Pooling::Max { x[index(row_offsets[0], 0)].load(simd) } else { zero };
        for &row in row_offsets {
            for column in 0..width {
                let x = x[index(row, column)].load(simd);
                value = if kind == Pooling::Max { value.max(x) } else { x.mul_add(weight, value) };
            }
        }
        let Some(dx) = &mut dx else {
            y.store(value);
            continue;
        };
        // In max pooling, the first pixel that equals the maximum receives the whole gradient.
        let mut dy = y.load(simd);
        for &row in row_offsets {
            for column in 0..width {
                let mut contribution = dy * weight;
                if kind == Pooling::Max {
                    contribution = x[index(row, column)].load(simd).simd_eq(value).select(dy, zero);
                    dy -= contribution;
                }
                let dx = &mut dx[index(row, column)];
                dx.store(dx.load(simd) + contribution);
            }
        }
    }
}
