//! Scans JPEG markers for the properties that the decoder does not report. The decoder accepts a
//! truncated file, and fills the missing pixels with gray.

const PROGRESSIVE_FRAME: u8 = 0xC2;
const END_OF_IMAGE: u8 = 0xD9;
const START_OF_SCAN: u8 = 0xDA;

/// Returns whether the marker sequence of the JPEG file `bytes` reaches an end-of-image marker.
///
/// Checking the last bytes is insufficient: cameras append data after that marker, and an embedded
/// thumbnail has a separate end-of-image marker.
pub(crate) fn is_complete(bytes: &[u8]) -> bool {
    iter_markers(bytes).any(|marker| marker == END_OF_IMAGE)
}

/// Returns whether the JPEG file `bytes` is progressive, so that its decoder buffers all coefficients.
pub(crate) fn is_progressive(bytes: &[u8]) -> bool {
    let mut header_markers = iter_markers(bytes).take_while(|&marker| marker != START_OF_SCAN);
    header_markers.any(|marker| marker == PROGRESSIVE_FRAME)
}

/// Yields the second byte of each marker outside a segment (ITU-T T.81, annex B).
fn iter_markers(mut bytes: &[u8]) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        bytes = &bytes[memchr::memchr(0xFF, bytes)? + 1..];
        let marker = *bytes.first()?;
        // These markers start a segment, whose length includes the two length bytes.
        if let [0xC0..=0xCF | 0xDA..=0xFE, high, low, ..] = *bytes {
            let length = usize::from(u16::from_be_bytes([high, low]));
            bytes = bytes.get(1 + length..).unwrap_or_default();
        }
        Some(marker)
    })
}
