//! The design matrix H of least squares, with its Gram matrix HᵀH and its other products. H is
//! stored batch by batch, and each batch as panels of 32 columns.

mod narrow;
mod panel;
mod syrk;

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::dispatch;
use flcnn_compute::{DesignMatrix, DeviceError};
use memmap2::MmapMut;

use crate::block::ChannelBlock;
use crate::denormals::FlushToZeroGuard;
use crate::isa::IsaToken;
use crate::memory::{AlignedBuffer, allocate_pages};
use crate::parallel::ParallelContext;
use narrow::NarrowMatrix;
use panel::{F32_PANEL_LEN, INT8_PANEL_LEN, PANEL_HEIGHT, PANEL_WIDTH};

pub struct CpuDesignMatrix {
    context: ParallelContext,
    panels: PanelStore,
    column_count: usize,
    batch_count: usize,
    /// Holds the padded copy of a [`NarrowMatrix`].
    operand_buffer: AlignedBuffer,
}

/// The panels of all batches: int8 if `isa` allows quantization, and otherwise f32.
struct PanelStore {
    memory: MmapMut,
    panels_per_batch: usize,
    isa: IsaToken,
}

/// Returns the number of blocks in a panel.
fn get_panel_len(isa: IsaToken) -> usize {
    if isa.allows_quantization() { INT8_PANEL_LEN } else { F32_PANEL_LEN }
}

/// Returns the average storage size of one matrix element, in bytes.
pub fn get_bytes_per_value(isa: IsaToken) -> f64 {
    (get_panel_len(isa) * size_of::<ChannelBlock>()) as f64 / (PANEL_HEIGHT * PANEL_WIDTH) as f64
}

impl PanelStore {
    fn get_panels(&self, batch: usize, panels: Range<usize>) -> &[ChannelBlock] {
        let len = get_panel_len(self.isa);
        let blocks = bytemuck::cast_slice::<_, ChannelBlock>(&self.memory);
        &blocks[(batch * self.panels_per_batch + panels.start) * len..][..panels.len() * len]
    }

    fn get_batch_mut(&mut self, batch: usize) -> &mut [ChannelBlock] {
        let len = self.panels_per_batch * get_panel_len(self.isa);
        &mut bytemuck::cast_slice_mut(&mut self.memory)[batch * len..][..len]
    }

    /// Returns panel `index` of `batch` in the f32 format, dequantized into `buffer` if necessary.
    fn read_f32<'a>(
        &'a self,
        batch: usize,
        index: usize,
        buffer: &'a mut [ChannelBlock],
    ) -> &'a [f32] {
        let stored = self.get_panels(batch, index..index + 1);
        if !self.isa.allows_quantization() {
            return stored.as_flattened();
        }
        dispatch!(self.isa.level(), simd => panel::dequantize(simd, stored, buffer));
        buffer.as_flattened()
    }
}

impl CpuDesignMatrix {
    /// Allocates an empty matrix. The token of `context` must not allow bf16.
    pub fn new(
        context: ParallelContext,
        column_count: usize,
        batch_capacity: usize,
    ) -> Result<Self, DeviceError> {
        let panels_per_batch = column_count.div_ceil(PANEL_WIDTH);
        let block_count = batch_capacity * panels_per_batch * get_panel_len(context.isa);
        let memory = allocate_pages(block_count * size_of::<ChannelBlock>())?;
        let panels = PanelStore { memory, panels_per_batch, isa: context.isa };
        let operand_buffer = AlignedBuffer::default();
        Ok(Self { context, panels, column_count, batch_count: 0, operand_buffer })
    }
}

impl DesignMatrix for CpuDesignMatrix {
    fn push_batch(&mut self, rows: &[f32]) -> Result<(), DeviceError> {
        let _flush_to_zero = FlushToZeroGuard::new();
        let PanelStore { panels_per_batch, isa, .. } = self.panels;
        let column_count = self.column_count;
        let panel_len = get_panel_len(isa);
        let task_panels = panels_per_batch.div_ceil(self.context.thread_count());
        let batch = self.panels.get_batch_mut(self.batch_count);
        let tasks = batch.chunks_mut(task_panels * panel_len).enumerate();
        self.context.run_tasks(tasks, |scratch, (task, panels)| {
            for (index, out) in (task * task_panels..).zip(panels.chunks_mut(panel_len)) {
                if isa.allows_quantization() {
                    let f32_panel = scratch.reserve_blocks(F32_PANEL_LEN);
                    panel::pack_f32(rows, column_count, index, f32_panel);
                    dispatch!(isa.level(), simd => panel::quantize(simd, f32_panel, out));
                } else {
                    panel::pack_f32(rows, column_count, index, out);
                }
            }
        });
        self.batch_count += 1;
        Ok(())
    }

    fn export_batch(&self, batch: usize) -> Result<Cow<'_, [f32]>, DeviceError> {
        Ok(self.panels.get_panels(batch, 0..self.panels.panels_per_batch).as_flattened().into())
    }

    fn import_batch(&mut self, fill: &dyn Fn(&mut [f32]) -> bool) -> Result<bool, DeviceError> {
        let is_filled = fill(self.panels.get_batch_mut(self.batch_count).as_flattened_mut());
        self.batch_count += usize::from(is_filled);
        Ok(is_filled)
    }

    fn clear(&mut self) {
        self.batch_count = 0;
    }

    fn add_gram(
        &mut self,
        batches: Range<usize>,
        columns: Range<usize>,
        sum: &mut [f32],
    ) -> Result<(), DeviceError> {
        assert!(columns.start.is_multiple_of(PANEL_WIDTH) && batches.end <= self.batch_count);
        let _flush_to_zero = FlushToZeroGuard::new();
        syrk::add_gram(&mut self.context, &self.panels, batches, columns, sum);
        Ok(())
    }

    fn matmul(&mut self, rhs: &[f32]) -> Result<Vec<f32>, DeviceError> {
        let _flush_to_zero = FlushToZeroGuard::new();
        let rhs = NarrowMatrix::new(rhs, rhs.len() / self.column_count, &mut self.operand_buffer);
        Ok(narrow::matmul(&mut self.context, &self.panels, self.batch_count, rhs))
    }

    fn add_transposed_matmul(
        &mut self,
        batches: Range<usize>,
        rhs: &[f32],
        sum: &mut [f32],
    ) -> Result<(), DeviceError> {
        assert!(batches.end <= self.batch_count);
        let _flush_to_zero = FlushToZeroGuard::new();
        let rhs = NarrowMatrix::new(rhs, sum.len() / self.column_count, &mut self.operand_buffer);
        narrow::add_transposed_matmul(&mut self.context, &self.panels, batches, rhs, sum);
        Ok(())
    }
}
