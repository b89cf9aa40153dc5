//! Passes over the rows. Each row is centered, scaled by the square root of its weight, and pushed
//! to a device's design matrix, which holds one chunk or all rows. Each rank processes its shard,
//! and the sums are all-reduced.

use std::collections::BTreeSet;
use std::ops::Range;

use flcnn_compute::{DesignMatrix, MATRIX_BATCH_ROWS};
use flcnn_runtime::{Ranks, Result, SufficientStatistics};
use rayon::prelude::*;

use crate::method::{BATCHES_PER_CHUNK, RidgeMethod};
use crate::problem::{RidgeProblem, RowSource};

/// The all-reduce interval. It is a count and not a duration, so that runs are reproducible.
const CHUNKS_PER_ALL_REDUCE: usize = 8;
/// The fraction of the reported progress that is assigned to the first pass if rows are cached.
const FIRST_PASS_PROGRESS: f64 = 0.8;

pub struct RowStream<'a> {
    problem: &'a RidgeProblem<'a>,
    source: &'a mut dyn RowSource,
    pub ranks: Ranks,
    /// The indices of the rows in this rank's shard.
    local_rows: Vec<usize>,
    max_shard_length: usize,
    matrix: Box<dyn DesignMatrix>,
    /// The cached batches that no checkpoint contains.
    unsaved_batches: Vec<usize>,
    block_size: usize,
    /// The maximum number of passes after the first.
    pub max_passes: usize,
    pass_index: usize,
    is_cached: bool,
}

impl<'a> RowStream<'a> {
    pub fn new(
        problem: &'a RidgeProblem,
        source: &'a mut dyn RowSource,
        method: RidgeMethod,
    ) -> Result<Self> {
        let RidgeProblem { device, feature_count, labels, .. } = *problem;
        let (block_size, max_passes, is_cached) = match method {
            RidgeMethod::Blocks { block_size, max_passes, is_cached } => {
                (block_size, max_passes, is_cached)
            }
            _ => (feature_count, 0, false),
        };
        let ranks = source.ranks();
        let local_rows: Vec<_> = (0..labels.len())
            .filter(|&row| ranks.owns_image(source.get_image_index(row)))
            .collect();
        let max_shard_length = ranks.all_gather(local_rows.len()).into_iter().fold(0, usize::max);
        let batch_count = max_shard_length.div_ceil(MATRIX_BATCH_ROWS);
        let capacity = if is_cached { batch_count } else { batch_count.min(BATCHES_PER_CHUNK) };
        let is_exact = method == RidgeMethod::ExactPrimal;
        Ok(Self {
            problem,
            source,
            ranks,
            local_rows,
            max_shard_length,
            matrix: device.create_design_matrix(feature_count, capacity, is_exact)?,
            unsaved_batches: Vec::new(),
            block_size,
            max_passes,
            pass_index: 0,
            is_cached,
        })
    }

    /// Makes the first pass, which adds all rows to `statistics`. Returns the diagonal blocks of the
    /// Gram matrix. With a single block, accumulation may start from `initial_gram`.
    pub fn accumulate_statistics(
        &mut self,
        statistics: &mut SufficientStatistics,
        initial_gram: Option<Vec<f32>>,
    ) -> Result<Vec<Vec<f32>>> {
        let RidgeProblem { labels, class_weights, feature_count, .. } = *self.problem;
        let block_size = self.block_size;
        let starts = (0..feature_count).step_by(block_size);
        let blocks = starts.map(|start| start..feature_count.min(start + block_size));
        let mut grams: Vec<_> = match initial_gram {
            Some(gram) => vec![gram],
            None => blocks.clone().map(|columns| vec![0.0; columns.len().pow(2)]).collect(),
        };
        let SufficientStatistics { center, class_totals, class_sums, .. } = statistics;
        for &label in labels {
            class_totals[label as usize] += class_weights[label as usize];
        }
        let mut sums =
            Vec::from_iter([class_sums].into_iter().chain(&mut grams).map(Vec::as_mut_slice));
        let progress = 0.0..self.get_progress_after(0);
        self.run_pass(center, progress, &mut sums, |matrix, batches, rows, sums| {
            let row_labels = Vec::from_iter(rows.iter().map(|&row| labels[row] as usize));
            add_class_sums(matrix, batches.clone(), &row_labels, class_weights, sums[0])?;
            for (columns, gram) in blocks.clone().zip(&mut sums[1..]) {
                matrix.add_gram(batches.clone(), columns, gram)?;
            }
            Ok(())
        })?;
        Ok(grams)
    }

