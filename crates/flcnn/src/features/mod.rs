//! Computes the outputs of frozen graphs for the images of a dataset.
//!
//! This is the only module that transfers the pixels of a [`Split`] to a device. It also hides
//! which rank stores an image: [`FeatureSource::for_each_row`] yields every row on every rank.
//! The inputs of classifiers on pretrained units are cached.

mod cached_extractor;
#[cfg(test)]
mod tests;

use flcnn_compute::{Device, Fill, Runner, Sample, Shape, Step};
use flcnn_data::{Dataset, Example, Split};
use flcnn_model::{
    BatchRunner, ClassifierRunner, ExtraOutputs, Graph, Head, Model, NoveltyInputs, Unit,
};
use flcnn_runtime::{Error, Result};

use crate::metrics::{LabeledPrediction, SplitPredictions};
use cached_extractor::CachedExtractor;

/// The number of batches that each rank computes between two all-gather operations.
const BATCHES_PER_CHUNK: usize = 16;
/// With long rows a chunk has fewer batches, so that each rank buffers at most this many values.
const MAX_BUFFERED_VALUES: usize = 1 << 20;

/// Frozen graphs on a device, which map each view of an image (a [`Sample`]) to a row of values.
/// A row depends only on the weights, the pixels and the view, and never on the rest of its batch.
pub struct FeatureSource<'a> {
    backend: Backend<'a>,
    image_shape: Shape,
}

