//! Builds one stage, estimates its cost, and fits its weights on top of frozen units.
//!
//! Each algorithm implements [`StageSolver`]. The order of the stages and the selection of
//! the final model belong to the layers above.

mod backbone;
mod calibration;
mod context;
mod cost;
mod filters;
mod fit;
mod gradient;
#[cfg(test)]
mod gradient_check;
mod init;
mod least_squares;
pub mod memory;
mod noise_bands;
mod rng;
mod stage;
mod standardization;
mod timing;

use flcnn_data::Dataset;
use flcnn_model::Head;
use flcnn_runtime::Result;

use crate::events::Reporter;
use crate::recipe::Solver;
pub use backbone::FrozenBackboneSpec;
pub use calibration::{MAX_CALIBRATION_LOGITS, MIN_CALIBRATION_IMAGES, calibrate_and_score};
use context::{FitContext, SolverOutput};
use cost::CostModel;
pub use cost::{Cost, MemoryBudget};
pub use fit::{FitJob, FitReport};
pub use gradient::sample_first_epoch;
pub use least_squares::{
    FeatureMatrixReader, assign_coefficients, create_view_config, estimate_ridge_bytes,
};
pub use rng::RngFactory;
pub use stage::{Stage, validate_dataset};
pub use standardization::append_standardization;
pub use timing::{TimeBudget, measure_solve_macs_per_second};

/// An algorithm that fits the weights of a [`Stage`].
trait StageSolver {
    /// Fails with the reason if this solver cannot fit `stage` on top of `backbone` with `data`.
    fn validate(
        &self,
        stage: &Stage,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<(), String>;

    /// Estimates the cost of fitting the stage of `cost_model` on `image_count` training images.
    fn estimate_cost(&self, cost_model: &CostModel, image_count: usize) -> Cost;

    /// Fits the weights of `stage`. `previous_heads` are the heads of the previous stage. A solver
    /// that trains on a subset of `context.images` replaces that field with the subset.
    fn fit(
        &self,
        context: &mut FitContext,
        stage: &mut Stage,
        previous_heads: Vec<Head>,
        reporter: &mut Reporter,
    ) -> Result<SolverOutput>;
}

/// Returns the implementation that the recipe's `settings` select.
fn select_solver(settings: &Solver) -> &dyn StageSolver {
    match settings {
        Solver::Gradient(solver) => solver,
        Solver::LeastSquares(solver) => solver,
    }
}