    /// Makes a further pass, and returns HᵀH · `rhs`.
    pub fn multiply_by_gram(&mut self, center: &[f32], rhs: &[f32]) -> Result<Vec<f32>> {
        let progress =
            self.get_progress_after(self.pass_index)..self.get_progress_after(self.pass_index + 1);
        let mut product = vec![0.0; rhs.len()];
        self.pass_index += 1;
        self.run_pass(center, progress, &mut [&mut product], |matrix, batches, _, sums| {
            let scores = matrix.matmul(rhs)?;
            Ok(matrix.add_transposed_matmul(batches, &scores, sums[0])?)
        })?;
        Ok(product)
    }

    /// Returns the completed fraction of the fit after pass `pass_index`.
    fn get_progress_after(&self, pass_index: usize) -> f64 {
        let first =
            if self.is_cached { FIRST_PASS_PROGRESS } else { 1.0 / (self.max_passes + 1) as f64 };
        first + (1.0 - first) * pass_index as f64 / self.max_passes.max(1) as f64
    }

    /// Calls `accumulate` with the matrix, the batch range and row indices of each chunk, and `sums`.
    /// It skips the chunks that a checkpoint already includes.
    fn run_pass(
        &mut self,
        center: &[f32],
        progress: Range<f64>,
        sums: &mut [&mut [f32]],
        mut accumulate: impl FnMut(
            &mut dyn DesignMatrix,
            Range<usize>,
            &[usize],
            &mut [&mut [f32]],
        ) -> Result<()>,
    ) -> Result<()> {
        let row_count = self.max_shard_length;
        let checkpoints = self.source.checkpoints();
        let ranks = self.ranks.clone();
        // The shards depend on the world size.
        let checkpoint_key = match ranks.world_size() {
            1 => format!("pass-{}", self.pass_index),
            world_size => format!("pass-{}-of-{world_size}-ranks", self.pass_index),
        };
        let restored_row_count = checkpoints.load(&checkpoint_key, sums)?.unwrap_or(0);
        let is_loaded = self.is_cached && self.pass_index > 0;
        let chunk_length =
            if is_loaded { row_count } else { BATCHES_PER_CHUNK * MATRIX_BATCH_ROWS };
        let mut batch_buffer = vec![0.0; MATRIX_BATCH_ROWS * self.problem.feature_count];
        // Whether every rank holds the global sums, which the next all-reduce must count once.
        let mut is_reduced = true;
        for start in (0..row_count).step_by(chunk_length) {
            let end = row_count.min(start + chunk_length);
            let is_new = end > restored_row_count;
            let local_range = start.min(self.local_rows.len())..end.min(self.local_rows.len());
            if !self.is_cached {
                self.matrix.clear();
            }
            if !is_loaded && (is_new || self.is_cached) {
                let result = self.load_rows(&local_range, center, &progress, &mut batch_buffer);
                ranks.synchronize_errors(result)?;
            }
            if !is_new {
                continue;
            }
            if is_reduced && !ranks.is_root() {
                sums.iter_mut().for_each(|sum| sum.fill(0.0));
            }
            if !local_range.is_empty() {
                let first = if self.is_cached { start / MATRIX_BATCH_ROWS } else { 0 };
                let batches = first..first + local_range.len().div_ceil(MATRIX_BATCH_ROWS);
                accumulate(&mut *self.matrix, batches, &self.local_rows[local_range], sums)?;
            }
            let is_last = end == row_count;
            is_reduced = ranks.is_single_process()
                || is_last
                || (end / chunk_length).is_multiple_of(CHUNKS_PER_ALL_REDUCE);
            if !is_reduced {
                continue;
            }
            // A pass that ends before its first checkpoint is due saves no rows.
            if checkpoints.is_due() || (is_last && checkpoints.contains(&checkpoint_key)) {
                let batch_count = row_count.div_ceil(MATRIX_BATCH_ROWS);
                for index in self.unsaved_batches.drain(..) {
                    let words = self.matrix.export_batch(index)?;
                    checkpoints.save_feature_batch(index, batch_count, &words);
                }
            }
            sums.iter_mut().for_each(|sum| ranks.all_reduce_sum(sum));
            let sums = Vec::from_iter(sums.iter().map(|sum| &**sum));
            checkpoints.save_if_due(&checkpoint_key, is_last, &end, &sums)?;
        }
        self.unsaved_batches.clear();
        self.source.report_progress(progress.end)
    }

