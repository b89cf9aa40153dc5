//! Detects a table's label columns and split column, and parses its rows.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::layout::CsvLayout;
use super::rows::{Row, normalize_integer, parse_rows};
use super::{Table, TableSearch};
use crate::sources::FileList;
use crate::sources::files::format_relative_path;
use crate::sources::headers::{
    HeaderKind, classify_header, find_label_column, find_named_column, is_label_header,
    is_metadata_header, is_split_header, parse_split_cell,
};
use crate::split_kind::SplitKind;

/// The markers for a missing value in pandas, R and spreadsheets.
const MISSING_VALUES: [&str; 8] = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"];
const MAX_LISTED_VALUES: usize = 3;

pub struct Columns {
    pub layout: CsvLayout,
    headers: Vec<String>,
    /// One column of class names, a one-hot column for each class, or none.
    label_columns: Vec<usize>,
    /// Whether the options name the label column.
    is_label_named: bool,
    split_column: Option<usize>,
    group_column: Option<usize>,
}

/// The reason why a table has no single label column.
pub struct ColumnError {
    pub reason: String,
    /// The header and a few values of each column that could contain the labels.
    pub candidates: Vec<(String, String)>,
}

pub struct ParsedRow<'a> {
    pub image: Cow<'a, str>,
    pub class: Cow<'a, str>,
    pub split_kind: Option<SplitKind>,
    pub group: Option<Cow<'a, str>>,
    /// The name of the first required field that is empty.
    pub missing_field: Option<&'static str>,
}

impl From<String> for ColumnError {
    fn from(reason: String) -> Self {
        Self { reason, candidates: Vec::new() }
    }
}

impl Columns {
    /// Finds the columns of `table`, which has this `layout`.
    pub(super) fn detect(
        layout: CsvLayout,
        table: &Table,
        search: &TableSearch,
    ) -> Result<Self, ColumnError> {
        let headers = layout.list_headers();
        let names = Vec::from_iter(headers.iter().map(String::as_str));
        let options = search.options;
        let named_label = options
            .label_column
            .as_ref()
            .map(|name| find_named_column(&names, name))
            .transpose()?;
        // A test table may lack the groups, which only matter for training images.
        let group_column =
            options.group_column.as_ref().and_then(|name| find_named_column(&names, name).ok());
        let get_cells = |column| layout.sample_rows.iter().map(move |row| row.cell(column));
        let is_reserved =
            |column| [Some(layout.image_column), named_label, group_column].contains(&Some(column));
        let mut label_columns =
            Vec::from_iter((0..headers.len()).filter(|&column| !is_reserved(column)));
        // Row numbers and image identifiers, unlike classes, never repeat.
        let is_key = |column: usize| match classify_header(&headers[column]) {
            HeaderKind::RowIndex => true,
            HeaderKind::Identifier | HeaderKind::Image => {
                get_cells(column).collect::<BTreeSet<_>>().len() == layout.sample_rows.len()
            }
            _ => false,
        };
        if label_columns.iter().any(|&column| !is_key(column)) {
            label_columns.retain(|&column| !is_key(column));
        }
        let has_other_labels =
            label_columns.len() > 1 || named_label.is_some() || search.has_path_labels;
        let is_split_column = |&column: &usize| {
            let header = &headers[column];
            let names_split = |cell| parse_split_cell(header, cell).is_some();
            if is_split_header(header) {
                return get_cells(column).any(names_split);
            }
            has_other_labels && !is_label_header(header) && get_cells(column).all(names_split)
        };
        // A one-hot table may have a class named `train`.
        let split_column = (label_columns.iter().copied().find(is_split_column))
            .filter(|_| !is_one_hot(&layout, &label_columns));
        label_columns.retain(|&column| Some(column) != split_column);
        let is_label_named = named_label.is_some();
        let mut columns =
            Self { layout, headers, label_columns, is_label_named, split_column, group_column };
        if is_label_named || options.label_regex.is_some() {
            columns.label_columns = Vec::from_iter(named_label);
        } else if !is_one_hot(&columns.layout, &columns.label_columns) {
            columns.label_columns = Vec::from_iter(columns.select_label_column(table, search)?);
        }
        Ok(columns)
    }

