//! Computes logits from the inputs of the heads' last layers, without running the units.

use flcnn_compute::{ActivationBuffer, Device, Runner, Sample, Step};
use flcnn_runtime::{Error, Result};

use super::choose_inference_batch_size;
use crate::graph::{Graph, Layer};
use crate::lowering::{Lowering, Mode};
use crate::model::{Head, Model};

/// The classifiers of a model on a device. They run the kernels that the whole model would run.
pub struct ClassifierRunner {
    runner: Box<dyn Runner>,
    batch_size: usize,
    /// The input of each head's classifier.
    inputs: Vec<ActivationBuffer>,
    logits: ActivationBuffer,
}

impl ClassifierRunner {
    /// Returns whether each head of `model` ends in a dense layer on a single pixel. A device may
    /// round a buffer of several pixels, so splitting a head there would change the logits.
    pub fn is_supported(model: &Model) -> bool {
        let has_classifier = |Head { graph, .. }: &Head| {
            graph.nodes().last().is_some_and(|node| {
                matches!(node.layer, Layer::Dense { .. })
                    && node.inputs == [graph.nodes().len() - 1]
                    && graph.last_input_shape().pixel_count() == 1
            })
        };
        !model.heads.is_empty() && model.heads.iter().all(has_classifier)
    }

    /// Loads the last layer of each head of `model`, which must be [supported](Self::is_supported).
    pub fn new(model: &Model, device: &dyn Device) -> Result<Self> {
        let batch_size = choose_inference_batch_size(model.graphs());
        let mut lowering = Lowering::without_images(batch_size);
        let mut terms = Vec::new();
        for head in &model.heads {
            let node = head.graph.nodes().last().expect("a head has a layer");
            let mut classifier = Graph::new(head.graph.last_input_shape());
            classifier.push(node.layer).expect("the head has this layer on this shape");
            classifier.set_weights(0, node.weights.clone());
            let input = lowering.add_input(classifier.input_shape());
            terms.push((head.weight, lowering.lower_graph(&classifier, 0, input, Mode::Frozen)));
        }
        let inputs = lowering.program.host_visible.clone();
        let logits = lowering.add_output(terms);
        Ok(Self { runner: device.load(lowering.program)?, batch_size, inputs, logits })
    }

    /// Returns the number of logits for one sample.
    pub fn class_count(&self) -> usize {
        self.logits.shape.value_count()
    }

    /// Writes one row of `logits` for each row of `features`, which concatenates the inputs of the
    /// classifiers. Fails if a logit is not finite.
    pub fn run(&mut self, features: &[f32], logits: &mut [f32]) -> Result<()> {
        let feature_count: usize = self.inputs.iter().map(|input| input.shape.value_count()).sum();
        let logit_batches = logits.chunks_mut(self.batch_size * self.class_count());
        for (batch, logits) in features.chunks(self.batch_size * feature_count).zip(logit_batches) {
            let mut offset = 0;
            for &input in &self.inputs {
                let length = input.shape.value_count();
                let rows = batch.chunks(feature_count).map(|row| &row[offset..][..length]);
                self.runner.write_activations(input, &Vec::from_iter(rows).concat())?;
                offset += length;
            }
            let sample_count = batch.len() / feature_count;
            self.runner.run(&vec![Sample::default(); sample_count], Step::FIRST)?;
            logits.copy_from_slice(&self.runner.read_activations(self.logits, sample_count)?);
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(Error::NonFiniteLogits);
            }
        }
        Ok(())
    }
}
