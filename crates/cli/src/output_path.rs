//! Validates the path of an output file before a command starts its work.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use flcnn::Error;
use flcnn::model::OutputFormat;
use same_file::is_same_file;

/// Fails if a file in `format` cannot be written to `path`. `force` allows replacing a file, but
/// never one of the `inputs` or a file of another format.
pub fn validate_output_path<'a>(
    path: &Path,
    format: OutputFormat,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
    force: bool,
) -> Result<()> {
    let name = path.display();
    // The comparison opens both paths, which would block on a pipe.
    let is_output =
        |input: &&PathBuf| input.is_file() && is_same_file(input, path).unwrap_or(false);
    if path.is_file()
        && let Some(input) = inputs.into_iter().find(is_output)
    {
        bail!(
            "{name}: the output is the same file as the input {}; choose another path",
            input.display()
        );
    }
    format.validate_path(path)?;
    ensure!(force || !path.exists(), "{name}: the file exists; pass --force to overwrite it");
    flcnn::create_partial_file(path).map_err(|error| Error::file(path, error))?;
    Ok(())
}

/// Returns `path` as an absolute path without `..`. Links are not followed.
pub fn resolve_lexically(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path).unwrap_or(path.into()).components() {
        if component == Component::ParentDir {
            _ = resolved.pop()
        } else {
            resolved.push(component)
        }
    }
    resolved
}
