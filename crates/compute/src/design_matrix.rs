//! The backend interface of least squares: a tall design matrix H and its products.

use std::borrow::Cow;
use std::ops::Range;

use crate::DeviceError;

/// The number of rows in one batch of a [`DesignMatrix`].
pub const MATRIX_BATCH_ROWS: usize = 256;

/// A column range of a [`DesignMatrix`] must start at a multiple of this value.
pub const MATRIX_COLUMN_ALIGNMENT: usize = 32;

/// Batches of rows, stored in a device-specific format. All matrix arguments and results are
/// row-major.
///
/// A matrix that is not exact may round each column of a batch, by up to 1/20 of the column's root
/// mean square over [`MATRIX_BATCH_ROWS`] rows, or 1/180 of its largest magnitude. All products use
/// the rounded matrix, so HᵀH stays positive semidefinite.
pub trait DesignMatrix: Send {
    /// Appends a batch of up to [`MATRIX_BATCH_ROWS`] `rows`, padded with rows of zeros.
    fn push_batch(&mut self, rows: &[f32]) -> Result<(), DeviceError>;

    /// Returns batch `batch_index` in the storage format, for a checkpoint. The words are opaque
    /// bit patterns, and different formats have different word counts.
    fn export_batch(&self, batch_index: usize) -> Result<Cow<'_, [f32]>, DeviceError>;

    /// Calls `read_words` to fill a buffer with the result of [`export_batch`](Self::export_batch),
    /// and appends that batch if the call returns `true`. Returns the result of the call.
    fn import_batch(
        &mut self,
        read_words: &dyn Fn(&mut [f32]) -> bool,
    ) -> Result<bool, DeviceError>;

    /// Removes all batches.
    fn clear(&mut self);

    /// Adds HᵀH to the square matrix `sum`, with H restricted to `batches` and `columns`. The
    /// entries of `sum` below the diagonal may or may not be updated.
    fn add_gram(
        &mut self,
        batches: Range<usize>,
        columns: Range<usize>,
        sum: &mut [f32],
    ) -> Result<(), DeviceError>;

    /// Returns H · `rhs`.
    fn matmul(&mut self, rhs: &[f32]) -> Result<Vec<f32>, DeviceError>;

    /// Adds Hᵀ · `rhs` to `sum`, with H restricted to `batches`.
    fn add_transposed_matmul(
        &mut self,
        batches: Range<usize>,
        rhs: &[f32],
        sum: &mut [f32],
    ) -> Result<(), DeviceError>;
}
