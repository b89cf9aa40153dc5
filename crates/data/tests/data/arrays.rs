//! Formats that store many images in one file: CIFAR, IDX and `.npz`.

use super::*;

#[test]
fn cifar_planes_are_interleaved_and_can_be_resized() {
    let directory = TestDirectory::new();
    directory.write("w/data_batch_2.bin", build_cifar_record(0));
    directory.write("w/data_batch_1.bin", build_cifar_record(1).repeat(2));
    directory.write("w/test_batch.bin", build_cifar_record(1));
    assert_eq!(directory.open_dataset().classes[9], "truck");
    directory.write("w/batches.meta.txt", "zebra\r\nant\r\n\r\n");
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["zebra", "ant"]);
    assert_eq!(list_labels(&data.train), [1, 1, 0]);
    assert_eq!(list_labels(&data.test), [1]);
    assert_eq!(get_pixels(&data.train, 2)[..6], [0, 20, 30, 1, 20, 30]);

    let shape = Shape::new(12, 20, 1);
    let resized =
        open_with_sizing(directory.root(), Sizing::Like(Preprocessing::new(shape))).unwrap();
    let image = RgbImage::from_raw(32, 32, get_pixels(&data.test, 0).to_vec()).unwrap();
    let expected = decode_image(&encode_image(image, ImageFormat::Png), shape).unwrap();
    assert_eq!(get_pixels(&resized.test, 0), expected);
}

#[test]
fn corrupt_cifar_is_rejected() {
    let directory = TestDirectory::new();
    directory.write("data_batch_1.bin", &build_cifar_record(0)[..3000]);
    directory.assert_open_fails("data_batch_1.bin: truncated");
    directory.write("data_batch_1.bin", build_cifar_record(10));
    directory.assert_open_fails("image 0 has label 10");
}

#[test]
fn cifar_100_uses_the_fine_labels() {
    let directory = TestDirectory::new();
    directory.write("train.bin", [vec![19], build_cifar_record(99)].concat());
    directory.write("test.bin", [vec![3], build_cifar_record(0)].concat());
    let class_names = String::from_iter((0..100).map(|label| format!("c{label}\n")));
    directory.write("fine_label_names.txt", class_names);
    let data = directory.open_dataset();
    assert_eq!(data.classes[99], "c99");
    assert_eq!(list_labels(&data.train), [99]);
    assert_eq!(list_labels(&data.test), [0]);
    assert_eq!(get_pixels(&data.train, 0)[..6], [0, 20, 30, 1, 20, 30]);
}

#[test]
fn idx_labels_are_class_indices() {
    let directory = TestDirectory::new();
    directory.write("train-images.idx3-ubyte", build_idx(&[2, 1, 2], &[1, 2, 3, 4]));
    directory.write("train-labels-idx1-ubyte.gz", compress_gzip(&build_idx(&[2], &[2, 0])));
    directory.write("t10k-images-idx3-ubyte.gz", compress_gzip(&build_idx(&[1, 1, 2], &[5, 6])));
    directory.write("t10k-labels-idx1-ubyte", build_idx(&[1], &[1]));
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["0", "1", "2"]);
    assert_eq!(data.train.shape(), Shape::new(1, 2, 1));
    assert_eq!(list_labels(&data.train), [2, 0]);
    assert_eq!([get_pixels(&data.train, 1), get_pixels(&data.test, 0)], [[3, 4], [5, 6]]);
    assert_eq!(data.notes, ["class \"1\" has no training images"]);
}

#[test]
fn corrupt_idx_is_rejected() {
    let directory = TestDirectory::new();
    directory.write("train-labels-idx1-ubyte", build_idx(&[1], &[0]));
    directory.assert_open_fails("the matching images file is missing");
    let compressed = compress_gzip(&build_idx(&[1, 1, 1], &[0]));
    for (bytes, expected_message) in [
        (build_idx(&[2, 1, 1], &[0, 0]), "2 images, but"),
        (build_idx(&[1, 28, 28], &[0]), "truncated"),
        (build_idx(&[4_000_000, 28, 28], &[0]), "200 times its size"),
        (build_idx(&[u32::MAX; 3], &[0]), "limit of 20000000 images"),
        (build_idx(&[1, 0, 1], &[]), "empty"),
        (build_idx(&[1, 1, 1], &[0, 0]), "longer than its header"),
        (compressed[..compressed.len() - 3].to_vec(), "truncated"),
        (b"<html>".to_vec(), "not a 3-dimensional IDX array"),
    ] {
        directory.write("train-images-idx3-ubyte", bytes);
        directory.assert_open_fails(expected_message);
    }
}

#[test]
fn fashion_sample_is_balanced_and_has_class_names() {
    let data = Dataset::fashion_sample();
    assert_eq!(data.train.count_per_class(10), [500; 10]);
    assert_eq!(data.test.count_per_class(10), [100; 10]);
    assert_eq!(get_class_name(&data, data.train.members()[0]), "Ankle boot");
    let pixel_sum: u32 = get_pixels(&data.train, 0).iter().map(|&value| u32::from(value)).sum();
    assert_eq!(pixel_sum, 76_247);
}

