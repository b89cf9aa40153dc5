//! Evaluates a model on labelled images.

use std::fmt;

use flcnn_compute::Device;
use flcnn_data::{Dataset, Example, Split};
use flcnn_model::Model;
use flcnn_runtime::{Error, Result, Setting};
use serde::Serialize;

use super::OutOfFoldPredictions;
use crate::features::FeatureSource;
use crate::metrics::{
    ClassMatch, ClassMatches, ClassMetrics, ConfusionMatrix, SELECTION_BIAS_NOTE, Score,
    format_class_list, match_classes,
};

const CALIBRATION_BIN_COUNT: usize = 10;

/// The metrics of a model on a dataset.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The accuracy, with its confidence interval and baseline.
    #[serde(flatten)]
    pub score: Score,
    /// The expected calibration error, over ten confidence bins of equal width.
    pub calibration_error: f64,
    /// The images that were scored.
    pub split: EvaluatedSplit,
    /// The model's classes.
    pub classes: Vec<String>,
    /// Row i, column j counts the images of class i that were predicted as class j.
    pub confusion: ConfusionMatrix,
    /// The metrics of each of `classes`.
    pub per_class: Vec<ClassMetrics>,
    /// The misclassified images, by decreasing probability of the predicted class.
    pub mistakes: Vec<Mistake>,
    /// Messages on excluded images and on assumptions.
    pub notes: Vec<String>,
}

/// A misclassified image.
#[derive(Clone, Debug, Serialize)]
pub struct Mistake {
    /// The name of the image.
    pub path: String,
    /// The model's name for the class of the image.
    pub label: String,
    /// The predicted class.
    #[serde(rename = "predicted")]
    pub predicted_class: String,
    /// The probability of `predicted_class`.
    pub probability: f32,
}

/// The part of a dataset that [`evaluate`] scored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EvaluatedSplit {
    /// The test split.
    Test,
    /// The validation split.
    Val,
    /// The images that the model was not trained on.
    HeldOut,
    /// All images, of which the model was trained on none.
    All,
    /// The training images, each predicted by a model that was trained without its fold.
    OutOfFold,
}

impl fmt::Display for EvaluatedSplit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Scores `model` on the test split of `data`, else on its validation split, else on all its images
/// that the model was not trained on. Open `data` with [`Sizing::Like`](flcnn_image::Sizing::Like).
pub fn evaluate(model: &Model, data: &Dataset, device: &dyn Device) -> Result<Evaluation> {
    evaluate_with_folds(model, None, data, device)
}

/// Like [`evaluate`], but scores the `out_of_fold` predictions of the model's run if `data` has
/// only training images.
pub fn evaluate_with_folds(
    model: &Model,
    out_of_fold: Option<&OutOfFoldPredictions>,
    data: &Dataset,
    device: &dyn Device,
) -> Result<Evaluation> {
    let mut notes = Vec::new();
    let (split, images) = select_images(model, data, out_of_fold.is_some(), &mut notes)?;
    if model.is_selected_by_validation
        && matches!(split, EvaluatedSplit::Val | EvaluatedSplit::HeldOut)
    {
        notes.push(SELECTION_BIAS_NOTE.into());
    }
    let model_labels = map_labels(model, data, &images, &mut notes)?;
    let examples = images.members().iter().filter_map(|&example| {
        Some(Example { label: model_labels[example.label as usize]? as u32, ..example })
    });
    let images = images.with_examples(examples.collect());
    if images.is_empty() {
        let message = format!(
            "{}: no image belongs to a class of the model, such as {}",
            data.name,
            format_class_list(model)
        );
        return Err(Error::InvalidInput(message).with_setting(Setting::ClassMap));
    }

    let classes = model.classes().to_vec();
    let predictions = match out_of_fold.filter(|_| split == EvaluatedSplit::OutOfFold) {
        Some(out_of_fold) => out_of_fold.match_images(&images, &mut notes),
        None => FeatureSource::for_logits(model, device)?.predict(&images)?,
    };
    // For each confidence bin, the sum of confidence minus correctness.
    let mut bin_errors = [0.0; CALIBRATION_BIN_COUNT];
    for prediction in &predictions {
        let confidence = f64::from(prediction.probability);
        let bin = (confidence * CALIBRATION_BIN_COUNT as f64) as usize;
        bin_errors[bin.min(CALIBRATION_BIN_COUNT - 1)] +=
            confidence - f64::from(prediction.is_correct());
    }
    let errors = predictions.iter().filter(|prediction| !prediction.is_correct());
    let mut mistakes = Vec::from_iter(errors.map(|error| Mistake {
        path: images.name(error.example).into(),
        label: classes[error.example.label as usize].clone(),
        predicted_class: classes[error.predicted_class as usize].clone(),
        probability: error.probability,
    }));
    mistakes.sort_by(|left, right| right.probability.total_cmp(&left.probability));
    Ok(Evaluation {
        score: Score::from_predictions(&predictions, &classes)
            .ok_or_else(|| create_all_seen_error(data))?,
        calibration_error: bin_errors.map(f64::abs).iter().sum::<f64>() / predictions.len() as f64,
        split,
        confusion: ConfusionMatrix::from_predictions(&predictions, classes.len()),
        per_class: ClassMetrics::from_predictions(&predictions, &classes),
        classes,
        mistakes,
        notes,
    })
}