    /// Selects one of `label_columns`. Returns `None` if the paths have labels, and no column could.
    fn select_label_column(
        &self,
        table: &Table,
        search: &TableSearch,
    ) -> Result<Option<usize>, ColumnError> {
        let names =
            Vec::from_iter(self.label_columns.iter().map(|&column| self.headers[column].as_str()));
        let by_header = find_label_column(&names).map(|index| self.label_columns[index]);
        match by_header {
            Ok(column) if is_label_header(&self.headers[column]) => {
                return Ok(Some(self.find_class_names(column)));
            }
            Ok(column) if !search.has_path_labels || search.options.selects_table() => {
                return Ok(Some(column));
            }
            _ if names.is_empty() && self.split_column.is_some() => return Ok(None),
            _ => {}
        }
        let mut candidates =
            Vec::from_iter(self.label_columns.iter().map(|&column| (column, BTreeSet::new())));
        let mut row_count = 0;
        for row in parse_rows(&table.text, self.layout.delimiter)
            .filter(|row| self.layout.is_data_row(row))
        {
            row_count += 1;
            for (column, values) in &mut candidates {
                values.insert(normalize_integer(row.cell(*column)).into_owned());
            }
        }
        let path_classes = search.by_path.map(FileList::list_training_classes).unwrap_or_default();
        let names_classes =
            |values: &BTreeSet<String>| values.iter().all(|value| path_classes.contains(value));
        if let Some((column, _)) =
            candidates.iter().find(|(_, values)| search.has_path_labels && names_classes(values))
        {
            return Ok(Some(*column));
        }
        // Classes repeat, and there are at least two.
        let is_categorical = |(column, values): &(usize, BTreeSet<String>)| {
            values.len() > 1
                && 3 * values.len() <= 2 * row_count
                && !is_metadata_header(&self.headers[*column])
        };
        if search.has_path_labels || candidates.iter().any(is_categorical) {
            candidates.retain(is_categorical);
        }
        if let Some(by_path) =
            search.by_path.filter(|_| search.has_path_labels && candidates.len() > 1)
        {
            let columns = Vec::from_iter(candidates.iter().map(|(column, _)| *column));
            if let Some(column) = self.find_equivalent_column(table, &columns, by_path) {
                return Ok(Some(column));
            }
        }
        match (&candidates[..], by_header) {
            ([], _) if search.has_path_labels => Ok(None),
            ([(column, _)], _) if search.has_path_labels => Ok(Some(*column)),
            (_, by_header) => by_header.map(Some).map_err(|reason| {
                let describe = |(column, values): (usize, BTreeSet<String>)| {
                    let remainder = if values.len() > MAX_LISTED_VALUES { ", ..." } else { "" };
                    let listed = Vec::from_iter(values.into_iter().take(MAX_LISTED_VALUES));
                    (self.headers[column].clone(), listed.join(", ") + remainder)
                };
                ColumnError { reason, candidates: candidates.into_iter().map(describe).collect() }
            }),
        }
    }

    /// Returns the first of `columns` whose values correspond one to one to the classes of `by_path`.
    fn find_equivalent_column(
        &self,
        table: &Table,
        columns: &[usize],
        by_path: &FileList,
    ) -> Option<usize> {
        let class_by_image: HashMap<_, _> =
            by_path.items.iter().map(|item| (&item.name, &item.class)).collect();
        let rows = parse_rows(&table.text, self.layout.delimiter).filter_map(|row| {
            let image = table.find_images(row.cell(self.layout.image_column), None).pop()?;
            Some((*class_by_image.get(&format_relative_path(&by_path.root, &image))?, row))
        });
        let rows = Vec::from_iter(rows);
        let class_count = HashSet::<_>::from_iter(rows.iter().map(|(class, _)| class)).len();
        columns.iter().copied().find(|&column| {
            let pairs =
                HashSet::<_>::from_iter(rows.iter().map(|(class, row)| (class, row.cell(column))));
            let value_count = HashSet::<_>::from_iter(pairs.iter().map(|(_, value)| value)).len();
            class_count > 1 && [pairs.len(), value_count] == [class_count; 2]
        })
    }

    /// If the label `column` has numbers, returns a label column that names each of them.
    fn find_class_names(&self, column: usize) -> usize {
        let rows = &self.layout.sample_rows;
        let count_distinct = |columns: &[usize]| {
            BTreeSet::from_iter(
                rows.iter()
                    .map(|row| Vec::from_iter(columns.iter().map(|&column| row.cell(column)))),
            )
            .len()
        };
        let is_numeric =
            |column: usize| rows.iter().all(|row| row.cell(column).parse::<f64>().is_ok());
        let names_each_number = |&other: &usize| {
            is_label_header(&self.headers[other])
                && !is_numeric(other)
                && [count_distinct(&[other]), count_distinct(&[column, other])]
                    == [count_distinct(&[column]); 2]
        };
        let other = self.label_columns.iter().copied().find(names_each_number);
        other.filter(|_| is_numeric(column) && count_distinct(&[column]) > 1).unwrap_or(column)
    }

