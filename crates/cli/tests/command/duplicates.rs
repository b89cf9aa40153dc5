//! Transformed copies of images in the split, `check`, `eval` and `update`, and the fingerprints
//! that recognise them.

use std::collections::HashSet;

use flcnn::{Dataset, Model, Sizing};
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;

const SIDE: u32 = 64;
const CLASSES: [&str; 2] = ["cat", "dog"];
/// Random kernels under a least-squares head, which trains in milliseconds.
const RECIPE: &str = "[solver]\ntype = 'least-squares'\n[[units]]\nwidth = 4\n\
    layers = [{ type = 'conv', size = 3 }, { type = 'relu' }, { type = 'max-pool', size = 16 }]";

type Transformation = fn(&RgbImage, &mut ChaCha8Rng) -> RgbImage;

const TRANSFORMATIONS: [(&str, Transformation); 7] = [
    ("original", |photo, _| photo.clone()),
    ("mirrored", |photo, _| imageops::flip_horizontal(photo)),
    ("turned", |photo, _| imageops::rotate90(photo)),
    ("cropped", crop_randomly),
    ("rescaled", |photo, _| imageops::resize(photo, 45, 50, FilterType::Triangle)),
    ("recolored", |photo, _| imageops::brighten(&imageops::huerotate(photo, 30), 25)),
    ("combined", |photo, rng| {
        imageops::rotate270(&imageops::brighten(&crop_randomly(photo, rng), -20))
    }),
];

fn crop_randomly(photo: &RgbImage, rng: &mut ChaCha8Rng) -> RgbImage {
    let side = rng.random_range(52..=60);
    let [x, y] = [(); 2].map(|()| rng.random_range(0..=SIDE - side));
    imageops::crop_imm(photo, x, y, side, side).to_image()
}

/// Overlapping discs of random colours, different for each `seed`.
fn generate_photo(seed: u64) -> RgbImage {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut photo = RgbImage::from_pixel(SIDE, SIDE, Rgb([100; 3]));
    for disc in 0..60 {
        let center = [(); 2].map(|()| rng.random_range(0.0..SIDE as f32));
        let radius = 16.0 - 0.22 * disc as f32;
        let level = rng.random_range(30..180u8);
        let color = Rgb([(); 3].map(|()| level + rng.random_range(0..40)));
        for (x, y, pixel) in photo.enumerate_pixels_mut() {
            if (x as f32 - center[0]).hypot(y as f32 - center[1]) < radius {
                *pixel = color;
            }
        }
    }
    photo
}

fn save_image(workspace: &TestDirectory, path: &str, image: &RgbImage) {
    fs::create_dir_all(workspace.path(path).parent().unwrap()).unwrap();
    image.save(workspace.path(path)).unwrap();
}

fn write_photos(
    workspace: &TestDirectory,
    name: &str,
    seeds: std::ops::Range<u64>,
    extension: &str,
) {
    for seed in seeds {
        let path = format!("{name}/{}/{seed}.{extension}", CLASSES[seed as usize % 2]);
        save_image(workspace, &path, &generate_photo(seed));
    }
}

/// Writes JPEG copies as `RANDOM-SEED-TRANSFORMATION.jpg`, so that their order does not reveal the groups.
fn write_copies(workspace: &TestDirectory, set_name: &str, seeds: std::ops::Range<u64>) {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for seed in seeds {
        let photo = generate_photo(seed);
        for (name, transform) in TRANSFORMATIONS {
            let class = CLASSES[seed as usize % 2];
            let path = format!("{set_name}/{class}/{}-{seed}-{name}.jpg", rng.random::<u32>());
            save_image(workspace, &path, &transform(&photo, &mut rng));
        }
    }
}

fn parse_seed(path: &str) -> &str {
    path.split('-').nth(1).unwrap()
}

/// Returns a directory whose `run` has sufficient statistics and was trained on all 30 images of `photos`.
fn train_on_photos() -> TestDirectory {
    let workspace = TestDirectory::new();
    fs::write(workspace.path("ridge.toml"), RECIPE).unwrap();
    write_photos(&workspace, "photos", 0..30, "png");
    workspace.run_ok("train photos --recipe ridge.toml --keep-sums --val-fraction 0 -o run");
    workspace
}

