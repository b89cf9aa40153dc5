//! GEMM on Intel AMX, whose tile registers hold 16 blocks each. One instruction multiplies two
//! tiles of bf16 pairs: 16 rows by 16 columns, with a depth of 32.

use std::arch::asm;

use fearless_simd::Avx512;

use crate::block::{ChannelBlock, LANES};
use crate::isa::IsaToken;

/// An operand made of tiles. Tile k of panel i is the 16 blocks starting at `panels[i] + depth[k]`.
/// A block is one row in the left operand, and one pair of depth indices in the right operand.
#[derive(Clone, Copy)]
pub struct AmxTiles<'a> {
    pub blocks: &'a [ChannelBlock],
    pub panels: &'a [usize],
    pub depth: &'a [usize],
}

/// The destination of an AMX GEMM. Row r of the product of left panel i and right panel j is
/// `blocks[i * lhs_stride + j * rhs_stride + r * row_stride]`.
pub struct AmxDst<'a> {
    pub blocks: &'a mut [ChannelBlock],
    pub lhs_stride: usize,
    pub rhs_stride: usize,
    pub row_stride: usize,
    /// Add the product to `blocks` instead of overwriting them.
    pub accumulate: bool,
}

/// Proves that the process may use AMX with bf16.
#[derive(Clone, Copy)]
pub struct AmxToken(Avx512);

impl AmxToken {
    pub fn new(isa: IsaToken) -> Option<Self> {
        isa.level().as_avx512().filter(|_| isa.allows_amx()).map(Self)
    }

    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// Computes `dst = lhs · rhs`. Each result row is independent of the other rows.
    pub fn gemm(self, lhs: AmxTiles, rhs: AmxTiles, mut dst: AmxDst) {
        let [lhs_count, rhs_count] = [lhs, rhs].map(|operand| {
            let max = |offsets: &[usize]| offsets.iter().copied().max().unwrap_or(0);
            assert!(max(operand.panels) + max(operand.depth) + LANES <= operand.blocks.len());
            operand.panels.len()
        });
        let last_tile = (lhs_count - 1) * dst.lhs_stride + (rhs_count - 1) * dst.rhs_stride;
        assert!(last_tile + (LANES - 1) * dst.row_stride < dst.blocks.len());
        // SAFETY: `self` proves AMX support, and the bounds were checked. The tile configuration is
        // loaded on every call, because other code on this thread may have changed it.
        unsafe {
            asm!(
                "ldtilecfg [{}]",
                in(reg) &TILE_CONFIG,
                options(nostack, readonly, preserves_flags),
            );
            for j in (0..rhs_count).step_by(2) {
                for i in (0..lhs_count).step_by(2) {
                    match (i + 1 < lhs_count, j + 1 < rhs_count) {
                        (true, true) => run_microkernel::<true, true>(lhs, rhs, &mut dst, i, j),
                        (true, false) => run_microkernel::<true, false>(lhs, rhs, &mut dst, i, j),
                        (false, true) => run_microkernel::<false, true>(lhs, rhs, &mut dst, i, j),
                        (false, false) => run_microkernel::<false, false>(lhs, rhs, &mut dst, i, j),
                    }
                }
            }
            asm!("tilerelease", options(nostack, nomem, preserves_flags));
        }
    }
}

/// The operand of `ldtilecfg`: palette 1, with eight registers of 16 rows of 64 bytes.
static TILE_CONFIG: [u8; 64] = {
    let mut bytes = [0; 64];
    bytes[0] = 1;
    let mut register = 0;
    while register < 8 {
        bytes[16 + 2 * register] = size_of::<ChannelBlock>() as u8;
        bytes[48 + register] = LANES as u8;
        register += 1;
    }
    bytes
};

