//! Normalization of each pixel over its channels: layer norm and contrast normalization.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{BlockFormat, ChannelBlock, ZERO_BLOCK};
use crate::parallel::ParallelContext;

/// Divides each pixel by √(the mean square of its channels + `epsilon`).
#[derive(Clone, Copy)]
pub struct PixelNorm {
    epsilon: f32,
    /// Whether the mean of the channels is subtracted first.
    subtracts_mean: bool,
}

impl PixelNorm {
    pub fn for_layer_norm(epsilon: f32) -> Self {
        Self { epsilon, subtracts_mean: true }
    }

    pub fn for_contrast_norm(epsilon: f32) -> Self {
        Self { epsilon, subtracts_mean: false }
    }

    /// Writes the normalized `input` or, if the output `gradient` is given, the input gradient.
    pub fn run(
        self,
        context: &mut ParallelContext,
        image_count: usize,
        input: &Reader,
        gradient: Option<&Reader>,
        destination: &mut Destination,
    ) {
        let level = context.isa.level();
        let shape = input.shape;
        let pixel_len = input.blocks_per_pixel();
        let strips = Strips { image_count, height: 1 };
        destination.write_strips(context, strips, |scratch, rows, writer| {
            let [values, dy] = scratch.reserve_slices([shape.width * pixel_len; 2]);
            for row in rows {
                input.read_pixels(row * shape.width, values);
                if let Some(gradient) = gradient {
                    gradient.read_pixels(row * shape.width, dy);
                }
                let pixels = values.chunks_exact_mut(pixel_len).zip(dy.chunks_exact_mut(pixel_len));
                dispatch!(level, simd => for (pixel, dy) in pixels {
                    let factor = self.normalize_pixel(simd, pixel, shape.channels);
                    if gradient.is_some() {
                        // The input gradient is factor · (dy − mean(dy) − y · mean(dy · y)).
                        self.center_pixel(simd, dy, shape.channels);
                        let projection = compute_dot(simd, dy, pixel) / shape.channels as f32;
                        for (y, dy) in pixel.iter_mut().zip(dy) {
                            y.store(y.load(simd).mul_add(-projection, dy.load(simd)) * factor);
                        }
                    }
                });
                writer.write_pixels(row * shape.width, values);
            }
        });
    }

    /// Normalizes `pixel` in place, and returns the factor that scaled it.
    #[inline(always)]
    fn normalize_pixel<S: Simd>(
        self,
        simd: S,
        pixel: &mut [ChannelBlock],
        channel_count: usize,
    ) -> f32 {
        self.center_pixel(simd, pixel, channel_count);
        let mean_square = compute_dot(simd, pixel, pixel) / channel_count as f32;
        let factor = (mean_square + self.epsilon).sqrt().recip();
        for block in pixel {
            block.store(block.load(simd) * factor);
        }
        factor
    }

    /// Subtracts the mean from `pixel` if `subtracts_mean` is set. Always zeroes the padding lanes.
    #[inline(always)]
    fn center_pixel<S: Simd>(self, simd: S, pixel: &mut [ChannelBlock], channel_count: usize) {
        pixel.as_flattened_mut()[channel_count..].fill(0.0);
        if self.subtracts_mean {
            let mut sum = ZERO_BLOCK.load(simd);
            for block in &*pixel {
                sum += block.load(simd);
            }
            let mean = sum.reduce_sum() / channel_count as f32;
            for block in &mut *pixel {
                block.store(block.load(simd) - mean);
            }
            pixel.as_flattened_mut()[channel_count..].fill(0.0);
        }
    }
}

/// Returns the dot product of two pixels, including their padding lanes.
#[inline(always)]
fn compute_dot<S: Simd>(simd: S, left: &[ChannelBlock], right: &[ChannelBlock]) -> f32 {
    let mut sum = ZERO_BLOCK.load(simd);
    for (left, right) in left.iter().zip(right) {
        sum = left.load(simd).mul_add(right.load(simd), sum);
    }
    sum.reduce_sum()
}
