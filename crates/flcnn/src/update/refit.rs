//! Fits a least-squares head again, on its stored examples merged with a dataset.

use std::collections::HashSet;
use std::sync::Arc;

use flcnn_compute::Device;
use flcnn_data::{Dataset, Example};
use flcnn_image::Usage;
use flcnn_model::{Head, Model, NoveltyInputs};
use flcnn_ridge::{ProblemSize, RidgeMethod, RidgeProblem, RowSource};
use flcnn_runtime::{Error, Result, compute_default_memory_budget};

use super::Updated;
use super::class_mapping::{append_new_classes, create_dataset_error, match_classes_unambiguously};
use super::label_changes::{apply_changes, retain_corrections};
use super::stored_examples::{Header, InputKind, StoredExamples, StoredImage};
use crate::diagnosis::{NoveltySample, assign_block_folds, choose_sample_size};
use crate::features::{FeatureSource, count_pretrained_units};
use crate::planning::Options;
use crate::solver::{
    FeatureMatrixReader, assign_coefficients, create_view_config, estimate_ridge_bytes, memory,
};

/// The fraction of the progress that computing the features of new images takes.
const EXTRACTION_PROGRESS: f64 = 0.5;

/// Merges the training images of `data` into `examples`, and fits the head of `model` on all of them,
/// with a new penalty, temperature and novelty detector.
///
/// An image with the same pixels as a stored one is not added, but replaces that image's label. The
/// stored images that [`Dataset::corrections`] exclude are removed. Open `data` with
/// [`Sizing::Like`](flcnn_image::Sizing::Like). Of `options`, only the memory budget and the cancellation
/// token apply. `on_progress` receives the completed fraction.
pub fn refit(
    mut model: Model,
    mut examples: StoredExamples,
    data: &Dataset,
    device: &dyn Device,
    options: &Options,
    mut on_progress: impl FnMut(f64),
) -> Result<(Updated, StoredExamples)> {
    if !examples.matches_model(&model) {
        return Err(Error::InvalidInput("the stored examples belong to another model".into()));
    }
    let class_matches = match_classes_unambiguously(&model, data)?;
    let mut classes = model.classes().to_vec();
    let class_indices = append_new_classes(&mut classes, &class_matches, &data.train, data)?;
    let map_label =
        |label: u32| class_indices[label as usize].expect("the class has an image") as u32;

    let mut notes = Vec::new();
    let image_count = data.train.len();
    let data = &Dataset {
        train: retain_corrections(&mut examples.header, data, &class_indices),
        ..data.clone()
    };
    let stored_fingerprints: HashSet<_> =
        examples.header.images.iter().map(|image| image.fingerprint).collect();
    let unstored_images = data
        .train
        .filter(|example| !stored_fingerprints.contains(&data.train.fingerprint(example)));
    let held_out = &model.training_set.held_out;
    let new_images =
        unstored_images.filter(|example| !held_out.contains(&data.train.fingerprint(example)));
    let held_out_count = unstored_images.len() - new_images.len();
    notes.extend(
        (held_out_count > 0)
            .then(|| format!("{held_out_count} validation images of the run stay held out")),
    );
    let image_bytes = examples.header.input_kind.count_image_bytes(&model);
    let (relabeled_paths, removed_count) =
        apply_changes(&mut examples, image_bytes, data, &map_label);
    if new_images.is_empty() && relabeled_paths.is_empty() && removed_count == 0 {
        return Err(Error::NoNewImages { data: data.name.clone() });
    }
    notes.extend(relabeled_paths.first().map(|path| {
        format!(
            "{} earlier images take their new label from {}, such as {path}",
            relabeled_paths.len(),
            data.name
        )
    }));
    let identify =
        |&example: &Example| StoredImage::new(&new_images, example, map_label(example.label));
    examples.header.images.extend(new_images.members().iter().map(identify));
    if examples.header.images.windows(2).all(|pair| pair[0].label == pair[1].label) {
        return Err(create_dataset_error(
            data,
            "after this update, fewer than two classes would have images",
        ));
    }
    let method = select_method(&model, classes.len(), &examples.header, data, device, options)?;

    let mut report_progress = |fraction| {
        on_progress(fraction);
        options.cancel.check()
    };
    let input_kind = examples.header.input_kind;
    let mut report_extraction = |fraction| report_progress(EXTRACTION_PROGRESS * fraction);
    input_kind.append_inputs(
        &mut examples.inputs,
        &new_images,
        &model,
        device,
        &mut report_extraction,
    )?;
    let old_class_count = model.classes().len();
    let mut report_fit =
        |fraction| report_progress(EXTRACTION_PROGRESS + (1.0 - EXTRACTION_PROGRESS) * fraction);
    fit_head(&mut model, classes, &examples, method, device, &mut report_fit)?;

    new_images.record_images(Arc::make_mut(&mut model.training_set), |_| Usage::Units)?;
    examples.header.head_digest = model.compute_head_digest();
    let updated = Updated {
        added_count: new_images.len(),
        known_count: image_count - unstored_images.len(),
        relabeled_count: relabeled_paths.len(),
        removed_count,
        new_classes: model.classes()[old_class_count..].to_vec(),
        model,
        notes,
    };
    Ok((updated, examples))
}

