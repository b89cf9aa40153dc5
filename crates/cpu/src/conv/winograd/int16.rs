//! The Winograd forward pass with constant weights, in 16-bit integers. The input is quantized
//! before its transform, with enough headroom that the transform is exact and amplifies no error.

use std::ops::Range;

use super::tile_layout::transform_tiles;
use super::transform::{INPUT_TRANSFORM_GAINS, Int16InputTransform};
use super::{Strip, TILE_AREA, WinogradConv};
use crate::activations::{Destination, QuantizationConfig, QuantizingReader, Strips};
use crate::block::{ChannelBlock, LANES, ZERO_BLOCK};
use crate::conv::weight_layout::WeightLayout;
use crate::conv::{ConvArgs, Workspace};
use crate::gemm::{Dst, Lhs, OffsetTable, QuantizedRhs};
use crate::isa::IsaToken;
use crate::parallel::{ParallelContext, split_chunks};

/// The maximum number of channel pairs accumulated as integers before the sum is converted to f32.
/// Longer segments leave fewer bits for each weight, because the accumulator must not overflow.
const MAX_SEGMENT_PAIRS: usize = 36;

/// The largest number of weights per tile element for which the weights fit in a core's private
/// cache.
const MAX_CACHED_WEIGHTS: usize = 80 * 80;

/// The maximum number of output blocks per pixel in one GEMM, so that the result fits in cache.
const MAX_PANEL_WIDTH: usize = 8;

pub struct Int16WinogradConv {
    conv: WinogradConv,
    input_quantization: QuantizationConfig,
    weights: QuantizedRhs,
    /// The number of words in a source pixel. Each word holds two channels.
    pair_count: usize,
    /// For each depth segment, the offsets of its channel pairs within a plane.
    segments: Vec<OffsetTable>,
    /// The offset of each tile of a chunk within a plane.
    tile_offsets: OffsetTable,
}

impl Int16WinogradConv {
    pub fn new(conv: WinogradConv, context: &ParallelContext, weights: &[f32]) -> Self {
        const MAX_INPUT: f32 = i16::MAX as f32;
        let WeightLayout { src_channels, dst_channels, .. } = conv.weight_layout;
        let channels = [src_channels, dst_channels];
        let input_quantization =
            QuantizationConfig::new(weights, channels, INPUT_TRANSFORM_GAINS, MAX_INPUT);
        let mut workspace = Workspace::default();
        let transformed = conv.transform_weights(context, weights, &mut workspace);
        let layout = conv.get_transformed_weight_layout(1);
        let pair_count = src_channels.div_ceil(2);
        let segment_count = pair_count.div_ceil(MAX_SEGMENT_PAIRS);
        let segment_pairs = pair_count.div_ceil(segment_count);
        let dimensions = [dst_channels, TILE_AREA * segment_count, 2 * segment_pairs];
        let weights = QuantizedRhs::new(context, dimensions, MAX_INPUT, |block, segment, k| {
            let element = segment / segment_count;
            let channel = segment % segment_count * 2 * segment_pairs + k;
            if channel >= src_channels {
                return ZERO_BLOCK;
            }
            let offset = block * layout.block_stride + element * layout.column_stride + channel;
            input_quantization.equalize_weights(channel, transformed[offset])
        });
        let offsets =
            OffsetTable::blocked(pair_count, conv.get_chunk_layout(pair_count).block_stride);
        let get_segment = |index| {
            offsets.view().iter().copied().skip(index * segment_pairs).take(segment_pairs).collect()
        };
        let segments = (0..segment_count).map(get_segment).collect();
        let tile_offsets = OffsetTable::strided(conv.tiles_per_chunk(), LANES);
        Self { conv, input_quantization, weights, pair_count, segments, tile_offsets }
    }

