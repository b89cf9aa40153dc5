//! Row-major matrices, and the packing of their submatrices into GEMM operand layouts.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use crate::block::{BlockFormat, ChannelBlock, LANES, ZERO_BLOCK};
use crate::parallel::ParallelContext;
use crate::simd::{gather_blocks, load_padded, pack_bf16, transpose_tile};

/// A view of a row-major matrix, optionally transposed.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(super) values: &'a [f32],
    /// The length of a row in memory.
    row_len: usize,
    pub(super) is_transposed: bool,
}

/// The row range and the column range of a submatrix.
pub(super) type Region = [Range<usize>; 2];

/// Which adjacent elements are packed into one word as bf16. An odd element is paired with zero.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pairing {
    None,
    Rows,
    Columns,
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], column_count: usize) -> Self {
        Self { values, row_len: column_count, is_transposed: false }
    }

    pub fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Returns the row count and the column count.
    pub(super) fn dimensions(self) -> [usize; 2] {
        let height = self.values.len() / self.row_len;
        if self.is_transposed { [self.row_len, height] } else { [height, self.row_len] }
    }

    /// Appends the address of each cache line of a submatrix to `out`.
    pub(super) fn append_addresses(self, [rows, columns]: Region, out: &mut Vec<*const f32>) {
        let (rows, columns) = if self.is_transposed { (columns, rows) } else { (rows, columns) };
        rows.for_each(|row| {
            out.extend(iter_cache_lines(&self.values[row * self.row_len..][columns.clone()]))
        });
    }

    /// Packs a submatrix so that block j of its row i is `out[j * block_stride + i]`.
    pub(super) fn pack_region(
        self,
        level: Level,
        [rows, columns]: Region,
        pairing: Pairing,
        (out, block_stride): (&mut [ChannelBlock], usize),
    ) {
        let (rows, columns, pairing) = match (self.is_transposed, pairing) {
            (false, _) => (rows, columns, pairing),
            (true, Pairing::None) => (columns, rows, pairing),
            (true, Pairing::Rows) => (columns, rows, Pairing::Columns),
            (true, Pairing::Columns) => (columns, rows, Pairing::Rows),
        };
        let submatrix = Submatrix { matrix: self, rows, columns };
        dispatch!(level, simd => match pairing {
            Pairing::None => submatrix.pack(simd, Pairing::None, out, block_stride),
            Pairing::Rows => submatrix.pack(simd, Pairing::Rows, out, block_stride),
            Pairing::Columns => submatrix.pack(simd, Pairing::Columns, out, block_stride),
        });
    }

    /// Copies the matrix to `out` in row-major order.
    pub fn copy_to(self, context: &ParallelContext, out: &mut [f32]) {
        const CHUNK_COLUMNS: usize = 32 * LANES;
        let [_, width] = self.dimensions();
        context.for_each_chunk(out, LANES * width, |index, out| {
            let rows = index * LANES..index * LANES + out.len() / width;
            let mut packed = [ZERO_BLOCK; CHUNK_COLUMNS];
            for start in (0..width).step_by(CHUNK_COLUMNS) {
                let columns = start..width.min(start + CHUNK_COLUMNS);
                let region = [rows.clone(), columns.clone()];
                self.pack_region(context.isa.level(), region, Pairing::None, (&mut packed, LANES));
                for (row, out) in out.chunks_mut(width).enumerate() {
                    gather_blocks(&packed[row..], LANES, &mut out[columns.clone()]);
                }
            }
        });
    }
}

/// A region of `matrix`. The ranges refer to memory order, before any transposition.
struct Submatrix<'a> {
    matrix: Matrix<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Submatrix<'_> {
    #[inline(always)]
    fn pack<S: Simd>(&self, simd: S, pairing: Pairing, out: &mut [ChannelBlock], stride: usize) {
        let height = self.rows.len().div_ceil(1 + usize::from(pairing == Pairing::Rows));
        let width = self.columns.len().div_ceil(1 + usize::from(pairing == Pairing::Columns));
        if !self.matrix.is_transposed {
            for row in 0..height {
                let source = self.get_source_rows(pairing, row);
                for block in 0..width.div_ceil(LANES) {
                    out[block * stride + row].store(load_words(simd, pairing, source, block));
                }
            }
            return;
        }
        for (top, out) in (0..height).step_by(LANES).zip(out.chunks_mut(stride)) {
            let sources: [_; LANES] =
                std::array::from_fn(|row| self.get_source_rows(pairing, top + row));
            for (block, out) in out[..width].chunks_mut(LANES).enumerate() {
                let mut tile = [ZERO_BLOCK.load(simd); LANES];
                for row in 0..LANES {
                    tile[row] = load_words(simd, pairing, sources[row], block);
                }
                for (out, column) in out.iter_mut().zip(transpose_tile(tile)) {
                    out.store(column);
                }
            }
        }
    }

    /// Returns the one or two rows that form packed row `row`. Rows past the region are empty.
    #[inline(always)]
    fn get_source_rows(&self, pairing: Pairing, row: usize) -> [&[f32]; 2] {
        let Matrix { values, row_len, .. } = self.matrix;
        let get = |row: usize| match row < self.rows.len() {
            true => &values[(self.rows.start + row) * row_len..][self.columns.clone()],
            false => &[],
        };
        if pairing == Pairing::Rows { [get(2 * row), get(2 * row + 1)] } else { [get(row), &[]] }
    }
}

/// Loads block `block` of the packed row whose source rows are `even` and `odd`.
#[inline(always)]
fn load_words<S: Simd>(
    simd: S,
    pairing: Pairing,
    [even, odd]: [&[f32]; 2],
    block: usize,
) -> f32x16<S> {
    match pairing {
        Pairing::None => load_padded(simd, even, block),
        Pairing::Rows => pack_bf16(load_padded(simd, even, block), load_padded(simd, odd, block)),
        Pairing::Columns => {
            let low = load_padded(simd, even, 2 * block);
            let high = load_padded(simd, even, 2 * block + 1);
            pack_bf16(low.unzip_low(high), low.unzip_high(high))
        }
    }
}

/// Returns one address per cache line of `values`.
pub(super) fn iter_cache_lines(values: &[f32]) -> impl Iterator<Item = *const f32> {
    (0..values.len().div_ceil(LANES)).map(|index| values.as_ptr().wrapping_add(index * LANES))
}
