//! Applies a user's options on top of a recipe.

use flcnn_runtime::Result;

use super::{Adam, GradientSolver, LayerSpec, Mirror, Optimizer, Pair, Recipe, Schedule, Solver};

/// The default fine-tuning learning rate, as a fraction of the last stage's learning rate.
const FINE_TUNING_LR_FACTOR: f64 = 0.3;
/// A least-squares head fits its training images almost exactly, so fine-tuning needs translated
/// images to get a gradient signal.
const FINE_TUNING_SHIFT: f64 = 0.125;

/// Settings that replace the corresponding settings of a recipe, in all its units.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Pretrained frozen units, in the syntax of [`Recipe::from`]. They replace the same number of
    /// leading units of the recipe. If no unit remains, only the last head is fitted.
    pub from: Option<String>,
    /// The number of epochs per stage.
    pub epochs: Option<f64>,
    /// The maximum number of images per step.
    pub batch_size: Option<usize>,
    /// Replaces each optimizer that has a different name. Its learning rates are replaced too,
    /// because they do not transfer between optimizers.
    pub optimizer: Option<Optimizer>,
    /// The learning rate.
    pub lr: Option<f64>,
    /// The width of each unit that has layers. Setting it disables [`Recipe::elastic`].
    pub widths: Option<Vec<usize>>,
    /// The input height and width.
    pub img_size: Option<[usize; 2]>,
    /// Whether training images are flipped horizontally. Least squares then uses at least two
    /// views.
    pub mirror: Option<Mirror>,
    /// Whether the last stage stores its sufficient statistics for updates. That stage must use
    /// least squares.
    pub keep_sums: bool,
    /// Enables [`Recipe::grow`].
    pub grow: bool,
    /// The epochs of [`Recipe::fine_tune`], or 0 to disable fine-tuning. If the recipe has no
    /// fine-tuning settings, they are derived from its solvers.
    pub fine_tune: Option<usize>,
}

impl Overrides {
    /// Returns whether any setting of the gradient solver is overridden.
    pub(crate) fn has_gradient_settings(&self) -> bool {
        self.epochs.is_some() || self.has_step_settings()
    }

    /// Returns whether any setting is overridden that applies to fine-tuning too.
    fn has_step_settings(&self) -> bool {
        self.batch_size.is_some() || self.optimizer.is_some() || self.lr.is_some()
    }

    fn apply_to_optimizer(&self, optimizer: &mut Optimizer) {
        let replacement = self.optimizer.filter(|requested| requested.name() != optimizer.name());
        *optimizer = replacement.unwrap_or(*optimizer);
        self.lr.inspect(|&lr| optimizer.set_lr(lr));
    }
}

impl Recipe {
    /// Applies `overrides`, and validates the result. `count_units` returns the number of units
    /// that an entry of [`Recipe::from`] contributes.
    pub(crate) fn apply_overrides(
        &mut self,
        overrides: &Overrides,
        count_units: impl Fn(&str) -> Result<usize>,
    ) -> Result<()> {
        if let Some(widths) = &overrides.widths {
            self.set_widths(widths)?;
        }
        self.grow |= overrides.grow;
        if let Some(spec) = &overrides.from {
            let previous_count: usize =
                self.from.iter().map(|spec| count_units(spec)).sum::<Result<_>>()?;
            self.remove_leading_units(count_units(spec)?.saturating_sub(previous_count));
            self.from = vec![spec.clone()];
            // The pretrained model now determines the input size.
            self.img_size = None;
        }
        self.img_size = overrides.img_size.map(Pair::PerAxis).or(self.img_size);
        if let Some(mirror) = overrides.mirror {
            self.set_mirror(mirror);
        }
        if overrides.keep_sums {
            self.enable_keep_sums()?;
        }
        if overrides.lr.is_some() {
            self.update_candidates(|candidate| candidate.lr = None);
        }
        self.apply_gradient_settings(overrides)?;
        self.validate()
    }

    fn set_widths(&mut self, widths: &[usize]) -> Result<()> {
        let unit_count = self.widths().count();
        if widths.len() != unit_count {
            return Err(self.create_error(format!(
                "the recipe has {unit_count} units, but {} widths were given",
                widths.len()
            )));
        }
        let units = self.units.iter_mut().filter(|unit| !unit.layers.is_empty());
        units.zip(widths).for_each(|(unit, &width)| unit.width = width);
        self.update_candidates(|candidate| candidate.width = None);
        self.elastic = false;
        Ok(())
    }

    /// Removes the first `unit_count` units that have layers. The last unit keeps its head.
    fn remove_leading_units(&mut self, mut unit_count: usize) {
        while unit_count > 0 && self.units.len() > 1 {
            unit_count -= usize::from(!self.units.remove(0).layers.is_empty());
        }
        if let ([last_unit], 1..) = (&mut self.units[..], unit_count) {
            let growth_template = self.grow.then(|| last_unit.clone());
            last_unit.layers.clear();
            last_unit.candidates.clear();
            self.units.extend(growth_template);
        }
    }

