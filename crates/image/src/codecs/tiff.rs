//! Decodes the TIFF files that the `image` crate rejects or reads only in part: those with extra
//! bands, several pages, signed or float values, a palette or YCbCr. Tags are those of TIFF 6.0.

use std::io::{Cursor, ErrorKind};

use flcnn_compute::Shape;
use image::metadata::Orientation;
use tiff::decoder::{DecodingResult, Limits};
use tiff::tags::Tag;
use tiff::{TiffError, TiffResult};

use super::{MAX_BYTES, MAX_BYTES_MESSAGE, OpenImage};
use crate::error::TRUNCATED_MESSAGE;
use crate::orientation::parse_xmp_code;
use crate::raster::{BandLayout, MAX_BANDS, NominalRange, Raster, Samples, interleave_planes};

// The values of `PhotometricInterpretation`.
const WHITE_IS_ZERO: u16 = 0;
const BLACK_IS_ZERO: u16 = 1;
const RGB: u16 = 2;
const PALETTE: u16 = 3;
const YCBCR: u16 = 6;
/// The value of `SampleFormat` for unsigned integers.
const UNSIGNED: u16 = 1;
/// The bits of `NewSubfileType` that mark a thumbnail or a transparency mask.
const AUXILIARY_PAGE_BITS: u32 = 0b101;
const XMP_TAG: Tag = Tag::Unknown(700);
/// Stops a file whose pages are nearly all of other sizes.
const MAX_VISITED_PAGES: usize = 4 * MAX_BANDS;

type Decoder<'a> = tiff::decoder::Decoder<Cursor<&'a [u8]>>;

/// The properties that the pages of one image share.
#[derive(Clone, Copy, PartialEq)]
struct PageFormat {
    shape: Shape,
    photometric: u16,
    bits: u16,
    is_unsigned: bool,
    /// Whether `ExtraSamples` declares one extra channel, as alpha.
    has_alpha: bool,
}

struct Page {
    index: usize,
    directory_offset: usize,
}

/// Returns `None` for a file that the `image` crate reads in full, or that neither can read.
pub fn open(bytes: &[u8]) -> Result<Option<OpenImage<'_>>, String> {
    let mut decoder = create_decoder(bytes).map_err(format_error)?;
    let format = PageFormat::read(&mut decoder).map_err(format_error)?;
    let PageFormat { shape, photometric, bits, is_unsigned, has_alpha } = format;
    let color_count = match photometric {
        _ if bits < 8 => return Ok(None),
        WHITE_IS_ZERO | BLACK_IS_ZERO | PALETTE => 1,
        RGB | YCBCR => 3,
        _ => return Ok(None),
    };
    let orientation = read_orientation(&mut decoder);
    let pages = list_pages(&mut decoder, format);
    let is_plain_rgba = photometric == RGB && has_alpha && shape.channels == 4;
    let is_plain = (shape.channels == color_count || is_plain_rgba)
        && ![PALETTE, YCBCR].contains(&photometric);
    if is_plain && pages.len() == 1 && is_unsigned && [8, 16].contains(&bits) {
        return Ok(None);
    }
    if ![8, 16, 32, 64].contains(&bits) || (photometric == YCBCR && bits != 8) {
        return Err(format!("this kind of TIFF is not supported with {bits} bits for each sample"));
    }
    // The pages of a color or transparent image are frames, of which the first is read.
    let page_count = if shape.channels == 1 { pages.len() } else { 1 };
    let shape = Shape { channels: shape.channels * page_count, ..shape };
    let layout = match shape.channels {
        _ if has_alpha && shape.channels == color_count + 1 => BandLayout::Alpha,
        _ if page_count > 1 || color_count == 3 => BandLayout::BandsOrColor(color_count),
        _ => BandLayout::Bands,
    };
    let sample_bytes = usize::from(bits / 8).max(if is_unsigned { 1 } else { 2 });
    let working_bytes = 4.0 * sample_bytes as f64 + if photometric == PALETTE { 3.0 } else { 0.0 };
    let image = OpenImage::new(shape, sample_bytes, working_bytes, move || {
        let create_raster = |samples| Raster { shape, samples, layout };
        decode_pages(bytes, &pages[..page_count], format, create_raster).map_err(format_error)
    })?;
    let decode_bytes = image.decode_bytes + bytes.len();
    Ok(Some(OpenImage { orientation, decode_bytes, ..image }))
}

