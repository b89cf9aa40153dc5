//! The inputs of `predict` besides image files, and its outputs besides classes.

use super::*;

fn create_trained_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o run"));
    directory
}

#[test]
fn blank_and_noisy_frames_are_unknown_and_unsure_for_both_solvers() {
    let directory = create_trained_directory();
    directory.train("-o gradient");
    fs::create_dir(directory.path("odd")).unwrap();
    for level in [0, 128, 255] {
        image::GrayImage::from_pixel(20, 12, image::Luma([level]))
            .save(directory.path(format!("odd/{level}.png")))
            .unwrap();
    }
    let get_noise =
        |x: u32, y: u32| (x + 20 * y + 1).wrapping_mul(0x9E37_79B9).wrapping_pow(3).to_be_bytes();
    image::RgbImage::from_fn(20, 12, |x, y| {
        image::Rgb([0, 1, 2].map(|index| get_noise(x, y)[index]))
    })
    .save(directory.path("odd/noise.png"))
    .unwrap();
    for run in ["run", "gradient"] {
        for record in directory.predict(&format!("{run} odd")) {
            assert!(
                record["unknown"] == true && record["novelty"].as_f64().unwrap() > 1.0,
                "{run}: {record}"
            );
            assert!(record["unsure"] == false && record["class"] != "unsure");
        }
        let records = directory.predict(&format!("{run} odd --min-probability 0.01"));
        assert!(records.iter().all(|record| record["class"] == "unsure"));
        let records = directory.predict(&format!("{run} shapes"));
        assert!(records.iter().filter(|record| record["unknown"] == true).count() <= 2, "{run}");
    }
    let plain = directory.run_ok("predict run odd/0.png");
    assert!(
        plain.stdout.split('\t').count() == 3
            && plain.stderr.contains("unlike the training images")
    );
    let csv = directory.run_ok("predict run odd/0.png --csv --novelty").stdout;
    assert!(
        csv.starts_with("path,class,probability,novelty,unknown\n") && csv.ends_with(",true\n"),
        "{csv}"
    );
}

#[test]
fn heatmaps_mirror_the_inputs_and_never_replace_one() {
    let directory = create_trained_directory();
    let records =
        directory.predict("run shapes/down/1.png shapes/../shapes/across/1.png --heatmaps maps");
    for (record, class) in records.iter().zip(["down", "across"]) {
        let path = Path::new(record["heatmap"].as_str().unwrap());
        assert_eq!(path, Path::new("maps").join(class).join("1.png.png"));
        assert_eq!(image::image_dimensions(directory.path(path)).unwrap(), (448, 268));
    }
    directory.assert_fails("predict run shapes/down/1.png --heatmaps maps", &["maps", "--force"]);
    directory.run_ok("predict run shapes/down/1.png --heatmaps maps --force");
    directory.assert_fails("predict run shapes --heatmaps shapes/maps", &["within the input"]);
    directory.assert_fails(
        "predict run shapes/down/1.png --heatmaps shapes --force",
        &["contains the input"],
    );
    directory.assert_fails(
        "predict run shapes/down/1.png --heatmaps plain.toml --force",
        &["plain.toml"],
    );
}

#[test]
fn embeddings_are_pooled_and_leave_the_predictions_unchanged() {
    let directory = create_trained_directory();
    let records = directory.predict("run shapes --embeddings e.npy --features f.npy");
    assert_eq!(records, directory.predict("run shapes"));
    let [embeddings, features] = ["e.npy", "f.npy"].map(|name| {
        let bytes = directory.read_bytes(name);
        npyz::NpyFile::new(&bytes[..]).unwrap().into_vec::<f32>().unwrap()
    });
    assert_eq!(embeddings.len(), 40 * 32);
    for (embedding, map) in embeddings.chunks(32).zip(features.chunks(features.len() / 40)) {
        for (channel, actual) in embedding.iter().enumerate() {
            let expected = map[channel..].iter().step_by(32).sum::<f32>() / (map.len() / 32) as f32;
            assert!(
                (actual - expected).abs() <= 1e-2 * expected + 1e-5,
                "{actual} against {expected}"
            );
        }
    }
    directory.assert_fails(
        "predict run shapes --embeddings x.npy --features run/../x.npy",
        &["different files"],
    );
}

#[test]
fn tables_and_lists_are_predicted_in_row_order_with_or_without_labels() {
    let directory = create_trained_directory();
    let expected = directory.predict("run shapes/down/3.png shapes/across/2.png");
    for (name, text) in [
        ("labels.csv", "id,file,label\n1,down/3.png,x\n2,across/2.png,y\n"),
        ("ids.csv", "image\ndown/3\nacross\\2\n"),
        ("list.txt", "down/3.png\r\nacross/2.png"),
        ("rows.jsonl", "{\"file\":\"down/3.png\",\"a\":1}\n{\"file\":\"across/2.png\",\"a\":2}\n"),
    ] {
        fs::write(directory.path("shapes").join(name), text).unwrap();
        assert_eq!(directory.predict(&format!("run shapes/{name}")), expected, "{name}");
    }
    fs::write(directory.path("shapes/gap.csv"), "file,label\ndown/3.png,x\ndown/lost.png,x\n")
        .unwrap();
    let output = directory.run("predict run shapes/gap.csv");
    output.assert_exit_and_stderr(1, "down/lost.png");
    assert_eq!(output.stdout.lines().count(), 1);
}
