//! Decodes HEIC and AVIF photos to 8 bits. Both decoders apply the container's rotation and crop.

use flcnn_compute::Shape;
use heic_rs::PixelLayout;

use super::OpenImage;
use crate::raster::{BandLayout, Raster, Samples};

/// The decoders hold planes of 16 bits or more, and a copy for each transformation.
const HEIC_WORKING_BYTES: f64 = 5.0;
const AVIF_WORKING_BYTES: f64 = 16.0;

pub fn open_heic(bytes: &[u8]) -> Result<OpenImage<'_>, String> {
    let format_error = |error| format!("HEIC: {error}");
    let info = heic_rs::probe(bytes).map_err(format_error)?;
    let layout = if info.has_alpha { PixelLayout::Rgba8 } else { PixelLayout::Rgb8 };
    let shape = Shape::new(info.height as usize, info.width as usize, layout.channels());
    OpenImage::new(shape, 1, HEIC_WORKING_BYTES, move || {
        let options = heic_rs::DecodeOptions { layout, ..Default::default() };
        let image = heic_rs::decode(bytes, &options).map_err(format_error)?;
        Ok(create_raster(image.height, image.width, image.data, info.has_alpha))
    })
}

pub fn open_avif(bytes: &[u8]) -> Result<OpenImage<'_>, String> {
    let format_error = |error| format!("AVIF: {error}");
    let info = oxideav_avif::info(bytes).map_err(format_error)?;
    let shape = Shape::new(info.height as usize, info.width as usize, 4);
    OpenImage::new(shape, 1, AVIF_WORKING_BYTES, move || {
        // Images are already decoded in parallel.
        let options = oxideav_avif::DecodeOptions::default().with_threads(Some(1));
        let image = oxideav_avif::decode_with(bytes, &options).map_err(format_error)?;
        Ok(create_raster(image.height(), image.width(), image.to_rgba8(), true))
    })
}

fn create_raster(height: u32, width: u32, pixels: Vec<u8>, has_alpha: bool) -> Raster {
    let shape = Shape::new(height as usize, width as usize, 3 + usize::from(has_alpha));
    Raster { shape, samples: Samples::U8(pixels), layout: BandLayout::from_alpha(has_alpha) }
}
