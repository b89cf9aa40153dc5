//! Lists the images of a run: in `split.csv` for users, and in `state/images.jsonl` for detecting
//! changes and restoring the split on resume.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use flcnn_data::{Dataset, LocatedExample, SplitKind};
use flcnn_runtime::escape::escape_csv_cell;
use flcnn_runtime::{Error, Result, read_on_root, write_with};

pub const DATA_CHANGED_MESSAGE: &str = "the images have changed since the run started";

/// The schema of one line of `images.jsonl`: the name, the class, the split and the fingerprint.
type Entry<Text> = (Text, Text, SplitKind, u64);

fn create_entry(data: &Dataset, (kind, example): LocatedExample) -> Entry<&str> {
    let split = data.split(kind);
    (split.name(example), &data.classes[example.label as usize], kind, split.fingerprint(example))
}

fn iter_entries(data: &Dataset) -> impl Iterator<Item = Entry<&str>> {
    data.examples().map(|example| create_entry(data, example))
}

pub fn write_manifest(path: &Path, data: &Dataset) -> Result<()> {
    write_with(path, |file| {
        iter_entries(data)
            .try_for_each(|entry| writeln!(file, "{}", serde_json::to_string(&entry)?))
    })
}

pub fn write_split_csv(path: &Path, data: &Dataset) -> Result<()> {
    write_with(path, |file| {
        let mut writer = csv::Writer::from_writer(file);
        writer.write_record(["path", "label", "split"])?;
        for (name, class, kind, _) in iter_entries(data) {
            writer.write_record([
                escape_csv_cell(name),
                escape_csv_cell(class),
                kind.to_string(),
            ])?;
        }
        writer.flush()
    })
}

pub fn write_folds(path: &Path, fold_indices: &[usize]) -> Result<()> {
    write_with(path, |file| Ok(serde_json::to_writer(file, fold_indices)?))
}

/// Reads the index of the fold of each training image of `data`.
pub fn read_folds(path: &Path, data: &Dataset) -> Result<Vec<usize>> {
    let image_count = data.train.len();
    let is_valid = |indices: &Vec<usize>| {
        indices.len() == image_count && indices.iter().all(|&index| index < image_count)
    };
    serde_json::from_slice(&read_on_root(path, data.ranks())?).ok().filter(is_valid).ok_or_else(
        || Error::file(path, format!("expected a fold index for each of {image_count} images")),
    )
}

/// Splits `data` as the manifest at `path` records, and fails if its images or its `expected_classes`
/// differ. With `is_val_held_out`, the recorded validation images are training images in `data`.
pub fn restore_splits(
    path: &Path,
    data: &mut Dataset,
    expected_classes: &[String],
    is_val_held_out: bool,
) -> Result<()> {
    // A label table may list one image under two labels, or in two splits.
    let mut unmatched = HashMap::<_, Vec<_>>::new();
    for (kind, example) in data.examples() {
        unmatched.entry(data.split(kind).name(example)).or_default().push((kind, example));
    }
    // Older runs stored non-UTF-8 names lossily, so those images are also found by their content.
    let mut escaped_names = HashMap::<_, Vec<_>>::new();
    for (name, class, kind, fingerprint) in iter_entries(data) {
        if name.contains(r"\x") {
            escaped_names.entry((class.to_owned(), kind, fingerprint)).or_default().push(name);
        }
    }
    let mut splits = <[Vec<_>; 3]>::default();
    let mut names_by_change = BTreeMap::<_, Vec<_>>::new();
    let bytes = read_on_root(path, data.ranks())?;
    for entry in serde_json::Deserializer::from_slice(&bytes).into_iter::<Entry<String>>() {
        let (name, class, kind, fingerprint) = entry.map_err(|error| Error::file(path, error))?;
        let source_kind =
            if is_val_held_out && kind == SplitKind::Val { SplitKind::Train } else { kind };
        let escaped_name = (!name.is_ascii() && !unmatched.contains_key(name.as_str()))
            .then(|| escaped_names.get_mut(&(class.clone(), source_kind, fingerprint))?.pop());
        let name = escaped_name.flatten().map_or(name, String::from);
        let Some(candidates) = unmatched.get_mut(name.as_str()).filter(|list| !list.is_empty())
        else {
            names_by_change.entry("removed").or_default().push(name);
            continue;
        };
        let match_index = candidates.iter().position(|&candidate| {
            create_entry(data, candidate) == (&name, &class, source_kind, fingerprint)
        });
        let (current_kind, example) = candidates.remove(match_index.unwrap_or(0));
        if match_index.is_some() {
            splits[kind as usize].push(example);
        } else {
            let is_modified = data.split(current_kind).fingerprint(example) != fingerprint;
            let change = if is_modified { "modified" } else { "in another class or split" };
            names_by_change.entry(change).or_default().push(name);
        }
    }
    for (name, _) in unmatched.into_iter().filter(|(_, candidates)| !candidates.is_empty()) {
        names_by_change.entry("added").or_default().push(name.into());
    }

    let mut changes = Vec::from_iter(names_by_change.iter().map(|(change, names)| {
        let first_name = names.iter().min().map_or("", String::as_str);
        format!("{} {change}, such as {first_name}", names.len())
    }));
    if changes.is_empty() && data.classes != expected_classes {
        changes.push("the list of classes differs".into());
    }
    if !changes.is_empty() {
        let message = format!("{}: {DATA_CHANGED_MESSAGE}: {}", data.name, changes.join("; "));
        return Err(Error::InvalidInput(message));
    }
    data.is_val_held_out = is_val_held_out && !splits[SplitKind::Val as usize].is_empty();
    [data.train, data.val, data.test] = splits.map(|examples| data.train.with_examples(examples));
    Ok(())
}
