//! Records images in a model's [`TrainingSet`], and finds the duplicates of recorded images.

use std::collections::HashMap;

use flcnn_image::{DataError, TrainingImage, TrainingSet, Usage};

use super::clustering::MAX_DUPLICATE_COUNT;
use super::detector::find_near_duplicates;
use super::split_groups::MAX_UNDIVIDED_DUPLICATES;
use super::thumbnail::{is_same_view, load_thumbnails};
use super::union_find::UnionFind;
use crate::dataset::Dataset;
use crate::split::{Example, Split};

/// Describes the training image that a query image duplicates.
#[derive(Clone, Copy)]
pub struct TrainingMatch {
    /// How the model used the training image.
    pub usage: Usage,
    /// Whether the two images differ at most in resolution, compression and brightness.
    pub is_same_view: bool,
}

impl Dataset {
    /// Records in `training_set` that a stage trained on this dataset. `statistics_images` are the
    /// images in the sufficient statistics that the stage's head stores. All ranks must call this.
    pub fn record_stage(
        &self,
        training_set: &mut TrainingSet,
        statistics_images: Option<&Split>,
    ) -> Result<(), DataError> {
        training_set.clear_statistics_usage();
        training_set.held_out = self.val.fingerprints().filter(|_| self.is_val_held_out).collect();
        self.train.record_images(training_set, |_| Usage::Units)?;
        let get_usage = |example: Example| Usage::Statistics { label: Some(example.label) };
        statistics_images.map_or(Ok(()), |images| images.record_images(training_set, get_usage))
    }
}

impl Split {
    /// Adds the images of this split to `training_set`. All ranks must call this.
    pub fn record_images(
        &self,
        training_set: &mut TrainingSet,
        get_usage: impl Fn(Example) -> Usage,
    ) -> Result<(), DataError> {
        for (&example, thumbnail) in self.members().iter().zip(load_thumbnails(self)?) {
            let fingerprint = self.fingerprint(example);
            let previous_usage = training_set.images.get(&fingerprint).map(|image| image.usage);
            let usage = match (previous_usage, get_usage(example)) {
                (Some(old @ Usage::Statistics { .. }), new) if old != new => {
                    Usage::Statistics { label: None }
                }
                (_, new) => new,
            };
            let image = TrainingImage { usage, thumbnail: Some(thumbnail) };
            training_set.images.insert(fingerprint, image);
        }
        Ok(())
    }

    /// Finds the examples that duplicate an image of `training_set` whose usage satisfies
    /// `is_relevant`. Returns the matches by [`Example::image_index`]. All ranks must call this.
    pub fn find_training_matches(
        &self,
        training_set: &TrainingSet,
        is_relevant: impl Fn(Usage) -> bool,
    ) -> Result<HashMap<u32, TrainingMatch>, DataError> {
        let mut matches = HashMap::new();
        let unmatched = self.filter(|example| {
            let fingerprint = self.fingerprint(example);
            let usage = training_set.images.get(&fingerprint).map(|image| image.usage);
            let Some(usage) = usage.filter(|&usage| is_relevant(usage)) else {
                return !training_set.held_out.contains(&fingerprint);
            };
            matches.insert(example.image_index, TrainingMatch { usage, is_same_view: true });
            false
        });
        let relevant = training_set.images.values().filter(|image| is_relevant(image.usage));
        let (usages, mut thumbnails): (Vec<_>, Vec<_>) =
            relevant.filter_map(|image| Some((image.usage, image.thumbnail.clone()?))).unzip();
        let reference_count = thumbnails.len();
        if reference_count == 0 || unmatched.is_empty() {
            return Ok(matches);
        }
        thumbnails.extend(load_thumbnails(&unmatched)?);

        // If much of the training set is similar, as parts on a conveyor are, a query that
        // resembles it is not a duplicate.
        let max_references =
            (reference_count / 3).clamp(MAX_UNDIVIDED_DUPLICATES, MAX_DUPLICATE_COUNT);
        let pairs = find_near_duplicates(&thumbnails).duplicate_pairs;
        for group in UnionFind::new(thumbnails.len()).union_pairs(pairs).into_sets() {
            let (references, queries) =
                group.split_at(group.partition_point(|&index| index < reference_count));
            if !(1..=max_references).contains(&references.len()) {
                continue;
            }
            for &query in queries {
                let same_view = references
                    .iter()
                    .find(|&&reference| is_same_view(&thumbnails[reference], &thumbnails[query]));
                let usage = usages[*same_view.unwrap_or(&references[0])];
                let example = unmatched.members()[query - reference_count];
                let training_match = TrainingMatch { usage, is_same_view: same_view.is_some() };
                matches.insert(example.image_index, training_match);
            }
        }
        Ok(matches)
    }
}
