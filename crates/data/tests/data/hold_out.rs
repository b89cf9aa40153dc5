//! The held-out validation split, and the duplicate groups that it must not divide.

use std::collections::HashSet;

use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;

fn create_options(fraction: f64, seed: u64) -> HoldOut {
    HoldOut { fraction, seed, group_by: None }
}

/// Returns a greyscale image of 6×6 random blocks, which depend only on `scene_seed`. `noise_rng`
/// adds uniform noise from 0 to `max_noise` to each pixel.
fn generate_scene(scene_seed: u64, max_noise: u8, noise_rng: &mut impl Rng) -> GrayImage {
    let blocks: [u8; 36] = ChaCha8Rng::seed_from_u64(scene_seed).random();
    GrayImage::from_fn(24, 24, |x, y| {
        Luma([blocks[(y / 4 * 6 + x / 4) as usize] / 2 + noise_rng.random_range(0..=max_noise)])
    })
}

/// Returns whether a group has images in both train and val. An image's group is the prefix of its
/// file name up to the first `_`.
fn has_group_leakage(data: &Dataset) -> bool {
    let collect_group_keys = |split: &Split| -> HashSet<String> {
        let extract_key = |&example| {
            split.name(example).rsplit('/').next().unwrap().split('_').next().unwrap().into()
        };
        split.members().iter().map(extract_key).collect()
    };
    assert!(data.val.len() >= 10, "{:?}", data.val);
    !collect_group_keys(&data.train).is_disjoint(&collect_group_keys(&data.val))
}

/// Returns a dataset of 1×1 images in three classes, with `fraction` of the images held out.
fn create_split_dataset(pixels: Vec<u8>, labels: &[u32], fraction: f64, seed: u64) -> Dataset {
    let classes = ["a", "b", "c"].map(String::from).to_vec();
    let mut data = Dataset::from_pixels("x", classes, Shape::new(1, 1, 1), pixels, labels).unwrap();
    data.hold_out(&create_options(fraction, seed)).unwrap();
    data
}

fn find_near_duplicates(data: &Dataset) -> Vec<Vec<LocatedExample>> {
    DuplicateIndex::build(data).unwrap().list_near_duplicates(data)
}

#[test]
fn hold_out_is_stratified_and_seeded() {
    let labels = [vec![0; 100], vec![1; 10], vec![2]].concat();
    let split_data =
        |fraction, seed| create_split_dataset((0..111).collect(), &labels, fraction, seed);
    assert_eq!(list_labels(&split_data(0.2, 1).val), [vec![0; 20], vec![1; 2]].concat());
    assert_eq!(split_data(0.2, 1).val.members(), split_data(0.2, 1).val.members());
    assert_ne!(split_data(0.2, 1).val.members(), split_data(0.2, 2).val.members());
    assert_eq!(list_labels(&split_data(0.999, 1).train), [0, 1, 2]);
    assert!(split_data(0.0, 1).val.is_empty());

    // An existing validation split is not replaced.
    let mut data = split_data(0.2, 1);
    data.hold_out(&create_options(0.5, 1)).unwrap();
    assert_eq!((data.train.len(), data.val.len()), (89, 22));
    for fraction in [-0.1, 1.0, f64::NAN] {
        let error = data.hold_out(&create_options(fraction, 1)).unwrap_err();
        assert_contains(error, "at least 0 and below 1");
    }
}

#[test]
fn exact_duplicates_are_in_one_split_even_with_different_labels() {
    let labels = Vec::from_iter((0..120).map(|index| index % 3));
    for seed in 0..10 {
        let pixels = (0..120).map(|index| index / 4).collect();
        let Dataset { train, val, .. } = create_split_dataset(pixels, &labels, 0.25, seed);
        assert!((24..=33).contains(&val.len()), "seed {seed}: {val:?}");
        let is_in_val =
            |pixels: &[u8]| (0..val.len()).any(|index| get_pixels(&val, index) == pixels);
        assert!(train.filter(|example| is_in_val(train.image(example))).is_empty(), "seed {seed}");
    }
}

#[test]
fn fingerprint_is_xxh3() {
    let train = create_split_dataset(vec![0], &[0], 0.0, 0).train;
    assert_eq!(train.fingerprint(train.members()[0]), 0xC44B_DFF4_074E_ECDB);
}

#[test]
fn near_duplicates_and_video_frames_are_in_one_split() {
    let directory = TestDirectory::new();
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for index in 0..30 {
        // Each photo has an upscaled JPEG duplicate in another directory.
        let photo = DynamicImage::from(generate_scene(index, 0, rng)).blur(1.5);
        let upscaled = photo.resize_exact(72, 72, image::imageops::FilterType::CatmullRom);
        directory.write(format!("photos/a/{index}_.png"), encode_image(photo, ImageFormat::Png));
        directory
            .write(format!("photos/b/{index}_.jpg"), encode_image(upscaled, ImageFormat::Jpeg));
        for frame_index in 0..3 {
            let frame = encode_image(generate_scene(100 + index, 60, rng), ImageFormat::Png);
            directory.write(format!("videos/v{index}_{frame_index}.png"), frame);
        }
    }
    let unsplit_data = directory.open_dataset();
    let groups = find_near_duplicates(&unsplit_data);
    let is_photo =
        |&(_, example): &LocatedExample| unsplit_data.train.name(example).starts_with("photos/");
    assert_eq!(groups.iter().filter(|group| group.iter().any(is_photo)).count(), 30);
    for seed in 0..5 {
        let mut data = unsplit_data.clone();
        data.hold_out(&create_options(0.3, seed)).unwrap();
        assert!(!has_group_leakage(&data), "seed {seed}");
    }
}

