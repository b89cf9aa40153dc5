//! The cost of a least-squares stage, and the ridge method and image count that fit the budgets.

use flcnn_compute::Footprint;
use flcnn_data::Split;
use flcnn_model::Head;
use flcnn_ridge::{ProblemSize, RidgeMethod};
use flcnn_runtime::Result;

use super::feature_matrix::{compute_row_cache_bytes, create_view_config};
use crate::recipe::{LeastSquaresSolver, RidgeMethodKind};
use crate::solver::cost::MandatoryWork;
use crate::solver::filters::iter_patch_specs;
use crate::solver::{Cost, CostModel, FitContext, Stage, measure_solve_macs_per_second};

/// An elastic recipe stores the sufficient statistics of at most this many features, which take
/// 135 MB in the model file.
const MAX_STORED_FEATURES: usize = 8200;
/// Even past the deadline, a fit uses at least this many images per class on average.
const MIN_IMAGES_PER_CLASS: usize = 10;

/// Returns the fraction and the subset of `context.images` that fit the time budget, and the ridge
/// method that fits the memory budget. Both choices are checkpointed, so that a resumed run repeats them.
pub fn select_images_and_method(
    settings: &LeastSquaresSolver,
    context: &FitContext,
    stage: &Stage,
) -> Result<(f64, Split, RidgeMethod)> {
    let job = context.job;
    let cost_model = CostModel::new(stage, job.backbone, &job.memory_budget, job.data);
    let fraction = job.checkpoints.load_or_compute("share", |_| {
        Ok(context.ranks().broadcast(select_image_fraction(settings, context, &cost_model)))
    })?;
    let images = context.images.subsample_stratified(fraction);
    // The key includes the world size: a method that fits many ranks may exceed the memory of a
    // few.
    let checkpoint_key = format!("form-for-{}", context.ranks().world_size());
    let method = job.checkpoints.load_or_compute(&checkpoint_key, |_| {
        Ok(select_method(settings, &cost_model, images.len()))
    })?;
    Ok((fraction, images, method))
}

/// Returns the largest fraction of `context.images` on which the fit meets its time budget.
fn select_image_fraction(
    settings: &LeastSquaresSolver,
    context: &FitContext,
    cost_model: &CostModel,
) -> f64 {
    let mut fraction = context.job.work_fraction;
    let Some(allowance) = context.time_allowance else { return fraction };
    let solve_macs_per_second = measure_solve_macs_per_second();
    let available_seconds = allowance.budget.fraction * allowance.get_remaining_seconds()
        - allowance.estimate_finalization_seconds();
    loop {
        let image_count = (fraction * context.images.len() as f64).ceil() as usize;
        let meets_deadline =
            estimate_cost(settings, cost_model, image_count).mandatory_work.is_some_and(|work| {
                allowance.throughput.estimate_work_seconds(work, solve_macs_per_second)
                    <= available_seconds
            });
        if meets_deadline || image_count <= MIN_IMAGES_PER_CLASS * context.job.data.classes.len() {
            return fraction;
        }
        fraction *= 0.97;
    }
}

/// Estimates the cost of the stage on `image_count` images, with the best ridge method.
pub fn estimate_cost(
    settings: &LeastSquaresSolver,
    cost_model: &CostModel,
    image_count: usize,
) -> Cost {
    let size = compute_problem_size(settings, cost_model, image_count);
    let method = select_method(settings, cost_model, image_count);
    let mut solve_macs = method.estimate_macs(size, cost_model.budget.footprint);
    let mut forward_pass_count = size.row_count;
    if let RidgeMethod::Blocks { is_cached: false, max_passes, .. } = method {
        forward_pass_count += max_passes * size.row_count;
    }
    for spec in iter_patch_specs(cost_model.stage) {
        solve_macs += spec.estimate_macs();
        forward_pass_count += spec.estimate_image_count().min(image_count);
    }
    // With side heads, the search is repeated for up to four sets of penalty factors.
    let search_count = if cost_model.stage.side_heads.is_empty() { 1.0 } else { 4.0 };
    Cost {
        macs: solve_macs + cost_model.inference_macs * forward_pass_count as f64,
        required_bytes: estimate_required_bytes(cost_model, size, method),
        mandatory_work: Some(MandatoryWork {
            forward_pass_count: forward_pass_count.div_ceil(cost_model.budget.world_size),
            // The penalty search matters only for time budgets of a few seconds.
            solve_macs: solve_macs + search_count * size.estimate_penalty_search_macs(),
        }),
    }
}

