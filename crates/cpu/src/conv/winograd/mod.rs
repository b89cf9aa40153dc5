//! Winograd convolution, for 3×3 and 5×5 kernels with stride 1. It needs 25% and 36%, respectively,
//! of the multiplications of direct convolution: 36 GEMMs, one per element of a transformed tile.
//!
//! This module divides feature maps into tiles and transforms them. The GEMMs are in `float` and
//! `int16`.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod float;
mod int16;
mod tile_layout;
mod transform;

use std::ops::Range;

use flcnn_compute::Axis;

use super::weight_layout::WeightLayout;
use super::{Direction, Geometry, Workspace};
use crate::activations::{PixelSource, Writer};
use crate::block::{ChannelBlock, LANES, count_blocks};
use crate::gemm::{Dst, Lhs, OffsetTable, Rhs, gemm_f32};
use crate::isa::IsaToken;
use crate::parallel::ParallelContext;
pub use int16::Int16WinogradConv;
use tile_layout::{TileLayout, TransformFn, transform_tiles};
use transform::{AdjointEvaluation, Evaluation, InputTransform, IntegerPoints, TILE_SIZE};

/// The number of elements in a transformed tile.
const TILE_AREA: usize = TILE_SIZE * TILE_SIZE;

/// Tiles per GEMM: enough to amortize a pass over the weights.
const CHUNK_TILES: usize = 48;

/// The transforms and the GEMM for one kernel size and one operand type.
struct Routines {
    /// The number of depth indices in one operand word: 1 for f32, 2 for bf16.
    values_per_word: usize,
    transform_src: TransformFn,
    transform_kernel: TransformFn,
    transform_kernel_adjoint: TransformFn,
    transform_dst: TransformFn,
    transform_dst_adjoint: TransformFn,
    gemm: fn(IsaToken, Lhs, Rhs, Dst),
}

impl Routines {
    /// `KERNEL` is the side length of the kernel, and `DST` the side length of a destination tile.
    fn for_f32<const KERNEL: usize, const DST: usize>() -> Self {
        type P = IntegerPoints;
        Self {
            values_per_word: 1,
            transform_src: transform_tiles::<InputTransform<P>>,
            transform_kernel: transform_tiles::<Evaluation<P, KERNEL, true>>,
            transform_kernel_adjoint: transform_tiles::<AdjointEvaluation<P, KERNEL, true>>,
            transform_dst: transform_tiles::<AdjointEvaluation<P, DST, false>>,
            transform_dst_adjoint: transform_tiles::<Evaluation<P, DST, false>>,
            gemm: gemm_f32,
        }
    }
}

/// A Winograd convolution in one direction.
pub struct WinogradConv {
    weight_layout: WeightLayout,
    routines: Routines,
    direction: Direction,
    kernel_size: usize,
    /// The side length of a destination tile.
    dst_tile_size: usize,
    /// The source row and column at which the first tile starts.
    src_origin: [isize; 2],
    strips_per_image: usize,
    tiles_per_strip: usize,
    strips_per_chunk: usize,
    /// The offsets 0, 1, 2, ...
    unit_offsets: OffsetTable,
}

/// One row of tiles of one image.
#[derive(Clone, Copy)]
struct Strip {
    image: usize,
    top: usize,
    /// The index of the strip's first tile within its chunk.
    first_tile: usize,
    /// Whether the previous strip that this thread read is directly above, in the same image.
    continues_image: bool,
}

impl WinogradConv {
    /// Returns whether Winograd applies to `geometry` and is faster than direct convolution.
    pub fn is_supported(geometry: &Geometry) -> bool {
        let Geometry { input, output, window, .. } = *geometry;
        let size = window.rows.size;
        let is_valid = |axis: Axis| axis.stride == 1 && axis.size == size && matches!(size, 3 | 5);
        if !is_valid(window.rows) || !is_valid(window.columns) {
            return false;
        }
        // With few channels, or tiles that are mostly padding, the transforms exceed the saving.
        let tile_size = TILE_SIZE + 1 - size;
        let tile_count = output.height.div_ceil(tile_size) * output.width.div_ceil(tile_size);
        input.channels.min(output.channels) >= 8
            && 3 * tile_count * TILE_AREA <= 2 * output.pixel_count() * size * size
    }

