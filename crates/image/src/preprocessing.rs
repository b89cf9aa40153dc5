//! The conversion from an image to a network's input, for both training and prediction.

use std::path::{Path, PathBuf};

use flcnn_compute::Shape;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::band_scaling::BandScaling;
use crate::decode::{DecodeError, ImageHeader, ImageSource};
use crate::error::DataError;
use crate::orientation::orient_size;
use crate::picture::Picture;
use crate::raster::{BandLayout, MAX_BANDS, NominalRange, Raster, Samples};
use crate::resize::{orient_bytes, resize_bytes};
use crate::statistics::{Background, ImageStatistics};

/// Resizing and noise push float values outside their range, by up to this fraction of it.
const MAX_OVERSHOOT: f32 = 0.25;

/// The maximum height or width of a network's input.
pub const MAX_SIDE: usize = 4096;

/// The settings that convert an image to a network's input. A model stores them, so that prediction
/// and training convert images identically.
// The `Debug` output is part of the key of image cache entries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preprocessing {
    /// The output shape. It has a channel for each band, and any detail channels of `scaling`.
    pub shape: Shape,
    /// The method that resizes an image to `shape`.
    pub resize: Resize,
    /// The color that transparent pixels are composited on.
    pub background: Background,
    /// The significant bits of a 16-bit image. The value 2^`bits` − 1 maps to white.
    #[serde(default = "Preprocessing::get_default_bits")]
    pub bits: u32,
    /// The value range of each band, or `None` if each image is scaled by its nominal range.
    #[serde(default)]
    pub scaling: Option<BandScaling>,
}

/// A resizing method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resize {
    /// Resizes the whole image with an antialiased bilinear filter, ignoring the aspect ratio.
    Stretch,
}

impl Preprocessing {
    /// Returns settings that stretch images to `shape`, on a white background.
    pub fn new(shape: Shape) -> Self {
        let bits = Self::get_default_bits();
        Self { shape, resize: Resize::Stretch, background: Background::White, bits, scaling: None }
    }

    /// Returns the value of `bits` if the training images do not determine one.
    pub fn get_default_bits() -> u32 {
        u16::BITS
    }

    /// Returns the number of bands of the images, without alpha.
    pub fn band_count(&self) -> usize {
        self.scaling.as_ref().map_or(self.shape.channels, |scaling| scaling.limits.len())
    }

    /// Returns the concatenated pixels of `pictures`, which is the input format of a predictor.
    pub fn apply(&self, pictures: &[Picture]) -> Result<Vec<u8>, DataError> {
        let (pixels, statistics) = self.decode_pictures(pictures)?;
        validate_pictures(pictures, &statistics)?;
        Ok(pixels)
    }

    /// Returns the pixels of the image file at `path` in HWC order, with its orientation applied.
    pub fn read(&self, path: &Path) -> Result<Vec<u8>, DataError> {
        self.validate().map_err(DataError::Invalid)?;
        let result = self.decode_source(&ImageSource::File(path.into()), |_| Ok(()));
        let (pixels, statistics) =
            result.map_err(|error| DataError::file(path, error.into_reason()))?;
        statistics.validate().map_err(|reason| DataError::file(path, reason))?;
        Ok(pixels)
    }

    /// Calls [`Self::read`] for each of the `paths`, in parallel.
    pub fn read_each(&self, paths: &[PathBuf]) -> Vec<Result<Vec<u8>, DataError>> {
        paths.par_iter().map(|path| self.read(path)).collect()
    }

    /// Resizes the concatenated images of `input_shape` in `pixels`. The channels are unchanged.
    pub fn resize_each(&self, pixels: &[u8], input_shape: Shape) -> Vec<u8> {
        let images = pixels.par_chunks(input_shape.value_count());
        let size = [self.shape.height, self.shape.width];
        let resize = |image: &[u8]| resize_bytes(image.into(), input_shape, size);
        Vec::from_par_iter(images.map(resize)).concat()
    }

