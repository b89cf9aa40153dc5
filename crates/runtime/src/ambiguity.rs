//! A dataset that can be read in several ways, and the settings that select each of them.

use std::path::PathBuf;

use crate::escape::escape_path;

/// A finding that could change the labels or the splits of a dataset.
#[derive(Debug, thiserror::Error)]
#[error("{}: {finding}", escape_path(path))]
pub struct Ambiguity {
    /// The file or directory that the finding is about.
    pub path: PathBuf,
    /// What was found.
    pub finding: String,
    /// The possible readings, starting with the most plausible.
    pub resolutions: Vec<Resolution>,
}

/// One way to read an ambiguous dataset.
#[derive(Debug)]
pub struct Resolution {
    /// The effect, as an infinitive such as "to ignore the table".
    pub effect: String,
    /// The option to set.
    pub option: DataOption,
    /// The option's values. Only a repeatable option has several.
    pub values: Vec<String>,
}

/// An option that determines how a dataset is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataOption {
    /// The tables or lists that contain the labels.
    Labels,
    /// The label column of a table.
    LabelColumn,
    /// The pattern that extracts the label from a path.
    LabelRegex,
    /// The patterns of the files to leave out.
    Exclude,
}

impl Resolution {
    /// Returns the resolution that sets `option` to `values`.
    pub fn new(
        effect: impl Into<String>,
        option: DataOption,
        values: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self { effect: effect.into(), option, values: values.into_iter().map(Into::into).collect() }
    }
}
