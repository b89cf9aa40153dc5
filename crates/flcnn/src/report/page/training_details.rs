//! The last part of the report: the data, the stages and the recipe.

use flcnn_compute::formulas::CUTOUT_VALUE;
use flcnn_compute::{Fill, Sample, Shape};
use flcnn_data::{Dataset, Example};
use flcnn_model::{Model, ParameterKind};
use flcnn_runtime::Result;
use maud::{Html, html};

use super::pictures::{PictureSource, encode_png_data_url};
use super::{ReportPage, charts};
use crate::events::StageReport;
use crate::features::count_pretrained_units;
use crate::metrics::format_percent;
use crate::planning::Options;
use crate::recipe::Augment;
use crate::report::StageCost;
use crate::solver::sample_first_epoch;

const MAX_NOTES: usize = 50;
const MAX_SKIPPED_FILES: usize = 1000;
const MAX_AUGMENTED_IMAGES: usize = 8;
const MAX_KERNELS: usize = 64;
/// Larger images are subsampled, to keep the file small.
const MAX_THUMBNAIL_SIDE: usize = 256;

pub fn render_details(
    &ReportPage { data, recipe, options, stages, model, .. }: &ReportPage,
) -> Result<Html> {
    let Dataset { classes, train, val, test, notes, skipped, .. } = data;
    Ok(html! {
        h2 { "Training details" }
        p {
            (train.len()) " training, " (val.len()) " validation and " (test.len()) " test images of "
            (train.shape()) " in " (classes.len()) " classes. Recipe " code { (recipe.name) } ", seed " (options.seed) "."
        }
        @if !notes.is_empty() { ul #notes { @for note in notes.iter().take(MAX_NOTES) { li { (note) } } } }
        @if !skipped.is_empty() {
            details.note {
                summary { (skipped.len()) " files were skipped" }
                ul { @for file in skipped.iter().take(MAX_SKIPPED_FILES) { li { (file.path) ": " (file.reason) } } }
            }
        }
        (render_stage_scores(stages))
        (render_selection(stages))
        @if stages.iter().any(|stage| !stage.epochs.is_empty()) {
            h3 { "Learning curves" }
            (charts::render_curves(stages))
        }
        h3 { "Cost of each stage" }
        (render_stage_costs(stages, model))
        (render_augmented(data, recipe.augment, options)?)
        (render_kernels(model))
        h3 { "Recipe" }
        details { summary { "With all options and sizes resolved" } pre { (recipe.to_toml()) } }
    })
}

fn render_stage_scores(stages: &[StageReport]) -> Html {
    let selected_index = StageReport::find_result_index(stages);
    if stages.len() == 1 || stages.iter().all(|stage| stage.val.or(stage.test).is_none()) {
        return html! {};
    }
    html! {
        h3 { "Accuracy after each stage" }
        div.scroll { table {
            tr { th { "After unit" } th { "Split" } th { "Accuracy" } th { "Balanced accuracy" } th { "Majority baseline" } }
            @for (index, stage) in stages.iter().enumerate() {
                @for (split_name, score) in [("val", stage.val), ("test", stage.test)] {
                    @if let Some(score) = score {
                        tr.selected[selected_index == Some(index)] {
                            td { (stage.format_label(stages)) }
                            td { (split_name) }
                            td { (score.format_accuracy()) }
                            td { (score.format_balanced_accuracy()) }
                            td { (format_percent(Some(score.majority_baseline))) }
                        }
                    }
                }
            }
        } }
    }
}

fn render_stage_costs(stages: &[StageReport], model: &Model) -> Html {
    html! {
        div.scroll { table {
            tr { @for title in StageCost::HEADER { th.capitalized { (title) } } }
            @for cost in StageCost::list(stages, model) {
                tr { @for cell in cost.format_cells() { td { (cell) } } }
            }
        } }
        p.aside { "A stage's multiplications include its temporary head, and are relative to those of the final model." }
    }
}

/// Renders the selection decisions, and the trial results of each stage with several candidates.
fn render_selection(stages: &[StageReport]) -> Html {
    let decisions = StageReport::list_decision_notes(stages);
    html! {
        @if !decisions.is_empty() {
            h3 { "Model selection" }
            ul { @for decision in decisions { li { (decision) } } }
        }
        @for (stage, number) in stages.iter().zip(1..).filter(|(stage, _)| stage.candidates.len() > 1) {
            @let round_count = stage.candidates.iter().map(|candidate| candidate.accuracies.len()).max().unwrap_or(0);
            div.scroll { table {
                tr { th { "Candidates of stage " (number) } @for round in 1..=round_count { th { "Val in round " (round) } } }
                @for candidate in &stage.candidates {
                    tr.selected[candidate.is_selected] {
                        td { (candidate.name) }
                        @for round in 0..round_count {
                            td { @match candidate.accuracies.get(round) {
                                None => "eliminated",
                                Some(None) => "diverged",
                                Some(&accuracy) => (format_percent(accuracy)),
                            } }
                        }
                    }
                }
            } }
        }
    }
}

/// Returns the data URL of `image`, with the augmentation of `sample` and the padding mode `fill`.
fn encode_thumbnail(image: &[u8], shape: Shape, sample: Sample, fill: Fill) -> String {
    let sample = Sample { image_index: 0, ..sample };
    let stride = shape.height.max(shape.width).div_ceil(MAX_THUMBNAIL_SIDE);
    let mut pixels = Vec::new();
    for row in (0..shape.height).step_by(stride) {
        for column in (0..shape.width).step_by(stride) {
            let offset =
                sample.row_offset(shape, fill, row) + sample.column_offset(shape, fill, column);
            let is_cut_out = sample.cutout_columns(row).contains(&column);
            let pixel = &image[offset..][..shape.channels];
            pixels.extend(pixel.iter().map(|&value| if is_cut_out { CUTOUT_VALUE } else { value }));
        }
    }
    let [height, width] = [shape.height, shape.width].map(|side| side.div_ceil(stride));
    encode_png_data_url(&pixels, Shape { height, width, ..shape })
}

/// Renders training images with the augmentation that `augment` and the seed of `options` produce.
fn render_augmented(data: &Dataset, augment: Augment, options: &Options) -> Result<Html> {
    let samples = sample_first_epoch(
        &data.train.subsample_evenly(MAX_AUGMENTED_IMAGES),
        augment,
        options.seed,
    );
    let shape = data.train.shape();
    let examples = Vec::from_iter(
        samples.iter().map(|&Sample { image_index, label, .. }| Example { image_index, label }),
    );
    let pixels = PictureSource::new(data, options, false).gather_pixels(&examples)?;
    Ok(html! {
        h3 { "What the network sees" }
        p.aside { "Training images after preprocessing and augmentation." }
        div.row {
            @for (&sample, image) in samples.iter().zip(pixels.chunks(shape.value_count())) {
                figure.tile {
                    img src=(encode_thumbnail(image, shape, sample, augment.fill)) alt="";
                    figcaption { (data.classes[sample.label as usize]) }
                }
            }
        }
    })
}

/// Renders the kernels of the first convolution, or nothing if it is pretrained or has neither 1
/// nor 3 input channels.
fn render_kernels(model: &Model) -> Html {
    let first_kernels = model
        .graphs()
        .flat_map(|graph| graph.iter_weights())
        .find(|(_, tensor, _)| tensor.kind == ParameterKind::Kernel)
        .filter(|_| count_pretrained_units(model.units()) == 0);
    let Some((&[height, width, channels @ (1 | 3), kernel_count], weights)) =
        first_kernels.map(|(_, tensor, weights)| (&tensor.dimensions[..], weights))
    else {
        return html! {};
    };
    let encode_kernel = |index: usize| {
        let values = weights[index..].iter().step_by(kernel_count);
        let max_magnitude =
            values.clone().fold(f32::MIN_POSITIVE, |max, value| value.abs().max(max));
        let pixels = values.map(|value| (127.5 + 127.5 * value / max_magnitude) as u8);
        encode_png_data_url(&Vec::from_iter(pixels), Shape::new(height, width, channels))
    };
    let shown_count = kernel_count.min(MAX_KERNELS);
    html! {
        h3 { "First-layer kernels" }
        p.aside { (shown_count) " of the " (kernel_count) " kernels of the first convolution, each normalised by its largest magnitude. Grey is zero." }
        div.row.kernels { @for index in 0..shown_count { img src=(encode_kernel(index)) alt=""; } }
    }
}
