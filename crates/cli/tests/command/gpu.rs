//! The CUDA device, on a mock of NVIDIA's libraries that runs the real kernels on the host.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use flcnn::Model;

use super::*;

const LIBRARIES: [&str; 5] = ["cuda", "nvrtc", "cublas", "cudnn", "cudnn_graph"];

/// Covers residual and inception blocks, a strided convolution, pooling and dropout.
const BRANCHING_RECIPE: &str = "head = [{ type = 'dense', channels = 12 }, { type = 'relu' }, { type = 'dropout', rate = 0.2 }]
augment = { shift = 0.1, mirror = true }
solver = { type = 'gradient', epochs = 1, batch_size = 12, optimizer = { type = 'sgd', lr = 0.02 } }
[[units]]
width = 8
layers = [{ type = 'conv', size = 3, stride = 2 }, { type = 'batch-norm' }, { type = 'gelu' }, { type = 'residual' }]
[[units]]
width = 16
layers = [{ type = 'inception' }, { type = 'max-pool', size = 2 }]";

/// The path of the mock driver. Every GPU test blocks on this build, so it compiles in parallel.
static MOCK_DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let build_directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cuda/mock-driver");
    // `driver.cpp` has no hot loops, and compiles faster without optimization.
    let units = [("kernels", "-O2"), ("cudnn", "-O2"), ("cublas", "-O2"), ("driver", "-O0")];
    let object_paths = std::thread::scope(|scope| {
        units.map(|(name, optimization)| {
            let object_path = build_directory.path().join(format!("{name}.o"));
            let mut compiler = Command::new("c++");
            compiler.args("-std=c++17 -fno-exceptions -fno-strict-aliasing -fPIC -c".split(' '));
            compiler.arg(optimization).arg(source_directory.join(format!("{name}.cpp")));
            compiler.arg("-o").arg(&object_path);
            scope.spawn(move || run_compiler(&mut compiler));
            object_path
        })
    });
    let linked_path = build_directory.path().join("mock-driver.so");
    run_compiler(Command::new("c++").arg("-shared").args(object_paths).arg("-o").arg(&linked_path));
    // The rename is atomic, so a concurrent test process never loads a partial library.
    let library_path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mock-driver.so");
    fs::rename(linked_path, &library_path).unwrap();
    library_path
});

fn run_compiler(compiler: &mut Command) {
    assert!(compiler.status().expect("the GPU tests require a C++ compiler").success());
}

impl TestDirectory {
    /// Returns a command whose loader resolves each of `libraries` to the mock driver.
    fn build_mocked_command(&self, libraries: &[&str], arguments: &str) -> Command {
        let library_directory = self.path(libraries.concat());
        if fs::create_dir(&library_directory).is_ok() {
            for name in libraries {
                let suffixes: &[&str] = match *name {
                    "cudnn_graph" => &[".9"],
                    "nvrtc" => &[".12", ".13"],
                    _ => &[""],
                };
                for suffix in suffixes {
                    let link_path = library_directory.join(format!("lib{name}.so{suffix}"));
                    symlink(&*MOCK_DRIVER, link_path).unwrap();
                }
            }
        }
        let mut command = self.build_command(arguments);
        command.env("LD_LIBRARY_PATH", library_directory);
        command
    }

    /// Runs the command with all libraries mocked and with the environment `variables`.
    fn run_on_mock(&self, arguments: &str, variables: &[(&str, &str)]) -> CommandOutput {
        let mut command = self.build_mocked_command(&LIBRARIES, arguments);
        run_to_completion(command.envs(variables.iter().copied()))
    }

    fn read_unit_weights(&self, run: &str) -> Vec<f32> {
        let model = Model::load(self.path(run)).unwrap();
        let graphs = model.units().iter().map(|unit| &unit.graph);
        graphs.flat_map(|graph| graph.nodes()).flat_map(|node| node.weights.concat()).collect()
    }

    /// Asserts that the CPU and the GPU predict the same class for every image with the model of
    /// `run`, with probabilities that differ by at most `tolerance`.
    fn assert_predictions_match(&self, run: &str, precision: &str, tolerance: f32) {
        let [cpu_csv, gpu_csv] = ["cpu", "cuda"].map(|device| {
            let arguments =
                format!("predict {run} shapes --csv --device {device} --precision {precision}");
            self.run_on_mock(&arguments, &[]).assert_success().stdout
        });
        assert_eq!([cpu_csv.lines().count(), gpu_csv.lines().count()], [41, 41]);
        for (cpu_row, gpu_row) in cpu_csv.lines().zip(gpu_csv.lines()).skip(1) {
            let [cpu, gpu] = [cpu_row, gpu_row].map(|row| {
                let (path_and_class, probability) = row.rsplit_once(',').unwrap();
                (path_and_class, probability.parse::<f32>().unwrap())
            });
            let is_close = cpu.0 == gpu.0 && (cpu.1 - gpu.1).abs() <= tolerance;
            assert!(is_close, "{precision}: CPU {cpu_row}, GPU {gpu_row}");
        }
    }
}

