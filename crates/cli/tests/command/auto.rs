//! `flcnn train` without a recipe.

use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;

const CONVNEXT_SNAPSHOT: &str =
    "hub/models--timm--convnext_tiny.fb_in22k/snapshots/342f2588bb2ea79d793d0712c9be16ec6ae0149a";

/// Returns a test directory whose `photos/` has two classes of `image_count` large noise images.
pub fn create_photo_directory(image_count: usize) -> TestDirectory {
    let directory = TestDirectory::new();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for (class, tint) in [("red", [120, 0, 0]), ("blue", [0, 0, 120])] {
        let class_directory = directory.path("photos").join(class);
        fs::create_dir_all(&class_directory).unwrap();
        for index in 0..image_count {
            let pixel = |_, _| image::Rgb(tint.map(|value| value + rng.random_range(0..120u8)));
            image::RgbImage::from_fn(100, 96, pixel)
                .save(class_directory.join(format!("{index}.png")))
                .unwrap();
        }
    }
    directory
}

/// Puts a narrow ConvNeXt into the hub cache of `directory`, under the name of ConvNeXt-Tiny.
/// Returns the path of its file.
pub fn install_small_convnext(directory: &TestDirectory) -> PathBuf {
    let fixture_path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../flcnn/tests/fixtures/convnext-linear.safetensors");
    fs::create_dir_all(directory.path(CONVNEXT_SNAPSHOT)).unwrap();
    let weights_path = directory.path(CONVNEXT_SNAPSHOT).join("model.safetensors");
    fs::copy(fixture_path, &weights_path).unwrap();
    weights_path
}

pub fn assert_notes(result: &Value, parts: &[&str]) {
    let notes = result["notes"].to_string();
    assert!(parts.iter().all(|part| notes.contains(part)), "{notes}");
}

#[test]
fn few_small_images_select_least_squares_and_the_saved_recipe_reproduces_it() {
    let directory = TestDirectory::new();
    let result = directory.run_json("train shapes -o first");
    assert_notes(
        &result,
        &["no pretrained units", "chose least squares", "horizontal flips", "should take"],
    );
    assert_eq!(result["validation"], "cross-validation");
    assert_eq!(result["val_accuracy"], 1.0);
    directory.run_ok("train shapes --recipe first/recipe.toml --folds 3 -o second");
    assert!(
        directory.read_bytes("first/model.safetensors")
            == directory.read_bytes("second/model.safetensors")
    );
}

#[test]
fn few_large_images_select_pretrained_units_if_available() {
    let directory = create_photo_directory(5);
    let offline = directory.run_json("train photos --val-fraction 0.1");
    assert_notes(&offline, &["skipped the pretrained convnext-tiny", "chose least squares"]);

    install_small_convnext(&directory);
    assert_notes(
        &directory.run_json("train photos -o run"),
        &["on the pretrained convnext-tiny, at 160×160"],
    );
    let summary = directory.run_json("show run");
    assert_eq!(summary["units"].as_array().unwrap().len(), 4);
    let heads = summary["heads"].as_array().unwrap();
    assert_eq!(Vec::from_iter(heads.iter().map(|head| &head["after"])), [1, 2, 3, 4]);
    assert_eq!(directory.run_json("predict run photos/red/0.png")["class"], "red");
}

#[test]
fn backbone_is_not_downloaded_if_the_scratch_probe_is_accurate() {
    // Enough time for the slowest processor to score the 50 images that the probe needs.
    let result = create_photo_directory(120)
        .run_json("train photos --time 70s --threads 1 --val-fraction 0.1");
    assert_notes(&result, &["at least 98% without a backbone"]);
}

#[test]
fn train_options_constrain_the_choice() {
    let directory = TestDirectory::new();
    directory.run_ok("train shapes --epochs 1 --widths 8,8,8 --val-fraction 0.1 -o source");
    for (options, choice, stage_count) in [
        ("--epochs 2 --widths 9,8,12", "widths 9,8,12, for 2 and 2 epochs", 3),
        ("--end-to-end --epochs 1 --widths 8,8,8", "chose gradient descent", 1),
        ("--fine-tune 1 --widths 8,8,8", "chose gradient descent", 4),
        ("--keep-sums --img-size 10x14 --time 1s", "least squares, at 10×14", 2),
        ("--keep-sums --widths 32,32 --img-size 96 --mirror off", "chose least squares", 2),
        ("--from source:2 --epochs 1", "chose gradient descent", 1),
        ("--from source", "head on the given units", 1),
    ] {
        let result = directory.run_json(&format!("train shapes --val-fraction 0.1 {options}"));
        assert_notes(&result, &[choice]);
        assert_eq!(result["units"].as_array().unwrap().len(), stage_count, "{options}");
    }
}

#[test]
fn comparison_trains_gradient_descent_only_if_least_squares_leaves_errors() {
    let directory = TestDirectory::new();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for (name, class_offset, has_gradient_trial) in [("separable", 150, false), ("noise", 0, true)]
    {
        for index in 0..200 {
            let class = index % 2;
            let class_directory = directory.path(format!("{name}/{class}"));
            fs::create_dir_all(&class_directory).unwrap();
            let sample_pixel = |x, _| {
                let offset = if x % 2 == class { class_offset } else { 0 };
                image::Luma([offset + rng.random_range(0..100u8)])
            };
            let image = image::GrayImage::from_fn(8, 8, sample_pixel);
            image.save(class_directory.join(format!("{index}.png"))).unwrap();
        }
        let result = directory.run_json(&format!("train {name} --val-fraction 0 --img-size 8"));
        assert_notes(&result, &["trial accuracy on 50 images", "with least squares"]);
        let notes = result["notes"].to_string();
        assert_eq!(notes.contains("with gradient descent"), has_gradient_trial, "{notes}");
    }
}

#[test]
fn also_after_needs_frozen_units_and_least_squares() {
    let directory = TestDirectory::new();
    directory.train("-o source");
    for (solver, unit_counts, expected) in [
        ("least-squares", "[0]", "from 1 to 3 frozen units, found 0"),
        ("least-squares", "[1, 4]", "from 1 to 3 frozen units, found 4"),
        ("gradient", "[1]", "needs the least-squares solver"),
    ] {
        let recipe = format!(
            "from = ['source']\nsolver.type = '{solver}'\n[[units]]\nalso_after = {unit_counts}"
        );
        fs::write(directory.path("heads.toml"), recipe).unwrap();
        directory.assert_fails("train shapes --recipe heads.toml", &[expected]);
    }
}
