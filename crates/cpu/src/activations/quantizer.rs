//! Dynamic quantization of activations to 16-bit integers. Each image's scale is computed from that
//! image's value range, so no value is clipped and no image affects another.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, u32x8};
use flcnn_compute::Shape;

use super::nonlinearity::{apply_activation, get_argmin, specialize};
use super::{PixelSource, Reader};
use crate::block::{BlockFormat, BlockSlice, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::simd::{prefetch, prefetch_ahead, round_to_int};

/// Sixteen 16-bit integers.
type Int16Block = [u32; LANES / 2];

/// The parameters for quantizing the input of one layer.
pub struct QuantizationConfig {
    /// Multiplies each input channel and divides its weights. Each channel then uses a fraction of
    /// the integer range that is proportional to its effect on the output, whatever its scale.
    channel_equalization: Vec<ChannelBlock>,
    /// The sums of the coefficients of each sign, larger first, of any linear transform that is
    /// applied to the quantized values.
    transform_gains: [f32; 2],
    /// The largest magnitude allowed in the output of that transform.
    max_magnitude: f32,
}

impl QuantizationConfig {
    /// `weights` has the shape taps × `input_channels` × `output_channels`.
    pub fn new(
        weights: &[f32],
        [input_channels, output_channels]: [usize; 2],
        transform_gains: [f32; 2],
        max_magnitude: f32,
    ) -> Self {
        let mut channel_equalization = vec![ZERO_BLOCK; count_blocks(input_channels)];
        for (row, channel) in weights.chunks(output_channels).zip((0..input_channels).cycle()) {
            channel_equalization.as_flattened_mut()[channel] +=
                row.iter().map(|weight| weight.abs()).sum::<f32>();
        }
        Self { channel_equalization, transform_gains, max_magnitude }
    }

    /// Divides `weights`, which read input `channel`, by that channel's equalization factor.
    pub fn equalize_weights(&self, channel: usize, weights: ChannelBlock) -> ChannelBlock {
        let factor = self.channel_equalization.as_flattened()[channel];
        if factor < f32::MIN_POSITIVE { ZERO_BLOCK } else { weights.map(|weight| weight / factor) }
    }
}

/// Reads quantized activations, one image at a time.
pub struct QuantizingReader<'a> {
    reader: &'a Reader<'a>,
    config: &'a QuantizationConfig,
    /// The per-channel factors that quantize the current image.
    multipliers: Vec<ChannelBlock>,
    /// The minimum, the maximum and the sum of each block's stored values in the current image.
    statistics: Vec<[ChannelBlock; 3]>,
    /// The value of the integer 1 in the current image. If any input value is non-finite, so are
    /// this scale and all results.
    pub quantization_scale: f32,
}

impl<'a> QuantizingReader<'a> {
    pub fn new(reader: &'a Reader, config: &'a QuantizationConfig) -> Self {
        let multipliers = config.channel_equalization.clone();
        let statistics = vec![[ZERO_BLOCK; 3]; multipliers.len()];
        Self { reader, config, multipliers, statistics, quantization_scale: 0.0 }
    }

    /// Makes `image` the current image, and computes its quantization scale.
    pub fn calibrate_image(&mut self, image: usize) {
        let [min, max, nan_flag] = dispatch!(self.reader.isa.level(), simd => {
            match self.reader.blocks {
                BlockSlice::F32(blocks) => self.collect_statistics(simd, blocks, image),
                BlockSlice::Bf16(blocks) => self.collect_statistics(simd, blocks, image),
            }
            self.compute_range(simd)
        });
        let gains = self.config.transform_gains;
        let bound = gains[0] * max.max(-min) + gains[1] * max.min(-min);
        // Rounding may add 0.5 to each value.
        let limit = self.config.max_magnitude - gains[0] - gains[1];
        self.quantization_scale = (bound / limit).max(1e-30) + nan_flag;
        let factors = self.config.channel_equalization.as_flattened();
        for (multiplier, factor) in self.multipliers.as_flattened_mut().iter_mut().zip(factors) {
            *multiplier = factor / self.quantization_scale;
        }
    }

