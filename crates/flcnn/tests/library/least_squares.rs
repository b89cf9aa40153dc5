//! Least-squares stages and model updates.

use std::collections::HashSet;

use flcnn::data::{HoldOut, Split};
use flcnn::recipe::Mirror;
use flcnn::*;

use crate::{CLOSED_FORM_RECIPE, SMALL_RECIPE, create_cpu, load_fashion_subset, train_on_cpu};

/// The line of `CLOSED_FORM_RECIPE` that tests replace to configure the shared solver.
const SOLVER_LINE: &str = "join = true";

/// Parses `CLOSED_FORM_RECIPE` with `pattern` replaced by `replacement`.
fn parse_edited_recipe(pattern: &str, replacement: &str) -> Result<Recipe> {
    assert!(CLOSED_FORM_RECIPE.contains(pattern), "the recipe does not contain `{pattern}`");
    Recipe::parse("test.toml", &CLOSED_FORM_RECIPE.replace(pattern, replacement))
}

fn parse_recipe(text: &str) -> Recipe {
    Recipe::parse("test.toml", text).unwrap()
}

/// Returns the first `train_count` training images and all 1,000 test images of the built-in
/// sample.
fn load_dataset(train_count: usize) -> Dataset {
    let data = Dataset::fashion_sample();
    Dataset { train: data.train.take(train_count), ..data }
}

fn train_recipe(recipe: &Recipe, data: &Dataset) -> Trained {
    train_on_cpu(recipe, data, &Options::default()).unwrap()
}

fn update_model(model: Model, data: &Dataset) -> Result<Updated> {
    update(model, data, &create_cpu(2), &Cancel::default(), |_| {})
}

fn evaluate_model(model: &Model, data: &Dataset) -> Evaluation {
    evaluate(model, data, &create_cpu(2)).unwrap()
}

fn get_final_accuracy(trained: &Trained) -> f64 {
    trained.stages.last().unwrap().test_accuracy.unwrap()
}

fn collect_pixels(images: &Split) -> Vec<u8> {
    images.members().iter().flat_map(|&example| images.image(example)).copied().collect()
}

fn predict_probabilities(model: &Model, images: &Split) -> Vec<Vec<f32>> {
    let mut predictor = Predictor::new(model, &create_cpu(2)).unwrap();
    let predictions = predictor.predict(collect_pixels(images)).unwrap();
    predictions.into_iter().map(|prediction| prediction.probabilities).collect()
}

#[test]
fn each_unit_improves_accuracy_and_stays_frozen() {
    let data = load_dataset(1500);
    let recipe = parse_recipe(CLOSED_FORM_RECIPE);
    let mut models = Vec::new();
    let mut fractions = Vec::new();
    let trained = train(&recipe, &data, &create_cpu(2), &Options::default(), |event| {
        match event {
            Event::StageEnded { model, .. } => models.push(model.clone()),
            Event::Progress(progress) => fractions.push(progress.completed_fraction),
            _ => {}
        }
        Ok(())
    })
    .unwrap();
    let [first, second] = [0, 1].map(|index| evaluate_model(&models[index], &data).score.accuracy);
    assert!(0.7 < first && first + 0.01 < second, "accuracies {first} and {second}");
    assert_eq!(second, get_final_accuracy(&trained));
    assert!(models[0].units()[0] == trained.model.units()[0]);
    assert!(fractions.is_sorted() && fractions.last() == Some(&1.0), "{fractions:?}");
}

#[test]
fn labels_affect_only_the_supervised_projection_of_a_unit() {
    let recipe = parse_recipe(CLOSED_FORM_RECIPE);
    let images = load_dataset(300).train;
    let train_first_unit = |map_label: fn(u32) -> u32| {
        let labels =
            Vec::from_iter(images.members().iter().map(|example| map_label(example.label)));
        let classes = vec!["a".into(), "b".into()];
        let data = Dataset::from_pixels(
            "binary",
            classes,
            images.shape(),
            collect_pixels(&images),
            &labels,
        );
        let model = train_recipe(&recipe, &data.unwrap()).model;
        Vec::from_iter(model.units()[0].graph.nodes().iter().map(|node| node.weights.clone()))
    };
    let mut parity_weights = train_first_unit(|label| label % 2);
    let mut range_weights = train_first_unit(|label| label / 5);
    assert_ne!(parity_weights.pop(), range_weights.pop());
    assert_eq!(parity_weights, range_weights);
}

