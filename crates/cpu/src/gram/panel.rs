//! The two storage formats of a panel, which is 32 columns of one batch of a design matrix.
//!
//! The f32 format holds all rows of the first block of columns, then all rows of the second.
//!
//! In the int8 format, word i of a block holds two rows of column i, then the same two rows of
//! column i + 16. Each column is scaled to an L2 norm of at most √2¹⁵. By the Cauchy–Schwarz
//! inequality, the dot product of any two columns then fits in 16 bits, and with 16-bit
//! accumulators a vector computes four times as many products as in f32.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x64, u32x16};

use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK};
use crate::simd::{prefetch, round_to_int};

pub const PANEL_HEIGHT: usize = flcnn_compute::MATRIX_BATCH_ROWS;
pub const PANEL_WIDTH: usize = flcnn_compute::MATRIX_COLUMN_ALIGNMENT;

/// The stride between the two blocks of a row. It is odd, so that they map to different cache sets.
pub const F32_PITCH: usize = PANEL_HEIGHT + 1;
pub const F32_PANEL_LEN: usize = 2 * F32_PITCH;

/// An int8 panel starts with one block per pair of rows.
pub const ROW_PAIRS: usize = PANEL_HEIGHT / 2;
/// The offset of the two blocks that hold each column's quantization scale.
pub const SCALES_OFFSET: usize = ROW_PAIRS;
/// The offset of the block that holds [`ZERO_POINT`] times each column's sum, in 16 bits.
pub const CORRECTIONS_OFFSET: usize = ROW_PAIRS + 2;
pub const INT8_PANEL_LEN: usize = ROW_PAIRS + 3;

/// The largest quantized magnitude. Adding it makes the left operand unsigned, as `vpmaddubsw`
/// requires, and the sum of two products, at most 2 · 180 · 90, still cannot saturate.
const ZERO_POINT: u8 = 90;
/// The largest L2 norm of a scaled column. Rounding may add √256 / 2 to it, and the remaining
/// margin below 181 allows for f32 rounding error.
const MAX_COLUMN_NORM: f32 = 172.5;

/// Packs panel `index` of the row-major matrix `rows` into `out`, in the f32 format. Missing rows
/// and columns are zero.
pub fn pack_f32(rows: &[f32], column_count: usize, index: usize, out: &mut [ChannelBlock]) {
    let columns = index * PANEL_WIDTH..column_count.min((index + 1) * PANEL_WIDTH);
    if columns.len() < PANEL_WIDTH || rows.len() < PANEL_HEIGHT * column_count {
        out.fill(ZERO_BLOCK);
    }
    for (row_index, row) in rows.chunks_exact(column_count).enumerate() {
        for (half, values) in row[columns.clone()].chunks(LANES).enumerate() {
            prefetch(values.as_ptr().wrapping_add(PANEL_WIDTH));
            let block = &mut out[half * F32_PITCH + row_index];
            match values.first_chunk() {
                Some(full_block) => *block = *full_block,
                None => block[..values.len()].copy_from_slice(values),
            }
        }
    }
}

/// Converts `f32_panel` to the int8 format.
#[inline(always)]
pub fn quantize<S: Simd>(simd: S, f32_panel: &[ChannelBlock], int8_panel: &mut [ChannelBlock]) {
    int8_panel.fill(ZERO_BLOCK);
    for (half, rows) in f32_panel.chunks(F32_PITCH).enumerate() {
        let rows = &rows[..PANEL_HEIGHT];
        let shift = 16 * half as u32;
        let mut max_abs = f32x16::splat(simd, 1e-30);
        for row in rows {
            max_abs = max_abs.max(row.load(simd).abs());
        }
        // Values are divided by the maximum first, so that no square overflows or underflows.
        let inverse_max = max_abs.recip();
        let mut square_sum = ZERO_BLOCK.load(simd);
        for row in rows {
            let normalized = row.load(simd) * inverse_max;
            square_sum = normalized.mul_add(normalized, square_sum);
        }
        let relative_scale = (square_sum.sqrt() / MAX_COLUMN_NORM).max(1.0 / f32::from(ZERO_POINT));
        // A non-finite value makes the scale NaN, and hence every product with its column.
        let scale = max_abs * relative_scale + square_sum * 0.0;
        let inverse_scale = scale.recip();
        let mut column_sum = u32x16::splat(simd, 0);
        for ([even, odd], out) in rows.as_chunks().0.iter().zip(&mut *int8_panel) {
            let even = round_to_int(even.load(simd), inverse_scale);
            let odd = round_to_int(odd.load(simd), inverse_scale);
            column_sum += even + odd;
            let pair = (even & 0xff) | ((odd & 0xff) << 8);
            out.store(f32x16::from_bits(out.load(simd).to_bits() | (pair << shift)));
        }
        int8_panel[SCALES_OFFSET + half].store(scale);
        let correction = ((column_sum * u32::from(ZERO_POINT)) & 0xffff) << shift;
        let corrections = &mut int8_panel[CORRECTIONS_OFFSET];
        corrections.store(f32x16::from_bits(corrections.load(simd).to_bits() | correction));
    }
}

/// Converts `int8_panel` to the f32 format.
#[inline(always)]
pub fn dequantize<S: Simd>(simd: S, int8_panel: &[ChannelBlock], f32_panel: &mut [ChannelBlock]) {
    let (low, high) = f32_panel.split_at_mut(F32_PITCH);
    let scales = [int8_panel[SCALES_OFFSET].load(simd), int8_panel[SCALES_OFFSET + 1].load(simd)];
    let row_pairs = low.as_chunks_mut::<2>().0.iter_mut().zip(high.as_chunks_mut::<2>().0);
    for (block, (low, high)) in int8_panel[..ROW_PAIRS].iter().zip(row_pairs) {
        let words = block.load(simd).bitcast::<i32x16<S>>();
        low[0].store(f32x16::float_from((words << 24) >> 24) * scales[0]);
        low[1].store(f32x16::float_from((words << 16) >> 24) * scales[0]);
        high[0].store(f32x16::float_from((words << 8) >> 24) * scales[1]);
        high[1].store(f32x16::float_from(words >> 24) * scales[1]);
    }
}

/// Packs `int8_panel` as the left operand of the int8 GEMM: unsigned, with each row pair duplicated
/// to fill a word. The first block of columns goes to `low`, and the second to `high`.
#[inline(always)]
pub fn pack_lhs<S: Simd>(
    simd: S,
    int8_panel: &[ChannelBlock],
    low: &mut [ChannelBlock],
    high: &mut [ChannelBlock],
) {
    for ((block, low), high) in int8_panel[..ROW_PAIRS].iter().zip(low).zip(high) {
        let words = (block.load(simd).bitcast::<u8x64<S>>() + ZERO_POINT).bitcast::<u32x16<S>>();
        low.store(f32x16::from_bits((words & 0xffff) | (words << 16)));
        high.store(f32x16::from_bits((words & 0xffff_0000) | (words >> 16)));
    }
}
