//! bf16 GEMM with AVX-512's `vdpbf16ps`, which multiplies two bf16 pairs per lane and so processes
//! two depth indices per instruction. The register tile is the same as for f32.

use std::arch::x86_64::{__m256i, __m512};
use std::cell::{Cell, RefCell};

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, f32x16};

use super::microkernel::{MultiplyAdd, run_tiles};
use super::{Dst, Lhs, OffsetTable, Rhs};
use crate::block::{BlockFormat, LANES, count_blocks};
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::simd::{load_padded, pack_bf16, prefetch};

type Zmm = f32x16<Avx512>;

thread_local! {
    /// The repacked operands of a [`RepackingPlan`], and the left operand's depth offsets.
    static PACKING_SCRATCH: RefCell<(AlignedBuffer, OffsetTable)> = RefCell::default();
}

/// Proves that the processor supports AVX-512 bf16.
#[derive(Clone, Copy)]
pub struct Bf16Token(Avx512);

impl Bf16Token {
    pub fn new(isa: IsaToken) -> Option<Self> {
        isa.level().as_avx512().filter(|_| isa.allows_bf16()).map(Self)
    }

    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// Rounds `values` to the nearest bf16, preserving the lane order.
    #[inline(always)]
    pub fn convert_to_bf16(self, values: Zmm) -> __m256i {
        // SAFETY: `self` proves that the instruction is supported.
        unsafe { vcvtneps2bf16(values.into()) }
    }

    /// Implements [`super::gemm_bf16`].
    pub(super) fn gemm(self, lhs: Lhs, rhs: Rhs, dst: Dst, prefetches: &[*const f32]) {
        if prefetches.is_empty() {
            return self.0.vectorize(
                #[inline(always)]
                || run_tiles(self.0, self, lhs, rhs, dst),
            );
        }
        let prefetches = Cell::new(prefetches);
        self.0.vectorize(
            #[inline(always)]
            || run_tiles(self.0, PrefetchingDot(self, &prefetches), lhs, rhs, dst),
        );
    }
}

/// A GEMM of f32 operands that is large enough to amortize repacking them as bf16 pairs.
#[derive(Clone, Copy)]
pub struct RepackingPlan {
    bf16: Bf16Token,
    /// The difference between each odd depth offset and the preceding even one.
    pair_stride: usize,
}

impl RepackingPlan {
    /// Returns `None` to select f32. The choice ignores the row count, so an image's result does
    /// not depend on its batch.
    pub fn new(isa: IsaToken, lhs: &Lhs, rhs: &Rhs) -> Option<Self> {
        let is_profitable = rhs.column_count >= 2 * LANES && lhs.depth.len() >= LANES;
        let bf16 = Bf16Token::new(isa).filter(|_| is_profitable)?;
        let (pairs, []) = lhs.depth.as_chunks() else { return None };
        let pair_stride = lhs.depth[1] - lhs.depth[0];
        let is_uniform = pairs.iter().all(|[even, odd]| odd - even == pair_stride);
        is_uniform.then_some(Self { bf16, pair_stride })
    }

    pub fn gemm(self, lhs: Lhs, rhs: Rhs, dst: Dst) {
        let simd = self.bf16.0;
        let pair_count = lhs.depth.len() / 2;
        let values = &lhs.values[..=lhs.rows.max() + lhs.depth.max()];
        let even = &values[..values.len() - self.pair_stride];
        let odd = &values[self.pair_stride..];
        PACKING_SCRATCH.with_borrow_mut(|(buffer, depth_offsets)| {
            depth_offsets.clear();
            depth_offsets.extend(lhs.depth.as_chunks().0.iter().map(|&[offset, _]| offset));
            let lens = [count_blocks(even.len()), count_blocks(rhs.column_count) * pair_count];
            let [a, b] = buffer.reserve_slices(lens);
            simd.vectorize(
                #[inline(always)]
                || {
                    for (i, a) in a.iter_mut().enumerate() {
                        a.store(pack_bf16(load_padded(simd, even, i), load_padded(simd, odd, i)));
                    }
                    for (j, b) in b.chunks_exact_mut(pair_count).enumerate() {
                        let column = &rhs.blocks[j * rhs.block_stride..];
                        for (k, b) in b.iter_mut().enumerate() {
                            let low = column[2 * k * rhs.row_stride].load(simd);
                            let high = column[(2 * k + 1) * rhs.row_stride].load(simd);
                            b.store(pack_bf16(low, high));
                        }
                    }
                },
            );
            let lhs = Lhs { values: a.as_flattened(), depth: depth_offsets.view(), ..lhs };
            self.bf16.gemm(lhs, Rhs::packed(b, pair_count, rhs.column_count), dst, &[]);
        });
    }
}

impl MultiplyAdd<Avx512> for Bf16Token {
    #[inline(always)]
    fn multiply_add(self, simd: Avx512, a: Zmm, b: Zmm, sum: Zmm) -> Zmm {
        // SAFETY: `self` proves that the instruction is supported.
        unsafe { vdpbf16ps(a.into(), b.into(), sum.into()) }.simd_into(simd)
    }
}

/// A bf16 multiply-accumulate that also prefetches two queued addresses per depth step. Issuing
/// all prefetches at once would stall the processor until most had completed.
#[derive(Clone, Copy)]
struct PrefetchingDot<'a>(Bf16Token, &'a Cell<&'a [*const f32]>);

impl MultiplyAdd<Avx512> for PrefetchingDot<'_> {
    #[inline(always)]
    fn multiply_add(self, simd: Avx512, a: Zmm, b: Zmm, sum: Zmm) -> Zmm {
        self.0.multiply_add(simd, a, b, sum)
    }

    #[inline(always)]
    fn on_depth_step(self) {
        if let [first, second, remaining @ ..] = self.1.get() {
            prefetch(*first);
            prefetch(*second);
            self.1.set(remaining);
        }
    }
}

/// Uses inline assembly because the intrinsic would not be inlined into a kernel compiled without
/// the bf16 feature. With `options(pure)`, the compiler would reorder a tile's instructions and
/// spill its accumulators.
///
/// # Safety
/// The processor must support AVX-512 bf16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vdpbf16ps(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: the caller guarantees the instruction, which accesses only its operand registers.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(nostack, preserves_flags),
        );
    }
    sum
}

/// # Safety
/// The processor must support AVX-512 bf16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vcvtneps2bf16(values: __m512) -> __m256i {
    let rounded;
    // SAFETY: the caller guarantees the instruction, which accesses only its operand registers.
    unsafe {
        std::arch::asm!(
            "vcvtneps2bf16 {}, {}",
            lateout(ymm_reg) rounded, in(zmm_reg) values,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    rounded
}