/// Multiplies left panel `i`, and `i + 1` if `TWO_LHS`, by right panel `j`, and `j + 1` if
/// `TWO_RHS`. Registers 0 to 3 hold the accumulators, 4 and 5 the left tiles, and 6 and 7 the right
/// tiles.
///
/// # Safety
/// [`TILE_CONFIG`] must be loaded, and all tiles of the three matrices must be within their slices.
#[inline(always)]
unsafe fn run_microkernel<const TWO_LHS: bool, const TWO_RHS: bool>(
    lhs: AmxTiles,
    rhs: AmxTiles,
    dst: &mut AmxDst,
    i: usize,
    j: usize,
) {
    let panel_ptr =
        |tiles: AmxTiles, index: usize| tiles.blocks.as_ptr().wrapping_add(tiles.panels[index]);
    let a = [panel_ptr(lhs, i), panel_ptr(lhs, i + usize::from(TWO_LHS))];
    let b = [panel_ptr(rhs, j), panel_ptr(rhs, j + usize::from(TWO_RHS))];
    let c = dst.blocks.as_mut_ptr();
    let AmxDst { lhs_stride, rhs_stride, row_stride, .. } = &*dst;
    let dst_ptr = |row: usize, column: usize| {
        c.wrapping_add((i + row) * lhs_stride + (j + column) * rhs_stride)
    };
    macro_rules! for_each_accumulator {
        ($transfer:ident) => {
            $transfer::<0>(dst_ptr(0, 0), *row_stride);
            if TWO_RHS {
                $transfer::<1>(dst_ptr(0, 1), *row_stride);
            }
            if TWO_LHS {
                $transfer::<2>(dst_ptr(1, 0), *row_stride);
            }
            if TWO_LHS && TWO_RHS {
                $transfer::<3>(dst_ptr(1, 1), *row_stride);
            }
        };
    }
    // SAFETY: guaranteed by the caller.
    unsafe {
        if dst.accumulate {
            for_each_accumulator!(load_tile);
        } else {
            asm!(
                "tilezero tmm0; tilezero tmm1; tilezero tmm2; tilezero tmm3",
                options(nostack, nomem, preserves_flags)
            );
        }
        for (&lhs_offset, &rhs_offset) in lhs.depth.iter().zip(rhs.depth) {
            load_tile::<4>(a[0].add(lhs_offset), 1);
            load_tile::<6>(b[0].add(rhs_offset), 1);
            multiply_add::<0, 4, 6>();
            if TWO_RHS {
                load_tile::<7>(b[1].add(rhs_offset), 1);
                multiply_add::<1, 4, 7>();
            }
            if TWO_LHS {
                load_tile::<5>(a[1].add(lhs_offset), 1);
                multiply_add::<2, 5, 6>();
            }
            if TWO_LHS && TWO_RHS {
                multiply_add::<3, 5, 7>();
            }
        }
        for_each_accumulator!(store_tile);
    }
}

/// # Safety
/// [`TILE_CONFIG`] must be loaded, and 16 blocks at `src`, `stride` apart, must be readable.
#[inline(always)]
unsafe fn load_tile<const REGISTER: u8>(src: *const ChannelBlock, stride: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        asm!(
            "tileloadd tmm{}, [{} + {}]",
            const REGISTER, in(reg) src, in(reg) stride * size_of::<ChannelBlock>(),
            options(nostack, readonly, preserves_flags),
        );
    }
}

/// # Safety
/// [`TILE_CONFIG`] must be loaded, and 16 blocks at `dst`, `stride` apart, must be writable.
#[inline(always)]
unsafe fn store_tile<const REGISTER: u8>(dst: *mut ChannelBlock, stride: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        asm!(
            "tilestored [{} + {}], tmm{}",
            in(reg) dst, in(reg) stride * size_of::<ChannelBlock>(), const REGISTER,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
/// [`TILE_CONFIG`] must be loaded.
#[inline(always)]
unsafe fn multiply_add<const SUM: u8, const LHS: u8, const RHS: u8>() {
    // SAFETY: the instruction accesses only tile registers, which the compiler never allocates.
    unsafe {
        asm!(
            "tdpbf16ps tmm{}, tmm{}, tmm{}",
            const SUM, const LHS, const RHS,
            options(nostack, nomem, preserves_flags),
        );
    }
}