    /// Fails if `shape`, `bits` or `scaling` is out of range.
    pub fn validate(&self) -> Result<(), String> {
        let Shape { height, width, channels } = self.shape;
        if ![height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)) {
            return Err(format!("image size {height}×{width}: sides must be 1 to {MAX_SIDE}"));
        }
        if !(1..=MAX_BANDS).contains(&channels) {
            return Err(format!("images must have 1 to {MAX_BANDS} channels, not {channels}"));
        }
        if let Some(scaling) = &self.scaling
            && (!scaling.is_valid() || scaling.count_channels() != channels)
        {
            return Err(format!(
                "expected a finite value range for each band of {channels} channels"
            ));
        }
        if !(8..=16).contains(&self.bits) {
            return Err(format!("images must have 8 to 16 bits, not {}", self.bits));
        }
        Ok(())
    }

    /// Returns the concatenated pixels of `pictures`, and the statistics of each picture.
    pub fn decode_pictures(
        &self,
        pictures: &[Picture],
    ) -> Result<(Vec<u8>, Vec<ImageStatistics>), DataError> {
        self.validate().map_err(DataError::Invalid)?;
        let mut all_pixels = vec![0; pictures.len() * self.shape.value_count()];
        let decode = |(picture, output): (&Picture, &mut [u8])| {
            let result = self.decode_source(picture.source(), |_| Ok(()));
            let (pixels, statistics) =
                result.map_err(|error| picture.create_error(error.into_reason()))?;
            output.copy_from_slice(&pixels);
            Ok(statistics)
        };
        let outputs = all_pixels.par_chunks_mut(self.shape.value_count());
        // Collecting in order reports the error of the first invalid picture.
        let results = Vec::from_par_iter(pictures.par_iter().zip(outputs).map(decode));
        Ok((all_pixels, results.into_iter().collect::<Result<_, DataError>>()?))
    }

    /// Returns the pixels and the statistics of `source`. The pixels are valid only if the statistics
    /// are. `acquire_memory` is called before decoding, and may block or fail.
    pub fn decode_source(
        &self,
        source: &ImageSource,
        acquire_memory: impl FnOnce(&ImageHeader) -> Result<(), DecodeError>,
    ) -> Result<(Vec<u8>, ImageStatistics), DecodeError> {
        let (raster, orientation) = source.decode(acquire_memory)?;
        // The orientation is applied last, to the smaller image.
        let size @ [height, width] =
            orient_size([self.shape.height, self.shape.width], orientation);
        let mut statistics = ImageStatistics::measure(&raster, size);
        let pixels = self.convert_raster(raster, size, &mut statistics).unwrap_or_else(|reason| {
            statistics.rejection = Some(reason);
            vec![0; self.shape.value_count()]
        });
        Ok((orient_bytes(pixels, Shape { height, width, ..self.shape }, orientation), statistics))
    }

    /// Returns the channels of `raster` at `size`, and completes its `statistics`.
    fn convert_raster(
        &self,
        mut raster: Raster,
        size: [usize; 2],
        statistics: &mut ImageStatistics,
    ) -> Result<Vec<u8>, String> {
        let is_gray = |pixel: &[u8]| pixel[0] == pixel[1] && pixel[1] == pixel[2];
        // Color is cheaper to measure after resizing, but these cases never resize all 8-bit bands.
        if let Samples::U8(pixels) = &raster.samples
            && (statistics.band_count == 3 || statistics.is_opaque_rgba)
            && (self.scaling.is_some()
                || statistics.is_opaque_rgba
                || !matches!(self.shape.channels, 1 | 3)
                || raster.layout == BandLayout::BandsOrColor(1))
        {
            statistics.has_color = !pixels.chunks(raster.shape.channels).all(is_gray);
        }
        raster.adapt_bands(self.band_count())?;
        let background_level = match self.background {
            Background::White => u8::MAX,
            Background::Black => 0,
        };
        if let Some(scaling) = &self.scaling {
            return scaling.scale_raster(&raster, size, f32::from(background_level) / 255.0);
        }
        let channel_count = raster.shape.channels;
        let shape = Shape { channels: raster.band_count(), ..raster.shape };
        let mut pixels = self.convert_to_u8(raster)?;
        if channel_count > shape.channels {
            statistics.measure_foreground_contrast(&pixels, channel_count);
            composite_alpha(&mut pixels, channel_count, background_level.into());
        }
        let resized = resize_bytes(pixels, shape, size);
        if statistics.band_count == 3 && shape.channels == 3 {
            statistics.has_color |= !resized.chunks(3).all(is_gray);
        }
        Ok(match (shape.channels, self.shape.channels) {
            (1, 3) => resized.iter().flat_map(|&gray| [gray; 3]).collect(),
            (3, 1) => resized.as_chunks().0.iter().map(compute_luma).collect(),
            _ => resized,
        })
    }

    /// Scales each value of `raster` from its nominal range to 8 bits. NaN becomes 0.
    fn convert_to_u8(&self, raster: Raster) -> Result<Vec<u8>, String> {
        let band_count = raster.band_count();
        let opaque_level = raster.get_opaque_level();
        let (values, range) = match raster.samples {
            Samples::U8(values) => return Ok(values),
            Samples::F32(values, range) => (values, range),
        };
        let pixels = values.chunks_exact(raster.shape.channels);
        let band_values = pixels.clone().flat_map(|pixel| &pixel[..band_count]);
        let [min, max] =
            band_values.fold([0.0, 0.0], |[min, max], value| [value.min(min), value.max(max)]);
        let white_level = match range.get_white_level(self.bits) {
            Some(white) if range == NominalRange::SixteenBit && max > white + 0.5 => {
                return Err(format!(
                    "maximum pixel value {max} exceeds the {}-bit range of the training images",
                    self.bits
                ));
            }
            Some(white)
                if min >= -MAX_OVERSHOOT * white && max <= (1.0 + MAX_OVERSHOOT) * white =>
            {
                white
            }
            _ => {
                return Err(format!(
                    "its values range from {min} to {max}, unlike those of the training images; \
                     scale them to 0 to 1, or to 8 bits"
                ));
            }
        };
        let quantize =
            |value: f32, white: f32| (f64::from(value) * 255.0 / f64::from(white) + 0.5) as u8;
        let mut bytes = Vec::with_capacity(values.len());
        for pixel in pixels {
            let (bands, alpha) = pixel.split_at(band_count);
            bytes.extend(bands.iter().map(|&value| quantize(value, white_level)));
            bytes.extend(alpha.iter().map(|&value| quantize(value, opaque_level)));
        }
        Ok(bytes)
    }
}

