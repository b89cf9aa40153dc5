//! The layer that the command and the Python package share: typed options, device selection,
//! error messages, and the notes on a training result.

mod device;
mod error_message;
mod gpu;
mod options;

use std::time::{Duration, Instant};

use flcnn_compute::Device;
use flcnn_cpu::Cpu;
use flcnn_data::{DataSource, LabelOptions, Reading, ReadingProgress};
use flcnn_runtime::{Cancel, Ranks, Result};

use crate::auto::{Prepared, Request};
use crate::events::StageReport;
use crate::planning::Options;
use crate::recipe::Recipe;
use crate::run::RunConfig;
use crate::training::Trained;
pub use device::{CpuFallback, SelectedDevice};
pub use error_message::format_error;
pub use options::{
    ComputeOptions, DeviceChoice, TrainOptions, parse_device, parse_fold_count, parse_image_size,
    parse_memory_size, parse_precision, parse_val_fraction,
};

/// The resources and limits of one command or one Python call.
pub struct Session {
    /// The CPU device. Its thread count also limits image decoding.
    pub cpu: Cpu,
    /// The processes that work together.
    pub ranks: Ranks,
    /// Stops reading and training from another thread.
    pub cancel: Cancel,
    /// The memory budget of the whole process, in bytes.
    pub memory_budget: Option<usize>,
    /// Where the labels of the dataset are. They are detected by default.
    pub label_options: LabelOptions,
    /// The start of the time budget.
    pub start_time: Instant,
    compute: ComputeOptions,
}

/// A remark on a training result.
#[derive(Clone, Debug)]
pub struct Note {
    /// The message for the user.
    pub text: String,
    /// Whether the result violates a requested option.
    pub is_warning: bool,
}

impl Session {
    /// Starts the CPU device. This is a collective: all `ranks` must call it, so that the ranks on
    /// a node can divide its processors.
    pub fn new(
        compute: ComputeOptions,
        memory_budget: Option<usize>,
        ranks: &Ranks,
    ) -> Result<Self> {
        let start_time = Instant::now();
        let processor_count = device::count_processors_per_rank(ranks);
        let cpu =
            Cpu::new(compute.threads.map(usize::from).or(processor_count), compute.precision)?;
        let cancel = Cancel::default();
        let label_options = LabelOptions::default();
        Ok(Self {
            cpu,
            ranks: ranks.clone(),
            cancel,
            memory_budget,
            label_options,
            start_time,
            compute,
        })
    }

    /// Returns the settings for reading data, which report to `progress`.
    pub fn create_reading<'a>(
        &self,
        progress: &'a (dyn Fn(ReadingProgress) + Sync),
    ) -> Reading<'a> {
        Reading {
            memory_budget: self.memory_budget,
            label_options: self.label_options.clone(),
            ranks: self.ranks.clone(),
            cancel: self.cancel.clone(),
            progress,
            ..Reading::default()
        }
    }

    /// Returns the default [`Options`], with this session's memory budget, start time and
    /// cancellation token.
    pub fn create_options(&self) -> Options {
        Options {
            memory_budget: self.memory_budget,
            start_time: Some(self.start_time),
            cancel: self.cancel.clone(),
            ..Options::default()
        }
    }

    /// Loads the recipe that `options` names, and returns the training request.
    pub fn build_request(&self, options: TrainOptions) -> Result<Request> {
        let TrainOptions { seed, end_to_end, time_budget, .. } = options;
        Ok(Request {
            recipe: Recipe::find(&options.recipe)?,
            overrides: options.overrides,
            val_fraction: options.val_fraction,
            fold_count: options.fold_count,
            group_by: options.group_by,
            options: Options { seed, end_to_end, time_budget, ..self.create_options() },
        })
    }

    /// Returns the configuration of a new run of `request` on `device`, for data without a path.
    pub fn create_run_config(
        &self,
        request: &Request,
        device: &SelectedDevice,
        checkpoint_interval: Duration,
    ) -> RunConfig {
        RunConfig {
            data_path: None,
            label_options: self.label_options.to_absolute(),
            is_val_held_out: false,
            device_name: device.name(),
            uses_gpu: device.is_gpu,
            thread_count: self.cpu.thread_count(),
            world_size: self.ranks.world_size(),
            precision: self.compute.precision,
            checkpoint_interval,
            options: request.options.clone(),
        }
    }
}

/// Calls [`Request::prepare`], and appends the notes of the plan to the notes of the data.
pub fn prepare_training(
    request: &Request,
    source: &(impl DataSource + ?Sized),
    device: &dyn Device,
    reading: &Reading,
) -> Result<Prepared> {
    let mut prepared = request.prepare(source, device, reading)?;
    let plan_notes = prepared.plan.notes(&prepared.data);
    prepared.data.notes.extend(plan_notes);
    Ok(prepared)
}

/// Returns the notes on a training that took `elapsed`: stages that lowered the validation
/// accuracy, and an overrun of the time budget in `options`.
pub fn list_result_notes(trained: &Trained, options: &Options, elapsed: Duration) -> Vec<Note> {
    let has_lost_statistics =
        trained.stages.iter().any(|stage| stage.is_updatable) && !trained.model.can_be_updated();
    let regressions = StageReport::list_regression_notes(&trained.stages)
        .into_iter()
        .map(|text| Note { text, is_warning: has_lost_statistics });
    let overrun =
        options.describe_time_overrun(elapsed).map(|text| Note { text, is_warning: true });
    regressions.chain(overrun).collect()
}
