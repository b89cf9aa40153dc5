//! Computes the thumbnails of a split, and compares two thumbnails without aligning them.

use std::sync::Arc;

use flcnn_compute::Shape;
use flcnn_image::{DataError, Preprocessing, Thumbnail};
use rayon::prelude::*;

use super::plane::{Plane, SIDE, Span, dot, resample, standardize};
use crate::split::{Example, Split};

/// Copies of photos at 40% of their size and JPEG quality 40 correlate above this.
const SAME_VIEW_CORRELATION: f32 = 0.997;
/// Most consecutive video frames correlate above this, and few other images of the same class.
const NEXT_FRAME_CORRELATION: f32 = 0.75;
/// The largest difference between the mean tints of two copies of one view, in gray levels.
const MAX_TINT_DIFFERENCE: u8 = 12;
/// The side length at which views are correlated.
const VIEW_SIDE: usize = 12;

#[inline(always)]
pub fn convert_to_plane(thumbnail: &Thumbnail) -> Plane {
    let mut plane = [[0.0; SIDE]; SIDE];
    let values = plane.as_flattened_mut().iter_mut().zip(thumbnail.pixels.as_flattened());
    values.for_each(|(value, &pixel)| *value = f32::from(pixel));
    plane
}

/// Returns whether two images differ only in resolution, compression or brightness.
pub fn is_same_view(first: &Thumbnail, second: &Thumbnail) -> bool {
    are_correlated([first, second], SAME_VIEW_CORRELATION, MAX_TINT_DIFFERENCE)
}

pub fn could_be_consecutive_frames(first: &Thumbnail, second: &Thumbnail) -> bool {
    are_correlated([first, second], NEXT_FRAME_CORRELATION, 2 * MAX_TINT_DIFFERENCE)
}

fn are_correlated(pair: [&Thumbnail; 2], min_correlation: f32, max_tint_difference: u8) -> bool {
    let mut tints = pair[0].tint.iter().zip(pair[1].tint);
    if tints.any(|(first, second)| first.abs_diff(second) > max_tint_difference) {
        return false;
    }
    let [first, second] = pair.map(|thumbnail| {
        let mut view = resample::<VIEW_SIDE>(&convert_to_plane(thumbnail), [Span::FULL; 2], 0.8);
        // A constant image would correlate only through its rounding errors.
        (standardize(view.as_flattened_mut()) >= 1.0).then_some(view)
    });
    first.zip(second).is_some_and(|(first, second)| {
        dot(first.as_flattened(), second.as_flattened()) >= min_correlation
    })
}

/// Returns the thumbnail of each example of `split`, computing each at most once per dataset. All
/// ranks must call this.
pub fn load_thumbnails(split: &Split) -> Result<Vec<Arc<Thumbnail>>, DataError> {
    let get_cell = |example: Example| &split.store.thumbnails[example.image_index as usize];
    let missing = split.filter(|example| get_cell(example).get().is_none());
    let shape = Shape { height: SIDE, width: SIDE, ..split.shape() };
    let mut local_thumbnails = Vec::new();
    missing.for_each_local_chunk(|pixels| {
        let resized = Preprocessing::new(shape).resize_each(pixels, split.shape());
        let images = resized.par_chunks(shape.value_count());
        local_thumbnails.par_extend(images.map(|image| Box::new(Thumbnail::from_pixels(image))));
    })?;
    let thumbnails = missing.all_gather(local_thumbnails);
    for (&example, thumbnail) in missing.members().iter().zip(thumbnails) {
        get_cell(example).get_or_init(|| thumbnail.into());
    }
    let cells = split.members().iter().map(|&example| get_cell(example));
    Ok(cells.map(|cell| cell.get().expect("every thumbnail is computed").clone()).collect())
}
