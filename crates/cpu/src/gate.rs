//! The multiplication of each channel by a per-image gate, as in squeeze-and-excitation.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{BlockFormat, ZERO_BLOCK};
use crate::parallel::{ParallelContext, split_by_image};

/// Multiplies each pixel of `input` by the one-pixel `gate` of its image. The input gradient is the
/// same operation on the output gradient.
pub fn multiply_channels(
    context: &mut ParallelContext,
    image_count: usize,
    input: &Reader,
    gate: &Reader,
    destination: &mut Destination,
) {
    let level = context.isa.level();
    let shape = input.shape;
    let pixel_len = input.blocks_per_pixel();
    let strips = Strips { image_count, height: 1 };
    destination.write_strips(context, strips, |scratch, partition, writer| {
        let [factors, values] = scratch.reserve_slices([pixel_len, shape.width * pixel_len]);
        for (image, rows) in split_by_image(partition, shape.height) {
            gate.read_pixels(image, factors);
            for row in rows {
                let first_pixel = (image * shape.height + row) * shape.width;
                input.read_pixels(first_pixel, values);
                dispatch!(level, simd => for pixel in values.chunks_exact_mut(pixel_len) {
                    for (block, factor) in pixel.iter_mut().zip(&*factors) {
                        block.store(block.load(simd) * factor.load(simd));
                    }
                });
                writer.write_pixels(first_pixel, values);
            }
        }
    });
}

/// Writes the gradient of the gate: `input` times the output `gradient`, summed over each image.
pub fn compute_gate_gradient(
    context: &mut ParallelContext,
    image_count: usize,
    gradient: &Reader,
    input: &Reader,
    gate_gradient: &mut Destination,
) {
    let level = context.isa.level();
    let shape = input.shape;
    let pixel_len = input.blocks_per_pixel();
    let row_len = shape.width * pixel_len;
    let strips = Strips { image_count, height: 1 };
    gate_gradient.write_strips(context, strips, |scratch, images, writer| {
        let [sums, x, dy] = scratch.reserve_slices([pixel_len, row_len, row_len]);
        for image in images {
            sums.fill(ZERO_BLOCK);
            for row in image * shape.height..(image + 1) * shape.height {
                input.read_pixels(row * shape.width, x);
                gradient.read_pixels(row * shape.width, dy);
                let pixels = x.chunks(pixel_len).zip(dy.chunks(pixel_len));
                dispatch!(level, simd => for (x, dy) in pixels {
                    for (sum, (x, dy)) in sums.iter_mut().zip(x.iter().zip(dy)) {
                        sum.store(x.load(simd).mul_add(dy.load(simd), sum.load(simd)));
                    }
                });
            }
            writer.write_pixels(image, sums);
        }
    });
}
