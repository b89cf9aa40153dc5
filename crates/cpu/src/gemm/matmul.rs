//! Parallel multiplication of row-major matrices of any size. The result is partitioned among the
//! threads, and each partition is computed in cache-sized tiles of packed operands.

use std::ops::Range;

use super::packing::{Matrix, Pairing, Region, iter_cache_lines};
#[cfg(amx)]
use super::{AmxDst, AmxTiles, AmxToken};
use super::{Dst, Lhs, OffsetTable, Rhs, gemm_bf16, gemm_f32};
use crate::block::{LANES, count_blocks};
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::parallel::{ParallelContext, split_chunks, split_evenly};
use crate::simd::{gather_blocks, prefetch};

/// The maximum size of a [`CacheTile`].
#[derive(Clone, Copy)]
struct TileSize {
    height: usize,
    /// In blocks.
    width: usize,
    depth: usize,
    /// The number of column blocks in one GEMM call.
    panel_width: usize,
}

impl TileSize {
    /// If one dimension is small, the matrix without that dimension is comparatively large, and
    /// loading it would take as long as the arithmetic. That matrix is then read in long contiguous
    /// ranges and prefetched during the GEMM: in f32, between narrow panels.
    fn choose(height: usize, width: usize, depth: usize, rhs: Matrix, is_bf16: bool) -> Self {
        const SMALL_DIMENSION: usize = 64;
        let (values_per_word, panel_width) = if is_bf16 { (2, width) } else { (1, 2) };
        let [max_height, max_width, max_depth, panel_width] = match () {
            () if width * LANES <= SMALL_DIMENSION => [12, width, 2048, width],
            () if depth <= SMALL_DIMENSION => [12, 128, depth, panel_width],
            () if height <= SMALL_DIMENSION && rhs.is_transposed => [height, 4, 2048, 4],
            () if height <= SMALL_DIMENSION => [height, 64, 16 * values_per_word, panel_width],
            () => [256, 16, 128 * values_per_word, 16],
        };
        Self {
            height: height.min(max_height),
            width: width.min(max_width),
            depth: depth.min(max_depth),
            panel_width,
        }
    }
}

/// Computes `out = lhs · rhs`, with `out` in row-major order.
pub fn matmul(
    context: &mut ParallelContext,
    isa: IsaToken,
    lhs: Matrix,
    rhs: Matrix,
    out: &mut [f32],
) {
    let [row_count, _] = lhs.dimensions();
    let column_count = out.len() / row_count;
    let block_count = count_blocks(column_count);
    // Each thread packs its rows of `lhs` and its columns of `rhs`, so the thread grid with the
    // most nearly square partitions packs the least data.
    let get_grid_width = |grid_height: usize| block_count.min(context.thread_count() / grid_height);
    let estimate_cost = |&grid_height: &usize| {
        let height = row_count.div_ceil(grid_height);
        let width = block_count.div_ceil(get_grid_width(grid_height)) * LANES;
        height * width + LANES * (height + width)
    };
    let grid_heights = 1..=context.thread_count().min(row_count);
    let grid_height = grid_heights.min_by_key(estimate_cost).unwrap_or(1);
    let grid_width = get_grid_width(grid_height);

    let mut out_rows = out.chunks_mut(column_count);
    let mut partitions = Vec::new();
    for rows in split_evenly(row_count, grid_height) {
        let mut remaining: Vec<_> = out_rows.by_ref().take(rows.len()).collect();
        for blocks in split_evenly(block_count, grid_width) {
            let columns = blocks.start * LANES..column_count.min(blocks.end * LANES);
            let out =
                remaining.iter_mut().filter_map(|row| row.split_off_mut(..columns.len())).collect();
            partitions.push(Partition { first_row: rows.start, columns, out });
        }
    }
    #[cfg(amx)]
    if let Some(amx) = AmxToken::new(isa) {
        return context.run_tasks(partitions, |scratch, task| task.run_amx(amx, lhs, rhs, scratch));
    }
    context.run_tasks(partitions, |scratch, task| task.run_simd(isa, lhs, rhs, scratch));
}

/// The submatrix of the result that one thread computes.
struct Partition<'a> {
    first_row: usize,
    columns: Range<usize>,
    /// One slice per row.
    out: Vec<&'a mut [f32]>,
}

