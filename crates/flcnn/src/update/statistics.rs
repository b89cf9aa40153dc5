//! Adds images and classes to a model that stores the sufficient statistics of its ridge head.

use std::sync::Arc;

use flcnn_compute::Device;
use flcnn_data::{Dataset, Example, Split, TrainingMatch};
use flcnn_image::Usage;
use flcnn_model::{Head, Model, RidgeState};
use flcnn_ridge::RidgeProblem;
use flcnn_runtime::{Cancel, Error, Result};

use super::Updated;
use super::class_mapping::{append_new_classes, create_dataset_error, match_classes_unambiguously};
use crate::features::count_pretrained_units;
use crate::metrics::ClassMatch;
use crate::solver::{FeatureMatrixReader, assign_coefficients};

/// The maximum number of image names in an error message.
const MAX_LISTED_IMAGES: usize = 10;

/// Adds the training images of `data` to `model`. The result equals a single fit on the old and the
/// new images, with the same units, penalties and class weights.
///
/// Open `data` with [`Sizing::Like`](flcnn_image::Sizing::Like). `on_progress` receives the
/// completed fraction.
pub fn update(
    mut model: Model,
    data: &Dataset,
    device: &dyn Device,
    cancel: &Cancel,
    mut on_progress: impl FnMut(f64),
) -> Result<Updated> {
    let mut state = model.ridge_state.take().ok_or(Error::NoSufficientStatistics)?;
    let class_matches = match_classes_unambiguously(&model, data)?;
    let known_indices = Vec::from_iter(class_matches.iter().map(ClassMatch::get_index));
    let mut notes = Vec::new();
    let images = select_new_images(&model, data, &known_indices, &mut notes)?;
    let old_class_count = model.classes().len();
    let class_indices = append_new_classes(model.classes_mut(), &class_matches, &images, data)?;
    add_class_weights(&mut state, model.classes(), &images, &class_indices);
    if model.classes().len() > old_class_count && model.novelty_detector.take().is_some() {
        notes.push(
            "the updated model has no novelty detector, because the old one would flag the new classes as unknown".into(),
        );
    }

    let mut report_progress = |fraction| {
        on_progress(fraction);
        cancel.check()
    };
    let units = Vec::from_iter(model.units().iter().map(|unit| &unit.graph));
    let mut reader = FeatureMatrixReader::new(
        device,
        &images,
        state.views,
        &units,
        count_pretrained_units(model.units()),
        model.heads(),
        &mut report_progress,
    )?;
    let map_label =
        |label: u32| class_indices[label as usize].expect("the class has an image") as u32;
    let feature_counts = Vec::from_iter(model.heads().iter().map(Head::feature_count));
    let problem = RidgeProblem {
        device,
        feature_count: feature_counts.iter().sum(),
        group_sizes: &feature_counts,
        labels: &Vec::from_iter(reader.list_labels().into_iter().map(map_label)),
        image_count: images.len(),
        class_weights: &state.class_weights,
        penalty: Some(state.penalty),
    };
    let coefficients;
    (coefficients, state.statistics) =
        problem.update(&mut reader, state.statistics, &state.penalty_factors)?;
    assign_coefficients(&coefficients, model.heads_mut());
    model.ridge_state = Some(state);
    images.record_images(Arc::make_mut(&mut model.training_set), |example| Usage::Statistics {
        label: Some(map_label(example.label)),
    })?;
    Ok(Updated {
        added_count: images.len(),
        known_count: data.train.len() - images.len(),
        relabeled_count: 0,
        removed_count: 0,
        new_classes: model.classes()[old_class_count..].to_vec(),
        model,
        notes,
    })
}

/// Sets the weight of each of the `classes` that gets its first `images`. `class_indices` maps their
/// labels to `classes`.
fn add_class_weights(
    state: &mut RidgeState,
    classes: &[String],
    images: &Split,
    class_indices: &[Option<usize>],
) {
    let class_totals = &state.statistics.class_totals;
    let mean_class_size =
        class_totals.iter().sum::<f64>() / (class_totals.len() * state.views.count) as f64;
    let mut class_sizes = vec![0; classes.len()];
    let indices =
        images.members().iter().filter_map(|example| class_indices[example.label as usize]);
    indices.for_each(|index| class_sizes[index] += 1);
    state.class_weights.resize(classes.len(), 1.0);
    for (index, size) in class_sizes.into_iter().enumerate() {
        if size > 0 && class_totals.get(index).is_none_or(|&total| total == 0.0) {
            state.class_weights[index] =
                state.weighting.compute_weight(&classes[index], size, mean_class_size);
        }
    }
}

/// Returns the training images of `data` that are not yet in the model's statistics.
/// `class_indices` maps the labels of `data` to the model's classes. Fails if a known image has a
/// different label.
fn select_new_images(
    model: &Model,
    data: &Dataset,
    class_indices: &[Option<usize>],
    notes: &mut Vec<String>,
) -> Result<Split> {
    let matches =
        data.train.find_training_matches(&model.training_set, |usage| usage != Usage::Units)?;
    let is_learned = |example: &Example| {
        let image = model.training_set.images.get(&data.train.fingerprint(*example));
        image.is_some_and(|image| image.usage != Usage::Units)
    };
    let exclusions = data.corrections.iter().filter(|correction| correction.label.is_none());
    if let Some(example) = exclusions.map(|correction| correction.example).find(is_learned) {
        let reason = format!(
            "the corrections exclude {}, which cannot be removed from the model's sufficient statistics; \
             train again with the corrections, or remove that row",
            data.train.name(example)
        );
        return Err(create_dataset_error(data, &reason));
    }
    let mut relabeled = Vec::new();
    let mut transformed = Vec::new();
    let mut unchecked_count = 0;
    let images = data.train.filter(|example| {
        let Some(&TrainingMatch { usage: Usage::Statistics { label }, is_same_view }) =
            matches.get(&example.image_index)
        else {
            return true;
        };
        let class_index = class_indices[example.label as usize];
        let learned_index = label.map(|label| label as usize);
        if class_index.is_some() && (learned_index.is_none() || learned_index == class_index) {
            unchecked_count += usize::from(learned_index.is_none());
            return false;
        }
        let learned_class = learned_index.and_then(|index| model.classes().get(index));
        let learned_as = learned_class.map_or("another class".into(), |class| format!("`{class}`"));
        let description = format!("{} (learned as {learned_as})", data.train.name(example));
        // A flip or a color change can change the class, as it does for an arrow.
        if is_same_view { &mut relabeled } else { &mut transformed }.push(description);
        true
    });
    if !relabeled.is_empty() {
        let reason = format!(
            "the model was trained on {} of these images with another label, and an update cannot \
             change a label: {}; train again on the corrected data, or remove these images",
            relabeled.len(),
            relabeled[..relabeled.len().min(MAX_LISTED_IMAGES)].join(", ")
        );
        return Err(create_dataset_error(data, &reason));
    }
    if images.is_empty() {
        return Err(Error::NoNewImages { data: data.name.clone() });
    }
    notes.extend(transformed.first().map(|first| {
        format!(
            "{} added images are transformed copies of images of another class, such as {first}",
            transformed.len()
        )
    }));
    if unchecked_count > 0 {
        notes.push(format!(
            "the labels of {unchecked_count} known images were not compared, because the model \
             was trained on them with several labels or its file format is older than version 6"
        ));
    }
    if model.training_set.is_incomplete {
        notes.push(
            "earlier training images cannot be recognised without the model's fingerprints, so any \
             that recur are counted twice; the model's run directory has the fingerprints"
                .into(),
        );
    }
    Ok(images)
}