#[test]
fn transformed_copies_stay_on_one_side_of_the_split_and_are_listed() {
    let workspace = TestDirectory::new();
    fs::write(workspace.path("ridge.toml"), RECIPE).unwrap();
    write_copies(&workspace, "copies", 0..30);
    let trained = workspace.run_json("train copies --recipe ridge.toml --val-fraction 0.4 -o run");
    let val_count = trained["images"]["val"].as_u64().unwrap() as usize;
    assert!((77..=91).contains(&val_count), "{val_count} of 210");
    let table = workspace.read_text("run/split.csv");
    let list_seeds = |split| table.lines().filter(move |row| row.ends_with(split)).map(parse_seed);
    let trained_seeds: HashSet<_> = list_seeds(",train").collect();
    let leak_count = list_seeds(",val").filter(|seed| trained_seeds.contains(seed)).count();
    assert!(10 * leak_count <= val_count, "{leak_count} of {val_count}");

    // The search is approximate, so it may miss a few copies.
    let groups: Vec<Vec<String>> = serde_json::from_value(
        workspace.run_json("check copies --quick")["near_duplicates"].take(),
    )
    .unwrap();
    let complete_count = groups.iter().filter(|group| group.len() == TRANSFORMATIONS.len()).count();
    assert!(complete_count >= 27, "{groups:?}");
    for group in groups {
        assert!(group.iter().all(|path| parse_seed(path) == parse_seed(&group[0])), "{group:?}");
    }
}

#[test]
fn eval_and_update_recognize_transformed_training_images() {
    let workspace = train_on_photos();
    write_copies(&workspace, "mixed", 0..10);
    workspace.assert_fails("eval run mixed", &["trained on all 70 images"]);
    workspace.assert_fails("update run mixed -o new.safetensors", &["no training image is new"]);

    write_photos(&workspace, "mixed", 30..40, "png");
    let evaluation = workspace.run_json("eval run mixed");
    assert_eq!((&evaluation["images"], &evaluation["split"]), (&json!(10), &json!("held-out")));
    let updated = workspace.run_json("update run mixed -o new.safetensors");
    assert_eq!(updated["images"], json!({ "added": 10, "known": 70 }));
    workspace
        .assert_fails("update new.safetensors mixed -o newer.safetensors", &["no training image"]);

    write_copies(&workspace, "published/test", 0..2);
    let notes = workspace.run_json("eval run published")["notes"].to_string();
    assert!(
        notes.contains("14 of the 14 test images are training images or duplicates"),
        "{notes}"
    );
}

#[test]
fn eval_reports_copies_in_a_given_validation_split() {
    let workspace = TestDirectory::new();
    fs::write(workspace.path("ridge.toml"), RECIPE).unwrap();
    write_photos(&workspace, "export/train", 0..30, "png");
    write_photos(&workspace, "export/val", 25..35, "jpg");
    workspace.run_ok("train export --recipe ridge.toml -o run");
    let notes = workspace.run_json("eval run export")["notes"].to_string();
    assert!(notes.contains("5 of the 10 val images are training images or duplicates"), "{notes}");
}

#[test]
fn update_accepts_an_image_that_was_trained_under_two_labels() {
    let workspace = train_on_photos();
    save_image(&workspace, "photos/dog/0.png", &generate_photo(0));
    workspace.run_ok("train photos --recipe ridge.toml --keep-sums --val-fraction 0 -o both");
    write_photos(&workspace, "photos", 30..32, "png");
    let updated = workspace.run_json("update both photos -o new.safetensors");
    assert_eq!(updated["images"], json!({ "added": 2, "known": 31 }));
}

