//! Adapts the decoder of each file format to one interface. The file's signature selects the format.

mod common_formats;
mod dicom;
mod heif;
mod jpeg;
mod jpeg2000;
mod tiff;

use flcnn_compute::Shape;
use image::ImageFormat;
use image::metadata::Orientation;

use crate::raster::{MAX_BANDS, Raster};

/// The maximum pixel count of an image file.
pub const MAX_PIXELS: u64 = 256_000_000;
/// The number of leading bytes that identify any format. DICOM has a preamble of 128 bytes.
pub const SIGNATURE_LENGTH: usize = 132;

/// The maximum size of an image, both encoded and decoded.
pub(crate) const MAX_BYTES: u64 = 1 << 30;
pub(crate) const MAX_BYTES_MESSAGE: &str = "the image is over the limit of 1 GiB";

/// The memory for each value with more than 8 bits: the decoder's copy, the raster and a plane.
const BYTES_PER_DEEP_VALUE: usize = 12;

#[derive(Clone, Copy)]
pub(crate) enum FileFormat {
    /// A format that the `image` crate decodes entirely.
    Common(ImageFormat),
    Tiff,
    Dicom,
    Heic,
    Avif,
    Jpeg2000,
}

/// An image file whose header has been read.
pub(crate) struct OpenImage<'a> {
    /// The shape before the orientation is applied.
    pub shape: Shape,
    pub orientation: Orientation,
    /// The peak memory of decoding and preprocessing.
    pub decode_bytes: usize,
    pub decode: Box<dyn FnOnce() -> Result<Raster, String> + 'a>,
}

impl<'a> OpenImage<'a> {
    /// Fails if `shape`, with `sample_bytes` for each value, is over a limit. Decoding takes
    /// `working_bytes` for each value.
    fn new(
        shape: Shape,
        sample_bytes: usize,
        working_bytes: f64,
        decode: impl FnOnce() -> Result<Raster, String> + 'a,
    ) -> Result<Self, String> {
        let Shape { height, width, channels } = shape;
        let pixel_count = height as u64 * width as u64;
        if pixel_count == 0 || channels == 0 {
            return Err("the image has no pixels".into());
        }
        if pixel_count > MAX_PIXELS {
            let limit = MAX_PIXELS / 1_000_000;
            return Err(format!(
                "{height}×{width} pixels are over the limit of {limit} megapixels"
            ));
        }
        if channels > MAX_BANDS {
            return Err(format!("the image is over the limit of {MAX_BANDS} bands or pages"));
        }
        if pixel_count * (channels * sample_bytes) as u64 > MAX_BYTES {
            return Err(MAX_BYTES_MESSAGE.into());
        }
        let preprocessing_bytes = if sample_bytes > 1 { BYTES_PER_DEEP_VALUE } else { 0 };
        let bytes_per_value = working_bytes.max(preprocessing_bytes as f64);
        let decode_bytes = (bytes_per_value * shape.value_count() as f64) as usize;
        let decode = Box::new(decode);
        Ok(Self { shape, orientation: Orientation::NoTransforms, decode_bytes, decode })
    }
}

/// Reads the header of the image file `bytes`, and validates the size limits.
pub(crate) fn open_image(bytes: &[u8]) -> Result<OpenImage<'_>, String> {
    let image = match detect_format(bytes)? {
        FileFormat::Common(format) => common_formats::open(bytes, format),
        FileFormat::Tiff => match tiff::open(bytes)? {
            Some(image) => Ok(image),
            None => common_formats::open(bytes, ImageFormat::Tiff),
        },
        FileFormat::Dicom => dicom::open(bytes),
        FileFormat::Heic => heif::open_heic(bytes),
        FileFormat::Avif => heif::open_avif(bytes),
        FileFormat::Jpeg2000 => jpeg2000::open(bytes),
    }?;
    Ok(OpenImage { decode_bytes: image.decode_bytes + 2 * bytes.len(), ..image })
}

/// Returns whether a file that starts with `bytes` has a supported image format.
pub fn has_image_signature(bytes: &[u8]) -> bool {
    detect_format(bytes).is_ok()
}

/// Returns the format of the file that starts with `bytes`. The error names an unsupported format.
pub(crate) fn detect_format(bytes: &[u8]) -> Result<FileFormat, &'static str> {
    // The brands of an ISO base media file follow its minor version, to the end of the box.
    let has_brand = |brands: &[&[u8; 4]]| {
        let box_size = bytes.get(3).map_or(0, |&size| size.into());
        let mut words = bytes[..bytes.len().min(box_size)].as_chunks().0.iter();
        words.nth(1) == Some(b"ftyp") && words.any(|word| brands.contains(&word))
    };
    Ok(match bytes {
        [] => return Err("the file is empty"),
        // A DICOM preamble may itself be a TIFF header.
        _ if bytes.get(128..132) == Some(b"DICM") => FileFormat::Dicom,
        [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..] => FileFormat::Tiff,
        [0, 0, 0, 12, b'j', b'P', b' ', b' ', ..] | [0xFF, 0x4F, 0xFF, 0x51, ..] => {
            FileFormat::Jpeg2000
        }
        _ if has_brand(&[b"avif", b"avis"]) => FileFormat::Avif,
        _ if has_brand(&[b"heic", b"heix", b"mif1"]) => FileFormat::Heic,
        [0xFF, 0x0A, ..] | [0, 0, 0, 12, b'J', b'X', b'L', ..] => {
            return Err("JPEG XL is not supported; convert it to PNG");
        }
        [0x76, 0x2F, 0x31, 0x01, ..] => {
            return Err("OpenEXR is not supported; convert it to a float TIFF");
        }
        [b'8', b'B', b'P', b'S', ..] => {
            return Err("Photoshop files are not supported; export it as PNG");
        }
        _ => {
            let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
            FileFormat::Common(format.ok_or(
                "not a JPEG, PNG, WebP, BMP, GIF, TIFF, PNM, HEIC, AVIF, JPEG 2000 or DICOM image",
            )?)
        }
    })
}