#[test]
fn every_operation_matches_the_reference() {
    // With little free memory, buffers are reused, and images and design matrices stay on the host.
    for (precision, free_bytes) in [("auto", "8000000000"), ("f32", "1500000")] {
        let arguments = format!("devices --self-test --device cuda --precision {precision} --json");
        let output =
            TestDirectory::new().run_on_mock(&arguments, &[("MOCK_FREE_BYTES", free_bytes)]);
        let report: Value = serde_json::from_str(&output.assert_success().stdout).unwrap();
        let self_test = &report["self_test"];
        assert_eq!(self_test["devices"], json!(["cuda (mock)"]));
        assert_eq!(self_test["failures"], json!([]));
        assert!(self_test["passed"].as_u64().unwrap() > 400, "{self_test}");
    }
}

#[test]
fn trained_weights_match_the_cpu_and_do_not_depend_on_free_memory() {
    let directory = TestDirectory::new();
    fs::write(directory.path("branching.toml"), BRANCHING_RECIPE).unwrap();
    let format_arguments =
        |run| format!("train shapes --recipe branching.toml --precision f32 -o {run}");
    directory.run_ok(&format_arguments("cpu"));
    directory
        .run_on_mock(&format_arguments("gpu"), &[])
        .assert_exit_and_stderr(0, "on cuda (mock)");
    let output =
        directory.run_on_mock(&format_arguments("low-memory"), &[("MOCK_FREE_BYTES", "1000")]);
    output.assert_exit_and_stderr(0, "on cuda");
    let [cpu, gpu, low_memory] =
        ["cpu", "gpu", "low-memory"].map(|run| directory.read_unit_weights(run));
    assert_eq!(gpu, low_memory);
    assert_eq!(cpu.len(), gpu.len());
    assert!(cpu.iter().zip(gpu).all(|(cpu, gpu)| (cpu - gpu).abs() < 1e-3 * (1.0 + cpu.abs())));
}

#[test]
fn runs_resume_on_the_other_device_and_predicted_probabilities_match() {
    let directory = TestDirectory::new();
    fs::write(directory.path("mixed.toml"), super::runs::MIXED_RECIPE).unwrap();
    for [first_device, second_device] in [["cpu", "cuda"], ["cuda", "cpu"]] {
        let run = format!("{first_device}-to-{second_device}");
        let arguments =
            format!("train shapes --recipe mixed.toml --device {first_device} -o {run}");
        let mut command = directory.build_mocked_command(&LIBRARIES, &arguments);
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        while !directory.path(&run).join("model.safetensors").exists() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        let output =
            directory.run_on_mock(&format!("train --resume {run} --device {second_device}"), &[]);
        output.assert_exit_and_stderr(0, &format!("the run was started on {first_device}"));
        // The CSV has four decimals. With `auto`, the two devices round to different 16-bit
        // formats.
        directory.assert_predictions_match(&run, "f32", 3e-4);
        directory.assert_predictions_match(&run, "auto", 5e-2);
    }
}

#[test]
fn unusable_gpu_is_an_error_only_if_cuda_was_requested() {
    let directory = TestDirectory::new();
    let faults = [
        ("MOCK_DRIVER_VERSION", "11080", "the driver supports CUDA 11.8"),
        ("MOCK_CUDNN_VERSION", "8902", "cuDNN 8 was found"),
        ("MOCK_TOTAL_BYTES", "1000", "not enough memory on the GPU"),
        ("MOCK_CONVOLUTION_ERROR", "1", "the conformance check failed: convolution"),
    ];
    for (variable, value, cause) in faults {
        let train_on = |device| {
            let arguments = format!("train shapes {SMALL_OPTIONS} --device {device}");
            directory.run_on_mock(&arguments, &[(variable, value)])
        };
        train_on("cuda").assert_exit_and_stderr(1, cause);
        let output = train_on("auto");
        output.assert_exit_and_stderr(0, cause);
        output.assert_exit_and_stderr(0, " on cpu (");
    }
    let arguments = "train shapes --device cuda --img-size 256 -o large";
    let output = directory.run_on_mock(arguments, &[("MOCK_TOTAL_BYTES", "20000000")]);
    output.assert_exit_and_stderr(1, "lower the batch size");
}

#[test]
fn missing_library_is_named_and_is_found_under_cuda_home() {
    let directory = TestDirectory::new();
    for (name, title, major) in
        [("cublas", "cuBLAS", 13), ("cudnn", "cuDNN 9", 9), ("cudnn_graph", "cuDNN 9", 9)]
    {
        let other_libraries = Vec::from_iter(LIBRARIES.into_iter().filter(|other| *other != name));
        let mut command = directory.build_mocked_command(&other_libraries, "devices --device cuda");
        let output =
            run_to_completion(command.env("PATH", "").env("CUDA_HOME", directory.path(name)));
        if output.code != 1 {
            writeln!(std::io::stderr(), "skipped: this system has {title}").unwrap();
            continue;
        }
        output.assert_exit_and_stderr(1, &format!("{title} was not found (`pip install nvidia-"));
        // The loader identifies a loaded library by its soname.
        let soname = format!("lib{name}.so.{major}");
        let library_directory = directory.path(name).join("lib64");
        fs::create_dir_all(&library_directory).unwrap();
        let mut linker = Command::new("c++");
        linker.args(["-shared", "-Wl,--no-as-needed", &format!("-Wl,-soname,{soname}")]);
        run_compiler(linker.arg(&*MOCK_DRIVER).arg("-o").arg(library_directory.join(soname)));
        run_to_completion(&mut command).assert_success();
    }
}

