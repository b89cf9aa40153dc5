//! Scores a finished model by repeating its stages without each fold, and calibrates the model on
//! the out-of-fold logits.

use std::mem;
use std::time::Instant;

use flcnn_compute::Device;
use flcnn_data::{Dataset, Split};
use flcnn_model::Model;
use flcnn_ridge::fit_inverse_temperature;
use flcnn_runtime::{Checkpoints, Result};

use super::TrainingState;
use super::assessment::count_timed_passes;
use super::state::{fold_temperature, set_inverse_temperature};
use crate::events::{Event, Reporter, StageReport};
use crate::features::FeatureSource;
use crate::metrics::{LabeledPrediction, Score};
use crate::planning::{StageKind, TrainingConfig, create_empty_model};
use crate::solver::{
    FitJob, MAX_CALIBRATION_LOGITS, MIN_CALIBRATION_IMAGES, RngFactory, TimeBudget,
};

/// The assumed cost of all folds, relative to the final model, if they reuse its cached features.
const CACHED_FOLDS_COST: f64 = 1.0 / 3.0;

/// Returns the cost of all folds of `config`, as a multiple of the cost of the final model.
pub fn estimate_fold_cost_factor(config: &TrainingConfig) -> f64 {
    match config.count_assigned_folds() {
        0 => 0.0,
        _ if config.recipe.fits_only_heads() => CACHED_FOLDS_COST,
        fold_count => (fold_count - 1) as f64,
    }
}

pub struct CrossValidator<'a, 'b> {
    pub config: &'a TrainingConfig,
    pub data: &'a Dataset,
    pub device: &'a dyn Device,
    pub reporter: &'a mut Reporter<'b>,
    /// The end of the time budget.
    pub deadline: Option<Instant>,
}

impl CrossValidator<'_, '_> {
    /// Trains the folds, stores their score in the last stage of `state`, calibrates its model, and
    /// emits [`Event::CrossValidationEnded`]. Returns the out-of-fold predictions. `checkpoints` stores
    /// the logits of each finished fold.
    pub fn run(
        mut self,
        state: &mut TrainingState,
        checkpoints: &Checkpoints,
    ) -> Result<Vec<LabeledPrediction>> {
        let Self { config, data, .. } = self;
        // The time estimates of a fit do not cover cached features, and would shorten it needlessly.
        let is_complete = state.stages.iter().all(|stage| stage.completed_fraction >= 1.0);
        self.deadline.take_if(|_| is_complete && config.recipe.fits_only_heads());
        // A resumed run may have loaded a model that is already calibrated.
        let solver_inverse_temperature = checkpoints
            .load_or_compute("inverse-temperature", |_| Ok(state.model.heads()[0].weight))?;

        let class_count = data.classes.len();
        let fold_count = config.count_assigned_folds();
        let mut rows = Vec::new();
        let mut calibration_logits = Vec::new();
        let mut calibration_labels = Vec::new();
        let stride = (data.train.len() * class_count).div_ceil(MAX_CALIBRATION_LOGITS);
        for fold_index in 0..fold_count {
            let fold = fold_index + 1;
            self.reporter.emit(Event::FoldStarted { fold, fold_count })?;
            let [train, held_out] = [false, true].map(|is_held_out| {
                let mut fold_indices = config.fold_indices.iter();
                data.train.filter(|_| (fold_indices.next() == Some(&fold_index)) == is_held_out)
            });
            let class_sizes = train.count_per_class(class_count);
            let is_trainable = class_sizes.iter().filter(|&&size| size > 0).count() > 1;
            let logits = checkpoints.load_or_compute(&format!("fold-{fold}"), |_| {
                if is_trainable {
                    return self.compute_fold_logits(state, train, &held_out, fold_count - fold);
                }
                // A model of a single class predicts that class.
                let row = Vec::from_iter(class_sizes.iter().map(|&size| f32::from(size > 0)));
                Ok(row.repeat(held_out.len()))
            })?;
            for (&example, row) in held_out.members().iter().zip(logits.chunks(class_count)) {
                let is_learnable = is_trainable && class_sizes[example.label as usize] > 0;
                if is_learnable && rows.len() % stride == 0 {
                    calibration_logits.extend_from_slice(row);
                    calibration_labels.push(example.label);
                }
                rows.push((example, row.to_vec()));
            }
        }

        let factor = match calibration_labels.len() {
            ..MIN_CALIBRATION_IMAGES => 1.0,
            _ => fit_inverse_temperature(&calibration_logits, &calibration_labels) as f32,
        };
        set_inverse_temperature(&mut state.model, factor * solver_inverse_temperature);
        let predictions = Vec::from_iter(rows.iter().map(|(example, logits)| {
            LabeledPrediction::from_scaled_logits(*example, logits, factor)
        }));
        let stage = state.stages.len();
        let report = &mut state.stages[stage - 1];
        report.val = Score::from_predictions(&predictions, &data.classes);
        report.val_accuracy = report.val.map(|score| score.accuracy);
        self.reporter.emit(Event::CrossValidationEnded { stage, report })?;
        Ok(predictions)
    }

