//! A temporary working directory with a dataset, and helpers that run the command in it.

use super::*;

/// Options for a short run. Every test directory contains `plain.toml`.
pub const SMALL_OPTIONS: &str = "--recipe plain.toml --widths 8,8,8 --epochs 4 -b 8";
pub const PLAIN_RECIPE: &str = include_str!("../../../../examples/plain-9.toml");

/// A least-squares recipe that cross-validates in a moment. Every test directory contains `ridge.toml`.
pub const RIDGE_OPTIONS: &str = "--recipe ridge.toml --folds 4";
const RIDGE_RECIPE: &str = "
    head = [{ type = 'global-average-pool' }]
    solver = { type = 'least-squares' }
    [[units]]
    width = 32
    layers = [{ type = 'conv', size = 3, kernels = { type = 'random', zero_mean = true } }, { type = 'relu' }]";

/// A working directory with `shapes/`: two classes of twenty striped images each.
pub struct TestDirectory(pub tempfile::TempDir);

pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl TestDirectory {
    pub fn new() -> Self {
        Self::with_classes(["across", "down"])
    }

    pub fn with_classes(classes: [&str; 2]) -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        fs::write(directory.path("plain.toml"), PLAIN_RECIPE).unwrap();
        fs::write(directory.path("ridge.toml"), RIDGE_RECIPE).unwrap();
        for (axis, class) in classes.into_iter().enumerate() {
            let class_directory = directory.path("shapes").join(class);
            fs::create_dir_all(&class_directory).unwrap();
            for index in 0..20 {
                let stripe = |x: u32, y: u32| {
                    let noise = (x + 20 * y + 240 * index).wrapping_mul(0x9E37_79B9) >> 27;
                    image::Rgb([
                        (([y, x][axis] + index) % 4 * 60 + noise) as u8,
                        10 * index as u8,
                        90,
                    ])
                };
                image::RgbImage::from_fn(20, 12, stripe)
                    .save(class_directory.join(format!("{index}.png")))
                    .unwrap();
            }
        }
        directory
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flcnn"));
        command.args(arguments.split(' ')).current_dir(&self.0).env_remove("FLCNN_ISA");
        command.env("FLCNN_CACHE", self.path("cache")).env("CUDA_VISIBLE_DEVICES", "");
        command.env("HF_HUB_CACHE", self.path("hub")).env("HF_HUB_OFFLINE", "1");
        command
    }

    pub fn run(&self, arguments: &str) -> CommandOutput {
        run_to_completion(&mut self.build_command(arguments))
    }

    /// Runs under `ulimit LIMIT`. A write past a file size limit fails as on a full disk.
    #[cfg(target_os = "linux")]
    pub fn run_with_ulimit(&self, limit: &str, arguments: &str) -> CommandOutput {
        let mut shell = Command::new("sh");
        let script = format!("trap '' XFSZ; ulimit {limit} && exec \"$0\" {arguments}");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_flcnn")]).current_dir(&self.0);
        run_to_completion(
            shell.env("FLCNN_CACHE", self.path("cache")).env("CUDA_VISIBLE_DEVICES", ""),
        )
    }

    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn run_ok(&self, arguments: &str) -> CommandOutput {
        let output = self.run(arguments);
        assert_eq!(output.code, 0, "{arguments}: {}", output.stderr);
        output
    }

    pub fn run_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run_ok(&format!("{arguments} --json")).stdout).unwrap()
    }

    /// Returns the JSON of each line that `predict` prints for `arguments`.
    pub fn predict(&self, arguments: &str) -> Vec<Value> {
        let output = self.run_ok(&format!("predict {arguments} --json")).stdout;
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Moves the images `down/0.png` and `down/1.png` to the other class.
    pub fn mislabel_two_images(&self) {
        for index in 0..2 {
            let [from, to] =
                [format!("shapes/down/{index}.png"), format!("shapes/across/wrong-{index}.png")];
            fs::rename(self.path(from), self.path(to)).unwrap();
        }
    }

    pub fn train(&self, options: &str) -> Value {
        self.run_json(&format!("train shapes {SMALL_OPTIONS} {options}"))
    }

    pub fn assert_fails(&self, arguments: &str, expected_parts: &[&str]) {
        let CommandOutput { code, stdout, stderr } = self.run(arguments);
        assert!(code == 1 && stdout.is_empty(), "{arguments}: exit {code}\n{stdout}{stderr}");
        let error = &stderr[stderr.find("error: ").unwrap()..];
        assert!(expected_parts.iter().all(|part| error.contains(part)), "{arguments}: {error}");
    }

    /// Writes `head.toml`, which fits heads on two units of a tiny ResNet.
    pub fn write_head_recipe(&self) {
        let backbone = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../flcnn/tests/fixtures/resnet-basic.safetensors"
        );
        let recipe = format!(
            "from = ['{backbone}']
            head = [{{ type = 'global-average-pool' }}]
            solver = {{ type = 'least-squares' }}
            units = [{{ also_after = [2] }}]"
        );
        fs::write(self.path("head.toml"), recipe).unwrap();
    }
}

impl CommandOutput {
    pub fn assert_success(self) -> Self {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self
    }

    pub fn assert_exit_and_stderr(&self, code: i32, expected: &str) {
        assert!(
            self.code == code && self.stderr.contains(expected),
            "{}: {}",
            self.code,
            self.stderr
        );
    }
}

pub fn run_to_completion(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    CommandOutput { code: output.status.code().unwrap(), stdout, stderr }
}
