//! The file that identifies a run directory, for the crates that must recognise one.

use std::path::Path;

/// The subdirectory of a run that holds the state for resuming.
pub const STATE_DIRECTORY: &str = "state";
/// The run's record, in [`STATE_DIRECTORY`].
pub const RECORD_FILE: &str = "run.json";

/// Whether `directory` contains a run.
pub fn is_run_directory(directory: &Path) -> bool {
    directory.join(STATE_DIRECTORY).join(RECORD_FILE).exists()
}
