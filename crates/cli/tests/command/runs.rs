//! The run directory, and resuming a run.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use flcnn::Model;
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;

/// Stages of both solvers, with every form of least squares.
pub const MIXED_RECIPE: &str = include_str!("../../../flcnn/tests/fixtures/mixed.toml");

pub const SELECTION_RECIPE: &str = "solver = { type = 'gradient', epochs = 1, batch_size = 50 }
[[units]]
data = 'shapes'
layers = [{ type = 'conv', size = 3, channels = 4 }, { type = 'relu' }]
[[units]]
layers = [{ type = 'residual' }, { type = 'max-pool', size = 2 }]
candidates = [{ width = 2 }, { width = 4 }, { width = 8 }]";

pub fn get_sample_path() -> String {
    format!("{}/../data/assets/fashion-mnist", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn run_directory_has_split_metrics_and_report_with_escaped_names() {
    let directory = TestDirectory::with_classes(["=SUM(A1)", "<script>"]);
    let output =
        directory.run_ok(&format!("train shapes {SMALL_OPTIONS} -o run --val-fraction 0.25"));
    assert!(
        output
            .stderr
            .contains("\nshapes: 30 train, 10 val and 0 test images of 12×20×3 in 2 classes"),
        "{}",
        output.stderr
    );
    assert!(
        output.stderr.ends_with("report.html; next: flcnn predict run IMAGE...\n"),
        "{}",
        output.stderr
    );
    assert!(
        output.stdout.contains("balanced accuracy") && output.stdout.contains("50.00%"),
        "{}",
        output.stdout
    );

    let split = directory.read_text("run/split.csv");
    let metrics = directory.read_text("run/metrics.csv");
    let report = directory.read_text("run/report.html");
    assert!(
        split.contains("\n'=SUM(A1)/") && !split.contains("\n=") && !split.contains(",="),
        "{split}"
    );
    assert_eq!((split.matches(",train\n").count(), split.matches(",val\n").count()), (30, 10));
    assert!(
        metrics.starts_with(
            "stage,epoch,loss,train_accuracy,val_accuracy,test_accuracy,seconds\n1,1,"
        )
    );
    assert_eq!(metrics.lines().count(), 1 + 3 * 5);
    assert!(report.contains("&lt;script&gt;") && !report.contains("<script"));
    assert_eq!(report.matches("src=").count(), report.matches("src=\"data:image/").count());
    for part in ["<svg", "Least certain images", "What the network sees", "First-layer kernels"] {
        assert!(report.contains(part), "{part}");
    }
    // The TFRecord header of a 24-byte record.
    let events = directory.read_bytes("run/tensorboard/stage-3/events.out.tfevents.0.flcnn");
    assert_eq!(events[..12], [24, 0, 0, 0, 0, 0, 0, 0, 0xA3, 0x7F, 0x4B, 0x22]);
    assert_eq!(events.windows(12).filter(|bytes| bytes == b"accuracy/val").count(), 4);
}

#[test]
fn resume_is_byte_identical_after_repeated_kills() {
    assert_resume_is_byte_identical(MIXED_RECIPE, "");
}

#[test]
fn resume_is_byte_identical_with_auxiliary_data_candidates_growth_and_fine_tuning() {
    let directory =
        assert_resume_is_byte_identical(SELECTION_RECIPE, " --grow --fine-tune 1 --img-size 12");
    let report = directory.read_text("run/report.html");
    let output = directory.run_ok("train --resume run");
    for part in ["stage 2 chose among 3 candidates", "growth kept a depth of", "optimistic"] {
        assert!(report.contains(part) && output.stderr.contains(part), "{part}: {}", output.stderr);
    }
    assert!(
        report.contains("eliminated") && output.stdout.contains("1 on shapes"),
        "{}",
        output.stdout
    );
}

#[test]
fn resume_is_byte_identical_with_keep_best() {
    let regressing_recipe = "keep_best = true
        solver = { type = 'gradient', epochs = 1, batch_size = 50 }
        [[units]]
        layers = [{ type = 'conv', size = 3, channels = 4 }, { type = 'relu' }]
        [[units]]
        layers = [{ type = 'global-average-pool' }]
        [[units]]";
    let directory = assert_resume_is_byte_identical(regressing_recipe, " --img-size 8");
    assert!(
        directory.read_bytes("run/model.safetensors")
            == directory.read_bytes("run/stage-1.safetensors")
    );
    assert!(
        directory.run_ok("train --resume run").stderr.contains("the final model is from stage 1")
    );
}

#[test]
fn growth_selects_the_best_model_and_resume_rejects_changed_auxiliary_data() {
    let directory = TestDirectory::new();
    let result = directory.train("--grow -o grown");
    assert_eq!(
        (result["units"].as_array().unwrap().len(), &result["val_accuracy"]),
        (3, &json!(1.0))
    );
    assert!(
        directory.read_bytes("grown/model.safetensors")
            == directory.read_bytes("grown/stage-1.safetensors")
    );

    fs::write(directory.path("custom.toml"), SELECTION_RECIPE).unwrap();
    let mut child =
        start_long_run(&directory, &format!("{} --recipe custom.toml", get_sample_path()));
    child.kill().unwrap();
    child.wait().unwrap();
    fs::remove_file(directory.path("shapes/down/3.png")).unwrap();
    let output = run_to_completion(
        directory.build_command("train --resume ../run").current_dir(directory.path("grown")),
    );
    assert!(output.stderr.contains("shapes: the images have changed"), "{}", output.stderr);
}

#[test]
fn run_that_exhausted_its_time_budget_is_finished() {
    let directory = TestDirectory::new();
    let output = directory.run_ok(&format!("train shapes {SMALL_OPTIONS} --time 0s -o run"));
    assert!(output.stderr.contains("the time budget ran out after stage 1"), "{}", output.stderr);
    assert_eq!(directory.run_json("train --resume run")["units"].as_array().unwrap().len(), 1);
    directory.run_ok("eval run shapes");
}

fn assert_resume_is_byte_identical(recipe: &str, options: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    fs::write(directory.path("custom.toml"), recipe).unwrap();
    let start = format!(
        "train {} --recipe custom.toml{options} --checkpoint-every 20ms -o",
        get_sample_path()
    );
    directory.run_ok(&format!("{start} expected"));
    // Later runs find the data in the cache, so only the time since training began counts.
    let started = directory.path("expected/recipe.toml").metadata().unwrap().modified().unwrap();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut max_delay = started.elapsed().unwrap() / 8;
    let mut kill_count = 0;
    loop {
        let arguments =
            if directory.path("run/state/run.json").exists() { "train --resume" } else { &start };
        let mut child = directory
            .build_command(&format!("{arguments} run"))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        std::thread::sleep(max_delay.mul_f64(rng.random()));
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(!String::from_utf8_lossy(&output.stderr).contains("error"), "{output:?}");
        if output.status.success() {
            break;
        }
        max_delay = max_delay.mul_f64(1.03);
        kill_count += 1;
    }
    assert!(kill_count >= 3, "{kill_count}");
    assert!(
        directory.read_bytes("run/model.safetensors")
            == directory.read_bytes("expected/model.safetensors")
    );
    assert_eq!(
        directory.read_text("run/metrics.csv").lines().count(),
        directory.read_text("expected/metrics.csv").lines().count()
    );
    let mut state_entries =
        Vec::from_iter(directory.path("run/state").read_dir().unwrap().flatten());
    state_entries.retain(|entry| entry.file_name() != "examples");
    assert_eq!(state_entries.len(), 4);
    directory
}

/// Starts a run of many epochs, and returns after its third epoch.
fn start_long_run(directory: &TestDirectory, arguments: &str) -> std::process::Child {
    let mut child = directory
        .build_command(&format!("train {arguments} --epochs 100000 -o run"))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("epoch 3")));
    child
}

