//! The device for NVIDIA GPUs. NVIDIA's libraries are loaded at run time, so the crate builds
//! without a CUDA toolkit, and a binary that links it runs without a driver.
//!
//! `planner` translates a program into launches of the kernels in `kernels/` and into cuDNN and
//! cuBLAS calls. `runner` records these tasks as CUDA graphs. `ffi` calls the libraries and
//! contains all unsafe code.

mod context;
mod design_matrix;
mod ffi;
mod planner;
mod runner;

use std::sync::Arc;

use flcnn_compute::{
    DesignMatrix, Device, DeviceError, Footprint, Precision, Program, Runner, conformance,
};

use context::Context;
use ffi::Result;
pub use ffi::{GpuInfo, list_gpus};

/// One of the GPUs that [`list_gpus`] returns. Clones refer to the same GPU.
#[derive(Clone)]
pub struct Cuda(Arc<Context>);

impl Cuda {
    /// An upper bound on the host memory that NVIDIA's libraries use.
    pub const HOST_BYTES: usize = 2_000_000_000;

    /// Initializes the first GPU, and checks one small case of each operation against the
    /// reference.
    pub fn new(precision: Precision) -> Result<Self> {
        Self::for_local_rank(0, precision)
    }

    /// Like [`new`](Self::new), but selects GPU `local_rank` modulo the GPU count, for one of
    /// several processes on a machine.
    pub fn for_local_rank(local_rank: usize, precision: Precision) -> Result<Self> {
        let cuda = Self(Context::open(local_rank, precision)?);
        for case in conformance::generate_smoke_cases() {
            case.run_reference().check_device(&cuda, precision).map_err(|message| {
                DeviceError::Unavailable(format!("the conformance check failed: {message}"))
            })?;
        }
        Ok(cuda)
    }

    /// Initializes the first GPU without the check, for a caller that runs the conformance tests.
    pub fn new_unchecked(precision: Precision) -> Result<Self> {
        Context::open(0, precision).map(Self)
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        format!("cuda ({})", self.0.gpu.info.name)
    }

    fn describe_arithmetic(&self) -> Option<String> {
        let GpuInfo { name, multiprocessor_count, .. } = &self.0.gpu.info;
        let cudnn_version = self.0.gpu.lock().ok()?.cudnn.version;
        let is_f32 = self.0.is_f32;
        Some(format!("{name}, {multiprocessor_count} SMs, cuDNN {cudnn_version}, f32: {is_f32}"))
    }

    fn load(&self, program: Program) -> Result<Box<dyn Runner>> {
        Ok(Box::new(runner::CudaRunner::new(&self.0, program)?))
    }

    fn create_design_matrix(
        &self,
        column_count: usize,
        batch_capacity: usize,
        _is_exact: bool,
    ) -> Result<Box<dyn DesignMatrix>> {
        Ok(Box::new(design_matrix::CudaMatrix::new(&self.0, column_count, batch_capacity)?))
    }

    /// Assumes about a tenth of the peak rate of each multiprocessor's tensor cores or f32 units.
    fn estimate_macs_per_second(&self) -> f64 {
        self.0.gpu.info.multiprocessor_count as f64 * if self.0.is_f32 { 2e10 } else { 6e10 }
    }

    fn footprint(&self) -> Footprint {
        Footprint {
            fixed_bytes: Self::HOST_BYTES as f64,
            bytes_per_activation: 0.0,
            bytes_per_matrix_value: 4.0,
            // A matrix takes up to half of the free memory, but this value must be reproducible.
            matrix_device_bytes: self.0.gpu.info.memory_bytes as f64 / 4.0,
            thread_count: 0,
        }
    }
}
