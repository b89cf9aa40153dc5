//! Creates a [`Plan`] from a recipe, in explicit steps: loading the pretrained units, probing for
//! flip invariance, and fitting elastic widths to the budgets. A run that cannot fit its memory budget
//! is rejected before training, with the amount that it requires.

mod mirroring;
pub(crate) mod probe;
mod time_estimate;
mod widths;

use std::path::Path;

use flcnn_compute::Device;
use flcnn_data::{Dataset, Reading, SplitKind};
use flcnn_model::Model;
use flcnn_runtime::{Error, Result};

use crate::events::Event;
use crate::planning::{Options, Plan, TrainingConfig, load_base_model, measure_backbone_files};
use crate::recipe::Recipe;
use crate::training::Trained;

/// Trains the network of `recipe` on the training split of `data`. The validation split calibrates
/// the probabilities, and selects among the recipe's candidates, depths and stages. The test split is
/// only scored.
///
/// `observer` receives every [`Event`]. If it returns an error, training stops with that error. No
/// file is written; a [`Run`](crate::Run) trains into a directory and can be resumed.
pub fn train(
    recipe: &Recipe,
    data: &Dataset,
    device: &dyn Device,
    options: &Options,
    observer: impl FnMut(Event) -> Result<()>,
) -> Result<Trained> {
    create_plan(recipe, data, device, options)?.train(data, device, observer)
}

/// Loads the models and the auxiliary datasets that `recipe` names, resolves its automatic settings
/// for `data`, and validates everything that can be validated before training.
pub fn create_plan(
    recipe: &Recipe,
    data: &Dataset,
    device: &dyn Device,
    options: &Options,
) -> Result<Plan> {
    let reading = Reading {
        memory_budget: options.memory_budget,
        cancel: options.cancel.clone(),
        ..Reading::default()
    };
    Planner::new(device, options, &reading).create_plan(recipe, data)
}

/// The device, the options and the read settings for which plans are created.
pub(crate) struct Planner<'a> {
    pub device: &'a dyn Device,
    /// The options, with `start_time` set.
    pub options: Options,
    pub reading: &'a Reading<'a>,
}

impl<'a> Planner<'a> {
    pub fn new(device: &'a dyn Device, options: &Options, reading: &'a Reading<'a>) -> Self {
        Self { device, options: options.start_clock(), reading }
    }

    /// Calls [`load_base_model`](Self::load_base_model), then [`resolve_plan`](Self::resolve_plan)
    /// without a MAC limit.
    pub fn create_plan(&self, recipe: &Recipe, data: &Dataset) -> Result<Plan> {
        self.resolve_plan(recipe, self.load_base_model(recipe, data)?, data, f64::INFINITY)
    }

    /// Validates `recipe`, and returns a model with its pretrained units, downloading them if
    /// necessary. Fails unless all ranks load the same units.
    pub fn load_base_model(&self, recipe: &Recipe, data: &Dataset) -> Result<Model> {
        recipe.validate()?;
        let ranks = data.ranks();
        let model = ranks.synchronize_errors(load_base_model(recipe, data, self.reading))?;
        if !ranks.is_single_process() {
            ranks.require_same("their pretrained units", model.to_bytes())?;
            let training_set = &model.training_set;
            let fingerprints =
                (training_set.is_incomplete, Vec::from_iter(training_set.images.keys()));
            ranks.require_same("the fingerprints of their pretrained units", fingerprints)?;
        }
        Ok(model)
    }

    /// Resolves the automatic settings of `recipe` on top of `base_model`. An elastic recipe is
    /// narrowed to at most `max_macs`.
    pub fn resolve_plan(
        &self,
        recipe: &Recipe,
        base_model: Model,
        data: &Dataset,
        max_macs: f64,
    ) -> Result<Plan> {
        let Self { device, ref options, reading } = *self;
        let directory = Path::new("");
        let mut config = TrainingConfig::new(
            recipe,
            &base_model,
            &[],
            directory,
            data,
            device,
            options,
            reading,
        )?;
        if config.budget.is_explicit {
            let ranks = data.ranks();
            let file_bytes = ranks.synchronize_errors(measure_backbone_files(recipe, reading))?;
            // A file stays in memory alongside the model that is parsed from it.
            config.loading_bytes =
                config.budget.resident_bytes + 2.0 * ranks.broadcast(file_bytes) as f64;
        }
        let mut plan = Plan { config, base_model };
        let result = self
            .resolve_mirroring(&mut plan, data)
            .and_then(|()| self.fit_widths(&mut plan, data, max_macs));
        if let Err(Error::MemoryBudgetExceeded { required_bytes, .. }) = result {
            let budget_bytes = plan.config.budget.limit_bytes;
            let required_bytes =
                required_bytes.max(widths::estimate_min_budget(plan, recipe, data)?);
            return Err(Error::MemoryBudgetExceeded { required_bytes, budget_bytes });
        }
        result?;
        plan.config.notes.extend(list_leakage_notes(&plan.base_model, data)?);
        Ok(plan)
    }
}

/// Returns notes on the validation and test images of `data` that trained `base_model`.
fn list_leakage_notes(base_model: &Model, data: &Dataset) -> Result<Vec<String>> {
    let training_set = &base_model.training_set;
    let mut notes = Vec::new();
    for split_kind in [SplitKind::Val, SplitKind::Test] {
        let count = data.split(split_kind).find_training_matches(training_set, |_| true)?.len();
        notes.extend((count > 0).then(|| {
            format!(
                "the pretrained units were trained on {count} of the {split_kind} images, which \
                 inflates the metrics"
            )
        }));
    }
    notes.extend(training_set.is_incomplete.then(|| {
        "the pretrained units have no fingerprints, so overlap of their training images with the \
         validation and test images cannot be detected"
            .into()
    }));
    Ok(notes)
}
