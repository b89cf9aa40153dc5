//! The small grayscale copy of an image that the duplicate detector compares.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::color::convert_to_rgb;

const PIXEL_COUNT: usize = Thumbnail::SIDE * Thumbnail::SIDE;

/// A square grayscale image with its mean tint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thumbnail {
    /// The gray levels, by row.
    pub pixels: [[u8; Thumbnail::SIDE]; Thumbnail::SIDE],
    /// The mean of red minus gray, and the mean of blue minus gray.
    pub tint: [i8; 2],
}

impl Thumbnail {
    /// The height and the width.
    pub const SIDE: usize = 32;
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = PIXEL_COUNT + 2;

    /// Converts `pixels`, an image of [`Self::SIDE`] rows and columns.
    pub fn from_pixels(pixels: &[u8]) -> Self {
        let mut thumbnail = Self { pixels: [[0; Self::SIDE]; Self::SIDE], tint: [0; 2] };
        let grays = thumbnail.pixels.as_flattened_mut();
        if pixels.len() == grays.len() {
            grays.copy_from_slice(pixels);
            return thumbnail;
        }
        let colors = match pixels.len() / PIXEL_COUNT {
            3 => Cow::Borrowed(pixels),
            channel_count => convert_to_rgb(pixels, channel_count).into(),
        };
        let mut tint_sums = [0; 2];
        for (gray, color) in grays.iter_mut().zip(colors.as_chunks::<3>().0) {
            let [red, green, blue] = color.map(i32::from);
            let level = (red + 2 * green + blue + 2) / 4;
            tint_sums = [tint_sums[0] + red - level, tint_sums[1] + blue - level];
            *gray = level as u8;
        }
        thumbnail.tint = tint_sums.map(|sum| (sum / PIXEL_COUNT as i32).clamp(-127, 127) as i8);
        thumbnail
    }

    /// Returns `pixels` followed by `tint`.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..PIXEL_COUNT].copy_from_slice(self.pixels.as_flattened());
        bytes[PIXEL_COUNT..].copy_from_slice(&self.tint.map(i8::cast_unsigned));
        bytes
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        let [pixels @ .., red, blue] = bytes;
        Self { tint: [*red, *blue].map(u8::cast_signed), ..Self::from_pixels(pixels) }
    }
}
