//! The binding of a trained model, which caches its predictor between calls.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use flcnn::data::{DataSource, Picture};
use flcnn::session::{ComputeOptions, Session};
use flcnn::{HeatmapGenerator, PredictionOutputs, Predictor, Ranks, Sizing};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyType};
use serde_json::json;

use crate::error::{to_device_error, to_python_error};
use crate::inputs::{DataInput, ImageInput, convert_images};
use crate::parameters::Parameters;
use crate::worker::{Worker, create_thread_pool};

#[pyclass(frozen, module = "flcnn._native")]
pub struct Model {
    model: flcnn::Model,
    cached_predictor: Mutex<Option<CachedPredictor>>,
}

/// The values that a cached predictor is valid for.
#[derive(Clone, Copy, PartialEq)]
struct CacheKey {
    compute: ComputeOptions,
    engine_kind: EngineKind,
    process_id: u32,
}

/// What `predict` returns for each image.
#[derive(Clone, Copy, PartialEq)]
enum OutputKind {
    Probabilities,
    Features,
    Embedding,
    Novelty,
    Heatmap,
}

#[derive(Clone, Copy, PartialEq)]
enum EngineKind {
    Predictions(PredictionOutputs),
    Heatmaps,
}

impl OutputKind {
    fn parse(name: &str) -> PyResult<Self> {
        Ok(match name {
            "probabilities" => Self::Probabilities,
            "features" => Self::Features,
            "embedding" => Self::Embedding,
            "novelty" => Self::Novelty,
            "heatmap" => Self::Heatmap,
            _ => return Err(PyValueError::new_err(format!("unknown output {name:?}"))),
        })
    }

    fn get_engine_kind(self) -> EngineKind {
        let outputs = PredictionOutputs {
            embedding: self == Self::Embedding,
            features: self == Self::Features,
        };
        if self == Self::Heatmap { EngineKind::Heatmaps } else { EngineKind::Predictions(outputs) }
    }
}

struct CachedPredictor {
    key: CacheKey,
    /// `None` only during `drop`.
    resources: Option<(Predictor, Option<HeatmapGenerator>, rayon::ThreadPool)>,
}

impl Drop for CachedPredictor {
    fn drop(&mut self) {
        // The worker threads do not exist in a forked process, so joining them would deadlock.
        if self.key.process_id != std::process::id() {
            std::mem::forget(self.resources.take());
        }
    }
}

impl From<flcnn::Model> for Model {
    fn from(model: flcnn::Model) -> Self {
        Self { model, cached_predictor: Mutex::default() }
    }
}

#[pymethods]
impl Model {
    /// Parses the `bytes` of a model file.
    #[new]
    fn new(bytes: &[u8]) -> PyResult<Self> {
        flcnn::Model::from_bytes(bytes).map(Self::from).map_err(to_python_error)
    }

