//! No output option replaces an input, or writes one format under the extension of another.

use super::*;

const MODEL: &str = "run/model.safetensors";

/// Returns a test directory with an updatable model in `run`, and images new to it in `more`.
fn train_updatable_model() -> TestDirectory {
    let directory = TestDirectory::new();
    for class in ["across", "down"] {
        fs::create_dir_all(directory.path(format!("more/{class}"))).unwrap();
        let image = image::open(directory.path(format!("shapes/{class}/3.png"))).unwrap();
        let mut inverted = image.rotate180();
        inverted.invert();
        inverted.save(directory.path(format!("more/{class}/new.png"))).unwrap();
    }
    directory.run_ok("train shapes --recipe least-squares --widths 8,8 --keep-sums -o run");
    directory
}

/// Runs `command` with `output` appended, and asserts that it fails and leaves that file unchanged.
fn assert_not_replaced(
    directory: &TestDirectory,
    command: &str,
    output: &str,
    expected_message: &str,
) {
    let bytes_before = directory.read_bytes(output);
    directory.assert_fails(&format!("{command} {output} --force"), &[output, expected_message]);
    assert!(directory.read_bytes(output) == bytes_before, "{command} {output}");
}

#[test]
fn output_never_replaces_an_input() {
    let directory = train_updatable_model();
    fs::copy(directory.path(MODEL), directory.path("model")).unwrap();
    fs::hard_link(directory.path("model"), directory.path("hard-link")).unwrap();
    fs::create_dir(directory.path("renamed")).unwrap();
    for (command, extension) in
        [("export MODEL -o", "onnx"), ("predict MODEL shapes --features", "npy")]
    {
        let on_file = command.replace("MODEL", "model");
        for output in ["model", "renamed/../model", "hard-link"] {
            assert_not_replaced(&directory, &on_file, output, "same file as the input model");
        }
        let on_run = command.replace("MODEL", "run");
        for output in [MODEL, "run/state/run.json", "run/split.csv"] {
            assert_not_replaced(&directory, &on_run, output, "names another format");
        }
        let link = format!("renamed/link.{extension}");
        fs::hard_link(directory.path(MODEL), directory.path(&link)).unwrap();
        assert_not_replaced(&directory, &on_run, &link, "is in safetensors format");
    }

    fs::copy(directory.path("shapes/down/3.png"), directory.path("more/down/image")).unwrap();
    assert_not_replaced(&directory, "predict run more --features", "more/down/image", "same file");
    assert_not_replaced(&directory, "update run more -o", "more/down/image", "is an image");
    fs::write(directory.path("more/labels-idx1-ubyte"), [0, 0, 8, 1, 0, 0, 0, 1, 0]).unwrap();
    assert_not_replaced(
        &directory,
        "update run more -o",
        "more/labels-idx1-ubyte",
        "another format",
    );
    fs::write(directory.path("labels.csv"), "path,label\nmore/down/new.png,down\n").unwrap();
    fs::hard_link(directory.path("labels.csv"), directory.path("labels.safetensors")).unwrap();
    assert_not_replaced(&directory, "update run labels.csv -o", "labels.safetensors", "same file");
}

#[cfg(unix)]
#[test]
fn output_never_replaces_a_symlinked_input_or_a_pipe() {
    let directory = train_updatable_model();
    fs::copy(directory.path(MODEL), directory.path("target.onnx")).unwrap();
    std::os::unix::fs::symlink("target.onnx", directory.path("link.onnx")).unwrap();
    assert_not_replaced(&directory, "export link.onnx -o", "target.onnx", "same file");
    assert_not_replaced(&directory, "export target.onnx -o", "link.onnx", "same file");

    run_to_completion(Command::new("mkfifo").arg(directory.path("pipe"))).assert_success();
    directory.assert_fails("export run -o pipe --force", &["pipe", "expected a regular file"]);
}

#[test]
fn extension_of_another_format_is_rejected() {
    let directory = train_updatable_model();
    for (command, expected_extension, outputs) in [
        ("export run -o", "use .onnx", ["m.tflite", "m.PT", "m.safetensors", "m.onnx.gz"]),
        ("update run more -o", "use .safetensors", ["m.onnx", "m.pkl", "m.h5", "m.npy"]),
        ("predict run more --features", "use .npy", ["f.csv", "f.npz", "f.parquet", "f.png"]),
    ] {
        for output in outputs {
            directory.assert_fails(&format!("{command} {output}"), &[output, expected_extension]);
            assert!(!directory.path(output).exists(), "{output}");
        }
    }
}

#[test]
fn force_replaces_a_file_of_the_same_format() {
    let directory = train_updatable_model();
    fs::write(directory.path("placeholder.onnx"), "placeholder").unwrap();
    directory.run_ok("export run -o placeholder.onnx --force");
    for output in ["run/model.onnx", "upper.ONNX", "model-0.5", "model"] {
        directory.run_ok(&format!("export run -o {output}"));
        directory.run_ok(&format!("export run -o {output} --force"));
        assert!(
            directory.read_bytes(output) == directory.read_bytes("placeholder.onnx"),
            "{output}"
        );
    }
    directory.run_ok("predict run more --features more/features");
    directory.run_ok("predict run more --features more/features --force");

    fs::copy(directory.path(MODEL), directory.path("in-place")).unwrap();
    directory.run_ok("update in-place more -o in-place --force");
    directory.run_ok("update run more -o updated.safetensors");
    assert!(directory.read_bytes("in-place") == directory.read_bytes("updated.safetensors"));
    assert!(directory.read_bytes("in-place") != directory.read_bytes(MODEL));
}
