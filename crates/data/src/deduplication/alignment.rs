//! Measures the distance between two thumbnails by aligning them and correlating their detail.

use std::array::from_fn;

use super::descriptor::Window;
use super::plane::{Plane, Span, dot, resample, standardize};

/// The sides of the grids that are aligned and compared, and the radii of their filters in cells.
const COARSE_SIDE: usize = 16;
const COARSE_RADIUS: f32 = 1.6;
const FINE_SIDE: usize = 24;
const FINE_RADIUS: f32 = 1.8;
/// After each Gauss-Newton step, a pair whose correlation is below this is rejected.
const MIN_CORRELATIONS: [f32; 4] = [0.5, 0.75, 0.8, 0.8];
/// Two crops to 80% from opposite corners have three quarters of each side in common.
const MIN_OVERLAP: f32 = 0.72;
/// The comparison excludes this fraction at each end of the overlap, where filters are truncated.
const INSET: f32 = 0.04;

const WHITE: f32 = 255.0;
/// Within this many gray levels of white, the weight of a cell falls to the minimum.
const HIGHLIGHT_RANGE: f32 = 30.0;
const MIN_HIGHLIGHT_WEIGHT: f32 = 0.2;

/// Maps a position along one axis of the first image to the second.
#[derive(Clone, Copy)]
struct AxisMap {
    scale: f32,
    offset: f32,
}

impl AxisMap {
    fn from_spans(first: Span, second: Span) -> Self {
        let scale = second.length / first.length;
        Self { scale, offset: second.start - scale * first.start }
    }

    /// Returns the span that both images contain, in the coordinates of each.
    fn find_overlap(self) -> [Span; 2] {
        let start = (-self.offset / self.scale).max(0.0);
        let length = ((1.0 - self.offset) / self.scale).min(1.0) - start;
        let first = Span::from_center(start + 0.5 * length, length * (1.0 - 2.0 * INSET));
        let second = Span {
            start: self.scale * first.start + self.offset,
            length: self.scale * first.length,
        };
        [first, second]
    }
}

/// Samples the overlap in both planes, or returns `None` if it is below `min_overlap` of a side.
fn sample_overlap<const N: usize>(
    planes: &[Plane; 2],
    maps: [AxisMap; 2],
    radius: f32,
    min_overlap: f32,
) -> Option<[Plane<N>; 2]> {
    let [y, x] = maps.map(AxisMap::find_overlap);
    let is_large = y.iter().chain(&x).all(|span| span.length >= min_overlap * (1.0 - 2.0 * INSET));
    is_large.then(|| from_fn(|image| resample(&planes[image], [y[image], x[image]], radius)))
}

/// Aligns two images, starting from a pair of matching `windows`, and returns one minus the
/// correlation of their detail. Returns `None` if no alignment makes them similar.
pub fn measure_distance(planes: [&Plane; 2], windows: [Window; 2]) -> Option<f32> {
    let planes: [Plane; 2] = from_fn(|image| windows[image].symmetry.apply(planes[image]));
    let [first, second] = windows.map(Window::to_spans);
    let mut maps = from_fn(|axis| AxisMap::from_spans(first[axis], second[axis]));
    for min_correlation in MIN_CORRELATIONS {
        let mut grids =
            sample_overlap::<COARSE_SIDE>(&planes, maps, COARSE_RADIUS, 0.9 * MIN_OVERLAP)?;
        grids.iter_mut().for_each(|grid| _ = standardize(grid.as_flattened_mut()));
        if dot(grids[0].as_flattened(), grids[1].as_flattened()) < min_correlation {
            return None;
        }
        let step = solve_step(&grids);
        maps = from_fn(|axis| {
            let [first, second] = maps[axis].find_overlap();
            let [shift, stretch] = [step[2 * axis], step[2 * axis + 1]];
            let center = second.start + second.length * (0.5 + shift);
            AxisMap::from_spans(first, Span::from_center(center, second.length * (1.0 + stretch)))
        });
        if step.iter().all(|change| change.abs() < 0.002) {
            break;
        }
    }
    let grids = sample_overlap::<FINE_SIDE>(&planes, maps, FINE_RADIUS, MIN_OVERLAP)?;
    let mut details = grids.each_ref().map(extract_detail);
    // Brightening clips highlights, and erases their detail from one of the two images.
    let levels = grids[0].as_flattened().iter().zip(grids[1].as_flattened());
    for (cell, (&first, &second)) in levels.enumerate() {
        let weight =
            ((WHITE - first.max(second)) / HIGHLIGHT_RANGE).clamp(MIN_HIGHLIGHT_WEIGHT, 1.0);
        details
            .as_flattened_mut()
            .iter_mut()
            .for_each(|plane| plane.as_flattened_mut()[cell] *= weight);
    }
    let [first, second] = details.each_ref().map(|detail| detail.as_flattened().as_flattened());
    let norms = (dot(first, first) * dot(second, second)).sqrt();
    (norms > 0.0).then(|| 1.0 - dot(first, second) / norms)
}

