//! The constant weights of a dense layer or a direct convolution, as pairs of 16-bit integers.

use std::ops::Range;

use super::Geometry;
use crate::activations::QuantizationConfig;
use crate::block::{ChannelBlock, LANES, ZERO_BLOCK};
use crate::gemm::{Dst, Lhs, OffsetTable, Offsets, QuantizedRhs};
use crate::isa::IsaToken;
use crate::parallel::ParallelContext;

/// The maximum number of input pairs accumulated as integers before the sum is converted to f32.
const MAX_SEGMENT_PAIRS: usize = 128;
/// Inputs use 13 of an accumulator's 31 bits, which leaves about 10 for each weight of a segment.
const MAX_INPUT: f32 = 8191.0;

pub struct QuantizedWeights {
    pub input_quantization: QuantizationConfig,
    rhs: QuantizedRhs,
    /// For each depth segment, the offsets of its pairs within a patch.
    segments: Vec<OffsetTable>,
}

impl QuantizedWeights {
    /// `patch_offsets` holds the offset within a patch of each channel pair of each tap.
    pub fn new(
        geometry: Geometry,
        context: &ParallelContext,
        weights: &[f32],
        patch_offsets: &[usize],
    ) -> Self {
        let channels @ [input_channels, output_channels] =
            [geometry.input.channels, geometry.output.channels];
        let input_quantization = QuantizationConfig::new(weights, channels, [1.0, 0.0], MAX_INPUT);
        let pairs_per_tap = input_channels.div_ceil(2);
        let pair_count = patch_offsets.len();
        let segment_pairs = pair_count.div_ceil(pair_count.div_ceil(MAX_SEGMENT_PAIRS));
        let to_table = |offsets: &[usize]| offsets.iter().copied().collect();
        let segments = Vec::from_iter(patch_offsets.chunks(segment_pairs).map(to_table));
        let dimensions = [output_channels, segments.len(), 2 * segment_pairs];
        let rhs = QuantizedRhs::new(context, dimensions, MAX_INPUT, |block, segment, k| {
            let pair = segment * segment_pairs + k / 2;
            let (tap, channel) = (pair / pairs_per_tap, pair % pairs_per_tap * 2 + k % 2);
            if pair >= pair_count || channel == input_channels {
                return ZERO_BLOCK;
            }
            let row = &weights[(tap * input_channels + channel) * output_channels..];
            let values = &row[block * LANES..output_channels];
            let padded = std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0));
            input_quantization.equalize_weights(channel, padded)
        });
        Self { input_quantization, rhs, segments }
    }

    /// Multiplies quantized patches by the blocks `column_blocks` of the weights. The patches start
    /// at the offsets `rows` in `values`, and `row_scales` holds their quantization scales.
    pub fn gemm(
        &self,
        isa: IsaToken,
        (values, rows, row_scales): (&[ChannelBlock], Offsets, &[f32]),
        column_blocks: Range<usize>,
        dst: Dst,
    ) {
        for (segment, offsets) in self.segments.iter().enumerate() {
            let lhs = Lhs { values: values.as_flattened(), rows, depth: offsets.view() };
            let dst = Dst { blocks: dst.blocks, accumulate: dst.accumulate || segment > 0, ..dst };
            self.rhs.gemm(isa, lhs, row_scales, segment, column_blocks.clone(), dst);
        }
    }
}
