//! The scaling of bands with more than 8 bits to a network's 8-bit channels.

use serde::{Deserialize, Serialize};

use crate::raster::{Raster, Samples, interleave_planes};
use crate::resize::resize_plane;

/// The side of the window whose mean is subtracted for a detail channel.
pub const DETAIL_WINDOW_SIZE: usize = 5;

/// The value range of each band, from the training images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BandScaling {
    /// For each band, the values that map to 0 and to 255. Values outside are clipped; NaN maps to 0.
    pub limits: Vec<[f32; 2]>,
    /// If not empty, each band is followed by a detail channel, which keeps weak signal that 8 bits
    /// would round away: ½ + gain × (the scaled band − its local mean), clipped.
    pub detail_gains: Vec<f32>,
    /// The values that black and white in an 8-bit image stand for. `None` rejects 8-bit images.
    pub eight_bit_range: Option<[f32; 2]>,
}

impl BandScaling {
    /// Returns the number of channels that the scaled image has.
    pub(crate) fn count_channels(&self) -> usize {
        self.limits.len() + self.detail_gains.len()
    }

    pub(crate) fn is_valid(&self) -> bool {
        let is_range = |[low, high]: &[f32; 2]| low < high && (high - low).is_finite();
        self.limits.iter().chain(&self.eight_bit_range).all(is_range)
            && [0, self.limits.len()].contains(&self.detail_gains.len())
            && self.detail_gains.iter().all(|gain| gain.is_finite())
    }

    /// Returns the channels of `raster` at `size`, in HWC order. Transparent pixels get the level
    /// `background`, from 0 to 1. Fails if the values are not in the units of the training images.
    pub(crate) fn scale_raster(
        &self,
        raster: &Raster,
        size: [usize; 2],
        background: f32,
    ) -> Result<Vec<u8>, String> {
        let alpha = raster.has_alpha().then(|| raster.extract_plane(raster.band_count()));
        let opaque_level = raster.get_opaque_level();
        let mut channels = Vec::new();
        for (band, &[low, high]) in self.limits.iter().enumerate() {
            let mut plane = self.extract_band(raster, band)?;
            validate_values(&plane, [low, high])?;
            for value in &mut plane {
                *value = if value.is_nan() { 0.0 } else { (*value - low) / (high - low) };
                *value = value.clamp(0.0, 1.0);
            }
            for (value, alpha) in plane.iter_mut().zip(alpha.iter().flatten()) {
                *value += (1.0 - alpha / opaque_level) * (background - *value);
            }
            let plane = resize_plane(plane, [raster.shape.height, raster.shape.width], size);
            let quantize = |level: f32| (255.0 * level).round_ties_even() as u8;
            channels.push(Vec::from_iter(plane.iter().copied().map(quantize)));
            channels.extend(self.detail_gains.get(band).map(|gain| {
                let details = compute_details(&plane, size).into_iter();
                Vec::from_iter(details.map(|detail| quantize(0.5 + gain * detail)))
            }));
        }
        Ok(interleave_planes(&channels))
    }

    /// Returns the values of the model's `band`, converted between gray and RGB if necessary.
    fn extract_band(&self, raster: &Raster, band: usize) -> Result<Vec<f32>, String> {
        let mut plane = raster.extract_plane(band.min(raster.band_count() - 1));
        if raster.band_count() > self.limits.len() {
            let [green, blue] = [1, 2].map(|channel| raster.extract_plane(channel));
            for (red, (green, blue)) in plane.iter_mut().zip(green.iter().zip(blue)) {
                *red += 0.587 * (green - *red) + 0.114 * (blue - *red);
            }
        }
        if let Samples::U8(_) = raster.samples {
            let [black, white] = self.eight_bit_range.ok_or_else(|| {
                let [low, high] = self.limits[band];
                format!("the image has 8 bits, but the training images range from {low} to {high}")
            })?;
            plane.iter_mut().for_each(|value| *value = black + *value / 255.0 * (white - black));
        }
        Ok(plane)
    }
}

/// Fails if clipping `plane` to `limits` would erase it. Its extremes may mark missing data, and do
/// not count.
fn validate_values(plane: &[f32], [low, high]: [f32; 2]) -> Result<(), String> {
    let min = plane.iter().copied().fold(f32::INFINITY, f32::min);
    let max = plane.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let count_within = |margin: f32| {
        let range = low - margin..=high + margin;
        plane.iter().filter(|&&value| min < value && value < max && range.contains(&value)).count()
    };
    let span = high - low;
    // Values in a far smaller unit, such as 0 to 1 instead of 0 to 255, can lie near a limit.
    let is_nearly_constant = max - min < span / 20.0;
    let count = count_within(f32::INFINITY);
    if 2 * count_within(span) < count || (count > 0 && count_within(0.0) == 0 && is_nearly_constant)
    {
        return Err(format!(
            "its values range from {min} to {max}, but those of the training images from {low} to {high}"
        ));
    }
    Ok(())
}

/// Returns each value of `plane` minus the mean of its window, which excludes the padding.
pub(crate) fn compute_details(plane: &[f32], [height, width]: [usize; 2]) -> Vec<f32> {
    let radius = DETAIL_WINDOW_SIZE / 2;
    let get_window = |center: usize, length: usize| {
        center.saturating_sub(radius)..(center + radius + 1).min(length)
    };
    let mut details = Vec::with_capacity(plane.len());
    let mut column_sums = vec![0.0; width];
    for row in 0..height {
        let rows = get_window(row, height);
        column_sums.fill(0.0);
        for values in plane[rows.start * width..rows.end * width].chunks_exact(width) {
            column_sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        details.extend((0..width).map(|column| {
            let window = &column_sums[get_window(column, width)];
            let mean = window.iter().sum::<f64>() / (rows.len() * window.len()) as f64;
            (f64::from(plane[row * width + column]) - mean) as f32
        }));
    }
    details
}
