//! Finds the regions of an image that decide its class, by occlusion (Zeiler and Fergus 2014).
//!
//! A window of a map is replaced by the map's mean, and the rest of the network runs again. For a
//! small network, the map is the image. For a large one, the maps are the inputs of the heads, so
//! that the units run only once.

use std::sync::Arc;

use flcnn_compute::{ActivationBuffer, Device, Fill, Pixels, Pooling, Runner, Sample, Shape, Step};
use flcnn_image::{Heatmap, resize_plane};
use flcnn_runtime::{Error, Result};

use super::{BatchRunner, choose_inference_batch_size};
use crate::graph::{Graph, Layer};
use crate::lowering::Lowering;
use crate::model::{Head, Model};

/// A network with more multiply-accumulates is too slow to run once for each window.
const MAX_REPEATED_MACS: usize = 100_000_000;
/// The maximum number of window positions along each side of an image, and of a head's input.
const IMAGE_GRID_SIDE: usize = 16;
const HEAD_GRID_SIDE: usize = 10;
/// The same for a head that starts with a global average, for which a window costs almost nothing.
const POOLED_GRID_SIDE: usize = 20;
/// Occluding one window changes a global average too little for 16-bit arithmetic, so the change is
/// computed as if the window covered this fraction of the map.
const POOLED_WINDOW_FRACTION: f32 = 0.05;
/// On an image, and on a grid of `POOLED_GRID_SIDE`, a window also covers this many neighboring cells
/// in each direction.
const FINE_WINDOW_MARGIN: usize = 1;

/// A model loaded on a device, which explains its predictions.
pub struct HeatmapGenerator {
    image_shape: Shape,
    class_count: usize,
    /// Computes the concatenated inputs of the `targets`. `None` if the only target reads the image.
    unit_runner: Option<BatchRunner>,
    targets: Vec<OcclusionTarget>,
}

/// The part of a network between a map and the logits.
struct OcclusionTarget {
    runner: Box<dyn Runner>,
    batch_size: usize,
    input: ActivationBuffer,
    logits: ActivationBuffer,
    /// The number of window positions along the height and the width.
    grid_size: [usize; 2],
    window_margin: usize,
    /// The shape of the map. If `input` has another, it takes the map's global average.
    map_shape: Shape,
}

impl HeatmapGenerator {
    /// Loads `model` on `device`.
    pub fn new(model: &Model, device: &dyn Device) -> Result<Self> {
        let image_shape = model.preprocessing.shape;
        let units = Vec::from_iter(model.units.iter().map(|unit| &unit.graph));
        let mut generator = Self {
            image_shape,
            class_count: model.classes.len(),
            unit_runner: None,
            targets: Vec::new(),
        };
        let is_small = model.graphs().map(Graph::mac_count).sum::<usize>() <= MAX_REPEATED_MACS;
        if is_small || model.heads.iter().all(|head| head.graph.input_shape().pixel_count() == 1) {
            let target =
                OcclusionTarget::new(device, &units, &model.heads, image_shape, IMAGE_GRID_SIDE)?;
            generator.targets.push(OcclusionTarget { window_margin: FINE_WINDOW_MARGIN, ..target });
            return Ok(generator);
        }
        let mut branches = Vec::new();
        for head in &model.heads {
            branches.push(Head { graph: head.graph.clone_prefix(0), ..*head });
            let map_shape = head.graph.input_shape();
            let (graph, grid_side) = match remove_global_average(&head.graph) {
                Some(graph) => (graph, POOLED_GRID_SIDE),
                None => (head.graph.clone(), HEAD_GRID_SIDE),
            };
            let detached =
                Head { graph, input_unit_count: 0, input_value_index: None, weight: head.weight };
            generator.targets.push(OcclusionTarget::new(
                device,
                &[],
                &[detached],
                map_shape,
                grid_side,
            )?);
        }
        generator.unit_runner = Some(BatchRunner::for_branches(
            device,
            image_shape,
            Fill::default(),
            &units,
            &branches,
        )?);
        Ok(generator)
    }

    /// Returns the evidence for the class at `class_index` in `image`, which is an output of the
    /// model's [`preprocessing`](Model::preprocessing).
    pub fn compute_heatmap(&mut self, image: &[u8], class_index: usize) -> Result<Heatmap> {
        let Self { image_shape, class_count, .. } = *self;
        if image.len() != image_shape.value_count() || class_index >= class_count {
            return Err(Error::InvalidInput(format!(
                "expected one image of {image_shape} and a class index below {class_count}, found \
                 {} bytes and the index {class_index}",
                image.len()
            )));
        }
        let mut maps = Vec::new();
        match &mut self.unit_runner {
            None => maps.extend(image.iter().map(|&value| f32::from(value) / 255.0)),
            Some(runner) => {
                let pixels: Pixels = Arc::new(image.to_vec());
                maps.resize(runner.row_length(), 0.0);
                runner.run(&[Sample::default()], &mut maps, |batch| {
                    Ok((pixels.clone(), batch.to_vec()))
                })?;
            }
        }
        let size = [image_shape.height, image_shape.width];
        let mut values = vec![0.0; image_shape.pixel_count()];
        let mut remaining_maps = &maps[..];
        for target in &mut self.targets {
            let map;
            (map, remaining_maps) = remaining_maps.split_at(target.map_shape.value_count());
            let drops = target.measure_margin_drops(map, class_index)?;
            let resized = resize_plane(drops, target.grid_size, size);
            values.iter_mut().zip(resized).for_each(|(value, drop)| *value += drop);
        }
        Ok(Heatmap::from_evidence(size, values))
    }
}

