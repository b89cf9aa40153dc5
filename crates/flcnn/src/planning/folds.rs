//! The cross-validation folds of a plan.

use flcnn_data::Dataset;
use flcnn_image::{TrainingSet, Usage};
use flcnn_runtime::Result;

use super::{Plan, TrainingConfig};
use crate::recipe::Recipe;

/// The default fold count of a recipe whose folds reuse the cached outputs of pretrained units.
pub const HEAD_FOLD_COUNT: usize = 5;
/// The default fold count of a recipe whose folds train units.
pub const UNIT_FOLD_COUNT: usize = 3;

impl Recipe {
    /// Returns whether all stages fit only heads, on frozen pretrained units.
    pub(crate) fn fits_only_heads(&self) -> bool {
        !self.from.is_empty() && self.widths().next().is_none() && self.fine_tune.is_none()
    }
}

impl TrainingConfig {
    /// Returns the number of folds in `fold_indices`, which is 0 without cross-validation.
    pub fn count_assigned_folds(&self) -> usize {
        self.fold_indices.iter().max().map_or(0, |index| index + 1)
    }
}

impl Plan {
    /// Assigns the training images of `data` to folds if `data` is cross-validated, and adds notes
    /// on the out-of-fold score.
    pub(crate) fn assign_folds(&mut self, data: &Dataset) -> Result<()> {
        if !data.is_cross_validated() {
            return Ok(());
        }
        let config = &mut self.config;
        let default_count =
            if config.recipe.fits_only_heads() { HEAD_FOLD_COUNT } else { UNIT_FOLD_COUNT };
        config.fold_indices = data.assign_folds(config.fold_count.unwrap_or(default_count));
        let fold_count = config.count_assigned_folds();
        if fold_count == 0 {
            config.notes.push("there are too few different images to cross-validate".into());
            return Ok(());
        }
        config.notes.push(format!(
            "the model is trained on all {} training images, and the validation metrics come from \
             {fold_count}-fold cross-validation",
            data.train.len()
        ));
        config.notes.extend(config.recipe.keep_best.then(|| {
            "`keep_best` has no effect under cross-validation: the last stage is the result".into()
        }));
        let isolated_count = count_isolated_images(data, &config.fold_indices);
        config.notes.extend((isolated_count > 0).then(|| {
            format!(
                "{isolated_count} images have no image of their class in another fold, which \
                 lowers the validation metrics"
            )
        }));

        let mut training_set = TrainingSet::clone(&self.base_model.training_set);
        for auxiliary in config.auxiliary_datasets.iter() {
            auxiliary.train.record_images(&mut training_set, |_| Usage::Units)?;
        }
        let leaked_count = data.train.find_training_matches(&training_set, |_| true)?.len();
        config.notes.extend((leaked_count > 0).then(|| {
            format!(
                "the pretrained units or an auxiliary dataset include {leaked_count} of the \
                 cross-validated images, which inflates the metrics"
            )
        }));
        Ok(())
    }
}

/// Returns the number of training images whose class lies entirely in one fold.
fn count_isolated_images(data: &Dataset, fold_indices: &[usize]) -> usize {
    let mut folds_by_class = vec![Vec::new(); data.classes.len()];
    for (example, fold_index) in data.train.members().iter().zip(fold_indices) {
        folds_by_class[example.label as usize].push(fold_index);
    }
    let is_isolated = |folds: &&Vec<_>| folds.iter().all(|index| *index == folds[0]);
    folds_by_class.iter().filter(is_isolated).map(Vec::len).sum()
}
