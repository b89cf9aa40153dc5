//! The stages that a run has yet to train. They depend only on the recipe and on the reports of the
//! finished stages, so a resumed run follows the same schedule.

use flcnn_data::Dataset;
use flcnn_runtime::{Error, Result, Setting};

use crate::events::{StageReport, StopReason};
use crate::recipe::{Candidate, Recipe, UnitSpec};
use crate::solver::{FrozenBackboneSpec, Stage};

/// The part of the network that a stage trains.
#[derive(Clone, Copy, PartialEq)]
pub enum StageKind {
    /// The recipe's unit at this index.
    Unit(usize),
    /// An additional copy of the recipe's unit at this index.
    Grown(usize),
    /// All units of the recipe, from their initial weights.
    EndToEnd,
    /// All units of the model, from their trained weights.
    FineTune,
}

impl StageKind {
    /// Returns the unit of `recipe` that defines the stage's head, or `None` for fine-tuning.
    pub fn get_unit(self, recipe: &Recipe) -> Option<&UnitSpec> {
        match self {
            Self::Unit(index) | Self::Grown(index) => recipe.units.get(index),
            Self::EndToEnd => recipe.units.last(),
            Self::FineTune => None,
        }
    }

    /// Returns the name of the stage's auxiliary dataset, or `None` for the primary dataset.
    pub fn get_dataset_name(self, recipe: &Recipe) -> Option<&str> {
        self.get_unit(recipe).filter(|_| !matches!(self, Self::Grown(_)))?.data.as_deref()
    }

    /// Returns the candidates of the stage's unit. Without any, the unit is trained as written.
    pub fn get_candidates(self, recipe: &Recipe) -> &[Candidate] {
        self.get_unit(recipe).map_or(&[], |unit| &unit.candidates)
    }

    /// Returns whether the stage is part of growth, so that its model is selected only if it improves
    /// the validation accuracy.
    pub fn is_growth(self, recipe: &Recipe) -> bool {
        let (Self::Unit(index) | Self::Grown(index)) = self else { return false };
        recipe.grow && recipe.units[index..].iter().any(|unit| !unit.layers.is_empty())
    }

    /// Builds and validates the stage on top of `backbone`, with the unit's candidate at
    /// `candidate_index`, for training on `data`.
    pub fn build_stage(
        self,
        recipe: &Recipe,
        candidate_index: usize,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<Stage> {
        let build_from_unit = |unit: &_, index| {
            Stage::from_unit(recipe, unit, index, candidate_index, backbone, data)
        };
        let stage = match self {
            Self::Unit(index) => build_from_unit(&recipe.units[index], index),
            Self::Grown(index) => {
                build_from_unit(&recipe.units[index].to_grown_unit(backbone.output_shape()), index)
            }
            Self::EndToEnd => Stage::for_end_to_end(recipe, backbone, data),
            Self::FineTune => Stage::for_fine_tuning(recipe, backbone, data),
        }?;
        let requires_validation = self.get_candidates(recipe).len() > 1
            || (self.is_growth(recipe) && self.get_dataset_name(recipe).is_none());
        if requires_validation && data.val.is_empty() {
            let message = format!("{}: growth and candidates need validation images", data.name);
            return Err(Error::InvalidInput(message).with_setting(Setting::ValFraction));
        }
        Ok(stage)
    }
}

/// Returns the stages that follow the `finished` stages. The list has at most one grown unit.
pub fn list_remaining_stages(
    recipe: &Recipe,
    end_to_end: bool,
    finished: &[StageReport],
) -> Vec<StageKind> {
    let unit_stages = (0..recipe.units.len()).map(StageKind::Unit);
    let mut stages = if end_to_end { vec![StageKind::EndToEnd] } else { unit_stages.collect() };
    stages.extend(recipe.fine_tune.as_ref().map(|_| StageKind::FineTune));
    let (growth, after_growth): (Vec<_>, Vec<_>) =
        stages.into_iter().partition(|&kind| kind.is_growth(recipe));
    match finished.iter().rposition(|stage| stage.stop_reason.is_some()) {
        Some(index) if finished[index].stop_reason == Some(StopReason::TimeLimit) => Vec::new(),
        Some(index) => after_growth.into_iter().skip(finished.len() - 1 - index).collect(),
        None if growth.is_empty() => after_growth.into_iter().skip(finished.len()).collect(),
        None if finished.len() < growth.len() => {
            [&growth[finished.len()..], &after_growth].concat()
        }
        None => [&[StageKind::Grown(growth.len() - 1)], &after_growth[..]].concat(),
    }
}
