//! The traits that a backend implements, and the description of its precision and memory use.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ActivationBuffer, DesignMatrix, DeviceError, PersistentBuffer, Program, Sample, Step};

/// Contiguous images of one shape, one byte per value, in memory or in a memory-mapped file.
pub type Pixels = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Hardware that runs programs.
pub trait Device: Send + Sync {
    /// Returns a human-readable description of the device.
    fn name(&self) -> String;

    /// Returns a string that is equal for two devices only if their frozen programs compute the
    /// same bits, or `None` if the device has no such guarantee and its outputs must not be cached.
    fn describe_arithmetic(&self) -> Option<String> {
        None
    }

    /// Allocates the buffers of `program` and selects its kernels.
    fn load(&self, program: Program) -> Result<Box<dyn Runner>, DeviceError>;

    /// Returns an empty matrix that can store `batch_capacity` batches of rows. If `is_exact`, the
    /// matrix stores its values without rounding.
    fn create_design_matrix(
        &self,
        column_count: usize,
        batch_capacity: usize,
        is_exact: bool,
    ) -> Result<Box<dyn DesignMatrix>, DeviceError>;

    /// Returns the parameters from which the host memory of a workload is estimated.
    fn footprint(&self) -> Footprint;

    /// Returns the approximate convolution throughput in training, in multiply-accumulates per
    /// second. The value depends only on the device type and the thread count, so that plans
    /// derived from it are reproducible.
    fn estimate_macs_per_second(&self) -> f64;

    /// Whether trainable 3×3 and 5×5 convolutions may round to 16 bits inside Winograd's
    /// algorithm. If so, the conformance tests allow such convolutions
    /// [a larger error](crate::conformance::WINOGRAD_TRAINING_TOLERANCE).
    fn rounds_winograd_training(&self) -> bool {
        false
    }
}

/// The host memory use of a device, from which a budget is validated before any work starts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    /// The bytes that the device uses independently of the workload.
    #[serde(rename = "own")]
    pub fixed_bytes: f64,
    /// The bytes per value of an [`ActivationBuffer`].
    #[serde(rename = "map_value")]
    pub bytes_per_activation: f64,
    /// The bytes per value of a [`DesignMatrix`] that may round.
    #[serde(rename = "table_value")]
    pub bytes_per_matrix_value: f64,
    /// The bytes of a [`DesignMatrix`] that are stored in device memory instead of host memory.
    #[serde(rename = "table_room")]
    pub matrix_device_bytes: f64,
    /// The number of threads, each of which has a scratch buffer.
    #[serde(rename = "threads")]
    pub thread_count: usize,
}

/// A program that a device has loaded, with its buffers.
pub trait Runner: Send {
    /// Sets the images that [`Sample::image_index`] refers to. Callers may call this before every
    /// run, often with the same `pixels`.
    fn set_images(&mut self, pixels: Pixels) -> Result<(), DeviceError>;

    /// Runs the program on 1 to [`Program::batch_size`] `samples`, up to the first
    /// [`Op::HostSync`](crate::Op::HostSync) or to the end. Execution may be asynchronous; a read
    /// waits for its completion.
    fn run(&mut self, samples: &[Sample], step: Step) -> Result<(), DeviceError>;

    /// Continues after an [`Op::HostSync`](crate::Op::HostSync), up to the next one or to the end.
    fn resume(&mut self) -> Result<(), DeviceError>;

    /// Returns the values of `buffer`, which must not be constant.
    fn read(&mut self, buffer: PersistentBuffer) -> Result<Vec<f32>, DeviceError>;

    /// Consumes the runner and returns the final values of `buffers`, which must be distinct.
    fn finish(
        mut self: Box<Self>,
        buffers: &[PersistentBuffer],
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        buffers.iter().map(|&buffer| self.read(buffer)).collect()
    }

    /// Replaces the values of `buffer`, which must not be constant.
    fn write(&mut self, buffer: PersistentBuffer, values: &[f32]) -> Result<(), DeviceError>;

    /// Returns the first `image_count` images of `buffer`, which must be host-visible.
    fn read_activations(
        &mut self,
        buffer: ActivationBuffer,
        image_count: usize,
    ) -> Result<Vec<f32>, DeviceError>;

    /// Replaces the leading images of `buffer`, which must be host-visible, with `values`.
    fn write_activations(
        &mut self,
        buffer: ActivationBuffer,
        values: &[f32],
    ) -> Result<(), DeviceError>;
}

/// The numeric precision that a device must provide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Activations and the operands of matrix products may be rounded to 16 bits. Trainable
    /// weights stay f32.
    #[default]
    Auto,
    /// All values are f32.
    F32,
}
