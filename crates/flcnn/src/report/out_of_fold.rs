//! The out-of-fold predictions that a cross-validated run stores for later evaluation.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use flcnn_data::{Example, Split};
use flcnn_model::Model;
use flcnn_runtime::run_layout::STATE_DIRECTORY;
use flcnn_runtime::{Error, Result, write_with};
use serde::{Deserialize, Serialize};

use crate::metrics::LabeledPrediction;

/// For each training image of a model, the prediction of a model that was trained without it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutOfFoldPredictions {
    /// Identifies the model that was trained on all folds.
    head_digest: u64,
    images: Vec<ScoredImage>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct ScoredImage {
    fingerprint: u64,
    label: u32,
    predicted_class: u32,
    confidence: f32,
}

impl OutOfFoldPredictions {
    /// Reads the predictions for `model`, which was loaded from `model_path`: a run directory, or a
    /// file in one. Returns `None` unless that run cross-validated `model`.
    pub fn load(model_path: &Path, model: &Model) -> Result<Option<Self>> {
        let directory = model_path.parent().filter(|_| !model_path.is_dir());
        let path = get_path(directory.unwrap_or(model_path));
        let bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            Err(error) => return Err(Error::file(&path, error)),
        };
        let stored: Self = serde_json::from_slice(&bytes).map_err(|error| {
            Error::file(&path, format!("the out-of-fold predictions are corrupt: {error}"))
        })?;
        let is_known_class =
            |image: &ScoredImage| (image.predicted_class as usize) < model.classes().len();
        let is_valid = stored.head_digest == model.compute_head_digest()
            && stored.images.iter().all(is_known_class);
        Ok(is_valid.then_some(stored))
    }

    /// Writes `predictions` on examples of `images` to `run_directory`.
    pub(crate) fn save(
        run_directory: &Path,
        model: &Model,
        images: &Split,
        predictions: &[LabeledPrediction],
    ) -> Result<()> {
        let images = predictions.iter().map(|prediction| {
            let LabeledPrediction { example, predicted_class, probability: confidence, .. } =
                *prediction;
            let fingerprint = images.fingerprint(example);
            ScoredImage { fingerprint, label: example.label, predicted_class, confidence }
        });
        let stored = Self { head_digest: model.compute_head_digest(), images: images.collect() };
        write_with(&get_path(run_directory), |file| Ok(serde_json::to_writer(file, &stored)?))
    }

    /// Returns the prediction for each of `images` that has one. The labels of
    /// `images` must index the model's classes. Changes since the run are appended to `notes`.
    pub(super) fn match_images(
        &self,
        images: &Split,
        notes: &mut Vec<String>,
    ) -> Vec<LabeledPrediction> {
        // Identical images are in one fold, so they have one prediction, but may have several labels.
        let mut by_fingerprint = HashMap::<_, Vec<_>>::new();
        for image in &self.images {
            by_fingerprint.entry(image.fingerprint).or_default().push(image);
        }
        let mut relabeled_count = 0;
        let match_example = |&example: &Example| {
            let copies = by_fingerprint.get(&images.fingerprint(example))?;
            relabeled_count += usize::from(copies.iter().all(|copy| copy.label != example.label));
            let ScoredImage { predicted_class, confidence, .. } = *copies[0];
            // Evaluation does not use the margin, so it is not stored.
            Some(LabeledPrediction {
                example,
                predicted_class,
                logit_margin: 0.0,
                probability: confidence,
            })
        };
        let matches = Vec::from_iter(images.members().iter().filter_map(match_example));
        if relabeled_count > 0 {
            notes.push(format!(
                "the labels of {relabeled_count} images have changed since the run; the predictions \
                 are scored against the new labels, but come from models trained on the old ones"
            ));
        }
        if [images.len(), self.images.len()] != [matches.len(); 2] {
            notes.push(format!(
                "the images have changed since the run, which cross-validated {}; only the {} with \
                 unchanged pixels are scored",
                self.images.len(),
                matches.len()
            ));
        }
        matches
    }
}

fn get_path(run_directory: &Path) -> PathBuf {
    run_directory.join(STATE_DIRECTORY).join("out-of-fold.json")
}
