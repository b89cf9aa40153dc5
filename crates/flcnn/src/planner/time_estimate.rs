//! Predicts, from measured throughput, the time in which a plan runs without dropping images.

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_runtime::Result;

use super::Planner;
use crate::planning::{Plan, PlannedStage};
use crate::solver::measure_solve_macs_per_second;

/// Each stage measures its throughput again. This factor covers the difference between two
/// measurements, and the creation of the run directory.
const MEASUREMENT_MARGIN: f64 = 1.1;

/// The estimated cost and duration of one stage.
#[derive(Clone, Copy)]
struct StageEstimate {
    /// The estimated MACs, in proportion to which the stages divide the time budget.
    macs: f64,
    /// The duration on all training images. This is 0 for a gradient stage, which shortens its
    /// schedule instead of dropping images.
    seconds: f64,
    /// Whether the stage fits a preliminary head on an earlier unit, and so may use fewer images.
    is_preliminary: bool,
}

impl Planner<'_> {
    /// Returns the estimated duration of `plan` divided by the remaining time budget, or 0 without a
    /// budget. Above 1, least squares would drop images. All ranks get the same value.
    pub fn measure_time_ratio(&self, plan: &Plan, data: &Dataset) -> Result<f64> {
        if self.options.time_budget.is_none() {
            return Ok(0.0);
        }
        let stages = data.ranks().synchronize_errors(measure_stages(plan, data, self.device))?;
        let remaining_seconds = self.options.get_remaining_time().unwrap_or_default().as_secs_f64();
        let required_seconds = MEASUREMENT_MARGIN * compute_required_seconds(&stages);
        Ok(data.ranks().broadcast(required_seconds / remaining_seconds.max(f64::EPSILON)))
    }
}

fn measure_stages(plan: &Plan, data: &Dataset, device: &dyn Device) -> Result<Vec<StageEstimate>> {
    let throughput = measure_solve_macs_per_second();
    let units = plan.base_model.units();
    let measure_stage = |PlannedStage { data, backbone, stage, cost, .. }| {
        let seconds =
            stage.measure_required_seconds(&cost, units, &backbone, data, device, throughput)?;
        let is_preliminary = stage.input_unit_count.is_some();
        Ok(StageEstimate { macs: cost.macs, seconds, is_preliminary })
    };
    let stages = plan.config.plan_remaining_stages(&plan.base_model, &[], 0, data)?;
    stages.into_iter().map(measure_stage).collect()
}

/// Returns the shortest time budget in which each of the `stages` gets its `seconds`. A stage's
/// fraction of the remaining time equals its fraction of the remaining MACs.
fn compute_required_seconds(stages: &[StageEstimate]) -> f64 {
    let mut remaining_macs = 0.0;
    let mut required_seconds = 0.0;
    for stage in stages.iter().rev() {
        remaining_macs += stage.macs;
        required_seconds += stage.seconds;
        if !stage.is_preliminary {
            required_seconds =
                f64::max(required_seconds, stage.seconds * remaining_macs / stage.macs);
        }
    }
    required_seconds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn required_time_covers_the_duration_of_every_stage() {
        let first = StageEstimate { macs: 1.0, seconds: 2.0, is_preliminary: false };
        let last = StageEstimate { macs: 9.0, seconds: 9.0, is_preliminary: false };
        // The first stage gets a tenth of the time.
        assert_eq!(compute_required_seconds(&[first, last]), 20.0);
        assert_eq!(compute_required_seconds(&[StageEstimate { seconds: 0.5, ..first }, last]), 9.5);
        let preliminary = StageEstimate { is_preliminary: true, ..first };
        assert_eq!(compute_required_seconds(&[preliminary, last]), 11.0);
    }
}
