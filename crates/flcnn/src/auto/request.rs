//! Turns a training request into a plan and its dataset. The recipe determines how the images are
//! read, and under `auto` the images determine the recipe.

use flcnn_compute::Device;
use flcnn_data::{DataSource, Dataset, GroupBy, HoldOut, Reading};
use flcnn_image::{DecodingRefusal, Sizing};
use flcnn_runtime::{Error, Ranks, Result};

use super::{DatasetLoader, RECIPE_NAME, create_auto_plan};
use crate::planner::Planner;
use crate::planning::{Options, Plan, resolve_sizing};
use crate::recipe::{Overrides, Recipe};

/// By default, `auto` cross-validates up to this many training images instead of holding some out.
pub const MAX_CROSS_VALIDATED_IMAGES: usize = 5000;

/// All settings of a training run except the data source, the device and the output directory.
#[derive(Clone, Debug)]
pub struct Request {
    /// The recipe. For the built-in `auto`, a recipe is selected from the data and the budgets.
    pub recipe: Recipe,
    /// Settings that override the recipe and constrain the choices of `auto`.
    pub overrides: Overrides,
    /// The fraction of the images to hold out if the dataset has no validation split. If this and
    /// `fold_count` are `None`, `auto` cross-validates up to 5,000 images, and otherwise a tenth is
    /// held out.
    pub val_fraction: Option<f64>,
    /// The number of cross-validation folds. The model is then trained on all training images.
    pub fold_count: Option<usize>,
    /// Keeps images with the same key in the same split or fold.
    pub group_by: Option<GroupBy>,
    /// The seed and the budgets.
    pub options: Options,
}

/// A run that is ready to [`train`](Plan::train).
pub struct Prepared {
    /// The resolved plan. [`Plan::notes`] explains its automatic choices.
    pub plan: Plan,
    /// The dataset, at the plan's input size.
    pub data: Dataset,
    /// Whether the source has no validation split, so that any validation images were held out.
    pub is_val_held_out: bool,
}

/// The recipe `auto`, with the default validation.
impl Default for Request {
    fn default() -> Self {
        Self {
            recipe: Recipe::find(RECIPE_NAME).expect("`auto` is a built-in recipe"),
            overrides: Overrides::default(),
            val_fraction: None,
            fold_count: None,
            group_by: None,
            options: Options::default(),
        }
    }
}

impl Request {
    /// Reads the images of `source`, holds out a validation split or assigns folds, and resolves all
    /// automatic choices.
    pub fn prepare(
        &self,
        source: &(impl DataSource + ?Sized),
        device: &dyn Device,
        reading: &Reading,
    ) -> Result<Prepared> {
        let Self { recipe, overrides, val_fraction, fold_count, group_by, options } = self;
        let Options { seed, end_to_end, memory_budget, time_budget, start_time: _, cancel: _ } =
            options;
        let validation = (val_fraction, fold_count, group_by);
        let settings = (overrides, validation, seed, end_to_end, memory_budget, time_budget);
        let ranks = &reading.ranks;
        ranks.require_same("their recipe", (recipe.name == RECIPE_NAME, recipe.to_toml()))?;
        ranks.require_same("their options", format!("{settings:?}"))?;
        self.validate_fold_count()?;
        let mut is_val_held_out = false;
        let mut load_dataset = |sizing: &Sizing| {
            let mut data = source.read(sizing, reading)?.into_sharded(ranks)?;
            is_val_held_out = data.val.is_empty();
            if self.should_cross_validate(&data)? {
                data.prepare_cross_validation(group_by.as_ref(), *seed)?;
            } else {
                let fraction = self.get_val_fraction();
                data.hold_out(&HoldOut { fraction, seed: *seed, group_by: group_by.clone() })?;
            }
            Ok(data)
        };
        match self.create_plan(&Planner::new(device, options, reading), &mut load_dataset) {
            Ok((mut plan, data)) => {
                plan.config.fold_count = fold_count.or(plan.config.fold_count);
                plan.assign_folds(&data)?;
                Ok(Prepared { plan, data, is_val_held_out })
            }
            Err(Error::DecodingBudgetExceeded(cause)) => {
                let refusal =
                    cause.downcast::<DecodingRefusal>().map_err(Error::DecodingBudgetExceeded)?;
                let validation = self.validate_placeholder(&refusal, device, reading);
                Err(refusal.include_later_phases(validation))
            }
            Err(error) => Err(error),
        }
    }

