//! The normal equations (HᵀH + penalty · W · diag(v)) · w = HᵀY, for centered H. A single block is
//! solved by Cholesky. With several, their factors precondition conjugate gradients.

use flcnn_runtime::{Result, SufficientStatistics};
use rayon::prelude::*;

use crate::block_cg;
use crate::linear_algebra::{Cholesky, sum_weighted_rows};
use crate::problem::Coefficients;
use crate::row_stream::RowStream;
use crate::standardization::regularize_variances;

pub struct NormalEquations<'a> {
    statistics: &'a SufficientStatistics,
    penalty: f64,
    /// W.
    total_weight: f64,
    /// Each feature's mean minus its center.
    offsets: Vec<f64>,
    means: Vec<f64>,
    /// The penalty's term on the diagonal.
    diagonal_terms: Vec<f64>,
    block_factors: Vec<Cholesky>,
}

impl<'a> NormalEquations<'a> {
    /// Centers, regularises and factorises `grams`, the diagonal blocks of the Gram matrix.
    pub fn new(
        statistics: &'a SufficientStatistics,
        grams: Vec<Vec<f32>>,
        penalty: f64,
        penalty_factors: &[f64],
    ) -> Result<Self> {
        let SufficientStatistics { center, class_totals, class_sums, .. } = statistics;
        let total_weight: f64 = class_totals.iter().sum();
        let get_mean = |row: &[f32]| row.iter().map(|&x| f64::from(x)).sum::<f64>() / total_weight;
        let offsets: Vec<_> = class_sums.chunks(class_totals.len()).map(get_mean).collect();
        let diagonal = grams.iter().flat_map(|gram| gram.iter().step_by(gram.len().isqrt() + 1));
        let variances = Vec::from_iter(diagonal.zip(&offsets).map(|(&square_sum, offset)| {
            (f64::from(square_sum) / total_weight - offset * offset).max(0.0)
        }));
        let means: Vec<_> =
            center.iter().zip(&offsets).map(|(&x, offset)| f64::from(x) + offset).collect();
        let mut diagonal_terms = regularize_variances(&variances, means.iter().copied());
        for (term, factor) in diagonal_terms.iter_mut().zip(penalty_factors) {
            *term *= factor * penalty * total_weight;
        }

        let mut block_factors = Vec::new();
        let mut start = 0;
        for mut gram in grams {
            let dimension = gram.len().isqrt();
            let offsets = &offsets[start..];
            gram.par_chunks_mut(dimension).enumerate().for_each(|(index, row)| {
                for (entry, offset) in row[index..].iter_mut().zip(&offsets[index..]) {
                    *entry -= (total_weight * offsets[index] * offset) as f32;
                }
                row[index] += diagonal_terms[start + index] as f32;
            });
            block_factors.push(Cholesky::new(gram)?);
            start += dimension;
        }
        Ok(Self {
            statistics,
            penalty,
            total_weight,
            offsets,
            means,
            diagonal_terms,
            block_factors,
        })
    }

    /// Returns the solution. With several blocks, each iteration makes a pass over `stream`.
    pub fn solve(&self, stream: &mut RowStream) -> Result<Coefficients> {
        let SufficientStatistics { class_totals, class_sums, .. } = self.statistics;
        let class_count = class_totals.len();
        let rhs = Vec::from_iter(class_sums.iter().enumerate().map(|(index, &sum)| {
            sum - (class_totals[index % class_count] * self.offsets[index / class_count]) as f32
        }));
        let weights = if self.block_factors.len() == 1 {
            self.solve_blocks(rhs)
        } else {
            block_cg::solve(
                rhs,
                class_count,
                stream.max_passes,
                &stream.ranks.clone(),
                |direction| self.multiply(direction, stream),
                |residual| self.solve_blocks(residual),
            )?
        };
        let mean_scores = sum_weighted_rows(&weights, class_count, self.means.iter().copied());
        let priors = class_totals.iter().map(|total| total / self.total_weight);
        let bias = priors.zip(mean_scores).map(|(prior, score)| (prior - score) as f32).collect();
        Ok(Coefficients { weights, bias, penalty: self.penalty })
    }

    /// Solves the block-diagonal system for `rhs`.
    fn solve_blocks(&self, mut rhs: Vec<f32>) -> Vec<f32> {
        let mut remaining = &mut rhs[..];
        for factor in &self.block_factors {
            let length = factor.dimension() * self.statistics.class_totals.len();
            factor.solve_in_place(remaining.split_off_mut(..length).expect("the blocks cover it"));
        }
        rhs
    }

    /// Returns the left-hand side of the equations for `weights`.
    fn multiply(&self, weights: &[f32], stream: &mut RowStream) -> Result<Vec<f32>> {
        let class_count = self.statistics.class_totals.len();
        let mut product = stream.multiply_by_gram(&self.statistics.center, weights)?;
        let offset_scores = sum_weighted_rows(weights, class_count, self.offsets.iter().copied());
        for (index, (product, &weight)) in product.iter_mut().zip(weights).enumerate() {
            let (feature, class) = (index / class_count, index % class_count);
            let centering = self.total_weight * self.offsets[feature] * offset_scores[class];
            *product += (self.diagonal_terms[feature] * f64::from(weight) - centering) as f32;
        }
        Ok(product)
    }
}