    fn __reduce__<'py>(&self, python: Python<'py>) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>,)) {
        (python.get_type::<Self>(), (PyBytes::new(python, &self.model.to_bytes()),))
    }

    #[staticmethod]
    fn load(python: Python, path: PathBuf) -> PyResult<Self> {
        python.detach(|| flcnn::Model::load(path)).map(Self::from).map_err(to_python_error)
    }

    fn save(&self, python: Python, path: PathBuf) -> PyResult<()> {
        python.detach(|| self.model.save(path)).map_err(to_python_error)
    }

    fn export(&self, python: Python, path: PathBuf, with_novelty: bool) -> PyResult<()> {
        python
            .detach(|| {
                if with_novelty {
                    self.model.export_with_novelty(path)
                } else {
                    self.model.export(path)
                }
            })
            .map_err(to_python_error)
    }

    #[getter]
    fn classes(&self) -> &[String] {
        self.model.classes()
    }

    #[getter]
    fn is_colour(&self) -> bool {
        self.model.preprocessing().band_count() == 3
    }

    /// Whether the model stores a value range for each band, and so takes unscaled values.
    #[getter]
    fn scales_bands(&self) -> bool {
        self.model.preprocessing().scaling.is_some()
    }

    /// The number of output values of the last unit, for one image.
    #[getter]
    fn feature_count(&self) -> usize {
        self.model.count_features()
    }

    /// The height and the width of the network's input.
    #[getter]
    fn input_size(&self) -> (usize, usize) {
        let shape = self.model.preprocessing().shape;
        (shape.height, shape.width)
    }

    #[getter]
    fn has_novelty_detector(&self) -> bool {
        self.model.novelty_detector.is_some()
    }

    #[getter]
    fn value_range(&self) -> Option<(f64, f64)> {
        self.model.array_encoding.range.map(Into::into)
    }

    #[getter]
    fn label_type(&self) -> Option<&str> {
        self.model.array_encoding.label_type.as_deref()
    }

    /// Returns the [`OutputKind`] named `output` for `inputs`, as rows of f32. `inputs` is one batch
    /// out of `total_image_count` images; that total selects the device.
    fn predict<'py>(
        &self,
        python: Python<'py>,
        inputs: Vec<ImageInput>,
        total_image_count: usize,
        output: &str,
        parameters: Parameters,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let pictures = convert_images(python, inputs)?;
        let compute = parameters.to_compute_options()?;
        let output_kind = OutputKind::parse(output)?;
        let key = CacheKey {
            compute,
            engine_kind: output_kind.get_engine_kind(),
            process_id: std::process::id(),
        };
        let bytes = python
            .detach(|| self.compute_outputs(&pictures, total_image_count, output_kind, key))?;
        Ok(PyByteArray::new(python, &bytes))
    }

    /// Returns a copy of this model that is updated with the training images of `data`. The names
    /// in `confirmed_classes` are accepted even if they resemble the names of existing classes.
    fn update(
        &self,
        python: Python,
        data: DataInput,
        confirmed_classes: Vec<String>,
        parameters: Parameters,
        listener: Py<PyAny>,
    ) -> PyResult<Self> {
        let source = data.into_source(python)?;
        let label_options = parameters.to_label_options(&source)?;
        Worker::run(
            python,
            parameters.to_compute_options()?,
            None,
            label_options,
            &listener,
            |worker| {
                let session = &worker.session;
                let sizing = Sizing::Like(self.model.preprocessing().clone());
                let mut data = worker
                    .with_reading_progress(|reading| source.read(&sizing, reading))
                    .map_err(to_python_error)?;
                let confirmed =
                    confirmed_classes.iter().filter(|&name| data.classes.contains(name));
                data.class_map = confirmed.map(|name| (name.clone(), name.clone())).collect();
                worker.send_event(json!({ "notes": data.notes, "skipped": data.skipped }));
                let device =
                    session.select_inference_device(data.train.len()).map_err(to_device_error)?;
                let progress = |fraction| worker.send_progress("adding", fraction);
                match flcnn::update(self.model.clone(), &data, &*device, &session.cancel, progress)
                {
                    Ok(updated) => {
                        for note in updated.notes {
                            worker.send_event(json!({ "warning": note }));
                        }
                        Ok(updated.model.into())
                    }
                    Err(flcnn::Error::NoNewImages { .. }) => Ok(self.model.clone().into()),
                    Err(error) => Err(to_python_error(error)),
                }
            },
        )
    }
}

impl Model {
    fn compute_outputs(
        &self,
        pictures: &[Picture],
        total_image_count: usize,
        output_kind: OutputKind,
        key: CacheKey,
    ) -> PyResult<Vec<u8>> {
        let mut cache = self.cached_predictor.lock().expect("prediction does not panic");
        // A stale predictor is dropped first, so that two are never in memory.
        cache.take_if(|cached| cached.key != key);
        let cached = match &mut *cache {
            Some(cached) => cached,
            None => cache.insert(self.create_predictor(total_image_count, key)?),
        };
        let (predictor, heatmap_generator, thread_pool) =
            cached.resources.as_mut().expect("it is `None` only in `drop`");
        let pixels = thread_pool
            .install(|| self.model.preprocessing().apply(pictures))
            .map_err(to_python_error)?;
        let pixels = Arc::<[u8]>::from(pixels);
        let predictions = predictor.predict(pixels.clone()).map_err(to_python_error)?;
        let images = pixels.chunks(self.model.preprocessing().shape.value_count());
        let mut bytes = Vec::new();
        for (prediction, image) in predictions.into_iter().zip(images) {
            let row = match (output_kind, &mut *heatmap_generator) {
                (_, Some(generator)) => {
                    generator
                        .compute_heatmap(image, prediction.class())
                        .map_err(to_python_error)?
                        .values
                }
                (OutputKind::Features, _) => prediction.features,
                (OutputKind::Embedding, _) => prediction.embedding,
                (OutputKind::Novelty, _) => Vec::from_iter(prediction.novelty),
                _ => prediction.probabilities,
            };
            bytes.extend(row.into_iter().flat_map(f32::to_ne_bytes));
        }
        Ok(bytes)
    }

    fn create_predictor(&self, image_count: usize, key: CacheKey) -> PyResult<CachedPredictor> {
        let session =
            Session::new(key.compute, None, &Ranks::default()).map_err(to_python_error)?;
        let thread_pool = create_thread_pool(&session.cpu)?;
        let device = session.select_inference_device(image_count).map_err(to_device_error)?;
        let load = || -> flcnn::Result<_> {
            Ok(match key.engine_kind {
                EngineKind::Predictions(outputs) => {
                    (Predictor::with_outputs(&self.model, &*device, outputs)?, None)
                }
                EngineKind::Heatmaps => (
                    Predictor::new(&self.model, &*device)?,
                    Some(HeatmapGenerator::new(&self.model, &*device)?),
                ),
            })
        };
        let (predictor, heatmap_generator) = thread_pool.install(load).map_err(to_python_error)?;
        Ok(CachedPredictor { key, resources: Some((predictor, heatmap_generator, thread_pool)) })
    }
}
