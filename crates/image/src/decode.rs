//! Decodes an image within size limits. The file's signature determines the format.

use std::borrow::Cow;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use flcnn_runtime::InputFile;
use image::metadata::Orientation;
use xxhash_rust::xxh3::xxh3_64;

use crate::codecs::{
    MAX_BYTES, MAX_BYTES_MESSAGE, OpenImage, SIGNATURE_LENGTH, detect_format, open_image,
};
use crate::orientation::orient_size;
use crate::panic_guard::catch_decoder_panic;
use crate::raster::Raster;

/// An image in the form that a data source provides.
#[derive(Clone)]
pub enum ImageSource {
    /// The path of an image file.
    File(PathBuf),
    /// The bytes of an image file.
    Encoded(Vec<u8>),
    /// Pixels in memory.
    Decoded(Raster),
    /// The reason why the image is absent.
    Missing(String),
}

/// The reason why an image cannot be decoded. The text does not name the image.
pub enum DecodeError {
    /// The content is invalid.
    Permanent(String),
    /// A retry may succeed.
    Transient(String),
    /// The caller must abort, and not skip the image.
    Fatal(String),
}

impl DecodeError {
    /// Returns the text of any variant.
    pub fn into_reason(self) -> String {
        let (Self::Permanent(reason) | Self::Transient(reason) | Self::Fatal(reason)) = self;
        reason
    }
}

impl<T: Into<String>> From<T> for DecodeError {
    fn from(reason: T) -> Self {
        Self::Permanent(reason.into())
    }
}

/// The properties of an image that are available before decoding.
pub struct ImageHeader {
    /// The height and width after the orientation is applied.
    pub size: [usize; 2],
    /// The peak memory of decoding the image.
    pub decode_bytes: usize,
}

impl ImageHeader {
    fn from_image(image: &OpenImage) -> Self {
        let size = orient_size([image.shape.height, image.shape.width], image.orientation);
        Self { size, decode_bytes: image.decode_bytes }
    }
}

impl ImageSource {
    /// Reads the header of an encoded image, and validates the size limits.
    pub fn read_header(&self) -> Result<ImageHeader, DecodeError> {
        let bytes = self.read_encoded()?;
        Ok(ImageHeader::from_image(&run_decoder(|| open_image(&bytes))?))
    }

    /// Returns the pixels and the orientation to apply to them. An animation yields its first frame.
    /// `acquire_memory` is called before any pixels are allocated.
    pub(crate) fn decode(
        &self,
        acquire_memory: impl FnOnce(&ImageHeader) -> Result<(), DecodeError>,
    ) -> Result<(Raster, Orientation), DecodeError> {
        if let Self::Decoded(raster) = self {
            return Ok((raster.clone(), Orientation::NoTransforms));
        }
        let bytes = self.read_encoded()?;
        let image = run_decoder(|| open_image(&bytes))?;
        acquire_memory(&ImageHeader::from_image(&image))?;
        let raster = run_decoder(image.decode)?;
        if raster.samples.len() != raster.shape.value_count() || raster.samples.len() == 0 {
            return Err("the pixel data does not match the size in the header".into());
        }
        Ok((raster, image.orientation))
    }

    /// Returns the size of the image data that is in memory.
    pub fn resident_bytes(&self) -> usize {
        match self {
            Self::Encoded(bytes) => bytes.len(),
            Self::Decoded(raster) => raster.samples.as_bytes().len(),
            Self::File(_) | Self::Missing(_) => 0,
        }
    }

    /// Returns a value that is equal for identical copies. For a file the value is the file size,
    /// which avoids opening the file.
    pub fn compute_digest(&self) -> u64 {
        match self {
            Self::File(path) => fs::metadata(path).map_or(0, |metadata| metadata.len()),
            Self::Encoded(bytes) => xxh3_64(bytes),
            Self::Decoded(raster) => xxh3_64(raster.samples.as_bytes()),
            Self::Missing(_) => 0,
        }
    }

    fn read_encoded(&self) -> Result<Cow<'_, [u8]>, DecodeError> {
        match self {
            Self::File(path) => Ok(read_image_file(path)?.into()),
            Self::Encoded(bytes) => Ok(bytes.into()),
            Self::Decoded(_) => Err("expected an image file, found decoded pixels".into()),
            Self::Missing(reason) => Err(reason.into()),
        }
    }
}

/// Reads the file or pipe at `path`, unless its signature or its size rules out a supported image.
fn read_image_file(path: &Path) -> Result<Vec<u8>, DecodeError> {
    let classify_error = |error: io::Error| match error.kind() {
        ErrorKind::FileTooLarge => MAX_BYTES_MESSAGE.into(),
        ErrorKind::NotFound => DecodeError::Permanent(error.to_string()),
        _ => DecodeError::Transient(error.to_string()),
    };
    let mut file = InputFile::open(path).map_err(classify_error)?;
    let signature = file.read_prefix(SIGNATURE_LENGTH as u64).map_err(classify_error)?;
    detect_format(signature)?;
    file.read_all(MAX_BYTES).map_err(classify_error)
}

/// Calls `decode`, and converts a panic to an error.
fn run_decoder<T>(decode: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_decoder_panic(decode).unwrap_or_else(|| Err("the decoder failed on the file".into()))
}
