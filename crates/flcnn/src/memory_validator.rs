//! Validates the memory budget of evaluation, update, prediction and check, before they load a model or
//! decode an image that does not fit. An error reports an amount that suffices for the whole operation.

use std::path::{Path, PathBuf};

use flcnn_compute::{Device, Footprint};
use flcnn_data::{Dataset, Reading, find_max_decode_bytes};
use flcnn_image::{DataError, Sizing, Thumbnail};
use flcnn_model::{Model, PredictionOutputs, choose_inference_batch_size};
use flcnn_ridge::{ProblemSize, RidgeMethod};
use flcnn_runtime::{Error, Result};

use crate::check::validate_probe_memory;
use crate::solver::{estimate_ridge_bytes, memory};

/// The size of an entry in the list of files to predict, excluding its path.
const BYTES_PER_FILE: usize = 200;

/// Validates operations against [`Reading::memory_budget`]. Without a budget, every operation passes.
pub struct MemoryValidator<'a> {
    /// The memory footprint of the device that will run the operation.
    pub footprint: Footprint,
    /// The budget, and how to read datasets. Validation decodes the images into the cache, where the
    /// operation then finds them.
    pub reading: &'a Reading<'a>,
}

impl MemoryValidator<'_> {
    /// Validates loading the model at `model_path`, and [`evaluate`](crate::evaluate) on the dataset
    /// at `data_path`.
    pub fn validate_evaluation(&self, model_path: &Path, data_path: &Path) -> Result<()> {
        self.validate_with_dataset(model_path, data_path, |model, file_bytes, _| {
            self.estimate_inference_bytes(model, file_bytes)
        })
    }

    /// Validates loading the model at `model_path`, [`update`](crate::update) with the dataset at
    /// `data_path`, and saving the result.
    pub fn validate_update(&self, model_path: &Path, data_path: &Path) -> Result<()> {
        self.validate_with_dataset(model_path, data_path, |model, file_bytes, data| {
            // A refit selects its method, and validates it, once it has read the stored examples.
            let Some(state) = &model.ridge_state else {
                return self.estimate_inference_bytes(model, file_bytes);
            };
            let feature_count = model.count_embedding_values();
            let size = ProblemSize {
                row_count: data.train.len() * state.views.count,
                feature_count,
                class_count: model.classes().len() + data.classes.len(),
            };
            // The head and the class sums each have an f32 for each feature and added class.
            let updated_file_bytes = file_bytes + (8 * feature_count * data.classes.len()) as f64;
            let solve_bytes = estimate_ridge_bytes(RidgeMethod::ExactPrimal, size, self.footprint);
            // Saving holds the model, its tensors as bytes, and the serialized file.
            let save_bytes = 3.0 * updated_file_bytes;
            memory::estimate_runner_bytes(model, self.footprint)
                + save_bytes.max(solve_bytes + file_bytes / 2.0)
        })
    }

    /// Validates loading the model at `model_path`, and predicting `files` in chunks of
    /// `chunk_size`. Returns the number of files that may be decoded concurrently.
    pub fn validate_prediction(
        &self,
        model_path: &Path,
        files: &[PathBuf],
        chunk_size: usize,
        outputs: PredictionOutputs,
        with_heatmaps: bool,
    ) -> Result<usize> {
        let Some(budget_bytes) = self.reading.memory_budget else { return Ok(chunk_size) };
        let (model, file_bytes) = Model::load_without_weights(model_path)?;
        let feature_count = usize::from(outputs.features) * model.count_features()
            + usize::from(outputs.embedding) * model.count_embedding_values();
        // Heatmaps load the model on the device a second time.
        let heatmap_bytes =
            f64::from(with_heatmaps) * 2.0 * memory::estimate_runner_bytes(&model, self.footprint);
        // A chunk holds its pixels up to three times, and the device reads a batch of outputs.
        let pixel_bytes = 3 * model.preprocessing().shape.value_count();
        let output_bytes = 4 * (feature_count + model.classes().len());
        let image_count = chunk_size.min(files.len());
        let output_count = image_count + 2 * choose_inference_batch_size(model.graphs());
        let chunk_bytes = image_count * pixel_bytes + output_count * output_bytes;
        let list_bytes: usize =
            files.iter().map(|path| BYTES_PER_FILE + path.as_os_str().len()).sum();
        let resident_bytes = memory::PROCESS_BYTES
            + self.footprint.fixed_bytes
            + self.estimate_inference_bytes(&model, file_bytes as f64)
            + heatmap_bytes
            + (chunk_bytes + list_bytes) as f64;
        let decode_bytes = find_max_decode_bytes(files, self.reading).max(1);
        memory::validate_budget(resident_bytes + decode_bytes as f64, budget_bytes, [])?;
        // The allocator may retain a freed image for each thread that has decoded one.
        let concurrency = (budget_bytes - resident_bytes as usize) / (2 * decode_bytes);
        Ok(concurrency.clamp(1, chunk_size))
    }

    /// Validates [`check`](crate::check()) on the dataset at `data_path`. The probes are planned for
    /// `cpu`, so that no GPU is initialized before the budget is known to suffice.
    pub fn validate_check(&self, data_path: &Path, cpu: &dyn Device) -> Result<()> {
        let Some(budget_bytes) = self.reading.memory_budget else { return Ok(()) };
        self.read_and_validate(data_path, &Sizing::Auto, budget_bytes, |data, budget_bytes| {
            let device_bytes = self.footprint.fixed_bytes as usize;
            match validate_probe_memory(data, cpu, budget_bytes.saturating_sub(device_bytes)) {
                Err(Error::MemoryBudgetExceeded { required_bytes, .. }) => {
                    let required_bytes = required_bytes + device_bytes;
                    Err(Error::MemoryBudgetExceeded { required_bytes, budget_bytes })
                }
                result => result,
            }
        })
    }

    /// `estimate_bytes` takes the model without weights, its file size and the dataset, and returns
    /// the bytes that the operation needs in addition to the process and the dataset.
    fn validate_with_dataset(
        &self,
        model_path: &Path,
        data_path: &Path,
        estimate_bytes: impl Fn(&Model, f64, &Dataset) -> f64,
    ) -> Result<()> {
        let Some(budget_bytes) = self.reading.memory_budget else { return Ok(()) };
        let (model, file_bytes) = Model::load_without_weights(model_path)?;
        let sizing = Sizing::Like(model.preprocessing().clone());
        self.read_and_validate(data_path, &sizing, budget_bytes, |data, budget_bytes| {
            let resident_bytes =
                self.footprint.fixed_bytes + memory::estimate_resident_bytes([data]);
            // The duplicate detector indexes each training image that has a fingerprint.
            let fingerprint_count =
                Model::get_fingerprint_size(model_path) as usize / Thumbnail::BYTES;
            let fingerprint_bytes = (fingerprint_count * memory::BYTES_PER_IMAGE) as f64;
            let operation_bytes = estimate_bytes(&model, file_bytes as f64, data);
            let required_bytes = resident_bytes + fingerprint_bytes + operation_bytes;
            memory::validate_budget(required_bytes, budget_bytes, [data])
        })
    }

    /// Calls `validate` with the dataset at `data_path` and `budget_bytes`. If an image is too large
    /// to decode, `validate` gets a placeholder dataset and a budget of 0 instead, so that the error
    /// also covers the operation.
    fn read_and_validate(
        &self,
        data_path: &Path,
        sizing: &Sizing,
        budget_bytes: usize,
        validate: impl Fn(&Dataset, usize) -> Result<()>,
    ) -> Result<()> {
        match Dataset::read(data_path, sizing, self.reading) {
            Ok(data) => validate(&data, budget_bytes),
            Err(DataError::MemoryBudgetExceeded(refusal)) => {
                let validation = validate(&Dataset::build_placeholder(&refusal, sizing), 0);
                Err(refusal.include_later_phases(validation))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the peak bytes of loading and running `model`. Loading holds both the file and the
    /// model, and the file is freed before the device loads the model.
    fn estimate_inference_bytes(&self, model: &Model, file_bytes: f64) -> f64 {
        file_bytes + file_bytes.max(memory::estimate_runner_bytes(model, self.footprint))
    }
}
