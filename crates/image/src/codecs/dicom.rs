//! Decodes single-frame DICOM files. A monochrome image goes through the grayscale pipeline of DICOM
//! PS3.3, C.11: the modality rescale, the first window, and the inversion of MONOCHROME1.

use std::io::Cursor;

use dicom_dictionary_std::tags;
use dicom_object::{DefaultDicomObject, FileMetaTable, Tag};
use dicom_parser::dataset::LazyDataToken;
use dicom_parser::dataset::lazy_read::LazyDataSetReader;
use dicom_pixeldata::{
    DecodedPixelData, PhotometricInterpretation, PixelDecoder, PixelRepresentation,
    PlanarConfiguration, VoiLutFunction, WindowLevel, WindowLevelTransform,
};
use dicom_transfer_syntax_registry::{TransferSyntaxIndex, TransferSyntaxRegistry};
use flcnn_compute::Shape;

use super::OpenImage;
use crate::error::TRUNCATED_MESSAGE;
use crate::raster::{BandLayout, NominalRange, Raster, Samples, interleave_planes};

const PREAMBLE_LENGTH: usize = 128;
/// The offset of the first meta element, and of the meta elements that its value gives the length of.
const META_OFFSETS: [usize; 2] = [132, 144];
/// The size of the longest element header.
const MAX_HEADER_LENGTH: usize = 12;
const EXPLICIT_LITTLE_ENDIAN_UID: &str = "1.2.840.10008.1.2.1";
const WORKING_BYTES: f64 = 16.0;
/// The Hounsfield units from −1024 to 3071, which CT scanners store in different ways.
const CT_WINDOW: WindowLevel = WindowLevel { center: 1024.0, width: 4096.0 };

pub fn open(bytes: &[u8]) -> Result<OpenImage<'_>, String> {
    validate_file(bytes)?;
    let object = dicom_object::from_reader(&bytes[PREAMBLE_LENGTH..]).map_err(format_error)?;
    let read_count = |tag: Tag| Some(object.get(tag)?.to_int::<u32>().ok()? as usize);
    let (Some(height), Some(width)) = (read_count(tags::ROWS), read_count(tags::COLUMNS)) else {
        return Err("the DICOM file contains no image".into());
    };
    if let Some(count @ 2..) = read_count(tags::NUMBER_OF_FRAMES) {
        return Err(format!("the DICOM file has {count} frames; save each frame as an image"));
    }
    let shape = Shape::new(height, width, read_count(tags::SAMPLES_PER_PIXEL).unwrap_or(1));
    let sample_bytes = read_count(tags::BITS_ALLOCATED).unwrap_or(16).min(64).div_ceil(8);
    OpenImage::new(shape, sample_bytes, WORKING_BYTES, move || {
        let pixels = object.decode_pixel_data().map_err(format_error)?;
        let samples = match pixels.photometric_interpretation() {
            interpretation if interpretation.is_monochrome() => read_monochrome(&object, &pixels)?,
            PhotometricInterpretation::Rgb if pixels.bits_allocated() == 8 => {
                let bytes = pixels.frame_data(0).map_err(format_error)?;
                Samples::U8(match pixels.planar_configuration() {
                    PlanarConfiguration::Standard => bytes.into(),
                    _ => {
                        interleave_planes(&Vec::from_iter(bytes.chunks_exact(shape.pixel_count())))
                    }
                })
            }
            other => {
                let bits = pixels.bits_allocated();
                return Err(format!("DICOM in {other} with {bits} bits is not supported"));
            }
        };
        Ok(Raster { shape, samples, layout: BandLayout::Bands })
    })
}

