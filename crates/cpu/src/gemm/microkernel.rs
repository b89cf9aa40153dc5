//! The GEMM micro-kernel: a register tile of up to six rows by up to four vectors.

#[cfg(target_arch = "x86_64")]
use fearless_simd::{Avx2, Simd};

use super::registers::Registers;
use super::{Dst, Lhs, Rhs, assert_in_bounds};
use crate::block::LANES;
use crate::simd::prefetch;
#[cfg(target_arch = "x86_64")]
use {super::registers::ZmmToken, crate::isa::IsaToken};

/// The multiply-accumulate instruction of a micro-kernel, for one operand type.
pub trait MultiplyAdd<S: Registers>: Copy {
    /// Whether the accumulators are initialized from the destination, so that splitting the depth
    /// cannot change the result. Otherwise the destination is added last, which hides its latency.
    const PRELOADS_DST: bool = false;

    fn multiply_add(self, simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector;

    /// Runs once per iteration of the depth loop.
    #[inline(always)]
    fn on_depth_step(self) {}

    /// Converts the accumulators of the tile at `row` and `column` to f32.
    #[inline(always)]
    fn convert_sums<const R: usize, const V: usize>(
        self,
        _simd: S,
        _sums: &mut [[S::Vector; V]; R],
        _row: usize,
        _column: usize,
    ) {
    }
}

/// Fused multiply-add on f32 operands.
#[derive(Clone, Copy)]
pub struct Fma;

impl<S: Registers> MultiplyAdd<S> for Fma {
    const PRELOADS_DST: bool = true;

