//! Dense layers with constant weights, quantized to 16-bit integers. With a small batch such a
//! layer is bound by memory bandwidth, and quantization halves the size of its weights.

use super::quantized_weights::QuantizedWeights;
use super::{ConvArgs, Geometry};
use crate::activations::{Destination, PixelSource, QuantizingReader, Strips};
use crate::block::{LANES, count_blocks};
use crate::gemm::{Dst, OffsetTable};
use crate::parallel::ParallelContext;

pub struct Int16Dense {
    weights: QuantizedWeights,
    /// The number of blocks in one quantized input image.
    input_len: usize,
    /// The number of blocks in one image's output.
    output_len: usize,
}

impl Int16Dense {
    pub fn new(geometry: Geometry, context: &ParallelContext, weights: &[f32]) -> Self {
        let pixel_count = geometry.input.pixel_count();
        let pair_count = geometry.input.channels.div_ceil(2);
        let pixel_len = count_blocks(pair_count);
        let get_offset = |pair: usize| pair / pair_count * pixel_len * LANES + pair % pair_count;
        let patch_offsets = Vec::from_iter((0..pixel_count * pair_count).map(get_offset));
        let weights = QuantizedWeights::new(geometry, context, weights, &patch_offsets);
        let output_len = count_blocks(geometry.output.channels);
        Self { weights, input_len: pixel_count * pixel_len, output_len }
    }

    pub fn forward(&self, args: ConvArgs, destination: &mut Destination) {
        let ConvArgs { context, workspace, image_count, input, .. } = args;
        let Self { ref weights, input_len, output_len } = *self;
        // An extra block after each image holds its quantization scale, and maps consecutive images
        // to different cache sets.
        let pitch = input_len + 1;
        let x = workspace.packed.reserve_blocks(image_count * pitch);
        context.for_each_chunk(x, pitch, |image, out| {
            let mut src = QuantizingReader::new(input, &weights.input_quantization);
            src.calibrate_image(image);
            src.read_pixels(image * input.shape.pixel_count(), &mut out[..input_len]);
            out[input_len][0] = src.quantization_scale;
        });
        let row_scales: Vec<_> = x.chunks(pitch).map(|image| image[input_len][0]).collect();
        let x_rows = OffsetTable::strided(image_count, pitch * LANES);
        let y_rows = OffsetTable::strided(image_count, 1);

        let y = workspace.transformed.reserve_blocks(output_len * image_count);
        let isa = context.isa;
        let task_width = output_len.div_ceil(context.thread_count());
        context.run_tasks(y.chunks_mut(task_width * image_count).enumerate(), |_, (task, y)| {
            let column_blocks = task * task_width..task * task_width + y.len() / image_count;
            let rows = y_rows.view();
            let dst = Dst { blocks: y, rows, block_stride: image_count, accumulate: false };
            weights.gemm(isa, (x, x_rows.view(), &row_scales), column_blocks, dst);
        });

        let strips = Strips { image_count, height: 1 };
        destination.write_strips(context, strips, |scratch, images, writer| {
            let pixel = scratch.reserve_blocks(output_len);
            for image in images {
                for (block, out) in pixel.iter_mut().enumerate() {
                    *out = y[block * image_count + image];
                }
                writer.write_pixels(image, pixel);
            }
        });
    }
}
