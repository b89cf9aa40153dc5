//! The stage loop and the gradient solver.

use flcnn::model::{Graph, Layer};
use flcnn::recipe::{BUILT_IN, Solver};
use flcnn::{
    Cpu, Dataset, Error, Event, Model, Options, Overrides, Phase, Precision, Predictor, Progress,
    Recipe, Shape, Trained, evaluate, train,
};

use crate::{CLOSED_FORM_RECIPE, SMALL_RECIPE, create_cpu, load_fashion_subset, train_on_cpu};

fn create_small_recipe(overrides: Overrides) -> Recipe {
    let mut recipe = Recipe::parse("small", SMALL_RECIPE).unwrap();
    recipe.apply(&overrides).unwrap();
    recipe
}

fn create_end_to_end_options() -> Options {
    Options { end_to_end: true, ..Options::default() }
}

fn remove_test_split(data: Dataset) -> Dataset {
    Dataset { test: data.test.take(0), ..data }
}

/// Returns the result of training, and the model at the end of each stage.
fn collect_stage_models(recipe: &Recipe, data: &Dataset) -> (Trained, Vec<Model>) {
    let mut models = Vec::new();
    let trained = train(recipe, data, &create_cpu(2), &Options::default(), |event| {
        if let Event::StageEnded { model, .. } = event {
            models.push(model.clone());
        }
        Ok(())
    });
    (trained.unwrap(), models)
}

/// Returns the result of training, and the completed fraction of each progress event.
fn collect_progress(recipe: &Recipe, data: &Dataset, options: &Options) -> (Trained, Vec<f64>) {
    let mut fractions = Vec::new();
    let trained = train(recipe, data, &create_cpu(2), options, |event| {
        if let Event::Progress(progress) = event {
            fractions.push(progress.completed_fraction);
        }
        Ok(())
    });
    (trained.unwrap(), fractions)
}

#[test]
fn each_stage_yields_a_usable_model_and_frozen_units_never_change() {
    let data = load_fashion_subset(1000);
    let (trained, models) = collect_stage_models(&create_small_recipe(Overrides::default()), &data);
    assert_eq!(models.len(), 2);
    for (model, stage) in models.iter().zip(&trained.stages) {
        let accuracy = evaluate(model, &data, &create_cpu(1)).unwrap().score.accuracy;
        assert!(accuracy > 0.5, "{accuracy}");
        assert_eq!(Some(accuracy), stage.test_accuracy);
    }
    let [after_first_stage, after_last_stage] = [&models[0], &trained.model].map(|model| {
        let weights = model.units()[0].graph.iter_weights().flat_map(|(.., values)| values);
        Vec::from_iter(weights.map(|weight| weight.to_bits()))
    });
    assert_eq!(after_first_stage, after_last_stage);
}

#[test]
fn every_optimizer_learns_end_to_end_in_one_stage() {
    let data = load_fashion_subset(1000);
    for (name, lr) in [("adam", 0.005), ("adamw", 0.005), ("sgd", 0.02), ("muon", 0.09)] {
        let overrides =
            Overrides { optimizer: name.parse().ok(), lr: Some(lr), ..Overrides::default() };
        let recipe = create_small_recipe(overrides);
        let Trained { model, stages } =
            train_on_cpu(&recipe, &data, &create_end_to_end_options()).unwrap();
        assert_eq!(stages.len(), 1);
        assert_eq!(model.units().len(), 2);
        assert!(stages[0].test_accuracy.unwrap() > 0.5, "{name}: {stages:?}");
        assert!(model.units()[0].origin.solver.starts_with(&format!("{name},")));
    }
}

