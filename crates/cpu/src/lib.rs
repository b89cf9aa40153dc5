//! The tuned CPU device.
//!
//! Every operation has the same structure. Each thread loads a few rows of the batch into its cache
//! as f32 through a fused prologue, computes on them, and stores the resulting rows through a fused
//! epilogue. All matrix multiplications use one GEMM micro-kernel, or AMX. Kernels are written once
//! and compiled for each instruction set, one of which is selected at run time.

#![expect(unsafe_code, reason = "bounds checks are hoisted out of the innermost loops")]
#![expect(clippy::needless_range_loop, reason = "counted loops unroll into registers")]
#![cfg_attr(not(target_arch = "x86_64"), allow(unused, reason = "16-bit GEMM is x86-64 only"))]

mod activations;
mod block;
mod concat;
mod conv;
mod denormals;
mod device;
mod elementwise;
mod gate;
mod gemm;
mod gram;
mod image_norm;
mod isa;
mod memory;
mod mmap;
mod normalization;
mod optimizer;
mod parallel;
mod planner;
mod pooling;
mod runner;
mod simd;
mod thread_pool;

pub use device::Cpu;
pub use isa::Isa;
pub use mmap::MappedFile;
