//! Vector primitives that several kernels use: loads, stores, prefetches, rounding and transposes.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use crate::block::{BlockFormat, ChannelBlock, LANES, round_to_bf16};

/// Prefetches the cache line at `_address`. Has no effect on architectures other than x86-64.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and never faults on any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// Prefetches a few rows past `block`. Activations are accessed in short bursts between long GEMMs,
/// a pattern that the hardware prefetcher does not detect.
#[inline(always)]
pub fn prefetch_ahead<B>(block: &B) {
    prefetch(std::ptr::from_ref(block).wrapping_byte_add(2048));
}

/// # Safety
/// `src` must be valid for reading one vector.
#[inline(always)]
pub unsafe fn load_vector<S: Simd>(simd: S, src: *const f32) -> S::f32s {
    // SAFETY: guaranteed by the caller.
    S::f32s::from_slice(simd, unsafe { std::slice::from_raw_parts(src, S::f32s::LEN) })
}

/// # Safety
/// `dst` must be valid for writing one vector.
#[inline(always)]
pub unsafe fn store_vector<S: Simd>(vector: S::f32s, dst: *mut f32) {
    // SAFETY: guaranteed by the caller.
    vector.store_slice(unsafe { std::slice::from_raw_parts_mut(dst, S::f32s::LEN) });
}

/// Loads block `index` of `values`, zero-padded past the end of the slice.
#[inline(always)]
pub fn load_padded<S: Simd>(simd: S, values: &[f32], index: usize) -> f32x16<S> {
    match values.as_chunks::<LANES>().0.get(index) {
        Some(block) => block.load(simd),
        None => pad_block(values, index).load(simd),
    }
}

#[cold]
fn pad_block(values: &[f32], index: usize) -> ChannelBlock {
    std::array::from_fn(|lane| values.get(index * LANES + lane).copied().unwrap_or(0.0))
}

/// Fills `out` from every `stride`-th element of `blocks`.
pub fn gather_blocks(blocks: &[ChannelBlock], stride: usize, out: &mut [f32]) {
    let (full_blocks, remainder) = out.as_chunks_mut();
    for (index, block) in full_blocks.iter_mut().enumerate() {
        *block = blocks[index * stride];
    }
    if !remainder.is_empty() {
        remainder.copy_from_slice(&blocks[full_blocks.len() * stride][..remainder.len()]);
    }
}

/// Rounds `low` and `high` to bf16, and packs them into the two halves of each word.
#[inline(always)]
pub fn pack_bf16<S: Simd>(low: f32x16<S>, high: f32x16<S>) -> f32x16<S> {
    f32x16::from_bits((round_to_bf16(low) >> 16) | round_to_bf16(high))
}

/// Returns the integers nearest to `values · factor`, in the low 16 bits of each word.
#[inline(always)]
pub fn round_to_int<S: Simd>(values: f32x16<S>, factor: f32x16<S>) -> u32x16<S> {
    // An f32 above 2²³ has no fractional bits, so the addition rounds.
    values.mul_add(factor, (3 << 22) as f32).to_bits()
}

/// Transposes a 16×16 tile of words.
#[inline(always)]
pub fn transpose_tile<S: Simd>(tile: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    interleave_rows(interleave_rows(interleave_rows(interleave_rows(tile))))
}

#[inline(always)]
fn interleave_rows<S: Simd>(tile: [f32x16<S>; LANES]) -> [f32x16<S>; LANES] {
    let mut out = tile;
    for row in 0..LANES / 2 {
        out[2 * row] = tile[row].zip_low(tile[row + LANES / 2]);
        out[2 * row + 1] = tile[row].zip_high(tile[row + LANES / 2]);
    }
    out
}