    /// Sets `mirror` everywhere except in the `augment` of units with an auxiliary dataset.
    fn set_mirror(&mut self, mirror: Mirror) {
        let was_mirrored = self.augment.mirror != Mirror::Off
            && self.iter_solvers_mut().any(|solver| solver.uses_augmentation());
        let primary_units = self.units.iter_mut().filter(|unit| unit.data.is_none());
        let unit_augments = primary_units.filter_map(|unit| unit.augment.as_mut());
        unit_augments.chain([&mut self.augment]).for_each(|augment| augment.mirror = mirror);
        if mirror != Mirror::Off && !was_mirrored {
            for solver in self.iter_solvers_mut().filter_map(Solver::as_least_squares_mut) {
                solver.copies = solver.copies.max(2);
            }
        }
    }

    fn enable_keep_sums(&mut self) -> Result<()> {
        self.keep_best = false;
        let solver =
            self.units.last_mut().map(|unit| unit.solver.get_or_insert(self.solver.clone()));
        let Some(solver) = solver.and_then(Solver::as_least_squares_mut) else {
            let reason = "the last head uses the gradient solver, so it has no sums to keep";
            return Err(self.create_error(reason));
        };
        solver.keep_sums = true;
        Ok(())
    }

    fn apply_gradient_settings(&mut self, overrides: &Overrides) -> Result<()> {
        let Overrides { epochs, batch_size, fine_tune, .. } = *overrides;
        for solver in self.iter_solvers_mut().filter_map(Solver::as_gradient_mut) {
            solver.epochs = epochs.unwrap_or(solver.epochs);
            solver.batch_size = batch_size.unwrap_or(solver.batch_size);
            overrides.apply_to_optimizer(&mut solver.optimizer);
        }
        if let Some(epoch_count) = fine_tune {
            self.set_fine_tuning_epochs(epoch_count);
        }
        let has_gradient_unit =
            self.units.iter().any(|unit| self.get_solver(unit).as_gradient().is_some());
        if let Some(solver) = &mut self.fine_tune {
            solver.batch_size = batch_size.unwrap_or(solver.batch_size);
            if !has_gradient_unit {
                overrides.apply_to_optimizer(&mut solver.optimizer);
            }
        }
        let needs_gradient_unit =
            epochs.is_some() || (overrides.has_step_settings() && self.fine_tune.is_none());
        if needs_gradient_unit && !has_gradient_unit {
            return Err(self.create_error(
                "the recipe uses no gradients, so it has no epochs, batch size, optimizer or \
                 learning rate",
            ));
        }
        Ok(())
    }

    fn set_fine_tuning_epochs(&mut self, epoch_count: usize) {
        // Least squares never shifts the first view of an image, so no other stage is affected.
        let is_shift_unused = self.augment.shift == 0.0
            && !self.units.iter().any(|unit| self.get_solver(unit).uses_augmentation());
        if epoch_count > 0 && self.fine_tune.is_none() && is_shift_unused {
            self.augment.shift = FINE_TUNING_SHIFT;
        }
        if let Some(last_unit) = self.units.last_mut().filter(|_| epoch_count > 0) {
            // Fine-tuning needs a single head.
            last_unit.also_after.clear();
        }
        let solver = self.fine_tune.take().unwrap_or_else(|| self.derive_fine_tuning_solver());
        self.fine_tune =
            (epoch_count > 0).then_some(GradientSolver { epochs: epoch_count as f64, ..solver });
    }

    /// Returns the last unit's solver with a reduced learning rate if its optimizer trained all
    /// weights, and otherwise Adam with a small learning rate.
    fn derive_fine_tuning_solver(&self) -> GradientSolver {
        let last_solver = self.units.last().map_or(&self.solver, |unit| self.get_solver(unit));
        let trained_all_weights = |optimizer: Optimizer| {
            let mut units = self.units.iter();
            self.from.is_empty()
                && units.all(|unit| {
                    let solver = self.get_solver(unit).as_gradient();
                    solver.is_some_and(|solver| solver.optimizer.name() == optimizer.name())
                        && !matches!(
                            unit.layers[..],
                            [LayerSpec::Conv { kernels: Some(_), .. }, ..]
                        )
                })
        };
        let solver = match last_solver.as_gradient().cloned() {
            Some(mut solver) if trained_all_weights(solver.optimizer) => {
                solver.optimizer.set_lr(FINE_TUNING_LR_FACTOR * solver.optimizer.lr());
                solver
            }
            _ => GradientSolver {
                batch_size: 32,
                class_weights: last_solver.class_weights().clone(),
                optimizer: Optimizer::Adam(Adam { lr: 1e-5, ..Adam::default() }),
                ..GradientSolver::default()
            },
        };
        GradientSolver { schedule: Schedule::Linear, warmup: 0.1, ..solver }
    }
}
