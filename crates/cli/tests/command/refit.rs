//! `update` on a run that keeps no sufficient statistics.

use super::*;

/// Returns options for a run that stores pixels, and for one that stores features.
fn list_run_options(directory: &TestDirectory) -> [&'static str; 2] {
    directory.write_head_recipe();
    ["--recipe ridge.toml --val-fraction 0", "--recipe head.toml --img-size 32 --val-fraction 0"]
}

fn write_checkerboards(class_directory: &Path) {
    fs::create_dir_all(class_directory).unwrap();
    for index in 0..12 {
        let get_pixel = |x: u32, y: u32| {
            let noise = (x + 20 * y + 240 * index).wrapping_mul(0x9E37_79B9) >> 27;
            image::Rgb([((x + y + index) % 2 * 200 + noise) as u8, index as u8, 255])
        };
        image::RgbImage::from_fn(20, 12, get_pixel)
            .save(class_directory.join(format!("{index}.png")))
            .unwrap();
    }
}

#[test]
fn corrected_update_equals_training_with_the_corrections() {
    let directory = TestDirectory::new();
    directory.mislabel_two_images();
    fs::write(directory.path("fixes.csv"), "across/wrong-0.png,down\nacross/wrong-1.png,\n")
        .unwrap();
    // The units of this recipe do not depend on the training images.
    let [_, options] = list_run_options(&directory);
    directory.run_ok(&format!("train shapes {options} -o run"));
    directory.run_ok(&format!("train shapes {options} -o expected --corrections fixes.csv"));
    let result = directory.run_json("update run shapes --corrections fixes.csv -o new.safetensors");
    assert_eq!(result["images"], json!({ "added": 0, "known": 39 }));
    assert_eq!([&result["relabelled"], &result["removed"]], [1, 1]);
    let [old, new, expected] = ["run", "new.safetensors", "expected"]
        .map(|model| directory.predict(&format!("{model} shapes")));
    let measure_difference = |actual: &[Value]| {
        let get_probability = |record: &Value| record["probability"].as_f64().unwrap();
        let differences = actual
            .iter()
            .zip(&expected)
            .map(|(left, right)| (get_probability(left) - get_probability(right)).abs());
        differences.fold(0.0, f64::max)
    };
    assert!(measure_difference(&new) < 1e-3, "{}", measure_difference(&new));
    assert!(measure_difference(&old) > 1e-2);
    directory.assert_fails(
        "update new.safetensors shapes --corrections fixes.csv -o again",
        &["no training image is new"],
    );
    // The files still have their old labels, which must not revert the corrections.
    for model in ["new.safetensors", "expected"] {
        directory.assert_fails(
            &format!("update {model} shapes -o again"),
            &["no training image is new"],
        );
    }
}

#[test]
fn updates_chain_without_the_original_images_and_learn_what_is_known() {
    for index in 0..2 {
        let directory = TestDirectory::new();
        let options = list_run_options(&directory)[index];
        directory.run_ok(&format!("train shapes {options} -o run"));
        fs::rename(directory.path("shapes"), directory.path("moved")).unwrap();
        fs::remove_dir_all(directory.path("cache")).unwrap();
        write_checkerboards(&directory.path("more/checkered"));
        let count_unknown = |model| {
            let records = directory.predict(&format!("{model} more"));
            records.iter().filter(|record| record["unknown"] == true).count()
        };
        // The tiny backbone has too few channels to detect an unknown class.
        if index == 0 {
            assert_eq!(count_unknown("run"), 12);
        }

        let result = directory.run_json("update run more -o first.safetensors");
        assert_eq!(result["classes"], json!(["across", "down", "checkered"]));
        assert!(count_unknown("first.safetensors") <= 1, "{options}");
        for class in ["moved/across", "moved/down", "more/checkered"] {
            let records = directory.predict(&format!("first.safetensors {class}"));
            let is_correct = |record: &&Value| class.ends_with(record["class"].as_str().unwrap());
            assert!(
                4 * records.iter().filter(is_correct).count() >= 3 * records.len(),
                "{options}: {class}"
            );
        }
        directory.assert_fails("eval first.safetensors more", &["trained on all 12"]);

        fs::rename(directory.path("moved/down/3.png"), directory.path("more/checkered/x.png"))
            .unwrap();
        let result =
            directory.run_json("update first.safetensors more -o first.safetensors --force");
        assert_eq!(result["relabelled"], 1);
    }
}

#[test]
fn missing_stale_and_corrupt_examples_are_errors() {
    let directory = TestDirectory::new();
    write_checkerboards(&directory.path("more/checkered"));
    directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o run"));
    directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o other --seed 1"));
    fs::copy(directory.path("run/model.safetensors"), directory.path("copy.safetensors")).unwrap();
    directory.assert_fails(
        "update copy.safetensors more -o new",
        &["copy.safetensors", "run directory"],
    );

    let mut bytes = directory.read_bytes("run/state/examples");
    fs::write(directory.path("other/state/examples"), &bytes).unwrap();
    directory.assert_fails("update other more -o new", &["stored examples"]);
    bytes[5000] ^= 1;
    for length in [bytes.len(), 100, 3] {
        fs::write(directory.path("run/state/examples"), &bytes[..length]).unwrap();
        directory.assert_fails("update run more -o new", &["state/examples", "corrupt"]);
    }
    assert!(!directory.path("new").exists());
}

#[test]
fn correcting_one_of_two_copies_changes_only_that_copy() {
    let directory = TestDirectory::new();
    for (source, copy) in
        [("down/5", "down/5-copy"), ("down/6", "across/6-copy"), ("down/7", "down/7-copy")]
    {
        let [source, copy] =
            [source, copy].map(|name| directory.path(format!("shapes/{name}.png")));
        fs::copy(source, copy).unwrap();
    }
    fs::write(
        directory.path("fixes.csv"),
        "down/5-copy.png,\nacross/6-copy.png,\ndown/7-copy.png,across\n",
    )
    .unwrap();
    directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o run"));
    let result = directory.run_json("update run shapes --corrections fixes.csv -o new");
    assert_eq!([&result["relabelled"], &result["removed"]], [1, 2]);
    directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o corrected --corrections fixes.csv"));
    for arguments in ["new shapes", "corrected shapes", "corrected shapes --corrections fixes.csv"]
    {
        directory
            .assert_fails(&format!("update {arguments} -o again"), &["no training image is new"]);
    }
}

#[test]
fn validation_images_stay_held_out_and_statistics_refuse_an_exclusion() {
    let directory = TestDirectory::new();
    fs::write(directory.path("fixes.csv"), "down/5.png,\ndown/6.png,\ndown/7.png,\n").unwrap();
    directory.run_ok("train shapes --recipe ridge.toml -o run");
    let result = directory.run_json("update run shapes --corrections fixes.csv -o new");
    assert_eq!(result["images"]["added"], 0);
    assert_eq!(directory.run_json("eval new shapes")["split"], "held-out");
    directory.run_ok("train shapes --recipe ridge.toml --keep-sums -o sums");
    directory.assert_fails(
        "update sums shapes --corrections fixes.csv -o other",
        &["cannot be removed"],
    );
}