    fn get_val_fraction(&self) -> f64 {
        self.val_fraction.unwrap_or(HoldOut::DEFAULT_FRACTION)
    }

    /// Fails if `fold_count` is out of range, or conflicts with another setting.
    fn validate_fold_count(&self) -> Result<()> {
        let Some(fold_count) = self.fold_count else { return Ok(()) };
        let has_candidates = self.recipe.units.iter().any(|unit| unit.candidates.len() > 1);
        let message = if fold_count < 2 {
            format!("cross-validation needs at least 2 folds, not {fold_count}")
        } else if self.val_fraction.is_some_and(|fraction| fraction > 0.0) {
            "cross-validation folds cannot be combined with a validation fraction".into()
        } else if self.overrides.grow || self.recipe.grow || has_candidates {
            "growth and candidates select by a validation split, so they cannot be combined with \
             cross-validation folds"
                .into()
        } else {
            return Ok(());
        };
        Err(Error::InvalidInput(message))
    }

    /// Fails if `fold_count` is set and `data` has a validation split.
    fn should_cross_validate(&self, data: &Dataset) -> Result<bool> {
        if self.fold_count.is_some() && !data.val.is_empty() {
            return Err(Error::InvalidInput(format!(
                "{}: the dataset has a validation split, so it cannot be divided into \
                 cross-validation folds",
                data.name
            )));
        }
        // A validation split selects the depth of growth, and can reject a fine-tuned model.
        let needs_hold_out =
            self.overrides.grow || self.overrides.fine_tune.is_some_and(|epochs| epochs > 0);
        let is_default = self.recipe.name == RECIPE_NAME
            && self.val_fraction.is_none()
            && !needs_hold_out
            && data.val.is_empty()
            && data.train.len() <= MAX_CROSS_VALIDATED_IMAGES;
        Ok(is_default || self.fold_count.is_some())
    }

    fn create_plan(
        &self,
        planner: &Planner,
        load_dataset: &mut DatasetLoader,
    ) -> Result<(Plan, Dataset)> {
        if self.recipe.name == RECIPE_NAME {
            return create_auto_plan(planner, &self.overrides, self.fold_count, load_dataset);
        }
        let mut recipe = self.recipe.clone();
        recipe.apply(&self.overrides)?;
        let data = load_dataset(&resolve_sizing(&recipe)?)?;
        // Elastic widths are fitted to the final model's part of the remaining time.
        let mut options = planner.options.clone();
        let fold_time = (self.fold_count.zip(options.get_remaining_time()))
            .map(|(count, remaining)| remaining.mul_f64(1.0 - 1.0 / count as f64));
        options.time_budget =
            options.time_budget.map(|budget| budget.saturating_sub(fold_time.unwrap_or_default()));
        let mut plan =
            Planner::new(planner.device, &options, planner.reading).create_plan(&recipe, &data)?;
        plan.config.options.time_budget = planner.options.time_budget;
        Ok((plan, data))
    }

    /// Plans on a placeholder for the dataset of `refusal` with a memory budget of 0, so that the
    /// error reports the memory that training requires. No other rank takes part, because only one
    /// rank may have failed to decode.
    fn validate_placeholder(
        &self,
        refusal: &DecodingRefusal,
        device: &dyn Device,
        reading: &Reading,
    ) -> Result<()> {
        let options = Options { memory_budget: Some(0), ..self.options.clone() };
        let reading = Reading { ranks: Ranks::default(), ..reading.clone() };
        let mut load_dataset = |sizing: &Sizing| {
            let mut data = Dataset::build_placeholder(refusal, sizing);
            if !self.should_cross_validate(&data)? && data.val.is_empty() {
                data.val = data.train.subsample_stratified(self.get_val_fraction());
                data.train = data.train.subsample_stratified(1.0 - self.get_val_fraction());
            }
            Ok(data)
        };
        self.create_plan(&Planner::new(device, &options, &reading), &mut load_dataset).map(drop)
    }
}
