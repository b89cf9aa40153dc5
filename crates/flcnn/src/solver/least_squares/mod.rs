//! The least-squares solver: computes the kernels of a unit layer by layer in closed form, and
//! solves the last layer of the head by ridge regression.

mod cost;
mod feature_matrix;

use flcnn_compute::Window;
use flcnn_data::Dataset;
use flcnn_model::{Head, Layer, RidgeState};
use flcnn_ridge::{RidgeProblem, RidgeSolution};
use flcnn_runtime::Result;

use super::filters::FilterInitializer;
use super::init::initialize_weights;
use super::rng::RngStream;
use super::stage::{attach_head, iter_supervised_nodes};
use super::{
    Cost, CostModel, FitContext, FitReport, FrozenBackboneSpec, SolverOutput, Stage, StageSolver,
};
use crate::events::{Phase, Reporter, RidgeReport};
use crate::recipe::{Init, LeastSquaresSolver};
pub use cost::estimate_ridge_bytes;
pub use feature_matrix::{FeatureMatrixReader, assign_coefficients, create_view_config};

impl StageSolver for LeastSquaresSolver {
    fn validate(
        &self,
        stage: &Stage,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<(), String> {
        if self.join && !backbone.heads.is_empty() && backbone.classes != data.classes {
            return Err("`join` needs the same classes as the previous stage".into());
        }
        if iter_supervised_nodes(&stage.unit_kernel_sources).count() > 1
            || iter_supervised_nodes(&stage.head_kernel_sources).count() > 0
        {
            return Err(
                "only one convolution may have kernels of type `head`, and it must be in the unit"
                    .into(),
            );
        }
        let Some((unit, node_index)) = stage.units.first().zip(stage.input_value_index) else {
            return Ok(());
        };
        let node = &unit.nodes()[node_index];
        let mut hidden_nodes = stage.head.nodes().iter().rev().skip(1);
        let reason = if !matches!(node.layer, Layer::Conv { window: Window::POINTWISE, .. }) {
            "a convolution with kernels of type `head` must be 1×1, with stride 1"
        } else if node.inputs != [node_index] {
            "a convolution with kernels of type `head` cannot start a branch"
        } else if hidden_nodes
            .any(|node| matches!(node.layer, Layer::Conv { .. } | Layer::Dense { .. }))
        {
            "with kernels of type `head`, the head may have no convolution or dense layer"
        } else {
            return Ok(());
        };
        Err(reason.into())
    }

    fn estimate_cost(&self, cost_model: &CostModel, image_count: usize) -> Cost {
        cost::estimate_cost(self, cost_model, image_count)
    }

    fn fit(
        &self,
        context: &mut FitContext,
        stage: &mut Stage,
        mut heads: Vec<Head>,
        reporter: &mut Reporter,
    ) -> Result<SolverOutput> {
        let (sample_fraction, method);
        (sample_fraction, context.images, method) =
            cost::select_images_and_method(self, context, stage)?;
        heads.retain(|_| self.join);
        let job = context.job;
        let mut rng = job.rng_factory.create_rng(RngStream::Weights);
        initialize_weights(stage, Init::Glorot, &mut rng);
        let has_side_heads = !stage.side_heads.is_empty();
        heads.append(&mut stage.side_heads);
        let Stage { units, head, unit_kernel_sources, head_kernel_sources, .. } = stage;
        // The regression replaces the classifier, so its features × classes matrix is freed.
        let classifier_index = head.nodes().len() - 1;
        head.set_weights(classifier_index, vec![Vec::new(); 2]);

        // Initialize all nodes that precede the classifier.
        let mut initializer = FilterInitializer::new(context, rng, reporter);
        let mut unit_prefix = None;
        if let Some(unit) = units.first_mut() {
            let node_count = stage.input_value_index.unwrap_or(unit.nodes().len());
            initializer.initialize_nodes(
                &context.frozen_units,
                unit,
                0..node_count,
                unit_kernel_sources,
                &[],
            )?;
            unit_prefix = Some(unit.clone_prefix(node_count));
        }
        let input_units = Vec::from_iter(context.frozen_units.iter().copied().chain(&unit_prefix));
        initializer.initialize_nodes(
            &input_units,
            head,
            0..classifier_index,
            head_kernel_sources,
            &[],
        )?;

        // Solve the classifiers of the joined heads, the side heads and the new head together.
        heads.push(attach_head(head.clone(), input_units.len()));
        let views = create_view_config(self, context.augment);
        let class_weights = context.compute_class_weights();
        let mut on_progress =
            |fraction| initializer.reporter.emit_progress_or_cancel(Phase::Head, fraction);
        let mut reader = FeatureMatrixReader::new(
            job.device,
            &context.images,
            views,
            &input_units,
            context.pretrained_unit_count,
            &heads,
            &mut on_progress,
        )?;
        reader.checkpoints = job.checkpoints.clone();
        let feature_counts = Vec::from_iter(heads.iter().map(Head::feature_count));
        let problem = RidgeProblem {
            device: job.device,
            feature_count: feature_counts.iter().sum(),
            group_sizes: if has_side_heads { &feature_counts } else { &[] },
            labels: &reader.list_labels(),
            image_count: context.images.len(),
            class_weights: &class_weights,
            penalty: self.penalty,
        };
        let RidgeSolution { coefficients, group_factors, inverse_temperature, statistics } =
            problem.fit(&mut reader, method)?;
        drop(reader);
        let penalty = coefficients.penalty;
        let ridge = Some(RidgeReport {
            method: method.to_string(),
            row_count: problem.labels.len(),
            feature_count: problem.feature_count,
            penalty,
            sample_fractions: vec![sample_fraction],
        });
        assign_coefficients(&coefficients, &mut heads);
        *head = heads.pop().expect("the new head was pushed last").graph;

        // Initialize the nodes from the supervised projection on, which need the solved classifier.
        if let (Some(unit), Some(first_index)) = (units.first_mut(), stage.input_value_index) {
            let node_indices = first_index..unit.nodes().len();
            let head_weights = &head.nodes()[classifier_index].weights[0];
            initializer.initialize_nodes(
                &context.frozen_units,
                unit,
                node_indices,
                unit_kernel_sources,
                head_weights,
            )?;
        }
        let weighting = self.class_weights.clone();
        Ok(SolverOutput {
            report: FitReport {
                epochs: Vec::new(),
                ridge,
                inverse_temperature,
                completed_fraction: 1.0,
            },
            joined_heads: heads,
            ridge_state: statistics.map(|statistics| RidgeState {
                penalty,
                penalty_factors: group_factors,
                weighting,
                class_weights,
                views,
                statistics,
            }),
        })
    }
}
