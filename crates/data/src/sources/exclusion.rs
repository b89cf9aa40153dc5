//! Removes the files that match the user's glob patterns from a listing.

use std::path::{Path, PathBuf};

use flcnn_image::DataError;
use glob::Pattern;

use super::files::{DirectoryListing, OmissionReason, format_relative_path};

/// Omits the files of `listing` that match one of `patterns`. Returns a note for each unused pattern.
///
/// A pattern matches the path below `root` of a file or of a directory that contains it. A pattern
/// without a slash also matches the name of either.
pub fn exclude_files(
    root: &Path,
    listing: &mut DirectoryListing,
    patterns: &[String],
) -> Result<Vec<String>, DataError> {
    let mut notes = Vec::new();
    for text in patterns {
        let pattern = Pattern::new(text.trim_end_matches('/')).map_err(|error| {
            DataError::Invalid(format!("`{text}` is not a valid glob pattern: {}", error.msg))
        })?;
        let is_match = |path: &PathBuf| {
            let ancestors = path.ancestors().take_while(|ancestor| *ancestor != root);
            ancestors.into_iter().any(|ancestor| {
                let relative_path = format_relative_path(root, ancestor);
                let relative_path = relative_path.as_str();
                // Shell completion yields paths that start with the dataset's path.
                pattern.matches(relative_path)
                    || pattern.matches(relative_path.rsplit('/').next().unwrap_or_default())
                    || (text.starts_with(&*root.to_string_lossy())
                        && pattern.matches_path(ancestor))
            })
        };
        listing.directories.retain(|directory| !is_match(directory));
        listing.unreadable.retain(|(path, _)| !is_match(path));
        if listing.omit_files(OmissionReason::Excluded, is_match) == 0 {
            notes.push(format!("the pattern `{text}` excludes no file"));
        }
    }
    Ok(notes)
}

/// Returns the pattern that excludes the file or directory at `path`.
pub fn format_pattern(root: &Path, path: &Path) -> String {
    Pattern::escape(&format_relative_path(root, path))
}
