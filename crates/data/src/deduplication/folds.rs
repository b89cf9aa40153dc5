//! Partitions images into stratified cross-validation folds that keep related images together.

use std::cmp::Reverse;
use std::collections::HashMap;

use flcnn_runtime::Error;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::duplicate_index::DuplicateIndex;
use crate::dataset::Dataset;
use crate::group_by::GroupBy;
use crate::split::Example;

/// The groups are built before the fold count is known, for folds of this fraction of the images.
const NOMINAL_FOLD_FRACTION: f64 = 0.2;

impl Dataset {
    /// Finds the groups of training images that [`assign_folds`](Self::assign_folds) keeps
    /// together, and shuffles them by `seed`. Adds the notes that [`hold_out`](Self::hold_out) adds.
    pub fn prepare_cross_validation(
        &mut self,
        group_by: Option<&GroupBy>,
        seed: u64,
    ) -> Result<(), Error> {
        let duplicates = DuplicateIndex::build(self)?;
        let group_by = group_by.or(self.listed_groups.as_ref());
        let notes = &mut self.notes;
        let mut groups =
            duplicates.build_split_groups(&self.train, group_by, NOMINAL_FOLD_FRACTION, notes)?;
        groups.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        // Assigning the largest groups first gives folds of more equal sizes.
        groups.sort_by_key(|group| Reverse(group.len()));
        self.fold_groups = Some(groups.into());
        self.notes.extend(duplicates.format_notes(self));
        self.label_conflicts = Some(duplicates.list_label_conflicts(self).into());
        Ok(())
    }

    /// Returns whether [`prepare_cross_validation`](Self::prepare_cross_validation) was called.
    pub fn is_cross_validated(&self) -> bool {
        self.fold_groups.is_some()
    }

    /// Returns the index of the fold of each training example, for at most `fold_count` folds. The
    /// result is empty if the dataset is not cross-validated, or if it cannot fill two folds.
    pub fn assign_folds(&self, fold_count: usize) -> Vec<usize> {
        let groups = self.fold_groups.as_deref().unwrap_or_default();
        let mut folds =
            distribute_groups(groups, self.classes.len(), fold_count.clamp(1, groups.len().max(1)));
        folds.retain(|fold| !fold.is_empty());
        if folds.len() < 2 {
            return Vec::new();
        }
        let mut fold_indices = HashMap::new();
        for (fold_index, fold) in folds.iter().enumerate() {
            fold_indices.extend(fold.iter().map(|example| (example.image_index, fold_index)));
        }
        let get_fold_index = |example: &Example| fold_indices.get(&example.image_index).copied();
        self.train.members().iter().map(get_fold_index).collect::<Option<_>>().unwrap_or_default()
    }
}

/// Returns `fold_count` folds. Each of the non-empty `groups` joins the fold that has the fewest
/// images of the class of its first example.
pub fn distribute_groups(
    groups: &[Vec<Example>],
    class_count: usize,
    fold_count: usize,
) -> Vec<Vec<Example>> {
    let mut folds = vec![Vec::new(); fold_count];
    let mut fold_sizes_by_class = vec![vec![0u32; fold_count]; class_count];
    for group in groups {
        let fold_sizes = &fold_sizes_by_class[group[0].label as usize];
        let fold_index = (0..fold_count).min_by_key(|&index| fold_sizes[index]).unwrap_or(0);
        for example in group {
            fold_sizes_by_class[example.label as usize][fold_index] += 1;
        }
        folds[fold_index].extend_from_slice(group);
    }
    folds
}

#[cfg(test)]
mod tests {
    use flcnn_compute::Shape;
    use rand::prelude::*;

    use super::*;

    const SIDE: usize = 16;

    /// Returns a cross-validated dataset with two adjacent copies of a noise image for each of `labels`.
    fn create_dataset_with_copies(labels: &[u32]) -> Dataset {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let create_copies = |_| rng.random::<[u8; SIDE * SIDE]>().repeat(2);
        let pixels = labels.iter().flat_map(create_copies).collect();
        let labels = Vec::from_iter(labels.iter().flat_map(|&label| [label; 2]));
        let classes = vec!["a".into(), "b".into()];
        let shape = Shape::new(SIDE, SIDE, 1);
        let mut data = Dataset::from_pixels("noise", classes, shape, pixels, &labels).unwrap();
        data.prepare_cross_validation(None, 0).unwrap();
        data
    }

    #[test]
    fn folds_are_stratified_and_keep_duplicates_together() {
        let data = create_dataset_with_copies(&[0, 0, 1].repeat(6));
        let fold_indices = data.assign_folds(3);
        assert!(fold_indices.chunks(2).all(|copies| copies[0] == copies[1]), "{fold_indices:?}");
        let mut class_sizes = [[0; 2]; 3];
        for (example, fold_index) in data.train.members().iter().zip(fold_indices) {
            class_sizes[fold_index][example.label as usize] += 1;
        }
        assert_eq!(class_sizes, [[8, 4]; 3]);
    }

    #[test]
    fn one_distinct_image_per_class_gives_no_folds() {
        assert!(create_dataset_with_copies(&[0, 1]).assign_folds(5).is_empty());
    }
}
