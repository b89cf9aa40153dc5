//! Validates the ranges and combinations of a recipe's settings. Layers are validated later, when
//! their input shape is known.

use std::fmt::Debug;
use std::ops::RangeBounds;

use flcnn_runtime::Result;

use super::{
    Adam, Augment, ClassWeights, GradientSolver, KernelSource, LeastSquaresSolver, LossKind, Muon,
    Optimizer, Recipe, RidgeMethodKind, Sgd, Solver, UnitSpec,
};

pub(crate) const MAX_UNITS: usize = 100;
const MAX_CANDIDATES: usize = 32;

impl Recipe {
    /// Fails with `Error::Recipe` if a setting is out of range or conflicts with another.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_structure()
            .and_then(|()| validate_augment(&self.augment))
            .and_then(|()| validate_solver(&self.solver))
            .and_then(|()| self.fine_tune.iter().try_for_each(validate_gradient_solver))
            .map_err(|reason| self.create_error(reason))?;
        self.units.iter().zip(1..).try_for_each(|(unit, number)| {
            self.validate_unit(unit)
                .map_err(|reason| self.create_error(format!("unit {number}: {reason}")))
        })
    }

    fn validate_structure(&self) -> Result<(), String> {
        validate_range("the unit count", self.units.len(), 1..=MAX_UNITS, "from 1 to 100")?;
        validate_range("the length of `from`", self.from.len(), ..=MAX_UNITS, "at most 100")?;
        let last_unit = &self.units[self.units.len() - 1];
        let ends_in_growth = self.grow && !last_unit.layers.is_empty();
        let reason = if last_unit.data.is_some() {
            "the last unit trains on the primary dataset, so it cannot set `data`"
        } else if self.grow && self.widths().count() == 0 {
            "`grow` requires a unit with layers"
        } else if self.keeps_statistics() && (self.fine_tune.is_some() || ends_in_growth) {
            "the stage with `keep_sums` must be the last: disable fine-tuning, and follow growth \
             with a unit that has only a head"
        } else if self.keeps_statistics() && self.keep_best {
            "the stage with `keep_sums` must produce the final model: remove `keep_best`"
        } else {
            return Ok(());
        };
        Err(reason.into())
    }

    fn validate_unit(&self, unit: &UnitSpec) -> Result<(), String> {
        let candidate_count = unit.candidates.len();
        validate_range("the candidate count", candidate_count, ..=MAX_CANDIDATES, "at most 32")?;
        unit.augment.iter().try_for_each(validate_augment)?;
        (0..candidate_count.max(1)).try_for_each(|index| {
            validate_solver(self.get_solver(&unit.apply_candidate(index, &self.solver)?))
        })
    }
}

fn validate_augment(augment: &Augment) -> Result<(), String> {
    validate_range("shift", augment.shift, 0.0..=0.5, "from 0 to 0.5")?;
    validate_range("cutout", augment.cutout, 0.0..=0.75, "from 0 to 0.75")
}

fn validate_solver(solver: &Solver) -> Result<(), String> {
    match solver {
        Solver::Gradient(solver) => validate_gradient_solver(solver),
        Solver::LeastSquares(solver) => validate_least_squares_solver(solver),
    }
}

fn validate_class_weights(class_weights: &ClassWeights) -> Result<(), String> {
    let ClassWeights::Named(weights) = class_weights else { return Ok(()) };
    weights.values().try_for_each(|&weight| {
        validate_range("a class weight", weight, 1e-6..=1e6, "from 0.000001 to 1000000")
    })
}

fn validate_gradient_solver(solver: &GradientSolver) -> Result<(), String> {
    validate_class_weights(&solver.class_weights)?;
    if solver.loss == LossKind::Hinge && solver.label_smoothing != 0.0 {
        return Err("the hinge loss supports no label_smoothing; remove that key".into());
    }
    let validate_fraction = |key, value| validate_range(key, value, 0.0..1.0, "from 0 to below 1");
    let validate_non_negative = |key, value| validate_range(key, value, 0.0..=1e30, "0 or more");
    let validate_positive = |key, value| validate_range(key, value, 1e-30..=1e30, "above 0");
    validate_range("epochs", solver.epochs, 0.0..=1e5, "from 0 to 100000")?;
    validate_range("batch_size", solver.batch_size, 1..=65_536, "from 1 to 65536")?;
    validate_fraction("warmup", solver.warmup)?;
    validate_fraction("label_smoothing", solver.label_smoothing)?;
    validate_positive("lr", solver.optimizer.lr())?;
    let weight_decay = match solver.optimizer {
        Optimizer::Adam(Adam { betas, epsilon, weight_decay, .. }) => {
            betas.into_iter().try_for_each(|beta| validate_fraction("betas", beta))?;
            validate_positive("epsilon", epsilon)?;
            weight_decay
        }
        Optimizer::Sgd(Sgd { momentum, weight_decay, .. }) => {
            validate_fraction("momentum", momentum)?;
            weight_decay
        }
        Optimizer::Muon(Muon { momentum, iterations, dense_lr, bias_lr, weight_decay, .. }) => {
            validate_fraction("momentum", momentum)?;
            validate_range("iterations", iterations, 1..=20, "from 1 to 20")?;
            validate_non_negative("dense_lr", dense_lr)?;
            validate_non_negative("bias_lr", bias_lr)?;
            weight_decay
        }
    };
    validate_non_negative("weight_decay", weight_decay)
}

fn validate_least_squares_solver(solver: &LeastSquaresSolver) -> Result<(), String> {
    validate_class_weights(&solver.class_weights)?;
    validate_range("penalty", solver.penalty.unwrap_or(1.0), 1e-3..=1e6, "from 0.001 to 1000000")?;
    validate_range("passes", solver.passes, 1..=1000, "from 1 to 1000")?;
    validate_range("images", solver.images.unwrap_or(2), 2.., "2 or more")?;
    validate_range("copies", solver.copies, 1..=100, "from 1 to 100")?;
    if solver.keep_sums && solver.form.is_some_and(|method| method != RidgeMethodKind::Primal) {
        return Err("only the primal form supports `keep_sums`".into());
    }
    Ok(())
}

pub(super) fn validate_kernel_source(source: KernelSource) -> Result<(), String> {
    let whitening = match source {
        KernelSource::Random { .. } => return Ok(()),
        KernelSource::Principal { whitening } | KernelSource::Head { whitening, .. } => whitening,
        KernelSource::Clusters { whitening, rounds, threshold } => {
            validate_range("rounds", rounds, 0..=100, "at most 100")?;
            validate_range("threshold", threshold, -10.0..=10.0, "from -10 to 10")?;
            whitening
        }
    };
    validate_range("whitening", whitening, 1e-5..=1e5, "from 0.00001 to 100000")
}

/// Fails unless `range` contains `value`. The message names `key` and quotes `range_text`.
fn validate_range<T: PartialOrd + Debug>(
    key: &str,
    value: T,
    range: impl RangeBounds<T>,
    range_text: &str,
) -> Result<(), String> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(format!("{key} must be {range_text}, not {value:?}"))
}
