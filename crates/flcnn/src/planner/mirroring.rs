//! Resolves `mirror = "auto"`. A linear probe is trained on unflipped images. If the labels are
//! invariant under horizontal flips, the probe classifies flipped held-out images equally well.

use std::collections::BTreeMap;

use flcnn_data::Dataset;
use flcnn_model::Graph;
use flcnn_runtime::{Error, Result};

use super::Planner;
use super::probe::{
    LinearProbe, ProbePrediction, ProbeSplitConfig, SampleStatistics, compute_accuracy,
    compute_downscaled_size,
};
use crate::planning::Plan;
use crate::recipe::{Mirror, Recipe};
use crate::solver::memory::estimate_dataset_bytes;

const PROBE_SIDE: usize = 32;
const MAX_CLASS_COUNT: usize = 500;
/// The labels count as flip-invariant if flips lower the label probability by less than this
/// fraction of its margin over chance.
const MAX_RELATIVE_DROP: f64 = 0.25;

impl Planner<'_> {
    /// Probes each dataset whose stage has `mirror = "auto"`, and writes the results into `plan`.
    pub(super) fn resolve_mirroring(&self, plan: &mut Plan, primary: &Dataset) -> Result<()> {
        let Plan { config, base_model } = plan;
        let recipe = &config.recipe;
        let weight_count: usize = base_model.graphs().map(Graph::parameter_count).sum();
        let datasets = config.auxiliary_datasets.iter().chain([primary]);
        let dataset_bytes: f64 = datasets.map(estimate_dataset_bytes).sum();
        let retained_bytes = dataset_bytes as usize + size_of::<f32>() * weight_count;
        let mut decisions = BTreeMap::new();
        let mut max_required_bytes = None;
        for (index, unit) in recipe.units.iter().enumerate() {
            let is_fine_tuned = recipe.fine_tune.is_some() && index + 1 == recipe.units.len();
            let is_augmented = is_fine_tuned || recipe.get_solver(unit).uses_augmentation();
            let is_auto = unit.augment.unwrap_or(recipe.augment).mirror == Mirror::Auto;
            if !is_auto || !is_augmented || decisions.contains_key(&unit.data) {
                continue;
            }
            let data = config.auxiliary_datasets.get_or(unit.data.as_deref(), primary);
            let (is_invariant, evidence) = match self.probe_flip_invariance(data, retained_bytes) {
                Err(Error::MemoryBudgetExceeded { required_bytes, .. }) => {
                    max_required_bytes = max_required_bytes.max(Some(required_bytes));
                    continue;
                }
                result => result?,
            };
            let decision = if is_invariant { "enabled" } else { "disabled" };
            let scope = unit.data.as_ref().map_or(String::new(), |_| format!(" for {}", data.name));
            config.notes.push(format!("horizontal flips {decision}{scope}: {evidence}"));
            decisions.insert(unit.data.clone(), is_invariant);
        }
        if let Some(required_bytes) = max_required_bytes {
            config.validate_memory(required_bytes as f64, primary)?;
        }
        replace_auto_mirror(&mut config.recipe, |name| decisions.get(name) == Some(&true));
        Ok(())
    }

    /// Returns whether the labels of `data` are shown to be flip-invariant, and the evidence as text.
    /// The caller holds `retained_bytes` of memory meanwhile.
    fn probe_flip_invariance(
        &self,
        data: &Dataset,
        retained_bytes: usize,
    ) -> Result<(bool, String)> {
        // Two-fold cross-validation: each fold is evaluated in turn.
        let split_config = ProbeSplitConfig {
            max_class_count: MAX_CLASS_COUNT,
            held_out_fraction: 0.5,
            max_scored_count: (10 * data.classes.len().min(MAX_CLASS_COUNT)).max(1000),
        };
        let Some(probe) = LinearProbe::new(self, data, split_config) else {
            return Ok((false, "there are too few images for a linear probe".into()));
        };
        let mut probe = probe.with_retained_bytes(retained_bytes);
        let size = compute_downscaled_size(data.train.shape(), PROBE_SIDE);
        let first_fold = probe.run_from_scratch(size, true);
        probe.swap_subsets();
        // The folds differ in size, so the reported memory must cover both.
        match (first_fold, probe.run_from_scratch(size, true)) {
            (
                Err(Error::MemoryBudgetExceeded { required_bytes: first_bytes, budget_bytes }),
                Err(Error::MemoryBudgetExceeded { required_bytes: second_bytes, .. }),
            ) => {
                let required_bytes = first_bytes.max(second_bytes);
                Err(Error::MemoryBudgetExceeded { required_bytes, budget_bytes })
            }
            (first, second) => {
                Ok(test_flip_invariance([first?, second?].concat(), probe.class_count()))
            }
        }
    }
}

