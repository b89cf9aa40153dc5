//! The inputs of the stage loop that stay constant during a run, and their validation against the
//! memory budget.

use std::path::Path;

use flcnn_compute::Device;
use flcnn_data::{Dataset, Reading};
use flcnn_model::{Graph, Model};
use flcnn_runtime::{Result, compute_default_memory_budget};

use super::auxiliary_datasets::AuxiliaryDatasets;
use super::stage_schedule::list_remaining_stages;
use super::{Options, StageKind};
use crate::events::StageReport;
use crate::recipe::Recipe;
use crate::solver::{
    Cost, FrozenBackboneSpec, MemoryBudget, Stage, append_standardization, memory, validate_dataset,
};

/// The configuration and the resolved choices of a run, without any weights. Its methods take the
/// run's progress as the current `model` and the reports of the `finished` stages.
pub struct TrainingConfig {
    pub recipe: Recipe,
    /// The options, with `start_time` set.
    pub options: Options,
    pub auxiliary_datasets: AuxiliaryDatasets,
    /// The graph that the first unit extends, with the input standardization if that is enabled.
    input_graph: Graph,
    pub budget: MemoryBudget,
    /// The peak memory of the process while it loads the pretrained units.
    pub loading_bytes: f64,
    /// Whether an elastic recipe must drop images to meet the time budget, even at its narrowest.
    pub exceeds_time_budget: bool,
    /// The number of folds to assign if the dataset is cross-validated, or `None` for the default.
    pub fold_count: Option<usize>,
    /// The index of the fold of each training image. Empty without cross-validation.
    pub fold_indices: Vec<usize>,
    /// Whether the run ends by fitting a novelty detector and ranking label issues. A probe does not.
    pub assesses_result: bool,
    /// The automatic choices, each with its reason.
    pub notes: Vec<String>,
}

/// A stage that has not run yet, with its inputs and its estimated cost.
pub struct PlannedStage<'a> {
    pub kind: StageKind,
    /// The dataset that trains and scores the stage.
    pub data: &'a Dataset,
    /// The architecture that the stage is built on.
    pub backbone: FrozenBackboneSpec,
    pub stage: Stage,
    pub cost: Cost,
}

impl TrainingConfig {
    /// Reads the auxiliary datasets of the remaining stages, with paths relative to `base_directory`,
    /// and computes the memory budget.
    #[expect(clippy::too_many_arguments, reason = "a resumed run has no plan to take them from")]
    pub fn new(
        recipe: &Recipe,
        model: &Model,
        finished: &[StageReport],
        base_directory: &Path,
        data: &Dataset,
        device: &dyn Device,
        options: &Options,
        reading: &Reading,
    ) -> Result<Self> {
        validate_dataset(data)?;
        let stages = list_remaining_stages(recipe, options.end_to_end, finished);
        let names = stages.iter().filter_map(|kind| kind.get_dataset_name(recipe));
        let auxiliary_datasets =
            AuxiliaryDatasets::read(names, base_directory, data, options.seed, reading)?;
        auxiliary_datasets.iter().try_for_each(validate_dataset)?;
        let mut input_graph = Graph::new(data.train.shape());
        if model.units().is_empty() {
            let first_data = auxiliary_datasets.get_or(stages[0].get_dataset_name(recipe), data);
            append_standardization(&mut input_graph, recipe.standardize, &first_data.train)?;
        }
        let ranks = data.ranks();
        let footprint = device.footprint();
        let get_default_limit = || compute_default_memory_budget(ranks);
        let budget = MemoryBudget {
            footprint,
            world_size: ranks.world_size(),
            limit_bytes: options.memory_budget.unwrap_or_else(get_default_limit),
            is_explicit: options.memory_budget.is_some(),
            // The default budget leaves half of the memory free, which covers a device's libraries.
            resident_bytes: options.memory_budget.map_or(0.0, |_| footprint.fixed_bytes)
                + memory::estimate_resident_bytes(auxiliary_datasets.iter().chain([data])),
            is_elastic: false,
        };
        // All ranks plan for the rank with the least free memory.
        let min_budget = (ranks.all_gather(budget).into_iter())
            .min_by_key(|budget| budget.limit_bytes as i64 - budget.resident_bytes as i64);
        Ok(Self {
            recipe: recipe.clone(),
            budget: min_budget.unwrap_or(budget),
            options: options.start_clock(),
            auxiliary_datasets,
            input_graph,
            loading_bytes: 0.0,
            exceeds_time_budget: false,
            fold_count: None,
            fold_indices: Vec::new(),
            assesses_result: true,
            notes: Vec::new(),
        })
    }

    /// Returns whether the validation split of `data` selects among stages or candidates.
    pub fn selects_by_validation(&self, data: &Dataset) -> bool {
        self.recipe.selects_by_validation() && !data.val.is_empty()
    }

    pub fn list_remaining_stages(&self, finished: &[StageReport]) -> Vec<StageKind> {
        list_remaining_stages(&self.recipe, self.options.end_to_end, finished)
    }

    /// Builds each remaining stage without weights, with its candidate at `candidate_index`.
    pub fn plan_remaining_stages<'a>(
        &'a self,
        model: &Model,
        finished: &[StageReport],
        candidate_index: usize,
        primary: &'a Dataset,
    ) -> Result<Vec<PlannedStage<'a>>> {
        let mut backbone = FrozenBackboneSpec::from_model(model, &self.input_graph);
        let mut planned_stages = Vec::new();
        for kind in self.list_remaining_stages(finished) {
            let data = self.auxiliary_datasets.get_or(kind.get_dataset_name(&self.recipe), primary);
            let stage = kind.build_stage(&self.recipe, candidate_index, &backbone, data)?;
            let cost = stage.estimate_cost(&backbone, &self.budget, data);
            let stage_backbone = backbone.clone();
            backbone.push(stage.clone(), data);
            planned_stages.push(PlannedStage { kind, data, backbone: stage_backbone, stage, cost });
        }
        Ok(planned_stages)
    }

    /// Fails unless the remaining stages can be built, with each of their candidates, and fit the
    /// memory budget. Returns their estimated MACs with the most expensive candidates.
    pub fn validate(&self, model: &Model, finished: &[StageReport], data: &Dataset) -> Result<f64> {
        let stages = self.list_remaining_stages(finished);
        let candidate_counts =
            stages.iter().map(|kind| kind.get_candidates(&self.recipe).len().max(1));
        let mut required_bytes = self.loading_bytes;
        let mut max_macs = 0f64;
        for candidate_index in 0..candidate_counts.max().unwrap_or(0) {
            let stages = self.plan_remaining_stages(model, finished, candidate_index, data)?;
            let costs = stages.iter().map(|stage| stage.cost);
            max_macs = max_macs.max(costs.clone().map(|cost| cost.macs).sum());
            required_bytes = costs.map(|cost| cost.required_bytes).fold(required_bytes, f64::max);
        }
        self.validate_memory(required_bytes, data).map(|()| max_macs)
    }

    /// Fails with `Error::MemoryBudgetExceeded` if `required_bytes` exceeds the memory budget.
    pub fn validate_memory(&self, required_bytes: f64, data: &Dataset) -> Result<()> {
        let datasets = self.auxiliary_datasets.iter().chain([data]);
        memory::validate_budget(required_bytes, self.budget.limit_bytes, datasets)
    }
}
