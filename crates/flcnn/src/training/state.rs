//! The mutable state of a run between two stages.

use flcnn_model::{Model, Unit};

use super::Trained;
use crate::events::StageReport;
use crate::planning::{StageKind, TrainingConfig};

/// Everything that training changes. A run resumes from this state and its `TrainingConfig`.
pub struct TrainingState {
    /// The model of the latest stage. Before the first stage, the pretrained units without a head.
    pub model: Model,
    /// The run's result so far, while `model` is a rejected or not yet validated successor of it.
    /// If `None`, `model` is the selected model or was trained on an auxiliary dataset.
    pub selected_model: Option<Model>,
    /// The reports of the finished stages.
    pub stages: Vec<StageReport>,
    /// The number of leading units of `model` that are pretrained.
    pub pretrained_unit_count: usize,
    /// The original pretrained units, if fine-tuning changes them and folds must start from them.
    pub units_before_fine_tuning: Option<Vec<Unit>>,
    /// Whether the run has nothing left to do unless a stage or a fold remains.
    pub is_assessed: bool,
}

impl TrainingState {
    /// Returns the state before the first stage, which builds on the units of `base_model`.
    pub fn new(base_model: Model) -> Self {
        Self {
            pretrained_unit_count: base_model.units().len(),
            model: base_model,
            selected_model: None,
            stages: Vec::new(),
            units_before_fine_tuning: None,
            is_assessed: false,
        }
    }

    pub fn has_validation_score(&self) -> bool {
        StageReport::result(&self.stages).is_some_and(|stage| stage.val.is_some())
    }

    /// Returns whether the run of `config` has folds whose score is not recorded yet.
    pub(super) fn has_pending_folds(&self, config: &TrainingConfig) -> bool {
        !config.fold_indices.is_empty() && !self.has_validation_score()
    }

    /// Replaces `model` with the selected model if the latest stage has a stop reason, so that any
    /// later stage builds on the selected depth.
    pub(super) fn roll_back_if_stopped(&mut self) {
        let has_stopped = self.stages.last().is_some_and(|stage| stage.stop_reason.is_some());
        if let Some(selected_model) = self.selected_model.take_if(|_| has_stopped) {
            self.model = selected_model;
        }
    }

    /// Prepares `model` to be modified by a stage of `kind`. Validation can reject any stage, so
    /// with `has_validation` the current result is copied to `selected_model` first.
    pub(super) fn prepare_model(&mut self, kind: StageKind, has_validation: bool) {
        let source_stage = match self.selected_model {
            Some(_) => self.stages.last(),
            None => StageReport::result(&self.stages),
        };
        let Some(source_stage) = source_stage else { return };
        if has_validation && self.selected_model.is_none() {
            self.selected_model = Some(self.model.clone());
        }
        if kind == StageKind::FineTune && source_stage.ridge.is_some() {
            fold_temperature(&mut self.model);
        }
    }

    /// Appends `report`. If its stage is selected, the previously selected model is dropped.
    pub(super) fn record_stage(&mut self, report: StageReport) {
        self.selected_model.take_if(|_| report.is_selected);
        self.stages.push(report);
    }

    pub(super) fn into_trained(self) -> Trained {
        Trained { model: self.selected_model.unwrap_or(self.model), stages: self.stages }
    }
}

pub(super) fn set_inverse_temperature(model: &mut Model, inverse_temperature: f32) {
    model.heads_mut().iter_mut().for_each(|head| head.weight = inverse_temperature);
}

/// Multiplies the last layer of each head by the head's inverse temperature, so that the outputs
/// of a ridge head are on the scale of softmax logits.
pub(super) fn fold_temperature(model: &mut Model) {
    for head in model.heads_mut() {
        let last_index = head.graph.nodes().len() - 1;
        let tensors =
            head.graph.iter_weights_mut().filter(|(node_index, ..)| *node_index == last_index);
        tensors.flat_map(|(.., values)| values).for_each(|value| *value *= head.weight);
    }
}
