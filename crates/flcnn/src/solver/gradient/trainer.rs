//! The training loop of the gradient solver: steps, epochs, validation and checkpoints.

use std::time::{Duration, Instant};

use flcnn_compute::{PersistentBuffer, Runner, Step};
use flcnn_model::{Lowering, Parameter};
use flcnn_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::all_reduce::GradientAllReduce;
use super::batch_norm::recompute_batch_norm_statistics;
use super::deadline::{Deadline, StepTimer};
use super::optimizer::{append_update, collect_checkpoint_tensors};
use super::program::{VALIDATION_BATCH_SIZE, iter_trainable_tensors, lower_training_step};
use super::sampling::{DistributedBatchSampler, sample_epoch};
use crate::events::{EpochReport, Event, Phase, Reporter};
use crate::features::{FeatureSource, run_batch};
use crate::recipe::GradientSolver;
use crate::solver::stage::attach_head;
use crate::solver::{FitContext, Stage};

/// The number of steps between two reads of the loss. A read stalls an asynchronous device.
const LOSS_SYNC_INTERVAL: usize = 8;
/// The maximum number of training images for the batch norm statistics of per-epoch validation.
const MAX_VALIDATION_STATISTICS_IMAGES: usize = 512;
/// The maximum number of validation images that are scored after each epoch.
const MAX_VALIDATION_IMAGES: usize = 2000;

/// A training program on a device, with the state of its schedule.
pub struct GradientTrainer<'a> {
    context: &'a FitContext<'a>,
    settings: &'a GradientSolver,
    runner: Box<dyn Runner>,
    /// The maximum number of samples in one call of `runner`.
    batch_size: usize,
    parameters: Vec<Parameter>,
    /// `None` if there is only one rank.
    all_reduce: Option<GradientAllReduce>,
    /// The sum of the losses and the correct count since the last read.
    loss_accumulator: PersistentBuffer,
    checkpoint_tensors: Vec<PersistentBuffer>,
    checkpoint_key: &'static str,
    progress: TrainingProgress,
    step_timer: Option<StepTimer>,
}

/// The position in the schedule. Checkpoints store it under the serialized field names.
#[derive(Default, Serialize, Deserialize)]
struct TrainingProgress {
    #[serde(rename = "epochs")]
    finished_epochs: Vec<EpochReport>,
    #[serde(rename = "sums")]
    current_epoch: EpochTotals,
    /// The total number of steps, if a deadline allows fewer than were planned.
    #[serde(rename = "cut")]
    step_limit: Option<usize>,
}

/// The running totals of one epoch.
#[derive(Default, Serialize, Deserialize)]
struct EpochTotals {
    #[serde(rename = "steps")]
    step_count: usize,
    #[serde(rename = "images")]
    image_count: f64,
    loss: f64,
    #[serde(rename = "right")]
    correct_count: f64,
    seconds: f64,
}

impl<'a> GradientTrainer<'a> {
    /// Moves the trainable weights of `stage` to the device, with capacity for `batch_size`
    /// samples.
    pub fn new(
        context: &'a FitContext,
        settings: &'a GradientSolver,
        stage: &mut Stage,
        batch_size: usize,
    ) -> Result<Self> {
        let frozen_units = context.frozen_units.iter().copied();
        let (Lowering { mut program, parameters, .. }, loss_accumulator) =
            lower_training_step(frozen_units, stage, settings, context.images.shape(), batch_size);
        for parameter in &parameters {
            append_update(&mut program, parameter, &settings.optimizer);
        }
        let all_reduce = (!context.ranks().is_single_process())
            .then(|| GradientAllReduce::new(&mut program, loss_accumulator));
        // The device owns the weights during training, so the host copy is freed.
        iter_trainable_tensors(stage).for_each(|values| *values = Vec::new());
        let checkpoint_tensors = collect_checkpoint_tensors(&program);
        Ok(Self {
            context,
            settings,
            runner: context.job.device.load(program)?,
            batch_size,
            parameters,
            all_reduce,
            loss_accumulator,
            checkpoint_tensors,
            // The two modes have different parameters, so neither may restore the other's
            // checkpoint.
            checkpoint_key: if stage.is_fine_tuning { "fine-tuning" } else { "descent" },
            progress: TrainingProgress::default(),
            step_timer: None,
        })
    }

