//! Per-pixel operations, and copies between activation buffers and contiguous NHWC arrays.

use fearless_simd::dispatch;
use flcnn_compute::formulas::CUTOUT_VALUE;
use flcnn_compute::{Fill, Sample, Term};

use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{LANES, ZERO_BLOCK, count_blocks};
use crate::parallel::{ParallelContext, split_by_image};
use crate::simd::gather_blocks;

/// Writes the image of each sample from `pixels`, with the sample's shift, flip and cutout applied.
pub fn load_images(
    context: &mut ParallelContext,
    pixels: &[u8],
    samples: &[Sample],
    fill: Fill,
    destination: &mut Destination,
) {
    let shape = destination.shape();
    let strips = Strips { image_count: samples.len(), height: 1 };
    destination.write_strips(context, strips, |scratch, partition, writer| {
        let pixel_len = count_blocks(shape.channels);
        let out = scratch.reserve_blocks(shape.width * pixel_len);
        out.fill(ZERO_BLOCK);
        let mut column_offsets = Vec::new();
        for (image, rows) in split_by_image(partition, shape.height) {
            let sample = &samples[image];
            column_offsets.clear();
            column_offsets.extend((0..shape.width).map(|x| sample.column_offset(shape, fill, x)));
            for row in rows {
                let start = sample.row_offset(shape, fill, row);
                let bytes = &pixels[start..][..shape.width * shape.channels];
                let cutout = sample.cutout_columns(row);
                for channel in 0..shape.channels {
                    let values = out.as_flattened_mut()[channel..].chunks_mut(pixel_len * LANES);
                    for (x, (value, offset)) in values.zip(&column_offsets).enumerate() {
                        let byte = if cutout.contains(&x) {
                            CUTOUT_VALUE
                        } else {
                            bytes[offset + channel]
                        };
                        value[0] = byte.into();
                    }
                }
                writer.write_pixels((image * shape.height + row) * shape.width, out);
            }
        }
    });
}

/// Sums the values of the readers in `terms`, each with its term's weight and dropout applied. The
/// gradient of a term is the same operation on the gradient of the sum.
pub fn sum_terms(
    context: &mut ParallelContext,
    terms: &[(&Term, Reader)],
    samples: &[Sample],
    destination: &mut Destination,
) {
    let level = context.isa.level();
    let shape = destination.shape();
    let pixel_len = count_blocks(shape.channels);
    let strips = Strips { image_count: samples.len(), height: 1 };
    destination.write_strips(context, strips, |scratch, rows, writer| {
        let [sum, values] = scratch.reserve_slices([shape.width * pixel_len; 2]);
        for row in rows {
            sum.fill(ZERO_BLOCK);
            let seed = samples[row / shape.height].dropout_seed;
            let first_pixel = row % shape.height * shape.width;
            for (term, reader) in terms {
                reader.read_pixels(row * shape.width, values);
                dispatch!(level, _ => {
                    if let Some(dropout) = term.dropout {
                        let pixels = (first_pixel..).zip(values.chunks_exact_mut(pixel_len));
                        for (pixel, blocks) in pixels {
                            let channels = blocks.as_flattened_mut().iter_mut().enumerate();
                            for (channel, value) in channels {
                                let index = pixel * shape.channels + channel;
                                *value *= dropout.compute_multiplier(seed, index);
                            }
                        }
                    }
                    let pairs = sum.as_flattened_mut().iter_mut().zip(values.as_flattened());
                    for (sum, value) in pairs {
                        *sum += term.weight * value;
                    }
                });
            }
            writer.write_pixels(row * shape.width, sum);
        }
    });
}

/// Fills `out` with the first images of `reader`, without channel padding.
pub fn read_contiguous(context: &ParallelContext, reader: &Reader, out: &mut [f32]) {
    let shape = reader.shape;
    context.for_each_chunk(out, shape.value_count(), |image, out| {
        let first_pixel = image * shape.pixel_count();
        if shape.channels.is_multiple_of(LANES) {
            return reader.read_pixels(first_pixel, out.as_chunks_mut().0);
        }
        let pixel_len = reader.blocks_per_pixel();
        let mut row = vec![ZERO_BLOCK; shape.width * pixel_len];
        for (y, out) in out.chunks_exact_mut(shape.width * shape.channels).enumerate() {
            reader.read_pixels(first_pixel + y * shape.width, &mut row);
            for (pixel, out) in row.chunks(pixel_len).zip(out.chunks_exact_mut(shape.channels)) {
                gather_blocks(pixel, 1, out);
            }
        }
    });
}

/// The inverse of [`read_contiguous`]: writes the images in `values` to `dst`.
pub fn write_contiguous(context: &mut ParallelContext, values: &[f32], dst: &mut Destination) {
    let shape = dst.shape();
    let row_len = shape.width * shape.channels;
    let strips = Strips { image_count: values.len() / shape.value_count(), height: 1 };
    dst.write_strips(context, strips, |scratch, rows, writer| {
        let pixel_len = count_blocks(shape.channels);
        let padded = scratch.reserve_blocks(shape.width * pixel_len);
        for row in rows {
            let values = &values[row * row_len..][..row_len];
            if shape.channels.is_multiple_of(LANES) {
                writer.write_pixels(row * shape.width, values.as_chunks().0);
                continue;
            }
            for (pixel, values) in padded.chunks_mut(pixel_len).zip(values.chunks(shape.channels)) {
                pixel.as_flattened_mut()[..shape.channels].copy_from_slice(values);
            }
            writer.write_pixels(row * shape.width, padded);
        }
    });
}
