//! Reads the tables and lists that name a dataset's images.

mod candidates;
mod collector;
mod columns;
mod formats;
mod image_rows;
mod layout;
mod lookup;
mod mentions;
mod rows;
mod selection;
mod side_files;
mod text;

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use flcnn_image::DataError;
use flcnn_runtime::escape::unescape_bytes;
use flcnn_runtime::{DataOption, Resolution};

use super::FileList;
use super::exclusion::format_pattern;
use super::files::{DirectoryListing, format_relative_path, get_lowercase_name};
use super::headers::{HeaderKind, classify_header, is_label_header, is_split_header};
use super::image_lists::ImageList;
use crate::label_options::LabelOptions;
use crate::split_kind::SplitKind;
use candidates::Candidate;
use columns::{ColumnError, Columns};
pub use image_rows::{list_table_images, read_two_column_table};
use layout::CsvLayout;
use lookup::ImageLookup;
use rows::parse_rows;
pub use rows::{Row, normalize_integer};
pub use text::TABLE_EXTENSIONS;
use text::TableText;

/// Words in the names of tables that a model wrote.
const OUTPUT_WORDS: [&str; 4] = ["score", "predict", "result", "output"];
/// An error proposes at most this many label columns.
const MAX_PROPOSED_COLUMNS: usize = 5;

/// The inputs of the search for tables.
pub(super) struct TableSearch<'a> {
    pub root: &'a Path,
    pub listing: &'a DirectoryListing,
    pub options: &'a LabelOptions,
    /// The labels that the images' paths suggest.
    pub by_path: Option<&'a FileList>,
    /// Whether the paths alone divide the images into classes.
    pub has_path_labels: bool,
}

/// What the files beside the images say about them.
#[derive(Default)]
pub(super) struct TableFindings {
    pub labels: Option<TableLabels>,
    pub lists: Vec<ImageList>,
    /// Files in other formats that name the images, and seem to annotate them.
    pub unread_files: Vec<PathBuf>,
    pub notes: Vec<String>,
}

/// The images that one or more tables label.
pub(super) struct TableLabels {
    pub list: FileList,
    /// Whether a header identifies the label column unambiguously.
    pub has_label_header: bool,
    /// Whether the tables are in several directories.
    pub spans_directories: bool,
}

