//! The symmetric rank-k update that adds HᵀH to an upper triangle. Strips of its rows are
//! partitioned among the threads, and each element is accumulated in batch order.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16, i16x32, i32x16};

use super::PanelStore;
use super::panel::{
    self, CORRECTIONS_OFFSET, F32_PITCH, INT8_PANEL_LEN, PANEL_HEIGHT, PANEL_WIDTH, ROW_PAIRS,
    SCALES_OFFSET,
};
use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK};
use crate::gemm::{Dst, Lhs, OffsetTable, Rhs, gemm, gemm_int8};
use crate::memory::AlignedBuffer;
use crate::parallel::{ParallelContext, split_chunks};

/// The number of result rows in a strip: a multiple of the panel width and of the register tile.
const STRIP_HEIGHT: usize = 96;
/// The stride between the column blocks of a strip's sums.
const SUM_PITCH: usize = STRIP_HEIGHT + 1;
/// The number of panels whose sums stay in cache during one pass over all batches.
const CHUNK_PANELS: usize = 16;
/// The number of right-hand panels in one int8 GEMM.
const INT8_GEMM_PANELS: usize = 4;

/// Adds HᵀH to the square matrix `sum`, with H restricted to `batches` and `columns`.
pub fn add_gram(
    context: &mut ParallelContext,
    panels: &PanelStore,
    batches: Range<usize>,
    columns: Range<usize>,
    sum: &mut [f32],
) {
    // Later strips of the triangle are narrower, so a zigzag assignment balances the load.
    let task_count = context.thread_count().min(columns.len().div_ceil(STRIP_HEIGHT));
    let mut tasks: Vec<_> = (0..task_count).map(|_| Vec::new()).collect();
    let zigzag = (0..task_count).chain((0..task_count).rev()).cycle();
    for (strip, task) in sum.chunks_mut(STRIP_HEIGHT * columns.len()).enumerate().zip(zigzag) {
        tasks[task].push(strip);
    }
    context.run_tasks(tasks, |scratch, strips| {
        for (index, sum) in strips {
            let top = columns.start + index * STRIP_HEIGHT;
            let rows = top..columns.end.min(top + STRIP_HEIGHT);
            add_strip(panels, batches.clone(), rows, columns.clone(), sum, scratch);
        }
    });
}

