//! The training examples of a least-squares head, which a run keeps so that the head can be refitted.
//!
//! The file contains the length of a JSON [`Header`] as a little-endian u64, the header, the input of
//! each image, and the XXH3 hash of all of these as a little-endian u64.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use flcnn_compute::Device;
use flcnn_data::{Dataset, Example, Split};
use flcnn_model::{ClassifierRunner, Model, NoveltyInputs};
use flcnn_runtime::run_layout::STATE_DIRECTORY;
use flcnn_runtime::{Error, Result, write_with};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::events::StageReport;
use crate::features::FeatureSource;
use crate::planning::TrainingConfig;
use crate::recipe::{Augment, LeastSquaresSolver, Solver};
use crate::solver::create_view_config;

const FORMAT_VERSION: u32 = 1;
/// A run keeps at most this many bytes, and at most this fraction of its memory budget.
const MAX_BYTES: usize = 128 << 20;
const MAX_BUDGET_FRACTION: f64 = 0.125;

/// The features or the pixels of the images that a least-squares head was fitted on, with their
/// labels. They are as private as the images.
pub struct StoredExamples {
    pub(super) header: Header,
    /// The concatenated input of each of `header.images`.
    pub(super) inputs: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    format_version: u32,
    /// Identifies the model.
    pub head_digest: u64,
    pub solver: LeastSquaresSolver,
    pub augment: Augment,
    /// Whether each head has its own penalty factor.
    pub has_head_penalties: bool,
    pub input_kind: InputKind,
    pub images: Vec<StoredImage>,
    /// The fingerprint and the source's class of each image that a correction relabeled or excluded.
    pub corrected_labels: BTreeSet<(u64, u32)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct StoredImage {
    pub fingerprint: u64,
    /// Distinguishes copies with identical pixels.
    pub name_hash: u64,
    /// The index among the model's classes.
    pub label: u32,
}

impl StoredImage {
    /// Identifies `example` of `images`. `label` is its class in the model.
    pub fn new(images: &Split, example: Example, label: u32) -> Self {
        Self {
            fingerprint: images.fingerprint(example),
            name_hash: xxh3_64(images.name(example).as_bytes()),
            label,
        }
    }

