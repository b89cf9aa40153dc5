//! Training and resuming on paths that are not UTF-8.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;

fn rename_entry(directory: &TestDirectory, old_name: &str, new_name: &[u8]) {
    fs::rename(directory.path(old_name), directory.path(OsStr::from_bytes(new_name))).unwrap();
}

#[test]
fn run_on_non_utf8_paths_keeps_classes_distinct_and_resumes() {
    let directory = TestDirectory::new();
    rename_entry(&directory, "shapes/across", b"shapes/\xea\xee\xf2");
    rename_entry(&directory, "shapes/down", b"shapes/\xeb\xe5\xe2");
    rename_entry(&directory, "shapes", b"\xe9");
    let mut command = directory.build_command(&format!("train {SMALL_OPTIONS} -o run"));
    run_to_completion(command.arg(OsStr::from_bytes(b"\xe9")))
        .assert_exit_and_stderr(0, "in 2 classes");

    let split = directory.read_text("run/split.csv");
    for row in [r"\xea\xee\xf2/0.png,\xea\xee\xf2,", r"\xeb\xe5\xe2/0.png,\xeb\xe5\xe2,"] {
        assert!(split.lines().any(|line| line.starts_with(row)), "{split}");
    }
    directory.run("train --resume run").assert_exit_and_stderr(0, "in 2 classes");
}

#[test]
fn run_that_stored_lossy_file_names_resumes() {
    let directory = TestDirectory::new();
    rename_entry(&directory, "shapes/down/0.png", b"shapes/down/\xe0.png");
    rename_entry(&directory, "shapes/down/1.png", b"shapes/down/\xe1.png");
    directory.train("-o run");
    let manifest = directory.read_text("run/state/images.jsonl");
    let lossy_manifest = manifest.replace(r"\\xe0", "\u{fffd}").replace(r"\\xe1", "\u{fffd}");
    assert_ne!(lossy_manifest, manifest);
    fs::write(directory.path("run/state/images.jsonl"), lossy_manifest).unwrap();
    directory.run_ok("train --resume run");

    let renamed_image = directory.path(OsStr::from_bytes(b"shapes/down/\xe0.png"));
    fs::copy(directory.path("shapes/down/2.png"), renamed_image).unwrap();
    directory.assert_fails("train --resume run", &[r"1 added, such as down/\xe0.png"]);
}
