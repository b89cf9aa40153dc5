//! A run's `review.html`, on which a person decides on suspect labels and saves a corrections file.
//!
//! The script is constant. It reads each name from an attribute or from text, as the CSV cell that it
//! must write, so no name is ever parsed as code.

use std::collections::{HashMap, HashSet};

use flcnn_data::{Dataset, DuplicateIndex, Example};
use flcnn_image::Rendering;
use flcnn_runtime::escape::{escape_controls, escape_csv_cell};
use flcnn_runtime::{Result, compute_hash};
use maud::{Html, html};

use super::pictures::{PictureSource, encode_data_url};
use super::render_document;
use crate::metrics::LabeledPrediction;
use crate::planning::Options;

/// The page shows at most this many suspects, and about as many conflicting images.
const MAX_IMAGES_PER_SECTION: usize = 1000;
const MAX_IMAGES_PER_CONFLICT: usize = 50;
const PICTURE_SIDE: usize = 224;

/// The images whose labels need a decision.
pub struct ReviewPage<'a> {
    pictures: PictureSource<'a>,
    suspects: &'a [LabeledPrediction],
    /// The groups of duplicates with several labels that have an unreviewed image.
    conflicts: Vec<Vec<Example>>,
}

impl<'a> ReviewPage<'a> {
    /// This is a collective.
    pub fn new(
        data: &'a Dataset,
        suspects: &'a [LabeledPrediction],
        options: &Options,
    ) -> Result<Self> {
        let mut conflicts = match &data.label_conflicts {
            Some(conflicts) => conflicts.to_vec(),
            None => DuplicateIndex::build(data)?.list_label_conflicts(data),
        };
        let reviewed: HashSet<_> =
            data.corrections.iter().map(|row| row.example.image_index).collect();
        conflicts
            .retain(|group| group.iter().any(|example| !reviewed.contains(&example.image_index)));
        // The order of a group depends on the splits at the time of detection.
        conflicts.iter_mut().for_each(|group| group.sort_by_key(|example| example.image_index));
        conflicts.sort_by_key(|group| group[0].image_index);
        Ok(Self { pictures: PictureSource::new(data, options, true), suspects, conflicts })
    }

    pub fn count_conflicts(&self) -> usize {
        self.conflicts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.suspects.is_empty() && self.conflicts.is_empty()
    }

    /// Returns the HTML document. This is a collective.
    pub fn render_html(&self) -> Result<String> {
        let data = self.pictures.data;
        let mut shown_count = 0;
        let groups =
            self.conflicts.iter().map(|group| &group[..group.len().min(MAX_IMAGES_PER_CONFLICT)]);
        let groups = Vec::from_iter(groups.take_while(|group| {
            shown_count += group.len();
            shown_count <= MAX_IMAGES_PER_SECTION
        }));
        // A suspect among conflicting copies is shown with them.
        let conflicting: HashSet<_> =
            groups.iter().copied().flatten().map(|example| example.image_index).collect();
        let examples = self.suspects.iter().map(|suspect| suspect.example);
        let suspects = examples.filter(|example| !conflicting.contains(&example.image_index));
        let hidden_count = suspects.clone().count().saturating_sub(MAX_IMAGES_PER_SECTION)
            + self.conflicts.len()
            - groups.len();
        let suspects = Vec::from_iter(suspects.take(MAX_IMAGES_PER_SECTION));
        let predictions: HashMap<_, _> =
            self.suspects.iter().map(|suspect| (suspect.example.image_index, suspect)).collect();
        let render_cards = |examples: &[Example], is_conflict: bool| -> Result<Html> {
            let renderings = self.pictures.render_examples(examples, PICTURE_SIDE)?;
            Ok(html! {
                div.cards.conflict[is_conflict] {
                    @for (&example, rendering) in examples.iter().zip(&renderings) {
                        @let prediction = predictions.get(&example.image_index);
                        @let copy_label = examples.iter().map(|copy| copy.label).find(|&label| label != example.label);
                        @let likely_label = prediction.map(|prediction| prediction.predicted_class).or(copy_label);
                        (render_card(data, example, rendering, likely_label, prediction.map(|prediction| prediction.probability)))
                    }
                }
            })
        };
        let all_examples = suspects.iter().chain(groups.iter().copied().flatten());
        let identity = Vec::from_iter(all_examples.map(|&example| {
            (data.train.name(example), example.label, data.train.fingerprint(example))
        }));
        let storage_key = format!("{:016x}", compute_hash((identity, &data.classes)));
        let body = html! {
            h1 { "Labels of " (data.name) }
            p {
                "Keep, relabel or exclude each image, and save the corrections. Then add "
                code { "--corrections corrections.csv" } " to " code { "flcnn train" } " or " code { "flcnn update" }
                ". Your files do not change, and an image without a decision keeps its label."
            }
            p.aside.keys {
                "Keys: " kbd { "K" } " keep, " kbd { "R" } " relabel as suggested, " kbd { "O" } " other class, "
                kbd { "X" } " exclude, " kbd { "U" } " undo, " kbd { "←" } " " kbd { "→" } " move, " kbd { "S" } " save."
            }
            noscript { p.note { "This page needs JavaScript." } }
            p.note #storage-warning hidden { "This browser does not store the decisions. Save them before you leave the page." }
            div.toolbar { span #progress role="status" {} button.button #save type="button" { "Save corrections.csv" } }
            main data-storage-key=(storage_key) {
                @if self.is_empty() { p { "No label is suspect." } }
                @if !suspects.is_empty() {
                    h2 { "Suspect labels, the most suspect first" }
                    (render_cards(&suspects, false)?)
                }
                @if !groups.is_empty() {
                    h2 { "Copies with different labels" }
                    @for group in &groups { (render_cards(group, true)?) }
                }
                @if hidden_count > 0 { p.note { (hidden_count) " more will be shown once these are corrected." } }
            }
            template #classes {
                @for (label, class) in data.classes.iter().enumerate() {
                    option value=(label) data-cell=(escape_csv_cell(class)) { (escape_controls(class)) }
                }
            }
            // A new corrections file replaces the one that this run used, so it repeats those rows.
            template #earlier-corrections {
                @for row in &data.corrections {
                    i data-path=(escape_csv_cell(data.train.name(row.example))) data-decision=(row.label.map_or("exclude".into(), |label| label.to_string())) {}
                }
            }
            script { (Html::from_already_escaped_const(include_str!("review.js"))) }
        };
        Ok(render_document(&format!("Labels of {}", data.name), body))
    }
}

/// `probability` belongs to `likely_label`, and is `None` if that is the label of a copy.
fn render_card(
    data: &Dataset,
    example: Example,
    picture: &Rendering,
    likely_label: Option<u32>,
    probability: Option<f32>,
) -> Html {
    let name = data.train.name(example);
    let get_class = |label: u32| escape_controls(&data.classes[label as usize]);
    html! {
        article.card tabindex="0" data-path=(escape_csv_cell(name)) data-label=(example.label) data-likely=[likely_label] {
            img src=(encode_data_url(picture)) alt=(escape_controls(name)) loading="lazy";
            small { (escape_controls(name)) }
            button type="button" data-action="keep" { "Keep " b { (get_class(example.label)) } }
            @if let Some(label) = likely_label {
                button type="button" data-action="relabel" {
                    "Relabel as " b { (get_class(label)) }
                    @if let Some(probability) = probability { (format!(" ({:.0}%)", 100.0 * probability)) }
                }
            }
            select aria-label="Other class" { option value="" { "Other class…" } }
            button type="button" data-action="exclude" { "Exclude" }
        }
    }
}
