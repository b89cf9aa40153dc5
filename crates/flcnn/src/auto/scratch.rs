//! The networks that `auto` trains from scratch: by least squares or by gradient descent.

use flcnn_compute::Shape;
use flcnn_data::Dataset;
use flcnn_runtime::{Error, Result};

use super::comparison::Approach;
use super::{AutoPlanner, RECIPE_NAME, Selection, format_size, get_image_size};
use crate::planner::probe::{
    LinearProbe, ProbeSplitConfig, compute_accuracy, compute_accuracy_difference,
    compute_downscaled_size,
};
use crate::planning::{Plan, UNIT_FOLD_COUNT};
use crate::recipe::{GradientSolver, LayerSpec, Optimizer, Recipe, Solver};

/// From this many training images, in total and per class, gradient descent needs no trial.
const GRADIENT_MIN_IMAGE_COUNT: usize = 8000;
const GRADIENT_MIN_IMAGES_PER_CLASS: usize = 40;
/// The small and the large input size have about as many pixels as squares with these sides.
const INPUT_SIDES: [usize; 2] = [32, 64];
/// The input sizes are compared only with this MAC budget, of which the probes take up to a tenth.
const SIZE_PROBE_MIN_MAC_BUDGET: f64 = 3e12;
/// Smaller images are upscaled, because three pooling layers would leave too few pixels.
const MIN_INPUT_SIDE: usize = 16;
/// The widths of the gradient-trained units, narrowest first, each with its minimum image count.
const WIDTH_PRESETS: [([usize; 2], usize); 6] = [
    ([32, 64], 0),
    ([48, 96], 1_000),
    ([64, 128], 2_500),
    ([64, 192], 5_000),
    ([96, 256], 20_000),
    ([128, 384], 40_000),
];
/// A wider network is selected only if the budget allows this many epochs of its last unit.
const MIN_EPOCHS_TO_WIDEN: f64 = 6.0;
const MAX_EPOCHS: f64 = 32.0;
/// An epoch on a small dataset has few steps, so the limit is higher.
const MAX_EPOCHS_FOR_FEW_IMAGES: f64 = 48.0;
/// A small dataset needs stronger augmentation than the built-in network has.
const SHIFT_FOR_FEW_IMAGES: f64 = 0.125;
/// A small dataset gives few steps, so its first gradient stage needs a higher learning rate. That
/// stage then does most of the learning, and the second one is shorter and has a lower rate.
const LEARNING_RATES_FOR_FEW_IMAGES: [f64; 2] = [0.12, 0.04];
const EPOCHS_FOR_FEW_IMAGES: [f64; 2] = [40.0, 20.0];
/// The fraction of those epochs that the gradient trial runs, at the narrowest widths.
const TRIAL_EPOCH_FRACTION: f64 = 0.4;

