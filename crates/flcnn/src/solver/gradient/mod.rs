//! The gradient solver: backpropagation from the head of a stage to its first unit, and no further.

mod all_reduce;
mod batch_norm;
mod deadline;
mod optimizer;
mod program;
mod sampling;
mod trainer;

use flcnn_data::Dataset;
use flcnn_model::{Graph, Head, Layer};
use flcnn_runtime::Result;

use super::cost::sum_macs;
use super::filters::{FilterInitializer, iter_patch_specs};
use super::init::{initialize_weights, warm_start_from_head};
use super::rng::RngStream;
use super::stage::{MISPLACED_KERNELS_MESSAGE, iter_supervised_nodes};
use super::{
    Cost, CostModel, FitContext, FitReport, FrozenBackboneSpec, SolverOutput, Stage, StageSolver,
};
use crate::events::Reporter;
use crate::recipe::GradientSolver;
use batch_norm::{MAX_STATISTICS_IMAGES, recompute_batch_norm_statistics};
use deadline::Deadline;
pub use sampling::sample_first_epoch;
use trainer::GradientTrainer;

impl StageSolver for GradientSolver {
    fn validate(
        &self,
        stage: &Stage,
        _: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<(), String> {
        let steps_per_epoch = data.train.len().div_ceil(self.batch_size);
        let min_batch_size =
            (data.train.len() / steps_per_epoch / data.ranks().world_size()).max(1);
        let nodes =
            stage.iter_graphs().flat_map(|graph| graph.nodes().iter().zip(&graph.shapes()[1..]));
        for (node, output_shape) in nodes.skip(stage.count_frozen_nodes()) {
            let reason = match node.layer {
                Layer::BatchNorm { .. }
                    if !stage.is_fine_tuning
                        && min_batch_size * output_shape.pixel_count() == 1 =>
                {
                    "a batch norm would normalize a single value per channel; use a larger batch \
                     or larger images"
                }
                Layer::ContrastNorm { .. } => {
                    "`contrast` has no gradient; use the least-squares solver, or put the layer \
                     directly after a first convolution with `kernels`"
                }
                _ => continue,
            };
            return Err(reason.into());
        }
        let nodes = stage.iter_graphs().flat_map(Graph::nodes);
        let first_layer_index = nodes.take_while(|node| node.layer.standardizes_input()).count();
        if stage.unit_kernel_sources.keys().any(|&node_index| node_index != first_layer_index)
            || !stage.head_kernel_sources.is_empty()
        {
            return Err(MISPLACED_KERNELS_MESSAGE.into());
        }
        if iter_supervised_nodes(&stage.unit_kernel_sources).count() > 0 {
            return Err("kernels from the head need the least-squares solver".into());
        }
        validate_parameter_allocation(stage)
    }

    fn estimate_cost(&self, cost_model: &CostModel, image_count: usize) -> Cost {
        let CostModel { stage, budget, inference_macs, base_bytes, .. } = *cost_model;
        let macs_per_image = inference_macs + 2.5 * sum_macs(stage.iter_graphs());
        let mut required_bytes = 0.0;
        if budget.is_explicit {
            let batch_size = self.batch_size.min(image_count).div_ceil(budget.world_size);
            let training_bytes = program::estimate_training_bytes(cost_model, self, batch_size);
            let patch_specs = iter_patch_specs(stage).filter(|_| stage.count_frozen_nodes() > 0);
            required_bytes = base_bytes
                + patch_specs.map(|spec| spec.estimate_bytes()).fold(training_bytes, f64::max);
        }
        let macs = macs_per_image * self.epochs * image_count as f64 + 1.0;
        Cost { macs, required_bytes, mandatory_work: None }
    }

    fn fit(
        &self,
        context: &mut FitContext,
        stage: &mut Stage,
        previous_heads: Vec<Head>,
        reporter: &mut Reporter,
    ) -> Result<SolverOutput> {
        let deadline = context.time_allowance.map(Deadline::from_allowance);
        let settings = Self { epochs: self.epochs * context.job.work_fraction, ..self.clone() };
        if !stage.is_fine_tuning {
            let mut rng = context.job.rng_factory.create_rng(RngStream::Weights);
            initialize_weights(stage, self.init, &mut rng);
            if let Some(head) = previous_heads.last().filter(|_| self.warm_start) {
                warm_start_from_head(stage, &head.graph);
            }
            let frozen_nodes = 0..stage.count_frozen_nodes();
            if let Some(unit) = stage.units.first_mut() {
                let sources = &stage.unit_kernel_sources;
                FilterInitializer::new(context, rng, reporter).initialize_nodes(
                    &context.frozen_units,
                    unit,
                    frozen_nodes,
                    sources,
                    &[],
                )?;
            }
        }
        drop(previous_heads);

        let batch_size = sampling::compute_max_local_batch_size(context, self.batch_size);
        let trainer = GradientTrainer::new(context, &settings, stage, batch_size)?;
        let (epochs, completed_fraction) = trainer.train(stage, deadline, reporter)?;
        let image_count = deadline.map_or(MAX_STATISTICS_IMAGES, |deadline| {
            context.ranks().broadcast(deadline.statistics_image_count)
        });
        let check_cancelled = || reporter.check_cancelled();
        recompute_batch_norm_statistics(context, stage, batch_size, image_count, check_cancelled)?;
        let report =
            FitReport { epochs, ridge: None, inverse_temperature: 1.0, completed_fraction };
        Ok(SolverOutput { report, joined_heads: Vec::new(), ridge_state: None })
    }
}

/// Fails if the system refuses to allocate each weight of `stage` with its gradient and its two
/// optimizer moments. The reservation commits no physical memory.
fn validate_parameter_allocation(stage: &Stage) -> Result<(), String> {
    let parameter_count: usize = stage.iter_graphs().map(Graph::parameter_count).sum();
    let byte_count = 4 * size_of::<f32>() * parameter_count;
    let mut buffer = Vec::<u8>::new();
    let reservation = buffer.try_reserve_exact(byte_count);
    std::hint::black_box(buffer);
    let megabytes = byte_count / 1_000_000;
    reservation.map_err(|_| {
        format!("there is not enough memory for {megabytes} MB of weights and gradients")
    })
}
