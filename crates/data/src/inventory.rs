//! The summary of how each file of a dataset is used.

use serde::{Deserialize, Serialize};

/// The files of a dataset that have one role.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InventoryEntry {
    /// How the files are used, or why they are ignored.
    pub role: String,
    /// The number of files. An ignored directory counts once.
    pub count: usize,
    /// The relative path of the first file.
    pub example: String,
}