#[test]
fn end_to_end_training_of_a_built_in_recipe_has_the_epochs_of_its_longest_stage() {
    let data = load_fashion_subset(20);
    let mut tested_names = Vec::new();
    for (name, _) in BUILT_IN {
        let recipe = Recipe::find(name).unwrap();
        let solvers =
            recipe.units.iter().map(|unit| unit.solver.as_ref().unwrap_or(&recipe.solver));
        let epoch_counts = solvers.map(|solver| match solver {
            Solver::Gradient(solver) => Some(solver.epochs.ceil() as usize),
            Solver::LeastSquares(_) => None,
        });
        let Some(expected) = epoch_counts.max().flatten().filter(|_| recipe.units.len() > 1) else {
            continue;
        };
        let mut planned_epoch_count = None;
        let options = create_end_to_end_options();
        let result = train(&recipe, &data, &create_cpu(2), &options, |event| match event {
            Event::Progress(Progress { phase: Phase::Epoch { epoch_count, .. }, .. }) => {
                planned_epoch_count = Some(epoch_count);
                Err(Error::Cancelled)
            }
            _ => Ok(()),
        });
        assert_eq!(planned_epoch_count, Some(expected), "{name}: {:?}", result.err());
        tested_names.push(*name);
    }
    assert!(tested_names.contains(&"fast") && tested_names.contains(&"accurate"));
}

#[test]
fn fractional_epochs_end_the_schedule_within_an_epoch() {
    // An epoch has ten steps. Progress is reported after the first step, after every eighth step
    // from there, and at the end of each epoch.
    let data = load_fashion_subset(200);
    for (epochs, expected_steps) in
        [(0.001, vec![1]), (0.5, vec![1, 5]), (1.25, vec![1, 9, 10, 13])]
    {
        let recipe =
            create_small_recipe(Overrides { epochs: Some(epochs), ..Overrides::default() });
        let (trained, fractions) = collect_progress(&recipe, &data, &create_end_to_end_options());
        let step_count = f64::from(expected_steps[expected_steps.len() - 1]);
        let steps = fractions.iter().map(|fraction| (fraction * step_count).round() as u32);
        assert_eq!(Vec::from_iter(steps), expected_steps);
        assert_eq!(trained.stages[0].epochs.len(), epochs.ceil() as usize);
    }
}

#[test]
fn warm_start_copies_the_previous_head_up_to_the_first_mismatched_layer() {
    let format_layers = |second_kernel_size| {
        format!(
            "[{{ type = 'conv', size = 3, channels = 6 }}, {{ type = 'batch-norm' }}, {{ type = 'relu' }}, \
            {{ type = 'conv', size = {second_kernel_size}, channels = 6 }}, {{ type = 'global-max-pool' }}]"
        )
    };
    // The second stage takes no step, so it ends with its initial weights.
    for (warm_start, second_kernel_size, expected_matches) in
        [(true, 3, [true; 3]), (true, 1, [true, false, false]), (false, 3, [false; 3])]
    {
        let text = format!(
            "solver = {{ type = 'gradient', epochs = 1, warm_start = {warm_start} }}\n\
            [[units]]\nwidth = 4\nlayers = [{{ type = 'conv', size = 3 }}]\nhead = {}\n\
            [[units]]\nlayers = {}\nsolver = {{ type = 'gradient', epochs = 0, warm_start = {warm_start} }}",
            format_layers(3),
            format_layers(second_kernel_size)
        );
        let recipe = Recipe::parse("warm-start", &text).unwrap();
        let (_, models) = collect_stage_models(&recipe, &load_fashion_subset(50));
        let [first_head, second_stage] = [&models[0], &models[1]].map(|model| {
            let tensors = model.graphs().skip(1).flat_map(Graph::iter_weights);
            let linear_tensors = tensors.filter(|(_, tensor, _)| tensor.name == "weights");
            Vec::from_iter(linear_tensors.map(|(.., values)| values))
        });
        let matches = [0, 1, 2].map(|index| first_head[index] == second_stage[index]);
        assert_eq!(matches, expected_matches, "{text}");
    }
}

