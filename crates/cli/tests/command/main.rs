//! Tests of the command as a real process.

mod auto;
mod budgets;
mod class_matching;
#[cfg(target_os = "linux")]
mod cluster;
#[cfg(unix)]
mod control_characters;
mod corrections;
mod cross_validation;
mod datasets;
#[cfg(unix)]
mod downloads;
mod duplicates;
mod feature_cache;
#[cfg(target_os = "linux")]
mod gpu;
mod harness;
mod label_options;
#[cfg(target_os = "linux")]
mod name_encodings;
mod output_paths;
#[cfg(target_os = "linux")]
mod oversized_inputs;
mod prediction_outputs;
#[cfg(feature = "mpi")]
mod ranks;
mod refit;
mod runs;
mod stage_selection;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use harness::*;
use serde_json::{Value, json};

#[test]
fn launcher_without_mpi_connection_is_an_error() {
    let directory = TestDirectory::new();
    for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let output = run_to_completion(directory.build_command("train shapes").env(name, "4"));
        assert!(
            output.code == 1 && output.stderr.contains("4 processes"),
            "{name}: {}",
            output.stderr
        );
    }
    assert!(!directory.path("runs").exists());
}

#[test]
fn demo_reaches_80_percent_accuracy() {
    let directory = TestDirectory::new();
    let result = directory.run_json("demo");
    assert!(result["test_accuracy"].as_f64().unwrap() >= 0.8, "{result}");
    assert_eq!(result["images"], json!({ "train": 5000, "val": 0, "test": 1000 }));
    assert_eq!(result["val_accuracy"], Value::Null);
    assert!(directory.path(result["model"].as_str().unwrap()).is_file());
}

#[test]
fn class_directories_train_evaluate_and_predict() {
    let directory = TestDirectory::new();
    fs::write(directory.path("shapes/down/empty.png"), "").unwrap();
    let trained = directory.train("--val-fraction 0.25");
    assert_eq!(Path::new(trained["run"].as_str().unwrap()), Path::new("runs/shapes-1"));
    assert_eq!(trained["classes"], json!(["across", "down"]));
    assert_eq!(trained["images"], json!({ "train": 30, "val": 10, "test": 0 }));
    assert_eq!(trained["skipped"][0]["path"], "down/empty.png");
    assert_eq!(trained["units"].as_array().unwrap().len(), 3);
    assert_eq!(trained["val_accuracy"], 1.0);

    let evaluation = directory.run_json("eval runs/shapes-1 shapes");
    assert_eq!(
        (&evaluation["images"], &evaluation["confusion"]),
        (&json!(10), &json!([[5, 0], [0, 5]]))
    );
    let text = directory.run_ok("eval runs/shapes-1/stage-1.safetensors shapes");
    assert!(
        text.stdout.starts_with("accuracy 100.00% (72.2 to 100.0) on 10 images (held-out)"),
        "{}",
        text.stdout
    );
    assert!(text.stderr.contains("trained on 30 of these images"), "{}", text.stderr);

    let prediction = directory.run_json("predict runs/shapes-1 shapes/down/3.png --top-k 5");
    assert_eq!(
        (&prediction["class"], &prediction["top"][1]["class"]),
        (&json!("down"), &json!("across"))
    );
    assert_eq!(
        directory.run_json("predict runs/shapes-1 shapes/down/3.png --min-probability 1")["class"],
        "unsure"
    );
    let bulk = directory.run("predict runs/shapes-1 shapes");
    assert_eq!((bulk.code, bulk.stdout.lines().count()), (1, 40));
    assert!(bulk.stderr.contains("empty.png"), "{}", bulk.stderr);

    let summary = directory.run_json("show runs/shapes-1");
    assert_eq!(summary["input"], json!({ "height": 12, "width": 20, "channels": 3 }));
    assert_eq!(summary["units"][0]["layers"][1]["multiplications"], 12 * 20 * 27 * 8);
    assert!(
        directory
            .run_ok("show runs/shapes-1")
            .stdout
            .contains("unit 3 was trained on shapes (30 images, 2 classes)")
    );
}

#[test]
fn saved_recipe_reproduces_the_model_byte_for_byte() {
    let directory = TestDirectory::new();
    directory.train("-o first --optimizer sgd --lr 0.01 --img-size 16x24 --mirror on --seed 3");
    directory.run_ok("train shapes --recipe first/recipe.toml --seed 3 -o second");
    let [first, second] = ["first", "second"]
        .map(|run| fs::read(directory.path(run).join("model.safetensors")).unwrap());
    assert!(first == second);
}

