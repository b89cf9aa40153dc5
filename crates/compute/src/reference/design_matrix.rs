//! The naive definition of a design matrix and its products.

use std::borrow::Cow;
use std::ops::Range;

use super::{to_f32, to_f64};
use crate::{DesignMatrix, DeviceError, MATRIX_BATCH_ROWS};

pub struct ReferenceMatrix {
    pub column_count: usize,
    pub batches: Vec<Vec<f64>>,
}

impl ReferenceMatrix {
    fn iter_rows(&self, batches: Range<usize>) -> impl Iterator<Item = &[f64]> {
        self.batches[batches].iter().flat_map(|batch| batch.chunks(self.column_count))
    }
}

impl DesignMatrix for ReferenceMatrix {
    fn push_batch(&mut self, rows: &[f32]) -> Result<(), DeviceError> {
        let mut batch = to_f64(rows);
        batch.resize(MATRIX_BATCH_ROWS * self.column_count, 0.0);
        self.batches.push(batch);
        Ok(())
    }

    fn export_batch(&self, batch_index: usize) -> Result<Cow<'_, [f32]>, DeviceError> {
        Ok(to_f32(&self.batches[batch_index]).into())
    }

    fn import_batch(
        &mut self,
        read_words: &dyn Fn(&mut [f32]) -> bool,
    ) -> Result<bool, DeviceError> {
        let mut rows = vec![0.0; MATRIX_BATCH_ROWS * self.column_count];
        if read_words(&mut rows) { self.push_batch(&rows).map(|()| true) } else { Ok(false) }
    }

    fn clear(&mut self) {
        self.batches.clear();
    }

    fn add_gram(
        &mut self,
        batches: Range<usize>,
        columns: Range<usize>,
        sum: &mut [f32],
    ) -> Result<(), DeviceError> {
        let mut gram = vec![0.0; sum.len()];
        for row in self.iter_rows(batches) {
            let row = &row[columns.clone()];
            for (gram_row, lhs) in gram.chunks_mut(row.len()).zip(row) {
                gram_row.iter_mut().zip(row).for_each(|(entry, rhs)| *entry += lhs * rhs);
            }
        }
        sum.iter_mut().zip(gram).for_each(|(sum, entry)| *sum += entry as f32);
        Ok(())
    }

    fn matmul(&mut self, rhs: &[f32]) -> Result<Vec<f32>, DeviceError> {
        let rhs_width = rhs.len() / self.column_count;
        let dot = |row: &[f64], column: usize| -> f64 {
            let pairs = row.iter().zip(rhs.chunks(rhs_width));
            pairs.map(|(value, rhs_row)| value * f64::from(rhs_row[column])).sum()
        };
        let rows = self.iter_rows(0..self.batches.len());
        Ok(rows.flat_map(|row| (0..rhs_width).map(move |column| dot(row, column) as f32)).collect())
    }

    fn add_transposed_matmul(
        &mut self,
        batches: Range<usize>,
        rhs: &[f32],
        sum: &mut [f32],
    ) -> Result<(), DeviceError> {
        let rhs_width = sum.len() / self.column_count;
        for (index, sum) in sum.iter_mut().enumerate() {
            let pairs = self.iter_rows(batches.clone()).zip(rhs.chunks(rhs_width));
            let products = pairs.map(|(row, rhs_row)| {
                row[index / rhs_width] * f64::from(rhs_row[index % rhs_width])
            });
            *sum += products.sum::<f64>() as f32;
        }
        Ok(())
    }
}
