//! The locations of model files and fingerprints in a run directory.

use std::path::{Path, PathBuf};

use flcnn_runtime::run_layout::{STATE_DIRECTORY, is_run_directory};

/// Returns the path of the final model in `run_directory`.
pub fn get_run_model_path(run_directory: &Path) -> PathBuf {
    run_directory.join("model.safetensors")
}

/// Returns the path of the fingerprint file for all models in `run_directory`.
pub fn get_run_fingerprint_path(run_directory: &Path) -> PathBuf {
    run_directory.join(STATE_DIRECTORY).join("fingerprints")
}

/// Returns `path`, or the path of the final model if `path` is a run directory.
pub fn resolve_model_path(path: &Path) -> PathBuf {
    if path.is_dir() { get_run_model_path(path) } else { path.into() }
}

/// Returns the path of the fingerprints for the model file at `model_path`, if a run wrote that file.
pub(super) fn find_run_fingerprints(model_path: &Path) -> Option<PathBuf> {
    let stem = model_path.file_name()?.to_str()?.strip_suffix(".safetensors")?;
    let is_stage = stem.strip_prefix("stage-").is_some_and(|stage| stage.parse::<u32>().is_ok());
    let depth = match stem {
        "borrowed" => 3,
        _ if is_stage || stem == "model" => 1,
        _ => return None,
    };
    let directory = model_path.ancestors().nth(depth).filter(|path| is_run_directory(path))?;
    Some(get_run_fingerprint_path(directory))
}
