//! The estimated arithmetic and memory cost of a stage, and the memory budget that it must fit.

use flcnn_compute::Footprint;
use flcnn_data::Dataset;
use flcnn_model::Graph;
use serde::{Deserialize, Serialize};

use super::{FrozenBackboneSpec, Stage, memory, select_solver};

/// The memory available to each rank of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MemoryBudget {
    pub footprint: Footprint,
    pub world_size: usize,
    /// The limit for the whole process.
    pub limit_bytes: usize,
    /// Whether the user set `limit_bytes`. The default limit applies only to least squares.
    pub is_explicit: bool,
    /// The bytes that stay allocated for the whole run.
    pub resident_bytes: f64,
    /// Whether the recipe can still be narrowed. A narrower head is then preferred to a slow ridge
    /// method or a very large model file.
    pub is_elastic: bool,
}

/// The estimated cost of one stage.
#[derive(Clone, Copy)]
pub struct Cost {
    /// The running time, as an equivalent number of multiply-accumulate operations.
    pub macs: f64,
    /// The peak bytes that count against the memory budget.
    pub required_bytes: f64,
    /// `None` for a solver that can stop early.
    pub(super) mandatory_work: Option<MandatoryWork>,
}

/// The work that a solver must complete before it has any result.
#[derive(Clone, Copy)]
pub(super) struct MandatoryWork {
    /// The number of single-image forward passes on each rank.
    pub forward_pass_count: usize,
    /// The MACs of the linear algebra, excluding the forward passes.
    pub solve_macs: f64,
}

/// The parts of a stage's cost that depend on neither the solver nor the number of images.
pub(super) struct CostModel<'a> {
    pub stage: &'a Stage,
    pub budget: &'a MemoryBudget,
    /// The units of the backbone that stay frozen.
    pub frozen_units: &'a [Graph],
    /// The architecture of the model after the stage.
    pub result: FrozenBackboneSpec,
    /// The time of one forward pass of `result`, in MACs.
    pub inference_macs: f64,
    /// The resident bytes, plus the bytes to store, run and save `result`.
    pub base_bytes: f64,
}

impl<'a> CostModel<'a> {
    pub fn new(
        stage: &'a Stage,
        backbone: &'a FrozenBackboneSpec,
        budget: &'a MemoryBudget,
        data: &Dataset,
    ) -> Self {
        let mut result = backbone.clone();
        result.push(stage.clone(), data);
        // Inference is about twice as fast as the forward pass of training.
        let inference_macs = sum_macs(result.iter_graphs()) / 2.0;
        let base_bytes =
            budget.resident_bytes + memory::estimate_model_bytes(&result, budget.footprint);
        let frozen_units = if stage.is_fine_tuning { &[] } else { &backbone.units[..] };
        Self { stage, budget, frozen_units, result, inference_macs, base_bytes }
    }
}

impl Stage {
    /// Estimates the cost of the full fit on `data`, on top of `backbone`.
    pub fn estimate_cost(
        &self,
        backbone: &FrozenBackboneSpec,
        budget: &MemoryBudget,
        data: &Dataset,
    ) -> Cost {
        let cost_model = CostModel::new(self, backbone, budget, data);
        let image_count = self.solver.limit_image_count(data.train.len());
        select_solver(&self.solver).estimate_cost(&cost_model, image_count)
    }
}

/// Returns the MACs of one forward pass through all `graphs`.
pub(super) fn sum_macs<'a>(graphs: impl Iterator<Item = &'a Graph>) -> f64 {
    graphs.map(|graph| graph.mac_count() as f64).sum()
}