/// A Volta GPU with the newest libraries that support it.
const VOLTA: [(&str, &str); 3] =
    [("MOCK_CAPABILITY", "70"), ("MOCK_CUDNN_VERSION", "91002"), ("MOCK_CUBLAS_MAJOR", "12")];

#[test]
fn gpus_before_turing_require_cuda_12_and_cudnn_below_9_11() {
    const INSTALL_COMMAND: &str = "`pip install \"nvidia-cudnn-cu12<9.11\" nvidia-cuda-nvrtc-cu12`";
    let directory = TestDirectory::new();
    directory.run_on_mock("devices --device cuda", &VOLTA).assert_success();
    for (variable, version, library) in
        [("MOCK_CUDNN_VERSION", "91100", "cuDNN 9.11"), ("MOCK_CUBLAS_MAJOR", "13", "cuBLAS 13")]
    {
        let variables = [&VOLTA[..], &[(variable, version)]].concat();
        let output = directory.run_on_mock("devices --device cuda", &variables);
        let cause = format!("{library} was found, which does not support compute capability 7.0");
        output.assert_exit_and_stderr(1, &cause);
        output.assert_exit_and_stderr(1, INSTALL_COMMAND);
    }
    directory.run_on_mock("devices --device cuda", &[("MOCK_CAPABILITY", "75")]).assert_success();
}

#[test]
fn nvrtc_12_is_selected_where_13_cannot_be_used() {
    let directory = TestDirectory::new();
    let mut command = directory.build_mocked_command(&LIBRARIES, "devices --device cuda");
    // Replaces NVRTC 13 with a library whose compilation fails with NVRTC_ERROR_INVALID_OPTION.
    let nvrtc_13_path = directory.path(LIBRARIES.concat()).join("libnvrtc.so.13");
    fs::remove_file(&nvrtc_13_path).unwrap();
    let source_path = directory.path("nvrtc.cpp");
    fs::write(&source_path, r#"extern "C" int nvrtcCompileProgram() { return 5; }"#).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-shared", "-fPIC", "-Wl,--no-as-needed"]).arg(source_path).arg(&*MOCK_DRIVER);
    run_compiler(compiler.arg("-o").arg(nvrtc_13_path));

    run_to_completion(&mut command).assert_exit_and_stderr(1, "nvrtcCompileProgram failed");
    run_to_completion(command.envs(VOLTA)).assert_success();
    command.env("MOCK_CAPABILITY", "90").env("MOCK_DRIVER_VERSION", "12080");
    run_to_completion(&mut command).assert_success();
}

#[test]
fn nvrtc_from_pip_is_found_and_compiles_every_kernel() {
    let mut python = Command::new("python3");
    python.args(["-c", "import importlib.metadata as m; m.version('nvidia-cuda-nvrtc')"]);
    if !python.output().is_ok_and(|output| output.status.success()) {
        return writeln!(std::io::stderr(), "skipped: pip install nvidia-cuda-nvrtc").unwrap();
    }
    let directory = TestDirectory::new();
    let libraries = ["cuda", "cublas", "cudnn", "cudnn_graph"];
    let mut command = directory.build_mocked_command(&libraries, "devices --device cuda");
    // Turing (7.5) has no bf16 instructions, Hopper (9.0) has them, and 7.7 does not exist.
    run_to_completion(command.env("MOCK_CAPABILITY", "75")).assert_success();
    run_to_completion(command.env("MOCK_CAPABILITY", "90")).assert_success();
    let output = run_to_completion(command.env("MOCK_CAPABILITY", "77"));
    output.assert_exit_and_stderr(1, "nvrtcCompileProgram failed");
}

#[cfg(feature = "mpi")]
#[test]
fn each_rank_selects_a_different_gpu_and_weights_match_the_cpu() {
    let directory = TestDirectory::new();
    fs::write(directory.path("branching.toml"), BRANCHING_RECIPE).unwrap();
    let format_arguments =
        |run| format!("train shapes --recipe branching.toml --precision f32 -o {run}");
    let run_on_two_ranks = |command: &Command| {
        run_to_completion(&mut ranks::build_mpirun_command(command, &[("", ""); 2]))
            .assert_success()
    };
    run_on_two_ranks(&directory.build_command(&format_arguments("cpu")));
    let mut command = directory.build_mocked_command(&LIBRARIES, &format_arguments("gpu"));
    let output = run_on_two_ranks(command.env("MOCK_GPU_COUNT", "2"));
    for expected in ["on 2 ranks of cuda", "selected GPU 0", "selected GPU 1"] {
        output.assert_exit_and_stderr(0, expected);
    }
    assert!(directory.measure_weight_error(["cpu", "gpu"]) < 1e-3);
}
