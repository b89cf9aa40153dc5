//! The solution methods, and their cost in multiply-accumulates (MACs) and memory.

use std::fmt;

use flcnn_compute::{Footprint, MATRIX_BATCH_ROWS};
use serde::{Deserialize, Serialize};

/// The batches per update of the Gram matrix, which amortises the pass over that matrix.
pub const BATCHES_PER_CHUNK: usize = 8;
/// The number of candidate penalties. Each is twice the previous one.
pub const PENALTY_COUNT: usize = 18;
/// The limits on the shorter and the longer dimension of the cross-validation subproblem.
const MAX_SUBPROBLEM_RANK: usize = 1024;
const MAX_SUBPROBLEM_LENGTH: usize = 8192;
const BLOCK_SIZES: [usize; 4] = [4096, 2048, 1024, 512];
/// About one second of MACs. An approximate method must save at least this much.
const MIN_SAVED_MACS: f64 = 1e11;

/// A method that solves a regression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RidgeMethod {
    /// Accumulates the features × features Gram matrix. Its memory is independent of the row count.
    Primal,
    /// `Primal` without quantization, which also returns the sufficient statistics.
    #[serde(rename = "kept")]
    ExactPrimal,
    /// Accumulates the rows × rows Gram matrix.
    Dual,
    /// Conjugate gradients, preconditioned by the diagonal blocks of the Gram matrix.
    Blocks {
        /// The features per block: a multiple of 32.
        #[serde(rename = "size")]
        block_size: usize,
        /// The maximum number of passes over the rows after the first.
        #[serde(rename = "passes")]
        max_passes: usize,
        /// Whether the rows stay in memory. Otherwise each pass reads them again.
        #[serde(rename = "cached")]
        is_cached: bool,
    },
}

/// The dimensions of a regression.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the field names are self-explanatory")]
pub struct ProblemSize {
    pub row_count: usize,
    pub feature_count: usize,
    pub class_count: usize,
}

/// Returns the row and column counts of the cross-validation subproblem.
pub fn compute_subproblem_shape(row_count: f64, feature_count: f64) -> [usize; 2] {
    let factor = (MAX_SUBPROBLEM_RANK as f64 / row_count.min(feature_count)).min(1.0);
    [row_count, feature_count].map(|n| ((n * factor).round() as usize).min(MAX_SUBPROBLEM_LENGTH))
}

impl ProblemSize {
    /// Returns the applicable methods, fastest first.
    pub fn rank_methods(self, footprint: Footprint, max_passes: usize) -> Vec<RidgeMethod> {
        let list_block_methods = |is_cached| {
            let block_sizes = BLOCK_SIZES.into_iter().filter(|&size| size < self.feature_count);
            block_sizes.map(move |block_size| RidgeMethod::Blocks {
                block_size,
                max_passes,
                is_cached,
            })
        };
        // `Blocks` is approximate, so it must be significantly faster to be preferred.
        let block_cost =
            RidgeMethod::Blocks { block_size: BLOCK_SIZES[0], max_passes, is_cached: true }
                .estimate_macs(self, footprint);
        let get_cost = |method: &RidgeMethod| match method {
            RidgeMethod::Blocks { .. } => 1.25 * block_cost + MIN_SAVED_MACS,
            _ => method.estimate_macs(self, footprint),
        };
        let mut methods = vec![RidgeMethod::Primal, RidgeMethod::Dual];
        methods.extend(list_block_methods(true));
        methods.sort_by(|a, b| get_cost(a).total_cmp(&get_cost(b)));
        methods.extend(list_block_methods(false));
        methods
    }

    /// Returns the f32 MACs of the penalty search: an eigendecomposition and each penalty's scores.
    pub fn estimate_penalty_search_macs(self) -> f64 {
        let [n, d] = compute_subproblem_shape(self.row_count as f64, self.feature_count as f64);
        let rank = n.min(d);
        let scoring_macs = PENALTY_COUNT * n * self.class_count.min(n);
        (rank * (rank * (2 * n.max(d) + 10 * rank) + scoring_macs)) as f64
    }

