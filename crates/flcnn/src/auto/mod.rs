//! The recipe `auto`. Pretrained units, closed-form units and gradient training are compared on the
//! training split, first in linear probes and then, if those are inconclusive, in short trials.
//! The best is fitted to the budgets. Without a time budget no decision reads the clock, so equal
//! inputs give equal plans.

mod backbone;
mod backbone_search;
mod comparison;
mod pretrained;
mod request;
mod scratch;

use std::time::{Duration, Instant};

use flcnn_data::Dataset;
use flcnn_image::Sizing;
use flcnn_runtime::Result;

use crate::planner::Planner;
use crate::planning::{Plan, resolve_sizing};
use crate::recipe::{Overrides, Pair, Recipe};
use crate::solver::validate_dataset;
use comparison::Approach;
pub(crate) use request::MAX_CROSS_VALIDATED_IMAGES;
pub use request::{Prepared, Request};

const RECIPE_NAME: &str = "auto";
/// The target duration of a run without a time budget.
const DEFAULT_DURATION: Duration = Duration::from_secs(300);
/// The fraction of the time that is planned for fitting. The rest covers reading, probes and scoring.
const FIT_TIME_FRACTION: f64 = 0.88;
/// Throughput is assumed to grow with the world size to this power, as it does with the thread count.
const RANK_SCALING_EXPONENT: f64 = 0.85;

/// Reads the dataset with a sizing, and holds out its validation split.
type DatasetLoader<'a> = dyn FnMut(&Sizing) -> Result<Dataset> + 'a;

/// The state of `auto` while it selects a recipe.
struct AutoPlanner<'a> {
    planner: &'a Planner<'a>,
    overrides: &'a Overrides,
    /// The requested number of cross-validation folds.
    fold_count: Option<usize>,
    load_dataset: &'a mut DatasetLoader<'a>,
    /// The estimated throughput of all ranks together.
    macs_per_second: f64,
    /// The decisions so far, each with its reason.
    notes: Vec<String>,
    /// The best approach in the trials, with its evidence.
    comparison_result: Option<(Approach, String)>,
}

/// A plan, with its dataset and its estimated cost.
struct Selection {
    plan: Plan,
    data: Dataset,
    estimated_macs: f64,
}

/// Selects a recipe that respects `overrides`, and returns its plan and its dataset.
fn create_auto_plan<'a>(
    planner: &'a Planner<'a>,
    overrides: &'a Overrides,
    fold_count: Option<usize>,
    load_dataset: &'a mut DatasetLoader<'a>,
) -> Result<(Plan, Dataset)> {
    let ranks = &planner.reading.ranks;
    let throughputs = ranks.all_gather(planner.device.estimate_macs_per_second());
    let min_throughput = throughputs.into_iter().fold(f64::INFINITY, f64::min);
    let macs_per_second = min_throughput * (ranks.world_size() as f64).powf(RANK_SCALING_EXPONENT);
    let notes = Vec::new();
    let mut auto = AutoPlanner {
        planner,
        overrides,
        fold_count,
        load_dataset,
        macs_per_second,
        notes,
        comparison_result: None,
    };

    let Selection { mut plan, data, estimated_macs } = auto.select_plan()?;
    let config = &mut plan.config;
    config.notes.splice(..0, auto.notes);
    config.recipe.description = format!("What `auto` chose for {}", data.name);
    if !config.recipe.grow {
        let time_budget = planner.options.time_budget;
        let max_seconds = time_budget.map_or(f64::INFINITY, |budget| budget.as_secs_f64());
        let seconds = (estimated_macs / macs_per_second).min(max_seconds);
        config.notes.push(format!("training should take {}", format_approximate_duration(seconds)));
    }
    Ok((plan, data))
}