    pub fn has_labels(&self) -> bool {
        !self.label_columns.is_empty()
    }

    /// Returns whether the labels are one-hot, or their header is conventional or named by the user.
    pub fn has_label_header(&self) -> bool {
        self.is_label_named
            || self.label_columns.len() > 1
            || is_label_header(&self.headers[self.label_columns[0]])
    }

    /// Returns whether the table has the columns that `flcnn predict` writes.
    pub fn is_prediction_output(&self) -> bool {
        self.headers.starts_with(&["path", "class", "probability"].map(String::from))
    }

    pub fn describe_image_column(&self) -> String {
        format!("`{}`", self.headers.get(self.layout.image_column).map_or("", String::as_str))
    }

    pub fn describe_label_columns(&self) -> String {
        match self.label_columns[..] {
            [only] => format!("`{}`", self.headers[only]),
            _ => "one-hot columns".into(),
        }
    }

    /// Returns the header of a column that is named like a split column, but has unrecognised
    /// values.
    pub fn find_unused_split_header(&self) -> Option<&str> {
        let unused = (0..self.headers.len())
            .filter(|column| self.split_column.is_none() && !self.label_columns.contains(column));
        unused.map(|column| self.headers[column].as_str()).find(|header| is_split_header(header))
    }

    pub fn parse_row<'a>(&'a self, row: &'a Row) -> Result<ParsedRow<'a>, String> {
        let image = row.cell(self.layout.image_column);
        let label = match self.label_columns[..] {
            [only] => Some(row.cell(only)).filter(|label| !MISSING_VALUES.contains(label)),
            _ => find_hot_column(row, &self.label_columns).map(|column| &*self.headers[column]),
        };
        let label = label.unwrap_or("");
        if image.contains('\n') || label.contains('\n') {
            return Err(
                "the image or the label spans several lines or has several values; expected one, \
                 and no unclosed quote"
                    .into(),
            );
        }
        if self.layout.header.is_some() && row.cells.len() > self.headers.len() {
            return Err(format!(
                "found {} cells, but the header has {}; quote text that contains {:?}",
                row.cells.len(),
                self.headers.len(),
                char::from(self.layout.delimiter)
            ));
        }
        let split = self.split_column.map(|column| ("split", row.cell(column)));
        let label_field = if self.label_columns.len() > 1 { "single label" } else { "label" };
        let mut fields = [("image", image), (label_field, label)].into_iter().chain(split);
        let missing_field = fields.find(|(_, cell)| cell.is_empty()).map(|(field, _)| field);
        let group = self
            .group_column
            .map(|column| row.cell(column))
            .filter(|cell| !cell.is_empty() && !MISSING_VALUES.contains(cell));
        Ok(ParsedRow {
            image: normalize_integer(image),
            class: normalize_integer(label),
            split_kind: if missing_field.is_none() { self.parse_split(row)? } else { None },
            group: group.map(normalize_integer),
            missing_field,
        })
    }

    /// Returns the split of `row`, or `None` if the table has no split column or the cell is empty.
    pub fn parse_split(&self, row: &Row) -> Result<Option<SplitKind>, String> {
        let column = self.split_column.filter(|&column| !row.cell(column).is_empty());
        let parse_cell = |column: usize| {
            let cell = row.cell(column);
            parse_split_cell(&self.headers[column], cell)
                .ok_or_else(|| format!("its split `{cell}` is not train, val or test"))
        };
        column.map(parse_cell).transpose()
    }
}

/// Returns the column among `columns` that contains 1, if all others contain 0.
fn find_hot_column(row: &Row, columns: &[usize]) -> Option<usize> {
    let is_one_of = |column: usize, values: [&str; 2]| {
        values.contains(&normalize_integer(row.cell(column)).to_lowercase().as_str())
    };
    let mut nonzero = columns.iter().copied().filter(|&column| !is_one_of(column, ["0", "false"]));
    nonzero.next().filter(|&column| is_one_of(column, ["1", "true"]) && nonzero.next().is_none())
}

fn is_one_hot(layout: &CsvLayout, columns: &[usize]) -> bool {
    let rows = &layout.sample_rows;
    let one_hot_count = rows.iter().filter(|row| find_hot_column(row, columns).is_some()).count();
    let has_class_headers = (layout.header.as_ref())
        .is_some_and(|header| columns.iter().all(|&column| header.cell(column) != "label"));
    columns.len() > 1 && has_class_headers && 10 * one_hot_count >= 9 * rows.len()
}