/// Returns the index in `model` of each class of `data`, or `None` if the model lacks the class.
fn map_labels(
    model: &Model,
    data: &Dataset,
    images: &Split,
    notes: &mut Vec<String>,
) -> Result<Vec<Option<usize>>> {
    let ClassMatches { classes: matches, is_by_index } = match_classes(model, data)?;
    if is_by_index {
        notes.push(
            "the dataset's classes are numbers, which are interpreted as indices of the model's classes"
                .into(),
        );
    }
    for (class, image_count) in matches.iter().zip(images.count_per_class(data.classes.len())) {
        if let ClassMatch::New { name, similar } = class {
            let hint = similar
                .as_ref()
                .map(|similar| format!("; if it is `{similar}`, add it to the class map"));
            notes.push(format!(
                "the model has no class `{name}`, so its {image_count} images are not scored{}",
                hint.unwrap_or_default()
            ));
        }
    }
    Ok(matches.iter().map(ClassMatch::get_index).collect())
}

/// Returns the images to score. A test or validation split is scored whole, even if it overlaps the
/// training set, so that the metrics are comparable with published ones.
fn select_images(
    model: &Model,
    data: &Dataset,
    has_folds: bool,
    notes: &mut Vec<String>,
) -> Result<(EvaluatedSplit, Split)> {
    if model.training_set.is_incomplete {
        notes.push(
            "training images cannot be recognised without the model's fingerprints, so any in this \
             dataset are scored and inflate the metrics; the model's run directory has the fingerprints"
                .into(),
        );
    }
    let find_unseen = |split: &Split| {
        let matches = split.find_training_matches(&model.training_set, |_| true)?;
        Ok::<_, Error>(split.filter(|example| !matches.contains_key(&example.image_index)))
    };
    let named_splits = [(EvaluatedSplit::Test, &data.test), (EvaluatedSplit::Val, &data.val)];
    if let Some((kind, split)) = named_splits.into_iter().find(|(_, split)| !split.is_empty()) {
        let seen_count = split.len() - find_unseen(split)?.len();
        if seen_count > 0 {
            notes.push(format!(
                "{seen_count} of the {} {kind} images are training images or duplicates of them, \
                 which inflates the metrics",
                split.len()
            ));
        }
        return Ok((kind, split.clone()));
    }
    let unseen = find_unseen(&data.train)?;
    let seen_count = data.train.len() - unseen.len();
    if seen_count == 0 {
        return Ok((EvaluatedSplit::All, unseen));
    }
    if unseen.is_empty() && has_folds {
        notes.push(
            "the model was trained on all of these images, so the out-of-fold predictions of its \
             run are scored"
                .into(),
        );
        return Ok((EvaluatedSplit::OutOfFold, data.train.clone()));
    }
    if unseen.is_empty() {
        return Err(create_all_seen_error(data));
    }
    notes.push(format!(
        "the model was trained on {seen_count} of these images or on duplicates of them, so only the \
         other {} are scored",
        unseen.len()
    ));
    Ok((EvaluatedSplit::HeldOut, unseen))
}

fn create_all_seen_error(data: &Dataset) -> Error {
    Error::InvalidInput(format!(
        "{}: the model was trained on all {} images or on duplicates of them, so none can be \
         scored",
        data.name,
        data.train.len()
    ))
}
