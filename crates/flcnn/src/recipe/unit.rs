//! The specification of a unit, and its variants: its candidates, and the copy that growth appends.

use std::fmt;

use flcnn_compute::Shape;
use serde::{Deserialize, Serialize};

use super::{Augment, LayerSpec, Padding, Pair, Solver};

/// A grown unit downsamples only inputs whose height and width are at least this many pixels.
const MIN_DOWNSAMPLED_SIDE: usize = 8;

/// One unit of a recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnitSpec {
    /// The default number of output channels of each convolution, in the unit and in its head.
    #[serde(default)]
    pub width: usize,
    /// The layers. If there are none, the stage fits only a new head.
    #[serde(default)]
    pub layers: Vec<LayerSpec>,
    /// Replaces the recipe's head.
    pub head: Option<Vec<LayerSpec>>,
    /// For a unit without layers, the number of frozen units that precede its head. The default is
    /// all frozen units.
    pub after: Option<usize>,
    /// Adds a copy of the head after each of these numbers of frozen units. Least squares fits all
    /// copies jointly, and their logits are summed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_after: Vec<usize>,
    /// Replaces the recipe's solver.
    pub solver: Option<Solver>,
    /// An auxiliary dataset to train on instead of the primary dataset: a path or a dataset name.
    pub data: Option<String>,
    /// Replaces the recipe's augmentation.
    pub augment: Option<Augment>,
    /// Variants of the unit. The variant with the best validation accuracy is selected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Candidate>,
}

/// Hyperparameter overrides for a unit. The default leaves the unit unchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Candidate {
    /// The width of the unit.
    pub width: Option<usize>,
    /// The `size` of each `conv` or `depthwise-conv` layer of the unit that is larger than 1×1.
    pub kernel: Option<Pair>,
    /// The `times` of the unit's first `repeat` layer.
    pub depth: Option<usize>,
    /// The learning rate.
    pub lr: Option<f64>,
}

impl UnitSpec {
    /// Returns this unit with the overrides of the candidate at `index`, or of the last candidate
    /// if `index` is out of range. `default_solver` is the recipe's solver.
    pub(crate) fn apply_candidate(
        &self,
        index: usize,
        default_solver: &Solver,
    ) -> Result<Self, String> {
        let candidate = self.candidates.get(index).or(self.candidates.last());
        let Candidate { width, kernel, mut depth, lr } = candidate.copied().unwrap_or_default();
        let mut unit = Self { width: width.unwrap_or(self.width), ..self.clone() };
        let mut has_spatial_conv = false;
        LayerSpec::visit_layers(&mut unit.layers, &mut |layer| match layer {
            LayerSpec::Conv { size, .. } | LayerSpec::DepthwiseConv { size, .. }
                if size.to_array() != [1, 1] =>
            {
                *size = kernel.unwrap_or(*size);
                has_spatial_conv = true;
            }
            LayerSpec::Repeat { times, .. } => *times = depth.take().unwrap_or(*times),
            _ => {}
        });
        if kernel.is_some() && !has_spatial_conv {
            return Err("a candidate's `kernel` needs a `conv` that is larger than 1×1".into());
        }
        if depth.is_some() {
            return Err("a candidate's `depth` needs a `repeat`".into());
        }
        let solver = unit.solver.get_or_insert_with(|| default_solver.clone());
        if let Some(lr) = lr {
            let solver = solver.as_gradient_mut();
            solver.ok_or("a candidate's `lr` needs the gradient solver")?.optimizer.set_lr(lr);
        }
        Ok(unit)
    }

    /// Returns the copy of this unit that growth appends to a backbone whose output is
    /// `input_shape`.
    pub(crate) fn to_grown_unit(&self, input_shape: Shape) -> Self {
        let augment = self.augment.filter(|_| self.data.is_none());
        let mut unit = Self { data: None, augment, ..self.clone() };
        if input_shape.height.min(input_shape.width) < MIN_DOWNSAMPLED_SIDE {
            // Top-level pools are removed. Pools inside blocks must remain, so they get stride 1.
            unit.layers.retain(|layer| {
                !matches!(layer, LayerSpec::MaxPool { .. } | LayerSpec::AveragePool { .. })
            });
            LayerSpec::visit_layers(&mut unit.layers, &mut |layer| match layer {
                LayerSpec::Conv { stride, padding, .. }
                | LayerSpec::DepthwiseConv { stride, padding, .. } => {
                    (*stride, *padding) = (None, None)
                }
                LayerSpec::MaxPool { stride, padding, .. }
                | LayerSpec::AveragePool { stride, padding, .. } => {
                    (*stride, *padding) = (Some(Pair::Square(1)), Some(Padding::Same));
                }
                LayerSpec::Residual { stride, .. } | LayerSpec::Resnext { stride, .. } => {
                    *stride = None
                }
                _ => {}
            });
        }
        unit
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let overrides = [
            self.width.map(|width| format!("width {width}")),
            self.kernel
                .map(Pair::to_array)
                .map(|[height, width]| format!("kernel {height}×{width}")),
            self.depth.map(|depth| format!("depth {depth}")),
            self.lr.map(|lr| format!("lr {lr}")),
        ];
        let overrides = Vec::from_iter(overrides.into_iter().flatten());
        f.pad(&if overrides.is_empty() { "as written".into() } else { overrides.join(", ") })
    }
}
