//! The per-image measurements from which the preprocessing of a dataset is inferred.

use serde::{Deserialize, Serialize};

use crate::band_scaling::compute_details;
use crate::raster::{BandLayout, NominalRange, Raster, Samples};
use crate::resize::resize_plane;

/// A foreground is invisible if its mean distance from the background is below this 8-bit level.
const MIN_VISIBLE_CONTRAST: u64 = 32;
const MAX_STEP_SAMPLE_COUNT: usize = 1024;

/// The color that transparent images are composited on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Background {
    /// The default.
    White,
    /// For images with a white foreground.
    Black,
}

/// The measurements of one image. The image cache stores the fields by position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ImageStatistics {
    /// The number of channels without alpha.
    pub(crate) band_count: usize,
    /// Whether the image is RGB, and has a pixel that is not gray.
    pub(crate) has_color: bool,
    /// Whether the image is an array whose fourth band is constant, at the value of opaque alpha.
    pub(crate) is_opaque_rgba: bool,
    /// If the image is partly transparent, the background on which its foreground is invisible.
    pub(crate) invisible_on: Option<Background>,
    /// `None` for an 8-bit image.
    pub(crate) nominal_range: Option<NominalRange>,
    /// Empty for an 8-bit image.
    pub(crate) bands: Vec<BandStatistics>,
    /// Why the preprocessing that produced these statistics cannot convert the image.
    pub(crate) rejection: Option<String>,
}

/// The measurements of one band with more than 8 bits. A value that does not exist is infinite.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BandStatistics {
    /// The two smallest distinct values, in ascending order. The first may mark missing data.
    pub lowest: [f32; 2],
    /// The two largest distinct values, in descending order.
    pub highest: [f32; 2],
    /// The smallest nonzero difference within a sample of the values.
    pub min_step: f32,
    /// The median magnitude of the nonzero differences from the local mean, after resizing.
    pub median_detail: f32,
}

impl BandStatistics {
    fn measure(plane: Vec<f32>, input_size: [usize; 2], size: [usize; 2]) -> Self {
        let find_smallest = |sign: f32| {
            let values = plane.iter().filter(|value| value.is_finite()).map(|value| sign * value);
            let smallest = values.fold([f32::INFINITY; 2], |[first, second], value| {
                if value == first {
                    [first, second]
                } else {
                    [first.min(value), second.min(first.max(value))]
                }
            });
            smallest.map(|value| sign * value)
        };
        let [lowest, highest] = [1.0, -1.0].map(find_smallest);
        let stride = plane.len().div_ceil(MAX_STEP_SAMPLE_COUNT) | 1;
        let mut sample = Vec::from_iter(plane.iter().copied().step_by(stride));
        sample.sort_unstable_by(f32::total_cmp);
        let steps = sample.windows(2).map(|pair| pair[1] - pair[0]);
        let min_step = steps.filter(|&step| step > 0.0).fold(f32::INFINITY, f32::min);

        let resized = resize_plane(plane, input_size, size);
        // Resizing leaves rounding errors in constant regions.
        let is_nonzero = |&(detail, value): &(f32, &f32)| detail > 2.0 * f32::EPSILON * value.abs();
        let details = compute_details(&resized, size).into_iter().map(f32::abs).zip(&resized);
        let mut details = Vec::from_iter(details.filter(is_nonzero).map(|(detail, _)| detail));
        let median_detail = match details.len() {
            0 => f32::INFINITY,
            count => *details.select_nth_unstable_by(count / 2, f32::total_cmp).1,
        };
        Self { lowest, highest, min_step, median_detail }
    }
}

impl ImageStatistics {
    /// Measures the bands of `raster`, which is resized to `size`. The fields that need 8-bit pixels
    /// are set later.
    pub(crate) fn measure(raster: &Raster, size: [usize; 2]) -> Self {
        let band_count = raster.band_count();
        let is_opaque_rgba = raster.layout == BandLayout::BandsOrAlpha
            && band_count == 4
            && raster.extract_plane(3).iter().all(|&value| value == raster.get_opaque_level());
        let Samples::F32(values, nominal_range) = &raster.samples else {
            return Self { band_count, is_opaque_rgba, ..Self::default() };
        };
        let input_size = [raster.shape.height, raster.shape.width];
        let measure_band =
            |band| BandStatistics::measure(raster.extract_plane(band), input_size, size);
        let has_color =
            |pixel: &[f32]| (pixel[0] - pixel[1]).abs() + (pixel[1] - pixel[2]).abs() > 0.0;
        Self {
            band_count,
            is_opaque_rgba,
            has_color: (band_count == 3 || is_opaque_rgba)
                && values.chunks(raster.shape.channels).any(has_color),
            nominal_range: Some(*nominal_range),
            bands: (0..band_count).map(measure_band).collect(),
            ..Self::default()
        }
    }

    /// Fails if the image was incompatible with the preprocessing, so that its pixels are invalid.
    pub fn validate(&self) -> Result<(), String> {
        self.rejection.clone().map_or(Ok(()), Err)
    }

    /// Sets `invisible_on` from 8-bit `pixels` whose last channel is alpha.
    pub(crate) fn measure_foreground_contrast(&mut self, pixels: &[u8], channel_count: usize) {
        let [mut alpha_sum, mut white_distance, mut black_distance] = [0; 3];
        for pixel in pixels.chunks_exact(channel_count) {
            // For a gray pixel, all three indices are 0.
            let [red, green, blue] =
                [0, channel_count / 2 - 1, channel_count - 2].map(|i| pixel[i]);
            let alpha = u64::from(pixel[channel_count - 1]);
            alpha_sum += alpha;
            white_distance += alpha * u64::from(255 - red.min(green).min(blue));
            black_distance += alpha * u64::from(red.max(green).max(blue));
        }
        let is_opaque = alpha_sum == 255 * (pixels.len() / channel_count) as u64;
        self.invisible_on =
            [(Background::White, white_distance), (Background::Black, black_distance)]
                .into_iter()
                .find(|&(_, distance)| !is_opaque && distance < MIN_VISIBLE_CONTRAST * alpha_sum)
                .map(|(background, _)| background);
    }
}