#[test]
fn new_images_of_a_fixed_scene_are_not_matched_to_training_images() {
    let workspace = TestDirectory::new();
    fs::write(workspace.path("ridge.toml"), RECIPE).unwrap();
    let scene = generate_photo(0);
    for index in 0..100 {
        // A small object, at another position in each frame.
        let mut frame = scene.clone();
        let [x, y] = [index % 10, index / 10].map(|cell| 8 + 5 * cell as i64);
        imageops::replace(&mut frame, &RgbImage::from_pixel(3, 3, Rgb([255; 3])), x, y);
        let directory = if index % 5 > 0 { "old" } else { "new" };
        save_image(&workspace, &format!("{directory}/{}/{index}.png", CLASSES[index % 2]), &frame);
    }
    workspace.run_ok("train old --recipe ridge.toml --keep-sums --val-fraction 0 -o run");
    assert_eq!(workspace.run_json("eval run new")["images"], 20);
    assert_eq!(workspace.run_json("update run new -o new.safetensors")["images"]["added"], 20);
}

#[test]
fn no_model_file_holds_the_hash_of_a_training_image() {
    let workspace = train_on_photos();
    write_photos(&workspace, "photos", 30..32, "png");
    workspace.run_ok("update run photos -o new.safetensors");
    workspace.run_ok("train photos --recipe ridge.toml --from run -o derived");
    let model = Model::load(workspace.path("run")).unwrap();
    let reading = flcnn::data::Reading {
        cache: Some(flcnn::data::Cache::temporary().unwrap()),
        ..Default::default()
    };
    let sizing = Sizing::Like(model.preprocessing().clone());
    let images = Dataset::read(&workspace.path("photos"), &sizing, &reading).unwrap().train;
    let hashes: HashSet<_> =
        images.members().iter().map(|&image| images.fingerprint(image)).collect();
    assert_eq!(hashes.iter().filter(|&&hash| model.was_trained_on(hash)).count(), 30);
    for file in ["run/model", "run/stage-1", "derived/model", "new"] {
        let bytes = workspace.read_bytes(&format!("{file}.safetensors"));
        let mut expected_parts = bytes.array_windows().map(|&word| u64::from_le_bytes(word));
        assert!(!expected_parts.any(|word| hashes.contains(&word)), "{file}");
    }
}

#[test]
fn commands_report_when_a_model_has_no_fingerprints() {
    let workspace = train_on_photos();
    write_photos(&workspace, "more", 30..32, "png");
    workspace.run_ok("update run more -o shipped.safetensors");
    // The fingerprints beside this path now belong to another model.
    fs::copy(workspace.path("run/model.safetensors"), workspace.path("shipped.safetensors"))
        .unwrap();
    for command in
        ["eval shipped.safetensors photos", "update shipped.safetensors more -o new.safetensors"]
    {
        let notes = workspace.run_json(command)["notes"].to_string();
        assert!(notes.contains("cannot be recognised without"), "{command}: {notes}");
    }

    let mut fingerprints = workspace.read_bytes("run/model.safetensors.fingerprints");
    fingerprints[2000] ^= 1;
    fs::write(workspace.path("run/model.safetensors.fingerprints"), fingerprints).unwrap();
    workspace.assert_fails("eval run more", &["fingerprints", "corrupt"]);
    workspace.run_ok("predict run more");
}

#[test]
fn update_refuses_a_corrected_label_by_name() {
    let workspace = train_on_photos();
    for (path, named) in [("dog/0.png", "dog/0.png (learned as `cat`)"), ("fox/0.jpg", "fox/0.jpg")]
    {
        write_photos(&workspace, "corrected", 30..32, "png");
        save_image(&workspace, &format!("corrected/{path}"), &generate_photo(0));
        workspace
            .assert_fails("update run corrected -o new.safetensors", &["another label", named]);
        fs::remove_dir_all(workspace.path("corrected")).unwrap();
    }
    // A mirror image can belong to another class.
    write_photos(&workspace, "more", 30..31, "png");
    save_image(&workspace, "more/dog/0.png", &imageops::flip_horizontal(&generate_photo(0)));
    let updated = workspace.run_json("update run more -o new.safetensors");
    assert_eq!(updated["images"]["added"], 2);
    assert!(updated["notes"].to_string().contains("dog/0.png"), "{updated}");
}
