//! Out-of-fold predictions of the default recipe, over the images of all splits.

use std::collections::HashMap;

use flcnn_compute::Device;
use flcnn_data::{DataSource, Dataset, GroupBy, Reading};
use flcnn_image::{DataError, Sizing};
use flcnn_runtime::{Error, Result};

use crate::auto::{MAX_CROSS_VALIDATED_IMAGES, Prepared, Request};
use crate::events::Event;
use crate::metrics::LabeledPrediction;
use crate::planning::{HEAD_FOLD_COUNT, Options};

/// With more images, no backbone fits the default duration of a run.
const MAX_PRETRAINED_IMAGES: usize = 25_000;

/// A source with all its images in the training split.
struct MergedSplits<'a, Source: ?Sized>(&'a Source);

impl<Source: DataSource + ?Sized> DataSource for MergedSplits<'_, Source> {
    fn read(&self, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError> {
        let data = self.0.read(sizing, reading)?;
        Ok(Dataset {
            train: data.merge_splits(),
            val: data.train.take(0),
            test: data.train.take(0),
            ..data
        })
    }
}

/// Returns the predictions for the examples of `data`, which was read from `source`. Returns `None` if
/// the recipe cannot be cross-validated on `data`, exceeds the memory budget, or would train units on
/// many images in each fold. `on_progress` receives the completed fraction.
pub fn predict_folds(
    source: &(impl DataSource + ?Sized),
    data: &Dataset,
    group_by: Option<&GroupBy>,
    device: &dyn Device,
    options: &Options,
    reading: &Reading,
    on_progress: &mut dyn FnMut(f64),
) -> Result<Option<Vec<LabeledPrediction>>> {
    let image_count = data.examples().count();
    if image_count > MAX_PRETRAINED_IMAGES {
        return Ok(None);
    }
    let is_large = image_count > MAX_CROSS_VALIDATED_IMAGES;
    let request = Request {
        fold_count: is_large.then_some(HEAD_FOLD_COUNT),
        group_by: group_by.cloned(),
        options: options.clone(),
        ..Request::default()
    };
    let Prepared { plan, data: resized, .. } =
        match request.prepare(&MergedSplits(source), device, reading) {
            Err(error) if is_unsuitable_data(error.without_setting()) => return Ok(None),
            prepared => prepared?,
        };
    if plan.config.fold_indices.is_empty() || (is_large && !plan.recipe().fits_only_heads()) {
        return Ok(None);
    }
    let mut out_of_fold = Vec::new();
    plan.train(&resized, device, |event| {
        match event {
            Event::Progress(progress) => on_progress(progress.completed_fraction),
            Event::TrainingEnded { predictions, .. } => out_of_fold.clone_from(&predictions.val),
            _ => {}
        }
        Ok(())
    })?;
    // Reading a source at another size may renumber its images.
    let examples: HashMap<_, _> = data
        .examples()
        .map(|(_, example)| ((data.train.name(example), example.label), example))
        .collect();
    let renumber = |prediction: LabeledPrediction| {
        let key = (resized.train.name(prediction.example), prediction.example.label);
        Some(LabeledPrediction { example: *examples.get(&key)?, ..prediction })
    };
    Ok(Some(out_of_fold.into_iter().filter_map(renumber).collect()))
}

fn is_unsuitable_data(error: &Error) -> bool {
    use Error::{DecodingBudgetExceeded, InvalidInput, MemoryBudgetExceeded, Recipe};
    matches!(
        error,
        InvalidInput(_) | Recipe { .. } | MemoryBudgetExceeded { .. } | DecodingBudgetExceeded(_)
    )
}
