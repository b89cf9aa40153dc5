//! Reads an image's orientation from its metadata, by the rules of Pillow's `exif_transpose`, which
//! the deployment code in the docs calls: the EXIF tag if it is present, otherwise the XMP property.

use std::io::Cursor;

use exif::{In, Tag, Value};
use image::codecs::tiff::TiffDecoder;
use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};

const EXIF_PREFIX: &[u8] = b"Exif\0\0";
const XMP_PROPERTY: &[u8] = b"tiff:Orientation";

#[derive(Default)]
struct Metadata {
    exif: Option<Vec<u8>>,
    xmp: Option<Vec<u8>>,
}

/// Returns the orientation of the file `bytes`, which `decoder` has opened. Corrupt metadata counts
/// as absent, since the pixels are still valid.
pub(crate) fn read_orientation(
    bytes: &[u8],
    format: ImageFormat,
    decoder: &mut impl ImageDecoder,
) -> Orientation {
    let metadata = match format {
        ImageFormat::Png => read_png_metadata(bytes).unwrap_or_default(),
        ImageFormat::Jpeg | ImageFormat::WebP => Metadata {
            exif: decoder.exif_metadata().ok().flatten(),
            xmp: decoder.xmp_metadata().ok().flatten(),
        },
        ImageFormat::Tiff => match decoder.orientation() {
            // The decoder returns `NoTransforms` for an absent tag too. EXIF data has the TIFF layout.
            Ok(Orientation::NoTransforms) | Err(_) => {
                // The limits of `decoder` reject a tag that is large relative to the pixels.
                let xmp_decoder = TiffDecoder::new(Cursor::new(bytes)).ok();
                let xmp = xmp_decoder.and_then(|mut decoder| decoder.xmp_metadata().ok()?);
                Metadata { exif: xmp.is_some().then(|| bytes.to_vec()), xmp }
            }
            Ok(orientation) => return orientation,
        },
        _ => Metadata::default(),
    };
    let exif_code = metadata.exif.and_then(parse_exif_code);
    let code = exif_code.or_else(|| parse_xmp_code(&metadata.xmp?));
    code.and_then(Orientation::from_exif).unwrap_or(Orientation::NoTransforms)
}

/// Swaps the height and the width if `orientation` transposes the image.
pub(crate) fn orient_size([height, width]: [usize; 2], orientation: Orientation) -> [usize; 2] {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    match orientation {
        Rotate90 | Rotate90FlipH | Rotate270 | Rotate270FlipH => [width, height],
        _ => [height, width],
    }
}

/// Returns `None` if the orientation tag is absent, and 0 if its value is not a small integer.
fn parse_exif_code(mut data: Vec<u8>) -> Option<u8> {
    let prefix_count = data.chunks(EXIF_PREFIX.len()).take_while(|&c| c == EXIF_PREFIX).count();
    data.drain(..prefix_count * EXIF_PREFIX.len());
    let result = exif::Reader::new().continue_on_error(true).read_raw(data);
    let exif = result.or_else(|error| error.distill_partial_result(drop)).ok()?;
    let field = exif
        .fields()
        .find(|field| field.tag == Tag::Orientation && field.ifd_num == In::PRIMARY)?;
    let number: f64 = match &field.value {
        Value::Short(values) => (*values.first()?).into(),
        Value::Long(values) => (*values.first()?).into(),
        Value::SByte(values) => (*values.first()?).into(),
        Value::SShort(values) => (*values.first()?).into(),
        Value::SLong(values) => (*values.first()?).into(),
        Value::Float(values) => (*values.first()?).into(),
        Value::Double(values) => *values.first()?,
        Value::Rational(values) => values.first()?.to_f64(),
        Value::SRational(values) => values.first()?.to_f64(),
        Value::Byte(_) | Value::Ascii(_) | Value::Undefined(..) => 0.0,
        Value::Unknown(..) => return None,
    };
    Some((1..=8).find(|&code| f64::from(code) == number).unwrap_or(0))
}

/// Returns the value of [`XMP_PROPERTY`], which is either an XML attribute or an element.
pub(crate) fn parse_xmp_code(xmp: &[u8]) -> Option<u8> {
    memchr::memmem::find_iter(xmp, XMP_PROPERTY).find_map(|offset| {
        match xmp[offset + XMP_PROPERTY.len()..] {
            [b'=', b'"', digit @ b'0'..=b'9', ..] | [b'>', digit @ b'0'..=b'9', ..] => {
                Some(digit - b'0')
            }
            _ => None,
        }
    })
}

/// Reads the chunks both before and after the pixels, which `image` does not. No pixels are inflated.
fn read_png_metadata(bytes: &[u8]) -> Option<Metadata> {
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_ignore_iccp_chunk(true);
    let mut reader = decoder.read_info().ok()?;
    // Only the first frame of an animation is used, so chunks after it do not apply.
    if reader.info().animation_control.is_none_or(|animation| animation.num_frames <= 1) {
        // After an error, the chunks that precede it are still available.
        reader.finish().ok();
    }
    let info = reader.info();
    let exif = (info.exif_metadata.as_deref().map(Vec::from))
        // A `tEXt` chunk is Latin-1, so each character is one byte.
        .or_else(|| find_png_text(info, "exif")?.chars().map(|c| u8::try_from(c).ok()).collect())
        .or_else(|| decode_raw_profile(&find_png_text(info, "Raw profile type exif")?));
    Some(Metadata { exif, xmp: find_png_text(info, "XML:com.adobe.xmp").map(String::into_bytes) })
}

/// Returns the text of a `tEXt`, `zTXt` or `iTXt` chunk. Unlike `get_text`, `decompress_text` limits
/// the size of its output.
fn find_png_text(info: &png::Info, keyword: &str) -> Option<String> {
    if let Some(chunk) = info.utf8_text.iter().rfind(|chunk| chunk.keyword == keyword) {
        let mut chunk = chunk.clone();
        return chunk.decompress_text().and_then(|()| chunk.get_text()).ok();
    }
    if let Some(chunk) = info.compressed_latin1_text.iter().rfind(|chunk| chunk.keyword == keyword)
    {
        let mut chunk = chunk.clone();
        return chunk.decompress_text().and_then(|()| chunk.get_text()).ok();
    }
    let chunk = info.uncompressed_latin1_text.iter().rfind(|chunk| chunk.keyword == keyword)?;
    Some(chunk.text.clone())
}

/// ImageMagick's profile format: three header lines, then the bytes in hexadecimal.
fn decode_raw_profile(text: &str) -> Option<Vec<u8>> {
    let characters = text.splitn(4, '\n').nth(3)?.chars().filter(|c| !c.is_ascii_whitespace());
    let digits: Vec<_> = characters.map(|c| c.to_digit(16)).collect::<Option<_>>()?;
    Some(digits.as_chunks().0.iter().map(|[high, low]| (16 * high + low) as u8).collect())
}
