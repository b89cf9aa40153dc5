//! Direct convolution with constant weights, quantized to 16-bit integers. The patch layout is the
//! same as for f32, with a pair of channels in each word.

use flcnn_compute::Shape;

use super::direct::DirectConv;
use super::quantized_weights::QuantizedWeights;
use super::{ConvArgs, Direction, Geometry};
use crate::activations::{Destination, QuantizingReader, Strips};
use crate::block::{LANES, count_blocks};
use crate::gemm::{Dst, OffsetTable};
use crate::parallel::{ParallelContext, split_by_image, split_chunks};

/// The maximum number of output blocks per pixel in one GEMM, so that the result fits in cache.
const MAX_PANEL_WIDTH: usize = 8;

pub struct Int16DirectConv {
    /// Stages the patches. Its input channels are channel pairs.
    direct: DirectConv,
    weights: QuantizedWeights,
}

impl Int16DirectConv {
    /// With fewer channels, quantizing the input costs more time than the integer GEMM saves.
    pub fn is_supported(Geometry { input, output, groups, .. }: &Geometry) -> bool {
        *groups == 1 && input.channels >= LANES && output.channels >= 2 * LANES
    }

    pub fn new(geometry: Geometry, context: &ParallelContext, weights: &[f32]) -> Self {
        let input = Shape { channels: geometry.input.channels.div_ceil(2), ..geometry.input };
        let direct = DirectConv::new(Geometry { input, ..geometry }, Direction::Forward);
        let weights = QuantizedWeights::new(geometry, context, weights, &direct.patch_offsets());
        Self { direct, weights }
    }

    pub fn forward(&self, args: ConvArgs, destination: &mut Destination) {
        let ConvArgs { context, image_count, input, .. } = args;
        let Self { direct, weights } = self;
        let isa = context.isa;
        let Shape { height, width, channels } = destination.shape();
        let panel_width =
            if destination.supports_channel_ranges() { MAX_PANEL_WIDTH } else { usize::MAX };
        let result_len = direct.chunk_height * width * panel_width.min(count_blocks(channels));
        let strips = Strips { image_count, height: 1 };
        destination.write_strips(context, strips, |scratch, partition, writer| {
            let [staged, result] = scratch.reserve_slices([direct.staging_len(), result_len]);
            let mut src = QuantizingReader::new(input, &weights.input_quantization);
            let mut calibrated_image = None;
            let mut patch_starts = OffsetTable::default();
            let mut row_scales = Vec::new();
            for chunk in split_chunks(partition, direct.chunk_height) {
                patch_starts.clear();
                row_scales.clear();
                split_by_image(chunk.clone(), height).fold(0, |staged_rows, (image, rows)| {
                    if calibrated_image.replace(image) != Some(image) {
                        src.calibrate_image(image);
                    }
                    let pixel_count = row_scales.len() + rows.len() * width;
                    row_scales.resize(pixel_count, src.quantization_scale);
                    let out = (&mut *staged, staged_rows);
                    direct.stage_image(&src, (image, rows), out, &mut patch_starts)
                });
                for panel in split_chunks(0..count_blocks(channels), panel_width) {
                    let pixel_offsets = OffsetTable::strided(row_scales.len(), panel.len());
                    let rows = pixel_offsets.view();
                    let dst = Dst { blocks: result, rows, block_stride: 1, accumulate: false };
                    let patches = (&*staged, patch_starts.view(), &row_scales[..]);
                    weights.gemm(isa, patches, panel.clone(), dst);
                    let pitch = width * panel.len();
                    let mut remaining = &*result;
                    for (image, rows) in split_by_image(chunk.clone(), height) {
                        let values;
                        (values, remaining) = remaining.split_at(rows.len() * pitch);
                        writer.write_channels(image, rows.start, panel.clone(), values, pitch);
                    }
                }
            }
        });
    }
}