#[test]
fn cached_duplicate_groups_are_invalidated_when_the_images_change() {
    let directory = TestDirectory::new();
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let mut write_scene = |path: &str, scene_seed, is_flipped| {
        let image = DynamicImage::from(generate_scene(scene_seed, 0, rng));
        let image = if is_flipped { image.fliph() } else { image };
        directory.write(path, encode_image(image, ImageFormat::Png));
    };
    let count_groups = |data: &Dataset| find_near_duplicates(data).len();
    write_scene("a/1.png", 1, false);
    write_scene("b/1.png", 2, false);
    write_scene("b/2.png", 2, true);
    let data = directory.open_dataset();
    assert_eq!([count_groups(&data), count_groups(&directory.open_dataset())], [1, 1]);
    assert_eq!(count_groups(&Dataset { train: data.train.take(2), ..data }), 0);
    write_scene("b/2.png", 3, true);
    assert_eq!(count_groups(&directory.open_dataset()), 0);
}

#[test]
fn grouping_pattern_keeps_dissimilar_images_in_one_split() {
    let image_paths = (0..80).map(|index| format!("{}/p{}_{index}.png ", index % 2, index / 4));
    let directory = TestDirectory::with_images(&String::from_iter(image_paths));
    let split_by_pattern = |pattern: Option<&str>| {
        let mut data = directory.open_dataset();
        let group_by = pattern.map(|pattern| pattern.parse().unwrap());
        data.hold_out(&HoldOut { group_by, ..create_options(0.25, 0) }).map(|()| data)
    };
    assert!(has_group_leakage(&split_by_pattern(None).unwrap()));
    for pattern in [r"^(p\d+)_", r"\d/(.*)_"] {
        assert!(!has_group_leakage(&split_by_pattern(Some(pattern)).unwrap()), "{pattern}");
    }
    assert_contains(
        split_by_pattern(Some("(q)")).unwrap_err(),
        "does not match 80 of the 80 paths",
    );
    assert_contains("p1".parse::<GroupBy>().unwrap_err(), "parentheses");
}

#[test]
fn oversized_duplicate_group_is_divided_with_a_note() {
    let directory = TestDirectory::new();
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for index in 0..100 {
        let png = encode_image(generate_scene(0, 1, rng), ImageFormat::Png);
        directory.write(format!("{}/{index}.png", index % 2), png);
    }
    let mut data = directory.open_dataset();
    data.hold_out(&create_options(0.2, 0)).unwrap();
    assert_eq!(data.val.len(), 20);
    assert_contains(&data.notes[0], "100 similar images form groups too large");
}

#[test]
fn similar_fashion_images_are_rarely_grouped_as_duplicates() {
    let mut data = Dataset::fashion_sample();
    let groups = find_near_duplicates(&data);
    let merged_count: usize = groups.iter().map(|group| group.len() - 1).sum();
    assert!(merged_count <= 12, "{merged_count} of 6,000 images");
    data.hold_out(&create_options(0.1, 0)).unwrap();
    let class_sizes = data.val.count_per_class(10);
    assert!(class_sizes.iter().all(|size| size.abs_diff(50) <= 1), "{class_sizes:?}");
}

#[test]
fn duplicate_groups_do_not_depend_on_the_thread_count() {
    // Four noisy duplicates of each of 100 scenes. Many pairs are near the similarity threshold.
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let pixels = (0..400).flat_map(|index| generate_scene(index / 4, 20, rng).into_raw()).collect();
    let shape = Shape::new(24, 24, 1);
    let data = Dataset::from_pixels("x", vec!["a".into()], shape, pixels, &[0; 400]).unwrap();
    let [serial_groups, parallel_groups] = [1, 5].map(|thread_count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        pool.install(|| find_near_duplicates(&data))
    });
    assert!(!serial_groups.is_empty());
    assert_eq!(serial_groups, parallel_groups);
}

#[test]
fn duplicate_across_splits_or_classes_is_reported() {
    let directory = TestDirectory::with_images("train/a/1.png train/b/1.png val/a/1.png");
    fs::copy(directory.join("train/b/1.png"), directory.join("val/a/2.png")).unwrap();
    let mut data = directory.open_dataset();
    data.hold_out(&create_options(0.1, 0)).unwrap();
    assert_contains(
        &data.notes[0],
        "val images with a duplicate or near-duplicate in train: 1, such as val/a/2.png",
    );
    assert_contains(
        &data.notes[1],
        "under another label: 1, such as train/b/1.png and val/a/2.png",
    );
}
