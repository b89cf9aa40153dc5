//! Class directories and split directories.

use super::*;

/// Opens a directory with an image at each of the whitespace-separated `image_paths`.
#[track_caller]
fn open_layout(image_paths: &str) -> Dataset {
    TestDirectory::with_images(image_paths).open_dataset()
}

#[test]
fn top_level_directories_are_classes_in_natural_order() {
    let data = open_layout("10/a.png 2/deep/er/a.png 2/test_1.JPG 1/bare 猫/a.png");
    assert_eq!(data.classes, ["1", "2", "10", "猫"]);
    assert_eq!(list_labels(&data.train), [0, 1, 1, 2, 3]);
    assert!(data.val.is_empty() && data.test.is_empty() && data.notes.is_empty());
}

#[test]
fn split_and_wrapper_directories_are_not_classes() {
    for (image_paths, expected_test_count) in [
        (
            "seg_train/seg_train/a/1.png seg_train/seg_train/b/1.png seg_test/seg_test/b/1.png \
             seg_pred/seg_pred/1.png",
            1,
        ),
        ("training_set/a/1.png training_set/b/1.png testset/b/1.png", 1),
        ("train/a/1.png train/b/1.png test1/1.png", 0),
        ("train/a/1.png train/b/1.png dev/b/1.png", 0),
        ("Set/train/a/1.png Set/train/b/1.png Set/test/b/1.png examples/1.png", 1),
        ("a/train/1.png a/test/1.png b/train/1.png b/test/1.png", 2),
    ] {
        let data = open_layout(image_paths);
        assert_eq!(data.classes, ["a", "b"], "{image_paths}");
        assert_eq!([data.train.len(), data.test.len()], [2, expected_test_count], "{image_paths}");
    }
    let directory = TestDirectory::with_images("train_images/1.png test_images/1.png");
    directory.assert_open_fails("seem to be splits");
}

#[test]
fn class_names_are_unicode_normalized() {
    let data = open_layout("train/caf\u{e9}/1.png train/tea/1.png val/cafe\u{301}/1.png");
    assert_eq!(list_labels(&data.val), [0]);
    assert!(data.skipped.is_empty());
}

#[test]
fn class_limit_is_checked_before_decoding() {
    let directory = TestDirectory::new();
    for class_index in 0..=MAX_CLASSES {
        directory.write(format!("{class_index}/empty.png"), "");
    }
    directory.assert_open_fails("over the limit of 10000 classes");
}

#[test]
fn hidden_system_and_run_files_are_ignored_at_every_depth() {
    let directory = TestDirectory::with_images(
        "w/a/1.png w/b/1.png w/a/._1.png w/a/.ipynb_checkpoints/1.png __MACOSX/w/a/1.png \
         w/b/Thumbs.db w/a/.DS_Store runs/w-1/plot.png w/runs/w-1/plot.png",
    );
    // The text starts with the signature of BMP.
    directory.write("w/a/README.md", "BMW and other cars");
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["a", "b"]);
    assert_eq!((data.train.len(), data.skipped.len(), data.notes.len()), (2, 0, 0));
}

#[test]
fn classes_may_be_named_like_splits_or_runs() {
    let data = open_layout("bus/1.png runs/1.png test/1.png train/1.png");
    assert_eq!(data.classes, ["bus", "runs", "test", "train"]);
    let data = open_layout("bus/1.png train/steam/1.png train/diesel/1.png");
    assert_eq!(data.classes, ["bus", "train"]);
    assert_contains(&data.notes[0], "train is read as one class");
}

#[test]
fn splits_match_classes_by_name() {
    let directory = TestDirectory::with_images(
        "w/Training/a/1.png w/Training/b/1.png w/VALID/b/1.png w/test/test/b/1.png \
         w/test/test/c/1.png w/extra/1.png w/cover.png",
    );
    fs::create_dir(directory.join("w/VALID/a")).unwrap();
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["a", "b"]);
    assert_eq!([&data.train, &data.val, &data.test].map(list_labels), [&[0, 1][..], &[1], &[1]]);
    assert_eq!(
        list_skipped_files(&data),
        ["w/cover.png: not in a class directory", "w/test/test/c/1.png: train has no class \"c\""]
    );
    assert_contains(&data.notes[0], "w/extra is not train, val or test");
    assert_contains(&data.notes[1], "1 test images were skipped, because train has no class \"c\"");
}

#[test]
fn unlabelled_test_directory_is_skipped_with_a_note() {
    let data = open_layout("train/a/1.png train/b/1.png test/1.png test/2.png");
    assert_eq!((data.train.len(), data.test.len()), (2, 0));
    assert_contains(&data.notes[0], "predict");
}

#[test]
fn dataset_may_have_one_class_or_only_a_test_split() {
    assert_eq!(open_layout("cat/1.png").classes, ["cat"]);
    let data = open_layout("test/a/1.png test/b/1.png");
    assert!(data.train.is_empty());
    assert_eq!(list_labels(&data.test), [0, 1]);
}

#[test]
fn invalid_dataset_path_or_size_is_rejected() {
    for (image_paths, expected_message) in [
        ("", "no labelled images"),
        ("1.png 2.png", "no labelled images"),
        ("train/cat.1.png test/1.png", "train: the images are not in class directories"),
    ] {
        TestDirectory::with_images(image_paths).assert_open_fails(expected_message);
    }
    let directory = TestDirectory::with_images("a/1.png");
    for (path, sizing, expected_message) in [
        ("a/1.png", Sizing::Auto, "1.png: this file is not a dataset"),
        ("absent", Sizing::Auto, "absent: "),
        ("", Sizing::Size { height: 0, width: usize::MAX }, "1 to 4096"),
    ] {
        let error = open_with_sizing(&directory.join(path), sizing).unwrap_err();
        assert_contains(error, expected_message);
    }
}

#[test]
fn dataset_name_is_the_last_path_component() {
    let directory = TestDirectory::with_images("pets/a/1.png");
    for path in ["pets", "pets/", "pets/.", "pets/a/.."] {
        assert_eq!(open_path(&directory.join(path)).unwrap().name, "pets");
    }
}

#[cfg(unix)]
#[test]
fn symlinks_are_followed_and_each_cycle_is_reported_once() {
    let directory = TestDirectory::with_images("data/a/1.png outside/1.png");
    for (link, target) in [
        ("b", "../outside"),
        ("a/2.png", "1.png"),
        ("a/3.png", "absent"),
        ("a/up", ".."),
        ("a/upper", "../.."),
    ] {
        std::os::unix::fs::symlink(target, directory.join("data").join(link)).unwrap();
    }
    let data = open_path(&directory.join("data")).unwrap();
    assert_eq!(list_labels(&data.train), [0, 0, 1]);
    assert_eq!(data.skipped[0].path, "a/3.png");
    assert_eq!(data.notes.len(), 2);
    assert_contains(&data.notes[0], "a/up is a link");
}

#[test]
fn image_files_are_listed_in_natural_order() {
    let directory = TestDirectory::with_images("d/10.png d/2.png d/e/1.png d/.hidden.png");
    let explicit_file = directory.write("d/notes.txt", "text");
    let expected =
        ["d/2.png", "d/10.png", "d/e/1.png", "d/notes.txt"].map(|path| directory.join(path));
    assert_eq!(list_image_files(&[directory.join("d"), explicit_file]).unwrap(), expected);
    assert_contains(list_image_files(&[directory.join("absent")]).unwrap_err(), "absent: ");
}