/// Returns the central differences along y and x, which are zero on the border.
fn compute_gradients<const N: usize>(grid: &Plane<N>) -> [Plane<N>; 2] {
    let mut gradients = [[[0.0; N]; N]; 2];
    for y in 1..N - 1 {
        for x in 1..N - 1 {
            gradients[0][y][x] = 0.5 * (grid[y + 1][x] - grid[y - 1][x]);
            gradients[1][y][x] = 0.5 * (grid[y][x + 1] - grid[y][x - 1]);
        }
    }
    gradients
}

/// Returns one Gauss-Newton step: the shift and the stretch along y, then along x, that move the
/// second grid onto the first, in fractions of the grid's side.
fn solve_step([first, second]: &[Plane<COARSE_SIDE>; 2]) -> [f32; 4] {
    const SIDE: f32 = COARSE_SIDE as f32;
    let residual: Plane<COARSE_SIDE> = from_fn(|y| from_fn(|x| first[y][x] - second[y][x]));
    let mean: Plane<COARSE_SIDE> =
        from_fn(|y| from_fn(|x| 0.5 * SIDE * (first[y][x] + second[y][x])));
    let [along_y, along_x] = compute_gradients(&mean);
    let positions: [f32; COARSE_SIDE] = from_fn(|index| (index as f32 + 0.5) / SIDE - 0.5);
    let jacobian = [
        along_y,
        from_fn(|y| from_fn(|x| along_y[y][x] * positions[y])),
        along_x,
        from_fn(|y| from_fn(|x| along_x[y][x] * positions[x])),
    ];
    let jacobian = jacobian.each_ref().map(|column| column.as_flattened());
    let normal_matrix = jacobian.map(|row| jacobian.map(|column| dot(row, column)));
    let right_side = jacobian.map(|row| dot(row, residual.as_flattened()));
    // Gauss-Seidel, damped so that an axis without any gradient gets a zero step.
    let mut step = [0.0; 4];
    for index in (0..4).cycle().take(32) {
        let predicted: f32 =
            normal_matrix[index].iter().zip(step).map(|(weight, value)| weight * value).sum();
        step[index] += (right_side[index] - predicted) / (normal_matrix[index][index] + 0.01);
    }
    step
}

/// Returns the second differences along y and x. Each is divided by its magnitude plus a floor, so
/// that faint texture weighs nearly as much as the contour, which similar objects have in common.
fn extract_detail(grid: &Plane<FINE_SIDE>) -> [Plane<FINE_SIDE>; 2] {
    let mut detail = [[[0.0; FINE_SIDE]; FINE_SIDE]; 2];
    for y in 1..FINE_SIDE - 1 {
        for x in 1..FINE_SIDE - 1 {
            detail[0][y][x] = grid[y + 1][x] + grid[y - 1][x] - 2.0 * grid[y][x];
            detail[1][y][x] = grid[y][x + 1] + grid[y][x - 1] - 2.0 * grid[y][x];
        }
    }
    let values = detail.as_flattened().as_flattened();
    let mean_square = dot(values, values) / (FINE_SIDE * FINE_SIDE) as f32;
    let floor = (0.1 * mean_square).max(1.0);
    let [along_y, along_x] = detail.each_mut().map(|plane| plane.as_flattened_mut());
    for (y, x) in along_y.iter_mut().zip(along_x) {
        let scale = (*y * *y + *x * *x + floor).sqrt().recip();
        *y *= scale;
        *x *= scale;
    }
    detail
}
