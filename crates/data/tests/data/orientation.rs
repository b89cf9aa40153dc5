//! Orientation metadata. The expected results match Pillow's `ImageOps.exif_transpose`.

use flate2::write::ZlibEncoder;
use image::ImageEncoder;
use image::codecs::webp::WebPEncoder;

use super::*;

const BYTE: u16 = 1;
const SHORT: u16 = 3;
const LONG: u16 = 4;
const RATIONAL: u16 = 5;
const SIGNED_SHORT: u16 = 8;

/// The orientation value for a clockwise rotation by 90°.
const ROTATE_90: u32 = 6;
const XMP_ATTRIBUTE: &[u8] = br#"<rdf:Description tiff:Orientation="6"/>"#;
const XMP_ELEMENT: &[u8] = b"<tiff:Orientation>6</tiff:Orientation>";

/// The tag, type, count, and value or offset of a TIFF directory entry.
type IfdEntry = (u16, u16, u32, u32);

/// Returns a little-endian TIFF structure with `data` at offset 8, followed by one directory.
fn build_tiff(data: &[u8], entries: &[IfdEntry]) -> Vec<u8> {
    let mut bytes = [b"II*\0", &(8 + data.len() as u32).to_le_bytes(), data].concat();
    bytes.extend((entries.len() as u16).to_le_bytes());
    for (tag, value_type, count, value) in entries {
        bytes.extend([tag.to_le_bytes(), value_type.to_le_bytes()].as_flattened());
        bytes.extend([count.to_le_bytes(), value.to_le_bytes()].as_flattened());
    }
    [bytes, vec![0; 4]].concat()
}

fn build_exif(value_type: u16, value: u32) -> Vec<u8> {
    build_tiff(&[], &[(274, value_type, 1, value)])
}

/// Returns a 16×16 image whose top left quadrant is white.
fn create_image() -> GrayImage {
    GrayImage::from_fn(16, 16, |x, y| Luma([if x < 8 && y < 8 { 255 } else { 0 }]))
}

fn build_jpeg(exif: Option<Vec<u8>>, xmp: Option<&[u8]>) -> Vec<u8> {
    let exif = exif.map(|exif| [b"Exif\0\0", &exif[..]].concat());
    let xmp = xmp.map(|xmp| [b"http://ns.adobe.com/xap/1.0/\0", xmp].concat());
    let mut bytes = encode_image(create_image(), ImageFormat::Jpeg);
    for body in exif.iter().chain(&xmp) {
        bytes.splice(
            2..2,
            [b"\xFF\xE1", &(body.len() as u16 + 2).to_be_bytes(), &body[..]].concat(),
        );
    }
    bytes
}

fn build_webp(exif: Vec<u8>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = WebPEncoder::new_lossless(&mut bytes);
    encoder.set_exif_metadata(exif).unwrap();
    encoder.write_image(&create_image(), 16, 16, image::ExtendedColorType::L8).unwrap();
    bytes
}

fn build_tiff_with_xmp(orientation: Option<u32>) -> Vec<u8> {
    let data = [create_image().as_raw(), XMP_ELEMENT].concat();
    let fields =
        [(256, 16), (257, 16), (258, 8), (259, 1), (262, 1), (273, 8), (278, 16), (279, 256)];
    let mut entries = Vec::from_iter(fields.map(|(tag, value)| (tag, SHORT, 1, value)));
    entries.extend(orientation.map(|code| (274, SHORT, 1, code)));
    entries.push((700, BYTE, XMP_ELEMENT.len() as u32, 8 + 256));
    entries.sort_unstable();
    build_tiff(&data, &entries)
}

/// Returns whether the file `bytes` is rotated clockwise by 90° when decoded. Panics on any other
/// rotation.
#[track_caller]
fn is_rotated(bytes: &[u8]) -> bool {
    let quadrants = decode_image(bytes, Shape::new(2, 2, 1)).unwrap();
    let white_index = quadrants.iter().position(|&value| value > 128).unwrap();
    assert!(white_index <= 1, "{quadrants:?}");
    white_index == 1
}

#[test]
fn exif_orientation_of_any_numeric_type_is_applied() {
    let numerator_and_denominator = [12, 2].map(u32::to_le_bytes);
    let rational = build_tiff(numerator_and_denominator.as_flattened(), &[(274, RATIONAL, 1, 8)]);
    for exif in [build_exif(LONG, ROTATE_90), build_exif(SIGNED_SHORT, ROTATE_90), rational] {
        assert!(is_rotated(&build_jpeg(Some(exif), None)));
    }
    for exif in [build_exif(BYTE, ROTATE_90), build_exif(LONG, 256 + ROTATE_90), b"II*".to_vec()] {
        assert!(!is_rotated(&build_jpeg(Some(exif), None)));
    }
}

#[test]
fn corrupt_exif_entry_does_not_affect_the_orientation() {
    let out_of_bounds = (273, LONG, 100, 9999);
    let exif = build_tiff(&[], &[out_of_bounds, (274, SHORT, 1, ROTATE_90)]);
    assert!(is_rotated(&build_jpeg(Some(exif), None)));
}

#[test]
fn xmp_orientation_applies_only_without_an_exif_tag() {
    let exif_without_tag = build_tiff(&[], &[(296, SHORT, 1, 2)]);
    assert!(is_rotated(&build_jpeg(None, Some(XMP_ATTRIBUTE))));
    assert!(is_rotated(&build_jpeg(Some(exif_without_tag), Some(XMP_ELEMENT))));
    assert!(is_rotated(&build_tiff_with_xmp(None)));
    for code in [0, 1] {
        assert!(!is_rotated(&build_jpeg(Some(build_exif(SHORT, code)), Some(XMP_ATTRIBUTE))));
        assert!(!is_rotated(&build_tiff_with_xmp(Some(code))));
    }
}

#[test]
fn webp_exif_may_have_the_jpeg_prefix() {
    for prefix in [&b""[..], b"Exif\0\0"] {
        assert!(is_rotated(&build_webp([prefix, &build_exif(SHORT, ROTATE_90)].concat())));
    }
}

#[test]
fn png_orientation_is_read_before_and_after_the_pixels() {
    let exif = build_exif(SHORT, ROTATE_90);
    let hex = String::from_iter(exif.iter().map(|byte| format!("{byte:02x}")));
    let profile = format!("\nexif\n{:8}\n{hex}\n", exif.len());
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(profile.as_bytes()).unwrap();
    for (prefix, body) in [
        ("eXIf", &exif[..]),
        ("tEXtexif\0", &exif),
        ("tEXtRaw profile type exif\0", profile.as_bytes()),
        ("zTXtRaw profile type exif\0\0", &encoder.finish().unwrap()),
        ("iTXtXML:com.adobe.xmp\0\0\0\0\0", XMP_ATTRIBUTE),
    ] {
        let type_and_data = [prefix.as_bytes(), body].concat();
        let mut crc = flate2::Crc::new();
        crc.update(&type_and_data);
        let length = type_and_data.len() as u32 - 4;
        let chunk = [&length.to_be_bytes(), &type_and_data[..], &crc.sum().to_be_bytes()].concat();
        let png = encode_image(create_image(), ImageFormat::Png);
        // The signature and IHDR occupy the first 33 bytes, and IEND the last 12.
        for offset in [33, png.len() - 12] {
            let bytes = [&png[..offset], &chunk, &png[offset..]].concat();
            assert!(is_rotated(&bytes), "{prefix:?} at offset {offset}");
        }
    }
}