    /// Pushes `local_range` of this rank's rows to the matrix, from checkpoints where they exist.
    fn load_rows(
        &mut self,
        local_range: &Range<usize>,
        center: &[f32],
        progress: &Range<f64>,
        batch_buffer: &mut [f32],
    ) -> Result<()> {
        let RidgeProblem { labels, class_weights, feature_count, .. } = *self.problem;
        let checkpoints = self.source.checkpoints();
        for start in local_range.clone().step_by(MATRIX_BATCH_ROWS) {
            let batch_index = start / MATRIX_BATCH_ROWS;
            let end = local_range.end.min(start + MATRIX_BATCH_ROWS);
            let load_words = |words: &mut [f32]| checkpoints.load_feature_batch(batch_index, words);
            if !(self.is_cached && self.matrix.import_batch(&load_words)?) {
                let rows = &self.local_rows[start..end];
                let batch = &mut batch_buffer[..rows.len() * feature_count];
                self.source.read_rows(rows, batch)?;
                batch.par_chunks_mut(feature_count).zip(rows).for_each(|(values, &row)| {
                    let scale = class_weights[labels[row] as usize].sqrt() as f32;
                    values
                        .iter_mut()
                        .zip(center)
                        .for_each(|(x, center)| *x = (*x - center) * scale);
                });
                self.matrix.push_batch(batch)?;
                self.unsaved_batches.extend(self.is_cached.then_some(batch_index));
            }
            let fraction = end as f64 / self.max_shard_length as f64;
            self.source
                .report_progress(progress.start + fraction * (progress.end - progress.start))?;
        }
        Ok(())
    }
}

/// Adds Hᵀ · Y to `class_sums` (features × classes), where H is the `batches` of `matrix` and Y holds
/// the square root of the class weight at each of the `labels`.
///
/// A batch has at most [`MATRIX_BATCH_ROWS`] distinct classes. With more classes than that, each batch is
/// multiplied only with the columns of its classes, so the cost per row is bounded.
fn add_class_sums(
    matrix: &mut dyn DesignMatrix,
    batches: Range<usize>,
    labels: &[usize],
    class_weights: &[f64],
    class_sums: &mut [f32],
) -> Result<()> {
    let class_count = class_weights.len();
    // `classes` is sorted, and gives the class of each column.
    let encode_labels = |labels: &[usize], classes: &[usize]| {
        let mut targets =
            vec![0.0; labels.len().next_multiple_of(MATRIX_BATCH_ROWS) * classes.len()];
        for (target, &label) in targets.chunks_mut(classes.len()).zip(labels) {
            target[classes.partition_point(|&class| class < label)] =
                class_weights[label].sqrt() as f32;
        }
        targets
    };
    if class_count <= MATRIX_BATCH_ROWS {
        let targets = encode_labels(labels, &Vec::from_iter(0..class_count));
        return Ok(matrix.add_transposed_matmul(batches, &targets, class_sums)?);
    }
    for (batch, labels) in batches.zip(labels.chunks(MATRIX_BATCH_ROWS)) {
        let classes = Vec::from_iter(BTreeSet::from_iter(labels.iter().copied()));
        let mut batch_sums = vec![0.0; class_sums.len() / class_count * classes.len()];
        let targets = encode_labels(labels, &classes);
        matrix.add_transposed_matmul(batch..batch + 1, &targets, &mut batch_sums)?;
        for (sums, terms) in
            class_sums.chunks_mut(class_count).zip(batch_sums.chunks(classes.len()))
        {
            classes.iter().zip(terms).for_each(|(&class, term)| sums[class] += term);
        }
    }
    Ok(())
}
