//! The CPU's implementation of [`Device`].

use std::sync::Arc;

use flcnn_compute::{DesignMatrix, Device, DeviceError, Footprint, Precision, Program, Runner};

use crate::activations::Arena;
use crate::gram::{self, CpuDesignMatrix};
use crate::isa::{Isa, IsaToken};
use crate::parallel::ParallelContext;
use crate::runner::CpuRunner;
use crate::thread_pool::ThreadPool;

/// The host processor as a compute device, with a dedicated thread pool.
#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    precision: Precision,
    pool: Arc<ThreadPool>,
}

impl Cpu {
    /// The maximum thread count of one device.
    pub const MAX_THREADS: usize = 1024;

    /// Creates a device with the fastest instruction set that `FLCNN_ISA` allows. If `thread_count`
    /// is `None`, it uses one thread per logical processor.
    pub fn new(thread_count: Option<usize>, precision: Precision) -> Result<Self, DeviceError> {
        Self::with_isa(Isa::best()?, thread_count.unwrap_or_else(count_processors), precision)
    }

    /// Creates a device that uses exactly `isa`. Fails if the processor does not support `isa`.
    pub fn with_isa(
        isa: Isa,
        thread_count: usize,
        precision: Precision,
    ) -> Result<Self, DeviceError> {
        if !isa.is_available() {
            return Err(DeviceError::Unavailable(format!("this processor lacks {isa}")));
        }
        if !(1..=Self::MAX_THREADS).contains(&thread_count) {
            let message =
                format!("threads must be from 1 to {}, not {thread_count}", Self::MAX_THREADS);
            return Err(DeviceError::Unavailable(message));
        }
        Ok(Self { isa, precision, pool: Arc::new(ThreadPool::new(thread_count)?) })
    }

    /// Returns the instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Returns the number of threads in use.
    pub fn thread_count(&self) -> usize {
        self.pool.thread_count()
    }
}

fn count_processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Device for Cpu {
    fn name(&self) -> String {
        let plural = if self.thread_count() == 1 { "" } else { "s" };
        format!("cpu ({}, {} thread{plural})", self.isa, self.thread_count())
    }

    fn describe_arithmetic(&self) -> Option<String> {
        Some(format!("cpu, {}, {:?}", self.isa, self.precision))
    }

    fn load(&self, program: Program) -> Result<Box<dyn Runner>, DeviceError> {
        let isa = IsaToken::new(self.isa, self.precision);
        let context = ParallelContext::new(isa, self.pool.clone());
        Ok(Box::new(CpuRunner::new(context, program, self.precision)?))
    }

    fn create_design_matrix(
        &self,
        column_count: usize,
        batch_capacity: usize,
        is_exact: bool,
    ) -> Result<Box<dyn DesignMatrix>, DeviceError> {
        let precision = if is_exact { Precision::F32 } else { self.precision };
        let isa = IsaToken::new(self.isa, precision).without_bf16();
        let context = ParallelContext::new(isa, self.pool.clone());
        Ok(Box::new(CpuDesignMatrix::new(context, column_count, batch_capacity)?))
    }

    fn estimate_macs_per_second(&self) -> f64 {
        let single_thread_rate = match (self.isa, self.precision) {
            (Isa::Portable, _) => 3e10,
            (Isa::Avx2 | Isa::Avx512Skylake, _) => 8e10,
            (Isa::Avx512, _) | (_, Precision::F32) => 12e10,
            (Isa::Avx512Bf16 | Isa::Amx, Precision::Auto) => 15e10,
        };
        single_thread_rate * (self.thread_count().min(count_processors()) as f64).powf(0.85)
    }

    /// On AMX this applies to grouped convolutions, which use the AVX-512 bf16 kernels.
    fn rounds_winograd_training(&self) -> bool {
        IsaToken::new(self.isa, self.precision).allows_bf16()
    }

    fn footprint(&self) -> Footprint {
        let isa = IsaToken::new(self.isa, self.precision);
        Footprint {
            fixed_bytes: 0.0,
            bytes_per_activation: Arena::get_bytes_per_value(self.precision) as f64,
            bytes_per_matrix_value: gram::get_bytes_per_value(isa),
            matrix_device_bytes: 0.0,
            thread_count: self.thread_count(),
        }
    }
}
