//! The inputs and the result of a ridge regression.

use flcnn_compute::Device;
use flcnn_runtime::{Checkpoints, Ranks, Result};

use crate::feature_groups::expand_factors;
use crate::method::ProblemSize;

/// Supplies the feature rows of a regression.
pub trait RowSource {
    /// Writes the rows at `row_indices` to `output`, in row-major order. A call requests a few
    /// hundred rows at most.
    fn read_rows(&mut self, row_indices: &[usize], output: &mut [f32]) -> Result<()>;

    /// Receives the completed fraction of the fit. An error stops the fit.
    fn report_progress(&mut self, _completed_fraction: f64) -> Result<()> {
        Ok(())
    }

    /// Returns the store in which the fit saves its state for resuming.
    fn checkpoints(&self) -> Checkpoints {
        Checkpoints::default()
    }

    /// Returns the process group over which the rows are sharded. Each rank reads only its shard.
    fn ranks(&self) -> Ranks {
        Ranks::default()
    }

    /// Returns the index of the image behind `row_index`, which determines the rank that owns it.
    fn get_image_index(&self, row_index: usize) -> u32 {
        row_index as u32
    }
}

/// A row-major matrix in memory.
impl RowSource for &[f32] {
    fn read_rows(&mut self, row_indices: &[usize], output: &mut [f32]) -> Result<()> {
        let row_length = output.len() / row_indices.len();
        for (row, index) in output.chunks_mut(row_length).zip(row_indices) {
            row.copy_from_slice(&self[index * row_length..][..row_length]);
        }
        Ok(())
    }
}

/// Reads each of `row_indices` on the rank that owns it, and all-gathers the rows into `output`.
pub fn gather_rows(
    source: &mut dyn RowSource,
    row_indices: &[usize],
    output: &mut [f32],
) -> Result<()> {
    let rows = Vec::from_iter(row_indices.iter().map(|&row| (row, source.get_image_index(row))));
    source.ranks().gather_rows(
        &rows,
        |(_, image_index)| image_index,
        output,
        |rows, output| source.read_rows(&Vec::from_iter(rows.iter().map(|&(row, _)| row)), output),
    )
}

/// A regression problem, without its feature rows.
#[derive(Clone, Copy)]
pub struct RidgeProblem<'a> {
    /// The device that computes the matrix products.
    pub device: &'a dyn Device,
    /// The number of values in a row.
    pub feature_count: usize,
    /// The lengths of consecutive groups of features that get separate penalty factors, or empty.
    pub group_sizes: &'a [usize],
    /// The class of each row.
    pub labels: &'a [u32],
    /// The first `image_count` rows are distinct images. The rest are augmented views of them.
    pub image_count: usize,
    /// The row weight of each class.
    pub class_weights: &'a [f64],
    /// If `None`, the penalty is selected by leave-one-out cross-validation.
    pub penalty: Option<f64>,
}

impl RidgeProblem<'_> {
    /// Returns the dimensions, which determine the best solution method.
    pub fn size(&self) -> ProblemSize {
        ProblemSize {
            row_count: self.labels.len(),
            feature_count: self.feature_count,
            class_count: self.class_weights.len(),
        }
    }

    /// Returns the penalty factor of each feature, from that of each group.
    pub(crate) fn expand_factors(&self, group_factors: &[f32]) -> Vec<f64> {
        expand_factors(self.group_sizes, group_factors, self.feature_count)
    }
}

/// A fitted linear classifier.
#[derive(Clone, Debug)]
pub struct Coefficients {
    /// A features × classes matrix.
    pub weights: Vec<f32>,
    /// One value per class.
    pub bias: Vec<f32>,
    /// The penalty of the fit.
    pub penalty: f64,
}