#[test]
fn printed_recipe_trains_with_bom_and_crlf() {
    let directory = TestDirectory::new();
    assert_eq!(directory.run_json("recipe")["recipes"][1]["name"], "flcnn-9");
    let text = directory.run_ok("recipe paper-9").stdout;
    fs::write(directory.path("custom.toml"), format!("\u{feff}{}", text.replace('\n', "\r\n")))
        .unwrap();
    assert_eq!(
        directory.run_json("train shapes --recipe custom.toml --epochs 1 --end-to-end")["units"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn output_never_overwrites_files_or_enters_the_dataset() {
    let directory = TestDirectory::new();
    directory.train("-o run");
    directory.assert_fails("train shapes -o run", &["run", "already contains a run"]);
    directory.assert_fails("demo -o shapes", &["shapes", "is not empty"]);
    directory.assert_fails("train shapes -o shapes/new/run", &["inside the data directory"]);
    for number in [1, 2] {
        assert_eq!(
            run_to_completion(
                directory
                    .build_command("train . --val-fraction 0.1")
                    .current_dir(directory.path("shapes"))
            )
            .code,
            0
        );
        assert!(directory.path(format!("runs/shapes-{number}/model.safetensors")).is_file());
    }
    assert_eq!(directory.path("shapes").read_dir().unwrap().count(), 2);

    directory.run_ok("predict run shapes --features f.npy");
    directory.assert_fails("predict run shapes/down --features f.npy", &["f.npy", "--force"]);
    let read_shape = || {
        npyz::NpyFile::new(fs::File::open(directory.path("f.npy")).unwrap())
            .unwrap()
            .shape()
            .to_vec()
    };
    assert_eq!(read_shape(), [40, 2 * 8]);
    directory.run_ok("predict run shapes/down --features f.npy --force");
    assert_eq!(read_shape(), [20, 2 * 8]);
}

#[test]
fn invalid_input_errors_name_the_file_and_cause() {
    let directory = TestDirectory::new();
    directory.train("-o run --val-fraction 0");
    let model = fs::read(directory.path("run/model.safetensors")).unwrap();
    fs::write(directory.path("cut.safetensors"), &model[..model.len() / 2]).unwrap();
    fs::write(directory.path("typo.toml"), "[solver]\ntype = 'gradient'\nepoch = 3\n").unwrap();
    let single = PLAIN_RECIPE.to_owned() + "\nhead = [{ type = 'batch-norm' }]";
    fs::write(directory.path("single.toml"), single).unwrap();
    fs::create_dir(directory.path("cifar")).unwrap();
    fs::write(directory.path("cifar/data_batch_1.bin"), [0; 4000]).unwrap();

    directory.assert_fails("train nowhere", &["nowhere"]);
    directory.assert_fails("train cifar", &["data_batch_1.bin"]);
    directory.assert_fails("train shapes --recipe flcnn9", &["flcnn9", "flcnn-9"]);
    directory.assert_fails("train shapes --recipe none.toml", &["none.toml"]);
    directory.assert_fails(
        "train shapes --recipe typo.toml",
        &["typo.toml", "line 1", "`epoch`", "`epochs`"],
    );
    directory.assert_fails(
        "train shapes --recipe plain.toml --img-size 4",
        &["unit 3", "smaller than its window"],
    );
    directory.assert_fails("train shapes --widths 8,8", &["3 units", "2 widths"]);
    directory.assert_fails(
        "train shapes --recipe single.toml -b 1 --img-size 8",
        &["batch norm", "single value"],
    );
    directory.assert_fails(
        "train shapes --device cuda",
        &["--device cuda cannot be used", "NVIDIA driver"],
    );
    directory.assert_fails("show cut.safetensors", &["cut.safetensors", "truncated"]);
    directory.assert_fails("predict shapes shapes", &["model.safetensors"]);
    directory.assert_fails("predict run nowhere.png", &["nowhere.png"]);
    directory.assert_fails("eval run shapes", &["trained on all 40 images"]);
    assert!(!directory.path("runs").exists());
    directory.assert_fails(
        "train shapes --optimizer sgd --lr 1e30",
        &["diverged", "lower learning rate"],
    );
    for usage in ["--epochs many", "--threads 0", "--val-fraction 1.5", "--img-size 3x"] {
        assert_eq!(directory.run(&format!("train shapes {usage}")).code, 2, "{usage}");
    }
}

#[test]
fn update_adds_a_class_without_the_old_images() {
    let directory = TestDirectory::new();
    let more = TestDirectory::with_classes(["across", "bars"]);
    fs::remove_dir_all(more.path("shapes/across")).unwrap();
    for entry in more.path("shapes/bars").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let mut image = image::open(&path).unwrap();
        image.invert();
        image.save(path).unwrap();
    }
    fs::rename(more.path("shapes"), directory.path("more")).unwrap();
    directory.run_ok("train shapes --recipe least-squares --widths 32,64 --keep-sums -o run");
    directory.run_ok("train shapes --recipe least-squares --widths 32,64 -o plain");
    fs::rename(directory.path("shapes"), directory.path("gone")).unwrap();

    let updated = directory.run_json("update run more -o new.safetensors");
    assert_eq!(updated["classes"], json!(["across", "down", "bars"]));
    assert_eq!(updated["images"], json!({ "added": 20, "known": 0 }));
    for (dataset, class) in [("gone", "across"), ("gone", "down"), ("more", "bars")] {
        assert_eq!(
            directory.run_json(&format!("predict new.safetensors {dataset}/{class}/3.png"))["class"],
            class
        );
    }
    directory.assert_fails("update run more -o new.safetensors", &["new.safetensors", "--force"]);
    directory.assert_fails(
        "update new.safetensors more -o again",
        &["more", "no training image is new"],
    );
    fs::copy(directory.path("plain/model.safetensors"), directory.path("bare")).unwrap();
    directory.assert_fails("update bare more -o again", &["bare", "--keep-sums"]);
    directory.assert_fails("train gone --recipe plain.toml --keep-sums", &["no sums to keep"]);
    directory.assert_fails("train gone --recipe least-squares --epochs 3", &["no epochs"]);
    assert!(!directory.path("again").exists());
}

#[test]
fn reported_minimum_memory_budget_is_sufficient() {
    let directory = TestDirectory::new();
    for recipe in [
        "least-squares --widths 300,3000",
        "paper-signs-elm",
        "auto --epochs 1 --img-size 96",
        "fast --epochs 1",
    ] {
        let arguments = format!("train shapes --recipe {recipe} --memory");
        let refusal = directory.run(&format!("{arguments} 20M")).stderr;
        let (_, rest) = refusal.split_once("needs ").expect(&refusal);
        let megabytes: u64 = rest.split(' ').next().unwrap().parse().expect(&refusal);
        let peak = &directory.run_json(&format!("{arguments} {megabytes}M"))["peak_memory_bytes"];
        assert!(
            peak.as_u64().unwrap() <= megabytes * 1_000_000,
            "{recipe}: {peak} of {megabytes} MB"
        );
    }
    assert_eq!(directory.run("train shapes --memory 1500").code, 2);
}

#[test]
fn classes_are_matched_by_name() {
    let directory = TestDirectory::new();
    let other = TestDirectory::with_classes(["unknown", "down"]);
    directory.train("--val-fraction 0.5 -o run");
    fs::rename(other.path("shapes"), directory.path("other")).unwrap();
    let evaluation = directory.run_json("eval run other");
    assert_eq!(evaluation["confusion"], json!([[0, 0], [0, 10]]));
    assert!(evaluation["notes"].to_string().contains("no class `unknown`"), "{evaluation}");
}

#[test]
fn csv_output_escapes_formula_class_names() {
    let directory = TestDirectory::with_classes(["=SUM(A1,A2)", "-1"]);
    directory.train("-o run");
    let csv = directory.run_ok("predict run shapes --csv").stdout;
    assert!(csv.starts_with("path,class,probability\n"), "{csv}");
    assert!(csv.contains(",\"'=SUM(A1,A2)\",0.") && csv.contains(",-1,0."), "{csv}");
}

#[test]
fn instruction_set_can_be_capped_and_self_tested() {
    let directory = TestDirectory::new();
    let run_capped = |isa| {
        run_to_completion(directory.build_command("devices --threads 3").env("FLCNN_ISA", isa))
    };
    assert!(run_capped("portable").stdout.starts_with("cpu (portable, 3 threads)"));
    assert!(run_capped("avx9").stderr.contains("FLCNN_ISA is `avx9`"));
    let test = &directory.run_json("devices --self-test")["self_test"];
    assert!(test["passed"].as_u64().unwrap() > 100 && test["failures"] == json!([]), "{test}");
}

#[cfg(unix)]
#[test]
fn peak_memory_excludes_the_parent_process() {
    let parent_allocation = std::hint::black_box(vec![1u8; 500 << 20]);
    let peak = TestDirectory::new().train("--threads 2")["peak_memory_bytes"].as_u64().unwrap();
    assert!((1 << 20..parent_allocation.len() as u64 / 2).contains(&peak), "{peak}");
}

#[test]
fn closed_stdout_exits_0_and_still_writes_files() {
    let directory = TestDirectory::new();
    directory.train("-o run");
    for arguments in
        ["recipe flcnn-9", "predict run shapes", "predict run shapes --csv --features f.npy"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = run_to_completion(directory.build_command(arguments).stdout(writer));
        assert_eq!((output.code, &output.stderr[..]), (0, ""), "{arguments}");
    }
    assert!(directory.path("f.npy").is_file());
}

#[cfg(target_os = "linux")]
#[test]
fn weights_that_exceed_the_memory_are_refused() {
    let directory = TestDirectory::new();
    let output = directory.run_with_ulimit(
        "-v 1000000",
        "train shapes --recipe plain.toml --threads 1 --widths 8,8,4000",
    );
    assert!(
        output.code == 1 && output.stderr.contains("stage 3: there is not enough memory"),
        "{}",
        output.stderr
    );
}

#[cfg(unix)]
#[test]
fn interrupt_exits_130_and_keeps_the_finished_stage() {
    use std::io::{BufRead, BufReader};

    let directory = TestDirectory::new();
    let endless = "\nsolver = { type = 'gradient', epochs = 100000 }\n";
    fs::write(directory.path("long.toml"), PLAIN_RECIPE.to_owned() + endless).unwrap();
    let mut child = directory
        .build_command("train shapes --recipe long.toml -o run")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("stage 3/3")));
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -INT {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(
        lines.last().unwrap(),
        "error: stopped (resume with `flcnn train --resume run`): interrupted"
    );
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(directory.run_json("show run")["units"].as_array().unwrap().len(), 2);
}