/// Adds the `rows` of HᵀH to `sum`, from the diagonal to the end of `columns`.
fn add_strip(
    panels: &PanelStore,
    batches: Range<usize>,
    rows: Range<usize>,
    columns: Range<usize>,
    sum: &mut [f32],
    scratch: &mut AlignedBuffer,
) {
    let to_panels =
        |range: Range<usize>| range.start / PANEL_WIDTH..range.end.div_ceil(PANEL_WIDTH);
    let [totals, packed_lhs, int_sums] = scratch.reserve_slices([
        2 * CHUNK_PANELS * SUM_PITCH,
        STRIP_HEIGHT / LANES * (ROW_PAIRS + 1),
        INT8_GEMM_PANELS * SUM_PITCH,
    ]);
    let isa = panels.isa;
    let is_int8 = isa.allows_quantization();
    let (pitch, depth) =
        if is_int8 { (ROW_PAIRS + 1, ROW_PAIRS) } else { (F32_PITCH, PANEL_HEIGHT) };
    let lhs_rows = OffsetTable::blocked(rows.len(), pitch);
    let depth = OffsetTable::strided(depth, LANES);
    let dst_rows = OffsetTable::strided(rows.len(), 1);

    for chunk in split_chunks(to_panels(rows.start..columns.end), CHUNK_PANELS) {
        totals.fill(ZERO_BLOCK);
        for batch in batches.clone() {
            let lhs_panels = panels.get_panels(batch, to_panels(rows.clone()));
            let rhs_panels = panels.get_panels(batch, chunk.clone());
            let values = lhs_panels.as_flattened();
            let lhs = Lhs { values, rows: lhs_rows.view(), depth: depth.view() };
            let rows = dst_rows.view();
            if !is_int8 {
                let rhs = Rhs::packed(rhs_panels, F32_PITCH, chunk.len() * PANEL_WIDTH);
                let dst = Dst { blocks: totals, rows, block_stride: SUM_PITCH, accumulate: true };
                gemm(isa, lhs, rhs, dst);
                continue;
            }
            for (src, dst) in
                lhs_panels.chunks(INT8_PANEL_LEN).zip(packed_lhs.chunks_mut(2 * pitch))
            {
                let (low, high) = dst.split_at_mut(pitch);
                dispatch!(isa.level(), simd => panel::pack_lhs(simd, src, low, high));
            }
            let lhs = Lhs { values: packed_lhs.as_flattened(), ..lhs };
            let groups = rhs_panels.chunks(INT8_GEMM_PANELS * INT8_PANEL_LEN);
            for (group, totals) in groups.zip(totals.chunks_mut(2 * INT8_GEMM_PANELS * SUM_PITCH)) {
                let rhs = Rhs::packed(group, INT8_PANEL_LEN, group.len() / INT8_PANEL_LEN * LANES);
                let dst =
                    Dst { blocks: int_sums, rows, block_stride: SUM_PITCH, accumulate: false };
                gemm_int8(isa, lhs, rhs, dst);
                dispatch!(isa.level(), simd => {
                    add_dequantized(simd, lhs_panels, group, int_sums, totals)
                });
            }
        }
        let first_column = chunk.start * PANEL_WIDTH - columns.start;
        for (row, sum) in sum.chunks_mut(columns.len()).enumerate() {
            let blocks = sum[first_column..].chunks_mut(LANES).take(2 * chunk.len());
            for (sum, totals) in blocks.zip(totals.chunks(SUM_PITCH)) {
                sum.iter_mut().zip(&totals[row]).for_each(|(sum, total)| *sum += total);
            }
        }
    }
}

/// Dequantizes `int_sums`, the 16-bit products of `lhs_panels` and `rhs_panels`, and adds the
/// results to `totals`.
#[inline(always)]
fn add_dequantized<S: Simd>(
    simd: S,
    lhs_panels: &[ChannelBlock],
    rhs_panels: &[ChannelBlock],
    int_sums: &[ChannelBlock],
    totals: &mut [ChannelBlock],
) {
    let panels = rhs_panels.chunks(INT8_PANEL_LEN).zip(int_sums.chunks(SUM_PITCH));
    for ((rhs, int_sums), totals) in panels.zip(totals.chunks_mut(2 * SUM_PITCH)) {
        let corrections = rhs[CORRECTIONS_OFFSET].load(simd).bitcast::<i16x32<S>>();
        let rhs_scales = [rhs[SCALES_OFFSET].load(simd), rhs[SCALES_OFFSET + 1].load(simd)];
        let (low, high) = totals.split_at_mut(SUM_PITCH);
        for (index, lhs) in lhs_panels.chunks(INT8_PANEL_LEN).enumerate() {
            let rows = index * PANEL_WIDTH..(index + 1) * PANEL_WIDTH;
            let outputs = low[rows.clone()].iter_mut().zip(&mut high[rows.clone()]);
            let inputs = lhs[SCALES_OFFSET..].as_flattened().iter().zip(&int_sums[rows]);
            for ((&lhs_scale, sums), (low, high)) in inputs.zip(outputs) {
                let sums = sums.load(simd).bitcast::<i16x32<S>>() - corrections;
                let sums = sums.bitcast::<i32x16<S>>();
                let sums = [f32x16::float_from((sums << 16) >> 16), f32x16::float_from(sums >> 16)];
                low.store((sums[0] * rhs_scales[0]).mul_add(lhs_scale, low.load(simd)));
                high.store((sums[1] * rhs_scales[1]).mul_add(lhs_scale, high.load(simd)));
            }
        }
    }
}
