//! Features of unit-by-unit training: auxiliary datasets, candidates, growth, time budgets and
//! fine-tuning.

use std::path::Path;
use std::time::Duration;

use flcnn::data::{Cache, HoldOut, Reading, Split};
use flcnn::model::{Layer, ParameterKind};
use flcnn::run::{OutputDirectory, RunConfig};
use flcnn::*;

use crate::{CLOSED_FORM_RECIPE, SMALL_RECIPE, create_cpu, load_fashion_subset, train_on_cpu};

/// A unit without layers that fits a ridge head, to append to a recipe.
const RIDGE_UNIT: &str = "\n[[units]]\nhead = []\nsolver = { type = 'least-squares' }\n";

/// Returns 450 training, 150 validation and 200 test images.
fn load_dataset() -> Dataset {
    let mut data = load_fashion_subset(600);
    data.hold_out(&HoldOut { fraction: 0.25, seed: 0, group_by: None }).unwrap();
    data
}

fn remove_test_images(data: &Dataset) -> Dataset {
    Dataset { test: data.test.take(0), ..data.clone() }
}

/// Returns `SMALL_RECIPE` with the TOML `keys` added to its first unit.
fn add_to_first_unit(keys: &str) -> String {
    SMALL_RECIPE.replace("width = 8\n", &format!("width = 8\n{keys}\n"))
}

/// Parses `text`, applies `overrides`, and asserts that the result round-trips through TOML.
fn build_recipe(text: &str, overrides: &Overrides) -> Result<Recipe> {
    let mut recipe = Recipe::parse("test", text)?;
    recipe.apply(overrides)?;
    assert_eq!(Recipe::parse("test", &recipe.to_toml())?, recipe);
    Ok(recipe)
}

fn train_with_overrides(text: &str, overrides: &Overrides, data: &Dataset) -> Trained {
    train_on_cpu(&build_recipe(text, overrides).unwrap(), data, &Options::default()).unwrap()
}

fn train_recipe(text: &str, data: &Dataset) -> Trained {
    train_with_overrides(text, &Overrides::default(), data)
}

fn train_with_growth(text: &str, data: &Dataset) -> Trained {
    train_with_overrides(text, &Overrides { grow: true, ..Overrides::default() }, data)
}

/// Writes the images of `splits` to class directories below `root`, relabeled to three classes.
fn write_coarse_dataset(root: &Path, splits: [&Split; 3]) {
    for split in splits {
        for &example in split.members() {
            let class_directory = root.join(format!("kind {}", example.label % 3));
            std::fs::create_dir_all(&class_directory).unwrap();
            let image = image::GrayImage::from_raw(28, 28, split.image(example).into()).unwrap();
            image.save(class_directory.join(format!("{}.png", example.image_index))).unwrap();
        }
    }
}

#[test]
fn unit_trains_on_an_auxiliary_dataset_without_the_evaluation_images() {
    let directory = tempfile::tempdir().unwrap();
    let data = load_dataset();
    let cpu = create_cpu(2);
    let coarse_path = directory.path().join("coarse");
    write_coarse_dataset(&coarse_path, [&data.train, &data.val, &data.test]);
    let text = add_to_first_unit(&format!("data = '{}'", coarse_path.display()));
    let cache = Some(Cache::new(directory.path().join("cache"), u64::MAX));
    let reading = Reading { cache, ..Reading::default() };
    let request = Request { recipe: Recipe::parse("test", &text).unwrap(), ..Request::default() };
    let Prepared { plan, data, .. } = request.prepare(&data, &cpu, &reading).unwrap();
    let notes = plan.notes(&data).join("\n");
    let excluded_count = data.val.len() + data.test.len();
    assert!(notes.contains(&format!("coarse: {excluded_count} images are excluded")), "{notes}");
    let config = RunConfig {
        is_val_held_out: true,
        thread_count: 2,
        world_size: 1,
        checkpoint_interval: Duration::MAX,
        ..RunConfig::default()
    };
    let run_path = directory.path().join("run");
    let mut run = Run::create(OutputDirectory::Exact(&run_path), config, &plan, &data).unwrap();
    let Trained { model, stages } =
        run.train(plan, &data, &cpu, &Cancel::default(), |_| Ok(())).unwrap();

    let origins = model.units().iter().map(|unit| &unit.origin);
    let origins = origins.map(|origin| (&origin.data[..], origin.class_count, origin.image_count));
    let train_count = data.train.len();
    assert_eq!(
        Vec::from_iter(origins),
        [("coarse", 3, train_count), (&data.name[..], 10, train_count)]
    );
    for split in [&data.val, &data.test] {
        assert!(
            split.filter(|example| model.was_trained_on(split.fingerprint(example))).is_empty()
        );
    }
    assert_eq!(stages[0].format_label(&stages), "1 on coarse");
    assert_eq!(stages[0].val.unwrap().image_count, data.val.len());
    assert!(stages[0].val_accuracy.unwrap() > 0.5, "{stages:?}");
    assert!(stages[1].test_accuracy.unwrap() > 0.4, "{stages:?}");
    assert_eq!(Model::load(run_path.join("stage-1.safetensors")).unwrap().classes().len(), 3);
    assert!(Model::load(&run_path).unwrap() == model && model.classes() == data.classes);
}

