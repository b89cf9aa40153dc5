//! Upper estimates of the host memory of datasets and of frozen models. Activation buffers are
//! estimated by lowering the graphs and planning their arena, exactly as a device does.

use flcnn_compute::{Fill, Footprint};
use flcnn_data::{DETECTOR_BYTES_PER_IMAGE, Dataset};
use flcnn_model::{Graph, Head, Lowering, Model, ParameterKind, choose_inference_batch_size};
use flcnn_runtime::{Error, Result};

use super::FrozenBackboneSpec;

/// The bytes of the executable, its thread stacks, and the free memory that the allocator retains.
pub const PROCESS_BYTES: f64 = 70e6;

/// The bytes of an image's name, its entries in index lists, and its duplicate detection data.
pub const BYTES_PER_IMAGE: usize = 450 + DETECTOR_BYTES_PER_IMAGE;

/// The bytes to store, run and save one weight of a frozen convolution.
pub const BYTES_PER_FROZEN_KERNEL_WEIGHT: f64 = 28.0;

/// The memory cost of one weight. A convolution kernel costs more, because devices transform it.
#[derive(Clone, Copy)]
pub(super) struct BytesPerWeight {
    pub kernel: f64,
    pub other: f64,
}

impl BytesPerWeight {
    /// Returns the total for all weights of `graphs`.
    pub fn sum_over<'a>(self, graphs: impl IntoIterator<Item = &'a Graph>) -> f64 {
        let tensors = graphs.into_iter().flat_map(Graph::iter_weights);
        let tensor_bytes = tensors.map(|(_, tensor, _)| {
            let is_kernel = tensor.kind == ParameterKind::Kernel;
            tensor.value_count() as f64 * if is_kernel { self.kernel } else { self.other }
        });
        tensor_bytes.sum()
    }
}

/// Returns the bytes that stay allocated for a whole run on `datasets`.
pub fn estimate_resident_bytes<'a>(datasets: impl IntoIterator<Item = &'a Dataset>) -> f64 {
    PROCESS_BYTES + datasets.into_iter().map(estimate_dataset_bytes).sum::<f64>()
}

/// Returns the bytes of the pixels and the metadata that `data` keeps in memory.
pub fn estimate_dataset_bytes(data: &Dataset) -> f64 {
    (data.resident_bytes() + BYTES_PER_IMAGE * data.count_stored_images()) as f64
}

/// Fails with `Error::MemoryBudgetExceeded` if `required_bytes` exceeds `budget_bytes`. The
/// reported amount and every larger amount suffice, even though `datasets` that are paged from disk
/// under `budget_bytes` may then be loaded into memory.
pub fn validate_budget<'a>(
    required_bytes: f64,
    budget_bytes: usize,
    datasets: impl IntoIterator<Item = &'a Dataset>,
) -> Result<()> {
    if required_bytes <= budget_bytes as f64 {
        return Ok(());
    }
    let measure_pixels = |data: &Dataset| {
        let image_count = data.count_stored_images().div_ceil(data.ranks().world_size());
        (image_count * data.train.shape().value_count(), data.resident_bytes())
    };
    let mut pixel_sizes = Vec::from_iter(datasets.into_iter().map(measure_pixels));
    pixel_sizes.sort_unstable();
    let mut required_bytes = required_bytes.ceil() as usize;
    let mut unpaged_bytes = required_bytes;
    for (pixel_bytes, resident_bytes) in pixel_sizes {
        unpaged_bytes += pixel_bytes.saturating_sub(resident_bytes);
        // A dataset is loaded into memory if the budget is at least four times its pixel bytes.
        if 4 * pixel_bytes < unpaged_bytes {
            required_bytes = unpaged_bytes;
        }
    }
    Err(Error::MemoryBudgetExceeded { required_bytes, budget_bytes })
}

/// Returns the bytes that a device allocates to load and run `model`, excluding the model itself.
/// The weights of `model` may be empty.
pub fn estimate_runner_bytes(model: &Model, footprint: Footprint) -> f64 {
    let spec = FrozenBackboneSpec::from_model(model, &Graph::new(model.preprocessing().shape));
    estimate_inference_bytes(&spec, BytesPerWeight { kernel: 20.0, other: 12.0 }, footprint)
}

/// Returns the bytes to store, run and save a model with the architecture `spec`.
pub(super) fn estimate_model_bytes(spec: &FrozenBackboneSpec, footprint: Footprint) -> f64 {
    let weight_cost = BytesPerWeight { kernel: BYTES_PER_FROZEN_KERNEL_WEIGHT, other: 16.0 };
    estimate_inference_bytes(spec, weight_cost, footprint)
}

fn estimate_inference_bytes(
    spec: &FrozenBackboneSpec,
    weight_cost: BytesPerWeight,
    footprint: Footprint,
) -> f64 {
    let batch_size = choose_inference_batch_size(spec.iter_graphs());
    // Each thread buffers some Winograd-transformed tiles of the widest layer.
    let shapes = spec.iter_graphs().flat_map(Graph::shapes).filter(|shape| shape.pixel_count() > 1);
    let tile_value_count = shapes.map(|shape| (4000 + 30 * shape.width) * shape.channels).max();
    let thread_bytes = 4e6 + 4.0 * tile_value_count.unwrap_or(0) as f64;
    weight_cost.sum_over(spec.iter_graphs())
        + estimate_activation_bytes(spec, batch_size, footprint)
        + footprint.thread_count as f64 * thread_bytes
}

/// Returns the bytes of the activation buffers for inference with `spec` at `batch_size`. The
/// outputs of the last unit and of every head are readable by the host.
pub(super) fn estimate_activation_bytes(
    spec: &FrozenBackboneSpec,
    batch_size: usize,
    footprint: Footprint,
) -> f64 {
    let units = Vec::from_iter(spec.units.iter().map(Graph::with_placeholder_weights));
    let heads = Vec::from_iter(
        spec.heads
            .iter()
            .map(|head| Head { graph: head.graph.with_placeholder_weights(), ..*head }),
    );
    let (mut lowering, images) = Lowering::new(batch_size, units[0].input_shape(), Fill::default());
    let (features, logits) = lowering.lower_frozen(&Vec::from_iter(&units), &heads, images);
    for output in logits.into_iter().chain([features]) {
        lowering.add_output(vec![(1.0, output)]);
    }
    lowering.program.estimate_activation_bytes(footprint)
}
