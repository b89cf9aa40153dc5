//! 16-bit integer GEMM, for constant weights. One instruction processes two depth indices, and the
//! weights take half the memory of f32.
//!
//! The accumulators cannot overflow: each column of each weight matrix is scaled so that its L1
//! norm is at most 2³¹ divided by the largest magnitude allowed in the left operand.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use super::{Dst, Lhs, Rhs};
use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;
use crate::simd::round_to_int;

/// A right operand, split along its depth into separately quantized segments. Each word holds two
/// consecutive depth indices.
pub struct QuantizedRhs {
    /// For each segment and each block of columns: `pair_count` blocks of pairs, then one block of
    /// quantization scales.
    buffer: AlignedBuffer,
    column_count: usize,
    pair_count: usize,
}

impl QuantizedRhs {
    /// Quantizes `segment_count` segments of `depth` rows each. `get_weights(block, segment, k)`
    /// returns one block of row k of a segment. `max_lhs` bounds the left operand's magnitudes.
    pub fn new(
        context: &ParallelContext,
        [column_count, segment_count, depth]: [usize; 3],
        max_lhs: f32,
        get_weights: impl Fn(usize, usize, usize) -> ChannelBlock + Sync,
    ) -> Self {
        let pair_count = depth.div_ceil(2);
        let block_count = count_blocks(column_count);
        // Rounding may add 0.5 to each magnitude. The factor 0.99 allows for f32 rounding error.
        let max_l1_norm = 0.99 * i32::MAX as f32 / max_lhs - depth as f32;
        let mut buffer = AlignedBuffer::default();
        let blocks = buffer.reserve_blocks(block_count * segment_count * (pair_count + 1));
        context.for_each_chunk(blocks, pair_count + 1, |index, out| {
            let (segment, block) = (index / block_count, index % block_count);
            let mut rows: Vec<_> = (0..depth).map(|k| get_weights(block, segment, k)).collect();
            rows.resize(2 * pair_count, ZERO_BLOCK);
            dispatch!(context.isa.level(), simd => quantize_rows(simd, &rows, max_l1_norm, out));
        });
        Self { buffer, column_count, pair_count }
    }

    /// Multiplies `lhs` by the blocks `column_blocks` of one `segment`, with an f32 result. `lhs`
    /// holds pairs of 16-bit integers, and `row_scales` the quantization scale of each of its rows.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn gemm(
        &self,
        isa: IsaToken,
        lhs: Lhs,
        row_scales: &[f32],
        segment: usize,
        column_blocks: Range<usize>,
        dst: Dst,
    ) {
        let Range { start, end } = column_blocks;
        let block_stride = self.pair_count + 1;
        let offset = (segment * count_blocks(self.column_count) + start) * block_stride;
        let blocks = &self.buffer.blocks()[offset..];
        let column_count = self.column_count.min(end * LANES) - start * LANES;
        let rhs = Rhs::packed(blocks, block_stride, column_count);
        let scales = Scales { row_scales, column_scales: &blocks[self.pair_count..], block_stride };
        #[cfg(target_arch = "x86_64")]
        return x86::gemm(isa, scales, lhs, rhs, dst);
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("int16 GEMM is selected only with AVX2 or AVX-512")
    }
}

/// Fills `out` with the quantized pairs of `rows`, followed by each column's quantization scale.
#[inline(always)]
fn quantize_rows<S: Simd>(simd: S, rows: &[ChannelBlock], max_l1: f32, out: &mut [ChannelBlock]) {
    let [mut l1_norm, mut max_abs] = [ZERO_BLOCK.load(simd); 2];
    for row in rows {
        let magnitude = row.load(simd).abs();
        l1_norm += magnitude;
        max_abs = max_abs.max(magnitude);
    }
    let scale = (max_abs / 32_000.0).max(f32::MIN_POSITIVE).max(l1_norm / max_l1);
    let inverse_scale = scale.recip();
    for ([even, odd], out) in rows.as_chunks().0.iter().zip(&mut *out) {
        let even = round_to_int(even.load(simd), inverse_scale);
        let odd = round_to_int(odd.load(simd), inverse_scale);
        out.store(f32x16::from_bits((even & 0xffff) | (odd << 16)));
    }
    out[rows.len() / 2].store(scale);
}