impl AutoPlanner<'_> {
    /// Selects the input size and the solver of a network without pretrained units.
    pub(super) fn plan_from_scratch(&mut self, mut data: Dataset) -> Result<Selection> {
        if let Some(size) = self.overrides.img_size {
            let data = self.resize_dataset(data, size)?;
            return self.select_solver(data);
        }
        let [small_size, large_size] = list_input_sizes(data.train.shape());
        let note_count = self.notes.len();
        let reason = match self.compare_sizes(&data, small_size, large_size) {
            Ok(None) => None,
            Ok(Some((false, evidence))) => Some(evidence),
            Ok(Some((true, evidence))) => {
                data = self.resize_dataset(data, large_size)?;
                self.notes.push(format!("chose {}: {evidence}", format_size(large_size)));
                let resource = match self.select_solver(data.clone()) {
                    Ok(selection) if selection.plan.config.exceeds_time_budget => "time",
                    Err(Error::MemoryBudgetExceeded { .. }) => "memory",
                    result => return result,
                };
                self.notes.truncate(note_count);
                Some(format!("a larger size exceeds the {resource} budget"))
            }
            Err(Error::MemoryBudgetExceeded { .. }) => {
                Some("the probe of a larger size exceeds the memory budget".into())
            }
            Err(error) => return Err(error),
        };
        self.notes
            .extend(reason.map(|reason| format!("chose {}: {reason}", format_size(small_size))));
        let data = self.resize_dataset(data, small_size)?;
        self.select_solver(data)
    }

    fn select_solver(&mut self, data: Dataset) -> Result<Selection> {
        let prefers_gradient = has_many_images(&data) && !self.overrides.keep_sums;
        // The least-squares network ends in two heads, so it cannot be fine-tuned.
        if self.requires_gradient_solver() || self.has_fine_tuning() || prefers_gradient {
            return self.plan_gradient_network(data);
        }
        match self.compare_approaches(&data, None)? {
            Some((Approach::Gradient, _)) => self.plan_gradient_network(data),
            _ => self.plan_least_squares_network(data),
        }
    }

    /// Returns the cost of the final model and its folds, as a multiple of the final model's cost.
    fn count_fits(&self, data: &Dataset) -> f64 {
        if data.is_cross_validated() {
            self.fold_count.unwrap_or(UNIT_FOLD_COUNT) as f64
        } else {
            1.0
        }
    }

    /// Returns the MACs that the final model may take, which leaves the rest to any folds.
    fn compute_fit_mac_budget(&self, data: &Dataset) -> f64 {
        self.compute_mac_budget() / self.count_fits(data)
    }

    /// Returns the evidence of the trials, or `default_reason` if there were none.
    fn explain_solver<'a>(&'a self, default_reason: &'a str) -> &'a str {
        self.comparison_result.as_ref().map_or(default_reason, |(_, evidence)| evidence)
    }

    /// Returns whether a linear probe is significantly more accurate at `large_size` than at
    /// `small_size`, and both accuracies as text. Returns `None` if the sizes are not compared.
    fn compare_sizes(
        &self,
        data: &Dataset,
        small_size: [usize; 2],
        large_size: [usize; 2],
    ) -> Result<Option<(bool, String)>> {
        let split_config = ProbeSplitConfig {
            max_class_count: 30,
            held_out_fraction: 0.25,
            max_scored_count: 600,
        };
        let is_distinct = large_size[0] * large_size[1] >= 2 * small_size[0] * small_size[1];
        let has_time = self.compute_mac_budget() >= SIZE_PROBE_MIN_MAC_BUDGET;
        let probe = LinearProbe::new(self.planner, data, split_config);
        let Some(probe) = probe.filter(|_| is_distinct && has_time) else { return Ok(None) };
        let at_large_size = probe.run_from_scratch(large_size, false)?;
        let at_small_size = probe.run_from_scratch(small_size, false)?;
        let difference = compute_accuracy_difference(&at_large_size, &at_small_size);
        let evidence = format!(
            "probe accuracy is {:.0}% at {} and {:.0}% at {}",
            100.0 * compute_accuracy(&at_small_size),
            format_size(small_size),
            100.0 * compute_accuracy(&at_large_size),
            format_size(large_size),
        );
        Ok(Some((difference.mean > 2.0 * difference.standard_error(), evidence)))
    }

    fn plan_least_squares_network(&mut self, data: Dataset) -> Result<Selection> {
        let mut recipe = Recipe { keep_best: true, ..Recipe::find("least-squares")? };
        // A stage with a per-unit solver only computes kernels for the final stage, so a subset of
        // the images suffices.
        for unit in &mut recipe.units {
            if let Some(Solver::LeastSquares(solver)) = &mut unit.solver {
                solver.images = Some(GRADIENT_MIN_IMAGE_COUNT);
            }
        }
        let recipe = self.apply_overrides(recipe, &data)?;
        let base_model = self.planner.load_base_model(&recipe, &data)?;
        let plan = self.planner.resolve_plan(
            &recipe,
            base_model,
            &data,
            self.compute_fit_mac_budget(&data),
        )?;
        let reason = if self.overrides.keep_sums {
            "only a least-squares head can be updated"
        } else {
            self.explain_solver("there are too few images or too little time for a gradient trial")
        };
        let size = format_size(get_image_size(&data));
        self.notes.push(format!("chose least squares, at {size}: {reason}"));
        Ok(Selection { estimated_macs: self.count_fits(&data) * plan.validate(&data)?, plan, data })
    }

    /// Plans the widest gradient-trained network that the image count and the budgets allow.
    pub(super) fn plan_gradient_network(&mut self, data: Dataset) -> Result<Selection> {
        let [(narrowest_widths, _), wider_presets @ ..] = WIDTH_PRESETS;
        let recipe = self.create_gradient_recipe(narrowest_widths, &data)?;
        let mut plan = self.planner.create_plan(&recipe, &data)?;
        self.scale_epochs(&mut plan, &data)?;
        for (widths, min_image_count) in wider_presets {
            if data.train.len() < min_image_count {
                break;
            }
            // The plan has already resolved `mirror = "auto"`.
            let augment = plan.recipe().augment;
            let wider_recipe = Recipe { augment, ..self.create_gradient_recipe(widths, &data)? };
            let previous_recipe = std::mem::replace(&mut plan.config.recipe, wider_recipe);
            match self.scale_epochs(&mut plan, &data) {
                Ok(true) => continue,
                Ok(false) | Err(Error::MemoryBudgetExceeded { .. }) => {
                    plan.config.recipe = previous_recipe;
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        let solvers = iter_gradient_solvers(&mut plan.config.recipe);
        let mut epochs = Vec::from_iter(solvers.map(|solver| solver.epochs.to_string()));
        if self.planner.options.end_to_end {
            epochs.drain(..epochs.len() - 1);
        }
        let reason = if self.requires_gradient_solver() || self.has_fine_tuning() {
            "the options require this solver"
        } else {
            self.explain_solver("there are enough training images")
        };
        self.notes.push(format!(
            "chose gradient descent, at {} and widths {}, for {} epochs: {reason}",
            format_size(get_image_size(&data)),
            plan.recipe().format_widths(),
            epochs.join(" and ")
        ));
        Ok(Selection { estimated_macs: self.count_fits(&data) * plan.validate(&data)?, plan, data })
    }

    /// Returns the built-in network, with `widths` for its gradient-trained units unless the overrides
    /// set the widths.
    fn create_gradient_recipe(&self, widths: [usize; 2], data: &Dataset) -> Result<Recipe> {
        let last_width = self.overrides.widths.as_deref().unwrap_or(&widths).last().copied();
        let mut recipe = Self::create_network(widths, last_width, data.train.len())?;
        if data.train.len() < GRADIENT_MIN_IMAGE_COUNT {
            let has_single_stage =
                self.has_single_gradient_stage(&mut self.apply_overrides(recipe.clone(), data)?);
            set_small_dataset_schedule(&mut recipe, has_single_stage);
        }
        self.apply_overrides(recipe, data)
    }

    /// Returns whether the last unit of `recipe`, which has the overrides applied, is trained without
    /// a warm start.
    fn has_single_gradient_stage(&self, recipe: &mut Recipe) -> bool {
        self.planner.options.end_to_end || iter_gradient_solvers(recipe).count() < 2
    }

    /// Returns the gradient recipe for a trial on `image_count` images.
    pub(super) fn create_trial_recipe(image_count: usize) -> Result<Recipe> {
        let (widths, _) = WIDTH_PRESETS[0];
        let mut recipe = Self::create_network(widths, Some(widths[1]), image_count)?;
        set_small_dataset_schedule(&mut recipe, false);
        set_last_unit_epochs(&mut recipe, TRIAL_EPOCH_FRACTION * EPOCHS_FOR_FEW_IMAGES[1]);
        Ok(recipe)
    }

    /// Returns the built-in network with `widths`, and with a batch size for `image_count` images.
    /// `last_width` is the width that the last unit will have after the overrides.
    fn create_network(
        widths: [usize; 2],
        last_width: Option<usize>,
        image_count: usize,
    ) -> Result<Recipe> {
        let mut recipe = Recipe::find(RECIPE_NAME)?;
        let gradient_units = (recipe.units.iter_mut())
            .filter(|unit| !matches!(unit.solver, Some(Solver::LeastSquares(_))));
        for (unit, width) in gradient_units.zip(widths) {
            unit.width = width;
            // The last unit warm-starts from the convolutions of this head, so the widths must match.
            for layer in unit.head.iter_mut().flatten() {
                if let LayerSpec::Conv { channels, .. } = layer {
                    *channels = last_width;
                }
            }
        }
        if image_count < GRADIENT_MIN_IMAGE_COUNT {
            recipe.augment.shift = SHIFT_FOR_FEW_IMAGES;
        }
        // An epoch should have at least 16 steps.
        let max_batch_size = (image_count / 16).max(8);
        iter_gradient_solvers(&mut recipe)
            .for_each(|solver| solver.batch_size = solver.batch_size.min(max_batch_size));
        Ok(recipe)
    }

    /// Scales the epochs of `plan` to the MAC budget, unless the overrides set them. Returns whether
    /// the budget suffices for a network of this width.
    fn scale_epochs(&self, plan: &mut Plan, data: &Dataset) -> Result<bool> {
        let estimated_macs = plan.validate(data)?;
        if self.overrides.epochs.is_some() {
            return Ok(estimated_macs <= self.compute_fit_mac_budget(data));
        }
        let recipe = &mut plan.config.recipe;
        let max_epochs = if has_many_images(data) {
            MAX_EPOCHS
        } else if data.train.len() < GRADIENT_MIN_IMAGE_COUNT
            && !self.has_single_gradient_stage(recipe)
        {
            EPOCHS_FOR_FEW_IMAGES[1]
        } else {
            MAX_EPOCHS_FOR_FEW_IMAGES
        };
        let scaled_epochs = (get_last_unit_epochs(recipe) * self.compute_fit_mac_budget(data)
            / estimated_macs)
            .clamp(1.0, max_epochs);
        set_last_unit_epochs(recipe, scaled_epochs);
        Ok(scaled_epochs >= MIN_EPOCHS_TO_WIDEN)
    }
}

/// Returns whether `data` is large enough that gradient descent beats least squares.
pub(super) fn has_many_images(data: &Dataset) -> bool {
    data.train.len()
        >= GRADIENT_MIN_IMAGE_COUNT.max(GRADIENT_MIN_IMAGES_PER_CLASS * data.classes.len())
}

/// Sets the epochs and learning rates of `recipe` for a small dataset. If `has_single_stage`, the
/// last stage gets the settings of the first.
fn set_small_dataset_schedule(recipe: &mut Recipe, has_single_stage: bool) {
    for (index, solver) in iter_gradient_solvers(recipe).enumerate() {
        let index = if has_single_stage { 0 } else { index };
        solver.epochs = EPOCHS_FOR_FEW_IMAGES[index];
        if let Optimizer::Muon(muon) = &mut solver.optimizer {
            muon.lr = LEARNING_RATES_FOR_FEW_IMAGES[index];
        }
    }
}

fn get_last_unit_epochs(recipe: &mut Recipe) -> f64 {
    iter_gradient_solvers(recipe).last().map_or(1.0, |solver| solver.epochs)
}

/// Scales the epochs of all gradient stages so that the last one has `last_unit_epochs`.
fn set_last_unit_epochs(recipe: &mut Recipe, last_unit_epochs: f64) {
    let previous_epochs = get_last_unit_epochs(recipe);
    for solver in iter_gradient_solvers(recipe) {
        let epochs = solver.epochs * last_unit_epochs / previous_epochs;
        solver.epochs = (10.0 * epochs).round() / 10.0;
    }
}

/// Returns the small and the large input size for images of `shape`.
pub(super) fn list_input_sizes(shape: Shape) -> [[usize; 2]; 2] {
    let upscale_factor =
        (MIN_INPUT_SIDE as f64 / (shape.pixel_count() as f64).sqrt()).ceil() as usize;
    INPUT_SIDES
        .map(|side| compute_downscaled_size(shape, side).map(|length| upscale_factor * length))
}

/// Returns the gradient solvers of `recipe` in stage order. The shared solver is the last unit's.
fn iter_gradient_solvers(recipe: &mut Recipe) -> impl Iterator<Item = &mut GradientSolver> {
    recipe.iter_solvers_mut().filter_map(Solver::as_gradient_mut)
}
