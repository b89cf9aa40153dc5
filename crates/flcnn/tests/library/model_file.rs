//! Model files of every format load completely, and corrupt files are rejected.

use flcnn::data::Background;
use flcnn::{Cancel, Cpu, Dataset, Model, Precision, Predictor, Updated, evaluate, update};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

/// `small.toml`, trained on 300 images of the built-in sample.
const FORMAT_1: &[u8] = include_bytes!("../fixtures/format-1.safetensors");

/// `closed-form.toml` at widths 8 and 4, with sufficient statistics, trained on the first 300 images.
const FORMAT_2: &[u8] = include_bytes!("../fixtures/format-2.safetensors");

/// One kernel, trained on two 12-bit images with a white foreground on a transparent background.
const FORMAT_3: &[u8] = include_bytes!("../fixtures/format-3.safetensors");

/// An Inception unit selected from two candidates, with sufficient statistics, trained on 100 images.
const FORMAT_4: &[u8] = include_bytes!("../fixtures/format-4.safetensors");

/// Eight random kernels, trained in Python on eight arrays with values from −2 to 2.
const FORMAT_5: &[u8] = include_bytes!("../fixtures/format-5.safetensors");

/// `closed-form.toml` at widths 4 and 4, with sufficient statistics, trained on the first 20 images.
const FORMAT_6: &[u8] = include_bytes!("../fixtures/format-6.safetensors");

/// The same model, in a directory that also contains its fingerprint file.
const FORMAT_6_PATH: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-6.safetensors");

/// The expected accuracies and features were recorded at this precision.
pub fn create_f32_cpu() -> Cpu {
    Cpu::new(Some(2), Precision::F32).unwrap()
}

/// Loads `bytes` through a file. Asserts that an error message starts with that file's path.
fn load_model(bytes: &[u8]) -> Result<Model, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    std::fs::write(&path, bytes).unwrap();
    Model::load(&path).map_err(|error| {
        assert!(error.to_string().starts_with(path.to_str().unwrap()), "{error}");
        error.to_string()
    })
}

#[track_caller]
fn assert_accuracy(model: &Model, data: &Dataset, expected: f64) {
    let accuracy = evaluate(model, data, &create_f32_cpu()).unwrap().score.accuracy;
    assert!((accuracy - expected).abs() < 0.0025, "expected {expected}, found {accuracy}");
}

fn update_model(model: Model, data: &Dataset) -> Updated {
    update(model, data, &create_f32_cpu(), &Cancel::default(), |_| {}).unwrap()
}

fn predict_class_names(model: &Model, pixels: Vec<u8>) -> Vec<&str> {
    let predictions = Predictor::new(model, &create_f32_cpu()).unwrap().predict(pixels).unwrap();
    predictions.iter().map(|prediction| model.classes()[prediction.class()].as_str()).collect()
}

#[test]
fn format_1_loads_weights_origin_and_training_hashes() {
    let model = load_model(FORMAT_1).unwrap();
    let data = Dataset::fashion_sample();
    assert_eq!(model.classes(), data.classes);
    assert_eq!(model.units()[1].origin.image_count, 300);
    let known = data.train.filter(|example| model.was_trained_on(data.train.fingerprint(example)));
    assert_eq!(known.len(), 300);
    assert_accuracy(&model, &data, 0.697);
}

#[test]
fn format_2_loads_and_can_be_updated() {
    let model = load_model(FORMAT_2).unwrap();
    let data = Dataset::fashion_sample();
    assert_accuracy(&model, &data, 0.754);
    let updated = update_model(model, &data);
    assert_eq!(updated.known_count, 300);
    assert_accuracy(&updated.model, &data, 0.794);
}

