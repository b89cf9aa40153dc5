//! The settings of a run that resuming must reproduce.

use std::path::PathBuf;
use std::time::Duration;

use flcnn_compute::Precision;
use flcnn_data::LabelOptions;

use crate::planning::Options;

/// The data source, hardware and options with which a run was started.
#[derive(Clone, Debug, Default)]
pub struct RunConfig {
    /// The absolute path or the well-known name of the dataset. `None` for data in memory.
    pub data_path: Option<PathBuf>,
    /// Where the labels of the dataset are.
    pub label_options: LabelOptions,
    /// Whether the validation images were held out of the training images.
    pub is_val_held_out: bool,
    /// The name of the device.
    pub device_name: String,
    /// Whether the device is a GPU.
    pub uses_gpu: bool,
    /// The thread count of each rank.
    pub thread_count: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// The precision of the device.
    pub precision: Precision,
    /// The maximum interval between checkpoints. A checkpoint is also saved after every epoch.
    pub checkpoint_interval: Duration,
    /// The seed and the budgets.
    pub options: Options,
}
