//! The part of the report that shows where a model fails: its mistakes, its classes and its uncertain
//! predictions.

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::{HeatmapGenerator, Model};
use flcnn_runtime::Result;
use maud::{Html, html};

use super::confusion::render_confusion_matrix;
use super::pictures::{PictureSource, encode_data_url};
use crate::metrics::{ClassMetrics, LabeledPrediction, format_percent};
use crate::report::conclusion::ScoredSplit;

const MAX_MISTAKES: usize = 12;
/// With more classes, only half this many rows are shown, and the rest are collapsed.
const MAX_CLASS_ROWS: usize = 20;
const MAX_ILLUSTRATED_CLASSES: usize = 50;
/// The least certain images of further classes are collapsed.
const MAX_EXPANDED_CLASSES: usize = 6;
const IMAGES_PER_CLASS: usize = 4;
const PICTURE_SIDE: usize = 160;

/// With an `explainer`, each mistake gets a heatmap.
pub fn render_failures(
    ScoredSplit { name, predictions }: ScoredSplit,
    pictures: &PictureSource,
    explainer: Option<(&Model, &dyn Device)>,
) -> Result<Html> {
    let data = pictures.data;
    // Classes without scored images are last.
    let mut metrics = Vec::from_iter(
        ClassMetrics::from_predictions(predictions, &data.classes).into_iter().enumerate(),
    );
    let get_sort_key = |metrics: &ClassMetrics| metrics.recall.unwrap_or(f64::INFINITY);
    metrics.sort_by(|(_, left), (_, right)| get_sort_key(left).total_cmp(&get_sort_key(right)));
    let error_count = predictions.iter().filter(|prediction| !prediction.is_correct()).count();
    Ok(html! {
        h2 { "Where does it fail?" }
        @if error_count == 0 {
            p { "No " (name) " image is misclassified." }
        } @else {
            h3 { "Misclassified images" }
            p.aside {
                "The most confident of the mistakes on " (name) " images (" (error_count) " in all). "
                @if explainer.is_some() { "Each heatmap shows in yellow the regions that support the wrong class in the final model. " }
                code { "flcnn eval" } " lists all."
            }
            (render_mistakes(predictions, pictures, explainer)?)
            h3 { "Classes, the weakest first" }
            (render_class_metrics(&metrics, data))
            h3 { "Confusion matrix" }
            (render_confusion_matrix(predictions, &data.classes))
        }
        h3 { "Least certain images of each class" }
        (render_least_certain(predictions, &metrics, pictures)?)
    })
}

fn render_mistakes(
    predictions: &[LabeledPrediction],
    pictures: &PictureSource,
    explainer: Option<(&Model, &dyn Device)>,
) -> Result<Html> {
    let data = pictures.data;
    let mut mistakes =
        Vec::from_iter(predictions.iter().filter(|prediction| !prediction.is_correct()));
    mistakes.sort_by(|left, right| right.logit_margin.total_cmp(&left.logit_margin));
    mistakes.truncate(MAX_MISTAKES);
    let examples = Vec::from_iter(mistakes.iter().map(|mistake| mistake.example));
    let renderings = pictures.render_examples(&examples, PICTURE_SIDE)?;
    let mut heatmap_urls = Vec::new();
    if let Some((model, device)) = explainer {
        let pixels = pictures.gather_pixels(&examples)?;
        heatmap_urls = data.ranks().run_on_root(|| {
            let mut generator = HeatmapGenerator::new(model, device)?;
            let images = pixels.chunks(data.train.shape().value_count());
            let explanations = mistakes.iter().zip(images).zip(&renderings).map(
                |((mistake, image), rendering)| {
                    let heatmap =
                        generator.compute_heatmap(image, mistake.predicted_class as usize)?;
                    Ok(encode_data_url(&rendering.clone().overlay_heatmap(&heatmap)))
                },
            );
            explanations.collect()
        })?;
    }
    Ok(html! {
        div.row {
            @for (index, (mistake, rendering)) in mistakes.iter().zip(&renderings).enumerate() {
                figure.tile.pair[explainer.is_some()] {
                    img src=(encode_data_url(rendering)) alt="";
                    @if let Some(url) = heatmap_urls.get(index) { img src=(url) alt="Heatmap"; }
                    figcaption {
                        b { (data.classes[mistake.example.label as usize]) } " predicted as "
                        b { (data.classes[mistake.predicted_class as usize]) }
                        (format!(", {:.0}%", 100.0 * mistake.probability)) br;
                        small { (data.train.name(mistake.example)) }
                    }
                }
            }
        }
    })
}

