//! Small square grayscale images in f32: resampling, flips and correlation.

use std::array::from_fn;

use flcnn_image::Thumbnail;

/// The side length of a thumbnail, in pixels.
pub const SIDE: usize = Thumbnail::SIDE;

pub type Plane<const N: usize = SIDE> = [[f32; N]; N];

/// An interval along one axis, in fractions of the side.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: f32,
    pub length: f32,
}

impl Span {
    pub const FULL: Self = Self { start: 0.0, length: 1.0 };

    pub fn from_center(center: f32, length: f32) -> Self {
        Self { start: center - 0.5 * length, length }
    }
}

/// One of the eight symmetries of a square. The flips apply before the transposition.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symmetry {
    /// Whether the row index and the column index are reversed.
    pub flips: [bool; 2],
    pub is_transposed: bool,
}

impl Symmetry {
    pub fn apply<const N: usize>(self, plane: &Plane<N>) -> Plane<N> {
        let mut flipped = *plane;
        if self.flips[0] {
            flipped.reverse();
        }
        if self.flips[1] {
            flipped.iter_mut().for_each(|row| row.reverse());
        }
        if self.is_transposed { transpose(&flipped) } else { flipped }
    }

    /// Maps a `[y, x]` position, in fractions of the side.
    pub fn map_point(self, point: [f32; 2]) -> [f32; 2] {
        let [y, x] = from_fn(|axis| if self.flips[axis] { 1.0 - point[axis] } else { point[axis] });
        if self.is_transposed { [x, y] } else { [y, x] }
    }
}

fn transpose<const N: usize>(plane: &Plane<N>) -> Plane<N> {
    from_fn(|column| from_fn(|row| plane[row][column]))
}

/// Samples the `[y, x]` spans of `plane` on an N×N grid. The low-pass filter has a `radius` in grid
/// cells, so two images of one scene at different scales get the same blur.
pub fn resample<const N: usize>(plane: &Plane, [y, x]: [Span; 2], radius: f32) -> Plane<N> {
    let mut columns = [[0.0; N]; SIDE];
    let mut grid = [[0.0; N]; N];
    resample_transposed(plane, y, radius, &mut columns);
    resample_transposed(&columns, x, radius, &mut grid);
    grid
}

/// Resamples `span` of the rows with a biweight filter, and writes the N results as columns.
#[inline(always)]
fn resample_transposed<const N: usize, const WIDTH: usize>(
    rows: &[[f32; WIDTH]; SIDE],
    span: Span,
    radius: f32,
    output: &mut [[f32; N]; WIDTH],
) {
    let step = span.length * SIDE as f32 / N as f32;
    let radius = (radius * step).max(1.0);
    let inverse_radius = radius.recip();
    // A fixed count keeps the loop's branch predictable. Taps outside the radius have zero weight.
    let tap_count = (2.0 * radius) as usize + 1;
    let mut center = span.start * SIDE as f32 + 0.5 * step - 0.5;
    for index in 0..N {
        let clamped = center.clamp(0.0, (SIDE - 1) as f32);
        let first = usize::from((clamped - radius + 1.0) as u8).min(SIDE - tap_count);
        let mut distance = (f32::from(first as u8) - clamped) * inverse_radius;
        let mut sums = [0.0; WIDTH];
        let mut total_weight = 0.0;
        for row in &rows[first..first + tap_count] {
            let weight = (1.0 - distance * distance).max(0.0).powi(2);
            total_weight += weight;
            distance += inverse_radius;
            for column in 0..WIDTH {
                sums[column] += weight * row[column];
            }
        }
        let scale = total_weight.recip();
        output.iter_mut().zip(&sums).for_each(|(column, sum)| column[index] = sum * scale);
        center += step;
    }
}

/// The length of both slices must be a multiple of 8. Eight partial sums let the loop vectorize.
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (left, right) in left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0) {
        sums = from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.iter().sum()
}

/// Gives `values` zero mean and unit norm, so that the dot product of two is their correlation.
/// Returns their original standard deviation.
pub fn standardize(values: &mut [f32]) -> f32 {
    let count = values.len() as f32;
    let mean = dot(values, &[1.0; SIDE * SIDE]) / count;
    values.iter_mut().for_each(|value| *value -= mean);
    let norm = dot(values, values).sqrt();
    let scale = norm.max(1e-3).recip();
    values.iter_mut().for_each(|value| *value *= scale);
    norm / count.sqrt()
}
