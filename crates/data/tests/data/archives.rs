//! Zip and tar archives.

use super::*;

/// Returns a tar archive of `directory`, in which symlinks remain symlinks.
fn archive_directory(directory: &TestDirectory) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    builder.follow_symlinks(false);
    builder.append_dir_all(".", directory.root()).unwrap();
    builder.into_inner().unwrap()
}

#[test]
fn archive_equals_its_directory_and_is_rejected_if_truncated() {
    let image_paths = "w/train/a/1.png w/train/b/1.png w/val/b/1.png __MACOSX/w/train/a/._1.png";
    let directory = TestDirectory::with_images(image_paths);
    let expected = describe_examples(&directory.open_dataset());
    let list_members = |separator| {
        let read_member =
            |path: &str| (path.replace('/', separator), fs::read(directory.join(path)).unwrap());
        Vec::from_iter(image_paths.split(' ').map(read_member))
    };
    for (name, bytes) in [
        ("set.zip", build_zip(&list_members("/"))),
        ("set.ZIP", build_zip(&list_members("\\"))),
        ("set.tar", archive_directory(&directory)),
        ("set.tar.gz", compress_gzip(&archive_directory(&directory))),
    ] {
        let data = open_bytes(name, &bytes).unwrap();
        assert_eq!(data.name, "set", "{name}");
        assert_eq!(describe_examples(&data), expected, "{name}");
        // The truncated file ends inside a 512-byte tar block.
        let truncated = &bytes[..bytes.len() / 3 / 512 * 512 + 100];
        assert_contains(open_bytes(name, truncated).unwrap_err(), &format!("{name}: "));
    }
}

#[test]
fn error_names_the_path_inside_the_archive() {
    let directory = TestDirectory::new();
    let path = directory.write("set.zip", build_zip(&[("w/data_batch_1.bin", vec![0; 9])]));
    let member_path = path.join("w").join("data_batch_1.bin");
    assert_contains(
        open_path(&path).unwrap_err(),
        &format!("{}: truncated", member_path.display()),
    );
}

#[test]
fn members_are_never_extracted_outside_the_cache() {
    let directory = TestDirectory::new();
    let members = ["a/1.png", "../../../../a/2.png"].map(|name| (name, build_gray_png(1)));
    let path = directory.write("set.zip", build_zip(&members));
    let reading =
        Reading { cache: Some(Cache::new(directory.join("cache"), 0)), ..Reading::default() };
    let data = Dataset::read(&path, &Sizing::Auto, &reading).unwrap();
    assert_eq!(
        list_skipped_files(&data),
        ["../../../../a/2.png: the path points outside the archive"]
    );
    assert!(!directory.join("a").exists());
}

#[cfg(unix)]
#[test]
fn symlinks_are_followed_only_within_the_archive() {
    let directory = TestDirectory::with_images("a/1.png");
    let external_directory = TestDirectory::with_images("external.png");
    for (link, target) in [
        ("a/2.png", PathBuf::from("1.png")),
        ("a/3.png", external_directory.join("external.png")),
        ("a/up", PathBuf::from("..")),
    ] {
        std::os::unix::fs::symlink(target, directory.join(link)).unwrap();
    }
    let path = external_directory.write("set.tar", archive_directory(&directory));
    let data = open_path(&path).unwrap();
    assert_eq!((data.train.len(), data.skipped.len()), (2, 2));
}

#[test]
fn decompression_bomb_is_rejected_by_its_declared_size() {
    for (entry_type, expected_message) in [
        (tar::EntryType::Regular, "200 times its size"),
        (tar::EntryType::GNULongName, "limit of 1 MiB"),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_path("a/1.png").unwrap();
        header.set_entry_type(entry_type);
        header.set_size(5_000_000_000);
        header.set_cksum();
        let bytes = compress_gzip(&[header.as_bytes(), &[b'a'; 2 << 20][..]].concat());
        assert_contains(open_bytes("set.tgz", &bytes).unwrap_err(), expected_message);
    }
    // The uncompressed size is 24 bytes after the central directory's signature (APPNOTE.TXT, 4.3.12).
    let mut bytes = build_zip(&[("a/1.png", vec![0; 99])]);
    let size_offset = find_offset(&bytes, b"PK\x01\x02") + 24;
    bytes[size_offset..][..4].copy_from_slice(&4_000_000_000u32.to_le_bytes());
    for name in ["set.zip", "set.npz"] {
        assert_contains(open_bytes(name, &bytes).unwrap_err(), "200 times its size");
    }
}
