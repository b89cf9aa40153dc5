//! Offset tables for indirect GEMM operands. They are sorted, so checking the last offset checks
//! the bounds of all.

use std::ops::Deref;

use crate::block::LANES;

#[derive(Default)]
pub struct OffsetTable(Vec<usize>);

impl OffsetTable {
    /// Returns the `count` offsets 0, `stride`, 2·`stride`, ...
    pub fn strided(count: usize, stride: usize) -> Self {
        (0..count).map(|index| index * stride).collect()
    }

    /// Returns the scalar offsets of `count` channels whose blocks are `block_stride` blocks apart.
    pub fn blocked(count: usize, block_stride: usize) -> Self {
        (0..count).map(|channel| channel / LANES * block_stride * LANES + channel % LANES).collect()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Appends `count` offsets that begin at `start` and are `stride` apart.
    pub fn push_strided(&mut self, start: usize, count: usize, stride: usize) {
        assert!(self.view().max() <= start);
        self.0.extend((0..count).map(|index| start + index * stride));
    }

    pub fn view(&self) -> Offsets<'_> {
        Offsets(&self.0)
    }

    pub fn prefix(&self, count: usize) -> Offsets<'_> {
        Offsets(&self.0[..count])
    }
}

impl Extend<usize> for OffsetTable {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, offsets: I) {
        self.0.extend(offsets);
        assert!(self.0.is_sorted());
    }
}

impl FromIterator<usize> for OffsetTable {
    fn from_iter<I: IntoIterator<Item = usize>>(offsets: I) -> Self {
        let mut table = Self::default();
        table.extend(offsets);
        table
    }
}

/// A borrowed prefix of an [`OffsetTable`].
#[derive(Clone, Copy)]
pub struct Offsets<'a>(&'a [usize]);

impl Offsets<'_> {
    /// Returns the largest offset, or 0 if there are no offsets.
    pub fn max(self) -> usize {
        self.0.last().copied().unwrap_or(0)
    }
}

impl Deref for Offsets<'_> {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        self.0
    }
}