#[test]
fn from_pixels_validates_its_arguments() {
    for (classes, channel_count, value_count, labels, expected_message) in [
        (["a", "b"], 1, 3, &[0, 1][..], "3 values are not 2 images"),
        (["a", "b"], 1, 1, &[2], "label 2"),
        (["a", "b"], 257, 257, &[0], "1 to 256 channels"),
        (["a", "a"], 1, 1, &[0], "listed twice"),
        (["a", "b"], 1, 0, &[], "no images"),
    ] {
        let classes = classes.map(String::from).to_vec();
        let shape = Shape::new(1, 1, channel_count);
        let result = Dataset::from_pixels("x", classes, shape, vec![0; value_count], labels);
        assert_contains(result.unwrap_err(), expected_message);
    }
}

#[test]
fn npz_pixels_do_not_depend_on_dtype_or_channel_order() {
    let pixels = Vec::from_iter((0..180u32).map(|index| (index * 71 % 256) as u8));
    let planar_pixels =
        (0..180).map(|index| pixels[index / 90 * 90 + index % 30 * 3 + index / 30 % 3]);
    let encode_pixels = |encode_value: fn(u8) -> Vec<u8>| {
        Vec::from_iter(pixels.iter().copied().flat_map(encode_value))
    };
    let image_arrays = [
        build_npy("|u1", "2, 5, 6, 3", pixels.clone()),
        build_npy("|u1", "2, 3, 5, 6", planar_pixels),
        build_npy(
            "<f4",
            "2, 5, 6, 3",
            encode_pixels(|value| (f32::from(value) / 255.0).to_le_bytes().into()),
        ),
        build_npy(
            ">f8",
            "2, 5, 6, 3",
            encode_pixels(|value| f64::from(value).to_be_bytes().into()),
        ),
        build_npy("<u2", "2, 5, 6, 3", encode_pixels(|value| vec![value; 2])),
    ];
    let label_arrays = [
        build_npy("|u1", "2", [1, 0]),
        build_npy("|i1", "2, 1", [1, 0]),
        build_npy("|b1", "2, 2", [0, 1, 1, 0]),
        build_npy("|S1", "2", *b"10"),
    ];
    let array_names = [
        ["x_train", "y_train"],
        ["images", "labels"],
        ["arr_0", "arr_1"],
        ["train_images", "train_labels"],
    ];
    for (index, image_array) in image_arrays.into_iter().enumerate() {
        let [images_name, labels_name] = array_names[index % 4].map(|name| format!("{name}.npy"));
        let npz = build_zip(&[
            (images_name, image_array),
            (labels_name, label_arrays[index % 4].clone()),
        ]);
        let data = open_bytes("set.npz", &npz).unwrap();
        assert_eq!(data.name, "set");
        assert_eq!(list_labels(&data.train), [1, 0], "case {index}");
        let actual = [get_pixels(&data.train, 0), get_pixels(&data.train, 1)].concat();
        assert_eq!(actual, pixels, "case {index}");
    }
}

#[test]
fn npz_provides_splits_and_class_names_and_invalid_arrays_are_rejected() {
    let directory = TestDirectory::new();
    let images = build_npy("|u1", "2, 1, 1", [5, 6]);
    let labels = build_npy("|u1", "2", [1, 0]);
    let mut arrays = [
        ("x.npy", images.clone()),
        ("y.npy", labels.clone()),
        ("x_val.npy", images),
        ("y_val.npy", labels),
        ("classes.npy", build_npy("|S3", "2", *b"zooant")),
    ];
    directory.write("set.npz", build_zip(&arrays));
    let data = directory.open_dataset();
    assert_eq!(list_labels(&data.val), [1, 0]);
    assert_eq!(data.classes, ["zoo", "ant"]);
    for (invalid_images, expected_message) in [
        (build_npy("|u1", "2, 3, 9, 3", [0; 162]), "could be the channels"),
        (build_npy("|u1", "3, 1, 1", [0; 3]), "one array of 3 labels"),
        (build_npy("|u1", "2, 2, 2", [0; 7]), "array `x`"),
    ] {
        arrays[0].1 = invalid_images;
        directory.write("set.npz", build_zip(&arrays));
        directory.assert_open_fails(expected_message);
    }
}

#[test]
fn npz_splits_have_consistent_scale_and_labels_and_unused_arrays_are_reported() {
    let directory = TestDirectory::new();
    let arrays = [
        ("x_train.npy", build_npy("<f4", "2, 1, 1", [0.2f32, 1.0].map(f32::to_le_bytes).concat())),
        ("y_train.npy", build_npy("|u1", "2", [0, 1])),
        ("x_val.npy", build_npy("|u1", "1, 1, 1", [51])),
        ("y_val.npy", build_npy("|u1", "1", [1])),
        ("x_test.npy", build_npy("|u1", "1, 1, 1", [0])),
        ("classes.npy", build_npy("|u1", "2", [1, 2])),
    ];
    directory.write("set.npz", build_zip(&arrays));
    let data = directory.open_dataset();
    assert_eq!(get_pixels(&data.train, 0), [51]);
    assert_eq!(get_pixels(&data.val, 0), [51]);
    assert_eq!(list_labels(&data.val), [1]);
    assert_eq!(data.notes, ["array `x_test` was not used"]);
}