/// Returns the fastest ridge method that fits the memory budget.
fn select_method(
    model: &Model,
    class_count: usize,
    header: &Header,
    data: &Dataset,
    device: &dyn Device,
    options: &Options,
) -> Result<RidgeMethod> {
    let footprint = device.footprint();
    let size = ProblemSize {
        row_count: header.images.len() * create_view_config(&header.solver, header.augment).count,
        feature_count: model.count_embedding_values(),
        class_count,
    };
    // The inputs are held as stored and as read, and the model as weights and as a file.
    let input_bytes = 2 * header.images.len() * header.input_kind.count_image_bytes(model);
    let weight_count: usize = model.graphs().map(|graph| graph.parameter_count()).sum();
    let resident_bytes = memory::estimate_resident_bytes([data])
        + memory::estimate_runner_bytes(model, footprint)
        + (input_bytes + 2 * size_of::<f32>() * weight_count) as f64;
    let budget_bytes =
        options.memory_budget.unwrap_or_else(|| compute_default_memory_budget(data.ranks()));
    let estimate_bytes = |method| resident_bytes + estimate_ridge_bytes(method, size, footprint);
    // All methods within the budget tie, and `min_by_key` returns the first of them.
    let methods = size.rank_methods(footprint, header.solver.passes).into_iter();
    let method = methods.min_by_key(|&method| budget_bytes.max(estimate_bytes(method) as usize));
    let method = method.unwrap_or(RidgeMethod::Primal);
    memory::validate_budget(estimate_bytes(method), budget_bytes, [data]).map(|()| method)
}

/// Replaces the classes, the classifiers and the novelty detector of `model`.
fn fit_head(
    model: &mut Model,
    classes: Vec<String>,
    StoredExamples { header, inputs }: &StoredExamples,
    method: RidgeMethod,
    device: &dyn Device,
    on_progress: &mut dyn FnMut(f64) -> Result<()>,
) -> Result<()> {
    let labels = Vec::from_iter(header.images.iter().map(|image| image.label));
    let mut class_sizes = vec![0; classes.len()];
    labels.iter().for_each(|&label| class_sizes[label as usize] += 1);
    let views = create_view_config(&header.solver, header.augment);
    let feature_counts = Vec::from_iter(model.heads().iter().map(Head::feature_count));
    let problem = RidgeProblem {
        device,
        feature_count: model.count_embedding_values(),
        group_sizes: if header.has_head_penalties { &feature_counts } else { &[] },
        labels: &labels.repeat(views.count),
        image_count: labels.len(),
        class_weights: &header.solver.class_weights.compute_weights(&classes, &class_sizes),
        penalty: header.solver.penalty,
    };
    let sample_size = choose_sample_size(labels.len()).min(labels.len());
    let sample_indices =
        Vec::from_iter((0..sample_size).map(|index| index * labels.len() / sample_size));
    let mut novelty_inputs = NoveltyInputs::default();
    let mut novelty_rows = Vec::new();
    let solution = if header.input_kind == InputKind::Features {
        let rows = Vec::from_iter(inputs.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        let get_row =
            |index: &usize| rows[index * problem.feature_count..][..problem.feature_count].to_vec();
        novelty_rows.extend(sample_indices.iter().map(get_row));
        problem.fit(&mut &rows[..] as &mut dyn RowSource, method)?
    } else {
        let shape = model.preprocessing().shape;
        let images =
            Dataset::from_pixels("stored", classes.clone(), shape, inputs.clone(), &labels)?.train;
        let sample = images
            .with_examples(sample_indices.iter().map(|&index| images.members()[index]).collect());
        novelty_inputs =
            model.novelty_detector.as_ref().map_or(novelty_inputs, |detector| detector.inputs);
        FeatureSource::for_model(model, device, Some(novelty_inputs))?
            .for_each_row(&sample, |_, row| {
                novelty_rows.push(row[model.classes().len()..].to_vec())
            })?;
        let units = Vec::from_iter(model.units().iter().map(|unit| &unit.graph));
        let pretrained_count = count_pretrained_units(model.units());
        let mut reader = FeatureMatrixReader::new(
            device,
            &images,
            views,
            &units,
            pretrained_count,
            model.heads(),
            on_progress,
        )?;
        problem.fit(&mut reader, method)?
    };
    assign_coefficients(&solution.coefficients, model.heads_mut());
    model.heads_mut().iter_mut().for_each(|head| head.weight = solution.inverse_temperature as f32);
    *model.classes_mut() = classes;

    let folds =
        assign_block_folds(&Vec::from_iter(sample_indices.iter().map(|&index| labels[index])));
    let sample = NoveltySample {
        inputs: novelty_inputs,
        group_sizes: novelty_inputs.list_group_sizes(model).expect("the model is valid"),
        train: novelty_rows.into_iter().zip(folds).collect(),
        val: Vec::new(),
    };
    model.novelty_detector = sample.fit_detector()?;
    Ok(())
}
