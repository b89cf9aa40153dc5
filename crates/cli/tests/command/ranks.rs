//! Distributed training under Open MPI's `mpirun`, over loopback.

use std::io::{BufRead, BufReader};

use flcnn::Model;

use super::*;

/// Without batch norms, and with all images in each step, the rank count changes only the rounding.
const FULL_BATCH_RECIPE: &str = "head = [{ type = 'dense', channels = 12 }, { type = 'tanh' }, { type = 'dropout', rate = 0.2 }]
augment = { shift = 0.1, mirror = true }
solver = { type = 'gradient', epochs = 5, batch_size = 64, optimizer = { type = 'sgd', lr = 0.05 } }
[[units]]
layers = [{ type = 'conv', size = 3, channels = 8 }, { type = 'gelu' }, { type = 'average-pool', size = 2 }]";

/// Returns an `mpirun` that starts `command` once per (working directory, extra arguments) in `ranks`.
pub fn build_mpirun_command(command: &Command, ranks: &[(&str, &str)]) -> Command {
    let mut mpirun = Command::new("mpirun");
    mpirun.args("--allow-run-as-root --oversubscribe --bind-to none".split(' '));
    let settings = [("pml", "ob1"), ("btl", "self,tcp"), ("btl_tcp_if_include", "lo")];
    let latency_settings = [("mpi_yield_when_idle", "1"), ("odls_base_sigkill_timeout", "0")];
    for (name, value) in settings.into_iter().chain(latency_settings) {
        mpirun.args(["--mca", name, value]);
    }
    let root = command.get_current_dir().unwrap();
    for (rank, (working_directory, extra_arguments)) in ranks.iter().enumerate() {
        mpirun
            .args((rank > 0).then_some(":"))
            .args(["-n", "1", "-wdir"])
            .arg(root.join(working_directory));
        mpirun
            .arg(command.get_program())
            .args(command.get_args())
            .args(extra_arguments.split_whitespace());
    }
    mpirun.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    mpirun
}

impl TestDirectory {
    fn run_on_ranks(&self, world_size: usize, arguments: &str) -> CommandOutput {
        run_to_completion(&mut build_mpirun_command(
            &self.build_command(arguments),
            &vec![("", ""); world_size],
        ))
    }

    /// Adds a third class with one image, which only one rank holds.
    fn with_a_rare_class() -> Self {
        let directory = Self::new();
        fs::create_dir(directory.path("shapes/rare")).unwrap();
        let image = image::RgbImage::from_fn(20, 12, |x, y| image::Rgb([(x * y) as u8; 3]));
        image.save(directory.path("shapes/rare/0.png")).unwrap();
        directory
    }

    /// Returns the maximum weight difference of two runs, relative to the largest weight.
    pub fn measure_weight_error(&self, runs: [&str; 2]) -> f32 {
        let [a, b] = runs.map(|run| {
            let model = Model::load(self.path(run)).unwrap();
            let units = model.units().iter().map(|unit| &unit.graph);
            let graphs = units.chain(model.heads().iter().map(|head| &head.graph));
            Vec::from_iter(
                graphs.flat_map(|graph| graph.nodes()).flat_map(|node| node.weights.concat()),
            )
        });
        assert_eq!(a.len(), b.len());
        let get_max_magnitude =
            |values: Vec<f32>| values.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap();
        get_max_magnitude(a.iter().zip(b).map(|(a, b)| a - b).collect()) / get_max_magnitude(a)
    }
}

#[test]
fn gradient_training_on_uneven_shards_matches_one_rank() {
    let directory = TestDirectory::with_a_rare_class();
    fs::write(directory.path("custom.toml"), FULL_BATCH_RECIPE).unwrap();
    let arguments = "train shapes --recipe custom.toml --precision f32 --json -o";
    let one = directory.run_ok(&format!("{arguments} one"));
    let three = directory.run_on_ranks(3, &format!("{arguments} three")).assert_success();
    assert!(directory.measure_weight_error(["one", "three"]) < 1e-4);
    let [single, distributed] =
        [&one, &three].map(|output| serde_json::from_str::<Value>(&output.stdout).unwrap());
    assert_eq!(single["val"], distributed["val"]);
    let get_loss = |result: &Value| result["units"][0]["epochs"][4]["loss"].as_f64().unwrap();
    assert!((get_loss(&single) - get_loss(&distributed)).abs() < 1e-4);
    assert_eq!(one.stderr.lines().count(), three.stderr.lines().count(), "{}", three.stderr);
    assert_eq!(directory.read_bytes("one/split.csv"), directory.read_bytes("three/split.csv"));

    let entries = directory.path("cache/decoded").read_dir().unwrap();
    let pixels =
        entries.map(|entry| entry.unwrap().path().join("pixels").metadata().unwrap().len());
    let mut image_counts = Vec::from_iter(pixels.map(|bytes| bytes / (20 * 12 * 3)));
    image_counts.sort_unstable();
    assert_eq!(image_counts, [13, 14, 14, 41]);
}

