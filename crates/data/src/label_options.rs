//! The options that state where the labels of a dataset are, and which files to leave out.

use std::path::PathBuf;

use flcnn_runtime::escape::{escape_path, unescape_path};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Overrides the detection of a dataset's layout. A run stores these fields by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LabelOptions {
    /// The label tables or image lists. A relative path that does not exist is resolved against the
    /// dataset, which may be an archive.
    #[serde(serialize_with = "serialize_paths", deserialize_with = "deserialize_paths")]
    pub tables: Vec<PathBuf>,
    /// The header of the label column, or its number from 1.
    pub label_column: Option<String>,
    /// The header or the number of the column whose equal values stay on one side of a split.
    pub group_column: Option<String>,
    /// A regular expression whose first capture in an image's relative path is its label.
    pub label_regex: Option<String>,
    /// Glob patterns of the files and directories to leave out.
    pub excludes: Vec<String>,
    /// A CSV file whose rows of `path,label` override labels. An empty label excludes the image.
    #[serde(default, with = "optional_path")]
    pub corrections: Option<PathBuf>,
}

impl LabelOptions {
    /// Returns whether the options say that a table has the labels.
    pub(crate) fn selects_table(&self) -> bool {
        !self.tables.is_empty() || self.label_column.is_some()
    }

    /// Returns these options with absolute paths, so that they hold in another working directory.
    pub fn to_absolute(&self) -> Self {
        let resolve = |path: &PathBuf| {
            std::path::absolute(path).ok().filter(|path| path.exists()).unwrap_or(path.clone())
        };
        Self {
            tables: self.tables.iter().map(resolve).collect(),
            corrections: self.corrections.as_ref().map(resolve),
            ..self.clone()
        }
    }
}

/// Escapes `paths`, which may not be UTF-8.
fn serialize_paths<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| escape_path(path)))
}

fn deserialize_paths<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(Vec::<String>::deserialize(deserializer)?.iter().map(|path| unescape_path(path)).collect())
}

mod optional_path {
    use super::*;

    pub fn serialize<S: Serializer>(
        path: &Option<PathBuf>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        path.as_deref().map(escape_path).serialize(serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(
        deserializer: D,
    ) -> Result<Option<PathBuf>, D::Error> {
        Ok(Option::<String>::deserialize(deserializer)?.as_deref().map(unescape_path))
    }
}