/// Returns the best allowed method that fits the memory budget, or else the smallest allowed
/// method.
fn select_method(
    settings: &LeastSquaresSolver,
    cost_model: &CostModel,
    image_count: usize,
) -> RidgeMethod {
    if settings.keep_sums {
        return RidgeMethod::ExactPrimal;
    }
    let budget = cost_model.budget;
    let size = compute_problem_size(settings, cost_model, image_count);
    let is_allowed = |method: &RidgeMethod| match settings.form {
        None => true,
        Some(RidgeMethodKind::Primal) => *method == RidgeMethod::Primal,
        Some(RidgeMethodKind::Dual) => *method == RidgeMethod::Dual,
        Some(RidgeMethodKind::Blocks) => matches!(method, RidgeMethod::Blocks { .. }),
    };
    // All methods within the budget tie, and `min_by` returns the first of them.
    let clamp_bytes =
        |method| estimate_required_bytes(cost_model, size, method).max(budget.limit_bytes as f64);
    let methods =
        size.rank_methods(budget.footprint, settings.passes).into_iter().filter(is_allowed);
    // With features for only one block there is no block method, and the primal method is
    // equivalent.
    methods
        .min_by(|&a, &b| clamp_bytes(a).total_cmp(&clamp_bytes(b)))
        .unwrap_or(RidgeMethod::Primal)
}

fn compute_problem_size(
    settings: &LeastSquaresSolver,
    cost_model: &CostModel,
    image_count: usize,
) -> ProblemSize {
    ProblemSize {
        row_count: image_count * create_view_config(settings, cost_model.stage.augment).count,
        feature_count: cost_model.result.heads.iter().map(Head::feature_count).sum(),
        class_count: cost_model.result.classes.len(),
    }
}

/// Returns the peak bytes of one rank with `method`, or infinity if an elastic recipe should be
/// narrowed instead of using `method`.
fn estimate_required_bytes(
    cost_model: &CostModel,
    mut size: ProblemSize,
    method: RidgeMethod,
) -> f64 {
    let budget = cost_model.budget;
    let prefers_narrowing = match method {
        RidgeMethod::Blocks { is_cached, .. } => !is_cached,
        RidgeMethod::ExactPrimal => size.feature_count > MAX_STORED_FEATURES,
        RidgeMethod::Primal | RidgeMethod::Dual => false,
    };
    if budget.is_elastic && prefers_narrowing {
        return f64::INFINITY;
    }
    if method != RidgeMethod::Dual {
        size.row_count = size.row_count.div_ceil(budget.world_size);
    }
    let patch_bytes = iter_patch_specs(cost_model.stage).map(|spec| spec.estimate_bytes());
    cost_model.base_bytes
        + compute_row_cache_bytes(size.row_count, size.feature_count) as f64
        + patch_bytes.fold(method.estimate_bytes(size, budget.footprint), f64::max)
}

/// Returns the bytes to solve a ridge regression of `size` with `method`, including the row cache.
pub fn estimate_ridge_bytes(method: RidgeMethod, size: ProblemSize, footprint: Footprint) -> f64 {
    compute_row_cache_bytes(size.row_count, size.feature_count) as f64
        + method.estimate_bytes(size, footprint)
}