/// Fails if an element is longer than the file `bytes`. The parser would allocate its length first.
fn validate_file(bytes: &[u8]) -> Result<(), String> {
    let [meta_start, counted_start] = META_OFFSETS;
    let meta_length =
        bytes.get(..counted_start).and_then(<[u8]>::last_chunk).ok_or(TRUNCATED_MESSAGE)?;
    // The last meta element may start at any offset before the declared end.
    let meta_end =
        counted_start + u32::from_le_bytes(*meta_length) as usize + MAX_HEADER_LENGTH - 1;
    let meta_elements = &bytes[meta_start..meta_end.min(bytes.len())];
    // These bytes include the next header, whose 16-bit length may have the other byte order.
    let max_meta_length = bytes.len().max(u16::MAX.into());
    validate_lengths(meta_elements, EXPLICIT_LITTLE_ENDIAN_UID, max_meta_length)?;
    let mut remainder = &bytes[PREAMBLE_LENGTH..];
    let meta = FileMetaTable::from_reader(&mut remainder).map_err(format_error)?;
    validate_lengths(remainder, meta.transfer_syntax(), bytes.len())
}

/// Fails if an element of `elements` is longer than `max_length`. The parser reports other errors.
fn validate_lengths(elements: &[u8], syntax_uid: &str, max_length: usize) -> Result<(), String> {
    let syntax = TransferSyntaxRegistry.get(syntax_uid);
    // The lengths in a deflated file are unknown until it is inflated.
    let syntax = (syntax.filter(|syntax| !syntax.name().contains("Deflate")))
        .ok_or_else(|| format!("the DICOM transfer syntax {syntax_uid} is not supported"))?;
    let mut reader =
        LazyDataSetReader::new_with_ts(Cursor::new(elements), syntax).map_err(format_error)?;
    while let Some(Ok(token)) = reader.advance() {
        let length = match &token {
            LazyDataToken::ElementHeader(header) => header.len.get(),
            LazyDataToken::SequenceStart { len, .. } | LazyDataToken::ItemStart { len } => {
                len.get()
            }
            _ => None,
        };
        if length.is_some_and(|length| length as usize > max_length) {
            return Err(TRUNCATED_MESSAGE.into());
        }
        token.skip().map_err(format_error)?;
    }
    Ok(())
}

/// Returns the displayed brightness from 0 to 1, so that files with different windows are comparable.
fn read_monochrome(
    object: &DefaultDicomObject,
    pixels: &DecodedPixelData,
) -> Result<Samples, String> {
    let mut values = pixels.to_vec_frame::<f32>(0).map_err(format_error)?;
    let modality = object.get(tags::MODALITY).and_then(|element| element.to_str().ok());
    let window = pixels.window().map_err(format_error)?.and_then(<[_]>::first);
    let transform = match window.filter(|window| window.width > 0.0) {
        Some(&window) => {
            let functions = pixels.voi_lut_function().map_err(format_error)?;
            let function = functions.and_then(<[_]>::first).copied();
            WindowLevelTransform::new(function.unwrap_or(VoiLutFunction::Linear), window)
        }
        None if modality.is_some_and(|name| name.trim() == "CT") => {
            WindowLevelTransform::linear(CT_WINDOW)
        }
        // Without a window, the whole range of the stored values is displayed.
        None => {
            let rescale = pixels.rescale().map_err(format_error)?[0];
            let span = f64::from(pixels.bits_stored()).exp2() - 1.0;
            let is_signed = pixels.pixel_representation() == PixelRepresentation::Signed;
            let center = rescale.apply(if is_signed { -0.5 } else { span / 2.0 });
            let window = WindowLevel { center, width: span * rescale.slope.abs() };
            WindowLevelTransform::new(VoiLutFunction::LinearExact, window)
        }
    };
    let is_inverted =
        *pixels.photometric_interpretation() == PhotometricInterpretation::Monochrome1;
    for value in &mut values {
        let brightness = transform.apply((*value).into(), 1.0) as f32;
        *value = if is_inverted { 1.0 - brightness } else { brightness };
    }
    Ok(Samples::F32(values, NominalRange::UpTo(1.0)))
}

/// The messages of the DICOM crates name the failed step, and their sources give the cause.
fn format_error(error: impl std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.fold(format!("DICOM: {error}"), |message, cause| format!("{message}: {cause}"))
}
