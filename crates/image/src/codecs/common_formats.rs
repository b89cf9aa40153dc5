//! Decodes JPEG, PNG, WebP, BMP, GIF, PNM and plain TIFF files with the `image` crate.

use std::io::{Cursor, ErrorKind};

use flcnn_compute::Shape;
use image::{ColorType, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::{MAX_BYTES, MAX_BYTES_MESSAGE, OpenImage, jpeg};
use crate::error::TRUNCATED_MESSAGE;
use crate::orientation::read_orientation;

pub fn open(bytes: &[u8], format: ImageFormat) -> Result<OpenImage<'_>, String> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_BYTES);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(format_error)?;

    let (width, height) = decoder.dimensions();
    let color = decoder.color_type();
    let shape = Shape::new(height as usize, width as usize, color.channel_count().into());
    let sample_bytes = usize::from(color.bytes_per_pixel()) / shape.channels;
    // A decoder or a conversion may allocate a second copy. Baseline JPEG and PNG need none.
    let working_bytes = match format {
        ImageFormat::Jpeg if jpeg::is_progressive(bytes) => 3.8,
        ImageFormat::Jpeg | ImageFormat::Png
            if matches!(color, ColorType::L8 | ColorType::Rgb8) =>
        {
            1.1
        }
        _ => 2.6 * sample_bytes as f64,
    };
    let orientation = read_orientation(bytes, format, &mut decoder);
    let decode = move || {
        if format == ImageFormat::Jpeg && !jpeg::is_complete(bytes) {
            return Err(TRUNCATED_MESSAGE.into());
        }
        Ok(DynamicImage::from_decoder(decoder).map_err(format_error)?.into())
    };
    Ok(OpenImage { orientation, ..OpenImage::new(shape, sample_bytes, working_bytes, decode)? })
}

fn format_error(error: ImageError) -> String {
    match error {
        ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => {
            TRUNCATED_MESSAGE.into()
        }
        ImageError::Limits(_) => MAX_BYTES_MESSAGE.into(),
        error => error.to_string().trim().to_owned(),
    }
}
