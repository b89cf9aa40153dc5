//! Creates a stratified validation split from the training images.

use std::collections::HashSet;

use flcnn_runtime::Error;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::duplicate_index::DuplicateIndex;
use super::split_groups::count_by_class;
use crate::dataset::Dataset;
use crate::group_by::GroupBy;
use crate::split::Example;

/// The options of [`Dataset::hold_out`].
#[derive(Clone, Debug)]
pub struct HoldOut {
    /// The fraction of each class to hold out.
    pub fraction: f64,
    /// The seed of the random selection.
    pub seed: u64,
    /// Keeps images with the same key in the same split.
    pub group_by: Option<GroupBy>,
}

impl HoldOut {
    /// The default value of [`Self::fraction`].
    pub const DEFAULT_FRACTION: f64 = 0.1;
}

impl Dataset {
    /// Moves a fraction of each class from `train` to `val`, unless `val` already has images. Adds
    /// notes on duplicates that occur in two splits or have two labels.
    ///
    /// Each class contributes at least one image and keeps at least one; a class with a single
    /// image keeps it. Duplicates, near-duplicates and sequences of similar images stay in one
    /// split, even under different labels, so a class may contribute more or less than the
    /// fraction.
    pub fn hold_out(&mut self, options: &HoldOut) -> Result<(), Error> {
        let fraction = options.fraction;
        let group_by = options.group_by.as_ref().or(self.listed_groups.as_ref());
        if !(0.0..1.0).contains(&fraction) {
            return Err(Error::InvalidInput(format!(
                "the validation fraction must be at least 0 and below 1, not {fraction}"
            )));
        }
        let duplicates = DuplicateIndex::build(self)?;
        if fraction > 0.0 && self.val.is_empty() {
            let mut groups =
                duplicates.build_split_groups(&self.train, group_by, fraction, &mut self.notes)?;
            groups.shuffle(&mut ChaCha8Rng::seed_from_u64(options.seed));
            let class_sizes = self.train.count_per_class(self.classes.len());
            let held_out = select_held_out_images(groups, &class_sizes, fraction);
            if held_out.is_empty() {
                self.notes.push("there are too few different images to hold any out".into());
            }
            self.is_val_held_out = true;
            self.val = self.train.filter(|example| held_out.contains(&example.image_index));
            self.train = self.train.filter(|example| !held_out.contains(&example.image_index));
        } else if group_by.is_some() {
            self.notes.push("no images are held out, so the grouping pattern has no effect".into());
        }
        self.notes.extend(duplicates.format_notes(self));
        self.label_conflicts = Some(duplicates.list_label_conflicts(self).into());
        Ok(())
    }
}

/// Returns the indices of the images to hold out. The first pass greedily selects each of `groups`
/// that brings its classes closer to their target counts and empties none. In the second, each
/// class without a held-out image contributes its smallest group.
fn select_held_out_images(
    mut groups: Vec<Vec<Example>>,
    class_sizes: &[usize],
    fraction: f64,
) -> HashSet<u32> {
    let target_counts = Vec::from_iter(
        class_sizes.iter().map(|&size| ((size as f64 * fraction).round() as usize).max(1)),
    );
    let mut held_out_counts = vec![0; class_sizes.len()];
    let mut held_out = HashSet::new();
    for is_second_pass in [false, true] {
        groups.retain(|group| {
            let compute_deviation = |multiplicity: usize| -> usize {
                let deviations = count_by_class(group).map(|(class, count)| {
                    (held_out_counts[class] + multiplicity * count).abs_diff(target_counts[class])
                });
                deviations.sum()
            };
            let is_useful = match is_second_pass {
                false => compute_deviation(1) <= compute_deviation(0),
                true => count_by_class(group).all(|(class, _)| held_out_counts[class] == 0),
            };
            let is_selected = is_useful
                && count_by_class(group)
                    .all(|(class, count)| held_out_counts[class] + count < class_sizes[class]);
            if is_selected {
                count_by_class(group).for_each(|(class, count)| held_out_counts[class] += count);
                held_out.extend(group.iter().map(|example| example.image_index));
            }
            !is_selected
        });
        groups.sort_by_key(Vec::len);
    }
    held_out
}
