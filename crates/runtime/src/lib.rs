//! Process-level services for the other flcnn crates: the error type, cancellation, file access,
//! downloads, checkpoints and collectives. It has no knowledge of images or networks.

mod ambiguity;
mod atomic_file;
mod cancel;
mod checkpoint;
mod distributed;
mod download;
mod error;
pub mod escape;
mod hashing;
mod input_file;
pub mod lease;
mod memory_limit;
mod memory_monitor;
pub mod run_layout;
mod statistics;

pub use ambiguity::{Ambiguity, DataOption, Resolution};
pub use atomic_file::{
    create_partial_file, remove_partial_files, replace_file, write_atomically, write_with,
};
pub use cancel::Cancel;
pub use checkpoint::Checkpoints;
pub use distributed::{Exchange, Part, Ranks};
pub use download::{DEFAULT_READ_TIMEOUT, Download, DownloadProgress};
pub use error::{Error, Result, Setting};
pub use hashing::{compute_hash, compute_sha256};
pub use input_file::{InputFile, is_special_file, read_on_root, reject_special_file};
pub use memory_limit::compute_default_memory_budget;
pub use memory_monitor::MemoryMonitor;
pub use statistics::SufficientStatistics;
