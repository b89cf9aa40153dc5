//! The lossless conversion between names, which are bytes in any encoding, and text.
//!
//! A UTF-8 name is unchanged. In any other name, each non-ASCII byte becomes an escape such as
//! `\xe9`. A backslash that would be read as the start of an escape becomes `\x5c`, so distinct
//! names have distinct texts.

use std::borrow::Cow;
use std::path::{Path, PathBuf, is_separator};

const ESCAPE_LENGTH: usize = 4;

/// Returns the text of one `name`: a path component, a label or a table cell.
pub fn escape_name(name: &[u8]) -> String {
    // Legacy encodings contain valid UTF-8 sequences by chance. Those are not decoded.
    let is_utf8 = str::from_utf8(name).is_ok();
    let mut text = Vec::with_capacity(name.len());
    for (index, &byte) in name.iter().enumerate() {
        if (!is_utf8 && !byte.is_ascii()) || parse_escape(&name[index..]).is_some() {
            text.extend(format!("\\x{byte:02x}").bytes());
        } else {
            text.push(byte);
        }
    }
    String::from_utf8(text).expect("every invalid byte was escaped")
}

/// The inverse of [`escape_name`] and [`escape_path_bytes`].
pub fn unescape_bytes(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    let mut remaining = text.as_bytes();
    while let Some(&first) = remaining.first() {
        let escaped_byte = parse_escape(remaining);
        bytes.push(escaped_byte.unwrap_or(first));
        remaining = &remaining[escaped_byte.map_or(1, |_| ESCAPE_LENGTH)..];
    }
    bytes
}

/// Returns the byte that the escape at the start of `text` encodes, if there is one.
fn parse_escape(text: &[u8]) -> Option<u8> {
    let [b'\\', b'x', high, low, ..] = *text else { return None };
    let parse_digit = |digit| b"0123456789abcdef".iter().position(|&known| known == digit);
    let byte = (16 * parse_digit(high)? + parse_digit(low)?) as u8;
    (byte == b'\\' || !byte.is_ascii()).then_some(byte)
}

/// Returns `path` as text, as datasets name it: in a component
/// that is not UTF-8, each non-ASCII byte is an escape such as `\xe9`. Distinct paths have distinct
/// texts.
pub fn escape_path(path: &Path) -> Cow<'_, str> {
    escape_path_bytes(path.as_os_str().as_encoded_bytes())
}

/// Applies [`escape_name`] to each component of `path`.
pub fn escape_path_bytes(path: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(path) {
        Ok(text) if !text.contains('\\') => text.into(),
        _ => path.split_inclusive(|&byte| is_separator(byte.into())).map(escape_name).collect(),
    }
}

/// The inverse of [`escape_path`]. On Windows, where a backslash is a separator, `text` is the path.
pub fn unescape_path(text: &str) -> PathBuf {
    if cfg!(windows) { text.into() } else { convert_to_path(&unescape_bytes(text)).into_owned() }
}

/// Returns the path with these `bytes`. The file systems of Windows and macOS accept only Unicode
/// names, so on those, the bytes of any other name are written as `%e9`.
pub fn convert_to_path(bytes: &[u8]) -> Cow<'_, Path> {
    #[cfg(unix)]
    if !cfg!(target_vendor = "apple") {
        use std::os::unix::ffi::OsStrExt;
        return Path::new(std::ffi::OsStr::from_bytes(bytes)).into();
    }
    let convert_component = |component: &[u8]| match str::from_utf8(component) {
        Ok(text) => text.to_owned(),
        Err(_) => escape_name(component).replace("\\x", "%").replace('\\', "%5c"),
    };
    let components = bytes.split_inclusive(|&byte| byte == b'/');
    PathBuf::from(String::from_iter(components.map(convert_component))).into()
}

/// Converts the separators of a Windows `path` to slashes.
pub fn replace_backslashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_invalid_utf8_and_ambiguous_backslashes_are_escaped() {
        for name in ["café", "猫", r"a\b", r"\x1b", r"\xE9", r"\xe"] {
            assert_eq!(escape_name(name.as_bytes()), name);
        }
        assert_eq!(escape_name(b"caf\xe9"), r"caf\xe9");
        assert_eq!(escape_name(br"caf\xe9"), r"caf\x5cxe9");
        assert_eq!(escape_name(b"\xea\xcc\x81"), r"\xea\xcc\x81");
        assert_eq!(escape_path_bytes(b"\xc3\xa9/\xe9.png"), r"é/\xe9.png");
    }

    #[test]
    fn every_short_path_round_trips() {
        let alphabet = b"\\x5ce/\xc3\xa9";
        for length in 0..=6 {
            for combination in 0..8usize.pow(length) {
                let select_byte = |index| alphabet[(combination >> (3 * index)) & 7];
                let path = Vec::from_iter((0..length).map(select_byte));
                assert_eq!(unescape_bytes(&escape_path_bytes(&path)), path);
            }
        }
    }
}
