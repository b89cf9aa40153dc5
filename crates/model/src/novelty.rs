//! Scores how unlike the training images an image is, from pooled activations of the network.
//!
//! Each group of activations is scaled to unit length, and compared with a Gaussian that has a few
//! principal axes and one variance for all other directions (Tipping and Bishop 1999). The score is
//! the weighted sum of the squared Mahalanobis distances.

use flcnn_compute::{Pooling, Window};
use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Layer};
use crate::model::{Head, Model};

/// An image with a higher novelty score is unknown.
pub const NOVELTY_THRESHOLD: f32 = 1.0;
/// Keeps the unit-length scaling of a zero vector finite.
pub(crate) const NORM_EPSILON: f32 = 1e-12;

/// The statistics of a model's training images that determine the novelty score.
#[derive(Clone, Debug, PartialEq)]
pub struct NoveltyDetector {
    /// The activations that the detector reads.
    pub inputs: NoveltyInputs,
    /// One Gaussian for each of [`NoveltyInputs::list_group_sizes`].
    pub groups: Vec<FeatureGaussian>,
}

/// The groups of activations of a detector, each averaged over its pixels: the input of each head's
/// last layer, and optionally an early map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoveltyInputs {
    /// The index of the early map's unit, and the index of the map among that unit's values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub early_map: Option<[usize; 2]>,
}

/// The distribution of one group. The distance of a unit-length vector x is
/// `weight` · (‖x − `mean`‖² − ‖(x − `mean`) · `axes`‖²).
#[derive(Clone, Debug, PartialEq)]
pub struct FeatureGaussian {
    /// The mean of the unit-length vectors.
    pub mean: Vec<f32>,
    /// A features × rank matrix. Each principal axis has the length √(1 − residual variance ÷ its variance).
    pub axes: Vec<f32>,
    /// The factor on the distance.
    pub weight: f32,
}

impl NoveltyInputs {
    /// Returns the inputs for `model`. A single head on units that were trained for its classes has
    /// discarded the texture and color that distinguish many unrelated images, so the input of the
    /// first convolution after an activation is added.
    pub fn select(model: &Model) -> Self {
        if model.heads.len() > 1 || model.units.first().is_some_and(|unit| unit.is_pretrained()) {
            return Self::default();
        }
        let nodes = model.units.iter().enumerate().flat_map(|(unit_index, unit)| {
            unit.graph.nodes().iter().map(move |node| (unit_index, node))
        });
        let early_map = nodes
            .skip_while(|(_, node)| !matches!(node.layer, Layer::Activation { .. }))
            .find(|(_, node)| matches!(node.layer, Layer::Conv { .. }))
            .map(|(unit_index, node)| [unit_index, node.inputs[0]]);
        Self { early_map }
    }

    /// Returns the number of values in each group. Returns `None` if `model` lacks the early map.
    pub fn list_group_sizes(self, model: &Model) -> Option<Vec<usize>> {
        let mut sizes =
            Vec::from_iter(model.heads.iter().map(|head| head.graph.last_input_shape().channels));
        if let Some([unit_index, value_index]) = self.early_map {
            sizes.push(model.units.get(unit_index)?.graph.shapes().get(value_index)?.channels);
        }
        Some(sizes)
    }

    /// Returns a head without layers on the early map.
    pub(crate) fn create_early_branch(self, model: &Model) -> Option<Head> {
        let [unit_index, value_index] = self.early_map?;
        Some(Head {
            graph: Graph::new(model.units[unit_index].graph.shapes()[value_index]),
            input_unit_count: unit_index + 1,
            input_value_index: Some(value_index),
            weight: 0.0,
        })
    }
}

/// Returns a graph that averages the input of the last layer of `head` over its pixels.
pub(crate) fn create_pooling_graph(head: &Head) -> Result<Graph, String> {
    let shape = head.graph.last_input_shape();
    let mut graph = Graph::new(shape);
    if shape.pixel_count() > 1 {
        graph.push(Layer::Pool { kind: Pooling::Average, window: Window::global(shape) })?;
    }
    Ok(graph)
}

impl NoveltyDetector {
    /// Returns the number of values in all groups.
    pub fn count_inputs(&self) -> usize {
        self.groups.iter().map(|group| group.mean.len()).sum()
    }

    /// Returns the novelty score of the concatenated groups in `values`.
    pub fn compute_score(&self, mut values: &[f32]) -> f32 {
        let compute_distance = |group: &FeatureGaussian| {
            let group_values;
            (group_values, values) = values.split_at(group.mean.len());
            group.compute_distance(group_values)
        };
        self.groups.iter().map(compute_distance).sum()
    }
}

impl FeatureGaussian {
    /// Returns the number of principal axes.
    pub fn rank(&self) -> usize {
        self.axes.len() / self.mean.len().max(1)
    }

    /// Returns the factor that scales `values` to unit length.
    pub fn compute_normalization(values: &[f32]) -> f32 {
        (values.iter().map(|value| value * value).sum::<f32>() + NORM_EPSILON).sqrt().recip()
    }

    /// Returns the weighted distance of `values`, which may have any length as a vector.
    pub fn compute_distance(&self, values: &[f32]) -> f32 {
        let factor = Self::compute_normalization(values);
        let rank = self.rank();
        let mut projection = vec![0.0; rank];
        let mut squared_norm = 0.0;
        for (index, (value, mean)) in values.iter().zip(&self.mean).enumerate() {
            let centered = factor * value - mean;
            squared_norm += centered * centered;
            let terms = projection.iter_mut().zip(&self.axes[index * rank..][..rank]);
            terms.for_each(|(sum, axis)| *sum += centered * axis);
        }
        self.weight
            * (squared_norm - projection.iter().map(|value| value * value).sum::<f32>()).max(0.0)
    }
}
