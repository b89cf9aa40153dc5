//! Explains to the user what model selection and the time budget decided in a run.

use super::selection::find_significantly_better_stage;
use crate::events::{StageReport, StopReason};
use crate::metrics::format_percent;

impl StageReport {
    /// Returns the unit count of this stage, with a suffix that distinguishes it among `stages`.
    pub fn format_label(&self, stages: &[Self]) -> String {
        let is_self = |other: Option<&Self>| other.is_some_and(|other| std::ptr::eq(other, self));
        let suffix = match &self.data {
            Some(dataset_name) => format!(" on {dataset_name}"),
            None if self.is_fine_tuning => ", fine-tuned".into(),
            None if is_self(Self::result(stages)) && !is_self(stages.last()) => ", kept".into(),
            None => String::new(),
        };
        format!("{}{suffix}", self.unit_count)
    }

    /// Returns a note for each decision that validation accuracy or the time budget made in `stages`.
    pub fn list_decision_notes(stages: &[Self]) -> Vec<String> {
        let mut notes = Vec::new();
        for (stage, number) in stages.iter().zip(1..) {
            let candidate_count = stage.candidates.len();
            let selected = stage.candidates.iter().find(|candidate| candidate.is_selected);
            notes.extend(selected.filter(|_| candidate_count > 1).map(|selected| {
                format!(
                    "stage {number} chose among {candidate_count} candidates: {}",
                    selected.name
                )
            }));
            if stage.completed_fraction < 1.0 {
                let percent = 100.0 * stage.completed_fraction;
                let quantity = if stage.ridge.is_some() { "images" } else { "steps" };
                notes.push(format!(
                    "the time budget limited stage {number} to {percent:.1}% of its {quantity}"
                ));
            }
            let depth = Self::result(&stages[..number]).map_or(0, |result| result.unit_count);
            notes.extend(stage.stop_reason.map(|reason| match reason {
                StopReason::NoImprovement => format!(
                    "growth kept a depth of {depth}: more units did not improve the validation \
                     accuracy"
                ),
                StopReason::ResourceLimit => format!(
                    "growth kept a depth of {depth}: another unit would not fit the feature map \
                     size, the later stages or the memory budget"
                ),
                StopReason::TimeLimit => format!("the time budget ran out after stage {number}"),
            }));
        }
        let has_growth = stages
            .iter()
            .any(|stage| stage.stop_reason.is_some_and(|reason| reason != StopReason::TimeLimit));
        if let Some(number) = Self::find_result_index(stages).map(|index| index + 1)
            && number < stages.len()
            && !has_growth
        {
            notes.push(format!(
                "the final model is from stage {number}: no later stage matched its validation \
                 accuracy"
            ));
        }
        notes
    }

    /// Returns a note for each of the `stages`, from the result on, whose validation accuracy is
    /// significantly below an earlier stage's.
    pub fn list_regression_notes(stages: &[Self]) -> Vec<String> {
        let Some(result_index) = Self::find_result_index(stages) else { return Vec::new() };
        let describe_regression = |index: usize| {
            let stage = Some(&stages[index]).filter(|stage| stage.data.is_none())?;
            let best_index = find_significantly_better_stage(&stages[..index], stage.val)?;
            // Only the stored state of an earlier release can contain a selected regression.
            let consequence = if stage.is_selected {
                format!("use stage-{}.safetensors instead of the final model", best_index + 1)
            } else if stage.is_updatable {
                format!(
                    "the final model is from stage {}, and only the model of stage {} can be updated",
                    result_index + 1,
                    index + 1
                )
            } else {
                format!("the final model is from stage {}", result_index + 1)
            };
            Some(format!(
                "stage {} validates clearly worse than stage {} ({} against {}); {consequence}",
                index + 1,
                best_index + 1,
                format_percent(stage.val_accuracy),
                format_percent(stages[best_index].val_accuracy),
            ))
        };
        (result_index..stages.len()).filter_map(describe_regression).collect()
    }
}
