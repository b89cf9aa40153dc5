//! Page-aligned allocations, backed by huge pages where possible.

use std::alloc::{Layout, handle_alloc_error};

use flcnn_compute::DeviceError;
use memmap2::MmapMut;

use crate::block::{ChannelBlock, count_blocks};

const HUGE_PAGE: usize = 2 << 20;

/// Allocates at least `bytes` zeroed bytes. Large allocations use huge pages, which avoid most TLB
/// misses.
pub fn allocate_pages(bytes: usize) -> Result<MmapMut, DeviceError> {
    let size = if bytes > HUGE_PAGE / 8 { bytes.next_multiple_of(HUGE_PAGE) } else { bytes.max(1) };
    let pages = MmapMut::map_anon(size).map_err(|_| DeviceError::OutOfMemory { bytes })?;
    #[cfg(target_os = "linux")]
    pages.advise(memmap2::Advice::HugePage).ok();
    Ok(pages)
}

/// Requests huge pages for `values`: immediately for resident pages, and on first write otherwise.
#[cfg(target_os = "linux")]
pub fn advise_huge_pages(values: &mut [f32]) {
    // From Linux's mman-common.h; `libc` defines it only for glibc. Kernels before 6.1 reject it.
    const MADV_COLLAPSE: i32 = 25;
    let std::ops::Range { start, end } = values.as_mut_ptr_range();
    let start = start.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
    let len = end.addr().saturating_sub(start.addr()) / HUGE_PAGE * HUGE_PAGE;
    for advice in [libc::MADV_HUGEPAGE, MADV_COLLAPSE].into_iter().filter(|_| len > 0) {
        // SAFETY: the address range is within `values`, and neither advice modifies memory.
        unsafe { libc::madvise(start.cast(), len, advice) };
    }
}

/// A buffer that grows to the largest size requested. A program reaches that size in its first
/// step, so later steps do not reallocate.
#[derive(Default)]
pub struct AlignedBuffer(Option<MmapMut>);

impl AlignedBuffer {
    /// Returns the whole allocation.
    pub fn blocks(&self) -> &[ChannelBlock] {
        self.0.as_ref().map_or(&[], |pages| bytemuck::cast_slice(pages))
    }

    /// Returns the first `len` blocks. Their contents are preserved unless the buffer has to grow.
    pub fn reserve_blocks(&mut self, len: usize) -> &mut [ChannelBlock] {
        if self.blocks().len() < len {
            self.0 = None;
            let layout = Layout::array::<ChannelBlock>(len).expect("the size fits in an isize");
            let pages = allocate_pages(layout.size());
            self.0 = Some(pages.unwrap_or_else(|_| handle_alloc_error(layout)));
        }
        self.0.as_mut().map_or(&mut [], |pages| &mut bytemuck::cast_slice_mut(pages)[..len])
    }

    /// Like [`Self::reserve_blocks`], but returns `len` scalars.
    pub fn reserve_f32(&mut self, len: usize) -> &mut [f32] {
        &mut self.reserve_blocks(count_blocks(len)).as_flattened_mut()[..len]
    }

    /// Returns consecutive slices of lengths `lens`, from the start of the buffer.
    pub fn reserve_slices<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [ChannelBlock]; N] {
        let mut remaining = self.reserve_blocks(lens.iter().sum());
        lens.map(|len| remaining.split_off_mut(..len).expect("the total length was reserved"))
    }
}
