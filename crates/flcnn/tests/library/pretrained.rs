//! Training on frozen units that are imported from flcnn models and timm checkpoints.

use flcnn::run::{OutputDirectory, RunConfig};
use flcnn::{
    Cancel, Dataset, Error, Model, Options, Overrides, Predictor, Recipe, Result, Run, Shape,
    Sizing, Trained, create_plan, evaluate, resolve_sizing,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::model_file::create_f32_cpu;
use crate::{SMALL_RECIPE, load_fashion_subset};

/// One stage that fits a linear head and adds no layers.
const HEAD_RECIPE: &str =
    "head = [{ type = 'global-average-pool' }]\nsolver = { type = 'least-squares' }\n[[units]]";

fn get_fixture_path(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn train_recipe(recipe: &Recipe, data: &Dataset) -> Result<Trained> {
    flcnn::train(recipe, data, &create_f32_cpu(), &Options::default(), |_| Ok(()))
}

fn train_on_backbones(recipe_text: &str, from: &[String], data: &Dataset) -> Result<Trained> {
    let recipe = Recipe { from: from.into(), ..Recipe::parse("test", recipe_text)? };
    train_recipe(&recipe, data)
}

#[test]
fn imported_units_are_unchanged_and_replace_the_first_recipe_units() {
    let source_path = get_fixture_path("format-1.safetensors");
    let source = Model::load(&source_path).unwrap();
    let data = load_fashion_subset(400);
    for (suffix, imported_count) in [(":1", 1), ("", 2)] {
        let mut recipe = Recipe::parse("small", SMALL_RECIPE).unwrap();
        let from = Some(format!("{source_path}{suffix}"));
        recipe.apply(&Overrides { from, ..Overrides::default() }).unwrap();
        assert_eq!(resolve_sizing(&recipe).unwrap(), Sizing::Like(source.preprocessing().clone()));
        let Trained { model, stages } = train_recipe(&recipe, &data).unwrap();
        assert_eq!((stages.len(), model.units().len()), (1, 2));
        assert!(model.units()[..imported_count] == source.units()[..imported_count]);
        assert!(imported_count == 2 || model.units()[1] != source.units()[1]);
        assert!(stages[0].test_accuracy.unwrap() > 0.35, "{stages:?}");
    }
}

#[test]
fn large_run_saves_a_preliminary_model_before_its_stage_and_ends_with_the_same_model() {
    let cpu = create_f32_cpu();
    let from = vec![get_fixture_path("resnet-basic.safetensors")];
    let recipe = Recipe { from, ..Recipe::parse("test", HEAD_RECIPE).unwrap() };
    for (image_count, has_preliminary) in [(1000, true), (200, false)] {
        let directory = TempDir::new().unwrap();
        let data = load_fashion_subset(image_count);
        let plan = create_plan(&recipe, &data, &cpu, &Options::default()).unwrap();
        let output = OutputDirectory::Exact(directory.path());
        let mut run = Run::create(output, RunConfig::default(), &plan, &data).unwrap();
        let model_path = run.model_path();
        let mut preliminary = None;
        let load_preliminary = |_: flcnn::Event| {
            preliminary.get_or_insert_with(|| Model::load(&model_path).ok());
            Ok::<_, Error>(())
        };
        let model =
            run.train(plan, &data, &cpu, &Cancel::default(), load_preliminary).unwrap().model;
        let expected = train_recipe(&recipe, &data).unwrap().model;
        assert!(model.graphs().eq(expected.graphs()));
        assert!(model.training_set == expected.training_set);
        let preliminary = preliminary.unwrap();
        assert_eq!(preliminary.is_some(), has_preliminary);
        if let Some(preliminary) = preliminary {
            let accuracy = evaluate(&preliminary, &data, &cpu).unwrap().score.accuracy;
            assert!(accuracy > 0.2, "{accuracy}");
            assert!(preliminary.training_set.images.len() >= 100);
        }
    }
}

#[test]
fn head_attaches_to_an_earlier_unit_and_joins_a_later_head() {
    let from = [get_fixture_path("format-1.safetensors")];
    let data = load_fashion_subset(400);
    let attached = train_on_backbones(&format!("{HEAD_RECIPE}\nafter = 1"), &from, &data).unwrap();
    let truncated = train_on_backbones(HEAD_RECIPE, &[format!("{}:1", from[0])], &data).unwrap();
    assert!(attached.model.heads() == truncated.model.heads());
    assert_eq!(attached.stages[0].test_accuracy, truncated.stages[0].test_accuracy);

    let joined_recipe = format!(
        "{HEAD_RECIPE}\nafter = 1\n[[units]]\n\
         solver = {{ type = 'least-squares', join = true, images = 100 }}"
    );
    let Trained { model, stages } = train_on_backbones(&joined_recipe, &from, &data).unwrap();
    assert!(model.heads().iter().map(|head| head.input_unit_count).eq([1, 2]));
    assert!((100..=110).contains(&stages[1].ridge.as_ref().unwrap().row_count));
    assert_eq!(stages[1].completed_fraction, 1.0);
    for invalid_keys in ["after = 0", "after = 3", "after = 1\nlayers = [{ type = 'relu' }]"] {
        let recipe_text = format!("{HEAD_RECIPE}\n{invalid_keys}");
        let error = train_on_backbones(&recipe_text, &from, &data).unwrap_err().to_string();
        assert!(error.contains("`after` must count frozen units"), "{error}");
    }
}

#[test]
fn units_of_several_models_are_stacked_if_their_shapes_match() {
    let data = load_fashion_subset(400);
    let directory = tempfile::tempdir().unwrap();
    let first_path = get_fixture_path("format-1.safetensors");
    let second_path = directory.path().join("second");
    let second = train_on_backbones(SMALL_RECIPE, &[], &data).unwrap().model;
    second.save(&second_path).unwrap();
    let from = [format!("{first_path}:1"), format!("{}:2-2", second_path.display())];
    let stacked = train_on_backbones(HEAD_RECIPE, &from, &data).unwrap().model;
    assert!(stacked.units()[0] != second.units()[0] && stacked.units()[1] == second.units()[1]);
    for (from, expected) in [
        (
            vec![first_path.clone(), format!("{first_path}:2-2")],
            "unit 2 takes 14×14×8, but unit 2 outputs 4×4×10",
        ),
        (vec![format!("{first_path}:3")], "the model has units 1 to 2, not 1 to 3"),
        (vec![format!("{first_path}:0")], "not 1 to 0"),
        (
            vec![format!("{first_path}:1"), get_fixture_path("resnet-basic.safetensors:2-2")],
            "takes 3 channels, but is given 14×14×8",
        ),
    ] {
        let error = train_on_backbones(HEAD_RECIPE, &from, &data).unwrap_err().to_string();
        assert!(error.contains(".safetensors: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn plan_reports_validation_images_that_trained_an_imported_unit() {
    let sample = Dataset::fashion_sample();
    let train = sample.train.filter(|example| example.image_index >= 4800);
    let data = Dataset { train, val: sample.train.take(10), ..sample };
    let from = vec![get_fixture_path("format-1.safetensors")];
    let recipe = Recipe { from, ..Recipe::parse("head", HEAD_RECIPE).unwrap() };
    let plan = create_plan(&recipe, &data, &create_f32_cpu(), &Options::default()).unwrap();
    let notes = plan.notes(&data);
    assert!(notes.len() == 1 && notes[0].contains("10 of the val images"), "{notes:?}");
}

/// Compares the features of the checkpoint at `weights_path` with `expected`, which timm computed for
/// the same generated image of `shape`.
fn assert_features(weights_path: String, shape: Shape, expected: &Value, case_name: &str) {
    let (data, image) = create_two_image_dataset(shape);
    let model = train_on_backbones(HEAD_RECIPE, &[weights_path], &data).unwrap().model;
    assert_eq!(model.units().len(), 4);
    let mut predictor = Predictor::with_features(&model, &create_f32_cpu()).unwrap();
    let actual = &predictor.predict(image).unwrap()[0].features;
    let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
    let maximum = expected.iter().copied().fold(0.0, f32::max);
    assert!(maximum > 0.1 && actual.len() == expected.len());
    let is_close = |(actual, expected): (&f32, &f32)| (actual - expected).abs() < 1e-4 * maximum;
    assert!(actual.iter().zip(&expected).all(is_close), "{case_name}: {actual:?}");
}

/// The fixtures are tiny timm ResNets with random weights. The bottleneck one has grouped convolutions.
#[test]
fn resnet_features_match_timm_for_rgb_and_gray_images() {
    let expected: Value =
        serde_json::from_str(include_str!("../fixtures/resnet-features.json")).unwrap();
    for (name, channel_count) in [("basic", 3), ("bottleneck", 3), ("basic", 1)] {
        let weights_path = get_fixture_path(&format!("resnet-{name}.safetensors"));
        let features = &expected[format!("{name}-{channel_count}")];
        assert_features(weights_path, Shape::new(45, 70, channel_count), features, name);
    }
}

fn load_variants(family: &str) -> Vec<Value> {
    let bytes = std::fs::read(get_fixture_path(&format!("{family}-variants.json"))).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

/// Returns a dataset of a generated image and a black one, and the pixels of the generated image.
fn create_two_image_dataset(shape: Shape) -> (Dataset, Vec<u8>) {
    let image = Vec::from_iter((0..shape.value_count()).map(|index| (index * index % 251) as u8));
    let pixels = [image.clone(), vec![0; shape.value_count()]].concat();
    let classes = vec!["a".into(), "b".into()];
    (Dataset::from_pixels("two", classes, shape, pixels, &[0, 1]).unwrap(), image)
}

/// Copies the fixture `weights_name` into `directory` beside `config`, and returns its path.
fn write_timm_model(directory: &TempDir, weights_name: &str, config: Option<&Value>) -> String {
    let weights_path = directory.path().join("model.safetensors");
    std::fs::copy(get_fixture_path(weights_name), &weights_path).unwrap();
    if let Some(config) = config {
        std::fs::write(directory.path().join("config.json"), config.to_string()).unwrap();
    }
    weights_path.display().to_string()
}

/// Checks the `case_count` cases of `family`, which `bench/backbone_fixtures.py` generated.
fn assert_variant_features(family: &str, case_count: usize) {
    let cases = load_variants(family);
    assert_eq!(cases.len(), case_count);
    for case in cases {
        let directory = tempfile::tempdir().unwrap();
        let weights_name = case["weights"].as_str().unwrap();
        let weights_path = write_timm_model(&directory, weights_name, Some(&case["config"]));
        let [height, width] = serde_json::from_value(case["size"].clone()).unwrap();
        let shape = Shape::new(height, width, 3);
        assert_features(weights_path, shape, &case["features"], &case["config"].to_string());
    }
}

/// Several cases have the same tensors.
#[test]
fn resnet_config_selects_the_architecture_and_normalization() {
    assert_variant_features("resnet", 6);
}

#[test]
fn convnext_features_match_timm() {
    assert_variant_features("convnext", 3);
}

#[test]
fn mobilenet_features_match_timm() {
    assert_variant_features("mobilenetv3", 3);
}

/// The fixtures replace the hosted weights, which are not downloaded.
#[test]
fn pretrained_recipes_fit_a_head_on_four_units_that_halve_the_resolution() {
    let (data, image) = create_two_image_dataset(Shape::new(64, 64, 3));
    for (name, side, case) in [
        ("convnext-tiny", 160, &load_variants("convnext")[0]),
        ("mobilenetv3-large", 224, &load_variants("mobilenetv3")[0]),
        ("mobilenetv3-small", 224, &load_variants("mobilenetv3")[2]),
    ] {
        let recipe = Recipe::find(name).unwrap();
        assert_eq!(resolve_sizing(&recipe).unwrap(), Sizing::Size { height: side, width: side });
        let directory = tempfile::tempdir().unwrap();
        let weights_name = case["weights"].as_str().unwrap();
        let from = vec![write_timm_model(&directory, weights_name, Some(&case["config"]))];
        let model = train_recipe(&Recipe { from, img_size: None, ..recipe }, &data).unwrap().model;
        let heights =
            Vec::from_iter(model.units().iter().map(|unit| unit.graph.output_shape().height));
        assert_eq!(heights, [16, 8, 4, 2], "{name}");
        assert_eq!(model.units()[0].origin.class_count, 2);
        let mut predictor = Predictor::new(&model, &create_f32_cpu()).unwrap();
        assert_eq!(predictor.predict(image.clone()).unwrap()[0].class(), 0, "{name}");
    }
}

#[test]
fn unsupported_convnext_and_mobilenet_variants_are_rejected() {
    let (data, _) = create_two_image_dataset(Shape::new(32, 32, 3));
    let unsupported = "unsupported architecture";
    for (weights, architecture, model_args, expected) in [
        ("convnext-linear", "convnextv2_tiny", json!({}), unsupported),
        ("convnext-conv", "convnext_atto_rms", json!({}), unsupported),
        ("convnext-conv", "convnext_nano_ols", json!({}), unsupported),
        ("convnext-linear", "convnext_xxlarge", json!({}), unsupported),
        ("convnext-linear", "convnext_tiny", json!({ "act_layer": "gelu_tanh" }), "act_layer"),
        ("convnext-linear", "convnext_tiny", json!({ "norm_eps": 1e-5 }), "norm_eps"),
        ("mobilenetv3-large", "tf_mobilenetv3_large_100", json!({}), unsupported),
        ("mobilenetv3-large", "mobilenetv3_rw", json!({}), unsupported),
        ("mobilenetv3-large", "efficientnet_b0", json!({}), unsupported),
        ("mobilenetv3-large", "mobilenetv3_large_100", json!({ "pad_type": "same" }), "pad_type"),
        ("mobilenetv3-large", "mobilenetv3_small_100", json!({}), "describes another model"),
        ("mobilenetv3-small", "mobilenetv3_large_100", json!({}), "describes another model"),
    ] {
        let config = json!({
            "architecture": architecture, "model_args": model_args,
            "pretrained_cfg": { "mean": [0, 0, 0], "std": [1, 1, 1] }
        });
        let directory = tempfile::tempdir().unwrap();
        let from = [write_timm_model(&directory, &format!("{weights}.safetensors"), Some(&config))];
        let error = train_on_backbones(HEAD_RECIPE, &from, &data).unwrap_err().to_string();
        assert!(error.contains("model.safetensors: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn resnet_with_missing_or_unsupported_config_is_rejected() {
    let build_config = |architecture: &str, model_args: Value, std: f32| {
        let normalization = json!({ "mean": [0.5, 0.5, 0.5], "std": [std, 1, 1] });
        Some(json!({
            "architecture": architecture, "model_args": model_args, "pretrained_cfg": normalization
        }))
    };
    let data = load_fashion_subset(400);
    for (config, expected) in [
        (None, "cannot identify"),
        (Some(json!({ "model_type": "bert" })), "missing field `architecture`"),
        (Some(json!({ "architecture": "resnet18" })), "expected `mean` and `std`"),
        (build_config("resnet50_gn", json!({}), 1.0), "unsupported architecture"),
        (build_config("resnet18", json!({ "act_layer": "silu" }), 1.0), "act_layer"),
        (build_config("resnet18", json!({ "output_stride": 8 }), 1.0), "output_stride"),
        (build_config("resnet18", json!({}), 0.0), "a positive `std`"),
        (build_config("resnet18", json!({}), 1.0), "expected 18 layers, found 12"),
        (build_config("resnetaa50", json!({ "layers": [2, 1, 1, 1] }), 1.0), "divisible by 32"),
        // The older layout is parsed as far as the comparison with the tensors.
        (
            Some(json!({ "architecture": "resnet34", "mean": [0, 0, 0], "std": [1, 1, 1] })),
            "34 layers",
        ),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let from = [write_timm_model(&directory, "resnet-basic.safetensors", config.as_ref())];
        let error = train_on_backbones(HEAD_RECIPE, &from, &data).unwrap_err().to_string();
        assert!(error.contains("model.safetensors: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn resnet_with_unknown_tensor_or_truncated_file_is_rejected() {
    let data = load_fashion_subset(400);
    let directory = tempfile::tempdir().unwrap();
    let config_path = directory.path().join("config.json");
    std::fs::copy(get_fixture_path("resnet-basic.config.json"), config_path).unwrap();
    let bytes = std::fs::read(get_fixture_path("resnet-basic.safetensors")).unwrap();
    let offset = bytes.windows(9).position(|name| name == b"\"fc.bias\"").unwrap();
    let renamed = [&bytes[..offset], b"\"se.bias\"", &bytes[offset + 9..]].concat();
    for (bytes, expected) in
        [(&renamed[..], "unexpected tensor `se.bias`"), (&bytes[..bytes.len() - 1], "truncated")]
    {
        let weights_path = directory.path().join("weights");
        std::fs::write(&weights_path, bytes).unwrap();
        let from = [weights_path.display().to_string()];
        let error = train_on_backbones(HEAD_RECIPE, &from, &data).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
