//! Corrupt containers, and archive members with the same path.

use super::*;

const TAR_BLOCK_SIZE: usize = 512;

/// Returns a copy of `bytes` with one bit of the first occurrence of `pattern` flipped.
fn flip_bit(bytes: &[u8], pattern: &[u8]) -> Vec<u8> {
    let mut corrupt_bytes = bytes.to_vec();
    corrupt_bytes[find_offset(bytes, pattern)] ^= 1;
    corrupt_bytes
}

#[test]
fn npz_array_with_wrong_crc_is_rejected() {
    let valid_bytes = build_stored_zip(&[
        (b"x_train.npy", build_npy("|u1", "2, 2, 2", *b"pixelsXY")),
        (b"y_train.npy", build_npy("|S3", "2", *b"catbat")),
        (b"classes.npy", build_npy("|S3", "3", *b"batcatdog")),
    ]);
    assert_eq!(open_bytes("set.npz", &valid_bytes).unwrap().train.len(), 2);
    for (array, pattern) in [("x_train", "pixels"), ("y_train", "catbat"), ("classes", "dog")] {
        let error = open_bytes("set.npz", &flip_bit(&valid_bytes, pattern.as_bytes())).unwrap_err();
        assert_contains(error, &format!("set.npz: array `{array}`: Invalid checksum"));
    }
}

#[test]
fn npz_with_duplicate_array_names_is_rejected() {
    let bytes = build_stored_zip(&[
        (b"images.npy", build_npy("|u1", "2, 1, 1", [1, 2])),
        (b"images.npy", build_npy("|u1", "2, 1, 1", [3, 4])),
        (b"labels.npy", build_npy("|u1", "2", [0, 1])),
    ]);
    assert_contains(open_bytes("set.npz", &bytes).unwrap_err(), "arrays have the same name");
}

#[test]
fn zip_gzip_and_png_checksums_are_verified() {
    let members: [(&[u8], _); 1] = [(b"a/1.pgm", b"P5 2 3 255 pixels".to_vec())];
    let error =
        open_bytes("set.zip", &flip_bit(&build_stored_zip(&members), b"pixels")).unwrap_err();
    assert_contains(error, "set.zip: a/1.pgm: Invalid checksum");

    // The CRC-32 is the first half of the 8-byte trailer (RFC 1952, section 2.3).
    let compress_with_wrong_crc = |bytes: &[u8]| {
        let mut compressed = compress_gzip(bytes);
        *compressed.iter_mut().nth_back(7).unwrap() ^= 1;
        compressed
    };
    let error = open_bytes("set.tgz", &compress_with_wrong_crc(&build_tar(&members))).unwrap_err();
    assert_contains(error, "checksum");

    let directory = TestDirectory::new();
    directory.write("train-labels-idx1-ubyte", build_idx(&[1], &[0]));
    let images = compress_with_wrong_crc(&build_idx(&[1, 1, 1], &[0]));
    directory.write("train-images-idx3-ubyte.gz", images);
    directory.assert_open_fails("checksum");

    // The CRC of the last IDAT chunk precedes the 12 bytes of IEND.
    let mut png = build_gray_png(1);
    *png.iter_mut().nth_back(12).unwrap() ^= 1;
    assert_contains(decode_image(&png, Shape::new(8, 8, 1)).unwrap_err(), "CRC");
}

#[test]
fn tar_with_missing_or_early_end_marker_is_reported() {
    let complete = build_tar(&[
        (b"a/1.png", build_gray_png(1)),
        (b"b/1.png", build_gray_png(2)),
        (b"c/1.png", build_gray_png(3)),
    ]);
    assert!(open_bytes("set.tar", &complete).unwrap().notes.is_empty());

    // Each member is one header block and one data block.
    let third_header_offset = 4 * TAR_BLOCK_SIZE;
    let truncated = complete[..third_header_offset].to_vec();
    let mut zeroed = complete;
    zeroed[third_header_offset..][..TAR_BLOCK_SIZE].fill(0);
    for (bytes, problem) in [(truncated, "has no"), (zeroed, "has data after its")] {
        for (name, bytes) in [("set.tgz", compress_gzip(&bytes)), ("set.tar", bytes)] {
            let data = open_bytes(name, &bytes).unwrap();
            assert_eq!(data.classes, ["a", "b"]);
            assert_contains(
                data.notes.concat(),
                &format!("{name} {problem} end-of-archive marker"),
            );
        }
    }
}

#[test]
fn archive_member_never_overwrites_another() {
    for (archive_name, build_archive) in
        [("set.tar", build_tar as fn(&[(&[u8], Vec<u8>)]) -> _), ("set.zip", build_stored_zip)]
    {
        let open_pair = |first_name: &str, second_name: &str, second_brightness| {
            let bytes = build_archive(&[
                (b"b/1.png", build_gray_png(9)),
                (first_name.as_bytes(), build_gray_png(1)),
                (second_name.as_bytes(), build_gray_png(second_brightness)),
            ]);
            open_bytes(archive_name, &bytes)
        };
        for name in ["a/1.png", "./a//1.png", "b/../a/1.png", "a/1.png/2.png"] {
            let error = open_pair("a/1.png", name, 2).unwrap_err();
            assert_contains(error, &format!("{archive_name}: {name}: the path collides"));
        }
        assert_eq!(open_pair("a/1.png", "a/1.png", 1).unwrap().train.len(), 2);
        assert_eq!(open_pair("a/.DS_Store", "a/.DS_Store", 2).unwrap().train.len(), 1);

        // The result depends on whether the file system of the cache is case-sensitive.
        for name in ["a/1.PNG", "A/2.png"] {
            match open_pair("a/1.png", name, 2) {
                Ok(data) => {
                    assert!(data.examples().any(|(_, example)| data.train.name(example) == name))
                }
                Err(error) => assert_contains(error, "the path collides"),
            }
        }
    }
}