    #[inline(always)]
    fn multiply_add(self, simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.mul_add(a, b, sum)
    }
}

/// Computes the whole GEMM tile by tile. Columns are the outer loop, so that a panel of `rhs` stays
/// in L1 cache while it is multiplied by all rows of `lhs`.
#[inline(always)]
pub fn run_tiles<S: Registers, M: MultiplyAdd<S>>(
    simd: S,
    op: M,
    lhs: Lhs,
    rhs: Rhs,
    mut dst: Dst,
) {
    assert_in_bounds(&lhs, &rhs, &dst);
    let max_vectors = const { get_max_vector_count::<S>() };
    let vector_count = rhs.column_count.div_ceil(S::LEN);
    for first_vector in (0..vector_count).step_by(max_vectors) {
        let column = first_vector * S::LEN;
        let panel_width = (vector_count - first_vector).min(max_vectors);
        // SAFETY: the bounds were checked, and the panel ends within the last block of columns.
        unsafe {
            if panel_width == 1 {
                run_panel::<S, M, 1>(simd, op, &lhs, &rhs, &mut dst, column);
            } else if panel_width == 2 {
                run_panel::<S, M, 2>(simd, op, &lhs, &rhs, &mut dst, column);
            } else if const { get_max_vector_count::<S>() > 2 } {
                // The constant condition avoids compiling unreachable kernels.
                match panel_width {
                    3 => run_panel::<S, M, 3>(simd, op, &lhs, &rhs, &mut dst, column),
                    _ => run_panel::<S, M, 4>(simd, op, &lhs, &rhs, &mut dst, column),
                }
            }
        }
    }
}

/// Calls [`run_tiles`] with the widest registers of `isa`, which must include AVX2.
#[cfg(target_arch = "x86_64")]
pub fn run_integer_tiles<M>(isa: IsaToken, op: M, lhs: Lhs, rhs: Rhs, dst: Dst)
where
    M: MultiplyAdd<Avx2> + MultiplyAdd<ZmmToken>,
{
    if let Some(zmm) = ZmmToken::new(isa) {
        return zmm.vectorize(
            #[inline(always)]
            || run_tiles(zmm, op, lhs, rhs, dst),
        );
    }
    let simd = isa.level().as_avx2().expect("integer GEMMs are selected only with AVX2");
    simd.vectorize(
        #[inline(always)]
        || run_tiles(simd, op, lhs, rhs, dst),
    );
}

/// Returns the widest panel. Six rows of accumulators and one row of `rhs` must fit in the vector
/// registers: 32 with AVX-512 and on Arm, otherwise 16.
const fn get_max_vector_count<S: Registers>() -> usize {
    if S::LEN == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// Computes `V` vectors of every row, starting at `column`.
///
/// # Safety
/// The matrices must have passed [`assert_in_bounds`], and the `V` vectors must be within the
/// blocks that hold `rhs.column_count` columns.
#[inline(always)]
unsafe fn run_panel<S: Registers, M: MultiplyAdd<S>, const V: usize>(
    simd: S,
    op: M,
    lhs: &Lhs,
    rhs: &Rhs,
    dst: &mut Dst,
    column: usize,
) {
    let mut row = 0;
    while row < lhs.rows.len() {
        // SAFETY: guaranteed by the caller.
        row += unsafe {
            match lhs.rows.len() - row {
                1 => run_tile::<S, M, 1, V>(simd, op, lhs, rhs, dst, row, column),
                2 => run_tile::<S, M, 2, V>(simd, op, lhs, rhs, dst, row, column),
                3 => run_tile::<S, M, 3, V>(simd, op, lhs, rhs, dst, row, column),
                // Avoid a remainder below four rows, which cannot hide the latency of an addition.
                4 | 8 => run_tile::<S, M, 4, V>(simd, op, lhs, rhs, dst, row, column),
                5 | 9 => run_tile::<S, M, 5, V>(simd, op, lhs, rhs, dst, row, column),
                _ => run_tile::<S, M, 6, V>(simd, op, lhs, rhs, dst, row, column),
            }
        };
    }
}

/// Computes `R` rows by `V` vectors, starting at `row` and `column`. Returns `R`.
///
/// # Safety
/// The same requirements as for [`run_panel`].
#[inline(always)]
unsafe fn run_tile<S: Registers, M: MultiplyAdd<S>, const R: usize, const V: usize>(
    simd: S,
    op: M,
    lhs: &Lhs,
    rhs: &Rhs,
    dst: &mut Dst,
    row: usize,
    column: usize,
) -> usize {
    let zero = simd.splat(0.0);
    // The scalar offset of vector `v` within a row, relative to the panel's first vector.
    let offset = |v: usize, block_stride: usize| {
        v * S::LEN / LANES * block_stride * LANES + v * S::LEN % LANES
    };
    let panel_start = |block_stride: usize| column / LANES * block_stride * LANES + column % LANES;
    let lhs_rows = &lhs.rows[row..row + R];
    let dst_rows = &dst.rows[row..row + R];
    let a: [_; R] = std::array::from_fn(|r| lhs.values.as_ptr().wrapping_add(lhs_rows[r]));
    let mut b = rhs.blocks.as_ptr().cast::<f32>().wrapping_add(panel_start(rhs.block_stride));
    let c = dst.blocks.as_mut_ptr().cast::<f32>().wrapping_add(panel_start(dst.block_stride));

    // SAFETY: every access is to a matrix element or to a padding lane of its block.
    unsafe {
        let mut sums = [[zero; V]; R];

        let dst_ptr = |r: usize, v: usize| c.add(dst_rows[r] * LANES + offset(v, dst.block_stride));
        if dst.accumulate {
            for r in 0..R {
                for v in 0..V {
                    if M::PRELOADS_DST {
                        sums[r][v] = simd.load(dst_ptr(r, v));
                    } else if v * S::LEN % LANES == 0 {
                        prefetch(dst_ptr(r, v));
                    }
                }
            }
        }
        for &k in lhs.depth.iter() {
            let mut b_vectors = [zero; V];
            for v in 0..V {
                b_vectors[v] = simd.load(b.add(offset(v, rhs.block_stride)));
            }
            for r in 0..R {
                let a_broadcast = simd.splat(*a[r].add(k));
                for v in 0..V {
                    sums[r][v] = op.multiply_add(simd, a_broadcast, b_vectors[v], sums[r][v]);
                }
            }
            op.on_depth_step();
            b = b.wrapping_add(rhs.row_stride * LANES);
        }
        op.convert_sums(simd, &mut sums, row, column);
        if dst.accumulate && !M::PRELOADS_DST {
            for r in 0..R {
                for v in 0..V {
                    sums[r][v] = simd.add(sums[r][v], simd.load(dst_ptr(r, v)));
                }
            }
        }
        for r in 0..R {
            for v in 0..V {
                simd.store(sums[r][v], dst_ptr(r, v));
            }
        }
    }
    R
}
