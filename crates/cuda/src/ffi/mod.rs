//! All calls into NVIDIA's libraries. Only real hardware tests these fully, so they contain as
//! little logic as possible.
//!
//! Device addresses are plain integers: an invalid one makes a later call fail, and cannot access
//! host memory.
#![expect(unsafe_code, reason = "the libraries have C interfaces")]

mod cublas;
mod cudnn;
mod descriptor;
mod discovery;
mod driver;
mod graph;
mod nvrtc;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flcnn_compute::DeviceError;

pub use cublas::{BLAS_WORKSPACE_BYTES, Gemm, MatrixLayout};
pub use cudnn::{ConvGeometry, ConvPass};
pub use driver::{Address, GpuInfo, LaunchShape, list_gpus};
pub use graph::Graph;

pub type Result<T> = std::result::Result<T, DeviceError>;

/// An initialized GPU.
pub struct Gpu {
    pub info: GpuInfo,
    queue: Mutex<Queue>,
}

/// A stream and the library handles that enqueue work on it. `stream` must be dropped last.
pub struct Queue {
    pub cudnn: cudnn::Cudnn,
    pub cublas: cublas::Cublas,
    pub kernels: driver::KernelModule,
    pub stream: driver::Stream,
}

// SAFETY: the handles may be used by any thread that has bound their context, one thread at a
// time. `Gpu::lock` enforces both conditions.
unsafe impl Send for Queue {}

impl Gpu {
    /// Initializes GPU `local_rank` modulo the GPU count, and compiles `kernel_source` for it.
    pub fn open(local_rank: usize, kernel_source: &str) -> Result<Arc<Self>> {
        let mut gpus = list_gpus()?;
        let info = gpus.swap_remove(local_rank % gpus.len());
        let nvrtc = nvrtc::Nvrtc::new(discovery::load_libraries(&info)?)?;
        let queue = std::thread::scope(|scope| {
            // Compilation and library initialization each take about a second, so they overlap.
            let compilation = scope.spawn(|| nvrtc.compile(kernel_source, info.compute_capability));
            let stream = driver::Stream::new(&info)?;
            let cublas = cublas::Cublas::new(&info, &stream)?;
            let cudnn = cudnn::Cudnn::new(&info, &stream)?;
            let cubin = compilation.join().expect("NVRTC does not panic")?;
            Result::Ok(Queue {
                cudnn,
                cublas,
                kernels: driver::KernelModule::load(&cubin)?,
                stream,
            })
        })?;
        Ok(Arc::new(Self { info, queue: Mutex::new(queue) }))
    }

    /// Locks the queue and binds its context to the calling thread. Dropping a [`DeviceMemory`] or
    /// a [`Graph`] while the guard is held deadlocks.
    pub fn lock(&self) -> Result<MutexGuard<'_, Queue>> {
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.stream.bind_context()?;
        Ok(queue)
    }

    pub fn query_free_bytes(&self) -> Result<usize> {
        self.lock()?.stream.query_free_bytes()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // Binds the context to the calling thread, which then destroys the handles.
        drop(self.lock());
    }
}

/// An owned allocation in GPU memory.
pub struct DeviceMemory {
    gpu: Arc<Gpu>,
    pub address: Address,
}

impl DeviceMemory {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let address = gpu.lock()?.stream.allocate(bytes)?;
        Ok(Self { gpu: gpu.clone(), address })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Ok(queue) = self.gpu.lock() {
            queue.stream.free(self.address);
        }
    }
}

/// Calls a library function, and converts a nonzero status into an error that names the function
/// and the status.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        call!($function => sys::$function($($argument),*))
    };
    ($library:ident.$function:ident($($argument:expr),* $(,)?)) => {
        call!($function => ($library.$function)($($argument),*))
    };
    ($function:ident => $status:expr) => {
        match $status {
            status if status as u32 == 0 => Ok(()),
            status => Err(flcnn_compute::DeviceError::Unavailable(format!(
                "{} failed with {status:?}", stringify!($function)
            ))),
        }
    };
}
use call;
