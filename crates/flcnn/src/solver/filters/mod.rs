//! Computes convolution kernels and batch norm statistics in closed form, layer by layer, from
//! patches of each layer's input. Both solvers use this module.

mod kernels;
mod patches;

use std::ops::Range;

use flcnn_model::Graph;
use flcnn_runtime::Result;
use rand::rngs::ChaCha8Rng;

use super::{FitContext, Stage};
use crate::events::{Phase, Reporter};
use crate::recipe::KernelSources;
use patches::{PatchSpec, Patches};

/// Iterates over the layers, in the first unit and the head of `stage`, whose weights a
/// [`FilterInitializer`] can compute from patches.
pub fn iter_patch_specs(stage: &Stage) -> impl Iterator<Item = PatchSpec> {
    let first_unit = stage.units.first().map(|unit| (unit, &stage.unit_kernel_sources));
    let graphs = first_unit.into_iter().chain([(&stage.head, &stage.head_kernel_sources)]);
    graphs.flat_map(|(graph, sources)| {
        (0..graph.nodes().len())
            .filter_map(|node_index| PatchSpec::for_node(graph, node_index, sources))
    })
}

/// Initializes the nodes of one stage in order, with a checkpoint for each node.
pub struct FilterInitializer<'a, 'b> {
    context: &'a FitContext<'a>,
    rng: ChaCha8Rng,
    pub reporter: &'a mut Reporter<'b>,
    /// The number of nodes visited so far, which identifies a node's checkpoint.
    visited_node_count: usize,
}

impl<'a, 'b> FilterInitializer<'a, 'b> {
    pub fn new(context: &'a FitContext, rng: ChaCha8Rng, reporter: &'a mut Reporter<'b>) -> Self {
        Self { context, rng, reporter, visited_node_count: 0 }
    }

    /// Computes the weights of the nodes at `node_indices` of `graph`, each from its input on the
    /// training images. `graph` follows `input_units`. `head_weights` is the matrix of the solved
    /// head, or empty before the head is solved.
    pub fn initialize_nodes(
        &mut self,
        input_units: &[&Graph],
        graph: &mut Graph,
        node_indices: Range<usize>,
        sources: &KernelSources,
        head_weights: &[f32],
    ) -> Result<()> {
        let ranks = self.context.ranks();
        let job = self.context.job;
        for node_index in node_indices {
            let fit_fraction = if head_weights.is_empty() { 0.0 } else { 1.0 };
            self.reporter.emit_progress_or_cancel(Phase::Kernels, fit_fraction)?;
            self.visited_node_count += 1;
            let checkpoint_key = format!("node-{}", self.visited_node_count);
            let node = &graph.nodes()[node_index];
            let mut weights =
                Vec::from_iter(node.tensors.iter().map(|tensor| vec![0.0; tensor.value_count()]));
            let mut slices = Vec::from_iter(weights.iter_mut().map(Vec::as_mut_slice));
            if let Some(rng_position) = job.checkpoints.load(&checkpoint_key, &mut slices)? {
                self.rng.set_word_pos(rng_position);
                graph.set_weights(node_index, weights);
                continue;
            }
            let Some(spec) = PatchSpec::for_node(graph, node_index, sources) else { continue };
            let prefix = graph.clone_prefix(node.inputs[0]);
            let patches = Patches::sample(self.context, input_units, prefix, &spec, &mut self.rng)?;
            weights = match spec.source {
                None => [&node.weights[..2], &[patches.mean.clone(), patches.compute_variances()]]
                    .concat(),
                Some(source) => {
                    let class_count = job.data.classes.len();
                    let kernels = kernels::compute_kernels(
                        source,
                        &patches,
                        spec.filter_count,
                        head_weights,
                        class_count,
                        self.reporter,
                    );
                    ranks.synchronize_errors(kernels)?.into()
                }
            };
            drop(patches);
            weights.iter_mut().for_each(|values| ranks.broadcast_slice(values));
            let slices = Vec::from_iter(weights.iter().map(Vec::as_slice));
            job.checkpoints.save_if_due(
                &checkpoint_key,
                true,
                &self.rng.get_word_pos(),
                &slices,
            )?;
            graph.set_weights(node_index, weights);
        }
        Ok(())
    }
}
