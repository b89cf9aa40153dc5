//! Short vectors that are nearly equal for two copies of an image, so that a nearest-neighbour
//! search finds the candidate pairs for alignment.
//!
//! A descriptor samples a band-pass filtered window, in the orientation that its first moments
//! determine. That removes brightness, contrast, flips and quarter turns. Windows centred on the
//! strongest blobs move with the content, which removes cropping.

use std::array::from_fn;

use super::plane::{Plane, SIDE, Span, Symmetry, resample, standardize};

/// A descriptor is a grid of this side without its four corners.
const GRID_SIDE: usize = 6;
pub const DIMENSIONS: usize = GRID_SIDE * GRID_SIDE - 4;
/// The dot product of a descriptor with itself.
pub const UNIT_SIMILARITY: f32 = 200.0 * 200.0;

/// The radii of the two low-pass filters whose difference is the band-pass, in pixels.
const BAND_RADII: [f32; 2] = [3.5, 8.0];
const KEYPOINT_COUNT: usize = 5;
/// Keypoints are at least this many pixels from the border, where two crops differ.
const KEYPOINT_MARGIN: usize = 6;
/// The sides of the windows at a keypoint. Their ratio is in the middle of the supported zooms.
const WINDOW_SIDES: [f32; 2] = [0.47, 0.55];
pub const MAX_LOCAL_DESCRIPTORS: usize = KEYPOINT_COUNT * WINDOW_SIDES.len();
/// A window with a lower standard deviation, in gray levels, contains only noise.
const MIN_CONTRAST: f32 = 0.25;

/// The part of an image that a descriptor was sampled from.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Window {
    /// `[y, x]` and the side, in 255ths of the image's side.
    center: [u8; 2],
    side: u8,
    /// Transforms the image to the descriptor's orientation.
    pub symmetry: Symmetry,
}

impl Window {
    /// Returns the window's `[y, x]` spans in the image transformed by `symmetry`.
    pub fn to_spans(self) -> [Span; 2] {
        let center = self.symmetry.map_point(self.center.map(|value| f32::from(value) / 255.0));
        center.map(|center| Span::from_center(center, f32::from(self.side) / 255.0))
    }
}

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub values: [i8; DIMENSIONS],
    pub window: Window,
}

impl Descriptor {
    /// Describes the whole image. Returns `None` for a constant image.
    pub fn describe_image(plane: &Plane) -> Option<Self> {
        Self::from_window(plane, [0.5; 2], 1.0)
    }

    /// Describes the neighbourhoods of the image's strongest blobs.
    pub fn describe_keypoints(plane: &Plane) -> impl Iterator<Item = Self> + use<> {
        let [fine, coarse] =
            BAND_RADII.map(|radius| resample::<SIDE>(plane, [Span::FULL; 2], radius));
        let band: Plane = from_fn(|y| from_fn(|x| fine[y][x] - coarse[y][x]));
        find_keypoints(&band).into_iter().flat_map(move |center| {
            WINDOW_SIDES.map(|side| Self::from_window(&band, center, side)).into_iter().flatten()
        })
    }

    fn from_window(plane: &Plane, center: [f32; 2], side: f32) -> Option<Self> {
        let spans = center.map(|center| Span::from_center(center, side));
        let grid = resample::<GRID_SIDE>(plane, spans, 0.75);
        let symmetry = find_canonical_symmetry(&grid);
        let grid = symmetry.apply(&grid);
        let is_border = |index: usize| index == 0 || index == GRID_SIDE - 1;
        let mut cells = (0..GRID_SIDE * GRID_SIDE)
            .filter(|cell| !(is_border(cell / GRID_SIDE) && is_border(cell % GRID_SIDE)));
        let mut values: [f32; DIMENSIONS] =
            from_fn(|_| cells.next().map_or(0.0, |cell| grid.as_flattened()[cell]));
        let quantize = |fraction: f32| (255.0 * fraction + 0.5) as u8;
        (standardize(&mut values) >= MIN_CONTRAST).then(|| Self {
            values: values.map(|value| (value * UNIT_SIMILARITY.sqrt()) as i8),
            window: Window { center: center.map(quantize), side: quantize(side), symmetry },
        })
    }
}

/// Returns the symmetry after which both first moments are positive, and the vertical one is the
/// larger.
fn find_canonical_symmetry(grid: &Plane<GRID_SIDE>) -> Symmetry {
    let middle = (GRID_SIDE - 1) as f32 / 2.0;
    let mut moments = [0.0; 2];
    for (y, row) in grid.iter().enumerate() {
        for (x, value) in row.iter().enumerate() {
            moments[0] += (y as f32 - middle) * value;
            moments[1] += (x as f32 - middle) * value;
        }
    }
    Symmetry {
        flips: moments.map(|moment| moment < 0.0),
        is_transposed: moments[1].abs() > moments[0].abs(),
    }
}

/// Returns the `[y, x]` positions of the strongest local extrema of `band`, in fractions of the
/// side.
fn find_keypoints(band: &Plane) -> Vec<[f32; 2]> {
    let interior = KEYPOINT_MARGIN..SIDE - KEYPOINT_MARGIN;
    let mut extrema = Vec::new();
    for y in interior.clone() {
        for x in interior.clone() {
            let value = band[y][x];
            let is_weaker = |other: &f32| (value - other) * value >= 0.0;
            if band[y - 1..=y + 1].iter().all(|row| row[x - 1..=x + 1].iter().all(is_weaker)) {
                extrema.push((value.abs(), y, x));
            }
        }
    }
    extrema.sort_by(|left, right| right.0.total_cmp(&left.0));
    // The vertex of the parabola through three neighbouring pixels.
    let refine = |index: usize, [before, peak, after]: [f32; 3]| {
        let offset = 0.5 * (before - after) / (before - 2.0 * peak + after);
        (index as f32 + 0.5 + if offset.is_finite() { offset } else { 0.0 }) / SIDE as f32
    };
    let positions = extrema.into_iter().take(KEYPOINT_COUNT).map(|(_, y, x)| {
        [
            refine(y, from_fn(|row| band[y + row - 1][x])),
            refine(x, from_fn(|column| band[y][x + column - 1])),
        ]
    });
    positions.collect()
}