#[test]
fn resume_rejects_a_second_writer_and_changed_data() {
    let directory = TestDirectory::new();
    let mut child = start_long_run(&directory, "shapes --recipe plain.toml --widths 8,8,8");
    directory.assert_fails("train --resume run", &["run", "another process"]);
    child.kill().unwrap();
    child.wait().unwrap();

    fs::rename(directory.path("shapes"), directory.path("moved")).unwrap();
    directory.assert_fails("train --resume run", &["shapes"]);
    fs::copy(directory.path("moved/down/1.png"), directory.path("moved/down/2.png")).unwrap();
    fs::rename(directory.path("moved/down/3.png"), directory.path("moved/across/x.png")).unwrap();
    directory.assert_fails(
        "train moved --resume run",
        &[
            "1 modified, such as down/2.png",
            "1 removed, such as down/3.png",
            "1 added, such as across/x.png",
        ],
    );
    directory.assert_fails("train --resume moved", &["moved", "no run to resume"]);
    for other in ["--epochs 2", "--seed 1", "--precision f32"] {
        assert_eq!(directory.run(&format!("train --resume run {other}")).code, 2, "{other}");
    }
}

#[test]
fn every_epoch_is_checkpointed_and_a_corrupt_checkpoint_is_rejected() {
    let directory = TestDirectory::new();
    let mut child = start_long_run(&directory, "shapes --recipe plain.toml --widths 8,8,8");
    child.kill().unwrap();
    child.wait().unwrap();
    let mut child =
        directory.build_command("train --resume run").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let first =
        lines.find_map(|line| line.split_once("epoch ")?.1.split_once(':')?.0.parse::<u32>().ok());
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(first.unwrap() > 3, "{first:?}");

    let mut bytes = directory.read_bytes("run/state/stage-1/descent");
    *bytes.iter_mut().nth_back(20).unwrap() ^= 1;
    fs::write(directory.path("run/state/stage-1/descent"), bytes).unwrap();
    directory.assert_fails("train --resume run", &["descent", "corrupt", "remove it"]);
}