impl OcclusionTarget {
    fn new(
        device: &dyn Device,
        units: &[&Graph],
        heads: &[Head],
        map_shape: Shape,
        grid_side: usize,
    ) -> Result<Self> {
        let graphs = units.iter().copied().chain(heads.iter().map(|head| &head.graph));
        let shape = units.first().map_or(heads[0].graph.input_shape(), |unit| unit.input_shape());
        let batch_size = choose_inference_batch_size(graphs);
        let mut lowering = Lowering::without_images(batch_size);
        let map = lowering.add_input(shape);
        let input = lowering.program.host_visible[0];
        let (_, head_logits) = lowering.lower_frozen(units, heads, map);
        let logits =
            lowering.add_output(heads.iter().map(|head| head.weight).zip(head_logits).collect());
        let grid_size = [map_shape.height, map_shape.width].map(|length| length.min(grid_side));
        let window_margin = if grid_size == [POOLED_GRID_SIDE; 2] { FINE_WINDOW_MARGIN } else { 0 };
        let runner = device.load(lowering.program)?;
        Ok(Self { runner, batch_size, input, logits, grid_size, window_margin, map_shape })
    }

    /// Returns, for each grid cell, how much its occlusion lowers the logit of `class_index` relative
    /// to the mean logit, divided by the fraction of the map that a cell covers.
    fn measure_margin_drops(&mut self, map: &[f32], class_index: usize) -> Result<Vec<f32>> {
        let Shape { height, width, channels } = self.map_shape;
        let is_pooled = self.input.shape != self.map_shape;
        let mut mean_pixel = vec![0.0; channels];
        for pixel in map.chunks(channels) {
            let terms = mean_pixel.iter_mut().zip(pixel);
            terms.for_each(|(mean, value)| *mean += value / (height * width) as f32);
        }
        let [row_count, column_count] = self.grid_size;
        let margin = self.window_margin;
        let get_window = |index: usize, count: usize, length: usize| {
            index.saturating_sub(margin) * length / count
                ..(index + 1 + margin).min(count) * length / count
        };
        let class_count = self.logits.shape.value_count();
        // The first sample is not occluded.
        let cells =
            Vec::from_iter([None].into_iter().chain((0..row_count * column_count).map(Some)));
        let mut margins = Vec::new();
        let mut batch = Vec::new();
        for cells in cells.chunks(self.batch_size) {
            batch.clear();
            for cell in cells {
                let offset = batch.len();
                batch.extend_from_slice(if is_pooled { &mean_pixel } else { map });
                let Some(cell) = cell else { continue };
                let rows = get_window(cell / column_count, row_count, height);
                let columns = get_window(cell % column_count, column_count, width);
                let pixel_weight = POOLED_WINDOW_FRACTION / (rows.len() * columns.len()) as f32;
                for pixel_index in
                    rows.flat_map(|row| columns.clone().map(move |column| row * width + column))
                {
                    let pixel_range = pixel_index * channels..(pixel_index + 1) * channels;
                    if is_pooled {
                        let terms =
                            batch[offset..].iter_mut().zip(&mean_pixel).zip(&map[pixel_range]);
                        terms.for_each(|((average, mean), value)| {
                            *average += pixel_weight * (mean - value)
                        });
                    } else {
                        batch[offset..][pixel_range].copy_from_slice(&mean_pixel);
                    }
                }
            }
            self.runner.write_activations(self.input, &batch)?;
            self.runner.run(&vec![Sample::default(); cells.len()], Step::FIRST)?;
            let logits = self.runner.read_activations(self.logits, cells.len())?;
            let compute_margin =
                |row: &[f32]| row[class_index] - row.iter().sum::<f32>() / class_count as f32;
            margins.extend(logits.chunks(class_count).map(compute_margin));
        }
        if !margins.iter().all(|margin| margin.is_finite()) {
            return Err(Error::NonFiniteLogits);
        }
        let fraction = if is_pooled {
            POOLED_WINDOW_FRACTION
        } else {
            1.0 / (row_count * column_count) as f32
        };
        Ok(margins[1..].iter().map(|margin| (margins[0] - margin) / fraction).collect())
    }
}

/// Returns the rest of `graph` if it starts with a global average and reads its input nowhere else.
fn remove_global_average(graph: &Graph) -> Option<Graph> {
    let (first, rest) = graph.nodes().split_first()?;
    let Layer::Pool { kind: Pooling::Average, window } = first.layer else { return None };
    let shape = graph.input_shape();
    if [window.rows.size, window.columns.size] != [shape.height, shape.width]
        || graph.shapes()[1].pixel_count() != 1
    {
        return None;
    }
    let mut remainder = Graph::new(graph.shapes()[1]);
    for (index, node) in rest.iter().enumerate() {
        let inputs = node.inputs.iter().map(|input| input.checked_sub(1)).collect::<Option<_>>()?;
        remainder.connect(node.layer, inputs).ok()?;
        remainder.set_weights(index, node.weights.clone());
    }
    Some(remainder)
}