/// The ranges that are packed and multiplied together. `rows` and `columns` are relative to the
/// [`Partition`].
struct CacheTile {
    columns: Range<usize>,
    rows: Range<usize>,
    depth: Range<usize>,
}

impl Partition<'_> {
    fn iter_tiles(&self, size: TileSize, depth: usize) -> impl Iterator<Item = CacheTile> + use<> {
        let (height, width) = (self.out.len(), self.columns.len());
        split_chunks(0..count_blocks(width), size.width).flat_map(move |blocks| {
            split_chunks(0..height, size.height).flat_map(move |rows| {
                (0..depth).step_by(size.depth).map(move |start| CacheTile {
                    columns: blocks.start * LANES..width.min(blocks.end * LANES),
                    rows: rows.start..rows.end,
                    depth: start..depth.min(start + size.depth),
                })
            })
        })
    }

    fn get_lhs_region(&self, CacheTile { rows, depth, .. }: &CacheTile) -> Region {
        [self.first_row + rows.start..self.first_row + rows.end, depth.clone()]
    }

    /// Returns `None` if the previous tile has packed the same region.
    fn get_rhs_region(&self, tile: &CacheTile, total_depth: usize) -> Option<Region> {
        let CacheTile { columns, rows, depth } = tile;
        let columns = self.columns.start + columns.start..self.columns.start + columns.end;
        (rows.start == 0 || depth.len() < total_depth).then_some([depth.clone(), columns])
    }

    #[cfg(amx)]
    fn run_amx(mut self, amx: AmxToken, lhs: Matrix, rhs: Matrix, scratch: &mut AlignedBuffer) {
        let [_, depth] = lhs.dimensions();
        let level = fearless_simd::Level::Avx512(amx.simd());
        let height = self.out.len().min(256);
        let width = count_blocks(self.columns.len()).min(16);
        let size = TileSize { height, width, depth: depth.min(512), panel_width: width };
        let row_tiles = count_blocks(height);
        let depth_tiles = count_blocks(size.depth.div_ceil(2));
        let (row_pitch, depth_pitch) = (row_tiles * LANES + 1, depth_tiles * LANES + 1);
        let contiguous_tiles = OffsetTable::strided(row_tiles.max(depth_tiles), LANES);
        let lhs_depth = OffsetTable::strided(depth_tiles, row_pitch);
        let rhs_panels = OffsetTable::strided(width, depth_pitch);
        let lens = [depth_tiles * row_pitch, width * depth_pitch, width * row_pitch];
        let [a, b, c] = scratch.reserve_slices(lens);
        for tile in self.iter_tiles(size, depth) {
            let word_count = tile.depth.len().div_ceil(2);
            lhs.pack_region(level, self.get_lhs_region(&tile), Pairing::Columns, (a, row_pitch));
            if let Some(region) = self.get_rhs_region(&tile, depth) {
                rhs.pack_region(level, region, Pairing::Rows, (b, depth_pitch));
                b.chunks_mut(depth_pitch).for_each(|panel| panel[word_count..].fill([0.0; LANES]));
            }
            amx.gemm(
                AmxTiles {
                    blocks: a,
                    panels: &contiguous_tiles.prefix(count_blocks(tile.rows.len())),
                    depth: &lhs_depth.prefix(count_blocks(word_count)),
                },
                AmxTiles {
                    blocks: b,
                    panels: &rhs_panels.prefix(count_blocks(tile.columns.len())),
                    depth: &contiguous_tiles.prefix(count_blocks(word_count)),
                },
                AmxDst {
                    blocks: c,
                    lhs_stride: LANES,
                    rhs_stride: row_pitch,
                    row_stride: 1,
                    accumulate: tile.depth.start > 0,
                },
            );
            if tile.depth.end == depth {
                for (i, row) in self.out[tile.rows].iter_mut().enumerate() {
                    gather_blocks(&c[i..], row_pitch, &mut row[tile.columns.clone()]);
                }
            }
        }
    }

    fn run_simd(mut self, isa: IsaToken, lhs: Matrix, rhs: Matrix, scratch: &mut AlignedBuffer) {
        let [_, depth] = lhs.dimensions();
        let is_bf16 = isa.allows_bf16();
        let level = isa.level();
        let block_count = count_blocks(self.columns.len());
        let size = TileSize::choose(self.out.len(), block_count, depth, rhs, is_bf16);
        let TileSize { height, width, panel_width, .. } = size;
        let reads_lhs_in_place = !lhs.is_transposed && depth == size.depth && !is_bf16;
        let (values_per_word, row_pairing, column_pairing) = match is_bf16 {
            true => (2, Pairing::Rows, Pairing::Columns),
            false => (1, Pairing::None, Pairing::None),
        };
        let word_count = size.depth.div_ceil(values_per_word);
        // Odd pitches map the blocks of a row to different cache sets.
        let (row_pitch, depth_pitch) = (height | 1, word_count | 1);
        let (lhs_rows, lhs_depth) = if reads_lhs_in_place {
            (OffsetTable::strided(height, depth), OffsetTable::strided(depth, 1))
        } else if lhs.is_transposed {
            (OffsetTable::blocked(height, depth_pitch), OffsetTable::strided(word_count, LANES))
        } else {
            (OffsetTable::strided(height, LANES), OffsetTable::blocked(word_count, row_pitch))
        };
        let dst_rows = OffsetTable::strided(height, 1);
        let a_len = (count_blocks(height) * depth_pitch).max(count_blocks(word_count) * row_pitch);
        let [a, b, c] = scratch.reserve_slices([a_len, width * depth_pitch, width * row_pitch]);

        let mut tiles = self.iter_tiles(size, depth).peekable();
        let mut prefetches = Vec::new();
        while let Some(tile) = tiles.next() {
            let [rows, columns] = self.get_lhs_region(&tile);
            let lhs_start = rows.start * depth;
            if lhs.is_transposed {
                lhs.transpose().pack_region(level, [columns, rows], row_pairing, (a, depth_pitch));
            } else if !reads_lhs_in_place {
                lhs.pack_region(level, [rows, columns], column_pairing, (a, row_pitch));
            }
            if let Some(region) = self.get_rhs_region(&tile, depth) {
                rhs.pack_region(level, region, row_pairing, (b, depth_pitch));
            }

            // During the GEMM, prefetch the output rows and the operands of the next tile.
            prefetches.clear();
            let finished_rows = if tile.depth.end == depth { tile.rows.clone() } else { 0..0 };
            if is_bf16 || panel_width < width {
                for row in &self.out[finished_rows.clone()] {
                    prefetches.extend(iter_cache_lines(&row[tile.columns.clone()]));
                }
                if let Some(next_tile) = tiles.peek() {
                    if let Some(region) = self.get_rhs_region(next_tile, depth) {
                        rhs.append_addresses(region, &mut prefetches);
                    }
                    lhs.append_addresses(self.get_lhs_region(next_tile), &mut prefetches);
                }
            }
            let values =
                if reads_lhs_in_place { &lhs.values[lhs_start..] } else { a.as_flattened() };
            let lhs = Lhs {
                values,
                rows: lhs_rows.prefix(tile.rows.len()),
                depth: lhs_depth.prefix(tile.depth.len().div_ceil(values_per_word)),
            };
            let rows = dst_rows.prefix(tile.rows.len());
            let accumulate = tile.depth.start > 0;
            let panel_count = count_blocks(tile.columns.len()).div_ceil(panel_width);
            for (panel, prefetch_range) in split_evenly(prefetches.len(), panel_count).enumerate() {
                let start = panel * panel_width;
                let column_count = (tile.columns.len() - start * LANES).min(panel_width * LANES);
                let rhs = Rhs::packed(&b[start * depth_pitch..], depth_pitch, column_count);
                let blocks = &mut c[start * row_pitch..];
                let dst = Dst { blocks, rows, block_stride: row_pitch, accumulate };
                if is_bf16 {
                    gemm_bf16(isa, lhs, rhs, dst, &prefetches[prefetch_range]);
                } else {
                    prefetches[prefetch_range].iter().for_each(|&address| prefetch(address));
                    gemm_f32(isa, lhs, rhs, dst);
                }
            }
            for (i, row) in self.out[finished_rows].iter_mut().enumerate() {
                gather_blocks(&c[i..], row_pitch, &mut row[tile.columns.clone()]);
            }
        }
    }
}
