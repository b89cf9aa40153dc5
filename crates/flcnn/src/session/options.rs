//! The typed options of a session, and the parsers of their text forms. A parser's error states the
//! expected form; the caller adds the value and its own name for the option.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use flcnn_compute::Precision;
use flcnn_data::GroupBy;

use crate::recipe::Overrides;
use crate::run::RunConfig;

/// The device, thread count and precision to compute with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ComputeOptions {
    /// The thread count. The default is one per processor, divided among the ranks on a node.
    pub threads: Option<NonZero<usize>>,
    /// The requested device.
    pub device: DeviceChoice,
    /// The precision of that device.
    pub precision: Precision,
}

/// The device that the user requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if one passes a short self-test and suits the workload, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU. It requires the Cargo feature `cuda`.
    Cuda,
}

/// The options of a training, apart from its data, its device and its memory budget.
#[derive(Clone, Debug)]
pub struct TrainOptions {
    /// The name of a built-in recipe, or the path of a TOML file.
    pub recipe: PathBuf,
    /// Changes to the recipe.
    pub overrides: Overrides,
    /// See [`Request::val_fraction`](crate::Request::val_fraction).
    pub val_fraction: Option<f64>,
    /// The number of cross-validation folds.
    pub fold_count: Option<usize>,
    /// Keeps files with equal keys on one side of the validation split.
    pub group_by: Option<GroupBy>,
    /// Seeds the split, the initial weights and the order of the images.
    pub seed: u64,
    /// Whether to train all units jointly.
    pub end_to_end: bool,
    /// The maximum duration of the session.
    pub time_budget: Option<Duration>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            recipe: "auto".into(),
            overrides: Overrides::default(),
            val_fraction: None,
            fold_count: None,
            group_by: None,
            seed: 0,
            end_to_end: false,
            time_budget: None,
        }
    }
}

impl ComputeOptions {
    /// Returns the options for resuming a run with `config` on `world_size` ranks. The precision is
    /// always the run's; the thread count and the device default to the run's.
    pub fn inherit_from_run(self, config: &RunConfig, world_size: usize) -> Self {
        let stays_on_cpu = self.device == DeviceChoice::Auto && !config.uses_gpu;
        let run_threads =
            NonZero::new(config.thread_count).filter(|_| config.world_size == world_size);
        Self {
            threads: self.threads.or(run_threads),
            device: if stays_on_cpu { DeviceChoice::Cpu } else { self.device },
            precision: config.precision,
        }
    }
}

/// Parses `auto`, `cpu` or `cuda`.
pub fn parse_device(text: &str) -> Result<DeviceChoice, &'static str> {
    match text {
        "auto" => Ok(DeviceChoice::Auto),
        "cpu" => Ok(DeviceChoice::Cpu),
        "cuda" => Ok(DeviceChoice::Cuda),
        _ => Err("expected auto, cpu or cuda"),
    }
}

/// Parses `auto` or `f32`.
pub fn parse_precision(text: &str) -> Result<Precision, &'static str> {
    match text {
        "auto" => Ok(Precision::Auto),
        "f32" => Ok(Precision::F32),
        _ => Err("expected auto or f32"),
    }
}

/// Parses a size with a unit, such as `2G`, and returns it in bytes.
pub fn parse_memory_size(text: &str) -> Result<usize, &'static str> {
    let byte_count =
        text.parse::<bytesize::ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    byte_count
        .filter(|_| text.ends_with(char::is_alphabetic))
        .ok_or("expected a size with a unit, such as 1500M or 2G")
}

/// Parses a number in `0.0..1.0`.
pub fn parse_val_fraction(text: &str) -> Result<f64, &'static str> {
    let fraction = text.parse().ok().filter(|fraction| (0.0..1.0).contains(fraction));
    fraction.ok_or("expected a number that is at least 0 and less than 1")
}

/// Parses an integer of at least 2.
pub fn parse_fold_count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count >= 2).ok_or("expected an integer that is at least 2")
}

/// Parses `N` or `HxW`, and returns the height and the width.
pub fn parse_image_size(text: &str) -> Result<[usize; 2], &'static str> {
    let (height, width) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let size = height.parse().ok().zip(width.parse().ok());
    size.map(Into::into).ok_or("expected a size, such as 64, or height and width, such as 48x64")
}
