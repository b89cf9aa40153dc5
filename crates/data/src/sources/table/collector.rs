//! Converts the rows of tables to labelled images.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use flcnn_image::ImageSource;
use flcnn_runtime::escape::unescape_bytes;

use super::Table;
use super::columns::{Columns, ParsedRow};
use super::rows::parse_rows;
use crate::dataset::SkippedFile;
use crate::labels::normalize_class_name;
use crate::sources::files::format_relative_path;
use crate::sources::{FileList, SourceItem};
use crate::split_kind::SplitKind;

/// The state that accumulates over the rows of all tables.
#[derive(Default)]
pub(super) struct LabelCollector {
    /// The image, the split and the class of each distinct row.
    distinct_rows: HashSet<(PathBuf, SplitKind, String)>,
    /// The images in the tables that are named after a split.
    split_table_images: HashSet<PathBuf>,
    repeated_row_count: usize,
    /// Whether a table's name or a column specified the split of any row.
    has_splits: bool,
}

impl LabelCollector {
    /// Adds the rows of `table` to `list`.
    pub fn add_table(
        &mut self,
        table: &Table,
        columns: &Columns,
        list: &mut FileList,
    ) -> Result<(), String> {
        let table_name = format_relative_path(&list.root, &table.path);
        let rows = parse_rows(&table.text, columns.layout.delimiter);
        for row in rows.filter(|row| columns.layout.is_data_row(row)) {
            let location = format!("row {} of {table_name}", row.line_number);
            (columns.parse_row(&row))
                .and_then(|parsed| self.add_row(table, &parsed, &location, list))
                .map_err(|reason| format!("row {}: {reason}", row.line_number))?;
        }
        Ok(())
    }

    /// `location` identifies `row` in messages.
    fn add_row(
        &mut self,
        table: &Table,
        row: &ParsedRow,
        location: &str,
        list: &mut FileList,
    ) -> Result<(), String> {
        let cell = &*row.image;
        let class = &*row.class;
        let explicit_split = row.split_kind.or(table.split_kind);
        self.has_splits |= explicit_split.is_some();
        if let Some(field) = row.missing_field {
            let reason = format!("{location} has no {field}");
            list.metadata.skipped.push(SkippedFile { path: cell.into(), reason });
            return Ok(());
        }
        let split_kind = explicit_split.unwrap_or(SplitKind::Train);
        match &table.find_images(cell, row.split_kind)[..] {
            [file] if table.lookup.is_omitted(file) => {}
            // The table of one split overrides a table of all images.
            [file] if table.split_kind.is_none() && self.split_table_images.contains(file) => {}
            [] if !table.text.is_utf8() && str::from_utf8(&unescape_bytes(cell)).is_err() => {
                return Err(format!(
                    "`{cell}` is not UTF-8, and no image has that name; save the table as \"CSV UTF-8\""
                ));
            }
            [] => {
                let has_escapes = unescape_bytes(cell) != cell.as_bytes();
                let name = if has_escapes { cell.into() } else { cell.replace('\\', "/") };
                let content = ImageSource::Missing(format!(
                    "{location} lists this image, but the file does not exist"
                ));
                list.items.push(SourceItem { name, split_kind, class: class.into(), content });
            }
            [file] if self.distinct_rows.insert((file.clone(), split_kind, class.into())) => {
                self.split_table_images.extend(table.split_kind.map(|_| file.clone()));
                list.add_image(file.clone(), split_kind, class);
                let name = &list.items[list.items.len() - 1].name;
                list.metadata
                    .groups
                    .extend(row.group.as_ref().map(|group| (name.clone(), group.to_string())));
            }
            [_] => self.repeated_row_count += 1,
            [first, second, ..] => {
                let [first, second] =
                    [first, second].map(|file| format_relative_path(&list.root, file));
                return Err(format!("`{cell}` could be {first} or {second}; write its full path"));
            }
        }
        Ok(())
    }

    /// Infers the splits that no table specified, and adds the notes on all tables to `list`.
    pub fn finish(self, list: &mut FileList) {
        if !self.has_splits {
            assign_splits_by_directory(&mut list.items);
        }
        list.may_omit_images = true;
        let notes = &mut list.metadata.notes;
        if self.repeated_row_count > 0 {
            let count = self.repeated_row_count;
            notes.push(format!("{count} rows repeat earlier ones, and count once"));
        }
        let mut first_spellings = HashMap::new();
        let mut reported_classes = HashSet::new();
        for class in list.items.iter().map(|item| &item.class) {
            let first = *first_spellings.entry(normalize_class_name(class)).or_insert(class);
            if first != class && reported_classes.insert(class) {
                notes.push(format!(
                    "\"{first}\" and \"{class}\" have similar spellings, but are read as two classes"
                ));
            }
        }
    }
}

/// One table without a split column may label the images of `train` and `test` directories.
fn assign_splits_by_directory(items: &mut [SourceItem]) {
    let find_split = |item: &SourceItem| {
        item.name.rsplit('/').skip(1).filter_map(SplitKind::find_in_name).last()
    };
    let existing = items.iter().filter(|item| matches!(item.content, ImageSource::File(_)));
    let split_kinds = Option::<Vec<_>>::from_iter(existing.clone().map(find_split));
    // Beside directories that name no split, only a whole name such as `test` counts.
    let is_held_out = |item: &SourceItem| {
        let mut kinds = item.name.rsplit('/').skip(1).filter_map(SplitKind::from_word);
        kinds.any(|kind| kind != SplitKind::Train)
    };
    if split_kinds
        .map_or(existing.into_iter().any(is_held_out), |kinds| kinds.contains(&SplitKind::Train))
    {
        for item in items {
            item.split_kind = find_split(item).unwrap_or(item.split_kind);
        }
    }
}