    /// The GEMM operands are bf16 if `allows_bf16` is set and the source channel count is even.
    pub fn new(geometry: Geometry, direction: Direction, allows_bf16: bool) -> Self {
        let window = geometry.window;
        let [src, dst] = geometry.get_src_and_dst(direction);
        let kernel_size = window.rows.size;
        let mut tap_order = Vec::from_iter(0..window.tap_count());
        let mut padding = [window.rows.padding_before, window.columns.padding_before];
        if direction == Direction::Backward {
            tap_order.reverse();
            padding = padding.map(|padding| kernel_size - 1 - padding);
        }
        let dst_tile_size = TILE_SIZE + 1 - kernel_size;
        let tiles_per_strip = dst.width.div_ceil(dst_tile_size);
        let strips_per_chunk = CHUNK_TILES.div_ceil(tiles_per_strip);
        let max_gemm_rows = src.channels.max(strips_per_chunk * tiles_per_strip);
        Self {
            weight_layout: WeightLayout::new(geometry, direction, tap_order),
            routines: match (kernel_size, allows_bf16 && src.channels.is_multiple_of(2)) {
                #[cfg(target_arch = "x86_64")]
                (3, true) => Routines::for_bf16::<3, 4>(direction),
                #[cfg(target_arch = "x86_64")]
                (_, true) => Routines::for_bf16::<5, 2>(direction),
                (3, _) => Routines::for_f32::<3, 4>(),
                _ => Routines::for_f32::<5, 2>(),
            },
            direction,
            kernel_size,
            dst_tile_size,
            src_origin: padding.map(|padding| -(padding as isize)),
            strips_per_image: dst.height.div_ceil(dst_tile_size),
            tiles_per_strip,
            strips_per_chunk,
            unit_offsets: OffsetTable::strided(max_gemm_rows, 1),
        }
    }

    fn tiles_per_chunk(&self) -> usize {
        self.strips_per_chunk * self.tiles_per_strip
    }

    /// Returns the indices of all blocks of a destination pixel.
    fn dst_blocks(&self) -> Range<usize> {
        0..count_blocks(self.weight_layout.dst_channels)
    }

    /// Returns the layout of a chunk of transformed tiles, with one plane per tile element. Odd
    /// strides map the planes, and the blocks of a tile, to different cache sets.
    fn get_chunk_layout(&self, channel_count: usize) -> TileLayout {
        self.get_grouped_layout(channel_count, 1, 1)
    }

    /// Like [`Self::get_chunk_layout`], for groups of `group_size` tiles in `group_len` blocks.
    fn get_grouped_layout(
        &self,
        channel_count: usize,
        group_size: usize,
        group_len: usize,
    ) -> TileLayout {
        let block_stride = (self.tiles_per_chunk().div_ceil(group_size) * group_len) | 1;
        let plane_len = (count_blocks(channel_count) * block_stride) | 1;
        let planar = TileLayout::planar(TILE_SIZE, plane_len, block_stride);
        TileLayout { group_stride: group_len, ..planar }
    }

    /// Returns the layout of the transformed weights, which have one tile per source channel.
    fn get_transformed_weight_layout(&self, values_per_word: usize) -> TileLayout {
        let plane_len = (self.weight_layout.group_depth / values_per_word) | 1;
        TileLayout::planar(TILE_SIZE, plane_len, TILE_AREA * plane_len)
    }

    /// Returns the layout of the packed weights, before their transform.
    fn get_packed_weight_layout(&self) -> TileLayout {
        let layout = &self.weight_layout;
        TileLayout::planar(self.kernel_size, layout.group_depth, layout.depth())
    }

    /// Returns the layout of a strip of pixels, in which row y is at `get_slot(y) * row_len`.
    fn get_pixel_layout(
        &self,
        row_len: usize,
        pixel_len: usize,
        get_slot: impl Fn(usize) -> usize,
    ) -> TileLayout {
        TileLayout {
            row_offsets: std::array::from_fn(|y| get_slot(y) * row_len),
            column_stride: pixel_len,
            group_stride: self.dst_tile_size * pixel_len,
            block_stride: 1,
            first_tile: 0,
        }
    }

    /// Returns the layout and the row length of a destination strip of `pixel_len`-block pixels.
    fn get_dst_strip_layout(&self, pixel_len: usize) -> (TileLayout, usize) {
        let row_len = self.tiles_per_strip * self.dst_tile_size * pixel_len;
        (self.get_pixel_layout(row_len, pixel_len, |y| y), row_len)
    }

