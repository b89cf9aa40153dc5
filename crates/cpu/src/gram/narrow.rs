//! Products of a design matrix with a matrix of few columns, computed panel by panel in f32.

use std::ops::Range;

use super::PanelStore;
use super::panel::{F32_PANEL_LEN, F32_PITCH, PANEL_HEIGHT, PANEL_WIDTH};
use crate::block::{ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::gemm::{Dst, Lhs, OffsetTable, Rhs, gemm};
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;

/// A row-major right operand, zero-padded to whole blocks and a multiple of [`PANEL_WIDTH`] rows.
#[derive(Clone, Copy)]
pub struct NarrowMatrix<'a> {
    blocks: &'a [ChannelBlock],
    column_count: usize,
}

impl<'a> NarrowMatrix<'a> {
    /// Copies the row-major matrix `values` into `buffer`.
    pub fn new(values: &[f32], column_count: usize, buffer: &'a mut AlignedBuffer) -> Self {
        let row_count = (values.len() / column_count).next_multiple_of(PANEL_WIDTH);
        let row_len = count_blocks(column_count);
        let blocks = buffer.reserve_blocks(row_count * row_len);
        blocks.fill(ZERO_BLOCK);
        for (out, row) in blocks.chunks_mut(row_len).zip(values.chunks(column_count)) {
            out.as_flattened_mut()[..column_count].copy_from_slice(row);
        }
        Self { blocks, column_count }
    }

    /// Adds to `sum` the products of the panels at `indices`, each a (batch, panel) pair, with
    /// consecutive row ranges of this matrix. `rows` and `depth` address the elements of a panel.
    fn add_products(
        self,
        panels: &PanelStore,
        indices: impl Iterator<Item = (usize, usize)>,
        [rows, depth]: [&OffsetTable; 2],
        sum: &mut [f32],
        scratch: &mut AlignedBuffer,
    ) {
        let (rows, depth) = (rows.view(), depth.view());
        let row_len = count_blocks(self.column_count);
        let dst_rows = OffsetTable::strided(rows.len(), row_len);
        let [panel_buffer, totals] = scratch.reserve_slices([F32_PANEL_LEN, rows.len() * row_len]);
        totals.fill(ZERO_BLOCK);
        for ((batch, panel), blocks) in indices.zip(self.blocks.chunks(depth.len() * row_len)) {
            gemm(
                panels.isa,
                Lhs { values: panels.read_f32(batch, panel, panel_buffer), rows, depth },
                Rhs::row_major(blocks, row_len, self.column_count),
                Dst { blocks: totals, rows: dst_rows.view(), block_stride: 1, accumulate: true },
            );
        }
        for (sum, totals) in sum.chunks_mut(self.column_count).zip(totals.chunks(row_len)) {
            sum.iter_mut().zip(totals.as_flattened()).for_each(|(sum, total)| *sum += total);
        }
    }
}

/// Returns the row offsets and the column offsets of an f32 panel.
fn build_panel_offsets() -> [OffsetTable; 2] {
    [OffsetTable::strided(PANEL_HEIGHT, LANES), OffsetTable::blocked(PANEL_WIDTH, F32_PITCH)]
}

/// Returns H · `rhs`. The batches are partitioned among the threads.
pub fn matmul(
    context: &mut ParallelContext,
    panels: &PanelStore,
    batch_count: usize,
    rhs: NarrowMatrix,
) -> Vec<f32> {
    let [rows, columns] = build_panel_offsets();
    let batch_len = PANEL_HEIGHT * rhs.column_count;
    let task_batches = batch_count.div_ceil(context.thread_count()).max(1);
    let mut result = vec![0.0; batch_count * batch_len];
    let tasks = result.chunks_mut(task_batches * batch_len).enumerate();
    context.run_tasks(tasks, |scratch, (task, result)| {
        for (batch, sum) in (task * task_batches..).zip(result.chunks_mut(batch_len)) {
            let indices = (0..panels.panels_per_batch).map(|panel| (batch, panel));
            rhs.add_products(panels, indices, [&rows, &columns], sum, scratch);
        }
    });
    result
}

/// Adds Hᵀ · `rhs` to `sum`, with H restricted to `batches`. The panels are partitioned among the
/// threads.
pub fn add_transposed_matmul(
    context: &mut ParallelContext,
    panels: &PanelStore,
    batches: Range<usize>,
    rhs: NarrowMatrix,
    sum: &mut [f32],
) {
    let [rows, columns] = build_panel_offsets();
    let sum_len = PANEL_WIDTH * rhs.column_count;
    let task_panels = panels.panels_per_batch.div_ceil(context.thread_count());
    context.run_tasks(sum.chunks_mut(task_panels * sum_len).enumerate(), |scratch, (task, sum)| {
        for (panel, sum) in (task * task_panels..).zip(sum.chunks_mut(sum_len)) {
            let indices = batches.clone().map(|batch| (batch, panel));
            rhs.add_products(panels, indices, [&columns, &rows], sum, scratch);
        }
    });
}
