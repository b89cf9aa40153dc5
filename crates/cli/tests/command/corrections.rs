//! Label issues, the pages that show them, and `--corrections`.

use super::*;

fn list_sorted_paths(issues: &Value) -> Vec<&str> {
    let issues = issues.as_array().unwrap().iter();
    let mut paths = Vec::from_iter(issues.map(|issue| issue["path"].as_str().unwrap()));
    paths.sort_unstable();
    paths
}

const WRONG_PATHS: [&str; 2] = ["across/wrong-0.png", "across/wrong-1.png"];

#[test]
fn train_check_and_eval_name_the_wrong_labels() {
    let directory = TestDirectory::new();
    directory.mislabel_two_images();
    let output = directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o run --json"));
    let result: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(list_sorted_paths(&result["label_issues"]), WRONG_PATHS);
    assert_eq!(result["label_issues"][0]["likely"], "down");
    assert_eq!(directory.run_json("train --resume run")["label_issues"], result["label_issues"]);

    let verdict = result["verdict"].as_str().unwrap();
    assert!(
        verdict.starts_with("The model is correct on 95.0% of 40 cross-validated images"),
        "{verdict}"
    );
    assert!(output.stderr.contains(verdict) && output.stderr.contains("Review 2 suspect labels"));
    let report = directory.read_text("run/report.html");
    let headings = [
        "correct on 95.0%",
        "How good",
        "Where does it fail",
        "Heatmap",
        "Recall",
        "Confusion",
        "What next",
        "Training details",
    ];
    assert!(headings.map(|heading| report.find(heading).unwrap()).is_sorted());
    assert!(!report.contains("Learning curves") && !report.contains("<script"));

    assert_eq!(list_sorted_paths(&directory.run_json("eval run shapes")["mistakes"]), WRONG_PATHS);
    assert!(
        directory
            .run_ok("eval run shapes")
            .stdout
            .contains("across/wrong-0.png: labelled across, predicted down")
    );
    assert_eq!(
        list_sorted_paths(&directory.run_json("check shapes --review page.html")["suspects"]),
        WRONG_PATHS
    );
    assert!(directory.read_text("page.html").contains("across/wrong-1.png"));
    directory.assert_fails("check shapes --review page.html", &["page.html", "--force"]);
}

#[test]
fn clean_data_gets_no_review_page_and_solver_details_need_verbose() {
    let directory = TestDirectory::new();
    let quiet = directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o quiet"));
    let verbose = directory.run_ok(&format!("train shapes {RIDGE_OPTIONS} -o verbose --verbose"));
    assert!(!quiet.stderr.contains("penalty") && verbose.stderr.contains("penalty"));
    assert!(!directory.path("quiet/review.html").exists());
}

#[test]
fn every_spelling_of_a_corrections_file_gives_the_same_labels() {
    let directory = TestDirectory::with_classes(["=across", "007"]);
    let absolute_path = directory.path("shapes").canonicalize().unwrap();
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let variants: [Vec<u8>; _] = [
        "path,label\n'=across/0.png,007\n007/1.png,'=across\n007/2.png,\n".into(),
        "=across/0.png,007\n007/1.png,=across\n007/2.png,".into(),
        "\u{feff}Path;Label\r\n=across\\0.png;7\r\n./007/1.png; =ACROSS \r\n007/2.png;\r\n\r\n".into(),
        "label,note,file\n007,\"a, b\",shapes/=across/0.png\n=across,,007/1.png\n,,007/2.png\n,,007/2.png\n".into(),
        utf16("\u{feff}path\tlabel\n=across/0.png\t007\n007/1.png\t=across\n007/2.png\t\n"),
        format!("{}/=across/0.png,007\n007/1.png,=across\n007/2.png,\n", absolute_path.display()).into(),
    ];
    let splits = Vec::from_iter(variants.iter().enumerate().map(|(index, bytes)| {
        fs::write(directory.path("fixes.csv"), bytes).unwrap();
        let output = directory.run_ok(&format!(
            "train shapes --recipe ridge.toml --corrections fixes.csv -o run-{index}"
        ));
        assert!(
            output.stderr.contains("2 relabelled, 1 excluded and 0 confirmed"),
            "{index}: {}",
            output.stderr
        );
        directory.read_text(&format!("run-{index}/split.csv"))
    }));
    assert!(splits.iter().all(|split| *split == splits[0]));
    assert!(splits[0].contains("=across/0.png,007,") && !splits[0].contains("007/2.png"));
    assert!(directory.path("shapes/007/2.png").exists());
    directory.run_ok("train --resume run-5");
}

#[test]
fn invalid_rows_are_errors_that_name_the_file_and_the_row() {
    let directory = TestDirectory::new();
    for (rows, expected) in [
        ("down/1.png,across\ndown/99.png,across", "row 3: shapes has no image `down/99.png`"),
        ("down/1.png\ndown/2.png,across", "row 2: expected `path,label`"),
        ("\ndown/1.png,sideways", "row 3: shapes has no class `sideways`"),
        ("down/1.png,across\ndown/1.png,", "row 3: row 2 gives `down/1.png` another label"),
    ] {
        fs::write(directory.path("fixes.csv"), format!("path,label\n{rows}\n")).unwrap();
        for command in ["train", "check"] {
            directory.assert_fails(
                &format!("{command} shapes --corrections fixes.csv"),
                &["fixes.csv", expected],
            );
        }
    }
    directory.assert_fails("train shapes --corrections missing.csv", &["missing.csv"]);
    assert!(!directory.path("runs").exists());
}

#[test]
fn confirmed_labels_are_not_suspected_again() {
    let directory = TestDirectory::new();
    directory.mislabel_two_images();
    fs::write(directory.path("fixes.csv"), "across/wrong-0.png,across\n").unwrap();
    let result =
        directory.run_json(&format!("train shapes {RIDGE_OPTIONS} --corrections fixes.csv"));
    assert_eq!(list_sorted_paths(&result["label_issues"]), WRONG_PATHS[1..]);
}

#[test]
fn corrections_within_the_dataset_are_not_a_label_table() {
    let directory = TestDirectory::new();
    let rows = (0..20).map(|index| format!("across/{index}.png,a\ndown/{index}.png,b\n"));
    fs::write(
        directory.path("shapes/labels.csv"),
        "path,label\n".to_owned() + &String::from_iter(rows),
    )
    .unwrap();
    fs::write(directory.path("shapes/fixes.csv"), "path,label\ndown/1.png,a\ndown/2.png,a\n")
        .unwrap();
    let output =
        directory.run_ok("train shapes --recipe ridge.toml --corrections shapes/fixes.csv");
    assert!(
        output.stderr.contains("2 relabelled") && !output.stderr.contains("fixes.csv"),
        "{}",
        output.stderr
    );
}