/// Fails with the first of `pictures` whose `statistics` are invalid.
pub fn validate_pictures(
    pictures: &[Picture],
    statistics: &[ImageStatistics],
) -> Result<(), DataError> {
    pictures.iter().zip(statistics).try_for_each(|(picture, statistics)| {
        statistics.validate().map_err(|reason| picture.create_error(reason))
    })
}

/// Composites `pixels` on `background_level` in place, and removes their last channel, which is alpha.
fn composite_alpha(pixels: &mut Vec<u8>, channel_count: usize, background_level: u32) {
    let pixel_count = pixels.len() / channel_count;
    let color_channel_count = channel_count - 1;
    for index in 0..pixel_count {
        let alpha = u32::from(pixels[index * channel_count + color_channel_count]);
        for channel in 0..color_channel_count {
            let value = u32::from(pixels[index * channel_count + channel]);
            pixels[index * color_channel_count + channel] =
                ((value * alpha + background_level * (255 - alpha) + 127) / 255) as u8;
        }
    }
    pixels.truncate(pixel_count * color_channel_count);
}

/// Applies the luma weights of ITU-R BT.601, as JPEG does. A gray pixel keeps its value.
fn compute_luma(rgb: &[u8; 3]) -> u8 {
    let [red, green, blue] = rgb.map(u32::from);
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}