#[test]
fn selected_candidate_gives_the_same_units_as_a_recipe_without_candidates() {
    let data = load_dataset();
    let candidates =
        "candidates = [{ lr = 1e-9 }, { lr = 1e30 }, { width = 12, kernel = 5, depth = 1 }]";
    let Trained { model, stages } = train_recipe(&add_to_first_unit(candidates), &data);
    let [underfit, diverged, best] = &stages[0].candidates[..] else { panic!("{stages:?}") };
    assert!(best.is_selected && !underfit.is_selected, "{stages:?}");
    assert_eq!(best.name, "width 12, kernel 5×5, depth 1");
    assert_eq!(best.accuracies.len(), 2);
    assert_eq!(diverged.accuracies, [None]);
    let equivalent_recipe = SMALL_RECIPE
        .replace("width = 8", "width = 12")
        .replace("times = 2", "times = 1")
        .replace("size = 3", "size = 5");
    assert!(model.units() == train_recipe(&equivalent_recipe, &data).model.units());
    let evaluation = evaluate(&model, &remove_test_images(&data), &create_cpu(2)).unwrap();
    assert_eq!(evaluation.notes, [report::SELECTION_BIAS_NOTE]);
}

#[test]
fn least_squares_selects_among_candidates() {
    let text = "solver = { type = 'least-squares' }\nhead = [{ type = 'grid-pool', cells = 2 }]\n[[units]]\n\
        layers = [{ type = 'conv', size = 3 }, { type = 'relu' }]\ncandidates = [{ width = 1 }, { width = 32 }]";
    let model = train_recipe(text, &load_dataset()).model;
    assert_eq!(model.units()[0].graph.output_shape().channels, 32);
}

#[test]
fn growth_selects_the_best_depth_independently_of_test_images() {
    let data = load_dataset();
    let Trained { model, stages } =
        train_with_growth(&format!("{SMALL_RECIPE}{RIDGE_UNIT}"), &data);
    let (ridge_stage, growth_stages) = stages.split_last().unwrap();
    let best_stage = growth_stages
        .iter()
        .rev()
        .max_by(|a, b| a.val_accuracy.partial_cmp(&b.val_accuracy).unwrap());
    let best_depth = best_stage.unwrap().unit_count;
    assert_eq!(growth_stages.len(), best_depth + 2);
    assert_eq!(growth_stages.last().unwrap().stop_reason, Some(StopReason::NoImprovement));
    assert!(ridge_stage.ridge.is_some());
    assert_eq!((ridge_stage.unit_count, model.units().len()), (best_depth, best_depth));

    let data = remove_test_images(&data);
    let without_ridge = train_with_growth(SMALL_RECIPE, &data);
    assert!(without_ridge.model.units() == model.units());
    let accuracy = evaluate(&without_ridge.model, &data, &create_cpu(2)).unwrap().score.accuracy;
    assert_eq!(Some(accuracy), StageReport::result(&without_ridge.stages).unwrap().val_accuracy);
}