    /// Repeats the stages of `state` on `train`, and returns the logits of `held_out`. Pretrained
    /// units that stay frozen are moved out of the final model and back, to avoid a copy.
    fn compute_fold_logits(
        &mut self,
        state: &mut TrainingState,
        train: Split,
        held_out: &Split,
        later_fold_count: usize,
    ) -> Result<Vec<f32>> {
        let mut model = create_empty_model(self.data);
        let final_units = state.model.units_mut();
        *model.units_mut() = match &state.units_before_fine_tuning {
            Some(units) => units.clone(),
            None => final_units.drain(..state.pretrained_unit_count).collect(),
        };
        // `held_out` is the test split, which no fit reads, so that the fits reserve time to score it.
        let fold_data = Dataset { train, test: held_out.clone(), ..self.data.clone() };
        self.fit_stages(&mut model, &state.stages, &fold_data, later_fold_count)?;
        let mut logits = Vec::new();
        FeatureSource::for_logits(&model, self.device)?
            .for_each_row(held_out, |_, row| logits.extend_from_slice(row))?;
        if state.units_before_fine_tuning.is_none() {
            let units = mem::take(model.units_mut()).into_iter();
            final_units.splice(..0, units.take(state.pretrained_unit_count));
        }
        Ok(logits)
    }

    /// Fits on `model` the stages that the final model finished with the reports `stages`.
    fn fit_stages(
        &mut self,
        model: &mut Model,
        stages: &[StageReport],
        fold_data: &Dataset,
        later_fold_count: usize,
    ) -> Result<()> {
        let config = self.config;
        let final_pass_count =
            if later_fold_count == 0 { count_timed_passes(config, self.data) } else { 0 };
        let mut fold_macs = None;
        for stage_index in 0..stages.len() {
            self.reporter.check_cancelled()?;
            let finished = &stages[..stage_index];
            let mut remaining = config.plan_remaining_stages(model, finished, 0, fold_data)?;
            remaining.truncate(stages.len() - stage_index);
            let remaining_macs: f64 = remaining.iter().map(|planned| planned.cost.macs).sum();
            let later_macs = later_fold_count as f64 * *fold_macs.get_or_insert(remaining_macs);
            self.reporter.begin_stage(stage_index + 1, remaining_macs + later_macs);
            let is_last = remaining.len() == 1;
            let planned = remaining.swap_remove(0);
            let follows_ridge = finished.last().is_some_and(|stage| stage.ridge.is_some());
            if planned.kind == StageKind::FineTune && follows_ridge {
                fold_temperature(model);
            }
            let fraction = self.reporter.begin_fit(planned.cost.macs);
            let job = FitJob {
                device: self.device,
                data: planned.data,
                backbone: &planned.backbone,
                memory_budget: config.budget,
                rng_factory: RngFactory { seed: config.options.seed, stage_index },
                checkpoints: Checkpoints::default(),
                work_fraction: 1.0,
                time_budget: self.deadline.map(|deadline| TimeBudget { deadline, fraction }),
                scored_image_count: if is_last {
                    fold_data.test.len() + final_pass_count
                } else {
                    0
                },
            };
            let report = job.run(planned.stage, model, self.reporter)?;
            set_inverse_temperature(model, report.inverse_temperature as f32);
        }
        Ok(())
    }
}
