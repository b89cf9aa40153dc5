//! Samples patches of a layer's input on the training images, and estimates what that costs.

use faer::{Mat, MatRef};
use flcnn_compute::{Sample, Shape, Window};
use flcnn_model::{Graph, Layer};
use flcnn_runtime::Result;
use rand::prelude::*;

use crate::features::{FeatureSource, create_identity_view};
use crate::recipe::{KernelSource, KernelSources};
use crate::solver::FitContext;
use crate::solver::stage::attach_head;

/// Patches are sampled from at least this many images, if the dataset has that many.
const MIN_IMAGES: usize = 1000;
const MAX_PATCHES: usize = 50_000;
/// The target limit on the number of values in all patches together.
const MAX_PATCH_VALUES: usize = 1 << 24;
/// The number of activation values that are read from the device in one chunk.
const VALUES_PER_CHUNK: usize = 1 << 22;

/// The patches from which the weights of one layer are computed.
pub struct PatchSpec {
    input_shape: Shape,
    window: Window,
    /// The number of output channels of a convolution, or 0 for a batch norm.
    pub filter_count: usize,
    /// `None` for a batch norm.
    pub source: Option<KernelSource>,
}

impl PatchSpec {
    /// Returns the spec for the node at `node_index` of `graph`, or `None` if it needs no patches.
    pub fn for_node(graph: &Graph, node_index: usize, sources: &KernelSources) -> Option<Self> {
        let node = &graph.nodes()[node_index];
        let input_shape = graph.shapes()[node.inputs[0]];
        match (node.layer, sources.get(&node_index).copied()) {
            (Layer::BatchNorm { .. }, _) => {
                Some(Self { input_shape, window: Window::POINTWISE, filter_count: 0, source: None })
            }
            (_, None | Some(KernelSource::Random { .. })) => None,
            (Layer::Conv { window, channels, .. }, source) => {
                Some(Self { input_shape, window, filter_count: channels, source })
            }
            _ => None,
        }
    }

    fn patch_length(&self) -> usize {
        self.window.tap_count() * self.input_shape.channels
    }

    fn patch_count(&self) -> usize {
        let length = self.patch_length();
        (MAX_PATCH_VALUES / length).min(MAX_PATCHES).max(self.filter_count).max(length.min(4096))
    }

    /// Returns the peak bytes to sample the patches and to compute the weights.
    pub fn estimate_bytes(&self) -> f64 {
        let length = self.patch_length();
        let patch_values = 2 * self.patch_count() * length;
        let covariance_values = 8 * length * length;
        let filter_values = self.filter_count * (4 * length + 1024);
        let chunk_values = 2 * VALUES_PER_CHUNK.max(self.input_shape.value_count());
        4.0 * (patch_values + covariance_values + filter_values + chunk_values) as f64
    }

    /// Returns the MACs to compute the weights from the patches.
    pub fn estimate_macs(&self) -> f64 {
        let count = self.patch_count() as f64;
        let length = self.patch_length() as f64;
        let product_macs = match self.source {
            None => 0.0,
            Some(KernelSource::Clusters { rounds, .. }) => {
                count * length * (2.0 * length + (rounds * self.filter_count) as f64)
            }
            Some(_) => count * length * length,
        };
        product_macs + 10.0 * length.powi(3)
    }

    /// Returns the approximate number of images that the patches are sampled from.
    pub fn estimate_image_count(&self) -> usize {
        MIN_IMAGES.max(self.patch_count() / self.input_shape.pixel_count())
    }
}

/// A random sample of patches.
pub struct Patches {
    /// One column for each patch, with `mean` subtracted.
    pub centered: Mat<f32>,
    pub mean: Vec<f32>,
}

impl Patches {
    /// Samples the patches of `spec` from the output of `graph`, which follows `input_units`.
    pub fn sample(
        context: &FitContext,
        input_units: &[&Graph],
        graph: Graph,
        spec: &PatchSpec,
        rng: &mut impl Rng,
    ) -> Result<Self> {
        let FitContext { job, images, augment, .. } = context;
        let ranks = context.ranks();
        let patch_length = spec.patch_length();
        let patch_count = spec.patch_count();
        let grid = spec.window.output_shape(spec.input_shape, 1);
        let image_count = MIN_IMAGES.max(patch_count.div_ceil(grid.pixel_count())).min(patch_count);
        let examples = images.members().sample(rng, image_count);
        let samples =
            Vec::from_iter(examples.map(|example| create_identity_view(example.image_index)));

        let branches = [attach_head(graph, input_units.len())];
        let mut source =
            FeatureSource::new(job.device, images.shape(), augment.fill, input_units, &branches)?;
        let row_length = spec.input_shape.value_count();
        let chunk_size = VALUES_PER_CHUNK.div_ceil(row_length);
        let mut patches = vec![0.0; patch_length * patch_count];
        let mut rows = vec![0.0; chunk_size * row_length];
        for (first_index, chunk) in (0..).step_by(chunk_size).zip(samples.chunks(chunk_size)) {
            let is_local = |sample: &Sample| ranks.owns_image(sample.image_index);
            let local_samples = Vec::from_iter(chunk.iter().copied().filter(is_local));
            let rows = &mut rows[..local_samples.len() * row_length];
            ranks.synchronize_errors(source.read_local(images, &local_samples, rows))?;
            let mut rows = rows.chunks(row_length);
            // Consecutive patches come from different images, so any range of them is a random
            // sample.
            for (sample_index, sample) in (first_index..).zip(chunk) {
                let activations = is_local(sample).then(|| rows.next()).flatten();
                for patch_index in (sample_index..patch_count).step_by(samples.len()) {
                    let position =
                        [grid.height, grid.width].map(|length| rng.random_range(0..length));
                    if let Some(activations) = activations {
                        let patch = &mut patches[patch_index * patch_length..][..patch_length];
                        extract_patch(activations, spec, position, patch);
                    }
                }
            }
        }
        ranks.all_reduce_sum(&mut patches);
        let mut centered =
            MatRef::from_column_major_slice(&patches, patch_length, patch_count).to_owned();
        drop(patches);
        let mean = &centered * Mat::full(patch_count, 1, 1.0 / patch_count as f32);
        centered.col_iter_mut().for_each(|mut patch| patch -= mean.col(0));
        Ok(Self { centered, mean: mean.col_as_slice(0).to_vec() })
    }

    pub fn compute_covariance(&self) -> Mat<f32> {
        &self.centered * self.centered.transpose() / self.centered.ncols() as f64
    }

    pub fn compute_variances(&self) -> Vec<f32> {
        self.centered.row_iter().map(|row| row.squared_norm_l2() / row.ncols() as f32).collect()
    }
}

/// Copies the window at the output position `[y, x]` of `activations` to `patch`, in kernel order.
/// Values in the padding are left unchanged.
fn extract_patch(activations: &[f32], spec: &PatchSpec, [y, x]: [usize; 2], patch: &mut [f32]) {
    let Shape { height, width, channels } = spec.input_shape;
    let Window { rows, columns } = spec.window;
    let column_range = columns.input_range(x, width);
    let first_column_tap = column_range.start + columns.padding_before - x * columns.stride;
    let length = column_range.len() * channels;
    for row in rows.input_range(y, height) {
        let tap = (row + rows.padding_before - y * rows.stride) * columns.size + first_column_tap;
        let pixel = row * width + column_range.start;
        patch[tap * channels..][..length]
            .copy_from_slice(&activations[pixel * channels..][..length]);
    }
}
