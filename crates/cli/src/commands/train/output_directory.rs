//! Keeps a run directory outside the dataset, where its files would be read as data.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flcnn::Dataset;
use flcnn::escape::unescape_path;

pub const DEFAULT_RUNS_DIRECTORY: &str = "runs";

/// Returns the parent of numbered run directories: `runs`, or a sibling of `data_path` if `runs` is
/// inside the data. Fails if `output` is inside the data.
pub fn select_runs_directory(data_path: &Path, output: Option<&Path>) -> Result<PathBuf> {
    let default = PathBuf::from(DEFAULT_RUNS_DIRECTORY);
    // A missing dataset is reported when it is opened.
    let Some(data_directory) = data_path.canonicalize().ok().filter(|path| path.is_dir()) else {
        return Ok(default);
    };
    if let Some(output) = output {
        validate_outside(output, &data_directory)?;
    }
    let is_inside_data = is_inside(&default, &data_directory);
    Ok(if is_inside_data { data_directory.with_file_name(default) } else { default })
}

/// If `data_path` is a label table, fails if `output` is inside a sibling directory that contains
/// images of `data`.
pub fn validate_outside_table_data(output: &Path, data_path: &Path, data: &Dataset) -> Result<()> {
    if !data_path.is_file() {
        return Ok(());
    }
    let directory_names: HashSet<_> = data
        .examples()
        .filter_map(|(kind, example)| Some(data.split(kind).name(example).split_once('/')?.0))
        .filter(|name| !matches!(*name, "" | ".."))
        .collect();
    directory_names
        .into_iter()
        .filter_map(|name| data_path.with_file_name(unescape_path(name)).canonicalize().ok())
        .try_for_each(|directory| validate_outside(output, &directory))
}

fn validate_outside(output: &Path, data_directory: &Path) -> Result<()> {
    ensure!(
        !is_inside(output, data_directory),
        "{}: the run directory must not be inside the data directory",
        output.display()
    );
    Ok(())
}

/// `directory` must be canonical. `path` need not exist.
fn is_inside(path: &Path, directory: &Path) -> bool {
    let path = std::path::absolute(path).unwrap_or_default();
    path.ancestors()
        .find_map(|ancestor| ancestor.canonicalize().ok())
        .is_some_and(|ancestor| ancestor.starts_with(directory))
}
