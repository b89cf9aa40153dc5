//! Builds the groups of related images that a validation split or a fold must not divide.

use flcnn_runtime::Error;
use rayon::prelude::*;

use super::duplicate_index::DuplicateIndex;
use super::thumbnail::{could_be_consecutive_frames, is_same_view};
use super::union_find::UnionFind;
use crate::group_by::GroupBy;
use crate::split::{Example, Split};

/// A sequence of related images up to this length stays undivided, unless it is most of its class.
const MAX_UNDIVIDED_SEQUENCE: usize = 100;
/// Up to this many duplicates stay undivided, even if they are a whole class.
pub const MAX_UNDIVIDED_DUPLICATES: usize = 10;

impl DuplicateIndex {
    /// Returns the groups that a split must not divide, each sorted by label.
    ///
    /// `images` is the training split, or all splits merged, of the indexed dataset. `fraction` is
    /// the fraction of `images` that the split will take. Warnings are appended to `notes`.
    pub fn build_split_groups(
        &self,
        images: &Split,
        group_by: Option<&GroupBy>,
        fraction: f64,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Vec<Example>>, Error> {
        let examples = images.members();
        let mut groups = self.exact_duplicates.clone();
        if let Some(group_by) = group_by {
            groups.union_by_key(group_by.extract_keys(images, notes)?.into_iter());
        }

        let class_count = examples.iter().map(|example| example.label as usize + 1).max();
        let class_sizes = images.count_per_class(class_count.unwrap_or(0));
        let collect_examples = |indices: &[usize]| {
            let mut group =
                Vec::from_iter(indices.iter().filter_map(|&index| examples.get(index).copied()));
            group.sort_by_key(|example| example.label);
            group
        };
        // If a whole class is similar, as parts on a conveyor are, similarity carries no
        // information.
        let is_small = |indices: &[usize]| {
            count_by_class(&collect_examples(indices)).all(|(class, count)| {
                let held_out_count = (class_sizes[class] as f64 * fraction) as usize;
                let max_count = (2 * held_out_count).max(MAX_UNDIVIDED_SEQUENCE);
                count == 1 || count <= max_count.min(class_sizes[class] * 2 / 3)
            })
        };
        // Only the last, strictest tier determines the note.
        let mut divided_count = 0;
        // Explicit groups replace the detected sequences, which could chain them together.
        for (tier, max_undivided) in self.build_similarity_tiers(group_by.is_none()) {
            divided_count = 0;
            for indices in tier.into_sets().into_iter().filter(|indices| indices.len() > 1) {
                let root = groups.find_root(indices[0]);
                if indices.len() <= max_undivided || is_small(&indices) {
                    indices.iter().for_each(|&index| groups.union([root, index]));
                } else if indices.iter().any(|&index| groups.find_root(index) != root) {
                    divided_count += collect_examples(&indices).len();
                }
            }
        }
        if divided_count > 0 {
            notes.push(format!(
                "{divided_count} similar images form groups too large to keep on one side of the split"
            ));
        }
        let groups = groups.into_sets().into_iter().map(|indices| collect_examples(&indices));
        Ok(groups.filter(|group| !group.is_empty()).collect())
    }

    /// Returns groupings from the loosest to the strictest, each with the size up to which a group
    /// always stays undivided: sequences such as video frames, possible duplicates,
    /// near-duplicates, and duplicates of the same view.
    fn build_similarity_tiers(&self, include_sequences: bool) -> Vec<(UnionFind, usize)> {
        let thumbnails = &self.thumbnails;
        let duplicate_pairs = self.pairs.duplicate_pairs.iter().copied();
        let same_view_pairs = duplicate_pairs
            .filter(|&[first, second]| is_same_view(&thumbnails[first], &thumbnails[second]));
        let same_view = self.exact_duplicates.clone().union_pairs(same_view_pairs);
        let near = self.group_near_duplicates();
        let close = near.clone().union_pairs(self.pairs.close_pairs.iter().copied());
        let sequences = include_sequences.then(|| {
            let examples = self.images.members();
            let neighbors = (1..self.train_count).into_par_iter().map(|next| [next - 1, next]);
            let frame_pairs = neighbors.filter(|&[previous, next]| {
                examples[next].label == examples[previous].label
                    && could_be_consecutive_frames(&thumbnails[next], &thumbnails[previous])
            });
            (close.clone().union_pairs(Vec::from_par_iter(frame_pairs)), 0)
        });
        let duplicates = [close, near, same_view].map(|tier| (tier, MAX_UNDIVIDED_DUPLICATES));
        sequences.into_iter().chain(duplicates).collect()
    }
}

/// Returns each class index in `group`, which is sorted by label, with its number of examples.
pub fn count_by_class(group: &[Example]) -> impl Iterator<Item = (usize, usize)> {
    let runs = group.chunk_by(|left, right| left.label == right.label);
    runs.map(|run| (run[0].label as usize, run.len()))
}
