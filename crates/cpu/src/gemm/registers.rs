//! The vector registers of the GEMM micro-kernel.
//!
//! The AVX-512 level of `fearless_simd` requires Ice Lake. GEMMs need only the subset that Skylake
//! and Cascade Lake also have, so they have their own token for 512-bit registers.

use fearless_simd::prelude::*;

use crate::simd::{load_vector, store_vector};

/// The operations on a vector of 32-bit words that a micro-kernel needs.
pub trait Registers: Copy {
    type Vector: Copy;
    /// The number of words in a vector.
    const LEN: usize;

    fn splat(self, value: f32) -> Self::Vector;

    /// # Safety
    /// `src` must be valid for reading one vector.
    unsafe fn load(self, src: *const f32) -> Self::Vector;

    /// # Safety
    /// `dst` must be valid for writing one vector.
    unsafe fn store(self, vector: Self::Vector, dst: *mut f32);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// Converts words that hold `i32` to `f32`.
    fn convert_from_int(self, words: Self::Vector) -> Self::Vector;
}

impl<S: Simd> Registers for S {
    type Vector = S::f32s;
    const LEN: usize = S::f32s::LEN;

    #[inline(always)]
    fn splat(self, value: f32) -> S::f32s {
        S::f32s::splat(self, value)
    }

    #[inline(always)]
    unsafe fn load(self, src: *const f32) -> S::f32s {
        // SAFETY: guaranteed by the caller.
        unsafe { load_vector(self, src) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: S::f32s, dst: *mut f32) {
        // SAFETY: guaranteed by the caller.
        unsafe { store_vector::<S>(vector, dst) }
    }

    #[inline(always)]
    fn add(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a + b
    }

    #[inline(always)]
    fn mul(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a * b
    }

    #[inline(always)]
    fn mul_add(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        a.mul_add(b, sum)
    }

    #[inline(always)]
    fn convert_from_int(self, words: S::f32s) -> S::f32s {
        S::f32s::float_from(words.bitcast::<S::i32s>())
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::ZmmToken;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Registers;
    use crate::isa::IsaToken;

    /// Proves that the processor supports AVX-512 F and BW.
    #[derive(Clone, Copy)]
    pub struct ZmmToken(());

    impl ZmmToken {
        pub fn new(isa: IsaToken) -> Option<Self> {
            isa.has_zmm_registers().then_some(Self(()))
        }

        /// Calls `kernel`, which must be inlined, with AVX-512 F and BW enabled.
        #[inline(always)]
        pub fn vectorize(self, kernel: impl FnOnce()) {
            #[target_feature(enable = "avx512f,avx512bw")]
            fn call_kernel(kernel: impl FnOnce()) {
                kernel();
            }
            // SAFETY: `self` proves both features.
            unsafe { call_kernel(kernel) }
        }
    }

    impl Registers for ZmmToken {
        type Vector = __m512;
        const LEN: usize = 16;

        #[inline(always)]
        fn splat(self, value: f32) -> __m512 {
            // SAFETY: `self` proves AVX-512F.
            unsafe { _mm512_set1_ps(value) }
        }

        #[inline(always)]
        unsafe fn load(self, src: *const f32) -> __m512 {
            // SAFETY: `self` proves AVX-512F, and the caller guarantees `src`.
            unsafe { _mm512_loadu_ps(src) }
        }

        #[inline(always)]
        unsafe fn store(self, vector: __m512, dst: *mut f32) {
            // SAFETY: `self` proves AVX-512F, and the caller guarantees `dst`.
            unsafe { _mm512_storeu_ps(dst, vector) }
        }

        #[inline(always)]
        fn add(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves AVX-512F.
            unsafe { _mm512_add_ps(a, b) }
        }

        #[inline(always)]
        fn mul(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves AVX-512F.
            unsafe { _mm512_mul_ps(a, b) }
        }

        #[inline(always)]
        fn mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            // SAFETY: `self` proves AVX-512F.
            unsafe { _mm512_fmadd_ps(a, b, sum) }
        }

        #[inline(always)]
        fn convert_from_int(self, words: __m512) -> __m512 {
            // SAFETY: `self` proves AVX-512F.
            unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(words)) }
        }
    }
}
