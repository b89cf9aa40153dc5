//! Out-of-fold predictions of a linear probe, for datasets on which the default recipe is too slow or
//! cannot be trained.

use flcnn_compute::Device;
use flcnn_data::{Dataset, DuplicateIndex, Example, GroupBy, Split, distribute_groups};
use flcnn_runtime::{Error, Result};

use crate::events::Event;
use crate::features::FeatureSource;
use crate::metrics::LabeledPrediction;
use crate::planner::create_plan;
use crate::planner::probe::create_probe_recipe;
use crate::planning::Options;

const FOLD_COUNT: usize = 4;
/// The probe downsamples images to at most this side.
const PROBE_SIDE: usize = 32;

/// Partitions all images of `data` into stratified folds. Duplicates, and the images of one group of
/// `group_by`, stay in one fold. Warnings are appended to `notes`.
pub fn assign_folds(
    data: &Dataset,
    duplicate_index: &DuplicateIndex,
    group_by: Option<&GroupBy>,
    notes: &mut Vec<String>,
) -> Result<Vec<Vec<Example>>> {
    let fraction = 1.0 / FOLD_COUNT as f64;
    let groups =
        duplicate_index.build_split_groups(&data.merge_splits(), group_by, fraction, notes)?;
    Ok(distribute_groups(&groups, data.classes.len(), FOLD_COUNT))
}

/// Fails with [`Error::MemoryBudgetExceeded`] if the linear probe on `data` exceeds `budget_bytes`.
/// The folds are not known yet, so training sets from half of the images to all of them are tested.
pub fn validate_probe_memory(
    data: &Dataset,
    device: &dyn Device,
    budget_bytes: usize,
) -> Result<()> {
    let recipe = create_probe_recipe(data.train.shape(), PROBE_SIDE)?;
    let options = Options { memory_budget: Some(budget_bytes), ..Options::default() };
    let images = data.merge_splits();
    let measure_requirement = |fold_count: usize| {
        let subset = images.subsample_evenly(images.len() * fold_count / FOLD_COUNT);
        match create_plan(&recipe, &create_training_subset(data, subset), device, &options) {
            Err(Error::MemoryBudgetExceeded { required_bytes, .. }) => Some(required_bytes),
            // A subset on which no probe can be trained needs no memory for one.
            _ => None,
        }
    };
    match (2..=FOLD_COUNT).filter_map(measure_requirement).max() {
        Some(required_bytes) => Err(Error::MemoryBudgetExceeded { required_bytes, budget_bytes }),
        None => Ok(()),
    }
}

/// Returns `data` with the training split `train`, and with empty validation and test splits.
fn create_training_subset(data: &Dataset, train: Split) -> Dataset {
    Dataset { train, val: data.train.take(0), test: data.train.take(0), ..data.clone() }
}

/// Returns the prediction for each image in `folds`, by a probe on the other folds. `on_progress`
/// receives the completed fraction.
pub fn predict_folds(
    data: &Dataset,
    folds: &[Vec<Example>],
    device: &dyn Device,
    options: &Options,
    on_progress: &mut dyn FnMut(f64),
) -> Result<Vec<LabeledPrediction>> {
    options.memory_budget.map_or(Ok(()), |budget| validate_probe_memory(data, device, budget))?;
    let recipe = create_probe_recipe(data.train.shape(), PROBE_SIDE)?;
    let mut predictions = Vec::new();
    for (fold_index, fold) in folds.iter().enumerate() {
        let other_folds = [&folds[..fold_index], &folds[fold_index + 1..]].concat();
        let subset = create_training_subset(data, data.train.with_examples(other_folds.concat()));
        let class_sizes = subset.train.count_per_class(data.classes.len());
        // The probe cannot predict a class that has no image in the other folds.
        let held_out = (data.train.with_examples(fold.clone()))
            .filter(|example| class_sizes[example.label as usize] > 0);
        if held_out.is_empty() || class_sizes.iter().filter(|&&size| size > 0).count() < 2 {
            continue;
        }
        let plan = create_plan(&recipe, &subset, device, options)?.without_assessment();
        let trained = plan.train(&subset, device, |event| {
            if let Event::Progress(progress) = event {
                on_progress((fold_index as f64 + progress.completed_fraction) / FOLD_COUNT as f64);
            }
            Ok(())
        })?;
        predictions.extend(FeatureSource::for_logits(&trained.model, device)?.predict(&held_out)?);
    }
    Ok(predictions)
}
