//! Packs convolution weights as the right operand of a GEMM, and unpacks their gradient.
//!
//! The packed order is: block of destination channels, then tap, then source channel. Adjacent
//! convolution groups are merged into a [`GroupBlock`] until their channels fill whole blocks. Each
//! group block is a separate GEMM, whose weight matrix is block-diagonal.

use std::ops::Range;

use super::{Direction, Geometry};
use crate::block::{ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;
use crate::simd::gather_blocks;

pub struct WeightLayout {
    geometry: Geometry,
    direction: Direction,
    /// The kernel's tap indices, in packed order.
    tap_order: Vec<usize>,
    pub src_channels: usize,
    pub dst_channels: usize,
    /// The number of source channels in one [`GroupBlock`].
    pub group_depth: usize,
}

/// Adjacent convolution groups that are computed by one GEMM.
pub struct GroupBlock {
    /// The offset within a source pixel, in blocks.
    pub src_offset: usize,
    /// The offset within a destination pixel, in blocks.
    pub dst_offset: usize,
    /// The number of destination channels.
    pub column_count: usize,
}

impl WeightLayout {
    pub fn new(geometry: Geometry, direction: Direction, tap_order: Vec<usize>) -> Self {
        let [src_channels, dst_channels] =
            geometry.get_src_and_dst(direction).map(|shape| shape.channels);
        let group_depth = Self::compute_group_depth(geometry, direction);
        Self { geometry, direction, tap_order, src_channels, dst_channels, group_depth }
    }

    /// Returns the number of source channels in one [`GroupBlock`].
    pub fn compute_group_depth(geometry: Geometry, direction: Direction) -> usize {
        let [src, dst] = geometry.get_src_and_dst(direction);
        let fills_blocks = |&count: &usize| {
            geometry.groups.is_multiple_of(count)
                && [src, dst].iter().all(|shape| shape.channels.is_multiple_of(count * LANES))
        };
        src.channels / (1..=geometry.groups).rfind(fills_blocks).unwrap_or(1)
    }

    pub fn group_blocks(&self) -> impl DoubleEndedIterator<Item = GroupBlock> + use<> {
        let group_depth = self.group_depth;
        let count = self.src_channels / group_depth;
        let column_count = self.dst_channels / count;
        (0..count).map(move |index| GroupBlock {
            src_offset: index * group_depth / LANES,
            dst_offset: index * column_count / LANES,
            column_count,
        })
    }

    /// Returns the row count of the packed matrix.
    pub fn depth(&self) -> usize {
        self.tap_order.len() * self.group_depth
    }

    /// Returns the number of blocks in the packed matrix.
    pub fn packed_len(&self) -> usize {
        count_blocks(self.dst_channels) * self.depth()
    }

    /// Returns the output channels that are connected to `input_channel`, and the offset of the row
    /// of unpacked weights for `tap` and that channel.
    #[inline]
    fn locate_weights(&self, tap: usize, input_channel: usize) -> (Range<usize>, usize) {
        let Geometry { input, output, groups, .. } = self.geometry;
        if groups == 1 {
            return (0..output.channels, (tap * input.channels + input_channel) * output.channels);
        }
        let (fan_in, fan_out) = (input.channels / groups, output.channels / groups);
        let start = input_channel / fan_in * fan_out;
        (start..start + fan_out, (tap * fan_in + input_channel % fan_in) * output.channels)
    }

    /// Packs `weights` into `buffer`, and returns the packed matrix.
    pub fn pack_weights<'a>(
        &self,
        context: &ParallelContext,
        weights: &[f32],
        buffer: &'a mut AlignedBuffer,
    ) -> &'a [ChannelBlock] {
        let Self { src_channels, dst_channels, group_depth, ref tap_order, .. } = *self;
        let packed = buffer.reserve_blocks(self.packed_len());
        context.for_each_chunk(packed, group_depth, |index, out| {
            let dst_block = index / tap_order.len();
            let tap = tap_order[index % tap_order.len()];
            let dst = dst_block * LANES..dst_channels.min((dst_block + 1) * LANES);
            let src_start = dst.start * src_channels / dst_channels / group_depth * group_depth;
            if self.geometry.groups > 1 {
                out.fill(ZERO_BLOCK);
            }
            if self.direction == Direction::Backward {
                for (lane, input_channel) in dst.enumerate() {
                    let (outputs, offset) = self.locate_weights(tap, input_channel);
                    let blocks = &mut out[outputs.start - src_start..];
                    for (block, weight) in blocks.iter_mut().zip(&weights[offset..][outputs]) {
                        block[lane] = *weight;
                    }
                }
                return;
            }
            for (input_channel, block) in (src_start..).zip(out) {
                let (outputs, offset) = self.locate_weights(tap, input_channel);
                let overlap = outputs.start.max(dst.start)..outputs.end.min(dst.end);
                if overlap.len() == LANES {
                    block.copy_from_slice(&weights[offset..][overlap]);
                } else {
                    overlap.for_each(|channel| block[channel % LANES] = weights[offset + channel]);
                }
            }
        });
        packed
    }

    /// The inverse of [`Self::pack_weights`]: fills `out` from the `packed` matrix.
    pub fn unpack_weights(
        &self,
        context: &ParallelContext,
        packed: &[ChannelBlock],
        out: &mut [f32],
    ) {
        let Geometry { input, output, groups, .. } = self.geometry;
        let fan_in = input.channels / groups;
        let depth = self.depth();
        let mut packed_indices = vec![0; self.tap_order.len()];
        self.tap_order.iter().enumerate().for_each(|(index, &tap)| packed_indices[tap] = index);
        context.for_each_chunk(out, output.channels, |row, out| {
            let tap = row / fan_in;
            let packed = &packed[packed_indices[tap] * self.group_depth..];
            for input_channel in (row % fan_in..input.channels).step_by(fan_in) {
                let (outputs, _) = self.locate_weights(tap, input_channel);
                match self.direction {
                    Direction::Forward if groups == 1 => {
                        gather_blocks(&packed[input_channel..], depth, out)
                    }
                    Direction::Forward => outputs.for_each(|channel| {
                        let index = channel / LANES * depth + input_channel % self.group_depth;
                        out[channel] = packed[index][channel % LANES];
                    }),
                    Direction::Backward => {
                        let start =
                            input_channel / LANES * depth + outputs.start % self.group_depth;
                        for (weight, block) in out[outputs].iter_mut().zip(&packed[start..]) {
                            *weight = block[input_channel % LANES];
                        }
                    }
                }
            }
        });
    }
}
