//! GEMM: the matrix multiplication behind all convolutions, dense layers, Gram matrices and Muon.
//!
//! The left operand is addressed through two offset tables, so image patches (an implicit im2col),
//! transposes and padded channels need no copy. The right operand and the result consist of whole
//! blocks. "Depth" is the reduction dimension, K.

#[cfg(amx)]
mod amx;
#[cfg(target_arch = "x86_64")]
mod bf16;
mod int16;
mod int8;
mod matmul;
mod microkernel;
mod offsets;
mod packing;
mod registers;

use fearless_simd::dispatch;

use crate::block::{ChannelBlock, count_blocks};
use crate::isa::IsaToken;
#[cfg(amx)]
pub use amx::{AmxDst, AmxTiles, AmxToken};
#[cfg(target_arch = "x86_64")]
pub use bf16::Bf16Token;
pub use int8::gemm_int8;
pub use int16::QuantizedRhs;
pub use matmul::matmul;
pub use offsets::{OffsetTable, Offsets};
pub use packing::Matrix;

/// The left operand. Element (i, k) is `values[rows[i] + depth[k]]`.
#[derive(Clone, Copy)]
pub struct Lhs<'a> {
    pub values: &'a [f32],
    pub rows: Offsets<'a>,
    pub depth: Offsets<'a>,
}

/// The right operand. Block j of row k is `blocks[k * row_stride + j * block_stride]`.
#[derive(Clone, Copy)]
pub struct Rhs<'a> {
    blocks: &'a [ChannelBlock],
    row_stride: usize,
    block_stride: usize,
    column_count: usize,
}

impl<'a> Rhs<'a> {
    /// Describes a matrix in which the rows of each column of blocks are contiguous.
    #[inline(always)]
    pub fn packed(blocks: &'a [ChannelBlock], block_stride: usize, column_count: usize) -> Self {
        Self { blocks, row_stride: 1, block_stride, column_count }
    }

    /// Describes a matrix in which the blocks of each row are contiguous.
    #[inline(always)]
    pub fn row_major(blocks: &'a [ChannelBlock], row_stride: usize, column_count: usize) -> Self {
        Self { blocks, row_stride, block_stride: 1, column_count }
    }
}

/// The destination of a GEMM. Block j of row i is `blocks[rows[i] + j * block_stride]`.
pub struct Dst<'a> {
    pub blocks: &'a mut [ChannelBlock],
    pub rows: Offsets<'a>,
    pub block_stride: usize,
    /// Add the product to `blocks` instead of overwriting them.
    pub accumulate: bool,
}

/// Computes `dst = lhs · rhs`, in bf16 where that is allowed and faster. Each result row is
/// independent of the other rows.
pub fn gemm(isa: IsaToken, lhs: Lhs, rhs: Rhs, dst: Dst) {
    #[cfg(target_arch = "x86_64")]
    if let Some(plan) = bf16::RepackingPlan::new(isa, &lhs, &rhs) {
        return plan.gemm(lhs, rhs, dst);
    }
    gemm_f32(isa, lhs, rhs, dst);
}

/// Computes `dst = lhs · rhs` in f32.
pub fn gemm_f32(isa: IsaToken, lhs: Lhs, rhs: Rhs, dst: Dst) {
    #[cfg(target_arch = "x86_64")]
    if let Some(zmm) = registers::ZmmToken::new(isa) {
        return zmm.vectorize(
            #[inline(always)]
            || microkernel::run_tiles(zmm, microkernel::Fma, lhs, rhs, dst),
        );
    }
    dispatch!(isa.level(), simd => microkernel::run_tiles(simd, microkernel::Fma, lhs, rhs, dst));
}

/// Computes `dst = lhs · rhs`, where each operand word holds two consecutive depth indices as bf16.
/// Prefetches of the addresses in `prefetches` are interleaved with the arithmetic.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn gemm_bf16(isa: IsaToken, lhs: Lhs, rhs: Rhs, dst: Dst, prefetches: &[*const f32]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(bf16) = Bf16Token::new(isa) {
        return bf16.gemm(lhs, rhs, dst, prefetches);
    }
    unreachable!("bf16 GEMM is selected only with AVX-512 bf16")
}

/// Panics unless every element of the three matrices is within its slice.
fn assert_in_bounds(lhs: &Lhs, rhs: &Rhs, dst: &Dst) {
    let last_block = count_blocks(rhs.column_count) - 1;
    assert_eq!(lhs.rows.len(), dst.rows.len());
    assert!(dst.rows.max() + last_block * dst.block_stride < dst.blocks.len());
    if let Some(last_row) = lhs.depth.len().checked_sub(1) {
        assert!(lhs.rows.max() + lhs.depth.max() < lhs.values.len());
        assert!(last_row * rhs.row_stride + last_block * rhs.block_stride < rhs.blocks.len());
    }
}
