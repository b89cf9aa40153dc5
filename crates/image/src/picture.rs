//! [`Picture`], by which a program passes an image file or pixels for training or prediction.

use std::path::PathBuf;

use flcnn_compute::Shape;
use flcnn_runtime::reject_special_file;

use crate::decode::ImageSource;
use crate::error::DataError;
use crate::raster::{BandLayout, MAX_BANDS, NominalRange, Raster, Samples};

/// One image of any size.
#[derive(Clone)]
pub struct Picture(ImageSource);

impl Picture {
    /// Refers to the image file at `path`, which is read lazily.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(ImageSource::File(path.into()))
    }

    /// Wraps `values` in HWC order. The channels of `shape` are gray or RGB, with optional alpha.
    pub fn from_u8(shape: Shape, values: Vec<u8>) -> Result<Self, DataError> {
        Self::from_color(shape, Samples::U8(values))
    }

    /// Like [`Self::from_u8`], for `values` of up to 16 bits. They are scaled like a 16-bit file.
    pub fn from_u16(shape: Shape, values: Vec<u16>) -> Result<Self, DataError> {
        Self::from_color(shape, Samples::from_u16(&values))
    }

    /// Wraps `values` in HWC order, with any number of bands. Only a model that was trained on gray
    /// or RGB images reads the last of two or four bands as alpha.
    pub fn from_u8_bands(shape: Shape, values: Vec<u8>) -> Result<Self, DataError> {
        Self::from_raster(shape, Samples::U8(values), BandLayout::BandsOrAlpha)
    }

    /// Like [`Self::from_u8_bands`], for values of any range. NaN marks missing data.
    pub fn from_f32_bands(
        shape: Shape,
        values: Vec<f32>,
        range: NominalRange,
    ) -> Result<Self, DataError> {
        Self::from_raster(shape, Samples::F32(values, range), BandLayout::BandsOrAlpha)
    }

    fn from_color(shape: Shape, samples: Samples) -> Result<Self, DataError> {
        if shape.channels > 4 {
            return Err(DataError::Invalid(format!(
                "expected 1 to 4 channels, found the shape {shape}"
            )));
        }
        Self::from_raster(shape, samples, BandLayout::from_alpha(shape.channels.is_multiple_of(2)))
    }

    fn from_raster(shape: Shape, samples: Samples, layout: BandLayout) -> Result<Self, DataError> {
        let value_count = samples.len();
        if value_count != shape.value_count() || value_count == 0 || shape.channels > MAX_BANDS {
            return Err(DataError::Invalid(format!(
                "expected the values of a non-empty image with 1 to {MAX_BANDS} channels, found \
                 {value_count} values for the shape {shape}"
            )));
        }
        Ok(Self(ImageSource::Decoded(Raster { shape, samples, layout })))
    }

    /// Returns the wrapped path or pixels.
    pub fn source(&self) -> &ImageSource {
        &self.0
    }

    /// Unwraps the path or the pixels.
    pub fn into_source(self) -> ImageSource {
        self.0
    }

    /// Returns the height and the width, or `None` if the file's header is unreadable.
    pub fn read_size(&self) -> Option<[usize; 2]> {
        match &self.0 {
            ImageSource::Decoded(raster) => Some([raster.shape.height, raster.shape.width]),
            source => Some(source.read_header().ok()?.size),
        }
    }

    /// Fails for a pipe or a device, because inferring the preprocessing reads a file repeatedly.
    pub fn validate_rereadable(&self) -> Result<(), DataError> {
        let ImageSource::File(path) = &self.0 else { return Ok(()) };
        reject_special_file(path).map_err(|error| DataError::file(path, error))
    }

    pub(crate) fn create_error(&self, reason: String) -> DataError {
        match &self.0 {
            ImageSource::File(path) => DataError::file(path, reason),
            _ => DataError::Invalid(format!("an image cannot be read: {reason}")),
        }
    }
}
