//! Applies a user's corrections to the labels of a dataset. The source files never change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use flcnn_image::DataError;
use flcnn_runtime::escape::{escape_csv_cell, escape_path};
use unicode_normalization::UnicodeNormalization;

use crate::dataset::{Correction, Dataset};
use crate::labels::normalize_class_name;
use crate::sources::{Row, read_two_column_table};
use crate::split::Example;

/// Finds items by a name as flcnn writes it, or as a person or a spreadsheet rewrites it.
struct NameIndex<T> {
    /// For each function of `key_functions`, the items by key.
    tables: Vec<HashMap<String, Vec<T>>>,
    /// From the most to the least exact.
    key_functions: [fn(&str) -> String; 2],
}

impl<T: Copy + PartialEq> NameIndex<T> {
    fn new<'a>(
        items: impl Iterator<Item = (&'a str, T)> + Clone,
        normalize: fn(&str) -> String,
    ) -> Self {
        let key_functions = [|name: &str| name.trim().to_owned(), normalize];
        let build_table = |compute_key: fn(&str) -> String| {
            let mut table = HashMap::<_, Vec<_>>::new();
            for (name, item) in items.clone() {
                for spelling in [name, &escape_csv_cell(name)] {
                    let matches = table.entry(compute_key(spelling)).or_default();
                    matches.extend(Some(item).filter(|item| matches.last() != Some(item)));
                }
            }
            table
        };
        Self { tables: key_functions.map(build_table).into(), key_functions }
    }

    fn find(&self, name: &str) -> Option<&[T]> {
        let mut lookups = self.tables.iter().zip(self.key_functions);
        lookups.find_map(|(table, compute_key)| table.get(&compute_key(name))).map(Vec::as_slice)
    }
}

fn normalize_path(path: &str) -> String {
    let components = path.trim().split(['/', '\\']).filter(|part| !matches!(*part, "" | "."));
    Vec::from_iter(components).join("/").nfc().collect()
}

impl Dataset {
    /// Applies the corrections file at `path`, and stores its rows in `corrections`.
    pub(crate) fn apply_corrections(&mut self, path: &Path) -> Result<(), DataError> {
        let corrections = read_two_column_table(path)
            .and_then(|rows| self.resolve_rows(&rows))
            .map_err(|reason| DataError::file(path, reason))?;
        let new_labels: HashMap<_, _> =
            corrections.iter().map(|row| (row.example.image_index, row.label)).collect();
        let class_count = self.classes.len();
        let previous_sizes = self.train.count_per_class(class_count);
        for split in [&mut self.train, &mut self.val, &mut self.test] {
            let examples = split.members().iter().filter_map(|&example| {
                let label = new_labels.get(&example.image_index).copied();
                Some(Example { label: label.unwrap_or(Some(example.label))?, ..example })
            });
            *split = split.with_examples(examples.collect());
        }
        if self.examples().next().is_none() {
            return Err(DataError::file(path, "the corrections exclude every image"));
        }
        let excluded_count = corrections.iter().filter(|row| row.label.is_none()).count();
        let kept_count =
            corrections.iter().filter(|row| row.label == Some(row.example.label)).count();
        self.notes.push(format!(
            "corrections: {} relabelled, {excluded_count} excluded and {kept_count} confirmed",
            corrections.len() - excluded_count - kept_count
        ));
        let sizes = previous_sizes.into_iter().zip(self.train.count_per_class(class_count));
        for (class, sizes) in self.classes.iter().zip(sizes) {
            if let (1.., 0) = sizes {
                self.notes.push(format!(
                    "after the corrections, class \"{class}\" has no training images"
                ));
            }
        }
        self.corrections = corrections;
        Ok(())
    }

    /// Returns one correction for each image that `rows` name, in the order of the images.
    fn resolve_rows(&self, rows: &[Row]) -> Result<Vec<Correction>, String> {
        let all_images = self.merge_splits();
        let named_images =
            all_images.members().iter().map(|&example| (all_images.name(example), example));
        let images = NameIndex::new(named_images, normalize_path);
        let classes =
            NameIndex::new(self.classes.iter().map(String::as_str).zip(0..), normalize_class_name);
        let skipped_paths: HashSet<_> =
            self.skipped.iter().map(|file| normalize_path(&file.path)).collect();
        let prefixes = self.list_directory_prefixes();

        let mut corrections = BTreeMap::new();
        for row in rows {
            let Row { line_number, .. } = *row;
            let [path, class] = [row.cell(0), row.cell(1)];
            let normalized_path = normalize_path(path);
            let relative_paths =
                prefixes.iter().filter_map(|prefix| normalized_path.strip_prefix(prefix));
            let examples = match images
                .find(path)
                .or_else(|| relative_paths.clone().find_map(|path| images.find(path)))
            {
                Some(examples) => examples,
                None if relative_paths
                    .chain([&*normalized_path])
                    .any(|path| skipped_paths.contains(path)) =>
                {
                    continue;
                }
                None => {
                    return Err(format!("row {line_number}: {} has no image `{path}`", self.name));
                }
            };
            let label = match classes.find(class) {
                _ if class.is_empty() => None,
                Some(&[label]) => Some(label),
                Some(_) => {
                    return Err(format!("row {line_number}: `{class}` matches several classes"));
                }
                None => {
                    return Err(format!("row {line_number}: {} has no class `{class}`", self.name));
                }
            };
            for &example in examples {
                let correction = Correction { example, label };
                if let Some((other_line, other)) =
                    corrections.insert(example.image_index, (line_number, correction))
                    && other != correction
                {
                    return Err(format!(
                        "row {line_number}: row {other_line} gives `{path}` another label"
                    ));
                }
            }
        }
        Ok(corrections.into_values().map(|(_, correction)| correction).collect())
    }

    /// Returns the normalized spellings of `image_directory` that may precede an image's name.
    fn list_directory_prefixes(&self) -> Vec<String> {
        let absolute_path =
            self.image_directory.as_ref().and_then(|path| path.join(".").canonicalize().ok());
        let paths = self.image_directory.iter().chain(&absolute_path).map(|path| escape_path(path));
        paths.chain([self.name.as_str().into()]).map(|path| normalize_path(&path) + "/").collect()
    }
}