fn create_decoder(bytes: &[u8]) -> TiffResult<Decoder<'_>> {
    let mut limits = Limits::default();
    limits.decoding_buffer_size = MAX_BYTES as usize;
    limits.intermediate_buffer_size = MAX_BYTES as usize;
    Ok(Decoder::new(Cursor::new(bytes))?.with_limits(limits))
}

impl PageFormat {
    fn read(decoder: &mut Decoder) -> TiffResult<Self> {
        let (width, height) = decoder.dimensions()?;
        let mut read_values =
            |tag| decoder.find_tag_unsigned_vec::<u16>(tag).map(Option::unwrap_or_default);
        let has_alpha = matches!(read_values(Tag::ExtraSamples)?[..], [1 | 2]);
        let mut read_first =
            |tag| read_values(tag).map(|values| values.first().copied().unwrap_or(1));
        Ok(Self {
            shape: Shape::new(
                height as usize,
                width as usize,
                read_first(Tag::SamplesPerPixel)?.into(),
            ),
            photometric: read_first(Tag::PhotometricInterpretation)?,
            bits: read_first(Tag::BitsPerSample)?,
            is_unsigned: read_first(Tag::SampleFormat)? == UNSIGNED,
            has_alpha,
        })
    }
}

fn read_orientation(decoder: &mut Decoder) -> Orientation {
    let code = (decoder.find_tag_unsigned(Tag::Orientation).ok().flatten())
        .or_else(|| parse_xmp_code(&decoder.get_tag_u8_vec(XMP_TAG).ok()?));
    code.and_then(Orientation::from_exif).unwrap_or(Orientation::NoTransforms)
}

/// Returns the first page, and the later pages that have its `format`.
fn list_pages(decoder: &mut Decoder, format: PageFormat) -> Vec<Page> {
    let mut pages = Vec::new();
    for index in 0..MAX_VISITED_PAGES {
        let subfile_type = decoder.find_tag_unsigned::<u32>(Tag::NewSubfileType).ok().flatten();
        let is_auxiliary = subfile_type.is_some_and(|bits| bits & AUXILIARY_PAGE_BITS != 0);
        if index == 0
            || (!is_auxiliary && PageFormat::read(decoder).is_ok_and(|page| page == format))
        {
            let directory_offset = decoder.ifd_pointer().map_or(0, |pointer| pointer.0 as usize);
            pages.push(Page { index, directory_offset });
        }
        if !decoder.more_images() || decoder.next_image().is_err() {
            break;
        }
    }
    pages
}

/// Decodes `pages` as the channels of one image.
fn decode_pages(
    bytes: &[u8],
    pages: &[Page],
    format: PageFormat,
    create_raster: impl FnOnce(Samples) -> Raster,
) -> TiffResult<Raster> {
    // The decoder rejects a palette, and drops the extra bands of RGB. It keeps all samples of gray.
    let mut bytes = bytes.to_vec();
    for page in pages.iter().filter(|_| [RGB, PALETTE].contains(&format.photometric)) {
        retag_as_gray(&mut bytes, page.directory_offset);
    }
    let mut decoder = create_decoder(&bytes)?;
    let color_map = decoder.find_tag_unsigned_vec::<u16>(Tag::ColorMap)?;
    let no_data_text = decoder.get_tag_ascii_string(Tag::GdalNodata).ok();
    let no_data = no_data_text.and_then(|text| text.trim().parse::<f32>().ok());
    let mut byte_planes = Vec::new();
    let mut float_planes = Vec::new();
    for page in pages {
        decoder.seek_to_image(page.index)?;
        let mut result = DecodingResult::U8(Vec::new());
        let plane_count = decoder.read_image_to_buffer(&mut result)?.planes;
        match result {
            DecodingResult::U8(values) => byte_planes.push(merge_planes(values, plane_count)),
            result => float_planes.push(merge_planes(convert_to_f32(result), plane_count)),
        }
    }
    if byte_planes.is_empty() {
        let mut values = merge_pages(float_planes);
        values
            .iter_mut()
            .filter(|value| Some(**value) == no_data)
            .for_each(|value| *value = f32::NAN);
        let is_sixteen_bit = format.is_unsigned && format.bits == 16;
        let range = if is_sixteen_bit { NominalRange::SixteenBit } else { NominalRange::UpTo(1.0) };
        return Ok(create_raster(Samples::F32(values, range)));
    }
    let mut values = merge_pages(byte_planes);
    let mut is_expanded = false;
    match (format.photometric, color_map) {
        (YCBCR, _) => values.chunks_exact_mut(format.shape.channels).for_each(convert_ycbcr_to_rgb),
        (PALETTE, Some(map))
            if values.len() == format.shape.pixel_count() && map.len() == 3 * 256 =>
        {
            let get_color = |&index: &u8| {
                [0, 1, 2].map(|color| (map[256 * color + usize::from(index)] >> 8) as u8)
            };
            values = values.iter().flat_map(get_color).collect();
            is_expanded = true;
        }
        _ => {}
    }
    let mut raster = create_raster(Samples::U8(values));
    raster.shape.channels *= if is_expanded { 3 } else { 1 };
    Ok(raster)
}