    pub fn forward(&self, args: ConvArgs, destination: &mut Destination) {
        let ConvArgs { context, workspace, image_count, input, .. } = args;
        let conv = &self.conv;
        let isa = context.isa;
        let strips = Strips { image_count, height: conv.dst_tile_size };
        let lens @ [ring_len, src_len, dst_len, rows_len] =
            conv.get_scratch_lens(self.pair_count, conv.get_chunk_layout(self.pair_count));
        let all_strips = 0..image_count * conv.strips_per_image;
        let weight_count = conv.weight_layout.src_channels * conv.weight_layout.dst_channels;
        if all_strips.len() > conv.strips_per_chunk || weight_count <= MAX_CACHED_WEIGHTS {
            let panel_width =
                if destination.supports_channel_ranges() { MAX_PANEL_WIDTH } else { usize::MAX };
            return destination.write_strips(context, strips, |scratch, partition, writer| {
                let [ring_buffer, src_tiles, dst_tiles, rows] = scratch.reserve_slices(lens);
                let mut src = QuantizingReader::new(input, &self.input_quantization);
                for chunk in split_chunks(partition.clone(), conv.strips_per_chunk) {
                    let strips = || conv.iter_strips(&partition, chunk.clone());
                    let scales = self.read_chunk(isa, &mut src, strips(), ring_buffer, src_tiles);
                    for panel in split_chunks(conv.dst_blocks(), panel_width) {
                        self.gemm(isa, 0..TILE_AREA, panel.clone(), src_tiles, &scales, dst_tiles);
                        for strip in strips() {
                            conv.write_strip(isa, (dst_tiles, panel.clone()), strip, rows, writer);
                        }
                    }
                }
            });
        }
        // With at most one chunk of tiles, loading the weights dominates. So each thread transforms
        // all tiles, and multiplies them by the weights of a subset of the tile elements.
        let dst_tiles = workspace.transformed.reserve_blocks(dst_len);
        let plane_len = dst_len / TILE_AREA;
        let task_planes = TILE_AREA.div_ceil(context.thread_count());
        let tasks = dst_tiles.chunks_mut(task_planes * plane_len).enumerate();
        context.run_tasks(tasks, |scratch, (task, dst_tiles)| {
            let [ring_buffer, src_tiles] = scratch.reserve_slices([ring_len, src_len]);
            let mut src = QuantizingReader::new(input, &self.input_quantization);
            let strips = conv.iter_strips(&all_strips, all_strips.clone());
            let scales = self.read_chunk(isa, &mut src, strips, ring_buffer, src_tiles);
            let elements = task * task_planes..task * task_planes + dst_tiles.len() / plane_len;
            self.gemm(isa, elements, conv.dst_blocks(), src_tiles, &scales, dst_tiles);
        });
        destination.write_strips(context, strips, |scratch, partition, writer| {
            for strip in conv.iter_strips(&all_strips, 0..partition.end).skip(partition.start) {
                let rows = scratch.reserve_blocks(rows_len);
                conv.write_strip(isa, (dst_tiles, conv.dst_blocks()), strip, rows, writer);
            }
        });
    }

    /// Transforms the tiles of `strips` into `src_tiles`, and returns their quantization scales.
    fn read_chunk(
        &self,
        isa: IsaToken,
        src: &mut QuantizingReader,
        strips: impl Iterator<Item = Strip>,
        ring_buffer: &mut [ChannelBlock],
        src_tiles: &mut [ChannelBlock],
    ) -> Vec<f32> {
        let conv = &self.conv;
        let mut scales = Vec::with_capacity(conv.tiles_per_chunk());
        for strip in strips {
            if !strip.continues_image {
                src.calibrate_image(strip.image);
            }
            conv.read_strip(
                (isa, transform_tiles::<Int16InputTransform>),
                (src, self.pair_count),
                strip,
                ring_buffer,
                (src_tiles, conv.get_chunk_layout(self.pair_count)),
            );
            scales.resize(strip.first_tile + conv.tiles_per_strip, src.quantization_scale);
        }
        scales
    }

    /// Computes the channel blocks `panel` of one plane of `dst_tiles` for each of the tile
    /// `elements`. `scales` holds the quantization scale of each source tile.
    fn gemm(
        &self,
        isa: IsaToken,
        elements: Range<usize>,
        panel: Range<usize>,
        src_tiles: &[ChannelBlock],
        scales: &[f32],
        dst_tiles: &mut [ChannelBlock],
    ) {
        let src_layout = self.conv.get_chunk_layout(self.pair_count);
        let dst_layout = self.conv.get_chunk_layout(panel.len() * LANES);
        let block_stride = dst_layout.block_stride;
        let tile_offsets = self.tile_offsets.prefix(scales.len());
        let rows = self.conv.unit_offsets.prefix(scales.len());
        for (element, plane) in elements.zip(dst_tiles.chunks_mut(dst_layout.column_stride)) {
            let values = src_tiles[element * src_layout.column_stride..].as_flattened();
            for (index, offsets) in self.segments.iter().enumerate() {
                let lhs = Lhs { values, rows: tile_offsets, depth: offsets.view() };
                let dst = Dst { blocks: plane, rows, block_stride, accumulate: index > 0 };
                let segment = element * self.segments.len() + index;
                self.weights.gemm(isa, lhs, scales, segment, panel.clone(), dst);
            }
        }
    }
}