impl TableSearch<'_> {
    /// Returns the lists among the tables that specify a split.
    pub fn find_split_lists(&self) -> Vec<ImageList> {
        let mut findings = TableFindings::default();
        // The caller has its labels, so a file that cannot be read as a table is irrelevant.
        let candidates = self.load_candidates(&mut findings).unwrap_or_default();
        let lookup = LazyCell::new(|| ImageLookup::new(self.root, self.listing));
        for Candidate { path, split_kind, text } in candidates {
            _ = self
                .classify_table(Table { path, split_kind, text, lookup: &lookup }, &mut findings);
        }
        findings.lists.retain(|list| list.split_kind.is_some());
        findings.lists
    }

    /// Returns `table` with its columns if it may have labels. If it is a list, adds it to `findings`.
    fn classify_table<'a>(
        &self,
        table: Table<'a>,
        findings: &mut TableFindings,
    ) -> Result<Option<LabelTable<'a>>, DataError> {
        let Some(layout) =
            CsvLayout::detect(&table).map_err(|reason| self.create_error(&table.path, reason))?
        else {
            self.add_plain_list(&table, findings);
            return Ok(None);
        };
        if self.has_path_labels
            && !self.options.selects_table()
            && self.matches_by_coincidence(&table, &layout)
        {
            return Ok(None);
        }
        match Columns::detect(layout, &table, self) {
            Ok(columns) if columns.is_prediction_output() => Ok(None),
            Ok(columns) if !columns.has_labels() => {
                self.add_split_lists(&table, &columns, findings).map(|()| None)
            }
            columns => Ok(Some((table, columns))),
        }
    }

    /// Returns whether the image column has bare integers, and nothing else suggests a label table. The
    /// epochs of a training log and the IDs of a class map equal the stems of numbered images.
    fn matches_by_coincidence(&self, table: &Table, layout: &CsvLayout) -> bool {
        let headers = layout.list_headers();
        let mut cells = layout.sample_rows.iter().map(|row| row.cell(layout.image_column));
        let is_image_header = headers
            .get(layout.image_column)
            .is_some_and(|header| classify_header(header) == HeaderKind::Image);
        if is_image_header || !cells.all(|cell| cell.parse::<u64>().is_ok()) {
            return false;
        }
        let has_known_header =
            headers.iter().any(|header| is_label_header(header) || is_split_header(header));
        let count_images_below = || {
            let directory = table.path.parent().unwrap_or(self.root);
            let images = &self.listing.images;
            // The listing has the images below one directory consecutively.
            let first = images.iter().skip_while(|image| !image.starts_with(directory));
            first.take_while(|image| image.starts_with(directory)).count()
        };
        match table.split_kind {
            Some(_) => layout.header.is_some() && !has_known_header,
            None => {
                !has_known_header
                    || 2 * parse_rows(&table.text, layout.delimiter).count() < count_images_below()
            }
        }
    }

    pub fn run(&self) -> Result<TableFindings, DataError> {
        let mut findings = TableFindings::default();
        let lookup = LazyCell::new(|| ImageLookup::new(self.root, self.listing));
        let mut tables = Vec::new();
        for Candidate { path, split_kind, text } in self.load_candidates(&mut findings)? {
            tables.extend(self.classify_table(
                Table { path, split_kind, text, lookup: &lookup },
                &mut findings,
            )?);
        }
        findings.labels = self.collect_labels(tables, &mut findings.notes)?;
        if findings.labels.is_some() {
            return Ok(findings);
        }
        let reason = "expected a column that names images in or below the dataset's directory, and \
            a column of labels";
        match (self.options.tables.first(), &self.options.label_column) {
            (Some(path), _) if findings.lists.is_empty() || !self.has_path_labels => {
                Err(DataError::file(path, reason))
            }
            (_, Some(column)) => Err(DataError::file(
                self.root,
                format!("no table names the images and has a column `{column}`"),
            )),
            _ => Ok(findings),
        }
    }

    /// Returns an error about the table at `path`. If the paths have labels, it proposes ignoring it.
    fn create_error(&self, path: &Path, reason: String) -> DataError {
        self.create_column_error(path, ColumnError { reason, candidates: Vec::new() })
    }

    fn create_column_error(
        &self,
        path: &Path,
        ColumnError { reason, candidates }: ColumnError,
    ) -> DataError {
        let columns = candidates.into_iter().take(MAX_PROPOSED_COLUMNS).map(|(header, values)| {
            Resolution::new(
                format!("to use the labels {values}"),
                DataOption::LabelColumn,
                [header],
            )
        });
        let exclusion = (self.has_path_labels && self.options.tables.is_empty()).then(|| {
            Resolution::new(
                "to use the directories as the classes",
                DataOption::Exclude,
                [format_pattern(self.root, path)],
            )
        });
        match Vec::from_iter(exclusion.into_iter().chain(columns)) {
            resolutions if resolutions.is_empty() => DataError::file(path, reason),
            resolutions => DataError::ambiguous(path, reason, resolutions),
        }
    }

    /// Adds `table`, which has no column of images beside another column, if its rows name images.
    fn add_plain_list(&self, table: &Table, findings: &mut TableFindings) {
        let mut row_count = 0;
        let mut image_names = HashSet::new();
        for row in parse_rows(&table.text, b'\n').filter(|row| row.cells.len() == 1) {
            row_count += 1;
            if let [image] = &table.find_images(row.cell(0).trim_matches('"'), None)[..] {
                image_names.insert(format_relative_path(self.root, image));
            }
        }
        if 2 * image_names.len() > row_count {
            findings.lists.push(ImageList {
                path: table.path.clone(),
                split_kind: table.split_kind,
                image_names,
            });
        }
    }

    /// Adds the images of `table`, which has no labels, as one list for each split that it specifies.
    fn add_split_lists(
        &self,
        table: &Table,
        columns: &Columns,
        findings: &mut TableFindings,
    ) -> Result<(), DataError> {
        // A model's scores on a split may come from another division of the images.
        let name = get_lowercase_name(&table.path);
        if self.options.tables.is_empty() && OUTPUT_WORDS.iter().any(|word| name.contains(word)) {
            return Ok(());
        }
        let keyed_splits = side_files::read_keyed_splits(&table.path, &self.listing.other_files);
        let mut names_by_split = BTreeMap::<_, HashSet<_>>::new();
        for row in parse_rows(&table.text, columns.layout.delimiter)
            .filter(|row| columns.layout.is_data_row(row))
        {
            let keyed_split =
                keyed_splits.as_ref().and_then(|(_, splits)| splits.get(row.cell(0)).copied());
            let row_split = columns.parse_split(&row).map_err(|reason| {
                self.create_error(&table.path, format!("row {}: {reason}", row.line_number))
            })?;
            let cell = normalize_integer(row.cell(columns.layout.image_column));
            if let Some(split_kind) = keyed_split.or(row_split).or(table.split_kind)
                && let [image] = &table.find_images(&cell, row_split)[..]
            {
                names_by_split
                    .entry(split_kind)
                    .or_default()
                    .insert(format_relative_path(self.root, image));
            }
        }
        let path = keyed_splits.map_or(table.path.clone(), |(path, _)| path);
        let create_list = |(kind, image_names)| ImageList {
            path: path.clone(),
            split_kind: Some(kind),
            image_names,
        };
        findings.lists.extend(names_by_split.into_iter().map(create_list));
        Ok(())
    }
}

/// A table that names images, with its columns or the reason why it has no single label column.
type LabelTable<'a> = (Table<'a>, Result<Columns, ColumnError>);

struct Table<'a> {
    path: PathBuf,
    text: TableText,
    /// The default split of all rows.
    split_kind: Option<SplitKind>,
    lookup: &'a ImageLookup<'a>,
}

impl Table<'_> {
    /// Returns the images that `cell` may refer to, in a row of the split `row_split`.
    fn find_images(&self, cell: &str, row_split: Option<SplitKind>) -> Vec<PathBuf> {
        let directory = self.path.parent().unwrap_or(&self.path);
        let split_kind = row_split.or(self.split_kind);
        let unescaped = unescape_bytes(cell);
        let images = self.lookup.find_images(&unescaped, directory, split_kind);
        // In a Windows path such as `images\xab.png`, the backslash is a separator.
        if images.is_empty() && self.text.is_utf8() && unescaped != cell.as_bytes() {
            return self.lookup.find_images(cell.as_bytes(), directory, split_kind);
        }
        images
    }
}
