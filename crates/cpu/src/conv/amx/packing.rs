//! Packs weights as the tiles of an AMX right operand. The order is: block of destination channels,
//! then phase, plane and tap.

use fearless_simd::prelude::*;

use super::{AmxConv, Direction};
use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;
use crate::simd::{load_padded, pack_bf16, transpose_tile};

impl AmxConv {
    /// Packs `weights` into `buffer`, and returns the packed tiles.
    pub fn pack_weights<'a>(
        &self,
        context: &ParallelContext,
        weights: &[f32],
        buffer: &'a mut AlignedBuffer,
    ) -> &'a [ChannelBlock] {
        let simd = self.amx.simd();
        let [src_pixel_len, dst_pixel_len] = self.pixel_lens();
        let (fan_in, fan_out) = (self.geometry.input.channels, self.geometry.output.channels);
        let mut tile_order = Vec::new();
        for taps in self.iter_phases() {
            for plane in 0..src_pixel_len.div_ceil(2) {
                tile_order.extend(taps.iter().map(|tap| (plane, tap.kernel_index)));
            }
        }
        let packed = buffer.reserve_blocks(dst_pixel_len * tile_order.len() * LANES);
        context.for_each_chunk(packed, LANES, |index, out| {
            let dst_block = index / tile_order.len();
            let (plane, tap) = tile_order[index % tile_order.len()];
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut tile = [ZERO_BLOCK.load(simd); LANES];
                    for i in 0..LANES {
                        let blocks = match self.direction {
                            Direction::Forward => [0, 1].map(|half| (2 * plane + half, dst_block)),
                            Direction::Backward => [0, 1].map(|half| (dst_block, 2 * plane + half)),
                        };
                        let mut halves = [ZERO_BLOCK.load(simd); 2];
                        for (half, (input_block, output_block)) in halves.iter_mut().zip(blocks) {
                            let channel = input_block * LANES + i;
                            if channel < fan_in && output_block < count_blocks(fan_out) {
                                let row = &weights[(tap * fan_in + channel) * fan_out..][..fan_out];
                                *half = load_padded(simd, row, output_block);
                            }
                        }
                        tile[i] = pack_bf16(halves[0], halves[1]);
                    }
                    if self.direction == Direction::Backward {
                        tile = transpose_tile(tile);
                    }
                    for i in 0..LANES {
                        out[i].store(tile[i]);
                    }
                },
            );
        });
        packed
    }
}
