//! Weight initialization: random, or warm-started from the previous stage's head.

use flcnn_model::{Graph, ParameterKind, TensorSpec};
use rand::prelude::*;

use super::Stage;
use crate::recipe::{Init, KernelSource, KernelSources};

/// Initializes every trainable tensor of `stage`.
pub fn initialize_weights(stage: &mut Stage, init: Init, rng: &mut impl Rng) {
    for (_, tensor, values) in stage.iter_graphs_mut().flat_map(Graph::iter_weights_mut) {
        *values = match tensor.kind {
            ParameterKind::Kernel | ParameterKind::Matrix => sample_weights(tensor, init, rng),
            ParameterKind::Scale | ParameterKind::LayerScale => vec![1.0; tensor.value_count()],
            ParameterKind::Bias => vec![0.0; tensor.value_count()],
            ParameterKind::Statistic => continue,
        };
    }
    if let Some(unit) = stage.units.first_mut() {
        center_kernels(unit, &stage.unit_kernel_sources);
    }
    center_kernels(&mut stage.head, &stage.head_kernel_sources);
}

/// Subtracts the mean over the window from each kernel of `graph` whose source has `zero_mean`.
fn center_kernels(graph: &mut Graph, sources: &KernelSources) {
    for (node_index, tensor, values) in graph.iter_weights_mut() {
        let has_zero_mean =
            sources.get(&node_index) == Some(&KernelSource::Random { zero_mean: true });
        if !has_zero_mean || tensor.kind != ParameterKind::Kernel {
            continue;
        }
        let tap_len = tensor.dimensions[2] * tensor.dimensions[3];
        let tap_count = values.len() / tap_len;
        for offset in 0..tap_len {
            let mean = values[offset..].iter().step_by(tap_len).sum::<f32>() / tap_count as f32;
            values[offset..].iter_mut().step_by(tap_len).for_each(|weight| *weight -= mean);
        }
    }
}

/// Copies the tensors of `head` to `stage` in order, until the first tensor whose spec differs. If
/// that tensor is in the last layer of `head`, then `stage` only inserts layers before the
/// classifier, and the classifier is copied too.
pub fn warm_start_from_head(stage: &mut Stage, head: &Graph) {
    let targets = stage.iter_graphs_mut().flat_map(Graph::iter_weights_mut);
    let mut mismatch_index = None;
    for ((_, tensor, values), (node_index, source_tensor, source_values)) in
        targets.zip(head.iter_weights())
    {
        if tensor != source_tensor {
            mismatch_index = Some(node_index);
            break;
        }
        values.clone_from(source_values);
    }
    let [source_index, target_index] = [head, &stage.head].map(|graph| graph.nodes().len() - 1);
    let classifier = &head.nodes()[source_index];
    if mismatch_index == Some(source_index)
        && classifier.tensors == stage.head.nodes()[target_index].tensors
    {
        stage.head.set_weights(target_index, classifier.weights.clone());
    }
}

/// Samples the initial values of a convolution kernel or a dense matrix.
fn sample_weights(tensor: &TensorSpec, init: Init, rng: &mut impl Rng) -> Vec<f32> {
    let [height, width, input_count, output_count] = match tensor.dimensions[..] {
        [height, width, input_count, output_count] => [height, width, input_count, output_count],
        _ => [1, 1, tensor.dimensions[0], tensor.dimensions[1]],
    };
    let tap_count = height * width;
    let bound = match init {
        Init::Glorot => (6.0 / (tap_count * (input_count + output_count)) as f32).sqrt(),
        Init::Uniform | Init::Identity => (1.0 / (tap_count * input_count) as f32).sqrt(),
    };
    let mut values = Vec::from_iter(
        (0..tensor.value_count()).map(|_| (2.0 * rng.random::<f32>() - 1.0) * bound),
    );
    if init == Init::Identity && tensor.kind == ParameterKind::Kernel {
        let center_tap = (height - 1) / 2 * width + (width - 1) / 2;
        for (row_index, row) in values.chunks_mut(output_count).enumerate() {
            for (channel, weight) in row.iter_mut().enumerate().take(input_count) {
                *weight = f32::from(row_index == center_tap * input_count + channel);
            }
        }
    }
    values
}