#[test]
fn equal_seed_and_thread_count_give_byte_identical_models() {
    let recipe = create_small_recipe(Overrides::default());
    let data = load_fashion_subset(150);
    let train_to_bytes = |seed, thread_count| {
        let options = Options { seed, ..Options::default() };
        let trained = train(&recipe, &data, &create_cpu(thread_count), &options, |_| Ok(()));
        trained.unwrap().model.to_bytes()
    };
    for thread_count in [1, 2, 5] {
        let is_identical = train_to_bytes(7, thread_count) == train_to_bytes(7, thread_count);
        assert!(is_identical, "{thread_count} threads");
    }
    assert!(train_to_bytes(7, 2) != train_to_bytes(8, 2));
}

#[test]
fn test_split_does_not_affect_the_model() {
    let recipe = create_small_recipe(Overrides::default());
    let data = load_fashion_subset(100);
    let [with_test, without_test] = [data.clone(), remove_test_split(data)]
        .map(|data| train_on_cpu(&recipe, &data, &Options::default()).unwrap());
    assert!(with_test.model == without_test.model);
    assert_eq!(without_test.stages[1].test_accuracy, None);
}

#[test]
fn validation_split_does_not_affect_the_weights() {
    let recipe = create_small_recipe(Overrides::default());
    let data = load_fashion_subset(100);
    let [with_val, without_val] = [Dataset { val: data.test.clone(), ..data.clone() }, data]
        .map(|data| train_on_cpu(&recipe, &data, &Options::default()).unwrap());
    assert!(with_val.model.graphs().eq(without_val.model.graphs()));
    let stage = &with_val.stages[0];
    let curve = Vec::from_iter(stage.epochs.iter().map(|epoch| epoch.val_accuracy.unwrap()));
    assert_eq!(curve.len(), 2);
    assert!((curve[1] - stage.val_accuracy.unwrap()).abs() < 0.1, "{curve:?}");
}

#[test]
fn default_class_weights_improve_balanced_accuracy_at_one_to_a_hundred_with_either_solver() {
    const SANDAL: u32 = 5;
    const SNEAKER: u32 = 7;
    let sample = Dataset::fashion_sample();
    let sandals = sample.train.filter(|example| example.label == SANDAL).take(5);
    let train = sample
        .train
        .filter(|example| example.label == SNEAKER || sandals.members().contains(&example));
    let test = sample.test.filter(|example| [SANDAL, SNEAKER].contains(&example.label));
    let data = Dataset { train, test, ..sample };
    for text in [SMALL_RECIPE, CLOSED_FORM_RECIPE] {
        let [unweighted, weighted] =
            ["[solver]\nclass_weights = 'equal'", "[solver]"].map(|solver| {
                let recipe =
                    Recipe::parse("imbalanced", &text.replace("[solver]", solver)).unwrap();
                let trained = train_on_cpu(&recipe, &data, &Options::default()).unwrap();
                trained.stages[1].test.unwrap().balanced_accuracy
            });
        assert!(weighted > unweighted + 0.05, "weighted {weighted}, unweighted {unweighted}");
    }
}

#[test]
fn prediction_is_independent_of_batch_and_thread_count() {
    let data = load_fashion_subset(100);
    let recipe = create_small_recipe(Overrides::default());
    let model = train_on_cpu(&recipe, &data, &Options::default()).unwrap().model;
    let images =
        Vec::from_iter(data.test.members().iter().map(|&example| data.test.image(example)));
    let batch_predictions =
        Predictor::with_features(&model, &create_cpu(3)).unwrap().predict(images.concat()).unwrap();
    let mut predictor = Predictor::with_features(&model, &create_cpu(1)).unwrap();
    for (image, expected) in images.iter().zip(&batch_predictions).step_by(7) {
        assert_eq!(&predictor.predict(image.to_vec()).unwrap()[0], expected);
        assert_eq!(expected.features.len(), 4 * 4 * 10);
    }
    assert!(matches!(predictor.predict(vec![0; 5]), Err(Error::InvalidInput(_))));
}