#[test]
fn grown_units_stop_downsampling_and_growth_stops_when_no_unit_fits() {
    let data = load_dataset();
    let header = "grow = true\nsolver = { type = 'gradient', epochs = 1 }\nhead = [{ type = 'histogram' }]\n[[units]]\n";
    let downsampling_unit =
        "width = 8\nlayers = [{ type = 'residual', stride = 2 }, { type = 'max-pool', size = 2 }]";
    let recipe = Recipe::parse("test", &format!("{header}{downsampling_unit}")).unwrap();
    let mut output_widths = Vec::new();
    train(&recipe, &data, &create_cpu(2), &Options::default(), |event| {
        if let Event::StageEnded { model, .. } = event {
            output_widths.extend(model.units().last().map(|unit| unit.graph.output_shape().width));
        }
        Ok(())
    })
    .unwrap();
    assert_eq!(output_widths[..3], [7, 7, 7]);
    let unrepeatable_unit = "width = 4\nlayers = [{ type = 'conv', size = 15, padding = 'valid' }]";
    let stages = train_recipe(&format!("{header}{unrepeatable_unit}"), &data).stages;
    assert_eq!(stages[0].stop_reason, Some(StopReason::ResourceLimit));
}

#[test]
fn large_time_budget_changes_nothing_and_zero_budget_still_gives_a_model() {
    let data = load_dataset();
    for text in [SMALL_RECIPE, CLOSED_FORM_RECIPE] {
        let recipe = build_recipe(text, &Overrides::default()).unwrap();
        let train_within = |time_budget| {
            train_on_cpu(&recipe, &data, &Options { time_budget, ..Options::default() }).unwrap()
        };
        let expected_model = train_within(None).model;
        for time_budget in [Duration::from_secs(100_000), Duration::MAX] {
            assert!(train_within(Some(time_budget)).model == expected_model);
        }
        let Trained { model, stages } = train_within(Some(Duration::ZERO));
        let [stage] = &stages[..] else { panic!("expected one stage, found {stages:?}") };
        assert!(stage.completed_fraction < 0.3, "{stage:?}");
        assert_eq!(stage.stop_reason, Some(StopReason::TimeLimit));
        let accuracy = evaluate(&model, &data, &create_cpu(2)).unwrap().score.accuracy;
        assert_eq!(Some(accuracy), stage.test_accuracy);
    }
}

#[test]
fn update_adds_the_images_that_a_time_budget_dropped() {
    let data = load_dataset();
    let overrides = Overrides { keep_sums: true, ..Overrides::default() };
    let recipe = build_recipe(&format!("{SMALL_RECIPE}{RIDGE_UNIT}"), &overrides).unwrap();
    let options = Options { time_budget: Some(Duration::ZERO), ..Options::default() };
    let Trained { model, stages } = train_on_cpu(&recipe, &data, &options).unwrap();
    let row_count = stages[2].ridge.as_ref().unwrap().row_count;
    assert!(row_count < 200, "{row_count} rows");
    let file = tempfile::NamedTempFile::new().unwrap();
    model.save(&file).unwrap();
    let model = Model::load(&file).unwrap();
    let updated = update(model, &data, &create_cpu(2), &Cancel::default(), |_| {}).unwrap();
    assert_eq!(updated.known_count, row_count);
}

#[test]
fn fine_tuning_adds_shifts_only_if_no_earlier_stage_would_change() {
    let overrides = Overrides { fine_tune: Some(3), ..Overrides::default() };
    for (view_count, expected_shift) in [(1, 0.125), (2, 0.0)] {
        let text =
            format!("solver = {{ type = 'least-squares', copies = {view_count} }}\n[[units]]");
        assert_eq!(build_recipe(&text, &overrides).unwrap().augment.shift, expected_shift);
    }
}

#[test]
fn growth_appends_units_to_a_pretrained_model() {
    let from = Some(format!("{}/tests/fixtures/format-1.safetensors", env!("CARGO_MANIFEST_DIR")));
    let overrides = Overrides { from, grow: true, ..Overrides::default() };
    let stages = train_with_overrides(SMALL_RECIPE, &overrides, &load_dataset()).stages;
    assert!(stages.iter().map(|stage| stage.unit_count).take(3).eq([2, 3, 4]), "{stages:?}");
}