#[cfg(target_os = "linux")]
#[test]
fn run_resumes_after_a_full_disk() {
    let directory = TestDirectory::new();
    let arguments = "train shapes --recipe plain.toml --widths 8,8,256 --epochs 2 -o";
    directory.run_ok(&format!("{arguments} expected"));
    let output = directory.run_with_ulimit("-f 8000", &format!("{arguments} run"));
    assert!(
        output.code == 1
            && output.stderr.contains("--resume run")
            && output.stderr.contains("File too large"),
        "{}",
        output.stderr
    );
    assert_eq!(directory.run_json("show run")["units"].as_array().unwrap().len(), 2);
    directory.run_ok("train --resume run");
    assert!(
        directory.read_bytes("run/model.safetensors")
            == directory.read_bytes("expected/model.safetensors")
    );
}

#[test]
fn non_finite_loss_keeps_the_last_finite_checkpoint() {
    let directory = TestDirectory::new();
    let text = "solver = { type = 'gradient', epochs = 99, schedule = 'constant', optimizer = { type = 'sgd', lr = 1e6 } }\n\
        [[units]]\nwidth = 4\nlayers = [{ type = 'conv', size = 3 }]";
    fs::write(directory.path("divergent.toml"), text).unwrap();
    directory.assert_fails(
        "train shapes --recipe divergent.toml -o run",
        &["diverged", "lower learning rate"],
    );
    let bytes = directory.read_bytes("run/state/stage-1/descent");
    let values = &bytes[bytes.iter().position(|&byte| byte == b'\n').unwrap() + 1..bytes.len() - 8];
    assert!(values.as_chunks().0.iter().all(|&value| f32::from_le_bytes(value).is_finite()));
}

/// Returns a test directory whose `run` is a copy of the fixture `name`.
fn copy_run_fixture(name: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
    let mut pending_directories = vec![PathBuf::new()];
    while let Some(relative_path) = pending_directories.pop() {
        fs::create_dir(directory.path("run").join(&relative_path)).unwrap();
        for entry in fixture.join(&relative_path).read_dir().unwrap() {
            let path = relative_path.join(entry.unwrap().file_name());
            if fixture.join(&path).is_dir() {
                pending_directories.push(path);
            } else {
                fs::copy(fixture.join(&path), directory.path("run").join(path)).unwrap();
            }
        }
    }
    directory
}

/// The fixture was stopped after its first stage.
#[test]
fn run_of_format_3_resumes_with_its_fingerprints() {
    let directory = copy_run_fixture("run-3");
    let evaluation = directory.run_json("eval run/stage-1.safetensors shapes");
    assert_eq!((&evaluation["split"], &evaluation["images"]), (&json!("held-out"), &json!(10)));
    let resumed = directory.run_ok("train shapes --resume run --json");
    assert!(!resumed.stderr.contains("stage 1/"), "{}", resumed.stderr);
    let result: Value = serde_json::from_str(&resumed.stdout).unwrap();
    assert_eq!((&result["units"][1]["unit"], &result["val_accuracy"]), (&json!(2), &json!(1.0)));
}

/// The fixture uses growth, and was stopped in the second trial of its second stage.
#[test]
fn run_of_format_2_resumes() {
    let directory = copy_run_fixture("run-2");
    let output = directory.run_ok("train shapes --resume run --json");
    let result: Value = serde_json::from_str(&output.stdout).unwrap();
    assert!(
        !output.stderr.contains("stage 1/") && output.stderr.contains("kept a depth of 1"),
        "{}",
        output.stderr
    );
    assert_eq!(result["units"][1]["candidates"].as_array().unwrap().len(), 2);
    assert!(
        Model::load(directory.path("run")).unwrap()
            == Model::load(directory.path("run/stage-1.safetensors")).unwrap()
    );
}

