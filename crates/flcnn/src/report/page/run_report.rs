//! A run's `report.html`, which has no script. It says how good the model is, where it fails and
//! what to do next, and then how it was trained.

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::Model;
use flcnn_runtime::Result;
use maud::{Html, html};

use super::pictures::PictureSource;
use super::{failures, render_document, training_details};
use crate::events::StageReport;
use crate::metrics::{
    SELECTION_BIAS_NOTE, Score, SplitPredictions, format_percent, list_coverages,
};
use crate::planning::Options;
use crate::recipe::Recipe;
use crate::report::Conclusion;
use crate::report::conclusion::ScoredSplit;

/// A shorter time budget leaves no time for heatmaps.
const MIN_HEATMAP_SECONDS: u64 = 120;

/// The content of the report.
pub struct ReportPage<'a> {
    pub data: &'a Dataset,
    pub recipe: &'a Recipe,
    pub options: &'a Options,
    /// The finished stages.
    pub stages: &'a [StageReport],
    /// The number of planned stages after `stages`, or `None` once the run has ended.
    pub remaining_stage_count: Option<usize>,
    pub model: &'a Model,
    /// The predictions of `model` on `data`.
    pub predictions: &'a SplitPredictions,
    pub conclusion: &'a Conclusion,
    /// Whether the run directory has a review page.
    pub has_review: bool,
}

impl ReportPage<'_> {
    /// Returns the HTML document. This is a collective, because it gathers images from all ranks.
    pub fn render_html(&self, device: &dyn Device) -> Result<String> {
        let Self { data, stages, model, options, conclusion, .. } = *self;
        let is_final = self.remaining_stage_count.is_none();
        let reported = self.predictions.select_reported(data);
        let pictures = PictureSource::new(data, options, is_final);
        let includes_heatmaps =
            options.time_budget.is_none_or(|budget| budget.as_secs() >= MIN_HEATMAP_SECONDS);
        let explainer = (is_final && includes_heatmaps).then_some((model, device));
        let body = html! {
            h1 { (data.name) }
            @match self.remaining_stage_count {
                Some(0) => { p.note { "The run has not ended: it is validating this model." } }
                Some(count) => { p.note { "This is the model after stage " (stages.len()) " of " (stages.len() + count) "." } }
                None => {}
            }
            @if is_final || !reported.predictions.is_empty() { p.verdict { (conclusion.verdict) } }
            @for note in StageReport::list_regression_notes(stages) { p.note { (note) } }
            @if !reported.predictions.is_empty() {
                h2 { "How good is the model?" }
                (self.render_scores())
                (failures::render_failures(reported, &pictures, explainer)?)
            }
            @if is_final { (self.render_next_steps()) }
            (training_details::render_details(self)?)
        };
        Ok(render_document(&data.name, body))
    }

    fn render_scores(&self) -> Html {
        let test = ScoredSplit { name: "test", predictions: &self.predictions.test };
        html! {
            div.scroll { table {
                tr { th { "Images" } th { "Count" } th { "Accuracy" } th { "Balanced accuracy" } th { "Majority baseline" } }
                @for ScoredSplit { name, predictions } in [test, self.predictions.select_validation(self.data)] {
                    @if let Some(score) = Score::from_predictions(predictions, &self.data.classes) {
                        tr {
                            td.capitalized { (name) }
                            td { (score.image_count) }
                            td { (score.format_accuracy()) }
                            td { (score.format_balanced_accuracy()) }
                            td { (format_percent(Some(score.majority_baseline))) }
                        }
                    }
                }
            } }
            p.aside { "Parentheses give the 95% confidence interval. Balanced accuracy is the mean recall of the classes." }
            @if self.model.is_selected_by_validation { p.note.capitalized { (SELECTION_BIAS_NOTE) "." } }
            @if !self.data.notes.is_empty() { p.aside { "The " a href="#notes" { "notes on the data" } " name anything that may bias these figures." } }
        }
    }

    fn render_next_steps(&self) -> Html {
        let ScoredSplit { name, predictions } = self.predictions.select_validation(self.data);
        let coverages = list_coverages(predictions);
        html! {
            h2 { "What next?" }
            ol {
                @for step in &self.conclusion.next_steps {
                    li { @for (index, text) in step.split('`').enumerate() {
                        @if index % 2 == 1 { code { (text) } } @else { (text) }
                    } }
                }
                li { "Use the model with " code { "flcnn predict" } ", or export it with " code { "flcnn export" } "." }
            }
            @if self.has_review { p { a.button href="review.html" { "Review the labels" } } }
            @if coverages.len() > 1 {
                h3 { "Choosing a threshold" }
                p.aside {
                    "With " code { "--min-probability" } ", less probable predictions become “unsure”. These are the " (name) " images."
                    @if self.model.novelty_detector.is_some() { " Unknown images become “unsure” too, which adds up to 5%." }
                }
                div.scroll { table {
                    tr { th { "Threshold" } th { "Coverage" } th { "Accuracy" } th { "Errors" } }
                    @for coverage in coverages {
                        tr {
                            td { (coverage.threshold.to_string()) }
                            td { (format_percent(Some(coverage.answered_count as f64 / predictions.len() as f64))) }
                            td { (format_percent(Some(coverage.accuracy()))) }
                            td { (coverage.error_count) }
                        }
                    }
                } }
            }
        }
    }
}