/// Replaces each `Mirror::Auto` in `recipe`. `is_flipped` takes the name of a unit's auxiliary
/// dataset, or `None` for the primary dataset.
pub fn replace_auto_mirror(recipe: &mut Recipe, is_flipped: impl Fn(&Option<String>) -> bool) {
    let resolve_mirror = |mirror, dataset_name: &Option<String>| match mirror {
        Mirror::Auto => Mirror::from(is_flipped(dataset_name)),
        explicit => explicit,
    };
    for unit in &mut recipe.units {
        if unit.data.is_some() && recipe.augment.mirror == Mirror::Auto {
            unit.augment.get_or_insert(recipe.augment);
        }
        if let Some(augment) = &mut unit.augment {
            augment.mirror = resolve_mirror(augment.mirror, &unit.data);
        }
    }
    recipe.augment.mirror = resolve_mirror(recipe.augment.mirror, &None);
}

/// Returns whether `predictions` over `class_count` classes show flip-invariant labels, and the
/// evidence as text.
fn test_flip_invariance(
    mut predictions: Vec<ProbePrediction>,
    class_count: usize,
) -> (bool, String) {
    // Returns the label probability's margin over chance, and its drop under flips.
    let measure_flip_effect = |predictions: &[ProbePrediction]| {
        let probabilities = predictions.iter().map(|prediction| prediction.label_probability);
        let margins =
            probabilities.clone().map(|[original, _]| original - 1.0 / class_count as f64);
        let drops = probabilities.map(|[original, flipped]| original - flipped);
        (SampleStatistics::from_values(margins), SampleStatistics::from_values(drops))
    };
    let (margin, drop) = measure_flip_effect(&predictions);
    predictions.sort_by_key(|prediction| prediction.label);
    // Each class is also tested separately: a few flip-sensitive classes, such as left and right
    // arrows, barely change the overall mean.
    let affected_classes = predictions.chunk_by(|a, b| a.label == b.label).filter(|predictions| {
        let (class_margin, class_drop) = measure_flip_effect(predictions);
        let std = class_drop.std.max(drop.std);
        let standard_error = SampleStatistics { std, ..class_drop }.standard_error();
        class_drop.count >= 5.0
            && class_drop.mean - 4.0 * standard_error > MAX_RELATIVE_DROP * class_margin.mean.abs()
    });
    let affected_count = affected_classes.count();
    let beats_chance = margin.mean > 3.0 * margin.standard_error();
    let is_drop_small = drop.mean + drop.standard_error() < MAX_RELATIVE_DROP * margin.mean;
    let is_invariant = affected_count == 0 && beats_chance && is_drop_small;
    let qualifier = match affected_count {
        0 if is_invariant || (beats_chance && drop.mean > 2.0 * drop.standard_error()) => "".into(),
        0 => ", which is inconclusive".into(),
        _ => format!(", with a significant drop in {affected_count} of {class_count} classes"),
    };
    let flipped_correct_count =
        predictions.iter().filter(|prediction| prediction.is_correct[1]).count();
    let evidence = format!(
        "probe accuracy is {:.0}% on the originals and {:.0}% on flipped images{qualifier}",
        100.0 * compute_accuracy(&predictions),
        100.0 * flipped_correct_count as f64 / predictions.len() as f64,
    );
    (is_invariant, evidence)
}