#[test]
fn frozen_batch_norm_standardizes_the_training_images() {
    // The unit ends in its batch norm, whose scale is 1 and whose bias is 0 before any step.
    let text = "[solver]\ntype = 'gradient'\nepochs = 0\nbatch_size = 7\nclass_weights = 'equal'\n\
        [[units]]\nwidth = 1\nlayers = [{ type = 'conv', size = 3 }, { type = 'batch-norm' }]";
    let recipe = Recipe::parse("batch-norm", text).unwrap();
    let data = load_fashion_subset(50);
    let cpu = Cpu::new(Some(2), Precision::F32).unwrap();
    let model = train(&recipe, &data, &cpu, &Options::default(), |_| Ok(())).unwrap().model;
    let pixels = data.train.members().iter().flat_map(|&example| data.train.image(example));
    let pixels = Vec::from_iter(pixels.copied());
    let predictions = Predictor::with_features(&model, &cpu).unwrap().predict(pixels).unwrap();
    let features = Vec::from_iter(predictions.iter().flat_map(|prediction| &prediction.features));
    let [mean, mean_square] = [1, 2].map(|power| {
        let sum: f64 = features.iter().map(|&&value| f64::from(value).powi(power)).sum();
        sum / features.len() as f64
    });
    assert!(mean.abs() < 1e-4, "{mean}");
    assert!((mean_square - 1.0).abs() < 1e-3, "{mean_square}");
}

#[test]
fn tiny_datasets_of_uniform_images_in_unusual_shapes_are_learned() {
    for (image_count, batch_size, shape) in [
        (2, 128, Shape::new(9, 31, 3)),
        (5, 1, Shape::new(2, 2, 1)),
        (21, 20, Shape::new(13, 4, 3)),
    ] {
        let recipe = create_small_recipe(Overrides {
            batch_size: Some(batch_size),
            epochs: Some(120.0),
            ..Overrides::default()
        });
        let labels = Vec::from_iter((0..image_count).map(|index| index % 2));
        // Class 0 is black, and class 1 has this brightness.
        for brightness in [0, 200] {
            let create_image = |&label: &u32| vec![brightness * label as u8; shape.value_count()];
            let pixels = labels.iter().flat_map(create_image).collect();
            let classes = vec!["a".into(), "b".into()];
            let data = Dataset::from_pixels("uniform", classes, shape, pixels, &labels).unwrap();
            let model = train_on_cpu(&recipe, &data, &Options::default()).unwrap().model;
            let mut predictor = Predictor::new(&model, &create_cpu(2)).unwrap();
            for label in [0, 1] {
                let probabilities =
                    &predictor.predict(create_image(&label)).unwrap()[0].probabilities;
                assert!((probabilities.iter().sum::<f32>() - 1.0).abs() < 1e-5);
                // With identical images in both classes, only the class prior can be learned.
                let class_size = labels.iter().filter(|&&other| other == label).count();
                let prior = class_size as f32 / image_count as f32;
                let expected_range =
                    if brightness == 0 { prior - 0.05..=prior + 0.05 } else { 0.65..=1.0 };
                assert!(
                    expected_range.contains(&probabilities[label as usize]),
                    "shape {shape}, brightness {brightness}, label {label}: {probabilities:?}"
                );
            }
        }
    }
}

#[test]
fn divergence_stops_training() {
    let data = load_fashion_subset(200);
    for name in ["sgd", "adam", "muon"] {
        let overrides =
            Overrides { optimizer: name.parse().ok(), lr: Some(1e30), ..Overrides::default() };
        let recipe = create_small_recipe(overrides);
        let error = train_on_cpu(&recipe, &data, &Options::default()).unwrap_err();
        assert!(matches!(error, Error::Diverged { stage: 1, .. }), "{name}: {error}");
    }
}

