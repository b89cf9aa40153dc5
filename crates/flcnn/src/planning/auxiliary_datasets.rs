//! The datasets that individual units train on instead of the run's primary dataset. Their training
//! splits must not contain an image of the primary validation or test split.

use std::collections::BTreeMap;
use std::path::Path;

use flcnn_data::{Dataset, Example, HoldOut, Reading, Split};
use flcnn_image::{Sizing, TrainingSet, Usage};
use flcnn_runtime::Result;
use xxhash_rust::xxh3::Xxh3;

/// The auxiliary datasets of a run, keyed by their names in the recipe.
pub struct AuxiliaryDatasets(BTreeMap<String, Dataset>);

impl AuxiliaryDatasets {
    /// Reads each of `names` with the preprocessing of `primary`. Paths are relative to
    /// `base_directory`, and `seed` selects the held-out images.
    pub fn read<'a>(
        names: impl Iterator<Item = &'a str>,
        base_directory: &Path,
        primary: &Dataset,
        seed: u64,
        reading: &Reading,
    ) -> Result<Self> {
        let sizing = Sizing::Like(primary.preprocessing.clone());
        // The label options describe the primary dataset.
        let reading = Reading {
            ranks: primary.ranks().clone(),
            label_options: Default::default(),
            ..reading.clone()
        };
        let fraction = if primary.val.is_empty() { 0.0 } else { HoldOut::DEFAULT_FRACTION };
        let mut datasets = BTreeMap::new();
        for name in names {
            if datasets.contains_key(name) {
                continue;
            }
            let path = Some(base_directory.join(name)).filter(|path| path.exists());
            let mut data = Dataset::read(&path.unwrap_or(name.into()), &sizing, &reading)?;
            remove_evaluation_overlap(&mut data, primary)?;
            data.hold_out(&HoldOut { fraction, seed, group_by: None })?;
            datasets.insert(name.into(), data);
        }
        Ok(Self(datasets))
    }

    /// Returns the dataset called `name`, or `primary` if `name` is `None`.
    pub fn get_or<'a>(&'a self, name: Option<&str>, primary: &'a Dataset) -> &'a Dataset {
        name.map_or(primary, |name| &self.0[name])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Dataset> {
        self.0.values()
    }

    /// Returns, for each dataset, a hash of its images, labels and split assignment. Run
    /// directories store these hashes, so they must stay stable.
    pub fn compute_digests(&self) -> BTreeMap<String, u64> {
        let compute_digest = |data: &Dataset| {
            let mut hasher = Xxh3::new();
            for (split_kind, example) in data.examples() {
                let fingerprint = data.split(split_kind).fingerprint(example);
                let words = [fingerprint, example.label.into(), split_kind as u64];
                hasher.update(words.map(u64::to_le_bytes).as_flattened());
            }
            hasher.digest()
        };
        self.0.iter().map(|(name, data)| (name.clone(), compute_digest(data))).collect()
    }
}

/// Removes duplicates of the validation and test images of `primary` from `data.train`, whatever
/// their labels. Duplicates of validation images become `data.val` if that is empty, and duplicates
/// of test images are dropped from `data.val` too.
fn remove_evaluation_overlap(data: &mut Dataset, primary: &Dataset) -> Result<()> {
    let find_duplicates = |images: &Split, originals: &Split| {
        // The run trains on `primary.train` anyway, so its images skip near-duplicate matching.
        let exempt =
            primary.train.members().iter().map(|&example| primary.train.fingerprint(example));
        let mut index = TrainingSet { held_out: exempt.collect(), ..TrainingSet::default() };
        originals.record_images(&mut index, |_| Usage::Units)?;
        let matches = images.find_training_matches(&index, |_| true);
        matches.map(|matches| move |example: Example| matches.contains_key(&example.image_index))
    };
    let train = data.train.clone();
    let train_and_val = train.with_examples([train.members(), data.val.members()].concat());
    let is_in_val = find_duplicates(&train, &primary.val)?;
    let is_in_test = find_duplicates(&train_and_val, &primary.test)?;
    data.train = train.filter(|example| !is_in_val(example) && !is_in_test(example));
    let val_overlap = train.filter(is_in_val);
    // A few accidental duplicates would make a uselessly small validation split.
    let min_val_count = train.len() as f64 * HoldOut::DEFAULT_FRACTION / 4.0;
    if data.val.is_empty() && val_overlap.len() as f64 >= min_val_count {
        data.val = val_overlap;
    }
    data.val = data.val.filter(|example| !is_in_test(example));
    let removed_count = train.len() - data.train.len();
    if removed_count > 0 {
        data.notes.push(format!(
            "{removed_count} images are excluded from training because they duplicate the run's \
             validation or test images"
        ));
    }
    Ok(())
}