    fn estimate_penalty_search_bytes(self) -> f64 {
        let [n, d] = compute_subproblem_shape(self.row_count as f64, self.feature_count as f64);
        let rank = n.min(d);
        let n = (2 * n).min(self.row_count).min(MAX_SUBPROBLEM_LENGTH);
        4.0 * (2 * n * d + n * rank + 8 * rank * rank + 6 * n * self.class_count.min(n)) as f64
    }

    /// Returns the smallest penalty at which f32 rounding errors are negligible.
    pub(crate) fn get_min_penalty(self) -> f64 {
        1e-3f64.max(1e-4 * self.feature_count as f64 / self.row_count as f64)
    }
}

impl RidgeMethod {
    /// Returns the cost in f32 MACs, excluding the computation of the rows.
    pub fn estimate_macs(self, size: ProblemSize, footprint: Footprint) -> f64 {
        let [n, d] = [size.row_count as f64, size.feature_count as f64];
        let padded_class_count = size.class_count.next_multiple_of(16);
        let scoring = n * d * padded_class_count as f64;
        let quantized_cost = (footprint.bytes_per_matrix_value / 3.0).min(1.0);
        // Accumulating a Gram matrix of `order` from `depth` vectors, and factorising it.
        let factorize = |order: f64, depth: f64, mac_cost: f64| {
            order * order * (mac_cost * depth / 2.0 + order / 5.0)
        };
        let class_sums = n * d * padded_class_count.min(MATRIX_BATCH_ROWS) as f64;
        // The triangular solves take order² MACs per class. `factorize` covers the first 16 classes.
        let solve_count = size.class_count.saturating_sub(16) as f64;
        match self {
            Self::Primal => factorize(d, n, quantized_cost) + class_sums + d * d * solve_count,
            Self::ExactPrimal => factorize(d, n, 1.0) + class_sums + d * d * solve_count,
            Self::Dual => factorize(n, d, quantized_cost) + scoring + n * n * solve_count,
            Self::Blocks { block_size, max_passes, .. } => {
                d / block_size as f64 * factorize(block_size as f64, n, quantized_cost)
                    + max_passes as f64 * (2.5 * scoring + d * block_size as f64 * solve_count)
            }
        }
    }

    /// Returns an upper estimate of the peak host memory.
    pub fn estimate_bytes(self, size: ProblemSize, footprint: Footprint) -> f64 {
        let [n, d] = [size.row_count as f64, size.feature_count as f64];
        let class_count = size.class_count.next_multiple_of(16) as f64;
        let batch_size = MATRIX_BATCH_ROWS as f64;
        let value_bytes = footprint.bytes_per_matrix_value;
        let chunk_row_count = (BATCHES_PER_CHUNK as f64 * batch_size).min(n + batch_size);
        let to_host_bytes = |bytes: f64| (bytes - footprint.matrix_device_bytes).max(0.0);
        // Only conjugate gradients hold a score for each row and class.
        let is_blocks = matches!(self, Self::Blocks { .. });
        let score_count = if is_blocks { class_count } else { class_count.min(batch_size) };
        let estimate_rows = |row_count: f64, value_bytes: f64| {
            to_host_bytes(row_count * d * value_bytes) + 12.0 * row_count * score_count
        };
        let solver_bytes = match self {
            Self::Primal => 4.0 * d * d + estimate_rows(chunk_row_count, value_bytes),
            Self::ExactPrimal => 6.0 * d * d + estimate_rows(chunk_row_count, 4.1),
            Self::Dual => {
                4.0 * n * (n + d + 2.0 * class_count + batch_size)
                    + to_host_bytes(BATCHES_PER_CHUNK as f64 * batch_size * n * value_bytes)
            }
            Self::Blocks { block_size, is_cached, .. } => {
                let row_count = if is_cached { n + batch_size } else { chunk_row_count };
                4.0 * d * block_size as f64 + estimate_rows(row_count, value_bytes)
            }
        };
        solver_bytes.max(size.estimate_penalty_search_bytes())
            + 4.0 * d * (batch_size + 9.0 * class_count)
    }
}

impl fmt::Display for RidgeMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Primal | Self::ExactPrimal => "primal",
            Self::Dual => "dual",
            Self::Blocks { .. } => "blocks",
        })
    }
}
