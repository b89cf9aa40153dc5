//! Transformed tiles in bf16. The bf16 GEMM reads two depth indices from each word, so tiles are
//! stored in pairs along the depth dimension: channels for the convolution, and tiles for the
//! weight gradient.

use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, f32x16};

use super::Routines;
use super::tile_layout::{TileFormat, TileLayout, transform_tiles, transform_to_format};
use super::transform::{
    AdjointEvaluation, Evaluation, InputTransform, InterpolationPoints, Transform,
};
use crate::block::{ChannelBlock, LANES};
use crate::conv::Direction;
use crate::gemm::{Bf16Token, gemm_bf16};
use crate::isa::IsaToken;

/// For 3×3 kernels these points amplify rounding errors 4.8 times, against 10.8 for 1 and 2.
struct ReciprocalPoints;

impl InterpolationPoints for ReciprocalPoints {
    const POINTS: [f32; 2] = [2.0 / 3.0, 1.5];
}

impl Routines {
    /// The bf16 counterpart of [`Self::for_f32`].
    pub fn for_bf16<const KERNEL: usize, const DST: usize>(direction: Direction) -> Self {
        type P = ReciprocalPoints;
        Self {
            values_per_word: 2,
            transform_src: match direction {
                Direction::Forward => transform_to_bf16::<InputTransform<P>, true, false>,
                Direction::Backward => transform_to_bf16::<InputTransform<P>, true, true>,
            },
            transform_kernel: transform_to_bf16::<Evaluation<P, KERNEL, true>, false, true>,
            transform_kernel_adjoint: transform_tiles::<AdjointEvaluation<P, KERNEL, true>>,
            transform_dst: transform_tiles::<AdjointEvaluation<P, DST, false>>,
            transform_dst_adjoint: transform_to_bf16::<Evaluation<P, DST, false>, false, true>,
            gemm: |isa, lhs, rhs, dst| gemm_bf16(isa, lhs, rhs, dst, &[]),
        }
    }
}

/// Like [`transform_tiles`], with results in the [`Bf16Tiles`] format.
fn transform_to_bf16<T: Transform, const CHANNEL_PAIRS: bool, const TILE_PAIRS: bool>(
    isa: IsaToken,
    src: (&[ChannelBlock], TileLayout),
    dst: (&mut [ChannelBlock], TileLayout),
    tile_count: usize,
    channel_count: usize,
) {
    let bf16 = Bf16Token::new(isa).expect("bf16 tiles are selected only with AVX-512 bf16");
    let format = Bf16Tiles::<CHANNEL_PAIRS, TILE_PAIRS>(bf16);
    bf16.simd().vectorize(
        #[inline(always)]
        || transform_to_format::<_, T, _>(bf16.simd(), format, src, dst, tile_count, channel_count),
    );
}

/// Groups of two tiles. With `CHANNEL_PAIRS`, a group has one block, half of it for each tile.
/// With `TILE_PAIRS`, a group has a block in which word i holds channel i of both tiles; the
/// second tile's values are zero until that tile is stored.
#[derive(Clone, Copy)]
struct Bf16Tiles<const CHANNEL_PAIRS: bool, const TILE_PAIRS: bool>(Bf16Token);

impl<const CHANNEL_PAIRS: bool, const TILE_PAIRS: bool> TileFormat<Avx512>
    for Bf16Tiles<CHANNEL_PAIRS, TILE_PAIRS>
{
    const GROUP_SIZE: usize = 2;
    const GROUP_LEN: usize = CHANNEL_PAIRS as usize + TILE_PAIRS as usize;

    #[inline(always)]
    unsafe fn store(self, vector: f32x16<Avx512>, dst: *mut f32, index_in_group: usize) {
        // SAFETY: the token proves AVX-512 support, and the caller guarantees that the group's
        // blocks are writable.
        unsafe {
            if CHANNEL_PAIRS {
                let dst = dst.add(index_in_group * LANES / 2);
                _mm256_storeu_si256(dst.cast(), self.0.convert_to_bf16(vector));
            }
            if TILE_PAIRS {
                let (shift, mask) =
                    if index_in_group == 0 { (16, u32::MAX) } else { (0, 0xaaaa_aaaa) };
                let rounded = (vector.to_bits() + 0x8000).into();
                let shifted = _mm512_srlv_epi32(rounded, _mm512_set1_epi32(shift));
                let dst = dst.add(usize::from(CHANNEL_PAIRS) * LANES);
                _mm512_mask_storeu_epi16(dst.cast(), mask, shifted);
            }
        }
    }
}
