//! The exact duplicates and near-duplicates among the images of a dataset.

use std::collections::HashMap;
use std::sync::Arc;

use flcnn_image::{DataError, Thumbnail};
use flcnn_runtime::compute_hash;

use super::detector::{NearDuplicates, find_near_duplicates};
use super::thumbnail::load_thumbnails;
use super::union_find::UnionFind;
use crate::cache::{read_checksummed, write_checksummed};
use crate::dataset::Dataset;
use crate::split::{Example, Split};
use crate::split_kind::SplitKind;

/// An example, and the split that contains it.
pub type LocatedExample = (SplitKind, Example);

/// Records which images of a dataset are duplicates or near-duplicates of each other.
pub struct DuplicateIndex {
    /// All images, in the order of [`Dataset::examples`]. The other fields index into this split.
    pub(super) images: Split,
    /// The number of training images, which come first.
    pub(super) train_count: usize,
    pub(super) thumbnails: Vec<Arc<Thumbnail>>,
    /// The sets of images with identical pixels.
    pub(super) exact_duplicates: UnionFind,
    pub(super) pairs: NearDuplicates,
}

impl DuplicateIndex {
    /// Compares the images of all splits of `data`. All ranks must call this.
    pub fn build(data: &Dataset) -> Result<Self, DataError> {
        let images = data.merge_splits();
        let thumbnails = load_thumbnails(&images)?;
        let mut exact_duplicates = UnionFind::new(images.len());
        exact_duplicates.union_by_key(images.fingerprints().map(Some));
        let pairs = load_or_find_pairs(&images, &thumbnails);
        Ok(Self { images, train_count: data.train.len(), thumbnails, exact_duplicates, pairs })
    }

    /// Returns the groups of images with identical pixels, with their current splits in `data`.
    pub fn list_exact_duplicates(&self, data: &Dataset) -> Vec<Vec<LocatedExample>> {
        self.locate_groups(self.exact_duplicates.clone(), data)
    }

    /// Returns the groups of images that are identical or nearly identical, with their current
    /// splits in `data`.
    pub fn list_near_duplicates(&self, data: &Dataset) -> Vec<Vec<LocatedExample>> {
        self.locate_groups(self.group_near_duplicates(), data)
    }

    /// Returns the groups of [`list_near_duplicates`](Self::list_near_duplicates) with several labels.
    pub fn list_label_conflicts(&self, data: &Dataset) -> Vec<Vec<Example>> {
        let groups = self.list_near_duplicates(data).into_iter();
        let groups =
            groups.map(|group| Vec::from_iter(group.into_iter().map(|(_, example)| example)));
        groups.filter(|group| group.iter().any(|example| example.label != group[0].label)).collect()
    }

    /// Groups identical images with their flipped, rotated, cropped or recoloured copies.
    pub(super) fn group_near_duplicates(&self) -> UnionFind {
        self.exact_duplicates.clone().union_pairs(self.pairs.duplicate_pairs.iter().copied())
    }

    fn locate_groups(&self, groups: UnionFind, data: &Dataset) -> Vec<Vec<LocatedExample>> {
        let split_kinds: HashMap<_, _> =
            data.examples().map(|(kind, example)| (example.image_index, kind)).collect();
        let locate_example = |index: usize| {
            let example = self.images.members()[index];
            Some((*split_kinds.get(&example.image_index)?, example))
        };
        let groups = groups.into_sets().into_iter().filter(|group| group.len() > 1);
        groups.map(|group| group.into_iter().filter_map(locate_example).collect()).collect()
    }

    /// Returns notes on the duplicates that leak from the training split of `data` into another,
    /// and on duplicates with conflicting labels.
    pub(super) fn format_notes(&self, data: &Dataset) -> Vec<String> {
        let groups = self.list_near_duplicates(data);
        let get_name = |&(_, example): &LocatedExample| self.images.name(example);
        let has_training_image =
            |group: &&Vec<LocatedExample>| group.iter().any(|&(kind, _)| kind == SplitKind::Train);
        let mut notes = Vec::new();
        for split_kind in [SplitKind::Val, SplitKind::Test] {
            let candidates = groups.iter().filter(has_training_image).flatten();
            let leaks = Vec::from_iter(candidates.filter(|(kind, _)| *kind == split_kind));
            if let Some(first) = leaks.first() {
                notes.push(format!(
                    "{split_kind} images with a duplicate or near-duplicate in train: {}, such as {}",
                    leaks.len(),
                    get_name(first)
                ));
            }
        }
        let conflicts =
            Vec::from_iter(self.list_label_conflicts(data).into_iter().filter_map(|group| {
                let conflicting = *group.iter().find(|other| other.label != group[0].label)?;
                Some([group[0], conflicting].map(|example| self.images.name(example)))
            }));
        if let Some([first, second]) = conflicts.first() {
            notes.push(format!(
                "images with a duplicate or near-duplicate under another label: {}, such as {first} and {second}",
                conflicts.len()
            ));
        }
        notes
    }
}

/// Runs the detector on the `thumbnails` of `images`, unless their cache entry has its result.
fn load_or_find_pairs(images: &Split, thumbnails: &[Arc<Thumbnail>]) -> NearDuplicates {
    let Some(directory) = &images.store.cache_directory else {
        return find_near_duplicates(thumbnails);
    };
    let key = compute_hash(Vec::from_iter(images.fingerprints()));
    let path = directory.join(format!("duplicates-{key:016x}"));
    read_checksummed(&path).unwrap_or_else(|| {
        let pairs = find_near_duplicates(thumbnails);
        // If the write fails, the next run only repeats the search.
        write_checksummed(&path, &pairs).ok();
        pairs
    })
}
