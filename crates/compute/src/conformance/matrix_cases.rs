//! The tests of a [`DesignMatrix`]: its rounding error is bounded, and all its products equal the
//! products of the rounded matrix.

use std::error::Error;

use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::{NamedOutputs, compare_outputs, get_tolerance};
use crate::*;

/// The dimensions of one test matrix.
#[derive(Clone, Copy, Debug)]
pub struct MatrixCase {
    row_count: usize,
    column_count: usize,
    /// The column count of the right-hand operands.
    rhs_width: usize,
    is_exact: bool,
}

/// Returns all matrix cases. Their sizes are at the boundaries of batches, panels and register
/// tiles.
pub fn generate_matrix_cases() -> impl Iterator<Item = MatrixCase> {
    let sizes =
        [(1, 1, 1), (255, 31, 2), (256, 33, 16), (257, 96, 17), (700, 600, 43), (2400, 70, 10)];
    sizes.into_iter().flat_map(|(row_count, column_count, rhs_width)| {
        [false, true].map(|is_exact| MatrixCase { row_count, column_count, rhs_width, is_exact })
    })
}

impl MatrixCase {
    /// Runs the case on `device`. Returns the largest error of the products as a fraction of the
    /// tolerance, or a message that describes the failure.
    pub fn check_device(self, device: &dyn Device, precision: Precision) -> Result<f32, String> {
        let result = self.run(device, self.is_exact || precision == Precision::F32);
        result.map_err(|error| format!("{self:?} on {}: {error}", device.name()))
    }

    fn batch_count(self) -> usize {
        self.row_count.div_ceil(MATRIX_BATCH_ROWS)
    }

    fn run(self, device: &dyn Device, must_be_exact: bool) -> Result<f32, Box<dyn Error>> {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let column_count = self.column_count;
        let values = Vec::from_iter((0..self.row_count * column_count).map(|index| {
            let noise = rng.random_range(-1.0..1.0);
            // Constant columns maximize the products. Other columns are sparse or zero.
            [noise, 1.0, 1.0, -1.0, 0.0, f32::powi(noise, 99), 0.01 * noise]
                [index % column_count % 7]
        }));
        let mut matrix = self.copy_matrix(device, &*self.build_matrix(device, &values)?)?;
        let identity =
            (0..column_count.pow(2)).map(|index| f32::from(index % (column_count + 1) == 0));
        let rounded = matrix.matmul(&Vec::from_iter(identity))?;
        if !is_within_rounding_bound(&values, &rounded, column_count, must_be_exact) {
            return Err("the rounding error of the stored values exceeds its bound".into());
        }
        let expected = self.compute_products(&mut *self.build_matrix(&Reference, &rounded)?)?;
        let actual = self.compute_products(&mut *matrix)?;
        Ok(compare_outputs(&expected, &actual, get_tolerance(Precision::F32))?)
    }

    /// Returns a matrix of `values` that was first filled with NaNs, to expose stale data.
    fn build_matrix(
        self,
        device: &dyn Device,
        values: &[f32],
    ) -> Result<Box<dyn DesignMatrix>, DeviceError> {
        let batch_len = MATRIX_BATCH_ROWS * self.column_count;
        let mut matrix =
            device.create_design_matrix(self.column_count, self.batch_count(), self.is_exact)?;
        (0..self.batch_count()).try_for_each(|_| matrix.push_batch(&vec![f32::NAN; batch_len]))?;
        matrix.clear();
        values.chunks(batch_len).try_for_each(|batch| matrix.push_batch(batch))?;
        Ok(matrix)
    }

    /// Copies `matrix` by exporting and importing its batches. Each import fails once first.
    fn copy_matrix(
        self,
        device: &dyn Device,
        matrix: &dyn DesignMatrix,
    ) -> Result<Box<dyn DesignMatrix>, DeviceError> {
        let mut copy =
            device.create_design_matrix(self.column_count, self.batch_count(), self.is_exact)?;
        for batch_index in 0..self.batch_count() {
            let words = matrix.export_batch(batch_index)?;
            for succeeds in [false, true] {
                copy.import_batch(&|buffer| {
                    buffer.copy_from_slice(&words);
                    succeeds
                })?;
            }
        }
        Ok(copy)
    }

    fn compute_products(self, matrix: &mut dyn DesignMatrix) -> Result<NamedOutputs, DeviceError> {
        let Self { column_count, rhs_width, .. } = self;
        let batch_count = self.batch_count();
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut draw_values = |len| Vec::from_iter((0..len).map(|_| rng.random_range(-1.0..1.0)));
        let product = matrix.matmul(&draw_values(column_count * rhs_width))?;
        let mut outputs = vec![("H · rhs".into(), product)];
        let middle_column = column_count / 2 / MATRIX_COLUMN_ALIGNMENT * MATRIX_COLUMN_ALIGNMENT;
        for (first_batch, first_column) in [(0, 0), (batch_count / 2, middle_column)] {
            let batches = first_batch..batch_count;
            let gram_size = column_count - first_column;
            let mut gram = draw_values(gram_size.pow(2));
            matrix.add_gram(batches.clone(), first_column..column_count, &mut gram)?;
            gram.chunks_mut(gram_size).enumerate().for_each(|(index, row)| row[..index].fill(0.0));
            let rhs = draw_values(batches.len() * MATRIX_BATCH_ROWS * rhs_width);
            let mut sum = draw_values(column_count * rhs_width);
            matrix.add_transposed_matmul(batches, &rhs, &mut sum)?;
            outputs.extend([("HᵀH".into(), gram), ("Hᵀ · rhs".into(), sum)]);
        }
        Ok(outputs)
    }
}

/// Whether `rounded` equals `values`, padded with zeros, within the bound of [`DesignMatrix`].
fn is_within_rounding_bound(
    values: &[f32],
    rounded: &[f32],
    column_count: usize,
    must_be_exact: bool,
) -> bool {
    let batch_len = MATRIX_BATCH_ROWS * column_count;
    let mut padded = values.to_vec();
    padded.resize(values.len().next_multiple_of(batch_len), 0.0);
    let is_column_close = |batch: &[f32], rounded: &[f32], column: usize| {
        let values = batch[column..].iter().step_by(column_count);
        let sum_of_squares: f32 = values.clone().map(|value| value * value).sum();
        let rms = (sum_of_squares / MATRIX_BATCH_ROWS as f32).sqrt();
        let max_magnitude = values.clone().fold(0f32, |max, value| max.max(value.abs()));
        let bound = if must_be_exact { 0.0 } else { (rms / 20.0).max(max_magnitude / 179.0) };
        let mut pairs = values.zip(rounded[column..].iter().step_by(column_count));
        pairs.all(|(value, rounded)| (value - rounded).abs() <= bound + 1e-30)
    };
    let mut batches = padded.chunks(batch_len).zip(rounded.chunks(batch_len));
    padded.len() == rounded.len()
        && batches.all(|(batch, rounded)| {
            (0..column_count).all(|column| is_column_close(batch, rounded, column))
        })
}