impl AutoPlanner<'_> {
    fn select_plan(&mut self) -> Result<Selection> {
        if self.overrides.from.is_some() {
            return self.plan_on_user_backbone();
        }
        let sizing = match self.overrides.img_size {
            Some([height, width]) => Sizing::Size { height, width },
            None if self.requires_gradient_solver() => Sizing::Auto,
            None => Sizing::Photos { pixels: self.compute_max_pixel_count() },
        };
        let load_start = Instant::now();
        let mut data = (self.load_dataset)(&sizing)?;
        let load_seconds = self.planner.reading.ranks.broadcast(load_start.elapsed().as_secs_f64());
        validate_dataset(&data)?;
        if !self.requires_gradient_solver()
            && !self.overrides_architecture()
            && let Some(search) = self.probe_backbones(&data, load_seconds)?
        {
            let preprocessing = data.preprocessing.clone();
            data = match self.plan_pretrained(search, data)? {
                Ok(selection) => return Ok(selection),
                // Equal preprocessing gives equal pixels, so the duplicates and the split still hold.
                Err(data) if data.preprocessing == preprocessing => data,
                Err(resized_data) => {
                    drop(resized_data);
                    (self.load_dataset)(&sizing)?
                }
            };
        }
        self.plan_from_scratch(data)
    }

    /// Plans on the units of `Overrides::from`, which replace the first units of the built-in
    /// network. If they replace all units, only a least-squares head is fitted.
    fn plan_on_user_backbone(&mut self) -> Result<Selection> {
        let mut recipe = Recipe::find(RECIPE_NAME)?;
        recipe.apply(&Overrides { keep_sums: false, ..self.overrides.clone() })?;
        recipe.img_size = self.overrides.img_size.map(Pair::PerAxis);
        let data = (self.load_dataset)(&resolve_sizing(&recipe)?)?;
        let has_trainable_units = recipe.widths().count() > 0 && !self.overrides.keep_sums;
        if self.requires_gradient_solver() || has_trainable_units {
            return self.plan_gradient_network(data);
        }
        self.plan_head_on_user_backbone(data)
    }

    fn requires_gradient_solver(&self) -> bool {
        self.overrides.has_gradient_settings()
            || (self.overrides_architecture() && !self.overrides.keep_sums)
            || self.planner.options.end_to_end
    }

    fn overrides_architecture(&self) -> bool {
        self.overrides.widths.is_some() || self.overrides.grow
    }

    /// Returns whether the overrides add fine-tuning, which requires a model with a single head.
    fn has_fine_tuning(&self) -> bool {
        self.overrides.fine_tune.is_some_and(|epoch_count| epoch_count > 0)
    }

    /// Returns the MACs that all stages together may take.
    fn compute_mac_budget(&self) -> f64 {
        let duration = self.planner.options.time_budget.unwrap_or(DEFAULT_DURATION);
        FIT_TIME_FRACTION * duration.as_secs_f64() * self.macs_per_second
    }

    /// Returns the seconds that remain for the stages. All ranks get the same value.
    fn get_available_seconds(&self) -> f64 {
        match self.planner.options.get_remaining_time() {
            Some(remaining) => self.planner.reading.ranks.broadcast(remaining.as_secs_f64()),
            None => self.compute_mac_budget() / self.macs_per_second,
        }
    }

    /// Returns `recipe` with the overrides applied, at the image size of `data`.
    fn apply_overrides(&self, mut recipe: Recipe, data: &Dataset) -> Result<Recipe> {
        recipe.name = RECIPE_NAME.into();
        recipe.apply(self.overrides)?;
        // Cross-validation has no validation split that could reject a stage.
        recipe.keep_best &= !data.is_cross_validated();
        recipe.img_size = Some(Pair::PerAxis(get_image_size(data)));
        Ok(recipe)
    }

    /// Returns `data` if its images have the size `height`×`width`, and otherwise frees it and loads
    /// the dataset at that size. Duplicates are detected on the resized pixels, so the validation
    /// split of one size cannot be reused for another.
    fn resize_dataset(&mut self, data: Dataset, [height, width]: [usize; 2]) -> Result<Dataset> {
        if get_image_size(&data) == [height, width] {
            return Ok(data);
        }
        drop(data);
        (self.load_dataset)(&Sizing::Size { height, width })
    }
}

fn get_image_size(data: &Dataset) -> [usize; 2] {
    [data.train.shape().height, data.train.shape().width]
}

fn format_size([height, width]: [usize; 2]) -> String {
    format!("{height}×{width}")
}

fn format_approximate_duration(seconds: f64) -> String {
    match seconds {
        ..7.5 => "a few seconds".into(),
        ..100.0 => format!("about {} seconds", 5.0 * (seconds / 5.0).round()),
        _ => format!("about {:.0} minutes", seconds / 60.0),
    }
}