    /// Returns the lengths of a thread's scratch slices, for source pixels of `src_words` words:
    /// the source rows of a strip, the source and the destination tiles of a chunk, and the
    /// destination rows of a strip.
    fn get_scratch_lens(&self, src_words: usize, src_layout: TileLayout) -> [usize; 4] {
        let src_width = self.tiles_per_strip * self.dst_tile_size + self.kernel_size - 1;
        [
            TILE_SIZE * src_width * count_blocks(src_words),
            TILE_AREA * src_layout.column_stride,
            TILE_AREA * self.get_chunk_layout(self.weight_layout.dst_channels).column_stride,
            self.dst_tile_size * self.get_dst_strip_layout(self.dst_blocks().len()).1,
        ]
    }

    /// Packs and transforms `weights`, and returns the result, which is in `workspace.transformed`.
    pub fn transform_weights<'a>(
        &self,
        context: &ParallelContext,
        weights: &[f32],
        workspace: &'a mut Workspace,
    ) -> &'a [ChannelBlock] {
        let packed = self.weight_layout.pack_weights(context, weights, &mut workspace.packed);
        let packed_layout = self.get_packed_weight_layout();
        let layout = self.get_transformed_weight_layout(self.routines.values_per_word);
        let transformed =
            workspace.transformed.reserve_blocks(self.dst_blocks().len() * layout.block_stride);
        let tile_count = self.weight_layout.group_depth;
        context.for_each_chunk(transformed, layout.block_stride, |block, out| {
            let src = (&packed[block * packed_layout.block_stride..], packed_layout);
            (self.routines.transform_kernel)(context.isa, src, (out, layout), tile_count, LANES);
        });
        transformed
    }

    /// Returns the strips of one `chunk` of a thread's `partition`.
    fn iter_strips(
        &self,
        partition: &Range<usize>,
        chunk: Range<usize>,
    ) -> impl Iterator<Item = Strip> {
        let (partition_start, chunk_start) = (partition.start, chunk.start);
        chunk.map(move |index| Strip {
            image: index / self.strips_per_image,
            top: index % self.strips_per_image * self.dst_tile_size,
            first_tile: (index - chunk_start) * self.tiles_per_strip,
            continues_image: index > partition_start && index % self.strips_per_image > 0,
        })
    }

    /// Reads the source rows of `strip`, whose pixels have `src_words` words, and transforms them
    /// into `tiles`. Adjacent strips overlap, so `ring_buffer` retains the rows for the next strip.
    fn read_strip(
        &self,
        (isa, transform): (IsaToken, TransformFn),
        (src, src_words): (&impl PixelSource, usize),
        strip: Strip,
        ring_buffer: &mut [ChannelBlock],
        (tiles, layout): (&mut [ChannelBlock], TileLayout),
    ) {
        let Strip { image, top, first_tile, continues_image } = strip;
        let [first_row, first_column] = self.src_origin;
        let row_len = ring_buffer.len() / TILE_SIZE;
        let reused_rows = if continues_image { TILE_SIZE - self.dst_tile_size } else { 0 };
        for y in top + reused_rows..top + TILE_SIZE {
            let out = &mut ring_buffer[y % TILE_SIZE * row_len..][..row_len];
            src.read_padded_row(image, first_row + y as isize, first_column, out);
        }
        let pixel_len = count_blocks(src_words);
        let ring_layout = self.get_pixel_layout(row_len, pixel_len, |y| (top + y) % TILE_SIZE);
        let dst = (tiles, layout.starting_at(first_tile));
        transform(isa, (ring_buffer, ring_layout), dst, self.tiles_per_strip, src_words);
    }

    /// Applies the output transform to the `tiles` of `strip`, which hold the channel blocks
    /// `panel`, and writes the resulting `rows`.
    fn write_strip(
        &self,
        isa: IsaToken,
        (tiles, panel): (&[ChannelBlock], Range<usize>),
        strip: Strip,
        rows: &mut [ChannelBlock],
        writer: &mut Writer,
    ) {
        let (layout, row_len) = self.get_dst_strip_layout(panel.len());
        let channel_count =
            self.weight_layout.dst_channels.min(panel.end * LANES) - panel.start * LANES;
        let src = (tiles, self.get_chunk_layout(channel_count).starting_at(strip.first_tile));
        (self.routines.transform_dst)(
            isa,
            src,
            (rows, layout),
            self.tiles_per_strip,
            channel_count,
        );
        let values = &rows[..self.dst_tile_size * row_len];
        writer.write_channels(strip.image, strip.top, panel, values, row_len);
    }
}
