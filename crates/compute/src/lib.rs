//! The backend interface between networks and hardware.
//!
//! A network is lowered once to a [`Program`]: a list of coarse [`Op`]s over opaque buffers. A
//! [`Device`] plans that program and returns a [`Runner`], which executes it for each batch.
//! Least squares computes its matrix products through a [`DesignMatrix`].
//! [`Reference`] is the naive definition of every operation, and [`conformance`] compares every
//! other device with it.

mod arena;
mod buffer;
pub mod conformance;
mod design_matrix;
mod device;
mod error;
pub mod formulas;
mod host_buffers;
mod op;
mod program;
mod reference;
mod sample;
mod shape;
mod window;

pub use arena::{ArenaLayout, BufferReuse, HOST_CHANNEL_ALIGNMENT};
pub use buffer::{ActivationBuffer, BufferInit, PersistentBuffer};
pub use design_matrix::{DesignMatrix, MATRIX_BATCH_ROWS, MATRIX_COLUMN_ALIGNMENT};
pub use device::{Device, Footprint, Pixels, Precision, Runner};
pub use error::DeviceError;
pub use host_buffers::HostBuffers;
pub use op::*;
pub use program::{Cursor, Program};
pub use reference::Reference;
pub use sample::{Sample, Step};
pub use shape::Shape;
pub use window::{Axis, Window};
