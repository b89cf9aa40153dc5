//! Handles to the buffers that a program declares and a device allocates.

use crate::Shape;

/// A batch of feature maps, or of their gradients. The device chooses the layout and precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActivationBuffer {
    /// The index in [`Program::activations`](crate::Program::activations).
    pub index: usize,
    /// The shape of one image.
    pub shape: Shape,
}

/// An f32 vector that persists across batches: weights, channel sums or optimizer state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PersistentBuffer {
    /// The index in [`Program::persistent_buffers`](crate::Program::persistent_buffers).
    pub index: usize,
    /// The number of values.
    pub len: usize,
}

/// The initial state of a [`PersistentBuffer`].
#[derive(Clone, Debug)]
pub struct BufferInit {
    /// The initial values.
    pub values: Vec<f32>,
    /// Whether the buffer is never written or read back, so that a device may repack it.
    pub is_constant: bool,
}