#[test]
fn format_3_loads_background_and_bit_depth() {
    let get_settings =
        |model: &Model| (model.preprocessing().background, model.preprocessing().bits);
    let model = load_model(FORMAT_3).unwrap();
    assert_eq!(get_settings(&model), (Background::Black, 12));
    assert_eq!(get_settings(&load_model(FORMAT_2).unwrap()), (Background::White, 16));
    let pixels = [[[255; 32], [0; 32]], [[0; 32], [255; 32]]].concat().concat();
    assert_eq!(predict_class_names(&model, pixels), ["top", "bottom"]);
}

#[test]
fn format_4_loads_selection_flag_and_can_be_updated() {
    let model = load_model(FORMAT_4).unwrap();
    let data = Dataset::fashion_sample();
    assert_accuracy(&model, &data, 0.62);
    let val_data = Dataset { val: data.test.clone(), test: data.test.take(0), ..data.clone() };
    let notes = evaluate(&model, &val_data, &create_f32_cpu()).unwrap().notes;
    assert!(notes.concat().contains("optimistic"), "{notes:?}");
    assert_eq!(update_model(model, &data).known_count, 100);
}

#[test]
fn format_5_loads_array_encoding() {
    let model = load_model(FORMAT_5).unwrap();
    assert_eq!(model.array_encoding.range, Some([-2.0, 2.0]));
    assert_eq!(model.array_encoding.label_type.as_deref(), Some("int"));
    assert_eq!(predict_class_names(&model, [[20; 4], [230; 4]].concat()), ["3", "7"]);
}

#[test]
fn format_6_loads_with_and_without_fingerprint_file() {
    let data = Dataset::fashion_sample();
    let data = Dataset { train: data.train.take(100), ..data };
    let model = Model::load(FORMAT_6_PATH).unwrap();
    assert_accuracy(&model, &data, 0.455);
    let updated = update_model(model, &data);
    assert_eq!((updated.known_count, updated.notes.len()), (20, 0));
    let updated = update_model(load_model(FORMAT_6).unwrap(), &data);
    assert_eq!((updated.known_count, updated.notes.len()), (0, 1));
}

#[test]
fn saving_a_loaded_model_reproduces_both_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    Model::load(FORMAT_6_PATH).unwrap().save(&path).unwrap();
    assert!(std::fs::read(&path).unwrap() == FORMAT_6);
    let read_fingerprints = |path| std::fs::read(Model::get_fingerprint_path(path)).unwrap();
    assert!(read_fingerprints(&path) == read_fingerprints(FORMAT_6_PATH.as_ref()));
}

#[test]
fn migrated_model_round_trips_and_writes_one_file() {
    let model = load_model(FORMAT_1).unwrap();
    let directory = tempfile::tempdir().unwrap();
    model.save(directory.path().join("model.safetensors")).unwrap();
    assert!(Model::load(directory.path()).unwrap() == model);
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn truncation_and_bit_flips_are_rejected() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let original = load_model(FORMAT_1).unwrap();
    for _ in 0..500 {
        let mut bytes = FORMAT_1.to_vec();
        let offset = rng.random_range(0..FORMAT_1.len());
        assert!(load_model(&bytes[..offset]).is_err(), "truncated at {offset}");
        bytes[offset] ^= 1 << rng.random_range(0..8);
        // A flip in the header's whitespace leaves the model unchanged.
        assert!(!load_model(&bytes).is_ok_and(|model| model != original), "flipped at {offset}");
    }
}

#[test]
fn newer_formats_and_other_file_types_are_identified() {
    let replace_text = |old: &str, new: &str| {
        let offset = FORMAT_1.windows(old.len()).position(|bytes| bytes == old.as_bytes()).unwrap();
        [&FORMAT_1[..offset], new.as_bytes(), &FORMAT_1[offset + old.len()..]].concat()
    };
    for (bytes, expected) in [
        (replace_text(r#"format_version\":1"#, r#"format_version\":9"#), "the file has format 9"),
        (replace_text("\"flcnn\"", "\"other\""), "no flcnn model"),
        (b"PK\x03\x04 a zip file".into(), "no model file"),
    ] {
        let error = load_model(&bytes).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
