//! 8-bit integer GEMM with wrapping 16-bit accumulators. Each operand word holds two pairs of
//! bytes, unsigned on the left and signed on the right, and each result word holds two sums.

use super::{Dst, Lhs, Rhs};
use crate::isa::IsaToken;

/// Computes `dst = lhs · rhs`. The two products of each pair must sum to less than 2¹⁵.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn gemm_int8(isa: IsaToken, lhs: Lhs, rhs: Rhs, dst: Dst) {
    #[cfg(target_arch = "x86_64")]
    return super::microkernel::run_integer_tiles(isa, x86::Int8Dot, lhs, rhs, dst);
    #[cfg(not(target_arch = "x86_64"))]
    unreachable!("int8 GEMM is selected only with AVX2 or AVX-512")
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, f32x8};

    use crate::gemm::microkernel::MultiplyAdd;
    use crate::gemm::registers::ZmmToken;

    type Ymm = f32x8<Avx2>;

    #[derive(Clone, Copy)]
    pub struct Int8Dot;

    impl MultiplyAdd<Avx2> for Int8Dot {
        #[inline(always)]
        fn multiply_add(self, simd: Avx2, a: Ymm, b: Ymm, sum: Ymm) -> Ymm {
            // SAFETY: `simd` proves AVX2.
            unsafe {
                let (a, b) = (_mm256_castps_si256(a.into()), _mm256_castps_si256(b.into()));
                let total =
                    _mm256_add_epi16(_mm256_castps_si256(sum.into()), _mm256_maddubs_epi16(a, b));
                _mm256_castsi256_ps(total).simd_into(simd)
            }
        }
    }

    impl MultiplyAdd<ZmmToken> for Int8Dot {
        #[inline(always)]
        fn multiply_add(self, _: ZmmToken, a: __m512, b: __m512, sum: __m512) -> __m512 {
            // SAFETY: the token proves AVX-512BW.
            unsafe {
                let products = _mm512_maddubs_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b));
                _mm512_castsi512_ps(_mm512_add_epi16(_mm512_castps_si512(sum), products))
            }
        }
    }
}
