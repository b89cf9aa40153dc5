//! Draws the learning curves of a run as SVG. Each stage gets an equal band of the x axis.

use maud::{Html, html};
use plotters::prelude::*;

use crate::events::{EpochReport, StageReport};

/// Twice the displayed size, because `plotters` rounds coordinates to integers.
const CANVAS_SIZE: (u32, u32) = (1024, 460);
/// The width of one stage, in units of the x axis.
const STAGE_WIDTH: usize = 10_000;
const SERIES_COLORS: [RGBColor; 2] = [RGBColor(0x25, 0x63, 0xB0), RGBColor(0xD9, 0x73, 0x0D)];
const GRID_COLOR: RGBColor = RGBColor(0xE3, 0xE7, 0xEE);
const AXIS_COLOR: RGBColor = RGBColor(0xB9, 0xC0, 0xCD);
/// A stage with more points is drawn without markers.
const MAX_MARKER_COUNT: usize = 30;

struct Series {
    name: &'static str,
    values_by_stage: Vec<Vec<Option<f64>>>,
}

impl Series {
    fn iter_values(&self) -> impl Iterator<Item = f64> {
        self.values_by_stage.iter().flatten().flatten().copied().filter(|value| value.is_finite())
    }
}

pub fn render_curves(stages: &[StageReport]) -> Html {
    let collect_epochs = |name, get_value: fn(&EpochReport) -> Option<f64>| Series {
        name,
        values_by_stage: stages
            .iter()
            .map(|stage| stage.epochs.iter().map(get_value).collect())
            .collect(),
    };
    let collect_stages = |name, get_value: fn(&StageReport) -> Option<f64>| Series {
        name,
        values_by_stage: stages.iter().map(|stage| vec![get_value(stage)]).collect(),
    };
    let loss = [collect_epochs("train", |epoch| Some(epoch.loss))];
    let epoch_accuracy = [
        collect_epochs("train, augmented", |epoch| Some(epoch.accuracy)),
        collect_epochs("val", |epoch| epoch.val_accuracy),
    ];
    let stage_accuracy = [
        collect_stages("test", |stage| stage.test_accuracy),
        collect_stages("val", |stage| stage.val_accuracy),
    ];
    // Rounding through an integer avoids a label of -0.
    let format_loss = |value: &f64| ((value * 1e4).round() as i64 as f64 / 1e4).to_string();
    let format_accuracy = |value: &f64| format!("{}%", (value * 1e4).round() as i64 as f64 / 100.0);
    html! {
        div.row {
            (render_chart("Loss per epoch", &loss, format_loss))
            (render_chart("Accuracy per epoch", &epoch_accuracy, format_accuracy))
            (render_chart("Accuracy after each stage", &stage_accuracy, format_accuracy))
        }
    }
}

/// Returns a figure with a legend, or nothing if `series` has no values.
fn render_chart(title: &str, series: &[Series], format_value: fn(&f64) -> String) -> Html {
    let iter_values = || series.iter().flat_map(Series::iter_values);
    let (Some(min), Some(max)) = (iter_values().reduce(f64::min), iter_values().reduce(f64::max))
    else {
        return html! {};
    };
    // The minimum span gives a constant series a non-empty range. The margin is less than one tick
    // interval, so no tick lies below 0 or above 100%.
    let span = (max - min).max(0.01 * max.max(1.0));
    let start = (max - span).max(0.0);
    let y_range = start - 0.05 * span..start + 1.05 * span;
    let mut svg = String::new();
    draw_chart(&mut svg, series, y_range, format_value).expect("drawing to a string cannot fail");
    html! {
        figure.chart {
            figcaption {
                b { (title) }
                @for (series, RGBColor(red, green, blue)) in series.iter().zip(SERIES_COLORS) {
                    @if series.iter_values().next().is_some() {
                        span style=(format!("color:rgb({red},{green},{blue})")) { " ● " (series.name) }
                    }
                }
            }
            // The SVG contains only numbers and fixed labels, never user text.
            div role="img" aria-label=(title) { (Html::from_already_escaped(svg)) }
        }
    }
}

fn draw_chart(
    svg: &mut String,
    series: &[Series],
    y_range: std::ops::Range<f64>,
    format_value: fn(&f64) -> String,
) -> DrawResult<(), SVGBackend<'static>> {
    let stages = &series[0].values_by_stage;
    let stage_starts = (0..stages.len()).map(|index| index * STAGE_WIDTH);
    let stage_centers = stage_starts.clone().map(|x| x + STAGE_WIDTH / 2).collect();
    // Labels are shortened as the bands get narrower.
    let format_stage = |x: &usize| {
        let number = x / STAGE_WIDTH + 1;
        match (stages.len(), stages[number - 1].len()) {
            (..=4, epoch_count @ 2..) => format!("stage {number}, {epoch_count} epochs"),
            (..=9, _) => format!("stage {number}"),
            _ => number.to_string(),
        }
    };
    let canvas = SVGBackend::with_string(svg, CANVAS_SIZE).into_drawing_area();
    let x_axis = (0..stages.len() * STAGE_WIDTH).with_key_points(stage_centers);
    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(84)
        .build_cartesian_2d(x_axis, y_range.clone())?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .y_labels(7)
        .y_max_light_lines(0)
        .bold_line_style(GRID_COLOR.stroke_width(2))
        .axis_style(AXIS_COLOR.stroke_width(2))
        .x_label_formatter(&format_stage)
        .y_label_formatter(&format_value)
        .draw()?;
    chart.draw_series(stage_starts.map(|x| {
        PathElement::new([(x, y_range.start), (x, y_range.end)], AXIS_COLOR.stroke_width(2))
    }))?;
    for (series, color) in series.iter().zip(SERIES_COLORS) {
        for (stage_index, values) in series.values_by_stage.iter().enumerate() {
            let points = Vec::from_iter(values.iter().enumerate().filter_map(|(index, &value)| {
                let offset = STAGE_WIDTH * (2 * index + 1) / (2 * values.len());
                Some((stage_index * STAGE_WIDTH + offset, value?))
            }));
            let marker_radius = match points.len() {
                1 => 8,
                ..=MAX_MARKER_COUNT => 4,
                _ => 0,
            };
            let line = LineSeries::new(points, color.filled().stroke_width(3));
            chart.draw_series(line.point_size(marker_radius))?;
        }
    }
    canvas.present()
}
