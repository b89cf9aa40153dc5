//! Propagates an error on one rank to all ranks, so that they take the same branch.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Ranks;
use crate::error::{Error, Result};

/// The serialisable form of an error. Numerical errors keep their variant, because candidate
/// trials recover from them.
#[derive(Serialize, Deserialize)]
enum RemoteError {
    NonFiniteLogits,
    NonFiniteFeatures,
    SingularSystem,
    Cancelled,
    Other(String),
}

impl Ranks {
    /// Returns the error of the lowest rank whose `result` is an error, or else this rank's value.
    pub fn synchronize_errors<T>(&self, result: Result<T>) -> Result<T> {
        let local_error = result.as_ref().err().map(|error| match error {
            Error::NonFiniteLogits => RemoteError::NonFiniteLogits,
            Error::NonFiniteFeatures => RemoteError::NonFiniteFeatures,
            Error::SingularSystem => RemoteError::SingularSystem,
            Error::Cancelled => RemoteError::Cancelled,
            other => RemoteError::Other(other.to_string()),
        });
        let first_error =
            (0..).zip(self.all_gather(local_error)).find_map(|(rank, error)| Some((rank, error?)));
        let Some((rank, error)) = first_error.filter(|(rank, _)| *rank != self.rank) else {
            return result;
        };
        Err(match error {
            RemoteError::NonFiniteLogits => Error::NonFiniteLogits,
            RemoteError::NonFiniteFeatures => Error::NonFiniteFeatures,
            RemoteError::SingularSystem => Error::SingularSystem,
            RemoteError::Cancelled => Error::Cancelled,
            RemoteError::Other(reason) => Error::InvalidInput(format!("on rank {rank}: {reason}")),
        })
    }

    /// Calls `compute` on rank 0 only, and broadcasts its result.
    pub fn run_on_root<T: Serialize + DeserializeOwned>(
        &self,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let value = self.synchronize_errors(self.is_root().then(compute).transpose())?;
        Ok(self.broadcast(value).expect("rank 0 computed the value"))
    }
}
