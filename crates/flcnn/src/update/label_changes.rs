//! Applies the labels and the corrections of a dataset to stored examples. An image is identified by
//! its pixels, and among identical copies by its name.

use std::collections::{HashMap, HashSet};

use flcnn_data::{Correction, Dataset, Example, Split};

use super::stored_examples::{Header, StoredExamples, StoredImage};

/// Returns the training images of `data`, without those whose label an earlier correction replaced,
/// so that a dataset whose files were never changed does not revert it. Adds the corrections of `data`
/// to `header`. `class_indices` maps its labels to the model's classes.
pub fn retain_corrections(
    header: &mut Header,
    data: &Dataset,
    class_indices: &[Option<usize>],
) -> Split {
    let identify = |example: Example| {
        Some(StoredImage::new(&data.train, example, class_indices[example.label as usize]? as u32))
    };
    let get_key = |example| identify(example).map(|image| (image.fingerprint, image.label));
    for &Correction { example, label } in &data.corrections {
        header.corrected_labels.extend(get_key(example).filter(|_| label != Some(example.label)));
        if let Some(key) = label.and_then(|label| get_key(Example { label, ..example })) {
            header.corrected_labels.remove(&key);
        }
    }
    let stored_images: HashSet<_> = header.images.iter().copied().collect();
    data.train.filter(|example| {
        get_key(example).is_none_or(|key| !header.corrected_labels.contains(&key))
            || identify(example).is_some_and(|image| stored_images.contains(&image))
    })
}

/// Gives `examples` the labels that they have in `data`, and removes those that its corrections exclude.
/// Returns the names of the relabeled images, and the number of removed ones.
pub fn apply_changes<'a>(
    StoredExamples { header, inputs }: &mut StoredExamples,
    image_bytes: usize,
    data: &'a Dataset,
    map_label: &dyn Fn(u32) -> u32,
) -> (Vec<&'a str>, usize) {
    let get_identity = |example| StoredImage::new(&data.train, example, 0).get_identity();
    let stored_identities: HashSet<_> =
        header.images.iter().map(StoredImage::get_identity).collect();
    // An image under a name that is not stored may have been moved or renamed.
    let get_key = |example| match get_identity(example) {
        identity @ [fingerprint, name_hash] if stored_identities.contains(&identity) => {
            (fingerprint, Some(name_hash))
        }
        [fingerprint, _] => (fingerprint, None),
    };
    let mut copies_by_key = HashMap::<_, Vec<_>>::new();
    for &example in data.train.members() {
        copies_by_key.entry(get_key(example)).or_default().push(example);
    }
    let exclusions = data.corrections.iter().filter(|correction| correction.label.is_none());
    let excluded_keys: HashSet<_> =
        exclusions.map(|correction| get_key(correction.example)).collect();

    let mut relabeled_paths = Vec::new();
    let stored_count = header.images.len();
    let mut kept_count = 0;
    for index in 0..stored_count {
        let mut image = header.images[index];
        let keys = [Some(image.name_hash), None].map(|name_hash| (image.fingerprint, name_hash));
        let key =
            keys.iter().find(|key| copies_by_key.contains_key(key) || excluded_keys.contains(key));
        match key.map(|key| copies_by_key.get(key)) {
            Some(None) => continue,
            Some(Some(copies))
                if copies.iter().all(|copy| map_label(copy.label) != image.label) =>
            {
                image.label = map_label(copies[0].label);
                relabeled_paths.push(data.train.name(copies[0]));
            }
            _ => {}
        }
        header.images[kept_count] = image;
        inputs
            .copy_within(index * image_bytes..(index + 1) * image_bytes, kept_count * image_bytes);
        kept_count += 1;
    }
    header.images.truncate(kept_count);
    inputs.truncate(kept_count * image_bytes);
    (relabeled_paths, stored_count - kept_count)
}
