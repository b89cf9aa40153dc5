//! The last step of a run. It fits the novelty detector of the final model, and ranks label issues.

use std::collections::HashMap;
use std::time::Instant;

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::NoveltyInputs;
use flcnn_runtime::Result;

use super::Trained;
use crate::diagnosis::{NoveltySample, assign_block_folds, choose_sample_size, rank_label_issues};
use crate::events::{LabelAudit, Reporter, StageReport};
use crate::features::FeatureSource;
use crate::metrics::LabeledPrediction;
use crate::planning::TrainingConfig;

/// After this many epochs, one more forward pass over all training images is a small cost.
const MIN_EPOCHS_FOR_FULL_PASS: usize = 8;
/// The sample size once half of a time budget is spent.
const TIMED_SAMPLE_SIZE: usize = 200;
/// The images between two checks for cancellation.
const IMAGES_PER_CHUNK: usize = 4096;

/// Returns the number of uncached forward passes after the last fit of a run with a time budget.
pub fn count_timed_passes(config: &TrainingConfig, data: &Dataset) -> usize {
    let sample_sizes = [&data.train, &data.val].map(|split| split.len().min(TIMED_SAMPLE_SIZE));
    let rescored_count = if config.fold_indices.is_empty() { 0 } else { data.test.len() };
    let pass_count = sample_sizes.iter().sum::<usize>() + rescored_count;
    if config.recipe.fits_only_heads() { 0 } else { pass_count }
}

/// Adds a novelty detector to the model of `trained`. `val_predictions` are its predictions on the
/// validation split, or the out-of-fold predictions. Without folds, its predictions on its own
/// training images are also searched for label issues.
pub fn assess_result(
    config: &TrainingConfig,
    Trained { model, stages }: &mut Trained,
    val_predictions: &[LabeledPrediction],
    data: &Dataset,
    device: &dyn Device,
    deadline: Option<Instant>,
    reporter: &Reporter,
) -> Result<LabelAudit> {
    let inputs = NoveltyInputs::select(model);
    let group_sizes =
        inputs.list_group_sizes(model).expect("the inputs were selected from this model");
    let mut sample = NoveltySample { inputs, group_sizes, train: Vec::new(), val: Vec::new() };
    let mut source = FeatureSource::for_model(model, device, Some(inputs))?;
    let class_count = model.classes().len();

    let result = StageReport::result(stages).expect("a finished run has a selected stage");
    let head_images = result.select_head_images(&data.train);
    let has_spent_half_budget =
        (config.options.time_budget.zip(deadline)).is_some_and(|(budget, deadline)| {
            deadline.saturating_duration_since(Instant::now()) <= budget / 2
        });
    let is_timed = data.ranks().broadcast(has_spent_half_budget) && !source.is_cached();
    let get_sample_size =
        |count| if is_timed { TIMED_SAMPLE_SIZE } else { choose_sample_size(count) };
    let sample_images = head_images.subsample_evenly(get_sample_size(head_images.len()));
    let has_folds = !config.fold_indices.is_empty();
    let mut folds: HashMap<_, _> = if has_folds {
        let image_indices = data.train.members().iter().map(|example| example.image_index);
        let all_folds: HashMap<_, _> =
            image_indices.zip(config.fold_indices.iter().copied()).collect();
        sample_images
            .members()
            .iter()
            .map(|example| (example.image_index, all_folds[&example.image_index]))
            .collect()
    } else {
        let (image_indices, labels): (Vec<_>, Vec<_>) = sample_images
            .members()
            .iter()
            .map(|example| (example.image_index, example.label))
            .unzip();
        image_indices.into_iter().zip(assign_block_folds(&labels)).collect()
    };

    let epoch_count: usize = stages.iter().map(|stage| stage.epochs.len()).sum();
    let scores_all_images =
        source.is_cached() || (epoch_count >= MIN_EPOCHS_FOR_FULL_PASS && !is_timed);
    let scored_images = if scores_all_images && !has_folds { head_images } else { sample_images };
    let mut predictions = val_predictions.to_vec();
    for examples in scored_images.members().chunks(IMAGES_PER_CHUNK) {
        data.ranks().synchronize_errors(reporter.check_cancelled())?;
        source.for_each_row(&data.train.with_examples(examples.into()), |example, row| {
            let (logits, values) = row.split_at(class_count);
            predictions
                .extend((!has_folds).then(|| LabeledPrediction::from_logits(example, logits)));
            sample
                .train
                .extend(folds.remove(&example.image_index).map(|fold| (values.into(), fold)));
        })?;
    }
    if NoveltySample::uses_validation(data.val.len()) {
        let val_images = data.val.subsample_evenly(get_sample_size(data.val.len()));
        source.for_each_row(&val_images, |_, row| sample.val.push(row[class_count..].into()))?;
    }
    drop(source);
    model.novelty_detector = data.ranks().synchronize_errors(sample.fit_detector())?;
    Ok(LabelAudit {
        checked_count: predictions.len(),
        issues: rank_label_issues(&predictions, data),
    })
}
