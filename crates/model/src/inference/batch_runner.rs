//! The inference loop of prediction, scoring and feature extraction.

use flcnn_compute::{ActivationBuffer, Device, Fill, Pixels, Program, Runner, Sample, Shape, Step};
use flcnn_runtime::{Error, Result};

use crate::graph::{Graph, ParameterKind};
use crate::lowering::{Lowering, Mode};
use crate::model::{Head, Model};
use crate::novelty::{NoveltyInputs, create_pooling_graph};

const MAX_BATCH_SIZE: usize = 128;
/// The number of activation values that fit in a CPU cache.
const CACHED_VALUE_COUNT: usize = 1 << 21;
/// The size of a Winograd-transformed kernel, relative to the kernel.
const TRANSFORMED_KERNEL_FACTOR: usize = 4;

/// Returns the batch size for frozen `graphs`. The largest activation buffer fits in the CPU cache,
/// unless the weights are larger than the cache: they are read from memory once for each batch.
pub fn choose_inference_batch_size<'a>(graphs: impl Iterator<Item = &'a Graph>) -> usize {
    let mut max_value_count = 1;
    let mut weight_count = 0;
    for graph in graphs {
        let value_counts = graph.shapes().iter().map(|shape| shape.value_count());
        max_value_count = value_counts.fold(max_value_count, usize::max);
        for (_, tensor, _) in graph.iter_weights() {
            let is_kernel = tensor.kind == ParameterKind::Kernel;
            weight_count +=
                tensor.value_count() * if is_kernel { TRANSFORMED_KERNEL_FACTOR } else { 1 };
        }
    }
    (weight_count.max(CACHED_VALUE_COUNT) / max_value_count).clamp(1, MAX_BATCH_SIZE)
}

/// The values to compute for each image in addition to its logits, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExtraOutputs {
    /// The groups of a novelty detector.
    pub novelty_inputs: Option<NoveltyInputs>,
    /// The concatenated inputs of the heads' last layers.
    pub embedding: bool,
    /// The last unit's output.
    pub features: bool,
}

/// Frozen graphs on a device, which compute one row of values for each sample. A row does not depend
/// on the other samples.
pub struct BatchRunner {
    runner: Box<dyn Runner>,
    batch_size: usize,
    /// The buffers whose values are concatenated to a row.
    outputs: Vec<ActivationBuffer>,
    create_non_finite_error: fn() -> Error,
}

impl BatchRunner {
    /// Loads `units`, and the `branches` on top of them. A row is the output of each branch.
    pub fn for_branches(
        device: &dyn Device,
        image_shape: Shape,
        fill: Fill,
        units: &[&Graph],
        branches: &[Head],
    ) -> Result<Self> {
        let graphs = units.iter().copied().chain(branches.iter().map(|branch| &branch.graph));
        let batch_size = choose_inference_batch_size(graphs);
        let (mut lowering, images) = Lowering::new(batch_size, image_shape, fill);
        for output in lowering.lower_frozen(units, branches, images).1 {
            lowering.add_output(vec![(1.0, output)]);
        }
        Self::load(lowering.program, device, || Error::NonFiniteFeatures)
    }

    /// Loads `model`. A row is the logits, followed by the selected `outputs`.
    pub fn for_model(model: &Model, device: &dyn Device, outputs: ExtraOutputs) -> Result<Self> {
        let batch_size = choose_inference_batch_size(model.graphs());
        let (mut lowering, images) =
            Lowering::new(batch_size, model.preprocessing.shape, Fill::default());
        let units = Vec::from_iter(model.units.iter().map(|unit| &unit.graph));
        let early_branch =
            outputs.novelty_inputs.and_then(|inputs| inputs.create_early_branch(model));
        let branches = Vec::from_iter(model.heads.iter().chain(&early_branch));
        let (features, mut branch_values) = lowering.lower_frozen_values(&units, &branches, images);
        let head_logits = model
            .heads
            .iter()
            .zip(&mut branch_values)
            .filter_map(|(head, values)| Some((head.weight, values.pop()?)));
        lowering.add_output(head_logits.collect());
        let last_inputs = Vec::from_iter(branch_values.iter_mut().filter_map(Vec::pop));
        for (branch, value) in
            branches.iter().zip(&last_inputs).filter(|_| outputs.novelty_inputs.is_some())
        {
            let pooling = create_pooling_graph(branch).map_err(Error::InvalidInput)?;
            let pooled = lowering.lower_graph(&pooling, 0, value.clone(), Mode::Frozen);
            lowering.add_output(vec![(1.0, pooled)]);
        }
        let embedding =
            last_inputs.into_iter().take(model.heads.len()).filter(|_| outputs.embedding);
        for value in embedding.chain(outputs.features.then_some(features)) {
            lowering.add_output(vec![(1.0, value)]);
        }
        Self::load(lowering.program, device, || Error::NonFiniteLogits)
    }

    fn load(
        program: Program,
        device: &dyn Device,
        create_non_finite_error: fn() -> Error,
    ) -> Result<Self> {
        let batch_size = program.batch_size;
        let outputs = program.host_visible.clone();
        Ok(Self { runner: device.load(program)?, batch_size, outputs, create_non_finite_error })
    }

    /// Returns the maximum number of samples in one device call.
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Returns the number of values for one sample.
    pub fn row_length(&self) -> usize {
        self.outputs.iter().map(|output| output.shape.value_count()).sum()
    }

    /// Writes one row for each of the `samples` to `rows`. Fails if a value is not finite.
    ///
    /// `load_batch` returns pixels that contain the images of a batch, and the samples of that batch
    /// with image indices into these pixels.
    pub fn run(
        &mut self,
        samples: &[Sample],
        rows: &mut [f32],
        load_batch: impl Fn(&[Sample]) -> Result<(Pixels, Vec<Sample>)>,
    ) -> Result<()> {
        let row_length = self.row_length();
        assert_eq!(rows.len(), samples.len() * row_length, "expected one row for each sample");
        let row_batches = rows.chunks_mut(self.batch_size * row_length);
        for (samples, rows) in samples.chunks(self.batch_size).zip(row_batches) {
            let (pixels, samples) = load_batch(samples)?;
            self.runner.set_images(pixels)?;
            self.runner.run(&samples, Step::FIRST)?;
            let mut offset = 0;
            for &output in &self.outputs {
                let values = self.runner.read_activations(output, samples.len())?;
                // Unlike `all`, a fold without an early exit is vectorized.
                if !values.iter().fold(true, |is_finite, value| is_finite & value.is_finite()) {
                    return Err((self.create_non_finite_error)());
                }
                let length = output.shape.value_count();
                for (row, values) in rows.chunks_mut(row_length).zip(values.chunks(length)) {
                    row[offset..offset + length].copy_from_slice(values);
                }
                offset += length;
            }
        }
        Ok(())
    }
}
