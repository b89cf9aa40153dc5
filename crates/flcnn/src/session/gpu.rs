//! The session's access to the CUDA device, with and without the Cargo feature `cuda`.

use flcnn_compute::{Device, DeviceError, Precision};

/// The host memory of the CUDA libraries, in bytes.
pub const HOST_BYTES: usize = cfg_select! {
    feature = "cuda" => flcnn_cuda::Cuda::HOST_BYTES,
    _ => 0,
};

/// Returns whether the driver lists at least one GPU.
pub fn is_present() -> bool {
    cfg_select! {
        feature = "cuda" => flcnn_cuda::list_gpus().is_ok_and(|gpus| !gpus.is_empty()),
        _ => false,
    }
}

/// Opens the GPU that is assigned to `local_rank`.
#[cfg(feature = "cuda")]
pub fn open_device(
    local_rank: usize,
    precision: Precision,
) -> Result<Box<dyn Device>, DeviceError> {
    Ok(Box::new(flcnn_cuda::Cuda::for_local_rank(local_rank, precision)?))
}

#[cfg(not(feature = "cuda"))]
pub fn open_device(_: usize, _: Precision) -> Result<Box<dyn Device>, DeviceError> {
    Err(DeviceError::Unavailable("flcnn was built without the Cargo feature `cuda`".into()))
}
