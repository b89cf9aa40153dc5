//! Selects the tables that contain a dataset's labels, and collects their rows.

use std::collections::{HashMap, HashSet};

use flcnn_image::DataError;
use flcnn_runtime::{DataOption, Resolution};

use super::collector::LabelCollector;
use super::columns::Columns;
use super::{LabelTable, Table, TableLabels, TableSearch, side_files};
use crate::sources::FileList;
use crate::sources::files::{escape_file_name, format_relative_path};
use crate::sources::image_lists::{create_overlap_error, get_fold_name, remove_unions};
use crate::split_kind::SplitKind;

/// The layout's description names at most this many tables.
const MAX_LISTED_TABLES: usize = 3;

impl TableSearch<'_> {
    /// Labels the images from `candidates`. Returns `None` if there is none.
    pub(super) fn collect_labels(
        &self,
        mut candidates: Vec<LabelTable>,
        notes: &mut Vec<String>,
    ) -> Result<Option<TableLabels>, DataError> {
        if self.options.tables.is_empty() {
            remove_unions(&mut candidates, |(table, _)| (&table.path, table.split_kind));
            self.remove_folds(&mut candidates, notes)?;
        }
        let tables = self.select_label_tables(candidates, notes)?;
        let Some((primary_table, primary_columns)) = tables.first() else { return Ok(None) };
        let (split_tables, other_tables): (Vec<_>, Vec<_>) =
            tables.iter().partition(|(table, _)| table.split_kind.is_some());
        let mut list = FileList::new(self.root, self.listing);
        let mut collector = LabelCollector::default();
        for (table, columns) in split_tables.into_iter().chain(other_tables) {
            collector
                .add_table(table, columns, &mut list)
                .map_err(|reason| self.create_error(&table.path, reason))?;
            if let Some(header) = columns.find_unused_split_header() {
                let note = format!(
                    "has a column `{header}`, which was not used; write train, val or test in it"
                );
                list.add_note(&table.path, &note);
            }
            list.label_files.push(table.path.clone());
        }
        list.label_files.dedup();
        let names = match list.label_files.len() {
            ..=MAX_LISTED_TABLES => Vec::from_iter(
                list.label_files.iter().map(|path| format_relative_path(self.root, path)),
            )
            .join(", "),
            count => format!("{count} tables"),
        };
        list.metadata.layout = format!(
            "{names}: images in {}, labels in {}",
            primary_columns.describe_image_column(),
            primary_columns.describe_label_columns()
        );
        let class_file = side_files::name_classes(
            &primary_table.path,
            &self.listing.other_files,
            &mut list.items,
        );
        list.label_files.extend(class_file);
        collector.finish(&mut list);
        let spans_directories =
            tables.iter().any(|(table, _)| table.path.parent() != primary_table.path.parent());
        Ok(Some(TableLabels {
            list,
            has_label_header: primary_columns.has_label_header(),
            spans_directories,
        }))
    }

    /// If `candidates` has the tables of several folds or label sets, keeps only the tables of all
    /// images. Fails if there is none, because merged folds would train on every test image.
    fn remove_folds(
        &self,
        candidates: &mut Vec<LabelTable>,
        notes: &mut Vec<String>,
    ) -> Result<(), DataError> {
        let split_tables = candidates.iter().filter(|(table, _)| table.split_kind.is_some());
        let split_tables = Vec::from_iter(
            split_tables.filter_map(|(table, columns)| Some((table, columns.as_ref().ok()?))),
        );
        let train_tables =
            split_tables.iter().filter(|(table, _)| table.split_kind == Some(SplitKind::Train));
        if train_tables.map(|(table, _)| get_fold_name(&table.path)).collect::<HashSet<_>>().len()
            < 2
        {
            return Ok(());
        }
        let mut table_by_image = HashMap::<_, &Table>::new();
        let overlap = split_tables.iter().find_map(|&(table, columns)| {
            let rows = columns.layout.sample_rows.iter();
            let images =
                rows.flat_map(|row| table.find_images(row.cell(columns.layout.image_column), None));
            let mut others = images.filter_map(|image| table_by_image.insert(image, table));
            Some([
                others.find(|other| {
                    other.split_kind != table.split_kind
                        || get_fold_name(&other.path) != get_fold_name(&table.path)
                })?,
                table,
            ])
        });
        let Some(tables) = overlap else { return Ok(()) };
        if !candidates.iter().any(|(table, columns)| table.split_kind.is_none() && columns.is_ok())
        {
            let paths = split_tables.iter().map(|(table, _)| table.path.as_path());
            return Err(create_overlap_error(
                self.root,
                tables.map(|table| table.path.as_path()),
                paths,
            ));
        }
        let example = format_relative_path(self.root, &tables[0].path);
        notes.push(format!(
            "{} tables, such as {example}, are alternative splits, and were not used",
            split_tables.len()
        ));
        candidates.retain(|(table, _)| table.split_kind.is_none());
        Ok(())
    }

    /// Returns the `candidates` that contain labels, starting with the primary table. Other tables that
    /// name images contain sizes, predictions, or only the file names of a test set.
    fn select_label_tables<'a>(
        &self,
        mut candidates: Vec<LabelTable<'a>>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(Table<'a>, Columns)>, DataError> {
        let is_explicit = !self.options.tables.is_empty();
        candidates.sort_by_key(|(table, columns)| {
            let precedence = match table.split_kind {
                Some(SplitKind::Train) => 0,
                None => 1,
                Some(SplitKind::Val) => 2,
                Some(SplitKind::Test) => 3,
            };
            let has_label_header = columns.as_ref().is_ok_and(Columns::has_label_header);
            (
                self.options.label_column.is_some() && !has_label_header,
                precedence,
                !has_label_header,
            )
        });
        let mut selected = Vec::<(Table, Columns)>::new();
        let mut table_by_directory = HashMap::new();
        for (table, columns) in candidates {
            let columns = match selected.first() {
                Some((primary_table, primary_columns)) if !is_explicit => {
                    columns.ok().filter(|columns| {
                        (columns.describe_label_columns()
                            == primary_columns.describe_label_columns()
                            || columns.has_label_header())
                            && (table.split_kind.is_some() || primary_table.split_kind.is_none())
                    })
                }
                _ => Some(columns.map_err(|error| self.create_column_error(&table.path, error))?),
            };
            let Some(columns) = columns else {
                notes.push(format!(
                    "{} also names images, but was not read as their labels",
                    format_relative_path(self.root, &table.path)
                ));
                continue;
            };
            if let Some(sibling) =
                table_by_directory.insert(table.path.with_file_name(""), table.path.clone())
                && table.split_kind.is_none()
                && sibling != table.path
                && !is_explicit
            {
                let resolutions = [&sibling, &table.path].map(|path| {
                    Resolution::new(
                        format!("to use {}", escape_file_name(path)),
                        DataOption::Labels,
                        [format_relative_path(self.root, path)],
                    )
                });
                let finding = format!("{} labels images too", escape_file_name(&sibling));
                return Err(DataError::ambiguous(&table.path, finding, resolutions));
            }
            selected.push((table, columns));
        }
        Ok(selected)
    }
}