/// The backend depends on the graphs and the device, and never on the content of the cache.
enum Backend<'a> {
    Uncached(BatchRunner),
    CachedFeatures(CachedExtractor<'a>),
    /// With `true`, a row also contains the extractor's features.
    CachedLogits(CachedExtractor<'a>, ClassifierRunner, bool),
}

impl<'a> FeatureSource<'a> {
    /// Loads `units` and the `branches` on top of them. A row concatenates the branches' outputs.
    /// `fill` pads shifted views. The rows are not cached.
    pub fn new(
        device: &dyn Device,
        image_shape: Shape,
        fill: Fill,
        units: &[&Graph],
        branches: &[Head],
    ) -> Result<Self> {
        let runner = BatchRunner::for_branches(device, image_shape, fill, units, branches)?;
        Ok(Self { backend: Backend::Uncached(runner), image_shape })
    }

    /// Like [`Self::new`], but a row concatenates the inputs of the last layers of `heads`. The rows
    /// may be cached if they depend only on the first `pretrained_unit_count` units.
    pub fn for_classifier_inputs(
        device: &'a dyn Device,
        image_shape: Shape,
        fill: Fill,
        units: &[&'a Graph],
        pretrained_unit_count: usize,
        heads: &[Head],
    ) -> Result<Self> {
        let branches = remove_classifiers(heads);
        let pretrained_units = &units[..pretrained_unit_count];
        match CachedExtractor::new(device, image_shape, fill, pretrained_units, &branches) {
            Some(extractor) => {
                Ok(Self { backend: Backend::CachedFeatures(extractor), image_shape })
            }
            None => Self::new(device, image_shape, fill, units, &branches),
        }
    }

    /// Loads `model`. A row contains the logits of the model.
    pub fn for_logits(model: &'a Model, device: &'a dyn Device) -> Result<Self> {
        Self::for_model(model, device, None)
    }

    /// Loads `model`. A row contains its logits, followed by the groups of `novelty_inputs`.
    pub fn for_model(
        model: &'a Model,
        device: &'a dyn Device,
        novelty_inputs: Option<NoveltyInputs>,
    ) -> Result<Self> {
        let image_shape = model.preprocessing().shape;
        let pretrained_units = &model.units()[..count_pretrained_units(model.units())];
        let units = Vec::from_iter(pretrained_units.iter().map(|unit| &unit.graph));
        let reads_early_map = novelty_inputs.is_some_and(|inputs| inputs.early_map.is_some());
        let extractor = (ClassifierRunner::is_supported(model) && !reads_early_map).then(|| {
            let branches = remove_classifiers(model.heads());
            CachedExtractor::new(device, image_shape, Fill::default(), &units, &branches)
        });
        let backend = match extractor.flatten() {
            Some(extractor) => Backend::CachedLogits(
                extractor,
                ClassifierRunner::new(model, device)?,
                novelty_inputs.is_some(),
            ),
            None => {
                let outputs = ExtraOutputs { novelty_inputs, ..ExtraOutputs::default() };
                Backend::Uncached(BatchRunner::for_model(model, device, outputs)?)
            }
        };
        Ok(Self { backend, image_shape })
    }

    /// Returns the maximum number of samples in one device call.
    pub fn batch_size(&self) -> usize {
        match &self.backend {
            Backend::Uncached(runner) => runner.batch_size(),
            Backend::CachedFeatures(extractor) | Backend::CachedLogits(extractor, ..) => {
                extractor.batch_size()
            }
        }
    }

    fn row_length(&self) -> usize {
        match &self.backend {
            Backend::Uncached(runner) => runner.row_length(),
            Backend::CachedFeatures(extractor) => extractor.row_length(),
            Backend::CachedLogits(extractor, classifier, includes_features) => {
                classifier.class_count() + usize::from(*includes_features) * extractor.row_length()
            }
        }
    }

    /// Returns whether the rows of a repeated image come from the cache.
    pub fn is_cached(&self) -> bool {
        !matches!(self.backend, Backend::Uncached(_))
    }

    /// Writes one row for each of `samples` to `rows`. This rank must store their `images`.
    pub fn read_local(
        &mut self,
        images: &Split,
        samples: &[Sample],
        rows: &mut [f32],
    ) -> Result<()> {
        let row_length = self.row_length();
        match &mut self.backend {
            Backend::Uncached(runner) => {
                runner.run(samples, rows, |batch| Ok(images.load_batch(batch)?))
            }
            Backend::CachedFeatures(extractor) => extractor.read_rows(images, samples, rows),
            Backend::CachedLogits(extractor, classifier, _) => {
                let batch_size = extractor.batch_size();
                let class_count = classifier.class_count();
                for (batch, rows) in
                    samples.chunks(batch_size).zip(rows.chunks_mut(batch_size * row_length))
                {
                    let mut features = vec![0.0; batch.len() * extractor.row_length()];
                    match extractor.read_rows(images, batch, &mut features) {
                        Err(Error::NonFiniteFeatures) => return Err(Error::NonFiniteLogits),
                        result => result?,
                    }
                    let mut logits = vec![0.0; batch.len() * class_count];
                    classifier.run(&features, &mut logits)?;
                    let parts =
                        logits.chunks(class_count).zip(features.chunks(extractor.row_length()));
                    for (row, (logits, features)) in rows.chunks_mut(row_length).zip(parts) {
                        row[..class_count].copy_from_slice(logits);
                        row[class_count..].copy_from_slice(&features[..row_length - class_count]);
                    }
                }
                Ok(())
            }
        }
    }

    /// Calls `visit` with each example of `images`, in order, and the row of its unaugmented view.
    /// All ranks must call this method.
    pub fn for_each_row(
        &mut self,
        images: &Split,
        mut visit: impl FnMut(Example, &[f32]),
    ) -> Result<()> {
        if images.shape() != self.image_shape {
            return Err(Error::InvalidInput(format!(
                "the images are {}, but the model takes {}",
                images.shape(),
                self.image_shape
            )));
        }
        let ranks = images.ranks();
        let row_length = self.row_length();
        let batch_count =
            (MAX_BUFFERED_VALUES / (self.batch_size() * row_length)).clamp(1, BATCHES_PER_CHUNK);
        for chunk in images.members().chunks(batch_count * self.batch_size() * ranks.world_size()) {
            let samples = Vec::from_iter(
                chunk.iter().map(|example| create_identity_view(example.image_index)),
            );
            let mut rows = vec![0.0; samples.len() * row_length];
            ranks.gather_rows(
                &samples,
                |sample| sample.image_index,
                &mut rows,
                |local_samples, local_rows| self.read_local(images, local_samples, local_rows),
            )?;
            chunk
                .iter()
                .zip(rows.chunks(row_length))
                .for_each(|(&example, row)| visit(example, row));
        }
        Ok(())
    }

    /// Returns the prediction for each example of `images`. The rows must be logits.
    pub fn predict(&mut self, images: &Split) -> Result<Vec<LabeledPrediction>> {
        let mut predictions = Vec::with_capacity(images.len());
        self.for_each_row(images, |example, logits| {
            predictions.push(LabeledPrediction::from_logits(example, logits));
        })?;
        Ok(predictions)
    }

    /// Returns the fraction of `images` that [`predict`](Self::predict) classifies correctly.
    pub fn compute_accuracy(&mut self, images: &Split) -> Result<f64> {
        let predictions = self.predict(images)?;
        let correct_count = predictions.iter().filter(|prediction| prediction.is_correct()).count();
        Ok(correct_count as f64 / images.len() as f64)
    }
}

/// Returns the number of leading `units` that are pretrained, so that later runs can reuse their
/// outputs.
pub fn count_pretrained_units(units: &[Unit]) -> usize {
    units.iter().take_while(|unit| unit.is_pretrained()).count()
}

/// Returns copies of `heads` without their last layers.
fn remove_classifiers(heads: &[Head]) -> Vec<Head> {
    let remove_classifier = |head: &Head| Head {
        graph: head.graph.clone_prefix(head.graph.nodes().len() - 1),
        ..*head
    };
    heads.iter().map(remove_classifier).collect()
}

/// Returns the predictions of `model` on the validation and test splits of `data`.
pub fn predict_splits(
    model: &Model,
    data: &Dataset,
    device: &dyn Device,
) -> Result<SplitPredictions> {
    let mut logits = FeatureSource::for_logits(model, device)?;
    Ok(SplitPredictions { val: logits.predict(&data.val)?, test: logits.predict(&data.test)? })
}

/// Returns the view of the image at `image_index` without any augmentation.
pub fn create_identity_view(image_index: u32) -> Sample {
    Sample { image_index, ..Sample::default() }
}

/// Runs one batch of `samples` through a program that trains or that uses batch statistics, and
/// whose outputs therefore cannot be cached. This rank must store the samples' `images`.
pub fn run_batch(
    runner: &mut dyn Runner,
    images: &Split,
    samples: &[Sample],
    step: Step,
) -> Result<()> {
    let (pixels, samples) = images.load_batch(samples)?;
    runner.set_images(pixels)?;
    Ok(runner.run(&samples, step)?)
}