    /// Resumes from the checkpoint if there is one, trains the remaining epochs, and moves the
    /// final weights back to `stage`. Returns the epoch reports and the completed fraction of the
    /// schedule.
    pub fn train(
        mut self,
        stage: &mut Stage,
        deadline: Option<Deadline>,
        reporter: &mut Reporter,
    ) -> Result<(Vec<EpochReport>, f64)> {
        self.restore_checkpoint()?;
        let finished_seconds: f64 =
            self.progress.finished_epochs.iter().map(|epoch| epoch.seconds).sum();
        let elapsed =
            Duration::from_secs_f64(finished_seconds + self.progress.current_epoch.seconds);
        self.step_timer = deadline.map(|deadline| StepTimer::new(deadline, elapsed));
        let job = self.context.job;
        let should_validate = job.work_fraction >= 1.0 && !job.data.val.is_empty();
        while self.progress.finished_epochs.len() * self.count_steps_per_epoch()
            < self.count_steps()
        {
            let mut report = self.run_epoch(reporter)?;
            self.broadcast_weights()?;
            let stage_number = reporter.stage;
            let epoch = self.progress.finished_epochs.len() + 1;
            if should_validate {
                report.val_accuracy = match self.estimate_validation_accuracy(stage.clone()) {
                    Err(Error::NonFiniteFeatures) => {
                        return Err(Error::Diverged { stage: stage_number, epoch });
                    }
                    accuracy => Some(accuracy?),
                };
            }
            self.progress.finished_epochs.push(report);
            self.save_checkpoint(Error::Diverged { stage: stage_number, epoch })?;
            if reporter.candidate.is_none() {
                let epochs = &self.progress.finished_epochs;
                reporter.emit(Event::EpochEnded { stage: stage_number, epochs })?;
            }
        }
        let completed_fraction = self
            .progress
            .step_limit
            .map_or(1.0, |limit| limit as f64 / self.count_planned_steps() as f64);
        let buffers = Vec::from_iter(self.parameters.iter().map(|parameter| parameter.weights));
        let device_values = self.parameters.iter().zip(self.runner.finish(&buffers)?);
        for (tensor, (parameter, values)) in iter_trainable_tensors(stage).zip(device_values) {
            *tensor = parameter.parametrization.decode_values(values);
        }
        Ok((self.progress.finished_epochs, completed_fraction))
    }

    fn count_steps_per_epoch(&self) -> usize {
        self.context.images.len().div_ceil(self.settings.batch_size)
    }

    fn count_planned_steps(&self) -> usize {
        (self.count_steps_per_epoch() as f64 * self.settings.epochs).ceil() as usize
    }

    /// Returns the length of the schedule, after any shortening for the deadline.
    fn count_steps(&self) -> usize {
        self.progress.step_limit.unwrap_or(self.count_planned_steps())
    }

    /// Runs the remaining steps of the current epoch.
    fn run_epoch(&mut self, reporter: &mut Reporter) -> Result<EpochReport> {
        let mut last_sync_time = Instant::now();
        let context @ FitContext { job, images, augment, .. } = self.context;
        let ranks = context.ranks();
        let epoch_index = self.progress.finished_epochs.len();
        let class_weights = context.compute_class_weights();
        let samples = sample_epoch(images, &class_weights, *augment, job.rng_factory, epoch_index);
        let sampler =
            DistributedBatchSampler::new(samples, self.settings.batch_size, self.batch_size, ranks);
        let steps_per_epoch = self.count_steps_per_epoch();
        let stage = reporter.stage;
        let epoch = epoch_index + 1;
        let first_step = epoch_index * steps_per_epoch + self.progress.current_epoch.step_count;
        for step_index in first_step..epoch * steps_per_epoch {
            if step_index >= self.count_steps() {
                break;
            }
            self.run_step(&sampler, step_index)?;
            let finished_count = step_index + 1;
            let step_limit = self
                .step_timer
                .as_mut()
                .map(|timer| finished_count.saturating_add(timer.record_step()));
            let (step_limit, is_cancelled, is_checkpoint_due) = ranks.broadcast((
                step_limit,
                reporter.check_cancelled().is_err(),
                job.checkpoints.is_due_locally(),
            ));
            self.progress.step_limit =
                step_limit.filter(|&limit| limit < self.count_planned_steps());
            let step_count = self.count_steps();
            let should_save = is_cancelled || is_checkpoint_due;
            let is_epoch_end =
                finished_count == epoch * steps_per_epoch || finished_count == step_count;
            if !should_save && !is_epoch_end && step_index % LOSS_SYNC_INTERVAL != 0 {
                continue;
            }
            let loss = self.synchronize_loss()?;
            let sync_interval = std::mem::replace(&mut last_sync_time, Instant::now()).elapsed();
            self.progress.current_epoch.seconds += sync_interval.as_secs_f64();
            if !loss.is_finite() {
                return Err(Error::Diverged { stage, epoch });
            }
            if should_save {
                self.save_checkpoint(Error::Diverged { stage, epoch })?;
            }
            if is_cancelled {
                return Err(Error::Cancelled);
            }
            let phase =
                Phase::Epoch { epoch, epoch_count: step_count.div_ceil(steps_per_epoch), loss };
            reporter.emit_progress(phase, finished_count as f64 / step_count as f64)?;
        }
        let totals = std::mem::take(&mut self.progress.current_epoch);
        Ok(EpochReport {
            loss: totals.loss / totals.image_count,
            accuracy: totals.correct_count / totals.image_count,
            val_accuracy: None,
            seconds: totals.seconds,
        })
    }

