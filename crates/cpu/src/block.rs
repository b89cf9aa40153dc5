//! The channel block, which is the unit of every memory layout, and its f32 and bf16 formats.
//!
//! Throughout the crate, "block" means a [`ChannelBlock`], and lengths, offsets and strides into
//! slices of blocks are measured in blocks. A "word" is one 32-bit lane, whatever it encodes.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16, u32x8, u32x16};

/// The number of channels in a [`ChannelBlock`].
pub const LANES: usize = 16;

/// Sixteen channels of one pixel: one cache line, and a whole number of vectors on any processor.
/// Padding lanes past the last channel are unspecified; no kernel mixes them with valid lanes.
pub type ChannelBlock = [f32; LANES];

/// Sixteen bf16 values. Word i holds lanes i and i + 8, so conversion needs no shuffle.
pub type Bf16Block = [u32; LANES / 2];

pub const ZERO_BLOCK: ChannelBlock = [0.0; LANES];

const HIGH_HALF_MASK: u32 = 0xffff_0000;

/// Returns the number of blocks that hold `channel_count` channels.
pub fn count_blocks(channel_count: usize) -> usize {
    channel_count.div_ceil(LANES)
}

/// Blocks in either storage format.
#[derive(Clone, Copy)]
pub enum BlockSlice<'a> {
    F32(&'a [ChannelBlock]),
    Bf16(&'a [Bf16Block]),
}

pub enum BlockSliceMut<'a> {
    F32(&'a mut [ChannelBlock]),
    Bf16(&'a mut [Bf16Block]),
}

impl BlockSliceMut<'_> {
    /// Removes and returns the first `len` blocks.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let front = match self {
            Self::F32(blocks) => blocks.split_off_mut(..len).map(Self::F32),
            Self::Bf16(blocks) => blocks.split_off_mut(..len).map(Self::Bf16),
        };
        front.expect("the batch fits in its activation buffer")
    }

    pub fn reborrow(&mut self) -> BlockSliceMut<'_> {
        match self {
            Self::F32(blocks) => BlockSliceMut::F32(blocks),
            Self::Bf16(blocks) => BlockSliceMut::Bf16(blocks),
        }
    }
}

/// Returns the nearest bf16 values, in the high half of each word. Ties round away from zero.
#[inline(always)]
pub fn round_to_bf16<S: Simd>(values: f32x16<S>) -> u32x16<S> {
    (values.to_bits() + 0x8000) & HIGH_HALF_MASK
}

/// A storage format of a block, with conversions from and to an f32 vector.
pub trait BlockFormat: Sized {
    /// Returns the blocks of `slice`. Panics if they have the other format, which cannot happen
    /// between buffers of equal shape.
    fn downcast(slice: BlockSlice<'_>) -> &[Self];

    fn load<S: Simd>(&self, simd: S) -> f32x16<S>;

    /// Stores `values`, and returns them after rounding to this format.
    fn store<S: Simd>(&mut self, values: f32x16<S>) -> f32x16<S>;
}

impl BlockFormat for ChannelBlock {
    #[inline(always)]
    fn downcast(slice: BlockSlice<'_>) -> &[Self] {
        let BlockSlice::F32(blocks) = slice else { unreachable!("expected f32, found bf16") };
        blocks
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> f32x16<S> {
        f32x16::load_array_ref(simd, self)
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, values: f32x16<S>) -> f32x16<S> {
        values.store_array(self);
        values
    }
}

impl BlockFormat for Bf16Block {
    #[inline(always)]
    fn downcast(slice: BlockSlice<'_>) -> &[Self] {
        let BlockSlice::Bf16(blocks) = slice else { unreachable!("expected bf16, found f32") };
        blocks
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> f32x16<S> {
        let words = u32x8::load_array_ref(simd, self);
        f32x8::from_bits(words << 16).combine(f32x8::from_bits(words & HIGH_HALF_MASK))
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, values: f32x16<S>) -> f32x16<S> {
        let rounded = round_to_bf16(values);
        let (low, high) = rounded.split();
        ((low >> 16) | high).store_array(self);
        f32x16::from_bits(rounded)
    }
}
