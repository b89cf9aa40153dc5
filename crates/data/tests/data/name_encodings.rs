//! Names that are not UTF-8, in directories, archives, tables and arrays.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;

/// Raw paths and their expected escaped text. Some paths collide under lossy or CP437 decoding.
const PATHS: [(&[u8], &str); 6] = [
    (b"\xea\xee\xf2/\xe0.png", r"\xea\xee\xf2/\xe0.png"),
    (b"\xea\xee\xf2/\xe1.png", r"\xea\xee\xf2/\xe1.png"),
    (b"\xeb\xe5\xe2/\xe0.png", r"\xeb\xe5\xe2/\xe0.png"),
    (b"caf\x82/image.png", r"caf\x82/image.png"),
    ("café/image.png".as_bytes(), "café/image.png"),
    // Shift JIS, in which the second byte of a character may equal a backslash.
    (b"\x95\\/image.png", r"\x95\/image.png"),
];

fn write_files(files: &[(&[u8], Vec<u8>)]) -> TestDirectory {
    let directory = TestDirectory::new();
    for (name, content) in files {
        directory.write(OsStr::from_bytes(name), content);
    }
    directory
}

/// Returns the name and class of each image, ordered by brightness.
fn list_images(data: &Dataset) -> Vec<(&str, &str)> {
    let mut examples = data.train.members().to_vec();
    examples.sort_by_key(|&example| data.train.image(example)[0]);
    let describe_example = |example| (data.train.name(example), get_class_name(data, example));
    examples.into_iter().map(describe_example).collect()
}

fn create_images<'a>(paths: impl IntoIterator<Item = &'a [u8]>) -> Vec<(&'a [u8], Vec<u8>)> {
    paths.into_iter().zip((0..).map(build_gray_png)).collect()
}

#[test]
fn distinct_bytes_are_distinct_names_in_directories_and_archives() {
    let files = create_images(PATHS.map(|(path, _)| path));
    let expected = PATHS.map(|(_, text)| (text, text.split_once('/').unwrap().0));
    let from_directory = write_files(&files).open_dataset();
    assert_eq!(list_images(&from_directory), expected);
    for (name, bytes) in [("set.tar", build_tar(&files)), ("set.zip", build_stored_zip(&files))] {
        let from_archive = open_bytes(name, &bytes).unwrap();
        assert_eq!(list_images(&from_archive), expected, "{name}");
        assert_eq!(describe_examples(&from_archive), describe_examples(&from_directory), "{name}");
    }
}

#[test]
fn literal_escape_sequence_is_distinct_from_the_escaped_byte() {
    let files = create_images([&b"\xe9/1.png"[..], br"\xe9/1.png", br"a\b/1.png"]);
    let expected =
        [(r"\xe9/1.png", r"\xe9"), (r"\x5cxe9/1.png", r"\x5cxe9"), (r"a\b/1.png", r"a\b")];
    assert_eq!(list_images(&write_files(&files).open_dataset()), expected);
    assert_eq!(list_images(&open_bytes("set.tar", &build_tar(&files)).unwrap()), expected);
}

#[test]
fn table_matches_names_by_bytes_or_by_escapes() {
    let directory =
        write_files(&create_images([&b"i/\xe0.png"[..], b"i/\xe1.png", br"i/\xe0.png"]));
    let expected =
        [(r"i/\xe0.png", r"\xea"), (r"i/\xe1.png", r"\xeb"), (r"i/\x5cxe0.png", r"\x5cxea")];
    let escaped_rows = String::from_iter(expected.map(|(path, label)| format!("{path},{label}\n")));
    for rows in [
        &b"i/\xe0.png,\xea\ni/\xe1.png,\xeb\ni/\\xe0.png,\\xea"[..],
        b"\xe0,\xea\r\ni\\\xe1.PNG,\xeb\r\n\\xe0,\\xea",
        escaped_rows.as_bytes(),
    ] {
        directory.write("labels.csv", [b"path,label\n", rows].concat());
        assert_eq!(list_images(&directory.open_dataset()), expected, "{}", rows.escape_ascii());
    }
}

#[test]
fn windows_separator_is_not_parsed_as_an_escape_sequence() {
    let directory = TestDirectory::with_images("images/xab.png images/xcd.png");
    directory.write("labels.csv", "path,label\nimages\\xab.png,a\nimages\\xcd.png,b");
    assert_eq!(directory.open_dataset().train.len(), 2);
}

#[test]
fn npz_byte_strings_are_escaped() {
    let images = build_npy("|u1", "2, 1, 1", [0, 1]);
    let bytes = build_zip(&[("x.npy", images), ("y.npy", build_npy("|S2", "2", *b"\xea\0\xeb\0"))]);
    assert_eq!(open_bytes("set.npz", &bytes).unwrap().classes, [r"\xea", r"\xeb"]);
}

#[test]
fn paths_of_skipped_files_and_errors_are_escaped() {
    let directory =
        write_files(&[(b"\xe9/a/1.png", build_gray_png(0)), (b"\xe9/a/\xe0.png", Vec::new())]);
    let root = directory.join(OsStr::from_bytes(b"\xe9"));
    let data = open_path(&root).unwrap();
    assert_eq!(data.name, r"\xe9");
    assert_eq!(list_skipped_files(&data), [r"a/\xe0.png: the file is empty"]);
    assert_contains(open_path(&root.join("absent")).unwrap_err(), r"/\xe9/absent: ");
}
