//! The flags that state where the labels of DATA are, for every command that reads it.

use std::path::PathBuf;

use clap::Args;
use flcnn::data::{DataOption, LabelOptions};

use crate::output::quote_path;

#[derive(Args)]
#[command(next_help_heading = "Label options")]
pub struct LabelArgs {
    /// A table or a list that labels or splits DATA's images. May be repeated
    #[arg(long, value_name = "FILE")]
    labels: Vec<PathBuf>,
    /// The table's column of labels: its header, or its number from 1
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// The table's column whose equal values stay on one side of a split, such as a patient ID
    #[arg(long, value_name = "NAME")]
    group_column: Option<String>,
    /// Take each label from this pattern's first capture in the image's path below DATA
    #[arg(long, value_name = "REGEX", conflicts_with = "label_column")]
    label_regex: Option<String>,
    /// Leave out the files and directories whose name, or path below DATA, matches. May be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Rows of `path,label` that override labels, as a review page saves them. An empty label
    /// excludes the image
    #[arg(long, value_name = "FILE.csv")]
    corrections: Option<PathBuf>,
}

impl LabelArgs {
    pub fn to_options(&self) -> LabelOptions {
        LabelOptions {
            tables: self.labels.clone(),
            label_column: self.label_column.clone(),
            group_column: self.group_column.clone(),
            label_regex: self.label_regex.clone(),
            excludes: self.exclude.clone(),
            corrections: self.corrections.clone(),
        }
    }

    /// Returns these flags for a shell, each after a space.
    pub fn format_flags(&self) -> String {
        let tables = self.labels.iter().map(|path| path.display().to_string());
        let group_flag =
            self.group_column.iter().map(|column| format_flag("--group-column", column));
        [
            format_option(DataOption::Labels, tables),
            format_option(DataOption::LabelColumn, &self.label_column),
            format_option(DataOption::LabelRegex, &self.label_regex),
            format_option(DataOption::Exclude, &self.exclude),
            group_flag.collect(),
            self.corrections
                .iter()
                .map(|path| format_flag("--corrections", &path.display().to_string()))
                .collect(),
        ]
        .concat()
    }
}

/// Returns the flag of `option` with each of `values`, for a shell. Each flag follows a space.
pub fn format_option(
    option: DataOption,
    values: impl IntoIterator<Item = impl AsRef<str>>,
) -> String {
    let flag = match option {
        DataOption::Labels => "--labels",
        DataOption::LabelColumn => "--label-column",
        DataOption::LabelRegex => "--label-regex",
        DataOption::Exclude => "--exclude",
    };
    values.into_iter().map(|value| format_flag(flag, value.as_ref())).collect()
}

fn format_flag(flag: &str, value: &str) -> String {
    let separator = if value.starts_with('-') { '=' } else { ' ' };
    format!(" {flag}{separator}{}", quote_path(value.as_ref()))
}
