//! Decoded pixels with any number of bands, at the source's precision.

use flcnn_compute::Shape;
use image::DynamicImage;
use serde::{Deserialize, Serialize};

/// The maximum number of bands of an image. Hyperspectral cameras have up to about 250.
pub const MAX_BANDS: usize = 256;

/// An image in HWC order.
#[derive(Clone)]
pub struct Raster {
    /// The channels include any alpha channel.
    pub(crate) shape: Shape,
    pub(crate) samples: Samples,
    pub(crate) layout: BandLayout,
}

#[derive(Clone)]
pub(crate) enum Samples {
    U8(Vec<u8>),
    /// Values of any other type. NaN marks missing data.
    F32(Vec<f32>, NominalRange),
}

/// The range from black to white that the type or the producer of an image's values implies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NominalRange {
    /// Unsigned integers of up to 16 bits, of which a sensor may use only the low ones.
    SixteenBit,
    /// From 0 to this value, such as 1 or 255.
    UpTo(f32),
    /// Physical quantities or standardized values.
    Unknown,
}

/// The meaning of the channels of a [`Raster`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BandLayout {
    /// Every channel is a band.
    Bands,
    /// The file format declares the last channel as alpha.
    Alpha,
    /// Every channel is a band. A gray or RGB model reads the last of two or four as alpha.
    BandsOrAlpha,
    /// Every channel is a band. A gray or RGB model reads only this many leading ones.
    BandsOrColor(usize),
}

impl NominalRange {
    /// Returns the range that the extremes of a whole array of non-8-bit values suggest.
    pub fn infer(min: f64, max: f64) -> Self {
        // Resizing in floating point overshoots the range slightly.
        match (min, max) {
            (-0.002.., ..=1.002) => Self::UpTo(1.0),
            (-0.002.., 16.0..255.5) => Self::UpTo(255.0),
            (-0.002.., 255.5..=65535.0) => Self::SixteenBit,
            _ => Self::Unknown,
        }
    }

    /// Returns the value of white, given the significant `bits` of 16-bit images.
    pub(crate) fn get_white_level(self, bits: u32) -> Option<f32> {
        match self {
            Self::SixteenBit => Some(((1 << bits) - 1) as f32),
            Self::UpTo(white_level) => Some(white_level),
            Self::Unknown => None,
        }
    }
}

impl Samples {
    pub fn from_u16(values: &[u16]) -> Self {
        Self::F32(values.iter().map(|&value| value.into()).collect(), NominalRange::SixteenBit)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::U8(values) => values.len(),
            Self::F32(values, _) => values.len(),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::U8(values) => values,
            Self::F32(values, _) => bytemuck::cast_slice(values),
        }
    }
}

impl From<DynamicImage> for Raster {
    fn from(image: DynamicImage) -> Self {
        let color = image.color();
        let channel_count = color.channel_count().into();
        let shape = Shape::new(image.height() as usize, image.width() as usize, channel_count);
        let samples = match (image.as_flat_samples_u16(), image.as_flat_samples_f32()) {
            (Some(flat), _) => Samples::from_u16(flat.samples),
            (_, Some(flat)) => Samples::F32(flat.samples.into(), NominalRange::UpTo(1.0)),
            _ => Samples::U8(image.into_bytes()),
        };
        Self { shape, samples, layout: BandLayout::from_alpha(color.has_alpha()) }
    }
}

impl BandLayout {
    pub fn from_alpha(has_alpha: bool) -> Self {
        if has_alpha { Self::Alpha } else { Self::Bands }
    }
}

impl Raster {
    pub(crate) fn has_alpha(&self) -> bool {
        self.layout == BandLayout::Alpha
    }

    /// Returns the number of channels without alpha.
    pub(crate) fn band_count(&self) -> usize {
        self.shape.channels - usize::from(self.has_alpha())
    }

    /// Returns the values of one channel.
    pub(crate) fn extract_plane(&self, channel: usize) -> Vec<f32> {
        let stride = self.shape.channels;
        match &self.samples {
            Samples::U8(values) => {
                values[channel..].iter().step_by(stride).map(|&value| value.into()).collect()
            }
            Samples::F32(values, _) => values[channel..].iter().step_by(stride).copied().collect(),
        }
    }

    /// Returns the alpha value of an opaque pixel.
    pub(crate) fn get_opaque_level(&self) -> f32 {
        match self.samples {
            Samples::U8(_) => 255.0,
            Samples::F32(_, range) => range.get_white_level(u16::BITS).unwrap_or(1.0),
        }
    }

    /// Makes the bands usable by a model with `band_count` bands, which converts between gray and RGB.
    pub(crate) fn adapt_bands(&mut self, band_count: usize) -> Result<(), String> {
        let own_count = self.band_count();
        let is_color_model = matches!(band_count, 1 | 3);
        match self.layout {
            _ if own_count == band_count => {}
            BandLayout::BandsOrColor(count) if is_color_model => self.truncate_channels(count),
            _ if is_color_model && matches!(own_count, 1 | 3) => {}
            // An entirely transparent image is implausible, so that channel is an empty band.
            BandLayout::BandsOrAlpha
                if is_color_model
                    && matches!(own_count, 2 | 4)
                    && self.extract_plane(own_count - 1).iter().any(|&value| value != 0.0) =>
            {
                self.layout = BandLayout::Alpha;
            }
            _ => {
                return Err(format!(
                    "the image has {own_count} bands, but the training images have {band_count}"
                ));
            }
        }
        Ok(())
    }

    fn truncate_channels(&mut self, count: usize) {
        fn truncate<T>(values: &mut Vec<T>, old_count: usize, count: usize) {
            let mut channels = (0..old_count).cycle();
            values.retain(|_| channels.next().is_some_and(|channel| channel < count));
        }
        match &mut self.samples {
            Samples::U8(values) => truncate(values, self.shape.channels, count),
            Samples::F32(values, _) => truncate(values, self.shape.channels, count),
        }
        self.shape.channels = count;
        self.layout = BandLayout::Bands;
    }
}

/// Converts `planes` of equal length to HWC order.
pub(crate) fn interleave_planes<T: Copy>(planes: &[impl AsRef<[T]>]) -> Vec<T> {
    let pixel_count = planes.first().map_or(0, |plane| plane.as_ref().len());
    let mut values = Vec::with_capacity(pixel_count * planes.len());
    for index in 0..pixel_count {
        values.extend(planes.iter().map(|plane| plane.as_ref()[index]));
    }
    values
}
