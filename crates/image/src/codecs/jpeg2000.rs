//! Decodes JPEG 2000 files and codestreams, with all their components and bits.

use flcnn_compute::Shape;
use hayro_jpeg2000::{ColorSpace, DecodeSettings, DecoderContext, Image};

use super::OpenImage;
use crate::raster::{BandLayout, NominalRange, Raster, Samples, interleave_planes};

/// The decoder holds the coefficients and the samples as f32.
const WORKING_BYTES: f64 = 20.0;

pub fn open(bytes: &[u8]) -> Result<OpenImage<'_>, String> {
    // A lenient decoder would fill the rest of a truncated file with gray.
    let settings = DecodeSettings { strict: true, ..DecodeSettings::default() };
    let image = Image::new(bytes, &settings).map_err(format_error)?;
    if matches!(image.color_space(), ColorSpace::CMYK) {
        return Err("JPEG 2000 in CMYK is not supported; convert it to RGB".into());
    }
    let has_alpha = image.has_alpha();
    let channel_count = usize::from(image.color_space().num_channels()) + usize::from(has_alpha);
    let shape = Shape::new(image.height() as usize, image.width() as usize, channel_count);
    let bit_depth = image.original_bit_depth();
    OpenImage::new(shape, bit_depth.div_ceil(8).into(), WORKING_BYTES, move || {
        let mut context = DecoderContext::default();
        let decoded = image.decode(&mut context).map_err(format_error)?;
        let samples = if bit_depth <= 8 {
            Samples::U8(decoded.data_u8().map_err(format_error)?)
        } else {
            let planes = Vec::from_iter(decoded.components().iter().map(|plane| plane.samples()));
            let max_value = f32::from(bit_depth).exp2() - 1.0;
            let mut values = interleave_planes(&planes);
            values.iter_mut().for_each(|value| *value = value.round().clamp(0.0, max_value));
            // Alpha is opaque at the top of the nominal range.
            let is_sixteen_bit = bit_depth == 16 || (bit_depth < 16 && !has_alpha);
            let range = if is_sixteen_bit {
                NominalRange::SixteenBit
            } else {
                NominalRange::UpTo(max_value)
            };
            Samples::F32(values, range)
        };
        Ok(Raster { shape, samples, layout: BandLayout::from_alpha(has_alpha) })
    })
}

fn format_error(error: impl std::fmt::Display) -> String {
    format!("JPEG 2000: {error}")
}