    /// Sets `statistics` from the stored values of `image`.
    #[inline(always)]
    fn collect_statistics<S: Simd, B: BlockFormat>(&mut self, simd: S, blocks: &[B], image: usize) {
        // A chunk stays in cache while it is traversed once per block of a pixel.
        const CHUNK_LEN: usize = 256;
        const MIN_CHUNK_PIXELS: usize = 8;
        let pixel_len = self.statistics.len();
        let image_len = self.reader.shape.pixel_count() * pixel_len;
        let chunk_len = (CHUNK_LEN / pixel_len).max(MIN_CHUNK_PIXELS) * pixel_len;
        self.statistics.fill([[f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES], ZERO_BLOCK]);
        for chunk in blocks[image * image_len..][..image_len].chunks(chunk_len) {
            for (block, [image_min, image_max, image_sum]) in self.statistics.iter_mut().enumerate()
            {
                let mut min = image_min.load(simd);
                let mut max = image_max.load(simd);
                let mut sum = image_sum.load(simd);
                let mut i = block;
                while i < chunk.len() {
                    prefetch(chunk.as_ptr().wrapping_add(i + chunk_len));
                    let value = chunk[i].load(simd);
                    (min, max, sum) = (min.min(value), max.max(value), sum + value);
                    i += pixel_len;
                }
                image_min.store(min);
                image_max.store(max);
                image_sum.store(sum);
            }
        }
    }

    /// Returns a lower and an upper bound of zero and the image's equalized values, and a flag that
    /// is NaN if any value is non-finite and otherwise zero.
    ///
    /// Over a channel's interval of z, the extrema of the activation are at the endpoints or at its
    /// global minimum. So it is evaluated three times per channel instead of once per value.
    #[inline(always)]
    fn compute_range<S: Simd>(&self, simd: S) -> [f32; 3] {
        let Reader { shape, ref coefficients, activation, .. } = *self.reader;
        let zero = ZERO_BLOCK.load(simd);
        let [mut image_min, mut image_max, mut nan_flag] = [zero; 3];
        for (block, (affine, statistics)) in coefficients.iter().zip(&self.statistics).enumerate() {
            let (scale, shift) = (affine.scale.load(simd), affine.shift.load(simd));
            let [stored_min, stored_max, stored_sum] = statistics;
            // A negative scale reverses the order of the endpoints.
            let start = stored_min.load(simd).mul_add(scale, shift);
            let end = stored_max.load(simd).mul_add(scale, shift);
            let argmin = start.min(end).max(get_argmin(activation)).min(start.max(end));
            let [mut min, mut max, mut sum] = [zero, zero, stored_sum.load(simd)];
            for z in [start, end, argmin] {
                let value = apply_activation(activation, z);
                (min, max, sum) = (min.min(value), max.max(value), sum + value);
            }
            let lanes = f32x16::from_fn(simd, |lane| lane as f32);
            let is_valid = lanes.simd_lt((shape.channels - block * LANES) as f32);
            let factor = self.config.channel_equalization[block].load(simd);
            image_min = image_min.min(is_valid.select(min * factor, zero));
            image_max = image_max.max(is_valid.select(max * factor, zero));
            nan_flag += is_valid.select(sum * 0.0, zero);
        }
        [image_min.reduce_min(), image_max.reduce_max(), nan_flag.reduce_sum()]
    }

    #[inline(always)]
    fn quantize_pixels<S: Simd, B: BlockFormat>(
        &self,
        simd: S,
        blocks: &[B],
        first_pixel: usize,
        out: &mut [Int16Block],
    ) {
        let Reader { ref coefficients, activation, .. } = *self.reader;
        let src_pixels =
            blocks[first_pixel * coefficients.len()..].chunks_exact(coefficients.len());
        let pixels = src_pixels.zip(out.chunks_exact_mut(2 * self.blocks_per_pixel()));
        specialize!(activation, activation => for (src, dst) in pixels {
            let parameters = coefficients.iter().zip(&self.multipliers);
            for ((src, dst), (affine, multiplier)) in src.iter().zip(dst).zip(parameters) {
                prefetch_ahead(src);
                let z = src.load(simd).mul_add(affine.scale.load(simd), affine.shift.load(simd));
                let value = apply_activation(activation, z);
                let (low, high) = round_to_int(value, multiplier.load(simd)).split();
                low.narrow(high).bitcast::<u32x8<S>>().store_array(dst);
            }
        });
    }
}

/// Each output block holds 32 integers.
impl PixelSource for QuantizingReader<'_> {
    fn shape(&self) -> Shape {
        self.reader.shape
    }

    fn blocks_per_pixel(&self) -> usize {
        self.multipliers.len().div_ceil(2)
    }

    fn read_pixels(&self, first_pixel: usize, out: &mut [ChannelBlock]) {
        let out = bytemuck::cast_slice_mut(out);
        dispatch!(self.reader.isa.level(), simd => match self.reader.blocks {
            BlockSlice::F32(blocks) => self.quantize_pixels(simd, blocks, first_pixel, out),
            BlockSlice::Bf16(blocks) => self.quantize_pixels(simd, blocks, first_pixel, out),
        });
    }
}
