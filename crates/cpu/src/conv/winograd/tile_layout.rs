//! The memory layouts of Winograd tiles, and the loop that transforms tiles between two layouts.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::transform::{TILE_SIZE, Transform};
use crate::block::{ChannelBlock, LANES, count_blocks};
use crate::isa::IsaToken;
use crate::simd::{load_vector, store_vector};

/// Channel block b of element (y, x) of tile group g is at the offset
/// `row_offsets[y] + x * column_stride + g * group_stride + b * block_stride`.
/// A tile group is one f32 tile, or two bf16 tiles.
#[derive(Clone, Copy)]
pub struct TileLayout {
    pub row_offsets: [usize; TILE_SIZE],
    pub column_stride: usize,
    pub group_stride: usize,
    pub block_stride: usize,
    /// The index of the tile at which a transform starts.
    pub first_tile: usize,
}

impl TileLayout {
    /// Returns a layout of `size`² planes, `plane_len` apart, in which the tiles are contiguous.
    pub fn planar(size: usize, plane_len: usize, block_stride: usize) -> Self {
        let row_offsets = std::array::from_fn(|y| y * size * plane_len);
        Self { row_offsets, column_stride: plane_len, group_stride: 1, block_stride, first_tile: 0 }
    }

    pub fn starting_at(self, first_tile: usize) -> Self {
        Self { first_tile, ..self }
    }

    /// Returns the offset of `block` of the group that contains `tile`, relative to its element.
    #[inline(always)]
    fn get_offset(&self, tile: usize, block: usize, group_size: usize) -> usize {
        (self.first_tile + tile) / group_size * self.group_stride + block * self.block_stride
    }

    /// Returns the largest offset in `tile_count` tiles of `size` × `size` × `channel_count`.
    fn get_max_offset(
        &self,
        size: usize,
        tile_count: usize,
        channel_count: usize,
        group_size: usize,
    ) -> usize {
        let max_row_offset = self.row_offsets[..size].iter().max().unwrap_or(&0);
        let last_group =
            self.get_offset(tile_count - 1, count_blocks(channel_count) - 1, group_size);
        max_row_offset + (size - 1) * self.column_stride + last_group
    }
}

/// A storage format of transformed tiles.
pub trait TileFormat<S: Simd>: Copy {
    /// The number of tiles in a group.
    const GROUP_SIZE: usize;
    /// The number of blocks in a group.
    const GROUP_LEN: usize;

    /// Stores a `vector` of tile `index_in_group` of the group at `dst`.
    ///
    /// # Safety
    /// The group's blocks must be writable, starting at the vector's first lane.
    unsafe fn store(self, vector: S::f32s, dst: *mut f32, index_in_group: usize);
}

#[derive(Clone, Copy)]
struct F32Tiles;

impl<S: Simd> TileFormat<S> for F32Tiles {
    const GROUP_SIZE: usize = 1;
    const GROUP_LEN: usize = 1;

    #[inline(always)]
    unsafe fn store(self, vector: S::f32s, dst: *mut f32, _: usize) {
        // SAFETY: guaranteed by the caller.
        unsafe { store_vector::<S>(vector, dst) }
    }
}

/// The signature of [`transform_tiles`].
pub type TransformFn =
    fn(IsaToken, (&[ChannelBlock], TileLayout), (&mut [ChannelBlock], TileLayout), usize, usize);

/// Applies `T` to `tile_count` tiles of `channel_count` channels, with f32 results.
pub fn transform_tiles<T: Transform>(
    isa: IsaToken,
    src: (&[ChannelBlock], TileLayout),
    dst: (&mut [ChannelBlock], TileLayout),
    tile_count: usize,
    channel_count: usize,
) {
    dispatch!(isa.level(), simd => {
        transform_to_format::<_, T, _>(simd, F32Tiles, src, dst, tile_count, channel_count)
    });
}

/// Like [`transform_tiles`], with results in any `format`.
#[inline(always)]
pub fn transform_to_format<S: Simd, T: Transform, F: TileFormat<S>>(
    simd: S,
    format: F,
    (src, src_layout): (&[ChannelBlock], TileLayout),
    (dst, dst_layout): (&mut [ChannelBlock], TileLayout),
    tile_count: usize,
    channel_count: usize,
) {
    let src_max = src_layout.get_max_offset(T::SRC_SIZE, tile_count, channel_count, 1);
    let dst_max = dst_layout.get_max_offset(T::DST_SIZE, tile_count, channel_count, F::GROUP_SIZE);
    assert!(src_max < src.len());
    assert!(dst_max + F::GROUP_LEN <= dst.len());
    let (src, dst) = (src.as_ptr().cast::<f32>(), dst.as_mut_ptr().cast::<f32>());
    let zeros = [S::f32s::splat(simd, 0.0); TILE_SIZE];
    let src_stride = src_layout.column_stride * LANES;
    let dst_stride = dst_layout.column_stride * LANES;
    for block in 0..count_blocks(channel_count) {
        for tile in 0..tile_count {
            for lane in (0..LANES.min(channel_count - block * LANES)).step_by(S::f32s::LEN) {
                let mut src =
                    src.wrapping_add(src_layout.get_offset(tile, block, 1) * LANES + lane);
                let mut columns = [zeros; TILE_SIZE];
                for x in 0..T::SRC_SIZE {
                    let mut column = zeros;
                    src = make_opaque(src);
                    for y in 0..T::SRC_SIZE {
                        let offset = src_layout.row_offsets[y] * LANES;
                        // SAFETY: the block's offset is at most `src_max`, which is in bounds.
                        column[y] = unsafe { load_vector(simd, src.add(offset)) };
                    }
                    columns[x] = T::apply::<S>(column);
                    src = src.wrapping_add(src_stride);
                }
                let group_offset = dst_layout.get_offset(tile, block, F::GROUP_SIZE);
                let dst = dst.wrapping_add(group_offset * LANES + lane);
                let index = (dst_layout.first_tile + tile) % F::GROUP_SIZE;
                for y in 0..T::DST_SIZE {
                    let mut row = zeros;
                    for x in 0..T::SRC_SIZE {
                        row[x] = columns[x][y];
                    }
                    let row = T::apply::<S>(row);
                    let dst = make_opaque(dst).wrapping_add(dst_layout.row_offsets[y] * LANES);
                    for x in 0..T::DST_SIZE {
                        // SAFETY: the group's offset is at most `dst_max`, which is in bounds.
                        unsafe { format.store(row[x], dst.cast_mut().add(x * dst_stride), index) };
                    }
                }
            }
        }
    }
}

/// Returns `pointer` through an optimization barrier. Without the barrier, the compiler spills one
/// pointer for each of the 72 blocks of a source and a destination tile and increments them all,
/// which takes as long as the arithmetic.
#[inline(always)]
fn make_opaque(pointer: *const f32) -> *const f32 {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let pointer = pointer.map_addr(|mut address| {
        // SAFETY: the assembly contains no instruction.
        unsafe {
            std::arch::asm!(
                "/* {} */",
                inout(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    });
    pointer
}
