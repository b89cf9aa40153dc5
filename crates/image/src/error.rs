//! The errors of reading images and datasets, and their conversion from and to the library's [`Error`].

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use flcnn_runtime::escape::escape_path;
use flcnn_runtime::{Ambiguity, Error, Resolution};

/// The reason that is reported for a file that ends early.
pub const TRUNCATED_MESSAGE: &str = "the file is truncated";

/// A placeholder dataset includes files that decoding would skip, and only approximates the
/// validation split. This factor on a memory estimate covers the difference.
const PLACEHOLDER_MARGIN: f64 = 1.1;

/// The reason why data cannot be used. The message names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DataError {
    /// A file or directory is missing, corrupt, over a limit, or has no supported dataset layout.
    #[error("{}: {reason}", escape_path(path))]
    Unreadable {
        /// The file or directory.
        path: PathBuf,
        /// The cause.
        reason: String,
    },
    /// The dataset can be read in several ways.
    #[error(transparent)]
    Ambiguous(Box<Ambiguity>),
    /// A size, a fraction or a list of classes or labels is out of range.
    #[error("{0}")]
    Invalid(String),
    /// An image cannot be decoded within the memory budget.
    #[error(transparent)]
    MemoryBudgetExceeded(Box<DecodingRefusal>),
    /// [`Cancel::cancel`](flcnn_runtime::Cancel::cancel) was called.
    #[error("interrupted")]
    Cancelled,
}

impl DataError {
    /// Returns an error about the file or directory at `path`.
    pub fn file(path: &Path, reason: impl Display) -> Self {
        Self::Unreadable { path: path.to_owned(), reason: reason.to_string() }
    }

    /// Returns an error about a `finding` at `path` that any of the `resolutions` settles.
    pub fn ambiguous(
        path: &Path,
        finding: impl Display,
        resolutions: impl Into<Vec<Resolution>>,
    ) -> Self {
        Self::Ambiguous(Box::new(Ambiguity {
            path: path.into(),
            finding: finding.to_string(),
            resolutions: resolutions.into(),
        }))
    }

    /// Converts an `error` from reading the image cache.
    pub fn from_cache_error(error: io::Error) -> Self {
        Self::Invalid(format!("the cache cannot be read: {error}"))
    }

    /// Converts an `error` from reading the file at `path`.
    pub fn from_read_error(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof => Self::file(path, TRUNCATED_MESSAGE),
            _ => Self::file(path, error),
        }
    }
}

impl From<DataError> for Error {
    fn from(error: DataError) -> Self {
        match error {
            DataError::Unreadable { path, reason } => Self::File { path, reason },
            DataError::Ambiguous(ambiguity) => Self::AmbiguousDataset(ambiguity),
            DataError::Invalid(message) => Self::InvalidInput(message),
            DataError::MemoryBudgetExceeded(refusal) => Self::DecodingBudgetExceeded(refusal),
            DataError::Cancelled => Self::Cancelled,
        }
    }
}

impl From<Error> for DataError {
    fn from(error: Error) -> Self {
        match error {
            Error::File { path, reason } => Self::Unreadable { path, reason },
            Error::DecodingBudgetExceeded(cause) => cause
                .downcast()
                .map_or_else(|cause| Self::Invalid(cause.to_string()), Self::MemoryBudgetExceeded),
            Error::AmbiguousDataset(ambiguity) => Self::Ambiguous(ambiguity),
            Error::Cancelled => Self::Cancelled,
            error => Self::Invalid(error.to_string()),
        }
    }
}

/// The dimensions of a dataset with an image that cannot be decoded within the memory budget. They
/// let a caller report the memory that all phases of a job require, and not only decoding.
#[derive(Debug, thiserror::Error)]
#[error("{}: {image_name}: {}", path.display(), self.to_budget_error())]
pub struct DecodingRefusal {
    /// The path of the dataset.
    pub path: PathBuf,
    /// The image whose decoding requires the most memory.
    pub image_name: String,
    /// The smallest sufficient budget.
    pub required_bytes: usize,
    /// The budget that was exceeded.
    pub budget_bytes: usize,
    /// The names that `labels` index.
    pub class_names: Vec<String>,
    /// The labels of the training, validation and test splits.
    pub labels: [Vec<u32>; 3],
    /// The median height and width of the images.
    pub median_size: [usize; 2],
}

impl DecodingRefusal {
    /// Raises `required_bytes` to cover the rest of the job. `validation` is the result of validating
    /// the job on a placeholder dataset, against a budget of 0.
    pub fn include_later_phases(mut self: Box<Self>, validation: Result<(), Error>) -> Error {
        // Any other error recurs, with its real cause, once the images are decoded.
        if let Err(Error::MemoryBudgetExceeded { required_bytes, .. }) = validation {
            let estimate = (PLACEHOLDER_MARGIN * required_bytes as f64) as usize;
            self.required_bytes = self.required_bytes.max(estimate);
        }
        Error::DecodingBudgetExceeded(self)
    }

    fn to_budget_error(&self) -> Error {
        let Self { required_bytes, budget_bytes, .. } = *self;
        Error::MemoryBudgetExceeded { required_bytes, budget_bytes }
    }
}
