//! Lowers a stage to the forward and backward pass of one training step, and estimates its memory.

use flcnn_compute::{PersistentBuffer, Shape};
use flcnn_model::{Graph, Lowering, Mode};

use crate::recipe::GradientSolver;
use crate::solver::memory::{BytesPerWeight, estimate_activation_bytes};
use crate::solver::{CostModel, Stage};

/// The maximum batch size for the batch norm statistics of per-epoch validation.
pub const VALIDATION_BATCH_SIZE: usize = 64;

/// Lowers `frozen_units` and `stage` with the loss of `settings`. Returns the lowering and the
/// accumulator of the loss and the correct count.
pub fn lower_training_step<'a>(
    frozen_units: impl IntoIterator<Item = &'a Graph>,
    stage: &Stage,
    settings: &GradientSolver,
    image_shape: Shape,
    batch_size: usize,
) -> (Lowering, PersistentBuffer) {
    let (mut lowering, images) = Lowering::new(batch_size, image_shape, stage.augment.fill);
    let mut value = lowering.lower_chain(frozen_units, images, Mode::Frozen);
    for (graph, frozen_count) in stage.iter_graphs().zip(iter_frozen_node_counts(stage)) {
        value = lowering.lower_graph(graph, frozen_count, value, stage.get_training_mode());
    }
    let loss_accumulator = lowering.add_backward_pass(&value, settings.build_loss());
    (lowering, loss_accumulator)
}

/// Iterates over the trainable tensors of `stage`, in the order of `Lowering::parameters`.
pub fn iter_trainable_tensors(stage: &mut Stage) -> impl Iterator<Item = &mut Vec<f32>> {
    let mode = stage.get_training_mode();
    let graphs = iter_frozen_node_counts(stage).zip(stage.iter_graphs_mut());
    let tensors = graphs.flat_map(|(frozen_count, graph)| {
        graph.iter_weights_mut().filter(move |(node_index, ..)| *node_index >= frozen_count)
    });
    tensors.filter(move |(_, tensor, _)| mode.is_trainable(tensor.kind)).map(|(.., values)| values)
}

/// Iterates over the number of leading frozen nodes of each graph of `stage`.
fn iter_frozen_node_counts(stage: &Stage) -> impl Iterator<Item = usize> + use<> {
    std::iter::once(stage.count_frozen_nodes()).chain(std::iter::repeat(0))
}

/// Returns the bytes that training with `batch_size` images per rank adds to the base bytes of
/// `cost_model`.
pub fn estimate_training_bytes(
    cost_model: &CostModel,
    settings: &GradientSolver,
    batch_size: usize,
) -> f64 {
    let CostModel { stage, budget, frozen_units, ref result, .. } = *cost_model;
    let footprint = budget.footprint;
    let frozen_units = Vec::from_iter(frozen_units.iter().map(Graph::with_placeholder_weights));
    let mut stage = stage.clone();
    stage.iter_graphs_mut().for_each(|graph| *graph = graph.with_placeholder_weights());
    let frozen_units = frozen_units.iter().take(stage.input_unit_count.unwrap_or(usize::MAX));
    let image_shape = result.units[0].input_shape();
    let (lowering, _) =
        lower_training_step(frozen_units, &stage, settings, image_shape, batch_size);
    let activation_bytes = lowering.program.estimate_activation_bytes(footprint);

    // A dense layer copies its input and its input gradient as f32.
    let max_head_values = stage.head.shapes().iter().map(|shape| shape.value_count()).max();
    let dense_copy_bytes = 12.0 * (batch_size * max_head_values.unwrap_or(0)) as f64;
    let sum_weights =
        |kernel, other| BytesPerWeight { kernel, other }.sum_over(stage.iter_graphs());
    let gradient_bytes = sum_weights(16.0, 4.0);
    let per_thread_gradient_bytes = sum_weights(16.0, 0.0) * footprint.thread_count as f64;
    // Between epochs, a checkpoint copies the weights and the optimizer state, or validation runs.
    let validation_batch_size = batch_size.min(VALIDATION_BATCH_SIZE);
    let epoch_end_bytes = sum_weights(12.0, 12.0)
        + estimate_activation_bytes(result, validation_batch_size, footprint);
    // The all-reduce stores copies of the gradients, their sums, and the network's buffers.
    let all_reduce_bytes = if budget.world_size > 1 { sum_weights(16.0, 16.0) } else { 0.0 };
    activation_bytes
        + dense_copy_bytes
        + gradient_bytes
        + per_thread_gradient_bytes
        + epoch_end_bytes
        + all_reduce_bytes
}