#[test]
fn all_ridge_methods_give_the_same_probabilities() {
    let data = load_dataset(400);
    let [primal, dual, blocks] = ["primal", "dual", "blocks"].map(|method| {
        let settings = format!("{SOLVER_LINE}\nform = '{method}'\npasses = 30");
        let trained = train_recipe(&parse_edited_recipe(SOLVER_LINE, &settings).unwrap(), &data);
        assert_eq!(trained.stages[1].ridge.as_ref().unwrap().method, method);
        predict_probabilities(&trained.model, &data.test).concat()
    });
    for actual in [dual, blocks] {
        let l1_distance: f32 = primal.iter().zip(actual).map(|(a, b)| (a - b).abs()).sum();
        let mean_distance = l1_distance / data.test.len() as f32;
        assert!(mean_distance < 0.1, "mean L1 distance {mean_distance}");
    }
}

#[test]
fn equal_seeds_give_equal_bytes_with_and_without_test_images() {
    let recipe = parse_recipe(CLOSED_FORM_RECIPE);
    let with_test = load_dataset(300);
    let without_test = Dataset { test: with_test.test.take(0), ..with_test.clone() };
    let [first, second] =
        [with_test, without_test].map(|data| train_recipe(&recipe, &data).model.to_bytes());
    assert!(first == second);
}

#[test]
fn solvers_can_be_combined_in_either_order() {
    let data = load_dataset(1000);
    let ridge_head = "[[units]]\nhead = []\nsolver = { type = 'least-squares' }";
    let trained = train_recipe(&parse_recipe(&format!("{SMALL_RECIPE}\n{ridge_head}")), &data);
    let stages = &trained.stages;
    assert_eq!((stages.len(), trained.model.units().len()), (3, 2));
    assert!(stages[2].ridge.is_some() && get_final_accuracy(&trained) > 0.7, "{stages:?}");

    let gradient_unit = "[[units]]\nwidth = 16\nhead = []\n\
        layers = [{ type = 'conv', size = 3 }, { type = 'batch-norm' }, { type = 'relu' }]\n\
        solver = { type = 'gradient', epochs = 4, batch_size = 20 }";
    let trained =
        train_recipe(&parse_recipe(&format!("{CLOSED_FORM_RECIPE}\n{gradient_unit}")), &data);
    let stages = &trained.stages;
    assert!(stages[2].epochs.len() == 4 && get_final_accuracy(&trained) > 0.6, "{stages:?}");
}

#[test]
fn both_solvers_give_calibrated_probabilities() {
    let smoothed_recipe = "[solver]\ntype = 'gradient'\nepochs = 3\nbatch_size = 20\nlabel_smoothing = 0.5\n\
        [[units]]\nlayers = [{ type = 'average-pool', size = 2 }]";
    // Least squares needs no validation images, because it calibrates on leave-one-out logits.
    let closed_form_cases = [0.3, 0.0, 0.005].map(|fraction| (CLOSED_FORM_RECIPE, fraction));
    for (text, fraction) in closed_form_cases.into_iter().chain([(smoothed_recipe, 0.3)]) {
        let mut data = load_dataset(2000);
        data.hold_out(&HoldOut { fraction, seed: 0, group_by: None }).unwrap();
        let model = train_recipe(&parse_recipe(text), &data).model;
        let error = evaluate_model(&model, &data).calibration_error;
        assert!(error < 0.07, "calibration error {error} with {fraction} held out:\n{text}");
    }
}

