//! Dense host-side linear algebra. faer computes the factorisations on rayon's thread pool.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::cholesky::llt::solve::solve_in_place;
use faer::{Mat, MatMut, MatRef, Side, get_global_parallelism};
use flcnn_runtime::{Error, Result};

/// The Cholesky factor of a positive definite matrix.
pub struct Cholesky(Vec<f32>);

impl Cholesky {
    /// Factorises the square row-major `matrix` in place. Only its upper triangle is read.
    pub fn new(mut matrix: Vec<f32>) -> Result<Self> {
        let dimension = matrix.len().isqrt();
        let parallelism = get_global_parallelism();
        let layout = cholesky_in_place_scratch::<f32>(dimension, parallelism, Default::default());
        let mut scratch_buffer = MemBuffer::new(layout);
        let stack = MemStack::new(&mut scratch_buffer);
        let view = MatMut::from_column_major_slice_mut(&mut matrix, dimension, dimension);
        cholesky_in_place(view, Default::default(), parallelism, stack, Default::default())
            .map_err(|_| Error::SingularSystem)?;
        Ok(Self(matrix))
    }

    pub fn dimension(&self) -> usize {
        self.0.len().isqrt()
    }

    /// Replaces the row-major right-hand sides `rhs` with the solutions.
    pub fn solve_in_place(&self, rhs: &mut [f32]) {
        let dimension = self.dimension();
        let column_count = rhs.len() / dimension;
        let mut rhs = MatMut::from_row_major_slice_mut(rhs, dimension, column_count);
        // faer is several times as fast on column-major data.
        let mut solution = rhs.to_owned();
        let factor = MatRef::from_column_major_slice(&self.0, dimension, dimension);
        solve_in_place(factor, solution.as_mut(), get_global_parallelism(), MemStack::new(&mut []));
        rhs.copy_from(solution);
    }
}

/// Returns the eigenvalues of the positive semidefinite `matrix` in descending order, and its
/// eigenvectors as columns.
pub fn compute_eigendecomposition(matrix: Mat<f32>) -> Result<(Vec<f32>, Mat<f32>)> {
    let eigen = matrix.self_adjoint_eigen(Side::Lower).map_err(|_| Error::SingularSystem)?;
    let eigenvalues = eigen.S().column_vector().iter().rev().map(|value| value.max(0.0));
    Ok((eigenvalues.collect(), eigen.U().reverse_cols().to_owned()))
}

/// Returns the entries of `matrix` in row-major order.
pub fn to_row_major(matrix: MatRef<f32>) -> Vec<f32> {
    matrix.row_iter().flat_map(|row| row.iter().copied()).collect()
}

/// Returns the sum of the rows of `matrix`, each multiplied by its element of `row_weights`.
pub fn sum_weighted_rows(
    matrix: &[f32],
    row_length: usize,
    row_weights: impl Iterator<Item = f64>,
) -> Vec<f64> {
    let mut sums = vec![0.0; row_length];
    for (row, weight) in matrix.chunks(row_length).zip(row_weights) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * f64::from(value));
    }
    sums
}