    pub fn get_identity(&self) -> [u64; 2] {
        [self.fingerprint, self.name_hash]
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum InputKind {
    /// The inputs of the heads' last layers, as little-endian f32.
    Features,
    /// The network's input.
    Pixels,
}

impl InputKind {
    pub fn count_image_bytes(self, model: &Model) -> usize {
        match self {
            Self::Features => size_of::<f32>() * model.count_embedding_values(),
            Self::Pixels => model.preprocessing().shape.value_count(),
        }
    }

    /// Appends the input of each of `images` to `inputs`, and reports the completed fraction.
    pub fn append_inputs(
        self,
        inputs: &mut Vec<u8>,
        images: &Split,
        model: &Model,
        device: &dyn Device,
        on_progress: &mut dyn FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        inputs.reserve_exact(images.len() * self.count_image_bytes(model));
        if self == Self::Pixels {
            inputs.extend(images.gather_resized([images.shape().height, images.shape().width])?);
            return Ok(());
        }
        let mut source = FeatureSource::for_model(model, device, Some(NoveltyInputs::default()))?;
        let chunk_size = source.batch_size() * images.ranks().world_size();
        for (index, examples) in images.members().chunks(chunk_size).enumerate() {
            on_progress((index * chunk_size) as f64 / images.len() as f64)?;
            source.for_each_row(&images.with_examples(examples.into()), |_, row| {
                inputs.extend(
                    row[model.classes().len()..].iter().flat_map(|value| value.to_le_bytes()),
                );
            })?;
        }
        Ok(())
    }
}

impl StoredExamples {
    /// Returns the examples of `model`, which is the result of `stages` on `data`. Returns `None` if
    /// its head cannot be refitted or has sufficient statistics, or if the examples are too large.
    pub(crate) fn collect(
        config: &TrainingConfig,
        stages: &[StageReport],
        model: &Model,
        data: &Dataset,
        device: &dyn Device,
    ) -> Result<Option<Self>> {
        let recipe = &config.recipe;
        let result_index =
            StageReport::find_result_index(stages).filter(|_| !model.can_be_updated());
        let Some((index, unit)) = result_index.and_then(|index| {
            Some((index, config.list_remaining_stages(&stages[..index]).first()?.get_unit(recipe)?))
        }) else {
            return Ok(None);
        };
        let Solver::LeastSquares(solver) = recipe.get_solver(unit) else { return Ok(None) };
        let augment = unit.augment.unwrap_or(recipe.augment);
        let stores_features = ClassifierRunner::is_supported(model)
            && create_view_config(solver, augment).count == 1
            && recipe.fits_only_heads();
        let input_kind = if stores_features { InputKind::Features } else { InputKind::Pixels };
        let images = stages[index].select_head_images(&data.train);
        let max_bytes =
            MAX_BYTES.min((MAX_BUDGET_FRACTION * config.budget.limit_bytes as f64) as usize);
        if images.len() * input_kind.count_image_bytes(model) > max_bytes {
            return Ok(None);
        }
        let mut inputs = Vec::new();
        input_kind.append_inputs(&mut inputs, &images, model, device, &mut |_| Ok(()))?;
        let header = Header {
            format_version: FORMAT_VERSION,
            head_digest: model.compute_head_digest(),
            solver: solver.clone(),
            augment,
            has_head_penalties: !unit.also_after.is_empty(),
            input_kind,
            images: images
                .members()
                .iter()
                .map(|&example| StoredImage::new(&images, example, example.label))
                .collect(),
            corrected_labels: (data.corrections.iter())
                .filter(|correction| correction.label != Some(correction.example.label))
                .map(|correction| {
                    (data.train.fingerprint(correction.example), correction.example.label)
                })
                .collect(),
        };
        Ok(Some(Self { header, inputs }))
    }

    /// Returns the path of the examples that belong to the model file at `model_path`.
    pub fn get_path(model_path: &Path) -> PathBuf {
        model_path.with_added_extension("examples")
    }

    pub(crate) fn get_run_path(run_directory: &Path) -> PathBuf {
        run_directory.join(STATE_DIRECTORY).join("examples")
    }

    /// Reads the examples of `model`, which was loaded from `model_path`: a run directory, a file in
    /// one, or a file with [its examples beside it](Self::get_path). Returns `None` if there are none.
    pub fn load(model_path: &Path, model: &Model) -> Result<Option<Self>> {
        let file_path = flcnn_model::resolve_model_path(model_path);
        let file_path = file_path.canonicalize().unwrap_or(file_path);
        let candidates =
            [Self::get_path(&file_path), Self::get_run_path(&file_path.with_file_name(""))];
        for path in candidates.iter().filter(|path| path.is_file()) {
            let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
            let examples = Self::parse(bytes).map_err(|reason| Error::file(path, reason))?;
            if examples.matches_model(model) {
                return Ok(Some(examples));
            }
        }
        Ok(None)
    }

    pub(super) fn matches_model(&self, model: &Model) -> bool {
        let Header { head_digest, input_kind, images, .. } = &self.header;
        *head_digest == model.compute_head_digest()
            && self.inputs.len() == images.len() * input_kind.count_image_bytes(model)
            && images.iter().all(|image| (image.label as usize) < model.classes().len())
    }

    fn parse(mut bytes: Vec<u8>) -> Result<Self, String> {
        const CORRUPT_MESSAGE: &str =
            "the stored training examples are corrupt; train the model again";
        let (content, checksum) = bytes.split_last_chunk().ok_or(CORRUPT_MESSAGE)?;
        let (header_length, body) = content.split_first_chunk().ok_or(CORRUPT_MESSAGE)?;
        let header_bytes = body.get(..u64::from_le_bytes(*header_length) as usize);
        let header_bytes = header_bytes
            .filter(|_| xxh3_64(content) == u64::from_le_bytes(*checksum))
            .ok_or(CORRUPT_MESSAGE)?;
        let header = serde_json::from_slice::<Header>(header_bytes).ok();
        let header = header
            .filter(|header| header.format_version <= FORMAT_VERSION)
            .ok_or("the stored training examples have a newer format; use a newer flcnn")?;
        let input_range = header_length.len() + header_bytes.len()..content.len();
        bytes.truncate(input_range.end);
        bytes.drain(..input_range.start);
        Ok(Self { header, inputs: bytes })
    }

    /// Writes the examples to `path`.
    pub fn save(&self, path: &Path) -> Result<()> {
        write_with(path, |file| {
            let header = serde_json::to_vec(&self.header)?;
            let mut hasher = Xxh3::new();
            for part in [&(header.len() as u64).to_le_bytes()[..], &header, &self.inputs] {
                hasher.update(part);
                file.write_all(part)?;
            }
            file.write_all(&hasher.digest().to_le_bytes())
        })
    }
}
