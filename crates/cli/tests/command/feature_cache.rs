//! The cache of the outputs of pretrained units.

use super::*;

const TRAIN: &str = "train shapes --recipe head.toml --img-size 64 --mirror off --threads 1";
const IMAGE_COUNT: u64 = 40;

/// Returns a test directory with `head.toml`.
fn create_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_head_recipe();
    directory
}

/// Trains the run `run_name`, and returns its model file.
fn train_model(directory: &TestDirectory, run_name: &str, options: &str) -> Vec<u8> {
    directory.run_ok(format!("{TRAIN} -o {run_name} {options}").trim_end());
    directory.read_bytes(&format!("{run_name}/model.safetensors"))
}

fn list_feature_entries(directory: &TestDirectory) -> Vec<PathBuf> {
    let entries = directory.path("cache/decoded").read_dir().unwrap();
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.join("rows").exists()).collect()
}

/// Returns the number of rows that have been computed. Each one appends an 8-byte key to an index.
fn count_computed_rows(directory: &TestDirectory) -> u64 {
    let entries = list_feature_entries(directory);
    entries.iter().map(|entry| entry.join("index").metadata().unwrap().len() / 8).sum()
}

#[test]
fn only_new_images_are_computed_after_changes_to_labels_and_splits() {
    let directory = create_directory();
    let cold_model = train_model(&directory, "cold", "--val-fraction 0.25");
    assert_eq!(count_computed_rows(&directory), IMAGE_COUNT);
    assert!(train_model(&directory, "warm", "--val-fraction 0.25") == cold_model);
    directory.run_ok("eval warm shapes");

    let moved_path = directory.path("shapes/across/moved.png");
    fs::rename(directory.path("shapes/down/3.png"), &moved_path).unwrap();
    train_model(&directory, "relabelled", "--val-fraction 0.4");
    assert_eq!(count_computed_rows(&directory), IMAGE_COUNT);

    let mut image = image::open(moved_path).unwrap();
    image.invert();
    image.save(directory.path("shapes/down/new.png")).unwrap();
    train_model(&directory, "extended", "--folds 3");
    assert_eq!(count_computed_rows(&directory), IMAGE_COUNT + 1);
}

#[test]
fn corrupt_and_truncated_rows_are_recomputed() {
    let directory = create_directory();
    let expected_model = train_model(&directory, "cold", "");
    let rows_path = list_feature_entries(&directory)[0].join("rows");
    let mut rows = fs::read(&rows_path).unwrap();
    rows[10] ^= 0x40;
    let record_bytes = rows.len() / IMAGE_COUNT as usize;
    rows.truncate(rows.len() - record_bytes + 1);
    fs::write(&rows_path, rows).unwrap();
    assert!(train_model(&directory, "repaired", "") == expected_model);
    assert_eq!(count_computed_rows(&directory), IMAGE_COUNT + 2);

    // An entry that cannot be opened is replaced by a temporary table.
    fs::remove_file(&rows_path).unwrap();
    fs::create_dir(&rows_path).unwrap();
    assert!(train_model(&directory, "unwritable", "") == expected_model);
}

#[test]
fn concurrent_runs_write_equal_models() {
    let directory = create_directory();
    let [first_model, second_model] = std::thread::scope(|scope| {
        let directory = &directory;
        ["first", "second"]
            .map(|run_name| scope.spawn(move || train_model(directory, run_name, "")))
            .map(|thread| thread.join().unwrap())
    });
    assert!(first_model == second_model && train_model(&directory, "third", "") == first_model);
}

#[test]
fn features_are_evicted_and_units_trained_in_the_run_are_not_cached() {
    let directory = create_directory();
    train_model(&directory, "cached", "");
    assert_eq!(list_feature_entries(&directory).len(), 1);
    let mut command = directory.build_command(&format!("{TRAIN} -o limited"));
    run_to_completion(command.env("FLCNN_CACHE_LIMIT", "0")).assert_success();
    assert!(list_feature_entries(&directory).is_empty());

    let recipe = directory.read_text("head.toml");
    let layers = "layers = [{ type = 'conv', channels = 4, size = 1 }]";
    fs::write(directory.path("head.toml"), recipe.replace("also_after = [2]", layers)).unwrap();
    train_model(&directory, "trained", "");
    assert!(list_feature_entries(&directory).is_empty());
}
