//! Activation buffers in memory, with the fused prologue that reads their rows and the fused
//! epilogue that writes them.
//!
//! The layout is NHWC, with the channels of each pixel padded to whole blocks.

mod arena;
mod fused_pool;
mod nonlinearity;
mod quantizer;
mod reader;
mod writer;

pub use arena::Arena;
pub use fused_pool::FusedMaxPool;
pub use quantizer::{QuantizationConfig, QuantizingReader};
pub use reader::{PixelSource, Reader};
pub use writer::{Destination, Strips, Writer};