/// Converts `values` from `plane_count` consecutive planes to HWC order.
fn merge_planes<T: Copy>(values: Vec<T>, plane_count: usize) -> Vec<T> {
    match plane_count {
        1 => values,
        _ => interleave_planes(&Vec::from_iter(values.chunks(values.len() / plane_count))),
    }
}

fn merge_pages<T: Copy>(mut pages: Vec<Vec<T>>) -> Vec<T> {
    if pages.len() == 1 { pages.swap_remove(0) } else { interleave_planes(&pages) }
}

fn convert_to_f32(result: DecodingResult) -> Vec<f32> {
    macro_rules! convert {
        ($($variant:ident),*) => {
            match result {
                DecodingResult::F32(values) => values,
                DecodingResult::F16(values) => values.into_iter().map(f32::from).collect(),
                $(DecodingResult::$variant(values) => values.into_iter().map(|value| value as f32).collect(),)*
            }
        };
    }
    convert!(U8, U16, U32, U64, I8, I16, I32, I64, F64)
}

/// Applies the full-range BT.601 conversion, which is the default of TIFF 6.0, section 21.
fn convert_ycbcr_to_rgb(pixel: &mut [u8]) {
    let luma = f32::from(pixel[0]);
    let [blue, red] = [pixel[1], pixel[2]].map(|chroma| f32::from(chroma) - 128.0);
    let offsets = [1.402 * red, -0.344136 * blue - 0.714136 * red, 1.772 * blue];
    pixel[..3].copy_from_slice(&offsets.map(|offset| (luma + offset + 0.5) as u8));
}

/// Sets `PhotometricInterpretation` to black-is-zero in the directory at `directory_offset`.
fn retag_as_gray(bytes: &mut [u8], directory_offset: usize) {
    let is_big_endian = bytes.starts_with(b"MM");
    let encode = |value: u16| if is_big_endian { value.to_be_bytes() } else { value.to_le_bytes() };
    // The sizes of the entry count and of an entry, and the offset of the value within an entry.
    let is_big_tiff = bytes[2..4] == encode(43);
    let [count_size, entry_size, value_offset] = if is_big_tiff { [8, 20, 12] } else { [2, 12, 8] };
    let tag = encode(Tag::PhotometricInterpretation.to_u16());
    let entries = bytes.get_mut(directory_offset + count_size..).unwrap_or_default();
    if let Some(entry) = entries.chunks_exact_mut(entry_size).find(|entry| entry.starts_with(&tag))
    {
        entry[value_offset..][..2].copy_from_slice(&encode(BLACK_IS_ZERO));
    }
}

fn format_error(error: TiffError) -> String {
    match error {
        TiffError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => {
            TRUNCATED_MESSAGE.into()
        }
        TiffError::LimitsExceeded => MAX_BYTES_MESSAGE.into(),
        error => format!("TIFF: {error}"),
    }
}