#[test]
fn divergence_in_the_last_step_is_detected() {
    let text = "[solver]\ntype = 'gradient'\nepochs = 1\noptimizer = { type = 'adam', lr = 1e15 }\n\
        [[units]]\nwidth = 4\nlayers = [{ type = 'repeat', times = 3, layers = [{ type = 'conv', size = 3 }] }]";
    let recipe = Recipe::parse("diverging", text).unwrap();
    let data = remove_test_split(load_fashion_subset(20));
    let error = train_on_cpu(&recipe, &data, &Options::default()).unwrap_err();
    assert!(matches!(error, Error::Diverged { stage: 1, epoch: 1 }), "{error}");
}

#[test]
fn progress_increases_monotonically_to_one() {
    let recipe = create_small_recipe(Overrides::default());
    let (_, fractions) = collect_progress(&recipe, &load_fashion_subset(300), &Options::default());
    assert!(fractions.is_sorted(), "{fractions:?}");
    assert!(fractions[0] < 0.1 && fractions.last() == Some(&1.0), "{fractions:?}");
}

#[test]
fn cancellation_stops_training_within_the_first_epoch() {
    let recipe = create_small_recipe(Overrides::default());
    let options = Options::default();
    let result = train(&recipe, &load_fashion_subset(300), &create_cpu(2), &options, |event| {
        assert!(!matches!(event, Event::EpochEnded { .. }));
        options.cancel.cancel();
        Ok(())
    });
    assert!(matches!(result, Err(Error::Cancelled)));
}

#[test]
fn built_in_recipes_round_trip_and_have_the_depth_in_their_name() {
    let data = remove_test_split(load_fashion_subset(20));
    for (name, _) in BUILT_IN {
        let mut recipe = Recipe::find(name).unwrap();
        assert_eq!(Recipe::parse(name, &recipe.to_toml()).unwrap(), recipe);
        let Ok(expected_depth) = name.rsplit('-').next().unwrap().parse::<usize>() else {
            continue;
        };
        recipe.apply(&Overrides { epochs: Some(1.0), ..Overrides::default() }).unwrap();
        let model = train_on_cpu(&recipe, &data, &Options::default()).unwrap().model;
        let nodes = model.graphs().flat_map(Graph::nodes);
        let depth = nodes
            .filter(|node| matches!(node.layer, Layer::Conv { .. } | Layer::Dense { .. }))
            .count();
        assert_eq!(depth, expected_depth, "{name}");
    }
}

#[test]
fn closed_form_kernels_stay_frozen_while_the_rest_of_their_stage_trains() {
    let clusters = "kernels = { type = 'clusters', whitening = 0.1, rounds = 2, threshold = 0 }";
    let first_layer = format!("width = 8\nlayers = [{{ type = 'conv', size = 2, {clusters} }},");
    let text = SMALL_RECIPE.replace("width = 8\nlayers = [", &first_layer);
    let data = load_fashion_subset(100);
    // Returns the weights of each convolution in the first unit.
    let train_first_unit = |text: &str, epochs, end_to_end| {
        let mut recipe = Recipe::parse("whitening", text)?;
        recipe.apply(&Overrides { epochs: Some(epochs), ..Overrides::default() })?;
        let model =
            train_on_cpu(&recipe, &data, &Options { end_to_end, ..Options::default() })?.model;
        let nodes = model.units()[0].graph.nodes().iter();
        let convolutions = nodes.filter(|node| matches!(node.layer, Layer::Conv { .. }));
        Ok::<_, Error>(Vec::from_iter(convolutions.map(|node| node.weights.clone())))
    };
    for end_to_end in [false, true] {
        let [initial, trained] =
            [0.0, 1.0].map(|epochs| train_first_unit(&text, epochs, end_to_end).unwrap());
        assert!(initial[0] == trained[0] && initial[1] != trained[1]);
        // Randomly initialized weights are all below 1 in magnitude.
        assert!(initial[0][0].iter().any(|weight| weight.abs() > 1.0));
    }
    let kernels_in_both_units = text.replace("groups = 2", "kernels = { type = 'random' }");
    assert!(train_first_unit(&kernels_in_both_units, 1.0, false).is_ok());
    let message = train_first_unit(&kernels_in_both_units, 1.0, true).unwrap_err().to_string();
    assert!(
        message.contains("unit 2: with the gradient solver, only the first layer"),
        "{message}"
    );
}