#[test]
fn class_weights_raise_the_recall_of_a_rare_class() {
    const RARE_LABEL: u32 = 6;
    let mut data = load_dataset(2000);
    data.train =
        data.train.filter(|example| example.label != RARE_LABEL || example.image_index < 200);
    let named_weights = format!("{{ '{}' = 10 }}", data.classes[RARE_LABEL as usize]);
    let [equal, balanced, named] = ["'equal'", "'balanced'", &named_weights].map(|weights| {
        let recipe =
            parse_edited_recipe(SOLVER_LINE, &format!("class_weights = {weights}")).unwrap();
        let evaluation = evaluate_model(&train_recipe(&recipe, &data).model, &data);
        evaluation.per_class[RARE_LABEL as usize].recall.unwrap()
    });
    assert!(balanced.min(named) > equal + 0.1, "recalls {equal}, {balanced} and {named}");
}

#[test]
fn update_equals_one_fit_on_all_images() {
    // Random kernels on unstandardized pixels do not depend on the training images.
    let recipe = parse_recipe(
        "standardize = false\naugment = { mirror = true, shift = 0.1 }\n\
        [solver]\ntype = 'least-squares'\npenalty = 0.1\ncopies = 3\nkeep_sums = true\n\
        class_weights = { Bag = 3 }\n\
        [[units]]\nwidth = 12\n\
        layers = [{ type = 'conv', size = 5 }, { type = 'relu' }, { type = 'max-pool', size = 7 }]",
    );
    let mut full_data = load_dataset(900);
    // The duplicate detector matches image 583 to a crop of image 285, so an update would skip it.
    full_data.train = full_data.train.filter(|example| example.image_index != 583);
    let initial_data = Dataset {
        train: full_data.train.filter(|example| example.label < 9 && example.image_index < 500),
        test: full_data.test.take(0),
        classes: full_data.classes[..9].to_vec(),
        ..full_data.clone()
    };
    let initial_model = train_recipe(&recipe, &initial_data).model;

    let directory = tempfile::tempdir().unwrap();
    initial_model.save(directory.path().join("model.safetensors")).unwrap();
    let loaded_model = Model::load(directory.path()).unwrap();
    assert!(loaded_model == initial_model);
    let updated = update_model(loaded_model, &full_data).unwrap();
    assert_eq!(updated.known_count, initial_data.train.len());
    assert_eq!(updated.added_count, 899 - initial_data.train.len());
    assert_eq!(updated.new_classes, full_data.classes[9..]);

    // The models have different temperatures, so their logits are compared at unit norm.
    let normalize_logits = |probabilities: Vec<f32>| {
        let logits =
            Vec::from_iter(probabilities.iter().map(|value| value.ln() - probabilities[0].ln()));
        let norm = logits.iter().map(|logit| logit * logit).sum::<f32>().sqrt();
        logits.into_iter().map(move |logit| logit / norm)
    };
    let [actual, expected] =
        [updated.model, train_recipe(&recipe, &full_data).model].map(|model| {
            Vec::from_iter(
                predict_probabilities(&model, &full_data.test)
                    .into_iter()
                    .flat_map(normalize_logits),
            )
        });
    assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01));
}

#[test]
fn update_rejects_numbered_classes_and_weights_a_previously_empty_class() {
    let data = load_dataset(1000);
    let recipe =
        parse_edited_recipe(SOLVER_LINE, "keep_sums = true\nclass_weights = 'balanced'").unwrap();
    let initial_data =
        Dataset { train: data.train.filter(|example| example.label != 1), ..data.clone() };
    let model = train_recipe(&recipe, &initial_data).model;

    let classes = (0..10).map(|label| label.to_string()).collect();
    let error = update_model(model.clone(), &Dataset { classes, ..data.clone() }).unwrap_err();
    assert!(error.to_string().contains("only numbered"), "{error}");
    assert!(matches!(error.get_setting(), Some(Setting::ClassMap)));
    let accuracy = evaluate_model(&update_model(model, &data).unwrap().model, &data).score.accuracy;
    assert!(accuracy > 0.75, "accuracy {accuracy}");
}

