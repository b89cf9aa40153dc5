//! Runs the solver of one stage, and appends the fitted units and head to a model.

use std::sync::Arc;

use flcnn_compute::Device;
use flcnn_data::{Dataset, LabelEncoding, Split};
use flcnn_model::{Head, Model, Origin, Unit};
use flcnn_runtime::{Checkpoints, Result};

use super::stage::attach_head;
use super::timing::{ThroughputEstimate, TimeAllowance};
use super::{
    FitContext, FrozenBackboneSpec, MemoryBudget, RngFactory, SolverOutput, Stage, TimeBudget,
    select_solver,
};
use crate::events::{EpochReport, Reporter, RidgeReport};
use crate::features::count_pretrained_units;

/// One fit of a stage: the full fit, or a shorter trial of a candidate.
pub struct FitJob<'a> {
    pub device: &'a dyn Device,
    pub data: &'a Dataset,
    pub backbone: &'a FrozenBackboneSpec,
    pub memory_budget: MemoryBudget,
    pub rng_factory: RngFactory,
    pub checkpoints: Checkpoints,
    /// The fraction of the stage's full training to perform. A trial has a fraction below 1.
    pub work_fraction: f64,
    pub time_budget: Option<TimeBudget>,
    /// The number of images that are scored after the fit, for which time is reserved.
    pub scored_image_count: usize,
}

/// The metrics of a finished fit.
pub struct FitReport {
    pub epochs: Vec<EpochReport>,
    pub ridge: Option<RidgeReport>,
    /// The solver's estimate, without validation images, of the factor that calibrates the logits.
    pub inverse_temperature: f64,
    /// The fraction of the schedule or of the images that the fit used. A time budget may reduce
    /// it.
    pub completed_fraction: f64,
}

impl FitJob<'_> {
    /// Fits `stage` on top of `model`, appends its units to `model`, and replaces the heads.
    pub fn run(
        self,
        mut stage: Stage,
        model: &mut Model,
        reporter: &mut Reporter,
    ) -> Result<FitReport> {
        let data = self.data;
        let mut previous_heads = std::mem::take(model.heads_mut());
        let mut origins = Vec::new();
        model.ridge_state = None;
        model.novelty_detector = None;
        if stage.is_fine_tuning {
            (stage.units, origins) =
                model.units_mut().drain(..).map(|unit| (unit.graph, unit.origin)).unzip();
            stage.head = previous_heads.remove(0).graph;
        }

        let settings = stage.solver.clone();
        let mut context = self.create_context(&stage, model.units())?;
        let requested_image_count = context.images.len();
        let recipe_fraction = compute_recipe_fraction(&stage, &data.train);
        let SolverOutput { mut report, joined_heads, ridge_state } =
            select_solver(&settings).fit(&mut context, &mut stage, previous_heads, reporter)?;
        let images = context.images;
        if let Some(RidgeReport { sample_fractions, .. }) = &mut report.ridge {
            sample_fractions.insert(0, recipe_fraction);
            sample_fractions.retain(|&fraction| fraction < 1.0);
        }

        let mut description = settings.to_string();
        if report.completed_fraction < 1.0 {
            description += &format!(", cut to {:.0}%", 100.0 * report.completed_fraction);
        }
        for origin in &mut origins {
            origin.solver += &format!(", then fine-tuned on {} by {description}", data.name);
        }
        let origin = Origin {
            data: data.name.clone(),
            image_count: images.len(),
            class_count: data.classes.len(),
            solver: description,
        };
        origins.resize(stage.units.len(), origin);
        let units = stage.units.into_iter().zip(origins);
        model.units_mut().extend(units.map(|(graph, origin)| Unit::new(graph, origin)));
        let head = attach_head(stage.head, stage.input_unit_count.unwrap_or(model.units().len()));
        *model.heads_mut() = joined_heads;
        model.heads_mut().push(Head { input_value_index: stage.input_value_index, ..head });
        copy_classes(data, model);
        let statistics_images = ridge_state.is_some().then_some(&images);
        model.ridge_state = ridge_state;
        data.record_stage(Arc::make_mut(&mut model.training_set), statistics_images)?;
        report.completed_fraction *= images.len() as f64 / requested_image_count as f64;
        Ok(report)
    }

    /// Selects the training images and, under a time budget, measures the throughput of `stage` on
    /// top of the model's `units`.
    fn create_context<'a>(&'a self, stage: &Stage, units: &'a [Unit]) -> Result<FitContext<'a>> {
        let train = &self.data.train;
        let units = &units[..stage.input_unit_count.unwrap_or(units.len())];
        let frozen_units = Vec::from_iter(units.iter().map(|unit| &unit.graph));
        let time_allowance = self.time_budget.map(|budget| {
            let throughput = ThroughputEstimate::measure(self.device, &frozen_units, stage, train)?;
            Ok(TimeAllowance { budget, throughput, scored_image_count: self.scored_image_count })
        });
        let time_allowance = train.ranks().synchronize_errors(time_allowance.transpose())?;
        Ok(FitContext {
            job: self,
            frozen_units,
            pretrained_unit_count: count_pretrained_units(units),
            images: train.subsample_stratified(compute_recipe_fraction(stage, train)),
            class_weighting: stage.solver.class_weights().clone(),
            augment: stage.augment,
            time_allowance,
        })
    }
}

/// Returns the fraction of `train` that the recipe lets `stage` use.
fn compute_recipe_fraction(stage: &Stage, train: &Split) -> f64 {
    stage.solver.limit_image_count(train.len()) as f64 / train.len() as f64
}

/// Copies the class names and the label encoding of `data` to a `model` whose head was fitted on
/// it.
fn copy_classes(data: &Dataset, model: &mut Model) {
    model.classes_mut().clone_from(&data.classes);
    let is_indexed = data.label_encoding == LabelEncoding::Indices;
    model.indexed_class_count = if is_indexed { data.classes.len() } else { 0 };
    model.array_encoding.label_type =
        (data.label_encoding == LabelEncoding::Integers).then(|| "int".into());
}