#[test]
fn clearly_worse_stage_is_not_selected() {
    let data = load_dataset();
    let untrained_unit = "\n[[units]]\nsolver = { type = 'gradient', epochs = 0 }";
    let Trained { model, stages } = train_recipe(&format!("{SMALL_RECIPE}{untrained_unit}"), &data);
    assert!(model == train_recipe(SMALL_RECIPE, &data).model);
    let notes = StageReport::list_regression_notes(&stages);
    let [note] = &notes[..] else { panic!("expected one note, found {notes:?}") };
    assert!(note.starts_with("stage 3 validates clearly worse"), "{note}");
    assert!(note.ends_with("the final model is from stage 2"), "{note}");

    let Trained { model, stages } =
        train_recipe(&format!("{SMALL_RECIPE}{untrained_unit}{RIDGE_UNIT}"), &data);
    assert!(
        model.heads() == train_recipe(&format!("{SMALL_RECIPE}{RIDGE_UNIT}"), &data).model.heads()
    );
    assert!(StageReport::list_regression_notes(&stages).is_empty());
}

/// Trains a recipe that ends in fine-tuning, and asserts that the model of that stage has the
/// tensors and the predictions of the previous stage.
#[track_caller]
fn assert_fine_tuning_changes_nothing(recipe_text: &str, data: &Dataset) {
    let recipe = Recipe::parse("test", recipe_text).unwrap();
    let device = Cpu::new(Some(2), Precision::F32).unwrap();
    let mut results = Vec::new();
    train(&recipe, data, &device, &Options::default(), |event| {
        if let Event::StageEnded { model, predictions, .. } = event {
            let predictions = predictions.val.iter().chain(&predictions.test);
            let classes = Vec::from_iter(predictions.map(|prediction| prediction.predicted_class));
            results.push((model.clone(), classes));
        }
        Ok(())
    })
    .unwrap();
    let [.., (initial_model, expected), (tuned_model, actual)] = &results[..] else {
        panic!("expected at least 2 stages, found {}", results.len())
    };
    assert!(actual == expected, "predictions changed with the recipe:\n{recipe_text}");
    for (initial_unit, tuned_unit) in initial_model.units().iter().zip(tuned_model.units()) {
        assert!(tuned_unit.origin.solver.contains("fine-tuned"));
        let tensors = initial_unit.graph.iter_weights().zip(tuned_unit.graph.iter_weights());
        for ((node_index, tensor, initial_values), (.., tuned_values)) in tensors {
            let errors = initial_values.iter().zip(tuned_values).map(|(a, b)| (a - b).abs());
            let max_error = errors.fold(0.0, f32::max);
            assert!(max_error < 1e-4, "node {node_index}, {}: {max_error}", tensor.name);
        }
    }
}

#[test]
fn fine_tuning_at_a_negligible_learning_rate_changes_no_prediction() {
    let data = load_dataset();
    // Adam on two classes gives filter norms and statistics that match neither Muon nor `data`.
    let source_data =
        Dataset { train: data.train.filter(|example| example.label < 2), ..data.clone() };
    let source_model = train_recipe(&SMALL_RECIPE.replace("muon", "adam"), &source_data).model;
    let source_file = tempfile::NamedTempFile::new().unwrap();
    source_model.save(&source_file).unwrap();
    let pretrained_recipe = format!(
        "from = ['{}']\nsolver = {{ type = 'gradient', epochs = 2, batch_size = 20 }}\n[[units]]\n",
        source_file.path().display()
    );

    for optimizer in [
        "type = 'adam', lr = 1e-30, weight_decay = 0.01",
        "type = 'sgd', lr = 1e-30",
        "type = 'muon', lr = 1e-30, dense_lr = 0, bias_lr = 0",
    ] {
        let fine_tuning = format!("fine_tune = {{ epochs = 1, optimizer = {{ {optimizer} }} }}");
        for units in [SMALL_RECIPE, &pretrained_recipe] {
            for head in ["", RIDGE_UNIT] {
                assert_fine_tuning_changes_nothing(&format!("{fine_tuning}\n{units}{head}"), &data);
            }
        }
    }
}

