//! The design matrix of least squares, in f32. Batches that do not fit in GPU memory stay on the
//! host, and are uploaded for each product.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use flcnn_compute::{DesignMatrix, MATRIX_BATCH_ROWS};

use crate::context::Context;
use crate::ffi::{Address, BLAS_WORKSPACE_BYTES, DeviceMemory, Gemm, MatrixLayout, Result};

/// The batches in one GEMM call. The count is the same for resident and host batches, so rounding
/// does not depend on the free memory.
const BATCHES_PER_CHUNK: usize = 8;

pub struct CudaMatrix {
    context: Arc<Context>,
    column_count: usize,
    /// The first `resident_capacity` batches, followed by a staging area for one chunk.
    memory: DeviceMemory,
    resident_capacity: usize,
    /// The batches after the first `resident_capacity`.
    host_batches: Vec<Vec<f32>>,
    batch_count: usize,
    workspace: DeviceMemory,
}

impl CudaMatrix {
    pub fn new(context: &Arc<Context>, column_count: usize, batch_capacity: usize) -> Result<Self> {
        let batch_bytes = MATRIX_BATCH_ROWS * column_count * size_of::<f32>();
        let max_chunk_count = context.gpu.query_free_bytes()? / 2 / batch_bytes / BATCHES_PER_CHUNK;
        let resident_capacity = batch_capacity.min(max_chunk_count * BATCHES_PER_CHUNK);
        let slot_count = batch_capacity.min(resident_capacity + BATCHES_PER_CHUNK);
        Ok(Self {
            context: context.clone(),
            column_count,
            memory: context.allocate(slot_count * batch_bytes)?,
            resident_capacity,
            host_batches: Vec::new(),
            batch_count: 0,
            workspace: context.allocate(BLAS_WORKSPACE_BYTES)?,
        })
    }

    fn batch_len(&self) -> usize {
        MATRIX_BATCH_ROWS * self.column_count
    }

    fn get_slot_address(&self, slot_index: usize) -> Address {
        offset_address(self.memory.address, slot_index * self.batch_len())
    }

    fn copy_to_device(&self, values: &[f32]) -> Result<DeviceMemory> {
        let memory = self.context.allocate(size_of_val(values))?;
        self.context.gpu.lock()?.stream.upload(memory.address, values)?;
        Ok(memory)
    }

    /// Runs one GEMM for each chunk of `batches`, then downloads `device_result` into `result`.
    ///
    /// `describe_gemm` receives a chunk's address and its row range relative to `batches`, and
    /// returns the GEMM with the addresses of its three matrices.
    fn multiply_chunks(
        &self,
        batches: Range<usize>,
        describe_gemm: impl Fn(Address, Range<usize>) -> (Gemm, [Address; 3]),
        device_result: &DeviceMemory,
        result: &mut [f32],
    ) -> Result<()> {
        let queue = self.context.gpu.lock()?;
        let batch_indices = Vec::from_iter(batches.clone());
        for chunk in batch_indices.chunk_by(|a, b| a / BATCHES_PER_CHUNK == b / BATCHES_PER_CHUNK) {
            let first_slot = chunk[0].min(self.resident_capacity);
            for (slot_index, batch_index) in (first_slot..).zip(chunk) {
                if let Some(host_index) = batch_index.checked_sub(self.resident_capacity) {
                    let address = self.get_slot_address(slot_index);
                    queue.stream.upload(address, &self.host_batches[host_index])?;
                }
            }
            let first_row = (chunk[0] - batches.start) * MATRIX_BATCH_ROWS;
            let rows = first_row..first_row + chunk.len() * MATRIX_BATCH_ROWS;
            let (gemm, [a, b, c]) = describe_gemm(self.get_slot_address(first_slot), rows);
            queue.cublas.run_gemm(&gemm, [a, b, c, self.workspace.address])?;
        }
        queue.stream.download(device_result.address, result)
    }
}

/// Returns `address` advanced by `value_count` f32 values.
fn offset_address(address: Address, value_count: usize) -> Address {
    address + (value_count * size_of::<f32>()) as Address
}

