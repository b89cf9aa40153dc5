//! Computes class probabilities for images in memory.

use std::sync::Arc;

use flcnn_compute::formulas::{argmax, softmax};
use flcnn_compute::{Device, Pixels, Sample, Shape};
use flcnn_runtime::{Error, Result};

use super::{BatchRunner, ExtraOutputs};
use crate::model::Model;
use crate::novelty::{NOVELTY_THRESHOLD, NoveltyDetector};

/// A model loaded on a device. An image's prediction never depends on the other images in a call.
pub struct Predictor {
    runner: BatchRunner,
    image_shape: Shape,
    class_count: usize,
    novelty_detector: Option<NoveltyDetector>,
    /// The length of [`Prediction::embedding`].
    embedding_length: usize,
}

/// Selects the optional fields of each [`Prediction`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PredictionOutputs {
    /// Fills [`Prediction::embedding`].
    pub embedding: bool,
    /// Fills [`Prediction::features`].
    pub features: bool,
}

/// The output of a model for one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// The probability of each of the model's classes.
    pub probabilities: Vec<f32>,
    /// The last unit's output in HWC order. Empty unless [`Predictor::with_features`] was used.
    pub features: Vec<f32>,
    /// The concatenated inputs of the heads' last layers. Empty unless [`PredictionOutputs`] selects it.
    pub embedding: Vec<f32>,
    /// How unlike the training images the image is. About 5% of new images of the training kind score
    /// above 1. `None` if the model has no novelty detector.
    pub novelty: Option<f32>,
}

impl Prediction {
    /// Returns the index of the most probable class.
    pub fn class(&self) -> usize {
        argmax(&self.probabilities)
    }

    /// Returns whether the novelty score is above its threshold.
    pub fn is_unknown(&self) -> bool {
        self.novelty.is_some_and(|novelty| novelty > NOVELTY_THRESHOLD)
    }
}

impl Predictor {
    /// Loads `model` on `device`.
    pub fn new(model: &Model, device: &dyn Device) -> Result<Self> {
        Self::with_outputs(model, device, PredictionOutputs::default())
    }

    /// Like [`Self::new`], but the predictions include features.
    pub fn with_features(model: &Model, device: &dyn Device) -> Result<Self> {
        Self::with_outputs(model, device, PredictionOutputs { embedding: false, features: true })
    }

    /// Like [`Self::new`], but the predictions include `outputs`.
    pub fn with_outputs(
        model: &Model,
        device: &dyn Device,
        outputs: PredictionOutputs,
    ) -> Result<Self> {
        let PredictionOutputs { embedding, features } = outputs;
        let novelty_inputs = model.novelty_detector.as_ref().map(|detector| detector.inputs);
        Ok(Self {
            runner: BatchRunner::for_model(
                model,
                device,
                ExtraOutputs { novelty_inputs, embedding, features },
            )?,
            image_shape: model.preprocessing.shape,
            class_count: model.classes.len(),
            novelty_detector: model.novelty_detector.clone(),
            embedding_length: if embedding { model.count_embedding_values() } else { 0 },
        })
    }

    /// Returns a prediction for each image in `pixels`, the concatenated outputs of the model's
    /// [`preprocessing`](Model::preprocessing).
    pub fn predict(
        &mut self,
        pixels: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Vec<Prediction>> {
        let byte_count = pixels.as_ref().len();
        let image_bytes = self.image_shape.value_count();
        if !byte_count.is_multiple_of(image_bytes) {
            return Err(Error::InvalidInput(format!(
                "expected a multiple of {image_bytes} bytes for {} images, found {byte_count} bytes",
                self.image_shape
            )));
        }
        let pixels: Pixels = Arc::new(pixels);
        let create_sample = |image_index| Sample { image_index, ..Sample::default() };
        let samples = Vec::from_iter((0..(byte_count / image_bytes) as u32).map(create_sample));
        let row_length = self.runner.row_length();
        let mut predictions = Vec::new();
        // Converting one batch at a time avoids holding all features twice.
        for batch in samples.chunks(self.runner.batch_size()) {
            let mut rows = vec![0.0; batch.len() * row_length];
            self.runner.run(batch, &mut rows, |batch| Ok((pixels.clone(), batch.to_vec())))?;
            for row in rows.chunks_mut(row_length) {
                let (logits, row) = row.split_at_mut(self.class_count);
                let detector = self.novelty_detector.as_ref();
                let (novelty_inputs, row) =
                    row.split_at(detector.map_or(0, NoveltyDetector::count_inputs));
                let (embedding, features) = row.split_at(self.embedding_length);
                softmax(logits);
                predictions.push(Prediction {
                    probabilities: logits.into(),
                    features: features.into(),
                    embedding: embedding.into(),
                    novelty: detector.map(|detector| detector.compute_score(novelty_inputs)),
                });
            }
        }
        Ok(predictions)
    }
}
