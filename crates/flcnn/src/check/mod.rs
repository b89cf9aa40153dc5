//! Audits a dataset: class counts, duplicates, leaks between splits, and probable label errors.

mod default_recipe;
mod probe;

use flcnn_compute::Device;
use flcnn_data::{
    DataSource, Dataset, DuplicateIndex, GroupBy, InventoryEntry, LocatedExample, Reading,
    SkippedFile, SplitKind,
};
use flcnn_runtime::Result;
use serde::Serialize;

use crate::diagnosis::{LabelIssue, rank_label_issues};
use crate::metrics::{LabeledPrediction, Score};
use crate::planning::Options;
use crate::report::page::ReviewPage;
pub(crate) use probe::validate_probe_memory;

/// The result of [`check`]. Images are identified by their [names](crate::data::Split::name).
#[derive(Clone, Debug, Serialize)]
pub struct CheckReport {
    /// The class names.
    pub classes: Vec<String>,
    /// The number of images in each split.
    #[serde(rename = "images")]
    pub image_counts: SplitCounts,
    /// For each class, the number of its images in each split.
    pub per_class: Vec<SplitCounts>,
    /// The role of each file below the dataset's directory.
    pub inventory: Vec<InventoryEntry>,
    /// The files that could not be used.
    pub skipped: Vec<SkippedFile>,
    /// Groups of images with identical pixels at the size at which they were read.
    pub duplicates: Vec<Vec<String>>,
    /// Groups of near-duplicate images that are not all identical.
    pub near_duplicates: Vec<Vec<String>>,
    /// The exact or near-duplicate groups that span several splits.
    pub leaks: Vec<Vec<String>>,
    /// The exact or near-duplicate groups that have several labels.
    pub conflicts: Vec<Vec<String>>,
    /// The images whose labels are most likely wrong, by decreasing logit margin.
    #[serde(rename = "suspects")]
    pub label_issues: Vec<LabelIssue>,
    /// The out-of-fold score of the models that found `label_issues`.
    #[serde(rename = "quick_fit")]
    pub score: Option<Score>,
    /// Notes for the user.
    pub notes: Vec<String>,
    #[serde(skip)]
    suspect_predictions: Vec<LabeledPrediction>,
}

impl CheckReport {
    /// Returns an HTML page on which a person reviews the label issues and the conflicts of `data`,
    /// the dataset that was checked with `options`.
    pub fn render_review_page(&self, data: &Dataset, options: &Options) -> Result<String> {
        ReviewPage::new(data, &self.suspect_predictions, options)?.render_html()
    }
}

/// An image count for each split.
#[derive(Clone, Copy, Debug, Serialize)]
#[expect(missing_docs, reason = "the fields are named after the splits")]
pub struct SplitCounts {
    pub train: usize,
    pub val: usize,
    pub test: usize,
}

/// Audits all splits of `data`, and ranks label issues with a linear probe. Images in one group of
/// `group_by` stay in one cross-validation fold. `on_progress` receives the completed fraction.
pub fn check(
    data: &Dataset,
    group_by: Option<&GroupBy>,
    device: &dyn Device,
    options: &Options,
    mut on_progress: impl FnMut(f64),
) -> Result<CheckReport> {
    audit_dataset(data, None, group_by, device, options, &mut on_progress)
}

/// Like [`check`], but ranks label issues with the default recipe if the size of `data` allows it, which
/// is slower and more accurate. `data` was read from `source` with `reading`.
pub fn check_with_default_recipe(
    source: &(impl DataSource + ?Sized),
    data: &Dataset,
    group_by: Option<&GroupBy>,
    device: &dyn Device,
    options: &Options,
    reading: &Reading,
    mut on_progress: impl FnMut(f64),
) -> Result<CheckReport> {
    let predictions = default_recipe::predict_folds(
        source,
        data,
        group_by,
        device,
        options,
        reading,
        &mut on_progress,
    )?;
    audit_dataset(data, predictions, group_by, device, options, &mut on_progress)
}

/// Runs the probe unless out-of-fold `predictions` are given.
fn audit_dataset(
    data: &Dataset,
    predictions: Option<Vec<LabeledPrediction>>,
    group_by: Option<&GroupBy>,
    device: &dyn Device,
    options: &Options,
    on_progress: &mut dyn FnMut(f64),
) -> Result<CheckReport> {
    let duplicate_index = DuplicateIndex::build(data)?;
    let mut notes = data.notes.clone();
    let group_by = group_by.or(data.listed_groups.as_ref());
    let folds = probe::assign_folds(data, &duplicate_index, group_by, &mut notes)?;
    let predictions = match predictions {
        Some(predictions) => predictions,
        None => probe::predict_folds(data, &folds, device, options, on_progress)?,
    };
    let suspect_predictions = rank_label_issues(&predictions, data);

    let list_names = |group: &Vec<LocatedExample>| {
        Vec::from_iter(
            group.iter().map(|&(kind, example)| data.split(kind).name(example).to_owned()),
        )
    };
    let similar_groups = duplicate_index.list_near_duplicates(data);
    // Returns the groups whose images do not all have the same key.
    let list_mixed_groups = |get_key: &dyn Fn(LocatedExample) -> u64| {
        let is_mixed =
            |group: &&Vec<_>| group.iter().any(|&image| get_key(image) != get_key(group[0]));
        similar_groups.iter().filter(is_mixed).map(list_names).collect()
    };
    let class_count = data.classes.len();
    let [train, val, test] =
        SplitKind::ALL.map(|kind| data.split(kind).count_per_class(class_count));
    let per_class = (0..class_count).map(|class| SplitCounts {
        train: train[class],
        val: val[class],
        test: test[class],
    });
    let [train, val, test] = SplitKind::ALL.map(|kind| data.split(kind).len());
    Ok(CheckReport {
        classes: data.classes.clone(),
        image_counts: SplitCounts { train, val, test },
        per_class: per_class.collect(),
        inventory: data.inventory.clone(),
        skipped: data.skipped.clone(),
        duplicates: duplicate_index.list_exact_duplicates(data).iter().map(list_names).collect(),
        near_duplicates: list_mixed_groups(&|(_, example)| data.train.fingerprint(example)),
        leaks: list_mixed_groups(&|(kind, _)| kind as u64),
        conflicts: list_mixed_groups(&|(_, example)| example.label.into()),
        label_issues: suspect_predictions
            .iter()
            .map(|suspect| LabelIssue::from_prediction(suspect, data))
            .collect(),
        score: Score::from_predictions(&predictions, &data.classes),
        notes,
        suspect_predictions,
    })
}
