//! The library's error type. Each message names the cause, and the file if there is one.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use flcnn_compute::DeviceError;

use crate::ambiguity::Ambiguity;
use crate::escape::escape_path;

/// The result type of the library's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of a failed call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device failed, or does not support the operation.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A recipe is malformed, or is incompatible with the data.
    #[error("recipe {name}: {reason}")]
    Recipe {
        /// The recipe's name or path.
        name: String,
        /// The cause.
        reason: String,
    },
    /// A dataset can be read in several ways.
    #[error(transparent)]
    AmbiguousDataset(Box<Ambiguity>),
    /// A file or directory cannot be read or written.
    #[error("{}: {reason}", escape_path(path))]
    File {
        /// The file or directory.
        path: PathBuf,
        /// The cause.
        reason: String,
    },
    /// An argument is out of range, or the data is incompatible with the model or the operation.
    #[error("{0}")]
    InvalidInput(String),
    /// The loss or the weights became non-finite.
    #[error("training diverged in stage {stage}, epoch {epoch}; try a lower learning rate")]
    Diverged {
        /// The stage number, from 1.
        stage: usize,
        /// The epoch number, from 1.
        epoch: usize,
    },
    /// A model's logits overflowed.
    #[error("the model's logits are not finite; retrain it with a lower learning rate")]
    NonFiniteLogits,
    /// The outputs of frozen units overflowed.
    #[error("the features of the frozen units are not finite")]
    NonFiniteFeatures,
    /// A least-squares matrix cannot be factorised in f32.
    #[error("the least-squares system is numerically singular; try a larger penalty")]
    SingularSystem,
    /// The estimated peak memory exceeds the budget.
    #[error(
        "this job needs {} MB of memory, but its budget is {} MB",
        .required_bytes.div_ceil(1_000_000),
        .budget_bytes / 1_000_000
    )]
    MemoryBudgetExceeded {
        /// A sufficient budget.
        required_bytes: usize,
        /// The current budget.
        budget_bytes: usize,
    },
    /// Decoding one image would exceed the memory budget.
    #[error(transparent)]
    DecodingBudgetExceeded(Box<dyn std::error::Error + Send + Sync>),
    /// An update was requested for a model without sufficient statistics.
    #[error(
        "the model has no sufficient statistics or stored examples to update; pass the run \
         directory of a least-squares head, or train one that keeps its statistics"
    )]
    NoSufficientStatistics,
    /// The model was already trained on every image of an update.
    #[error("{data}: no training image is new to the model")]
    NoNewImages {
        /// The dataset's name.
        data: String,
    },
    /// `Cancel::cancel` was called.
    #[error("interrupted")]
    Cancelled,
    /// An error that the caller can resolve by changing a setting.
    #[error("{cause}")]
    WithSetting {
        /// The underlying error.
        cause: Box<Error>,
        /// The setting to change.
        setting: Setting,
    },
}

/// A user-facing setting. Each interface maps it to its flag or parameter name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// The memory budget.
    Memory,
    /// The run to resume.
    Resume,
    /// Whether the model stores its sufficient statistics.
    KeepSums,
    /// The fraction of images held out for validation.
    ValFraction,
    /// The mapping from the dataset's classes to the model's.
    ClassMap,
    /// The source of pretrained units.
    From,
    /// The pattern that groups files for the validation split.
    GroupBy,
}

impl Error {
    /// Returns an [`Error::File`] for `path`.
    pub fn file(path: &Path, reason: impl Display) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }

    /// Records that changing `setting` resolves this error.
    pub fn with_setting(self, setting: Setting) -> Self {
        Self::WithSetting { cause: Box::new(self), setting }
    }

    /// Returns this error without any [`Error::WithSetting`] wrapper.
    pub fn without_setting(&self) -> &Self {
        match self {
            Self::WithSetting { cause, .. } => cause,
            other => other,
        }
    }

    /// Returns the setting that resolves this error, if there is one.
    pub fn get_setting(&self) -> Option<Setting> {
        match self {
            Self::WithSetting { setting, .. } => Some(*setting),
            Self::MemoryBudgetExceeded { .. } | Self::DecodingBudgetExceeded(_) => {
                Some(Setting::Memory)
            }
            Self::NoSufficientStatistics => Some(Setting::KeepSums),
            _ => None,
        }
    }
}
