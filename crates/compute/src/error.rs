//! The error type of devices, runners and design matrices.

/// The cause of a failed device operation.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// An allocation failed.
    #[error("not enough memory for {} MB of features; lower the batch size, the image size or the memory budget", .bytes / 1_000_000)]
    OutOfMemory {
        /// The requested size.
        bytes: usize,
    },
    /// The device is missing, failed, or does not support the requested configuration.
    #[error("{0}")]
    Unavailable(String),
}