#[test]
fn fine_tuning_starts_from_the_trained_weights_with_either_kind_of_head() {
    let data = load_dataset();
    for text in [SMALL_RECIPE.into(), format!("{SMALL_RECIPE}{RIDGE_UNIT}")] {
        let [baseline, Trained { model, stages }] = [0, 1].map(|epoch_count| {
            let overrides = Overrides { fine_tune: Some(epoch_count), ..Overrides::default() };
            train_with_overrides(&text, &overrides, &data)
        });
        let [.., previous_stage, last_stage] = &stages[..] else { panic!("{stages:?}") };
        assert!(last_stage.is_fine_tuning && stages.len() == baseline.stages.len() + 1);
        // From a random initialization, the first epoch's accuracy would be much lower.
        assert!(
            last_stage.epochs[0].accuracy > previous_stage.val_accuracy.unwrap() - 0.1,
            "{stages:?}"
        );
        for (unit, baseline_unit) in model.units().iter().zip(baseline.model.units()) {
            assert!(unit.graph != baseline_unit.graph);
            assert_eq!(unit.graph.shapes(), baseline_unit.graph.shapes());
            assert!(unit.origin.solver.starts_with("muon, 2 epochs, then fine-tuned on"));
        }
    }
}

#[test]
fn depthwise_blocks_work_with_both_solvers_and_with_fine_tuning() {
    let data = load_dataset();
    let text = include_str!("../fixtures/depthwise.toml");
    let muon_text = text.replace("[solver]", "[solver]\nepochs = 1\noptimizer.type = 'muon'");
    let model = train_recipe(&muon_text, &data).model;
    let scales = model.graphs().flat_map(|graph| graph.iter_weights());
    let scales = scales.filter(|(_, tensor, _)| tensor.kind == ParameterKind::LayerScale);
    let is_trained = scales.map(|(.., values)| values.iter().any(|&value| value != 1.0));
    assert_eq!(Vec::from_iter(is_trained), [true; 3]);
    let file = tempfile::NamedTempFile::new().unwrap();
    model.save(&file).unwrap();
    assert!(Model::load(&file).unwrap() == model);

    let ridge_text = text.replace("\"gradient\"\nbatch_size = 25", "'least-squares'");
    let stages = train_recipe(&ridge_text, &data).stages;
    assert!(stages[0].test_accuracy.unwrap() > 0.4, "{stages:?}");

    let fine_tuning = "fine_tune = { epochs = 1, optimizer = { type = 'sgd', lr = 1e-30 } }";
    assert_fine_tuning_changes_nothing(&format!("{fine_tuning}\n{muon_text}"), &data);
}

#[track_caller]
fn assert_planning_fails(
    text: &str,
    overrides: &Overrides,
    options: &Options,
    data: &Dataset,
    expected_cause: &str,
) {
    let plan = build_recipe(text, overrides)
        .and_then(|recipe| create_plan(&recipe, data, &create_cpu(2), options));
    let message = plan.err().expect(expected_cause).to_string();
    assert!(message.contains(expected_cause), "expected `{expected_cause}` in: {message}");
}

