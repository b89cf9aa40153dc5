//! Control characters in names are escaped in all output but JSON.

use super::*;

const CLASSES: [&str; 2] = ["a\tb\nc", "\u{1b}[31m\r\u{9b}\u{2028}é"];
const ESCAPED_CLASSES: [&str; 2] = [r"a\tb\nc", r"\u{1b}[31m\r\u{9b}\u{2028}é"];

fn assert_no_raw_controls(text: &str) {
    let has_raw_control = text.contains(['\u{1b}', '\r', '\u{9b}', '\u{2028}', '\u{fffd}']);
    assert!(!has_raw_control && !text.contains("a\tb") && !text.contains("b\nc"), "{text:?}");
}

#[test]
fn predict_and_split_csv_have_one_line_for_each_image() {
    let directory = TestDirectory::with_classes(CLASSES);
    directory.train("-o run");
    for (text, separator, header_line_count, path_prefix) in [
        (directory.run_ok("predict run shapes").stdout, '\t', 0, "shapes/"),
        (directory.run_ok("predict run shapes --csv").stdout, ',', 1, "shapes/"),
        (directory.read_text("run/split.csv"), ',', 1, ""),
    ] {
        assert_no_raw_controls(&text);
        assert_eq!(text.lines().count(), 40 + header_line_count, "{text}");
        for line in text.lines().skip(header_line_count) {
            let cells = Vec::from_iter(line.split(separator));
            assert_eq!(cells.len(), 3, "{line}");
            let (class_directory, _) =
                cells[0].strip_prefix(path_prefix).unwrap().split_once('/').unwrap();
            assert!(ESCAPED_CLASSES.contains(&class_directory), "{line}");
            assert!(ESCAPED_CLASSES.contains(&cells[1]), "{line}");
        }
    }

    let path = format!("shapes/{}/3.png", CLASSES[1]);
    let prediction = directory.run_json(&format!("predict run {path}"));
    assert_eq!(prediction["path"], path);
    assert_eq!(prediction["class"], CLASSES[1]);
}

#[test]
fn tables_notes_and_the_report_escape_names() {
    let directory = TestDirectory::with_classes(CLASSES);
    for class in CLASSES {
        fs::write(directory.path(format!("shapes/{class}/empty.png")), "").unwrap();
    }
    let train = format!("train shapes {SMALL_OPTIONS} -o run");
    for command in [&train, "check shapes", "eval run shapes", "show run"] {
        let output = directory.run_ok(command);
        let text = output.stdout + &output.stderr;
        assert_no_raw_controls(&text);
        assert!(ESCAPED_CLASSES.iter().all(|class| text.contains(class)), "{command}: {text}");
    }
    let report = directory.read_text("run/report.html");
    assert!(report.contains(ESCAPED_CLASSES[1]) && !report.contains('\u{1b}'));
}

#[test]
fn errors_escape_names_and_keep_the_lines_of_a_recipe_excerpt() {
    let directory = TestDirectory::new();
    let name = CLASSES.concat();
    for (command, exit_code) in [("show ", 1), ("train ", 1), ("recipe ", 1), ("show --", 2)] {
        let output = directory.run(&format!("{command}{name}"));
        output.assert_exit_and_stderr(exit_code, &ESCAPED_CLASSES.concat());
        assert_no_raw_controls(&output.stderr);
    }
    fs::write(directory.path("invalid.toml"), "solver = \u{1b}\n").unwrap();
    let output = directory.run("train shapes --recipe invalid.toml");
    output.assert_exit_and_stderr(1, "\n1 | solver = \\u{1b}\n");
}

/// A line break or tab in one of our own format strings would be printed as an escape.
#[test]
fn output_for_ordinary_names_has_no_escapes() {
    let directory = TestDirectory::new();
    let train = format!("train shapes {SMALL_OPTIONS} -o run");
    for command in
        [&train, "check shapes", "eval run shapes", "show run", "recipe", "recipe fast", "devices"]
    {
        let output = directory.run_ok(command);
        let text = output.stdout + &output.stderr;
        assert!(!text.contains('\\'), "{command}: {text}");
    }
}