/// The scales that dequantize the accumulators.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
struct Scales<'a> {
    row_scales: &'a [f32],
    column_scales: &'a [ChannelBlock],
    block_stride: usize,
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::{Avx2, SimdInto};

    use super::Scales;
    use crate::block::LANES;
    use crate::gemm::microkernel::{MultiplyAdd, run_integer_tiles, run_tiles};
    use crate::gemm::registers::{Registers, ZmmToken};
    use crate::gemm::{Dst, Lhs, Rhs};
    use crate::isa::IsaToken;

    pub fn gemm(isa: IsaToken, scales: Scales, lhs: Lhs, rhs: Rhs, dst: Dst) {
        match ZmmToken::new(isa).filter(|_| is_x86_feature_detected!("avx512vnni")) {
            Some(zmm) => zmm.vectorize(
                #[inline(always)]
                || run_tiles(zmm, Int16Dot(Vnni(()), scales), lhs, rhs, dst),
            ),
            None => run_integer_tiles(isa, Int16Dot(MultiplyThenAdd, scales), lhs, rhs, dst),
        }
    }

    /// The int16 multiply-accumulate, with the instructions `D`.
    #[derive(Clone, Copy)]
    struct Int16Dot<'a, D>(D, Scales<'a>);

    /// Adds the products of adjacent 16-bit integers to 32-bit accumulators.
    trait PairwiseDot<S: Registers>: Copy {
        fn add_products(self, simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector;
    }

    impl<S: Registers, D: PairwiseDot<S>> MultiplyAdd<S> for Int16Dot<'_, D> {
        #[inline(always)]
        fn multiply_add(self, simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
            self.0.add_products(simd, a, b, sum)
        }

        #[inline(always)]
        fn convert_sums<const R: usize, const V: usize>(
            self,
            simd: S,
            sums: &mut [[S::Vector; V]; R],
            row: usize,
            column: usize,
        ) {
            let Scales { row_scales, column_scales, block_stride } = self.1;
            let row_scales = &row_scales[row..row + R];
            for v in 0..V {
                let column = column + v * S::LEN;
                let scales = &column_scales[column / LANES * block_stride][column % LANES..];
                // SAFETY: the slice has the length of a vector.
                let scales = unsafe { simd.load(scales[..S::LEN].as_ptr()) };
                for r in 0..R {
                    let scaled = simd.mul(simd.convert_from_int(sums[r][v]), scales);
                    sums[r][v] = simd.mul(scaled, simd.splat(row_scales[r]));
                }
            }
        }
    }

    #[derive(Clone, Copy)]
    struct MultiplyThenAdd;

    type Ymm = <Avx2 as Registers>::Vector;

    impl PairwiseDot<Avx2> for MultiplyThenAdd {
        #[inline(always)]
        fn add_products(self, simd: Avx2, a: Ymm, b: Ymm, sum: Ymm) -> Ymm {
            // SAFETY: `simd` proves AVX2.
            unsafe {
                let products =
                    _mm256_madd_epi16(_mm256_castps_si256(a.into()), _mm256_castps_si256(b.into()));
                _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum.into()), products))
                    .simd_into(simd)
            }
        }
    }

    impl PairwiseDot<ZmmToken> for MultiplyThenAdd {
        #[inline(always)]
        fn add_products(self, _: ZmmToken, a: __m512, b: __m512, sum: __m512) -> __m512 {
            // SAFETY: the token proves AVX-512BW.
            unsafe { vpmaddwd_vpaddd(a, b, sum) }
        }
    }

    /// Uses inline assembly because the compiler reorders the intrinsics and spills accumulators.
    ///
    /// # Safety
    /// The processor must support AVX-512BW.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn vpmaddwd_vpaddd(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
        // SAFETY: the caller guarantees the instructions, which access only their operand registers.
        unsafe {
            std::arch::asm!(
                "vpmaddwd {products}, {a}, {b}",
                "vpaddd {sum}, {sum}, {products}",
                a = in(zmm_reg) a, b = in(zmm_reg) b,
                products = out(zmm_reg) _, sum = inout(zmm_reg) sum,
                options(nostack, preserves_flags),
            );
        }
        sum
    }

    /// Proves that the processor supports AVX-512 VNNI.
    #[derive(Clone, Copy)]
    struct Vnni(());

    impl PairwiseDot<ZmmToken> for Vnni {
        #[inline(always)]
        fn add_products(self, _: ZmmToken, a: __m512, b: __m512, sum: __m512) -> __m512 {
            // SAFETY: `self` proves the instruction.
            unsafe { vpdpwssd(a, b, sum) }
        }
    }

    /// Uses inline assembly because the compiler splits the intrinsic into a multiply and an add.
    ///
    /// # Safety
    /// The processor must support AVX-512 VNNI.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn vpdpwssd(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
        // SAFETY: the caller guarantees the instruction, which accesses only its operand registers.
        unsafe {
            std::arch::asm!(
                "vpdpwssd {}, {}, {}",
                inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                options(nostack, preserves_flags),
            );
        }
        sum
    }
}
