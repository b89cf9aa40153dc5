//! The user's keys for the images that must stay on one side of a split.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use flcnn_runtime::{Error, Setting};
use regex_lite::Regex;

use crate::split::Split;

/// Gives a key to each image. Images with equal keys stay in the same split. It is parsed from a
/// regular expression, whose first capture group extracts the key from an image's path.
#[derive(Clone, Debug)]
pub struct GroupBy(KeySource);

#[derive(Clone, Debug)]
enum KeySource {
    Pattern(Regex),
    /// The header of a table's column, and its value for each image name.
    Column(String, Arc<HashMap<String, String>>),
}

impl FromStr for GroupBy {
    type Err = String;

    fn from_str(pattern: &str) -> Result<Self, String> {
        match Regex::new(pattern).map_err(|error| error.to_string())? {
            regex if regex.captures_len() > 1 => Ok(Self(KeySource::Pattern(regex))),
            _ => {
                Err(r"expected a capture group; put the key in parentheses, as in '(\d+)_'".into())
            }
        }
    }
}

impl GroupBy {
    /// `keys` has the name and the key of each image that has a value in the column `header`.
    pub(crate) fn from_column(header: String, keys: Vec<(String, String)>) -> Self {
        Self(KeySource::Column(header, Arc::new(keys.into_iter().collect())))
    }

    /// Returns the group key of `path`. A pattern is matched against the file name first, so that
    /// `^` can anchor there, and then against the whole path.
    fn extract_key<'a>(&'a self, path: &'a str) -> Option<&'a str> {
        match &self.0 {
            KeySource::Column(_, keys) => keys.get(path).map(String::as_str),
            KeySource::Pattern(regex) => {
                let file_name = path.rsplit('/').next()?;
                Some(regex.captures(file_name).or_else(|| regex.captures(path))?.get(1)?.as_str())
            }
        }
    }

    /// Returns the key of each of `images`. Images without a key add a note, or are an error if no
    /// image has one.
    pub(crate) fn extract_keys<'a>(
        &'a self,
        images: &'a Split,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Option<&'a str>>, Error> {
        let paths = images.members().iter().map(|&example| images.name(example));
        let keys = Vec::from_iter(paths.clone().map(|path| self.extract_key(path)));
        let unmatched = Vec::from_iter(paths.zip(&keys).filter(|(_, key)| key.is_none()));
        if let Some((first_path, _)) = unmatched.first() {
            let cause = match &self.0 {
                KeySource::Pattern(regex) => {
                    format!("the grouping pattern `{regex}` does not match")
                }
                KeySource::Column(header, _) => {
                    format!("the group column `{header}` has no value for")
                }
            };
            let message = format!(
                "{cause} {} of the {} paths, such as {first_path}",
                unmatched.len(),
                images.len()
            );
            if unmatched.len() == images.len() {
                return Err(Error::InvalidInput(message).with_setting(Setting::GroupBy));
            }
            notes.push(message);
        }
        Ok(keys)
    }
}
