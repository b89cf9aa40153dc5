//! The single allocation that holds all activation buffers of a program.

use flcnn_compute::{
    ActivationBuffer, ArenaLayout, DeviceError, HOST_CHANNEL_ALIGNMENT, Precision, Program, Shape,
};
use memmap2::MmapMut;

use crate::block::{BlockSlice, BlockSliceMut, LANES};
use crate::memory::allocate_pages;

const _: () = assert!(HOST_CHANNEL_ALIGNMENT == LANES);

pub struct Arena {
    bytes: MmapMut,
    layout: ArenaLayout,
    precision: Precision,
}

/// Returns whether a buffer is stored as bf16, consistently with [`Program::plan_host_arena`].
/// One-pixel buffers hold logits and dense features, which are small and sensitive to rounding.
fn is_bf16(shape: Shape, precision: Precision) -> bool {
    precision == Precision::Auto && shape.pixel_count() > 1
}

impl Arena {
    pub fn new(program: &Program, precision: Precision) -> Result<Self, DeviceError> {
        let layout = program.plan_host_arena(Self::get_bytes_per_value(precision));
        Ok(Self { bytes: allocate_pages(layout.total_bytes())?, layout, precision })
    }

    /// Returns the size of one value in a buffer of more than one pixel.
    pub fn get_bytes_per_value(precision: Precision) -> usize {
        if precision == Precision::Auto { 2 } else { 4 }
    }

    /// Borrows all buffers for reading.
    pub fn view(&self) -> ArenaView<'_> {
        let Self { bytes, layout, precision } = self;
        let suffix_start = bytes.len();
        ArenaView { prefix: bytes, suffix: &[], suffix_start, layout, precision: *precision }
    }

    /// Borrows `buffer` for writing, and all other buffers for reading.
    pub fn split_mut(&mut self, buffer: ActivationBuffer) -> (BlockSliceMut<'_>, ArenaView<'_>) {
        let Self { ref mut bytes, ref layout, precision } = *self;
        let range = &layout.ranges[buffer.index];
        let (prefix, remaining) = bytes.split_at_mut(range.start);
        let (bytes, suffix) = remaining.split_at_mut(range.len());
        let blocks = match is_bf16(buffer.shape, precision) {
            true => BlockSliceMut::Bf16(bytemuck::cast_slice_mut(bytes)),
            false => BlockSliceMut::F32(bytemuck::cast_slice_mut(bytes)),
        };
        (blocks, ArenaView { prefix, suffix, suffix_start: range.end, layout, precision })
    }
}

/// Read access to the bytes before and after the buffer that is being written.
#[derive(Clone, Copy)]
pub struct ArenaView<'a> {
    prefix: &'a [u8],
    suffix: &'a [u8],
    suffix_start: usize,
    layout: &'a ArenaLayout,
    precision: Precision,
}

impl<'a> ArenaView<'a> {
    pub fn get_blocks(self, buffer: ActivationBuffer) -> BlockSlice<'a> {
        let range = self.layout.ranges[buffer.index].clone();
        let bytes = match range.start.checked_sub(self.suffix_start) {
            Some(start) => &self.suffix[start..start + range.len()],
            None => &self.prefix[range],
        };
        match is_bf16(buffer.shape, self.precision) {
            true => BlockSlice::Bf16(bytemuck::cast_slice(bytes)),
            false => BlockSlice::F32(bytemuck::cast_slice(bytes)),
        }
    }
}
