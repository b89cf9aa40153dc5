//! Fits the widths of an elastic recipe to the dataset size and to the memory and time budgets.

use flcnn_data::Dataset;
use flcnn_runtime::{Error, Result};

use super::Planner;
use super::mirroring::replace_auto_mirror;
use crate::planning::Plan;
use crate::recipe::Recipe;
use crate::solver::measure_solve_macs_per_second;

/// An elastic recipe keeps its full widths from this many training images.
const FULL_WIDTH_IMAGE_COUNT: f64 = 40_000.0;
const MIN_WIDTH: usize = 32;
/// If a recipe is measured to exceed the time budget, its MACs are divided by at least this factor.
const MIN_MAC_REDUCTION: f64 = 1.3;

impl Planner<'_> {
    /// Validates `plan` and, if its recipe is elastic, narrows the recipe until it fits `max_macs`,
    /// the memory budget and the time budget.
    pub(super) fn fit_widths(
        &self,
        plan: &mut Plan,
        data: &Dataset,
        mut max_macs: f64,
    ) -> Result<()> {
        if !plan.recipe().elastic {
            return plan.validate(data).map(drop);
        }
        let full_recipe = plan.recipe().clone();
        if let Some(remaining) =
            self.options.get_remaining_time().filter(|_| max_macs.is_infinite())
        {
            max_macs =
                data.ranks().broadcast(remaining.as_secs_f64() * measure_solve_macs_per_second());
        }
        let mut factor = (data.train.len() as f64 / FULL_WIDTH_IMAGE_COUNT).powf(0.25).min(1.0);
        loop {
            plan.config.recipe = scale_widths(&full_recipe, factor);
            let is_narrowest = plan.config.recipe == scale_widths(&full_recipe, 0.0);
            plan.config.budget.is_elastic = !is_narrowest;
            match plan.validate(data) {
                Ok(estimated_macs) if estimated_macs <= max_macs || is_narrowest => {
                    plan.config.budget.is_elastic = false;
                    let time_ratio = self.measure_time_ratio(plan, data)?;
                    plan.config.exceeds_time_budget = time_ratio > 1.0;
                    if !plan.config.exceeds_time_budget || is_narrowest {
                        break;
                    }
                    // The reduction overshoots, because part of the time is independent of the widths
                    // and each measurement consumes some of the budget.
                    max_macs = estimated_macs / time_ratio.powf(1.5).max(MIN_MAC_REDUCTION);
                }
                Ok(_) => {}
                Err(Error::MemoryBudgetExceeded { .. }) if !is_narrowest => {}
                Err(error) => return Err(error),
            }
            factor *= 0.95;
        }
        let widths = plan.recipe().format_widths();
        plan.config
            .notes
            .push(format!("chose widths {widths} for the dataset size and the budgets"));
        Ok(())
    }
}

/// Returns the memory budget, in bytes, that the narrowest form of `recipe` requires with and without
/// flips. Returns 0 if the budget of `plan` suffices.
pub fn estimate_min_budget(mut plan: Plan, recipe: &Recipe, data: &Dataset) -> Result<usize> {
    let mut min_budget = 0;
    plan.config.budget.is_elastic = false;
    for is_flipped in [false, true] {
        plan.config.recipe =
            if recipe.elastic { scale_widths(recipe, 0.0) } else { recipe.clone() };
        replace_auto_mirror(&mut plan.config.recipe, |_| is_flipped);
        match plan.validate(data) {
            Ok(_) => {}
            Err(Error::MemoryBudgetExceeded { required_bytes, .. }) => {
                min_budget = min_budget.max(required_bytes);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(min_budget)
}

/// Returns a non-elastic copy of `recipe`, with each width multiplied by `factor` and rounded up to
/// a multiple of 16. No width drops below [`MIN_WIDTH`], and none grows.
fn scale_widths(recipe: &Recipe, factor: f64) -> Recipe {
    let scale_width = |width: usize| {
        ((width as f64 * factor) as usize).next_multiple_of(16).max(MIN_WIDTH).min(width)
    };
    let mut recipe = Recipe { elastic: false, ..recipe.clone() };
    recipe.units.iter_mut().for_each(|unit| unit.width = scale_width(unit.width));
    recipe.update_candidates(|candidate| candidate.width = candidate.width.map(scale_width));
    recipe
}
