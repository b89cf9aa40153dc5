//! The choice of solver, and the settings of the gradient solver.

use std::f64::consts::PI;
use std::fmt;

use flcnn_compute::Loss;
use serde::{Deserialize, Serialize};

use super::{Adam, ClassWeights, LeastSquaresSolver, Optimizer};

/// The algorithm that fits the units and the head of a stage, with its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Solver {
    /// Backpropagation within the stage.
    Gradient(GradientSolver),
    /// Random or closed-form kernels, with a ridge regression head.
    LeastSquares(LeastSquaresSolver),
}

impl Solver {
    pub(crate) fn as_gradient(&self) -> Option<&GradientSolver> {
        if let Self::Gradient(solver) = self { Some(solver) } else { None }
    }

    pub(crate) fn as_gradient_mut(&mut self) -> Option<&mut GradientSolver> {
        if let Self::Gradient(solver) = self { Some(solver) } else { None }
    }

    pub(crate) fn as_least_squares(&self) -> Option<&LeastSquaresSolver> {
        if let Self::LeastSquares(solver) = self { Some(solver) } else { None }
    }

    pub(crate) fn as_least_squares_mut(&mut self) -> Option<&mut LeastSquaresSolver> {
        if let Self::LeastSquares(solver) = self { Some(solver) } else { None }
    }

    /// Returns whether the solver trains on augmented images. Least squares with one view does not.
    pub(crate) fn uses_augmentation(&self) -> bool {
        self.as_least_squares().is_none_or(|solver| solver.copies != 1)
    }

    /// Returns whether the stage keeps the heads of the previous stage.
    pub(crate) fn joins_heads(&self) -> bool {
        self.as_least_squares().is_some_and(|solver| solver.join)
    }

    /// Returns how many of `available_count` training images the solver uses.
    pub(crate) fn limit_image_count(&self, available_count: usize) -> usize {
        let max_count = self.as_least_squares().and_then(|solver| solver.images);
        available_count.min(max_count.unwrap_or(usize::MAX))
    }

    pub(crate) fn class_weights(&self) -> &ClassWeights {
        match self {
            Self::Gradient(solver) => &solver.class_weights,
            Self::LeastSquares(solver) => &solver.class_weights,
        }
    }
}

/// The settings of gradient descent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GradientSolver {
    /// The number of epochs, which may be fractional. With 0, the initial weights are kept.
    pub epochs: f64,
    /// The maximum number of images per step.
    pub batch_size: usize,
    /// The learning rate schedule.
    pub schedule: Schedule,
    /// The fraction of the steps over which the learning rate rises linearly from zero.
    pub warmup: f64,
    /// The loss function.
    pub loss: LossKind,
    /// The fraction of each target's probability mass that is spread over all classes.
    pub label_smoothing: f64,
    /// The sampling weight of each class.
    pub class_weights: ClassWeights,
    /// The weight initialization.
    pub init: Init,
    /// Whether to initialize from the previous stage's head, for the leading layers that match.
    pub warm_start: bool,
    /// The optimizer.
    pub optimizer: Optimizer,
}

impl Default for GradientSolver {
    fn default() -> Self {
        Self {
            epochs: 10.0,
            batch_size: 128,
            schedule: Schedule::Linear,
            warmup: 0.0,
            loss: LossKind::CrossEntropy,
            label_smoothing: 0.0,
            class_weights: ClassWeights::default(),
            init: Init::Uniform,
            warm_start: false,
            optimizer: Optimizer::Adam(Adam::default()),
        }
    }
}

/// A loss function.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossKind {
    /// Softmax cross-entropy.
    CrossEntropy,
    /// The hinge loss of a support vector machine.
    Hinge,
}

/// The learning rate schedule of a stage, after the warmup.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// No decay.
    Constant,
    /// Linear decay to zero.
    Linear,
    /// Cosine decay to zero.
    Cosine,
}

/// The initialization of convolutions and dense layers. Biases start at 0, and scales at 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Init {
    /// Uniform within ±1/√fan_in, as in PyTorch.
    Uniform,
    /// Uniform within ±√(6 / (fan_in + fan_out)), as in Keras.
    Glorot,
    /// Like `Uniform`, but the first filters of a convolution are identity (Dirac) filters.
    Identity,
}

impl GradientSolver {
    /// Returns the learning rate multiplier at the zero-based `step_index` of `step_count` steps.
    pub fn compute_lr_factor(&self, step_index: usize, step_count: usize) -> f64 {
        let step_index = step_index as f64;
        let warmup_steps = (self.warmup * step_count as f64).floor();
        if step_index < warmup_steps {
            return (step_index + 1.0) / (warmup_steps + 1.0);
        }
        let decay_fraction = (step_index - warmup_steps) / (step_count as f64 - warmup_steps);
        match self.schedule {
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - decay_fraction,
            Schedule::Cosine => (1.0 + (PI * decay_fraction).cos()) / 2.0,
        }
    }

    pub(crate) fn build_loss(&self) -> Loss {
        match self.loss {
            LossKind::CrossEntropy => Loss::CrossEntropy { smoothing: self.label_smoothing as f32 },
            LossKind::Hinge => Loss::Hinge,
        }
    }
}

impl fmt::Display for Solver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Gradient(GradientSolver { optimizer, epochs, .. }) = self else {
            return f.pad("least squares");
        };
        write!(f, "{}, {epochs} epoch{}", optimizer.name(), if *epochs == 1.0 { "" } else { "s" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn learning_rate_warms_up_and_then_decays() {
        let compute_percentages = |schedule, warmup| {
            let solver = GradientSolver { schedule, warmup, ..GradientSolver::default() };
            [0, 1, 2, 3].map(|step_index| (solver.compute_lr_factor(step_index, 4) * 100.0).round())
        };
        assert_eq!(compute_percentages(Schedule::Constant, 0.0), [100.0; 4]);
        assert_eq!(compute_percentages(Schedule::Linear, 0.0), [100.0, 75.0, 50.0, 25.0]);
        assert_eq!(compute_percentages(Schedule::Cosine, 0.0), [100.0, 85.0, 50.0, 15.0]);
        assert_eq!(compute_percentages(Schedule::Linear, 0.5), [33.0, 67.0, 100.0, 50.0]);
    }
}