#[test]
fn one_image_per_class_is_learned_and_retained_after_an_imbalanced_update() {
    let data = load_dataset(200);
    let mut seen_labels = HashSet::new();
    let images = data.train.filter(|example| seen_labels.insert(example.label));
    let recipe = parse_edited_recipe(SOLVER_LINE, "keep_sums = true").unwrap();
    let model = train_recipe(&recipe, &Dataset { train: images.clone(), ..data.clone() }).model;
    let single_class_data =
        Dataset { train: data.train.filter(|example| example.label == 0), ..data };
    let updated_model = update_model(model.clone(), &single_class_data).unwrap().model;
    for model in [model, updated_model] {
        for (probabilities, example) in
            predict_probabilities(&model, &images).iter().zip(images.members())
        {
            assert!(probabilities[example.label as usize] > 0.5, "{probabilities:?}");
        }
    }
}

#[test]
fn overrides_and_the_default_solver_apply_to_the_last_stage_of_each_recipe() {
    let mut data = load_dataset(20);
    data.test = data.test.take(20);
    for name in ["least-squares", "paper-signs-elm"] {
        let text =
            Recipe::get_built_in_text(name).unwrap().replace("[solver]", "[solver]\npenalty = 7");
        let mut recipe = parse_recipe(&text);
        let overrides = Overrides {
            widths: Some(vec![64; recipe.widths().count()]),
            img_size: Some([28, 28]),
            mirror: Some(Mirror::On),
            ..Overrides::default()
        };
        recipe.apply(&overrides).unwrap();
        let Trained { model, stages } = train_recipe(&recipe, &data);
        let ridge = stages.last().unwrap().ridge.as_ref().unwrap();
        let width = model.units().last().unwrap().graph.output_shape().channels;
        assert_eq!((ridge.penalty, ridge.row_count, width), (7.0, 40, 64), "{name}");
    }
}

#[test]
fn tiny_datasets_of_unusual_shapes_are_learned_and_constant_ones_give_the_majority_class() {
    let recipe = Recipe { img_size: None, ..Recipe::find("least-squares").unwrap() };
    for (image_count, shape) in
        [(2, Shape::new(9, 31, 3)), (5, Shape::new(1, 1, 1)), (21, Shape::new(13, 4, 3))]
    {
        // The images of class 0 are black, and the images of class 1 have the value `brightness`.
        for brightness in [0, 200] {
            let labels = Vec::from_iter((0..image_count).map(|index| index % 2));
            let pixels = labels
                .iter()
                .flat_map(|&label| vec![brightness * label as u8; shape.value_count()]);
            let classes = vec!["a".into(), "b".into()];
            let data =
                Dataset::from_pixels("tiny", classes, shape, pixels.collect(), &labels).unwrap();
            let probabilities =
                predict_probabilities(&train_recipe(&recipe, &data).model, &data.train);
            let is_expected = |(row, &label): (&Vec<f32>, &u32)| match brightness {
                // Class 0 has at least half of the images.
                0 => row[0] > 0.49,
                _ => row[label as usize] > 0.5,
            };
            assert!(
                probabilities.iter().zip(&labels).all(is_expected),
                "{image_count} images of {shape}, brightness {brightness}: {probabilities:?}"
            );
        }
    }
}

#[test]
fn elastic_recipe_narrows_to_the_memory_budget_and_errors_report_a_sufficient_budget() {
    let data = load_dataset(5000);
    // Returns the planned widths, or the required bytes.
    let plan_widths = |name: &str, budget_bytes: usize| {
        let options = Options { memory_budget: Some(budget_bytes), ..Options::default() };
        let mut recipe = Recipe::find(name).unwrap();
        recipe.augment.mirror = Mirror::On;
        match create_plan(&recipe, &data, &create_cpu(2), &options) {
            Ok(plan) => Ok(Vec::from_iter(plan.recipe().widths())),
            Err(Error::MemoryBudgetExceeded { required_bytes, .. }) => Err(required_bytes),
            Err(error) => panic!("{error}"),
        }
    };
    for name in ["least-squares", "paper-signs-elm", "flcnn-9"] {
        let required_bytes = plan_widths(name, 1_000_000).unwrap_err();
        assert!(plan_widths(name, required_bytes + 1).is_ok(), "{name}");
        assert!(plan_widths(name, required_bytes * 9 / 10).is_err(), "{name}");
    }
    let [narrow, wide] =
        [300_000_000, 3_000_000_000].map(|bytes| plan_widths("least-squares", bytes).unwrap());
    assert!(narrow < wide, "widths {narrow:?} and {wide:?}");
}

