//! States how good a trained model is and what to do next, for both the report and the terminal.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use flcnn_data::Dataset;
use serde::{Deserialize, Serialize};

use crate::diagnosis::LabelIssue;
use crate::events::LabelAudit;
use crate::metrics::{ClassMetrics, LabeledPrediction, Score, SplitPredictions, list_coverages};

/// Below this accuracy, no single class is the problem.
const MIN_USEFUL_ACCURACY: f64 = 0.5;
/// A class with fewer scored images has too uncertain a recall to be called the weakest.
const MIN_WEAK_CLASS_SIZE: usize = 5;
const MIN_WEAK_CLASS_ERRORS: usize = 2;
/// A recommended threshold answers at least this fraction of the images, and halves the error rate.
const MIN_COVERAGE: f64 = 0.5;
const MIN_ERRORS_FOR_THRESHOLD: usize = 5;

/// The outcome of a finished run, in plain sentences.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conclusion {
    /// How good the model is, and where it is weakest.
    pub verdict: String,
    /// What would improve the model or its use, the most useful first.
    pub next_steps: Vec<String>,
    /// The training and validation images whose labels are probably wrong, the most suspect first.
    pub label_issues: Vec<LabelIssue>,
}

/// The predictions that describe a model best.
#[derive(Clone, Copy)]
pub(crate) struct ScoredSplit<'a> {
    /// An adjective for the images.
    pub name: &'static str,
    pub predictions: &'a [LabeledPrediction],
}

impl SplitPredictions {
    /// Returns the test predictions, or else the validation predictions.
    pub(crate) fn select_reported<'a>(&'a self, data: &Dataset) -> ScoredSplit<'a> {
        match self.test.is_empty() {
            true => self.select_validation(data),
            false => ScoredSplit { name: "test", predictions: &self.test },
        }
    }

    /// Returns the predictions by which a user may choose a setting.
    pub(crate) fn select_validation<'a>(&'a self, data: &Dataset) -> ScoredSplit<'a> {
        let name = if data.val.is_empty() { "cross-validated" } else { "validation" };
        ScoredSplit { name, predictions: &self.val }
    }
}

impl Conclusion {
    /// `audit` is `None` before the end of the run. `conflict_count` is the number of duplicate groups
    /// with several labels.
    pub(crate) fn new(
        data: &Dataset,
        predictions: &SplitPredictions,
        audit: Option<&LabelAudit>,
        conflict_count: usize,
    ) -> Self {
        let reported = predictions.select_reported(data);
        let issues = audit.map_or(&[][..], |audit| &audit.issues);
        let label_issues =
            issues.iter().map(|issue| LabelIssue::from_prediction(issue, data)).collect();
        let mut next_steps = Vec::from_iter(describe_review(issues.len(), conflict_count));
        let unchecked_count = audit.map_or(0, |audit| {
            (data.train.len() + data.val.len()).saturating_sub(audit.checked_count)
        });
        next_steps.extend((unchecked_count > 0).then(|| {
            format!("The labels of {unchecked_count} images were not examined; `flcnn check` examines all.")
        }));
        let Some(score) = Score::from_predictions(reported.predictions, &data.classes) else {
            let verdict =
                "The accuracy of the model is unknown, because no images were held out.".into();
            next_steps.push("Score the model on other labelled images with `flcnn eval`.".into());
            return Self { verdict, next_steps, label_issues };
        };
        let mut verdict = describe_accuracy(&score, reported.name);
        if score.interval[0] <= score.majority_baseline || score.accuracy < MIN_USEFUL_ACCURACY {
            next_steps.push("Add images, and confirm that the classes differ visibly at the model's input size.".into());
        } else if let Some((sentence, [class, confused_class])) =
            describe_weakest_class(reported.predictions, data)
        {
            verdict += &sentence;
            next_steps.push(format!(
                "Add images of \"{class}\", especially those that resemble \"{confused_class}\"."
            ));
        }
        next_steps.extend(recommend_threshold(predictions.select_validation(data)));
        Self { verdict, next_steps, label_issues }
    }
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn describe_review(issue_count: usize, conflict_count: usize) -> Option<String> {
    let items = [(issue_count, "suspect label"), (conflict_count, "conflicting duplicate")];
    let items = Vec::from_iter(
        items
            .into_iter()
            .filter(|&(count, _)| count > 0)
            .map(|(count, noun)| format_count(count, noun)),
    );
    (!items.is_empty()).then(|| {
        format!(
            "Review {} in review.html, then train again with `--corrections`.",
            items.join(" and ")
        )
    })
}

fn describe_accuracy(score: &Score, split_name: &str) -> String {
    let [accuracy, lower, upper, baseline] =
        [score.accuracy, score.interval[0], score.interval[1], score.majority_baseline]
            .map(|fraction| 100.0 * fraction);
    let comparison = if lower <= baseline { "not clearly better than" } else { "against" };
    format!(
        "The model is correct on {accuracy:.1}% of {} (95% interval {lower:.1} to {upper:.1}), {comparison} \
         {baseline:.1}% for always answering the largest class.",
        format_count(score.image_count, &format!("{split_name} image"))
    )
}

/// Returns a sentence on the class with the lowest recall, with the names of that class and of its
/// most frequent wrong prediction.
fn describe_weakest_class<'a>(
    predictions: &[LabeledPrediction],
    data: &'a Dataset,
) -> Option<(String, [&'a str; 2])> {
    let metrics = ClassMetrics::from_predictions(predictions, &data.classes);
    let candidates = metrics.iter().zip(0..).filter_map(|(metrics, label)| {
        let recall = metrics.recall?;
        let error_count = ((1.0 - recall) * metrics.image_count as f64).round() as usize;
        (metrics.image_count >= MIN_WEAK_CLASS_SIZE && error_count >= MIN_WEAK_CLASS_ERRORS)
            .then_some((label, recall))
    });
    let (label, recall) = candidates.min_by(|left, right| left.1.total_cmp(&right.1))?;
    let mut error_counts = BTreeMap::<_, usize>::new();
    for error in
        predictions.iter().filter(|error| error.example.label == label && !error.is_correct())
    {
        *error_counts.entry(error.predicted_class).or_default() += 1;
    }
    let (confused_label, _) = error_counts.into_iter().min_by_key(|&(_, count)| Reverse(count))?;
    let classes @ [class, confused_class] =
        [label, confused_label].map(|label| data.classes[label as usize].as_str());
    let sentence = format!(
        " It is weakest on \"{class}\" ({:.0}% correct), which it most often misclassifies as \"{confused_class}\".",
        100.0 * recall
    );
    Some((sentence, classes))
}

fn recommend_threshold(ScoredSplit { name, predictions }: ScoredSplit) -> Option<String> {
    let coverages = list_coverages(predictions);
    let unfiltered = coverages.first().filter(|all| all.error_count >= MIN_ERRORS_FOR_THRESHOLD)?;
    let selected = coverages
        .iter()
        .find(|coverage| 2.0 * (1.0 - coverage.accuracy()) <= 1.0 - unfiltered.accuracy())?;
    let fraction = selected.answered_count as f64 / predictions.len() as f64;
    (fraction >= MIN_COVERAGE).then(|| {
        format!(
            "Where mistakes are costly, predict with `--min-probability {}`: {:.0}% of the {name} images reach \
             it, and {:.1}% of those are correct.",
            selected.threshold,
            100.0 * fraction,
            100.0 * selected.accuracy()
        )
    })
}
