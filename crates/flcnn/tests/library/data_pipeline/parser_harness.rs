//! Runs a file parser on arbitrary bytes. The fuzz target includes this module too.

use std::fs;
use std::path::Path;

use flcnn::data::{Cache, Reading};
use flcnn::{Dataset, Model, Recipe, Sizing};

/// The file name that selects each parser.
pub const FILE_NAMES: [&str; 21] = [
    "labels.csv",
    "train-images-idx3-ubyte",
    "data_batch_1.bin",
    "set.npz",
    "train.parquet",
    "set.zip",
    "set.tar",
    "a/1.jpg",
    "recipe.toml",
    "model.safetensors",
    "labels.txt",
    "labels.jsonl",
    "labels.json",
    "labels.xml",
    "labels.xlsx",
    "labels.parquet",
    "pixels.csv",
    "a/bands.tif",
    "a/pages.tif",
    "a/palette.tif",
    "a/1.dcm",
];

/// Writes `bytes` to `file_name`, one of [`FILE_NAMES`], in a subdirectory of `scratch_directory`, and
/// returns whether the parser accepts the file. Panics if the parser panics, or if its error message
/// contains no path.
pub fn run_parser(scratch_directory: &Path, file_name: &str, bytes: &[u8]) -> bool {
    let directory = scratch_directory.join(file_name.replace('/', "-"));
    let companion_files: &[(&str, &[u8])] = match file_name {
        _ if file_name.starts_with("labels.") => &[
            ("images/a1.png", b"P5 1 1 255 a"),
            ("images/a2.png", b"P5 1 1 255 b"),
            ("test/a1.png", b"P5 1 1 255 c"),
        ],
        "train-images-idx3-ubyte" => {
            &[("train-labels-idx1-ubyte", b"\0\0\x08\x01\0\0\0\x02\0\x01")]
        }
        _ => &[],
    };
    for (name, content) in companion_files.iter().chain(&[(file_name, bytes)]) {
        let path = directory.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let file_path = directory.join(file_name);
    let read_dataset = |path: &Path| {
        let reading = Reading {
            cache: Some(Cache::new(scratch_directory.join("cache"), 0)),
            memory_budget: Some(300_000_000),
            ..Reading::default()
        };
        Ok(Dataset::read(path, &Sizing::Size { height: 4, width: 4 }, &reading).map(drop)?)
    };
    let result = match file_name {
        "recipe.toml" => Recipe::find(&file_path).map(drop),
        "model.safetensors" => Model::load(&file_path).map(drop),
        "set.zip" | "set.tar" => read_dataset(&file_path),
        _ if file_name.starts_with("labels.") => read_dataset(&file_path),
        _ => read_dataset(&directory),
    };
    if let Err(error) = &result {
        assert!(error.to_string().contains(directory.to_str().unwrap()), "{error}");
    }
    result.is_ok()
}