/// `metrics` has the index and the metrics of each class, in the order of display.
fn render_least_certain(
    predictions: &[LabeledPrediction],
    metrics: &[(usize, ClassMetrics)],
    pictures: &PictureSource,
) -> Result<Html> {
    let data = pictures.data;
    let mut groups = Vec::new();
    for (label, _) in
        metrics.iter().filter(|(_, metrics)| metrics.image_count > 0).take(MAX_ILLUSTRATED_CLASSES)
    {
        let mut group = Vec::from_iter(
            predictions.iter().filter(|prediction| prediction.example.label as usize == *label),
        );
        group.sort_by(|left, right| left.probability.total_cmp(&right.probability));
        group.truncate(IMAGES_PER_CLASS);
        groups.push(group);
    }
    let examples = Vec::from_iter(groups.iter().flatten().map(|prediction| prediction.example));
    let mut renderings = pictures.render_examples(&examples, PICTURE_SIDE)?.into_iter();
    let sections = Vec::from_iter(groups.iter().map(|group| {
        html! {
            section {
                h4 { (data.classes[group[0].example.label as usize]) }
                div.row.quad {
                    @for (prediction, rendering) in group.iter().zip(renderings.by_ref()) {
                        figure.tile {
                            img src=(encode_data_url(&rendering)) alt="";
                            figcaption.wrong[!prediction.is_correct()] {
                                (data.classes[prediction.predicted_class as usize])
                                (format!(", {:.0}%", 100.0 * prediction.probability)) br;
                                small { (data.train.name(prediction.example)) }
                            }
                        }
                    }
                }
            }
        }
    }));
    let (expanded, collapsed) = sections.split_at(sections.len().min(MAX_EXPANDED_CLASSES));
    Ok(html! {
        p.aside { "Each caption gives the prediction and its probability, in red if it is wrong." }
        div.columns { @for section in expanded { (section) } }
        @if !collapsed.is_empty() {
            details {
                summary { "The next " (collapsed.len()) " classes" }
                div.columns { @for section in collapsed { (section) } }
            }
        }
    })
}

fn render_class_metrics(rows: &[(usize, ClassMetrics)], data: &Dataset) -> Html {
    let train_counts = data.train.count_per_class(data.classes.len());
    let render_table = |rows: &[(usize, ClassMetrics)]| {
        html! {
            div.scroll { table {
                tr { th { "Class" } th { "Recall" } th {} th { "Precision" } th { "Scored images" } th { "Training images" } }
                @for (label, metrics) in rows {
                    tr {
                        td title=(metrics.class) { (metrics.class) }
                        td { (format_percent(metrics.recall)) }
                        td { div.bar { div style=(format!("width:{:.0}%", 100.0 * metrics.recall.unwrap_or(0.0))) {} } }
                        td { (format_percent(metrics.precision)) }
                        td { (metrics.image_count) }
                        td { (train_counts[*label]) }
                    }
                }
            } }
        }
    };
    let visible_count = if rows.len() > MAX_CLASS_ROWS { MAX_CLASS_ROWS / 2 } else { rows.len() };
    let (visible, collapsed) = rows.split_at(visible_count);
    html! {
        (render_table(visible))
        @if !collapsed.is_empty() {
            details { summary { "The other " (collapsed.len()) " classes" } (render_table(collapsed)) }
        }
    }
}
