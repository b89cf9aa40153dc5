//! The driver API: device enumeration, memory, copies and kernel launches.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult::*};
use flcnn_compute::DeviceError::Unavailable;

use super::{Result, call, discovery};

pub type Address = u64;

/// CUDA 12.3, the first version that reports capture dependencies with edge data.
const MIN_DRIVER_VERSION: i32 = 12_030;

/// The properties of a GPU, as reported by the driver.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// The product name.
    pub name: String,
    /// The total device memory.
    pub memory_bytes: usize,
    /// The compute capability, such as 90 for 9.0.
    pub compute_capability: u32,
    pub(crate) multiprocessor_count: usize,
    /// The newest CUDA major version that the driver supports.
    driver_cuda_major: u32,
    device: sys::CUdevice,
}

impl GpuInfo {
    /// Returns the newest usable CUDA major version. CUDA 13 dropped the GPUs before Turing.
    pub(super) fn max_cuda_major(&self) -> u32 {
        self.driver_cuda_major.min(if self.is_before_turing() { 12 } else { 13 })
    }

    /// Whether CUDA 13 and cuDNN 9.11 lack support for this GPU.
    pub(super) fn is_before_turing(&self) -> bool {
        self.compute_capability < 75
    }
}

/// Returns the GPUs that are visible to this process, or an error if there is none.
pub fn list_gpus() -> Result<Vec<GpuInfo>> {
    discovery::load_driver()?;
    let mut version = 0;
    let mut count = 0;
    // SAFETY: the driver is loaded, and each call writes only its output parameter.
    unsafe {
        call!(cuDriverGetVersion(&mut version))?;
        if version < MIN_DRIVER_VERSION {
            let version = format!("{}.{}", version / 1000, version % 1000 / 10);
            return Err(Unavailable(format!(
                "the driver supports CUDA {version}, but 12.3 is required"
            )));
        }
        match sys::cuInit(0) {
            CUDA_SUCCESS => call!(cuDeviceGetCount(&mut count))?,
            CUDA_ERROR_NO_DEVICE => {}
            status => return Err(Unavailable(format!("cuInit failed with {status:?}"))),
        }
    }
    if count == 0 {
        return Err(Unavailable("the NVIDIA driver reports no GPU".into()));
    }
    (0..count).map(|ordinal| query_gpu_info(ordinal, version as u32 / 1000)).collect()
}

fn query_gpu_info(ordinal: i32, driver_cuda_major: u32) -> Result<GpuInfo> {
    let mut device = 0;
    let mut name = [0u8; 256];
    let mut bytes = 0;
    // SAFETY: the driver is initialized, and each call writes only its output parameter.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        call!(cuDeviceTotalMem_v2(&mut bytes, device))?;
        let get_attribute = |attribute| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
        };
        Ok(GpuInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            memory_bytes: bytes,
            compute_capability: 10 * get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessor_count: get_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            driver_cuda_major,
            device,
        })
    }
}

/// A CUDA stream with its context. Work runs in the order in which it is enqueued.
pub struct Stream {
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub(super) raw: sys::CUstream,
}

impl Stream {
    pub(super) fn new(gpu: &GpuInfo) -> Result<Self> {
        let device = gpu.device;
        let mut context = null_mut();
        let mut raw = null_mut();
        // SAFETY: a `GpuInfo` implies an initialized driver, and the calls write only the handles.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxSetCurrent(context))?;
            call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        }
        Ok(Self { device, context, raw })
    }

    pub(super) fn bind_context(&self) -> Result<()> {
        // SAFETY: the context is retained while `self` lives.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    pub(super) fn query_free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes only `free` and `total`.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the call writes only `address`.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUDA_SUCCESS => Ok(address),
            CUDA_ERROR_OUT_OF_MEMORY => Err(Unavailable(format!(
                "not enough memory on the GPU: {} MB are needed and {} MB are free; lower the \
                 batch size or the image size, or use the CPU",
                bytes.div_ceil(1_000_000),
                self.query_free_bytes()? / 1_000_000
            ))),
            status => Err(Unavailable(format!("cuMemAlloc failed with {status:?}"))),
        }
    }

    /// Waits for all enqueued work, then frees `address`. Errors are ignored, because a failure of
    /// that work also fails the next call.
    pub(super) fn free(&self, address: Address) {
        // SAFETY: neither call accesses host memory.
        unsafe {
            sys::cuStreamSynchronize(self.raw);
            sys::cuMemFree_v2(address);
        }
    }

    pub fn fill_zeros(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the call does not access host memory.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.raw)) }
    }

    pub fn upload<T: Pod>(&self, destination: Address, values: &[T]) -> Result<()> {
        let source = values.as_ptr().cast();
        // SAFETY: the driver finishes reading pageable host memory before the call returns.
        unsafe { call!(cuMemcpyHtoDAsync_v2(destination, source, size_of_val(values), self.raw)) }
    }

    /// Copies from `source` into `values`, and waits for the copy and all earlier work.
    pub fn download<T: Pod>(&self, source: Address, values: &mut [T]) -> Result<()> {
        let bytes = size_of_val(values);
        let destination = values.as_mut_ptr().cast();
        // SAFETY: any bytes are valid values, and the copy ends before the borrow does.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(destination, source, bytes, self.raw))?;
            call!(cuStreamSynchronize(self.raw))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream and a context reference, which are not used again.
        unsafe {
            sys::cuStreamDestroy_v2(self.raw);
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// The two-dimensional grid size (in blocks) and block size (in threads) of a launch.
#[derive(Clone, Copy)]
pub struct LaunchShape {
    pub grid_size: [usize; 2],
    pub block_size: [usize; 2],
}

/// The compiled kernels, with a cache of their function handles.
pub struct KernelModule {
    module: sys::CUmodule,
    functions: HashMap<&'static CStr, sys::CUfunction>,
}

impl KernelModule {
    pub(super) fn load(cubin: &[u8]) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: NVRTC produced `cubin`, whose header contains its length.
        unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())) }?;
        Ok(Self { module, functions: HashMap::new() })
    }

    /// Enqueues the kernel `name`. `words` contains its parameters in C layout.
    pub fn launch(
        &mut self,
        stream: &Stream,
        name: &'static CStr,
        shape: LaunchShape,
        words: &[u32],
    ) -> Result<()> {
        let function = self.functions.entry(name).or_insert(null_mut());
        let [grid_x, grid_y] = shape.grid_size.map(|size| size as u32);
        let [block_x, block_y] = shape.block_size.map(|size| size as u32);
        let mut bytes = size_of_val(words);
        // The keys are CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END.
        let [buffer, size, end] = [1, 2, 0].map(without_provenance_mut::<c_void>);
        let mut extra = [buffer, words.as_ptr() as _, size, (&raw mut bytes).cast(), end];
        // SAFETY: the driver only reads the parameters, and has copied them when it returns.
        unsafe {
            if function.is_null() {
                call!(cuModuleGetFunction(function, self.module, name.as_ptr()))?;
            }
            call!(cuLaunchKernel(
                *function,
                grid_x,
                grid_y,
                1,
                block_x,
                block_y,
                1,
                0,
                stream.raw,
                null_mut(),
                extra.as_mut_ptr()
            ))
        }
    }
}

impl Drop for KernelModule {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is not used again.
        unsafe { sys::cuModuleUnload(self.module) };
    }
}
