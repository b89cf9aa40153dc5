//! A list of operations with the buffers that they use, and a cursor that steps through the list.

use std::ops::Range;

use crate::{ActivationBuffer, BufferInit, ChannelSums, Op, PersistentBuffer, Sample, Shape, Step};

/// The operations that a device runs for each batch, and their buffers.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// The maximum number of samples in one run.
    pub batch_size: usize,
    /// The operations, in execution order.
    pub ops: Vec<Op>,
    /// All activation buffers.
    pub activations: Vec<ActivationBuffer>,
    /// The activation buffers that the host reads or writes. Any other one is live only from the
    /// first to the last operation that accesses it.
    pub host_visible: Vec<ActivationBuffer>,
    /// The initial state of every persistent buffer.
    pub persistent_buffers: Vec<BufferInit>,
}

impl Program {
    /// Returns an empty program for up to `batch_size` samples.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, ..Self::default() }
    }

    /// Declares an activation buffer that only operations access.
    pub fn add_activation(&mut self, shape: Shape) -> ActivationBuffer {
        let buffer = ActivationBuffer { index: self.activations.len(), shape };
        self.activations.push(buffer);
        buffer
    }

    /// Declares an activation buffer that the host reads or writes.
    pub fn add_host_visible_activation(&mut self, shape: Shape) -> ActivationBuffer {
        let buffer = self.add_activation(shape);
        self.host_visible.push(buffer);
        buffer
    }

    /// Declares a mutable persistent buffer with the initial `values`.
    pub fn add_variable(&mut self, values: Vec<f32>) -> PersistentBuffer {
        self.add_persistent_buffer(BufferInit { values, is_constant: false })
    }

    /// Declares a persistent buffer whose `values` never change.
    pub fn add_constant(&mut self, values: Vec<f32>) -> PersistentBuffer {
        self.add_persistent_buffer(BufferInit { values, is_constant: true })
    }

    /// Declares a mutable persistent buffer of `len` zeros.
    pub fn add_zeros(&mut self, len: usize) -> PersistentBuffer {
        self.add_variable(vec![0.0; len])
    }

    /// Declares the two buffers of a [`ChannelSums`] for `channel_count` channels.
    pub fn add_channel_sums(&mut self, channel_count: usize) -> ChannelSums {
        let sum = self.add_zeros(channel_count);
        ChannelSums { sum, product_sum: self.add_zeros(channel_count) }
    }

    fn add_persistent_buffer(&mut self, init: BufferInit) -> PersistentBuffer {
        let index = self.persistent_buffers.len();
        let len = init.values.len();
        self.persistent_buffers.push(init);
        PersistentBuffer { index, len }
    }
}

/// The execution state of one run, for devices that compute on the host.
pub struct Cursor {
    /// The samples of the current batch.
    pub samples: Vec<Sample>,
    /// The current optimizer step.
    pub step: Step,
    next_op_index: usize,
}

impl Cursor {
    /// Returns a cursor at the first operation.
    pub fn new(samples: &[Sample], step: Step) -> Self {
        Self { samples: samples.into(), step, next_op_index: 0 }
    }

    /// Returns the indices of `ops` up to the next [`Op::HostSync`], and moves past that operation.
    pub fn advance(&mut self, ops: &[Op]) -> Range<usize> {
        let start = self.next_op_index;
        let end = start + ops[start..].iter().take_while(|op| !matches!(op, Op::HostSync)).count();
        self.next_op_index = ops.len().min(end + 1);
        start..end
    }
}
