//! Measures how few values an image has, which tells segmentation masks from photos.

use std::collections::HashMap;

use crate::decode::ImageSource;

/// A mask has one value for each of a few regions.
const FREQUENT_VALUE_COUNT: usize = 8;
const MAX_SAMPLED_PIXELS: usize = 1 << 14;
/// Larger images are not decoded for this measurement, because no memory budget applies to it.
const MAX_DECODE_BYTES: usize = 200_000_000;

/// The distribution of the pixel values of an image.
pub struct ValueConcentration {
    /// The height and the width.
    pub size: [usize; 2],
    /// The fraction of the pixels that have one of the eight most frequent values.
    pub coverage: f32,
    /// Whether all sampled pixels are equal.
    pub is_constant: bool,
}

impl ImageSource {
    /// Decodes the image, and samples its pixels. Returns `None` if it is unreadable or huge.
    pub fn measure_value_concentration(&self) -> Option<ValueConcentration> {
        let decoded = self.decode(|header| match header.decode_bytes {
            ..=MAX_DECODE_BYTES => Ok(()),
            _ => Err("the image is too large".into()),
        });
        let (raster, _) = decoded.ok()?;
        let pixel_count = raster.shape.pixel_count();
        let bytes = raster.samples.as_bytes();
        // An odd stride does not follow one column of an image whose width is a power of two.
        let stride = pixel_count.div_ceil(MAX_SAMPLED_PIXELS) | 1;
        let pixels = bytes.chunks_exact(bytes.len() / pixel_count).step_by(stride);
        let sample_count = pixels.len();
        let mut counts = HashMap::new();
        pixels.for_each(|pixel| *counts.entry(pixel).or_insert(0) += 1);
        let mut counts = Vec::from_iter(counts.into_values());
        counts.sort_unstable();
        Some(ValueConcentration {
            size: [raster.shape.height, raster.shape.width],
            coverage: counts.iter().rev().take(FREQUENT_VALUE_COUNT).sum::<usize>() as f32
                / sample_count as f32,
            is_constant: counts.len() == 1,
        })
    }
}
