//! The modes in which a graph can be lowered.

use crate::graph::ParameterKind;

/// Selects which tensors are trainable, which statistics batch norms use, and whether dropout applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Constant weights and stored statistics.
    Frozen,
    /// Constant weights and batch statistics, for recomputing the stored statistics.
    Measure,
    /// Trainable weights, batch statistics and dropout.
    Train,
    /// Trains from the function that [`Frozen`](Self::Frozen) computes, with dropout. Batch norms
    /// keep their stored statistics, and all per-channel scales are constant.
    ///
    /// Without batch statistics the output depends on the scale of a filter, so each filter is
    /// trained as a unit vector times its constant initial norm. Step sizes are then relative to
    /// that norm, and Muon's projection to a fixed norm leaves the initial kernels unchanged.
    FineTune,
}

impl Mode {
    /// Returns whether tensors of this `kind` are trainable parameters.
    pub fn is_trainable(self, kind: ParameterKind) -> bool {
        match kind {
            ParameterKind::Kernel | ParameterKind::Matrix | ParameterKind::Bias => {
                self.is_training()
            }
            ParameterKind::Scale | ParameterKind::LayerScale => self == Self::Train,
            ParameterKind::Statistic => false,
        }
    }

    pub(super) fn is_training(self) -> bool {
        matches!(self, Self::Train | Self::FineTune)
    }
}