#[test]
fn run_of_format_1_resumes() {
    let directory = copy_run_fixture("run-1");
    let output = directory.run_ok("train shapes --resume run --json");
    let result: Value = serde_json::from_str(&output.stdout).unwrap();
    assert!(
        !output.stderr.contains("stage 1/") && !output.stderr.contains("stage 2/2, epoch 1:"),
        "{}",
        output.stderr
    );
    assert_eq!(
        (&result["val_accuracy"], result["units"][1]["epochs"].as_array().unwrap().len()),
        (&json!(1.0), 8)
    );
}

#[test]
fn resuming_a_finished_run_only_reprints_its_results() {
    let directory = TestDirectory::new();
    fs::copy(directory.path("shapes/down/1.png"), directory.path("shapes/across/copy.png"))
        .unwrap();
    let first = directory.train("-o run");
    assert!(first["notes"].to_string().contains("copy.png"));
    assert_eq!(directory.run_json("train --resume run")["notes"], first["notes"]);
    let get_modified_time =
        || directory.path("run/model.safetensors").metadata().unwrap().modified().unwrap();
    let before = get_modified_time();
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(
        (&directory.run_json("train --resume run")["units"], get_modified_time()),
        (&first["units"], before)
    );
}

#[test]
fn run_directory_next_to_a_label_table_is_not_read_as_data() {
    let directory = TestDirectory::new();
    let rows = (0..20).flat_map(|index| {
        ["across", "down"].map(|class| format!("shapes/{class}/{index}.png,{class}\n"))
    });
    fs::write(directory.path("labels.csv"), String::from_iter(rows)).unwrap();
    directory.assert_fails("train labels.csv -o shapes/run", &["inside the data directory"]);
    directory.run_ok(&format!("train labels.csv {SMALL_OPTIONS} -o mine"));
    assert_eq!(
        directory.run_json("check .")["images"],
        json!({ "train": 40, "val": 0, "test": 0 })
    );
}

#[test]
fn resume_does_not_need_the_source_of_pretrained_units() {
    let directory = TestDirectory::new();
    directory.train("-o source");
    directory.assert_fails(
        "train shapes --from source:2 --img-size 16",
        &["source", "12×20×3", "16×16"],
    );
    let arguments =
        "train shapes --recipe plain.toml --from source:1 --widths 8,8,8 --epochs 150 -o";
    assert_eq!(directory.run_json(&format!("{arguments} expected"))["units"][0]["unit"], 2);
    let mut child = directory
        .build_command(&format!("{arguments} run"))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("epoch 2")));
    child.kill().unwrap();
    child.wait().unwrap();
    fs::remove_dir_all(directory.path("source")).unwrap();
    for _ in 0..2 {
        directory.run_ok("train --resume run");
        assert!(
            directory.read_bytes("run/model.safetensors")
                == directory.read_bytes("expected/model.safetensors")
        );
    }
}

#[test]
fn unavailable_pretrained_weights_error_names_the_url_and_alternatives() {
    let directory = TestDirectory::new();
    let mut command = directory.build_command("train shapes --recipe resnet18");
    let output = run_to_completion(command.env("HF_ENDPOINT", "http://mirror.invalid"));
    let parts =
        ["http://mirror.invalid/timm/resnet18.a1_in1k/resolve/", "HF_HUB_OFFLINE", "--from"];
    assert!(
        output.code == 1 && parts.iter().all(|part| output.stderr.contains(part)),
        "{}",
        output.stderr
    );
    assert!(!directory.path("runs").exists());
}

#[test]
fn show_lists_the_cost_of_each_stage() {
    let directory = TestDirectory::new();
    let result = directory.train("-o run");
    let summary = directory.run_json("show run");
    let stages = summary["stages"].as_array().unwrap();
    assert_eq!(stages.len(), 3);
    for (cost, report) in stages.iter().zip(result["units"].as_array().unwrap()) {
        let trained =
            cost["trained_share"].as_f64().unwrap() * summary["multiplications"].as_f64().unwrap();
        assert_eq!(trained.round(), report["trained_multiplications"].as_f64().unwrap());
        assert!((1e6..1e9).contains(&cost["peak_memory_bytes"].as_f64().unwrap()));
    }
    assert!(directory.run_ok("show run").stdout.contains("peak memory"));
    assert!(directory.read_text("run/report.html").contains("multiplications trained"));
    assert_eq!(directory.run_json("show run/model.safetensors")["stages"], json!([]));
}