#[test]
fn least_squares_on_two_ranks_matches_one_rank() {
    let directory = TestDirectory::with_a_rare_class();
    for (name, form) in [
        ("primal", "form = 'primal'"),
        ("dual", "form = 'dual'"),
        ("blocks", "form = 'blocks', passes = 40"),
        ("kept", "keep_sums = true"),
    ] {
        let recipe = format!(
            "augment = {{ shift = 0.1, mirror = true }}
            solver = {{ type = 'least-squares', copies = 2, penalty = 1, {form} }}
            [[units]]
            layers = [{{ type = 'conv', size = 3, channels = 4, kernels = {{ type = 'random' }} }}, {{ type = 'batch-norm' }}, {{ type = 'relu' }}]"
        );
        fs::write(directory.path("custom.toml"), recipe).unwrap();
        let [one, two] = ["one", "two"].map(|ranks| format!("{name}-{ranks}"));
        let arguments = "train shapes --recipe custom.toml --precision f32 --verbose -o";
        directory.run_ok(&format!("{arguments} {one}"));
        let output = directory.run_on_ranks(2, &format!("{arguments} {two}")).assert_success();
        assert!(output.stderr.contains(&name.replace("kept", "primal")), "{}", output.stderr);
        let weight_error = directory.measure_weight_error([&one, &two]);
        assert!(weight_error < 1e-3, "{name}: {weight_error}");
    }
}

#[test]
fn least_squares_on_two_ranks_is_independent_of_the_checkpoint_interval() {
    let directory = TestDirectory::new();
    let recipe = "solver = { type = 'least-squares', copies = 2 }
        augment = { mirror = true }
        [[units]]
        layers = [{ type = 'average-pool', size = 4 }]";
    fs::write(directory.path("custom.toml"), recipe).unwrap();
    for interval in ["0s", "1h"] {
        let data = runs::get_sample_path();
        directory
            .run_on_ranks(
                2,
                &format!(
                    "train {data} --recipe custom.toml --checkpoint-every {interval} -o {interval}"
                ),
            )
            .assert_success();
    }
    assert!(
        directory.read_bytes("0s/model.safetensors")
            == directory.read_bytes("1h/model.safetensors")
    );
}

#[test]
fn all_training_modes_work_when_a_rank_has_an_empty_batch() {
    let directory = TestDirectory::new();
    fs::write(directory.path("selection.toml"), runs::SELECTION_RECIPE).unwrap();
    fs::write(directory.path("mixed.toml"), runs::MIXED_RECIPE).unwrap();
    let option_sets = [
        "",
        " --recipe mixed.toml --time 60s",
        " --recipe selection.toml --grow --fine-tune 1 -b 1",
    ];
    for options in option_sets {
        let output =
            directory.run_on_ranks(2, &format!("train shapes --json{options}")).assert_success();
        let result: Value = serde_json::from_str(&output.stdout).unwrap();
        let evaluation =
            directory.run_json(&format!("eval {} shapes", result["run"].as_str().unwrap()));
        assert_eq!(
            (&result["val_accuracy"], &evaluation["accuracy"]),
            (&json!(1.0), &json!(1.0)),
            "{options}"
        );
    }
}

#[test]
fn ranks_that_disagree_or_fail_stop_with_one_message() {
    let directory = TestDirectory::new();
    let other = TestDirectory::new();
    fs::copy(other.path("shapes/down/1.png"), other.path("shapes/across/1.png")).unwrap();
    let arguments = "train shapes --epochs 1";
    let other_directory = other.path("");
    let plain = "--recipe plain.toml";
    for (second, expected) in [
        (("", "--recipe flcnn-9"), "differ in their recipe"),
        (("", "--recipe plain.toml --seed 1"), "differ in their options"),
        ((other_directory.to_str().unwrap(), plain), "differ in their data"),
        (("shapes", plain), "plain.toml"),
    ] {
        let output = run_to_completion(&mut build_mpirun_command(
            &directory.build_command(arguments),
            &[("", plain), second],
        ));
        assert!(
            output.code == 1 && output.stderr.contains(expected),
            "{expected}: {}",
            output.stderr
        );
        assert_eq!(output.stderr.matches("error: ").count(), 1, "{}", output.stderr);
    }
    assert!(!directory.path("runs").exists());
}

#[test]
fn killing_one_rank_stops_all_and_any_world_size_resumes() {
    let directory = TestDirectory::new();
    let other = TestDirectory::new();
    let other_directory = other.path("");
    let ranks = [("", ""), (other_directory.to_str().unwrap(), "")];
    let start = "train shapes --recipe plain.toml --widths 8,8,8 --epochs 12 -b 8 --checkpoint-every 5ms -o";
    run_to_completion(&mut build_mpirun_command(
        &directory.build_command(&format!("{start} expected")),
        &ranks,
    ))
    .assert_success();
    for (run, world_size) in [("same", 2), ("more", 3), ("fewer", 1)] {
        let mut mpirun =
            build_mpirun_command(&directory.build_command(&format!("{start} {run}")), &ranks);
        let mut child = mpirun.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("stage 2/3, epoch 2")));
        let killed =
            Command::new("pkill").args(["-9", "-n", "-P", &child.id().to_string()]).status();
        assert!(killed.unwrap().success() && !child.wait().unwrap().success());
        let arguments = format!("train shapes --resume {run}");
        let output = run_to_completion(&mut build_mpirun_command(
            &directory.build_command(&arguments),
            &[ranks[0], ranks[1], ranks[1]][..world_size],
        ))
        .assert_success();
        assert!(
            !output.stderr.contains("stage 2/3, epoch 1:")
                && output.stderr.contains("stage 3/3 done"),
            "{}",
            output.stderr
        );
        assert_eq!(directory.run_json(&format!("eval {run} shapes"))["accuracy"], 1.0);
    }
    assert!(
        directory.read_bytes("same/model.safetensors")
            == directory.read_bytes("expected/model.safetensors")
    );
    assert_eq!(other.path("").read_dir().unwrap().count(), 3, "only the first rank writes");
}
