//! `--folds`, and `eval` on the training images of a cross-validated run.

use std::io::{BufRead, BufReader};

use super::auto::assert_notes;
use super::*;

#[test]
fn folds_score_every_image_and_eval_repeats_the_score() {
    let directory = TestDirectory::new();
    let result = directory.train("--folds 2 -o run");
    assert_eq!(result["validation"], "cross-validation");
    assert_eq!(result["images"], json!({ "train": 40, "val": 0, "test": 0 }));
    assert_eq!(result["val"]["images"], 40);
    assert!(directory.read_text("run/report.html").contains("40 cross-validated images"));

    let evaluation = directory.run_json("eval run shapes");
    assert_eq!(evaluation["split"], "out-of-fold");
    assert_eq!(evaluation["accuracy"], result["val_accuracy"]);
    directory.assert_fails("eval run/stage-1.safetensors shapes", &["trained on all 40"]);

    fs::rename(directory.path("shapes/down/3.png"), directory.path("shapes/across/x.png")).unwrap();
    fs::remove_file(directory.path("shapes/down/4.png")).unwrap();
    let evaluation = directory.run_json("eval run shapes");
    assert_notes(&evaluation, &["labels of 1 images have changed", "only the 39"]);
    assert_eq!(evaluation["per_class"][0]["images"], 21);
}

#[test]
fn class_with_one_image_is_scored_as_an_error() {
    let directory = TestDirectory::new();
    for index in 1..20 {
        fs::remove_file(directory.path(format!("shapes/down/{index}.png"))).unwrap();
    }
    let result = directory.train("--folds 2");
    assert_notes(&result, &["1 images have no image of their class in another fold"]);
    assert_eq!(result["val"]["images"], 21);
    assert!(result["val"]["balanced_accuracy"].as_f64().unwrap() <= 0.5, "{result}");
}

#[test]
fn conflicting_settings_are_rejected() {
    let directory = TestDirectory::new();
    assert_eq!(directory.run("train shapes --folds 1").code, 2);
    directory.assert_fails("train shapes --folds 3 --grow", &["growth", "folds"]);
    directory.assert_fails("train shapes --folds 3 --val-fraction 0.2", &["fraction", "folds"]);

    fs::create_dir_all(directory.path("split/val/down")).unwrap();
    fs::rename(directory.path("shapes/down/0.png"), directory.path("split/val/down/0.png"))
        .unwrap();
    fs::rename(directory.path("shapes"), directory.path("split/train")).unwrap();
    directory.assert_fails("train split --folds 3", &["has a validation split", "folds"]);
}

#[test]
fn run_that_is_killed_in_a_fold_resumes_to_the_same_files() {
    let directory = TestDirectory::new();
    let arguments = format!("train shapes {SMALL_OPTIONS} --fine-tune 1 --folds 3 -o");
    directory.run_ok(&format!("{arguments} expected"));
    let mut command = directory.build_command(&format!("{arguments} run"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("fold 2/3")));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(directory.path("run/model.safetensors").is_file());

    assert_eq!(directory.run_json("train --resume run")["validation"], "cross-validation");
    for name in ["model.safetensors", "state/out-of-fold.json"] {
        let expected = directory.read_bytes(&format!("expected/{name}"));
        assert!(directory.read_bytes(&format!("run/{name}")) == expected, "{name}");
    }
}

#[cfg(unix)]
#[test]
fn model_shares_its_storage_with_the_selected_stage() {
    use std::os::unix::fs::MetadataExt;

    let directory = TestDirectory::new();
    assert_eq!(directory.train("--val-fraction 0.25 -o run")["validation"], "holdout");
    let get_inode = |name| directory.path(name).metadata().unwrap().ino();
    assert_eq!(get_inode("run/model.safetensors"), get_inode("run/stage-3.safetensors"));
}