impl DesignMatrix for CudaMatrix {
    fn push_batch(&mut self, rows: &[f32]) -> Result<()> {
        let mut batch = Cow::from(rows);
        if rows.len() != self.batch_len() {
            batch.to_mut().resize(self.batch_len(), 0.0);
        }
        if self.batch_count < self.resident_capacity {
            let address = self.get_slot_address(self.batch_count);
            self.context.gpu.lock()?.stream.upload(address, &batch)?;
        } else {
            self.host_batches.push(batch.into());
        }
        self.batch_count += 1;
        Ok(())
    }

    fn export_batch(&self, batch_index: usize) -> Result<Cow<'_, [f32]>> {
        if let Some(host_index) = batch_index.checked_sub(self.resident_capacity) {
            return Ok(Cow::from(&self.host_batches[host_index]));
        }
        let mut rows = vec![0.0; self.batch_len()];
        self.context.gpu.lock()?.stream.download(self.get_slot_address(batch_index), &mut rows)?;
        Ok(rows.into())
    }

    fn import_batch(&mut self, read_words: &dyn Fn(&mut [f32]) -> bool) -> Result<bool> {
        let mut rows = vec![0.0; self.batch_len()];
        if read_words(&mut rows) { self.push_batch(&rows).map(|()| true) } else { Ok(false) }
    }

    fn clear(&mut self) {
        self.batch_count = 0;
        self.host_batches = Vec::new();
    }

    fn add_gram(
        &mut self,
        batches: Range<usize>,
        columns: Range<usize>,
        sum: &mut [f32],
    ) -> Result<()> {
        let device_sum = self.copy_to_device(sum)?;
        let gram_size = columns.len();
        let describe_gemm = |chunk_address, rows: Range<usize>| {
            let [chunk, gram] = [self.column_count, gram_size].map(MatrixLayout::f32);
            let gemm =
                Gemm::new([gram_size, rows.len(), gram_size], [chunk.transpose(), chunk, gram]);
            let operand = offset_address(chunk_address, columns.start);
            (Gemm { accumulate: true, ..gemm }, [operand, operand, device_sum.address])
        };
        self.multiply_chunks(batches, describe_gemm, &device_sum, sum)
    }

    fn matmul(&mut self, rhs: &[f32]) -> Result<Vec<f32>> {
        let rhs_width = rhs.len() / self.column_count;
        let device_rhs = self.copy_to_device(rhs)?;
        let mut result = vec![0.0; self.batch_count * MATRIX_BATCH_ROWS * rhs_width];
        let device_result = self.context.allocate(size_of_val(&result[..]))?;
        let describe_gemm = |chunk_address, rows: Range<usize>| {
            let layouts = [self.column_count, rhs_width, rhs_width].map(MatrixLayout::f32);
            let gemm = Gemm::new([rows.len(), self.column_count, rhs_width], layouts);
            let result_address = offset_address(device_result.address, rows.start * rhs_width);
            (gemm, [chunk_address, device_rhs.address, result_address])
        };
        self.multiply_chunks(0..self.batch_count, describe_gemm, &device_result, &mut result)?;
        Ok(result)
    }

    fn add_transposed_matmul(
        &mut self,
        batches: Range<usize>,
        rhs: &[f32],
        sum: &mut [f32],
    ) -> Result<()> {
        let rhs_width = sum.len() / self.column_count;
        let device_sum = self.copy_to_device(sum)?;
        let device_rhs = self.copy_to_device(rhs)?;
        let describe_gemm = |chunk_address, rows: Range<usize>| {
            let [chunk, narrow] = [self.column_count, rhs_width].map(MatrixLayout::f32);
            // `rhs` may omit the padding rows of the last batch.
            let row_count = rows.end.min(rhs.len() / rhs_width).saturating_sub(rows.start);
            let dimensions = [self.column_count, row_count, rhs_width];
            let gemm = Gemm::new(dimensions, [chunk.transpose(), narrow, narrow]);
            let rhs_address = offset_address(device_rhs.address, rows.start * rhs_width);
            (Gemm { accumulate: true, ..gemm }, [chunk_address, rhs_address, device_sum.address])
        };
        self.multiply_chunks(batches, describe_gemm, &device_sum, sum)
    }
}