    /// Runs the step at `step_index`, counted from the start of the schedule.
    fn run_step(&mut self, sampler: &DistributedBatchSampler, step_index: usize) -> Result<()> {
        let step = Step {
            update_count: (step_index + 1).try_into().unwrap_or(u32::MAX),
            learning_rate_factor: self.settings.compute_lr_factor(step_index, self.count_steps())
                as f32,
        };
        let (samples, global_batch_size) =
            sampler.get_batch(step_index % self.count_steps_per_epoch());
        let images = &self.context.images;
        self.progress.current_epoch.step_count += 1;
        self.progress.current_epoch.image_count += global_batch_size as f64;
        match &mut self.all_reduce {
            Some(all_reduce) => {
                all_reduce.run_step(&mut *self.runner, images, samples, global_batch_size, step)
            }
            None => run_batch(&mut *self.runner, images, samples, step),
        }
    }

    /// Moves the loss accumulators of all ranks to the epoch totals. Returns the epoch's mean loss.
    fn synchronize_loss(&mut self) -> Result<f64> {
        let mut accumulated = self.runner.read(self.loss_accumulator)?;
        self.context.ranks().all_reduce_sum(&mut accumulated);
        self.runner.write(self.loss_accumulator, &[0.0; 2])?;
        let totals = &mut self.progress.current_epoch;
        totals.loss += f64::from(accumulated[0]);
        totals.correct_count += f64::from(accumulated[1]);
        Ok(totals.loss / totals.image_count.max(1.0))
    }

    /// Returns the validation accuracy of `stage` with the device's current weights. It subsamples
    /// the images, so that it costs a few percent of an epoch.
    fn estimate_validation_accuracy(&mut self, mut stage: Stage) -> Result<f64> {
        for (tensor, parameter) in iter_trainable_tensors(&mut stage).zip(&self.parameters) {
            *tensor = parameter.parametrization.decode_values(self.runner.read(parameter.weights)?);
        }
        let context @ FitContext { job, images, augment, .. } = self.context;
        let image_count =
            (images.len() / 20).clamp(VALIDATION_BATCH_SIZE, MAX_VALIDATION_STATISTICS_IMAGES);
        let batch_size = self.batch_size.min(VALIDATION_BATCH_SIZE);
        recompute_batch_norm_statistics(context, &mut stage, batch_size, image_count, || Ok(()))?;
        let units = Vec::from_iter(context.frozen_units.iter().copied().chain(&stage.units));
        let heads = [attach_head(stage.head, units.len())];
        let val = job.data.val.subsample_evenly(MAX_VALIDATION_IMAGES);
        FeatureSource::new(job.device, val.shape(), augment.fill, &units, &heads)?
            .compute_accuracy(&val)
    }

    /// Copies the root rank's weights and optimizer state to all ranks, because different
    /// processors round their updates differently.
    fn broadcast_weights(&mut self) -> Result<()> {
        for &buffer in self.checkpoint_tensors.iter().filter(|_| self.all_reduce.is_some()) {
            let mut values = self.runner.read(buffer)?;
            self.context.ranks().broadcast_slice(&mut values);
            self.runner.write(buffer, &values)?;
        }
        Ok(())
    }

    fn restore_checkpoint(&mut self) -> Result<()> {
        let checkpoints = &self.context.job.checkpoints;
        if !checkpoints.contains(self.checkpoint_key) {
            return Ok(());
        }
        let mut tensors =
            Vec::from_iter(self.checkpoint_tensors.iter().map(|buffer| vec![0.0; buffer.len]));
        let mut slices = Vec::from_iter(tensors.iter_mut().map(Vec::as_mut_slice));
        if let Some(progress) = checkpoints.load(self.checkpoint_key, &mut slices)? {
            self.progress = progress;
            for (&buffer, values) in self.checkpoint_tensors.iter().zip(tensors) {
                self.runner.write(buffer, &values)?;
            }
        }
        Ok(())
    }

    /// Saves a checkpoint. If any value is not finite, this keeps the previous checkpoint and fails
    /// with `divergence_error`.
    fn save_checkpoint(&mut self, divergence_error: Error) -> Result<()> {
        let checkpoints = &self.context.job.checkpoints;
        if !checkpoints.is_enabled() {
            return Ok(());
        }
        let tensors = self.checkpoint_tensors.iter().map(|&buffer| self.runner.read(buffer));
        let tensors: Vec<_> = tensors.collect::<Result<_, _>>()?;
        // Unlike `all`, a fold without an early exit is vectorized.
        if !tensors.iter().flatten().fold(true, |is_finite, value| is_finite & value.is_finite()) {
            return Err(divergence_error);
        }
        let slices = Vec::from_iter(tensors.iter().map(Vec::as_slice));
        checkpoints.save(self.checkpoint_key, &self.progress, &slices)
    }
}
