//! A wrong input is rejected from its header or its size, without being read whole.

use std::io::{Read, Write};

use super::*;

/// Runs `command` in 1 GB of address space, which cannot hold any of the inputs.
fn assert_rejected(directory: &TestDirectory, command: &str, expected_message: &str) {
    directory.run_with_ulimit("-v 1000000", command).assert_exit_and_stderr(1, expected_message);
}

/// Writes a sparse file of `size` bytes that starts with `prefix`.
fn write_sparse_file(path: &Path, prefix: &[u8], size: u64) {
    let mut file = fs::File::create(path).unwrap();
    file.write_all(prefix).unwrap();
    file.set_len(size).unwrap();
}

/// Returns the start of a safetensors file with one tensor of `tensor_size` bytes.
fn build_safetensors_header(tensor_name: &str, tensor_size: u64) -> Vec<u8> {
    let tensor = json!({ "dtype": "U8", "shape": [tensor_size], "data_offsets": [0, tensor_size] });
    let header = json!({ tensor_name: tensor }).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

/// Runs `command` with `input` on a pipe as its standard input.
fn run_with_stdin(
    directory: &TestDirectory,
    command: &str,
    mut input: impl Read + Send,
) -> CommandOutput {
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::thread::scope(|scope| {
        // The copy fails if the command rejects the input and exits.
        scope.spawn(move || std::io::copy(&mut input, &mut writer).ok());
        run_to_completion(directory.build_command(command).stdin(reader))
    })
}

#[test]
fn wrong_model_file_is_rejected_from_its_header() {
    const SIZE: u64 = 3 << 30;
    let directory = TestDirectory::new();
    directory.train("-o run");
    let foreign = build_safetensors_header("embedding", SIZE);
    write_sparse_file(&directory.path("foreign"), &foreign, foreign.len() as u64 + SIZE);
    write_sparse_file(&directory.path("archive.zip"), b"PK\x03\x04", SIZE);
    write_sparse_file(
        &directory.path("padded"),
        &directory.read_bytes("run/model.safetensors"),
        SIZE,
    );
    for (model, expected_message) in [
        ("archive.zip", "archive.zip: no model file"),
        ("foreign", "no flcnn model"),
        ("padded", "padded: the file is longer than"),
    ] {
        assert_rejected(&directory, &format!("show {model}"), expected_message);
        let train = format!("train shapes --threads 1 --from {model}");
        assert_rejected(&directory, &train, expected_message);
    }
    assert_rejected(&directory, "show /dev/zero", "/dev/zero: no model file");
}

#[test]
fn wrong_image_file_is_rejected_from_its_signature_or_size() {
    let directory = TestDirectory::new();
    directory.train("-o run");
    write_sparse_file(&directory.path("video.mp4"), b"\0\0\0\x18ftypmp42", 1 << 30);
    write_sparse_file(
        &directory.path("padded.png"),
        &directory.read_bytes("shapes/down/3.png"),
        3 << 30,
    );
    for (image, expected_message) in [
        ("/dev/zero", "/dev/zero: not a JPEG"),
        ("video.mp4", "video.mp4: not a JPEG"),
        ("padded.png", "limit of 1 GiB"),
    ] {
        assert_rejected(&directory, &format!("predict run {image} --threads 1"), expected_message);
    }
}

#[test]
fn endless_recipe_table_and_run_state_are_rejected() {
    let directory = TestDirectory::new();
    fs::create_dir_all(directory.path("run/state")).unwrap();
    for link in ["labels.csv", "run/state/run.json"] {
        std::os::unix::fs::symlink("/dev/zero", directory.path(link)).unwrap();
    }
    fs::create_dir(directory.path("cifar")).unwrap();
    fs::write(directory.path("cifar/data_batch_1.bin"), [0; 3073]).unwrap();
    write_sparse_file(&directory.path("cifar/batches.meta.txt"), b"", 3 << 30);
    for (arguments, expected_message) in [
        ("shapes --recipe /dev/zero", "/dev/zero: a recipe may have"),
        ("shapes --from /dev/zero", "/dev/zero: expected a regular file"),
        ("labels.csv", "labels.csv: expected a regular file"),
        ("--resume run", "run.json: expected a regular file"),
        ("cifar", "batches.meta.txt: the file exceeds the limit"),
    ] {
        assert_rejected(&directory, &format!("train {arguments} --threads 1"), expected_message);
    }
}

#[test]
fn pipe_is_read_up_to_the_size_in_its_header() {
    let directory = TestDirectory::new();
    directory.train("-o run");
    let model = directory.read_bytes("run/model.safetensors");
    let summary = run_with_stdin(&directory, "show /dev/stdin", &model[..]).assert_success();
    assert_eq!(summary.stdout, directory.run_ok("show run/model.safetensors").stdout);
    let image = directory.read_bytes("shapes/down/3.png");
    let predicted =
        run_with_stdin(&directory, "predict run /dev/stdin", &image[..]).assert_success();
    assert!(predicted.stdout.starts_with("/dev/stdin\tdown\t"), "{}", predicted.stdout);

    run_with_stdin(&directory, "show /dev/stdin", &model[..model.len() - 1])
        .assert_exit_and_stderr(1, "truncated");
    let mut padding = std::io::repeat(0).take(64 << 20);
    run_with_stdin(&directory, "show /dev/stdin", model.chain(&mut padding))
        .assert_exit_and_stderr(1, "longer than");
    assert!(padding.limit() > 32 << 20, "{} bytes were left unread", padding.limit());
}
