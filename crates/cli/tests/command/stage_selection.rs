//! Which stage of a run becomes `model.safetensors`, and the notes about that choice.

use std::io::{BufRead, BufReader};

use super::*;

/// Stage 1 separates the classes. Stage 2 reduces every image to zeros, so that it and all later
/// stages are at chance level.
const COLLAPSING_RECIPE: &str = "solver = { type = 'least-squares' }
[[units]]
layers = [{ type = 'conv', size = 3, channels = 8 }, { type = 'relu' }]
[[units]]
layers = [{ type = 'contrast', floor = 1e30 }, { type = 'sigmoid' }]
solver = { type = 'least-squares' }
";
const TRAIN_COMMAND: &str = "train shapes --recipe collapsing.toml --val-fraction 0.4";

fn create_directory_with_recipe(extra_units: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    let recipe = format!("{COLLAPSING_RECIPE}{extra_units}");
    fs::write(directory.path("collapsing.toml"), recipe).unwrap();
    directory
}

#[track_caller]
fn assert_result_is_first_stage(directory: &TestDirectory, summary: &Value) {
    let stages = summary["units"].as_array().unwrap();
    assert!(
        directory.read_bytes("run/model.safetensors")
            == directory.read_bytes("run/stage-1.safetensors")
    );
    assert_eq!(summary["val_accuracy"], stages[0]["val_accuracy"]);
    for stage_number in 2..=stages.len() {
        assert!(directory.path(format!("run/stage-{stage_number}.safetensors")).is_file());
        let expected_note = format!("stage {stage_number} validates clearly worse than stage 1");
        assert!(summary["notes"].to_string().contains(&expected_note), "{}", summary["notes"]);
        assert!(directory.read_text("run/report.html").contains(&expected_note));
    }
}

#[test]
fn clearly_worse_stage_is_saved_and_reported_but_is_not_the_model() {
    let directory = create_directory_with_recipe("");
    let summary = directory.run_json(&format!("{TRAIN_COMMAND} -o run"));
    assert_result_is_first_stage(&directory, &summary);

    assert_eq!(directory.run_json("train --resume run")["notes"], summary["notes"]);
    let output = directory.run("train --resume run");
    output.assert_exit_and_stderr(0, "note: stage 2 validates clearly worse than stage 1");
}

#[test]
fn rejected_stage_that_keeps_sums_is_named_as_the_updatable_model() {
    let directory = create_directory_with_recipe("");
    let summary = directory.run_json(&format!("{TRAIN_COMMAND} --keep-sums -o run"));
    assert_result_is_first_stage(&directory, &summary);
    assert!(summary["notes"].to_string().contains("only the model of stage 2 can be updated"));
    assert!(
        flcnn::Model::load(directory.path("run/stage-2.safetensors")).unwrap().can_be_updated()
    );
}

#[test]
fn resume_after_a_rejected_stage_retains_the_earlier_model() {
    let directory =
        create_directory_with_recipe("[[units]]\nsolver = { type = 'gradient', epochs = 100 }");
    let mut command = directory.build_command(&format!("{TRAIN_COMMAND} -o run"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr_lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(stderr_lines.any(|line| line.unwrap().contains("stage 3/3, epoch")));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(
        directory.read_bytes("run/model.safetensors")
            == directory.read_bytes("run/stage-1.safetensors")
    );

    let summary = directory.run_json("train --resume run");
    assert_eq!(summary["units"].as_array().unwrap().len(), 3);
    assert_result_is_first_stage(&directory, &summary);
}

#[test]
fn single_stage_with_perfect_validation_accuracy_is_not_compared_with_itself() {
    let directory = TestDirectory::new();
    directory.train("-o source");
    fs::write(directory.path("head.toml"), "solver.type = 'least-squares'\n[[units]]").unwrap();
    // For some image counts, the upper confidence bound of an accuracy of 1 rounds to below 1.
    for val_fraction in [0.1, 0.15, 0.2, 0.25, 0.3, 0.35] {
        let output = directory.run_ok(&format!(
            "train shapes --recipe head.toml --from source:1 --val-fraction {val_fraction} --json"
        ));
        let summary: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(summary["val_accuracy"], 1.0);
        assert!(!output.stderr.contains("validates clearly"), "{}", output.stderr);
    }
}
