//! Ridge regression of class labels on features that are streamed in batches. It has no knowledge
//! of networks.
//!
//! With row weights a that sum to W, it finds the weights w and the unpenalised bias that minimise
//!
//! ```text
//! Σ a · ‖one-hot label − x·w − bias‖²  +  penalty · W · Σⱼ vⱼ · ‖wⱼ‖²
//! ```
//!
//! vⱼ is the variance of feature j plus 1% of the mean variance. The penalty thus applies to
//! standardised features, and a nearly constant feature cannot get a large weight. If the features
//! form groups, vⱼ also includes a factor for the group.

mod block_cg;
mod calibration;
mod cross_validation;
mod dual;
mod feature_groups;
mod leave_one_out;
mod linear_algebra;
mod method;
mod primal;
mod problem;
mod row_stream;
mod solver;
mod standardization;
mod statistics;
#[cfg(test)]
mod tests;

pub use calibration::fit_inverse_temperature;
pub use linear_algebra::{compute_eigendecomposition, to_row_major};
pub use method::{ProblemSize, RidgeMethod};
pub use problem::{Coefficients, RidgeProblem, RowSource};
pub use solver::RidgeSolution;