#[test]
fn invalid_recipe_is_rejected_with_its_cause_before_training() {
    let cases = [
        (SOLVER_LINE, "penalty = 0", "penalty must be from"),
        (SOLVER_LINE, "copies = 0", "copies must be from 1"),
        (SOLVER_LINE, "epochs = 3", "unknown field `epochs`"),
        (SOLVER_LINE, "form = 'dual'\nkeep_sums = true", "only the primal form"),
        (SOLVER_LINE, "class_weights = { Hat = 2 }", "`Hat`, but the data has no such class"),
        (SOLVER_LINE, "class_weights = { Bag = -2 }", "a class weight must be"),
        (SOLVER_LINE, "class_weights = 'even'", "\"tempered\", \"balanced\""),
        ("\"least-squares\"\njoin = true", "'gradient'", "only the first layer of a stage"),
        ("rounds = 2", "rounds = 2000", "rounds must be at most"),
        ("whitening = 0.1", "whitening = nan", "whitening must be from"),
        ("floor = 0.5", "floor = 0", "contrast"),
        ("cells = 3", "cells = 0", "at least one cell"),
        ("size = 1,", "size = 3,", "must be 1×1"),
        ("size = 1,", "size = 1, groups = 2,", "one group"),
        ("size = 1,", "size = 99,", "weights each"),
        ("cells = 3 }", "cells = 3 }, { type = 'dense', channels = 9 }", "no convolution or dense"),
    ];
    let data = load_dataset(20);
    for (pattern, replacement, expected_cause) in cases {
        let fail_on_event = |_: Event| panic!("training started with `{replacement}`");
        let result = parse_edited_recipe(pattern, replacement).and_then(|recipe| {
            train(&recipe, &data, &create_cpu(2), &Options::default(), fail_on_event)
        });
        let message = result.unwrap_err().to_string();
        assert!(
            message.starts_with("recipe test.toml: ") && message.contains(expected_cause),
            "`{replacement}`: {message}"
        );
    }
}

#[test]
fn image_standardization_removes_brightness_and_contrast_and_kernels_have_zero_mean() {
    let text = r#"
        standardize = "image"
        solver = { type = "least-squares" }
        [[units]]
        layers = [
          { type = "conv", size = 5, channels = 8, kernels = { type = "random", zero_mean = true } },
          { type = "relu" }, { type = "average-pool", size = 4 },
        ]"#;
    let recipe = Recipe::parse("standardized", text).unwrap();
    let data = load_fashion_subset(300);
    let trained = train_on_cpu(&recipe, &data, &Options::default()).unwrap();
    assert!(trained.stages[0].test_accuracy.unwrap() > 0.65, "{:?}", trained.stages);

    let (_, _, kernels) = trained.model.units()[0].graph.iter_weights().next().unwrap();
    for channel in 0..8 {
        let weights = kernels[channel..].iter().step_by(8);
        assert!(
            weights.clone().sum::<f32>().abs() < 1e-6
                && weights.clone().any(|weight| weight.abs() > 0.01)
        );
    }

    let dim_image =
        Vec::from_iter(data.test.image(data.test.members()[0]).iter().map(|level| level / 4));
    let bright_image = Vec::from_iter(dim_image.iter().map(|level| 3 * level + 50));
    let mut predictor = flcnn::Predictor::new(&trained.model, &create_cpu(2)).unwrap();
    let predictions = predictor.predict([dim_image, bright_image].concat()).unwrap();
    let pairs = predictions[0].probabilities.iter().zip(&predictions[1].probabilities);
    assert!(pairs.into_iter().all(|(dim, bright)| (dim - bright).abs() < 0.01), "{predictions:?}");

    let pointwise = Recipe::parse("pointwise", &text.replace("size = 5", "size = 1")).unwrap();
    let error = train_on_cpu(&pointwise, &data, &Options::default()).err().unwrap();
    assert!(error.to_string().contains("zero_mean"), "{error}");
}
