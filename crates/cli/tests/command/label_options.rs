//! The label flags, and the command lines that an ambiguous dataset proposes.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;

/// Writes a table that labels the images of `shapes/` differently from their directories.
fn write_parity_table(directory: &TestDirectory) {
    let rows = ["across", "down"].into_iter().flat_map(|class| {
        (0..20).map(move |index| {
            format!("{class}/{index}.png,{},{}\n", ["even", "odd"][index % 2], index / 4)
        })
    });
    fs::write(
        directory.path("shapes/my table.csv"),
        format!("file,label,site\n{}", String::from_iter(rows)),
    )
    .unwrap();
}

#[cfg(unix)]
#[test]
fn every_proposed_command_line_works_in_a_shell() {
    let directory = TestDirectory::new();
    write_parity_table(&directory);
    let run_in_shell = |command_line: &str| {
        let script = command_line.replacen("flcnn", "\"$0\"", 1);
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_flcnn")]).current_dir(&directory.0);
        run_to_completion(shell.env("FLCNN_CACHE", directory.path("cache"))).assert_success()
    };
    let output = directory.run("check shapes");
    output.assert_exit_and_stderr(1, "group the images differently");
    let proposals =
        Vec::from_iter(output.stderr.lines().filter_map(|line| line.strip_prefix("  ")));
    assert_eq!(proposals.len(), 2);
    for (proposal, expected_class) in proposals.into_iter().zip(["even", "across"]) {
        let report = run_in_shell(proposal);
        assert!(report.stdout.contains(expected_class) && report.stdout.contains("my table.csv"));
        let (_, next_command) = report.stderr.trim().split_once("next: ").unwrap();
        let result = run_in_shell(&format!("{next_command} {SMALL_OPTIONS} --json"));
        assert!(result.stdout.contains(expected_class), "{}", result.stdout);
    }
}

#[test]
fn run_keeps_its_label_options_and_groups() {
    let directory = TestDirectory::new();
    write_parity_table(&directory);
    // The stripes are near-duplicates of each other, which would join all groups.
    for (class_index, index) in
        (0..2).flat_map(|class_index| (0..20).map(move |index| (class_index, index)))
    {
        let compute_noise = |x, y| {
            let mut hasher = DefaultHasher::new();
            (class_index, index, x, y).hash(&mut hasher);
            image::Luma([hasher.finish() as u8])
        };
        let path = format!("shapes/{}/{index}.png", ["across", "down"][class_index]);
        image::GrayImage::from_fn(20, 12, compute_noise).save(directory.path(path)).unwrap();
    }
    let flags = "--label-column label --group-column site --exclude 19.png";
    let result = directory.train(&format!("{flags} --val-fraction 0.2 -o run"));
    assert_eq!(result["classes"], json!(["even", "odd"]));
    let split = directory.read_text("run/split.csv");
    let val_sites = split
        .lines()
        .filter(|line| line.contains(",val"))
        .map(|line| line.split(['/', '.']).nth(1).unwrap().parse::<usize>().unwrap() / 4);
    assert_eq!(val_sites.collect::<HashSet<_>>().len(), 1, "{split}");

    assert_eq!(directory.run_json("train --resume run")["classes"], result["classes"]);
    assert_eq!(
        directory.run_json(&format!("eval run shapes {flags}"))["accuracy"],
        result["val_accuracy"]
    );
}

#[test]
fn check_proposes_no_training_on_one_class() {
    let output = TestDirectory::new().run_ok("check shapes --exclude down");
    assert!(!output.stderr.contains("flcnn train") && output.stderr.contains("two classes"));
}
