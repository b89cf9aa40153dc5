//! Renders the confusion matrix: as a table for few classes, and as a heatmap image for many.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use flcnn_compute::Shape;
use maud::{Html, html};

use super::pictures::encode_png_data_url;
use crate::metrics::LabeledPrediction;

/// With more classes, the table is compact, and the most frequent errors are listed next to it.
const MAX_FULL_SIZE_CLASSES: usize = 20;
const MAX_TABLE_CLASSES: usize = 50;
/// With more classes, one heatmap cell covers several, so that every cell stays visible.
const MAX_HEATMAP_SIDE: usize = 200;
const MAX_LISTED_PAIRS: usize = 10;

/// The nonzero image counts, by true class and predicted class.
type PairCounts = BTreeMap<[usize; 2], usize>;

pub fn render_confusion_matrix(predictions: &[LabeledPrediction], classes: &[String]) -> Html {
    let mut counts = PairCounts::new();
    let mut class_sizes = vec![0; classes.len()];
    for prediction in predictions {
        let label = prediction.example.label as usize;
        *counts.entry([label, prediction.predicted_class as usize]).or_default() += 1;
        class_sizes[label] += 1;
    }
    let mut errors =
        Vec::from_iter(counts.iter().filter(|([label, predicted], _)| label != predicted));
    errors.sort_by_key(|&(_, count)| Reverse(count));
    let classes_per_cell = classes.len().div_ceil(MAX_HEATMAP_SIDE);
    html! {
        p.aside {
            "Rows are true classes, and columns are predicted classes. Blue is correct and red is incorrect; darker is a larger fraction of the row."
            @if classes_per_cell > 1 { " Each cell covers " (classes_per_cell) " classes." }
        }
        div.row {
            @if classes.len() <= MAX_TABLE_CLASSES {
                div.scroll { table.matrix.compact[classes.len() > MAX_FULL_SIZE_CLASSES] {
                    tr { th {} @for class in classes { th title=(class) { div { (class) } } } }
                    @for (label, class) in classes.iter().enumerate() {
                        tr {
                            th title=(class) { (class) }
                            @for (predicted, predicted_class) in classes.iter().enumerate() {
                                (render_cell(counts.get(&[label, predicted]).copied(), class_sizes[label], class, predicted_class))
                            }
                        }
                    }
                } }
            } @else {
                img.heatmap src=(encode_heatmap(&counts, &class_sizes, classes_per_cell)) alt="The confusion matrix";
            }
            @if classes.len() > MAX_FULL_SIZE_CLASSES && !errors.is_empty() {
                div.scroll { table.names {
                    tr { th { "Class" } th { "Most often predicted as" } th { "Images" } }
                    @for (&[label, predicted], count) in errors.into_iter().take(MAX_LISTED_PAIRS) {
                        tr {
                            @for class in [&classes[label], &classes[predicted]] { td title=(class) { (class) } }
                            td { (count) " of " (class_sizes[label]) }
                        }
                    }
                } }
            }
        }
    }
}

fn render_cell(
    count: Option<usize>,
    row_total: usize,
    true_class: &str,
    predicted_class: &str,
) -> Html {
    let Some(count) = count else { return html! { td {} } };
    let fraction = count as f64 / row_total as f64;
    let [red, green, blue] = compute_cell_color(fraction, true_class == predicted_class);
    let text_color = if fraction > 0.3 { ";color:#fff" } else { "" };
    let style = format!("background:rgb({red},{green},{blue}){text_color}");
    html! { td style=(style) title={ (true_class) " predicted as " (predicted_class) } { (count) } }
}

/// Interpolates from white to blue or red, by the `fraction` of the row that is in the cell.
fn compute_cell_color(fraction: f64, is_correct: bool) -> [u8; 3] {
    let saturated = if is_correct { [37.0, 99.0, 176.0] } else { [190.0, 40.0, 40.0] };
    saturated
        .map(|channel: f64| (255.0 + (channel - 255.0) * (0.12 + 0.88 * fraction.sqrt())) as u8)
}

/// Returns the data URL of an image with one pixel per cell.
fn encode_heatmap(counts: &PairCounts, class_sizes: &[usize], classes_per_cell: usize) -> String {
    let side = class_sizes.len().div_ceil(classes_per_cell);
    let mut cells = vec![[0; 2]; side * side];
    for (&[label, predicted], count) in counts {
        let cell_index = label / classes_per_cell * side + predicted / classes_per_cell;
        cells[cell_index][usize::from(label == predicted)] += count;
    }
    let rows = cells.chunks(side).zip(class_sizes.chunks(classes_per_cell));
    let pixels = rows.flat_map(|(row, class_sizes)| {
        let row_total = class_sizes.iter().sum::<usize>() as f64;
        row.iter().flat_map(move |&[error_count, correct_count]| {
            match error_count.max(correct_count) {
                0 => [255; 3],
                count => compute_cell_color(count as f64 / row_total, correct_count >= error_count),
            }
        })
    });
    encode_png_data_url(&Vec::from_iter(pixels), Shape::new(side, side, 3))
}
