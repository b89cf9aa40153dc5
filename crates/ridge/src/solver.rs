//! Solves a regression with a given method, or updates an earlier solution.

use flcnn_runtime::{Error, Result, SufficientStatistics};

use crate::cross_validation::{RegularizationSearch, search_penalty};
use crate::method::RidgeMethod;
use crate::primal::NormalEquations;
use crate::problem::{Coefficients, RidgeProblem, RowSource};
use crate::row_stream::RowStream;
use crate::{dual, statistics};

/// The result of [`RidgeProblem::fit`].
pub struct RidgeSolution {
    /// The fitted classifier.
    pub coefficients: Coefficients,
    /// The penalty factor of each group of features.
    pub group_factors: Vec<f32>,
    /// The factor that calibrates the leave-one-out scores.
    pub inverse_temperature: f64,
    /// The input of [`RidgeProblem::update`], if the method is [`RidgeMethod::ExactPrimal`].
    pub statistics: Option<SufficientStatistics>,
}

impl RidgeProblem<'_> {
    /// Fits the rows of `source` with `method`.
    pub fn fit(&self, source: &mut dyn RowSource, method: RidgeMethod) -> Result<RidgeSolution> {
        let RegularizationSearch { center, penalty, group_factors, inverse_temperature } =
            search_penalty(self, source)?;
        let feature_factors = self.expand_factors(&group_factors);
        let mut statistics = statistics::create_empty(center, self.class_weights.len());
        let ranks = source.ranks();
        let (mut coefficients, statistics) = match method {
            RidgeMethod::Dual => (dual::solve(self, source, penalty, &feature_factors)?, None),
            RidgeMethod::ExactPrimal => {
                let problem = Self { penalty: Some(penalty), ..*self };
                let (coefficients, statistics) =
                    problem.update(source, statistics, &group_factors)?;
                (coefficients, Some(statistics))
            }
            RidgeMethod::Primal | RidgeMethod::Blocks { .. } => {
                let mut stream = RowStream::new(self, source, method)?;
                let grams = stream.accumulate_statistics(&mut statistics, None)?;
                let equations = NormalEquations::new(&statistics, grams, penalty, &feature_factors);
                (ranks.synchronize_errors(equations)?.solve(&mut stream)?, None)
            }
        };
        ranks.broadcast_slice(&mut coefficients.weights);
        ranks.broadcast_slice(&mut coefficients.bias);
        Ok(RidgeSolution { coefficients, group_factors, inverse_temperature, statistics })
    }

    /// Adds the rows of `source` to `statistics`, and solves for all rows. New classes must have the
    /// highest indices, and `penalty` must be set. `group_factors` are those of the first fit.
    pub fn update(
        &self,
        source: &mut dyn RowSource,
        mut statistics: SufficientStatistics,
        group_factors: &[f32],
    ) -> Result<(Coefficients, SufficientStatistics)> {
        let penalty =
            self.penalty.ok_or(Error::InvalidInput("an update needs a penalty".into()))?;
        statistics::extend_classes(&mut statistics, self.class_weights.len());
        let mut stream = RowStream::new(self, source, RidgeMethod::ExactPrimal)?;
        let initial_gram = statistics::unpack_gram(&mut statistics);
        let grams = stream.accumulate_statistics(&mut statistics, initial_gram)?;
        statistics::pack_gram(&mut statistics, &grams[0]);
        let equations =
            NormalEquations::new(&statistics, grams, penalty, &self.expand_factors(group_factors));
        Ok((stream.ranks.synchronize_errors(equations)?.solve(&mut stream)?, statistics))
    }
}
