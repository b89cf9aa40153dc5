//! The dual form, for fewer rows than features: w = Hᵀ(HHᵀ + penalty · W)⁻¹Y, for standardised H.
//! Each rank reads its shard, and then holds all rows.

use faer::{MatMut, MatRef};
use flcnn_compute::{DesignMatrix, MATRIX_BATCH_ROWS};
use flcnn_runtime::Result;

use crate::linear_algebra::{Cholesky, sum_weighted_rows};
use crate::method::BATCHES_PER_CHUNK;
use crate::problem::{Coefficients, RidgeProblem, RowSource, gather_rows};
use crate::standardization::{center_targets, standardize_rows};

/// The fraction of the reported progress that is assigned to reading the rows.
const READ_PROGRESS: f64 = 0.6;

pub fn solve(
    problem: &RidgeProblem,
    source: &mut dyn RowSource,
    penalty: f64,
    penalty_factors: &[f64],
) -> Result<Coefficients> {
    let RidgeProblem { labels, class_weights, feature_count, .. } = *problem;
    let row_count = labels.len();
    let class_count = class_weights.len();
    let mut rows = read_all_rows(source, row_count, feature_count)?;
    let row_weights = Vec::from_iter(labels.iter().map(|&label| class_weights[label as usize]));
    let (means, scales) = standardize_rows(&mut rows, &row_weights, penalty_factors);

    let h = MatRef::from_row_major_slice(&rows, row_count, feature_count);
    let mut gram = vec![0.0; row_count * row_count];
    let checkpoints = source.checkpoints();
    let first_feature = checkpoints.load("dual", &mut [&mut gram])?.unwrap_or(0);
    for_each_transposed_chunk(problem, h, first_feature, |matrix, batch_count, end| {
        matrix.add_gram(0..batch_count, 0..row_count, &mut gram)?;
        checkpoints.save_if_due("dual", end == feature_count, &end, &[&gram])?;
        let progress = (1.0 - READ_PROGRESS) * end as f64 / feature_count as f64;
        source.report_progress(READ_PROGRESS + progress)
    })?;
    let diagonal_term = (penalty * row_weights.iter().sum::<f64>()) as f32;
    gram.iter_mut().step_by(row_count + 1).for_each(|entry| *entry += diagonal_term);

    let (priors, mut targets) = center_targets(labels, &row_weights, class_count);
    source.ranks().synchronize_errors(Cholesky::new(gram))?.solve_in_place(&mut targets);
    // The dual solution has large terms that cancel only under the quantized H, so use it again.
    let mut weights = Vec::new();
    for_each_transposed_chunk(problem, h, 0, |matrix, _, _| {
        weights.extend(matrix.matmul(&targets)?);
        Ok(())
    })?;
    weights.truncate(feature_count * class_count);
    for (row, scale) in weights.chunks_mut(class_count).zip(scales) {
        row.iter_mut().for_each(|weight| *weight *= scale);
    }
    let mean_scores = sum_weighted_rows(&weights, class_count, means.into_iter());
    let bias =
        priors.iter().zip(mean_scores).map(|(prior, score)| (prior - score) as f32).collect();
    Ok(Coefficients { weights, bias, penalty })
}

/// Returns all rows, from checkpoints where they exist.
fn read_all_rows(
    source: &mut dyn RowSource,
    row_count: usize,
    row_length: usize,
) -> Result<Vec<f32>> {
    let checkpoints = source.checkpoints();
    let batch_count = row_count.div_ceil(MATRIX_BATCH_ROWS);
    let mut rows = vec![0.0; row_count * row_length];
    let mut batches = Vec::from_iter(rows.chunks_mut(MATRIX_BATCH_ROWS * row_length));
    let mut unsaved_batches = Vec::new();
    for (index, row_indices) in Vec::from_iter(0..row_count).chunks(MATRIX_BATCH_ROWS).enumerate() {
        if !checkpoints.load_feature_batch(index, batches[index]) {
            gather_rows(source, row_indices, batches[index])?;
            unsaved_batches.push(index);
        }
        let end = row_indices[0] + row_indices.len();
        if checkpoints.is_due() || (end == row_count && checkpoints.contains("read")) {
            for index in unsaved_batches.drain(..) {
                checkpoints.save_feature_batch(index, batch_count, batches[index]);
            }
            checkpoints.save("read", &end, &[])?;
        }
        source.report_progress(READ_PROGRESS * end as f64 / row_count as f64)?;
    }
    Ok(rows)
}

/// Loads Hᵀ into a design matrix in chunks, from `first_feature` on. `process_chunk` receives the
/// matrix, its batch count, and the end of its feature range.
fn for_each_transposed_chunk(
    problem: &RidgeProblem,
    h: MatRef<f32>,
    first_feature: usize,
    mut process_chunk: impl FnMut(&mut dyn DesignMatrix, usize, usize) -> Result<()>,
) -> Result<()> {
    let (row_count, feature_count) = h.shape();
    let mut matrix = problem.device.create_design_matrix(row_count, BATCHES_PER_CHUNK, false)?;
    let mut batch = vec![0.0; MATRIX_BATCH_ROWS * row_count];
    let batch_starts = Vec::from_iter((first_feature..feature_count).step_by(MATRIX_BATCH_ROWS));
    for starts in batch_starts.chunks(BATCHES_PER_CHUNK) {
        matrix.clear();
        for &start in starts {
            let length = MATRIX_BATCH_ROWS.min(feature_count - start);
            let batch = &mut batch[..length * row_count];
            MatMut::from_column_major_slice_mut(batch, row_count, length)
                .copy_from(h.subcols(start, length));
            matrix.push_batch(batch)?;
        }
        let end = feature_count.min(starts[0] + starts.len() * MATRIX_BATCH_ROWS);
        process_chunk(&mut *matrix, starts.len(), end)?;
    }
    Ok(())
}
