//! Connects heads to a ridge regression. A row of the feature matrix concatenates the inputs of the
//! heads' classifiers for one view of one image, and the coefficients become the classifiers.

use std::collections::HashMap;

use flcnn_compute::{Device, Sample};
use flcnn_data::Split;
use flcnn_model::{Graph, Head, ViewConfig};
use flcnn_ridge::{Coefficients, RowSource};
use flcnn_runtime::{Checkpoints, Ranks, Result};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use crate::features::{FeatureSource, create_identity_view};
use crate::recipe::{Augment, LeastSquaresSolver, Mirror};

const MAX_ROW_CACHE_BYTES: usize = 32 << 20;

/// Returns the views that `settings` requests, limited to the number that `augment` can make distinct.
pub fn create_view_config(settings: &LeastSquaresSolver, augment: Augment) -> ViewConfig {
    let flip = augment.mirror == Mirror::On;
    let max_count = if augment.shift > 0.0 { usize::MAX } else { 1 + usize::from(flip) };
    ViewConfig {
        count: settings.copies.min(max_count),
        max_shift: augment.shift,
        fill: augment.fill,
        flip,
    }
}

/// Returns the capacity of the row cache. The penalty search reads a subset of the rows, which is
/// half of them for a small dataset and a deep network, so these rows are cached for the next pass.
pub fn compute_row_cache_bytes(row_count: usize, feature_count: usize) -> usize {
    (size_of::<f32>() * row_count * feature_count).min(MAX_ROW_CACHE_BYTES)
}

/// Computes rows of the feature matrix on demand. The rows are ordered by view, then by image.
pub struct FeatureMatrixReader<'a> {
    source: FeatureSource<'a>,
    images: &'a Split,
    views: ViewConfig,
    /// Rows that have been read once, by row index. A second read evicts the row.
    cached_rows: HashMap<usize, Vec<f32>>,
    remaining_cache_bytes: usize,
    on_progress: &'a mut dyn FnMut(f64) -> Result<()>,
    pub checkpoints: Checkpoints,
}

impl<'a> FeatureMatrixReader<'a> {
    /// Reads the inputs of the classifiers of `heads` on `units`, of which the first
    /// `pretrained_unit_count` are pretrained. `on_progress` receives the completed fraction of the
    /// solve, and aborts the solve by returning an error.
    pub fn new(
        device: &'a dyn Device,
        images: &'a Split,
        views: ViewConfig,
        units: &[&'a Graph],
        pretrained_unit_count: usize,
        heads: &[Head],
        on_progress: &'a mut dyn FnMut(f64) -> Result<()>,
    ) -> Result<Self> {
        let feature_count = heads.iter().map(Head::feature_count).sum();
        Ok(Self {
            source: FeatureSource::for_classifier_inputs(
                device,
                images.shape(),
                views.fill,
                units,
                pretrained_unit_count,
                heads,
            )?,
            images,
            views,
            cached_rows: HashMap::new(),
            remaining_cache_bytes: compute_row_cache_bytes(
                images.len() * views.count,
                feature_count,
            ),
            on_progress,
            checkpoints: Checkpoints::default(),
        })
    }

    /// Returns the label of each row.
    pub fn list_labels(&self) -> Vec<u32> {
        Vec::from_iter(self.images.members().iter().map(|example| example.label))
            .repeat(self.views.count)
    }

    /// Returns the view for the row at `row_index`. Its shift is seeded by the image's pixels, so
    /// an image has the same views in every dataset.
    fn create_view(&self, row_index: usize) -> Sample {
        let view_index = row_index / self.images.len();
        let example = self.images.members()[row_index % self.images.len()];
        let mut sample = create_identity_view(example.image_index);
        sample.flip = self.views.flip && view_index % 2 == 1;
        if view_index > 0 {
            let seed = self.images.fingerprint(example).wrapping_add(view_index as u64);
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let shape = self.images.shape();
            sample.shift = [shape.height, shape.width].map(|length| {
                let max_shift = (self.views.max_shift * length as f64).round() as i32;
                rng.random_range(-max_shift..=max_shift)
            });
        }
        sample
    }
}

impl RowSource for FeatureMatrixReader<'_> {
    fn read_rows(&mut self, row_indices: &[usize], output: &mut [f32]) -> Result<()> {
        let row_length = output.len() / row_indices.len();
        let is_uncached =
            |&position: &usize| !self.cached_rows.contains_key(&row_indices[position]);
        let uncached_positions = Vec::from_iter((0..row_indices.len()).filter(is_uncached));
        let samples = Vec::from_iter(
            uncached_positions.iter().map(|&position| self.create_view(row_indices[position])),
        );
        // The uncached rows are computed at the start of `output`, and then moved to their
        // positions.
        self.source.read_local(self.images, &samples, &mut output[..samples.len() * row_length])?;
        for (source, &target) in uncached_positions.iter().enumerate().rev() {
            if source != target {
                output.copy_within(
                    source * row_length..(source + 1) * row_length,
                    target * row_length,
                );
            }
        }
        for (&row_index, row) in row_indices.iter().zip(output.chunks_mut(row_length)) {
            if let Some(values) = self.cached_rows.remove(&row_index) {
                row.copy_from_slice(&values);
            } else if let Some(remaining) = self.remaining_cache_bytes.checked_sub(size_of_val(row))
            {
                self.cached_rows.insert(row_index, row.into());
                self.remaining_cache_bytes = remaining;
            }
        }
        Ok(())
    }

    fn report_progress(&mut self, completed_fraction: f64) -> Result<()> {
        (self.on_progress)(completed_fraction)
    }

    fn ranks(&self) -> Ranks {
        self.images.ranks().clone()
    }

    fn get_image_index(&self, row_index: usize) -> u32 {
        self.images.members()[row_index % self.images.len()].image_index
    }

    fn checkpoints(&self) -> Checkpoints {
        self.checkpoints.clone()
    }
}

/// Replaces the classifier of each head with its rows of `coefficients`. The last head gets the
/// bias.
pub fn assign_coefficients(coefficients: &Coefficients, heads: &mut [Head]) {
    let class_count = coefficients.bias.len();
    let mut remaining = &coefficients.weights[..];
    for head in heads {
        let weights;
        (weights, remaining) = remaining.split_at(head.feature_count() * class_count);
        let bias =
            if remaining.is_empty() { coefficients.bias.clone() } else { vec![0.0; class_count] };
        head.graph.replace_last_with_dense(weights.to_vec(), bias);
    }
}