#[test]
fn invalid_units_and_layers_are_rejected_before_training() {
    let data = load_dataset();
    let replace_pool =
        |layer: &str| SMALL_RECIPE.replace("{ type = \"max-pool\", size = 2 }", layer);
    let keep_sums_unit = RIDGE_UNIT.replace(" }", ", keep_sums = true }");
    let huge_resnext = format!("{{ type = 'resnext', channels = {0}, groups = {0} }}", i64::MAX);
    for (text, expected_cause) in [
        (format!("{SMALL_RECIPE}data = 'other'"), "the last unit trains on the primary dataset"),
        (add_to_first_unit("data = 'no/such'"), "no/such"),
        (
            format!("{SMALL_RECIPE}candidates = [{{ depth = 2 }}]"),
            "unit 2: a candidate's `depth` needs a `repeat`",
        ),
        (add_to_first_unit("candidates = [{}, { width = 7 }]"), "2 groups must divide 7"),
        (add_to_first_unit("candidates = [{ lr = -1 }]"), "unit 1: lr must be above 0"),
        (
            SMALL_RECIPE.replace("epochs = 2", "loss = 'hinge'\nlabel_smoothing = 0.1"),
            "no label_smoothing",
        ),
        (
            format!("fine_tune.epochs = 1\n{SMALL_RECIPE}{keep_sums_unit}"),
            "`keep_sums` must be the last",
        ),
        (
            replace_pool(
                "{ type = 'inception', branches = [[], [{ type = 'max-pool', size = 2 }]] }",
            ),
            "28×28×8 and 14×14×8",
        ),
        (
            replace_pool("{ type = 'inception', branches = [] }"),
            "concat: expected at least one input",
        ),
        (
            replace_pool(
                "{ type = 'residual', layers = [{ type = 'conv', size = 3, padding = 'valid' }] }",
            ),
            "residual: ",
        ),
        (
            replace_pool("{ type = 'residual', layers = [{ type = 'max-pool', size = 3 }] }"),
            "map 28×28×8 to 9×9×8",
        ),
        (replace_pool("{ type = 'resnext', groups = 0 }"), "0 groups"),
        (replace_pool(&huge_resnext), "channels must be"),
        (replace_pool("{ type = 'layer-norm', epsilon = 0 }"), "layer-norm: epsilon must be"),
        (replace_pool("{ type = 'squeeze-excitation', inner = 0 }"), "channels must be"),
    ] {
        assert_planning_fails(
            &text,
            &Overrides::default(),
            &Options::default(),
            &data,
            expected_cause,
        );
    }
}

#[test]
fn incompatible_settings_are_rejected_before_training() {
    let data = load_dataset();
    let without_val = Dataset { val: data.val.take(0), ..data.clone() };
    let with_candidates = add_to_first_unit("candidates = [{}, { width = 4 }]");
    let no_overrides = Overrides::default();
    let grow = Overrides { grow: true, ..Overrides::default() };
    let grow_and_keep_sums = Overrides { keep_sums: true, ..grow.clone() };
    let fine_tune = Overrides { fine_tune: Some(1), ..Overrides::default() };
    for (text, overrides, data, expected_cause) in [
        (CLOSED_FORM_RECIPE, &grow_and_keep_sums, &data, "`keep_sums` must be the last"),
        (CLOSED_FORM_RECIPE, &fine_tune, &data, "cannot be fine-tuned"),
        (&with_candidates, &no_overrides, &without_val, "need validation images"),
        (SMALL_RECIPE, &grow, &without_val, "need validation images"),
    ] {
        assert_planning_fails(text, overrides, &Options::default(), data, expected_cause);
    }
    let end_to_end = Options { end_to_end: true, ..Options::default() };
    assert_planning_fails(&with_candidates, &no_overrides, &end_to_end, &data, "not end to end");
}

#[test]
fn every_example_recipe_learns_and_blocks_work_in_heads_with_both_solvers() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").read_dir().unwrap();
    let mut texts =
        Vec::from_iter(examples.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    assert_eq!(texts.len(), 8);
    let blocks = "{ type = 'residual', stride = 2 }, { type = 'resnext', inner = 10 }, { type = 'inception' }";
    let units = ["'relu'", "'relu'", "'max-pool', size = 2"]
        .map(|layer| format!("[[units]]\nlayers = [{{ type = {layer} }}]\n"))
        .concat();
    texts.extend(
        ["gradient", "least-squares"]
            .map(|solver| format!("head = [{blocks}]\nsolver.type = '{solver}'\n{units}")),
    );
    let data = load_dataset();
    for text in texts {
        let uses_gradients = text.contains("gradient");
        let overrides = Overrides {
            widths: Some(vec![8, 16, 16]),
            batch_size: uses_gradients.then_some(20),
            epochs: uses_gradients.then_some(2.0),
            ..Overrides::default()
        };
        let Trained { model, stages } = train_with_overrides(&text, &overrides, &data);
        assert!(stages[2].test_accuracy.unwrap() > 0.4, "{text}\n{:?}", stages[2]);
        let has_concat =
            model.graphs().flat_map(|graph| graph.nodes()).any(|node| node.layer == Layer::Concat);
        assert_eq!(has_concat, text.contains("inception"));
    }
}