#[test]
fn identity_initialization_preserves_the_accuracy_of_the_previous_head() {
    let block = "{ type = 'conv', size = 3, channels = 8 }, { type = 'relu' }";
    let text = format!(
        "solver = {{ type = 'gradient', epochs = 5, batch_size = 20, optimizer = {{ type = 'adam', lr = 0.01 }} }}\n\
        head = [{{ type = 'max-pool', size = 4 }}]\n\
        [[units]]\nlayers = [{block}]\n\
        [[units]]\nlayers = [{block}, {block}]\n\
        solver = {{ type = 'gradient', epochs = 0, init = 'identity', warm_start = true }}"
    );
    let recipe = Recipe::parse("identity", &text).unwrap();
    let stages =
        train_on_cpu(&recipe, &load_fashion_subset(200), &Options::default()).unwrap().stages;
    let [first, second] = [0, 1].map(|index| stages[index].test_accuracy.unwrap());
    assert!(first > 0.5 && (first - second).abs() < 0.02, "{first}, {second}");
}

#[test]
fn invalid_recipe_is_rejected_with_its_cause_before_training() {
    let cases = [
        ("size = 3", "sise = 3", "unknown field `sise`, expected one of `size`"),
        ("\"gelu\" }", "\"gelu\", rate = 1 }", "unknown field `rate`"),
        ("\"gelu\"", "\"swish\"", "unknown variant `swish`"),
        ("epochs = 2", "epoch = 2", "unknown field `epoch`"),
        ("epochs = 2", "epochs = = 2", "line 9"),
        ("epochs = 2", "epochs = -0.5", "epochs must be from 0"),
        ("epochs = 2", "epochs = nan", "epochs must be from 0"),
        ("batch_size = 20", "batch_size = 0", "batch_size must be from 1"),
        ("\"muon\"", "\"muon\", lr = nan", "lr must be above 0"),
        ("shift = 0.05", "shift = 4", "shift must be from 0 to 0.5"),
        ("rate = 0.1", "rate = 1.0", "head 1: dropout 1: the rate"),
        ("width = 8", "width = 0", "unit 1: conv 3×3: channels must be from 1"),
        ("width = 8", "width = 9000000000000000000", "channels must be from 1"),
        ("width = 8", "width = 60000", "weights"),
        ("width = 10", "width = 9", "unit 2: conv 5×5/2 in 2 groups: 2 groups must divide"),
        ("stride = 2", "stride = 0", "its stride from 1"),
        ("size = 3", "size = 0", "size must be from 1"),
        ("size = 3", "size = 9000000000000000000", "size must be from 1"),
        ("size = 3", "size = 3, padding = 3", "padding must be smaller"),
        ("size = 3", "size = 3, padding = \"full\"", "\"same\", \"valid\""),
        (
            "\"max-pool\", size = 2",
            "\"max-pool\", size = 29",
            "28×28×8, is smaller than its window",
        ),
        ("shift = 0.05", "cutout = 0.8", "cutout must be from 0 to 0.75"),
        ("size = 3", "size = 3, kernels = { type = 'random' }", "only the first layer of a stage"),
        ("times = 2", "times = 9000000000000000000", "may have 2000 layers"),
    ];
    let data = load_fashion_subset(20);
    for (valid, invalid, expected_cause) in cases {
        let observer = |_: Event| panic!("training started with `{invalid}`");
        let result = Recipe::parse("custom.toml", &SMALL_RECIPE.replace(valid, invalid)).and_then(
            |recipe| train(&recipe, &data, &create_cpu(1), &Options::default(), observer),
        );
        let message = result.unwrap_err().to_string();
        assert!(
            message.starts_with("recipe custom.toml: ") && message.contains(expected_cause),
            "`{invalid}`: {message}"
        );
    }
}
