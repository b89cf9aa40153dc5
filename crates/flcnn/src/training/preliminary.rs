//! A preliminary model for a run whose only stage must first pass all images through pretrained
//! units. Its head is fitted on a sample, whose cached features the stage then reuses.

use std::mem;

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::Model;
use flcnn_runtime::{Cancel, Checkpoints, Result};

use super::TrainingState;
use super::state::set_inverse_temperature;
use crate::events::Reporter;
use crate::planning::TrainingConfig;
use crate::recipe::Solver;
use crate::solver::{FitJob, RngFactory};

const MIN_SAMPLE_SIZE: usize = 100;
const MIN_IMAGES_PER_CLASS: usize = 2;
/// The model is fitted only if the stage has this many times as many images as the sample.
const MIN_SIZE_RATIO: usize = 10;

/// Fits a preliminary model if the run of `config` is long enough to need one, and passes it to
/// `save_model` with its training image count. `state` is unchanged afterwards.
pub fn fit_preliminary_model(
    config: &TrainingConfig,
    state: &mut TrainingState,
    data: &Dataset,
    device: &dyn Device,
    cancel: &Cancel,
    save_model: impl FnOnce(&Model, usize) -> Result<()>,
) -> Result<()> {
    let recipe = &config.recipe;
    let [unit] = &recipe.units[..] else { return Ok(()) };
    let sample_size = MIN_SAMPLE_SIZE.max(MIN_IMAGES_PER_CLASS * data.classes.len());
    let solver = recipe.get_solver(unit);
    let is_ridge_head = recipe.fits_only_heads()
        && unit.data.is_none()
        && matches!(solver, Solver::LeastSquares(_));
    let image_count = solver.limit_image_count(data.train.len());
    if !is_ridge_head || !state.stages.is_empty() || image_count < MIN_SIZE_RATIO * sample_size {
        return Ok(());
    }
    let train = data.train.subsample_stratified(sample_size as f64 / data.train.len() as f64);
    let sample = Dataset { train, ..data.clone() };
    let planned = config.plan_remaining_stages(&state.model, &[], 0, &sample)?.swap_remove(0);
    let job = FitJob {
        device,
        data: &sample,
        backbone: &planned.backbone,
        memory_budget: config.budget,
        rng_factory: RngFactory { seed: config.options.seed, stage_index: 0 },
        checkpoints: Checkpoints::default(),
        work_fraction: 1.0,
        time_budget: None,
        scored_image_count: 0,
    };
    // The pretrained units are moved into the new model and back, to avoid a copy.
    let units = mem::take(state.model.units_mut());
    let mut model = state.model.clone();
    *model.units_mut() = units;
    let report = job.run(planned.stage, &mut model, &mut Reporter::new(cancel, &mut |_| Ok(())))?;
    set_inverse_temperature(&mut model, report.inverse_temperature as f32);
    model.ridge_state = None;
    save_model(&model, sample.train.len())?;
    model.units_mut().truncate(state.pretrained_unit_count);
    *state.model.units_mut() = mem::take(model.units_mut());
    Ok(())
}
