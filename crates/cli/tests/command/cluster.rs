//! Cgroups, shared file systems and launchers of a cluster, simulated by `cluster_shim.c`.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr};
use std::sync::LazyLock;
use std::time::SystemTime;

use super::*;

type Environment<'a> = &'a [(&'a str, &'a str)];

const NO_FLOCK: Environment = &[("SHIM_FLOCK", "unsupported")];
const OTHER_NODE: Environment = &[("SHIM_FLOCK", "remote"), ("SHIM_HOST_NAME", "other-node")];
const ENDLESS_TRAINING: &str =
    "train shapes --recipe plain.toml --widths 8,8,8 --epochs 100000 --threads 1 -o run";

static SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cluster_shim.so");
    // Renamed atomically, since a test runner may start several processes.
    let partial = library.with_extension(std::process::id().to_string());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/cluster_shim.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&partial);
    assert!(compiler.status().expect("these tests need a C compiler").success());
    fs::rename(partial, &library).unwrap();
    library
});

fn build_shim_command(
    directory: &TestDirectory,
    arguments: &str,
    environment: Environment,
) -> Command {
    let mut command = directory.build_command(arguments);
    command.env("LD_PRELOAD", &*SHIM).envs(environment.iter().copied());
    command
}

/// A background process, which is killed on drop.
struct Training {
    child: Child,
    stderr: Lines<BufReader<ChildStderr>>,
}

impl Training {
    fn spawn(directory: &TestDirectory, arguments: &str, environment: Environment) -> Self {
        let mut command = build_shim_command(directory, arguments, environment);
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Asserts that the next line that reports an epoch or an error contains `expected`.
    #[track_caller]
    fn assert_next_report(&mut self, expected: &str) {
        let mut lines = self.stderr.by_ref().map(Result::unwrap);
        let line =
            lines.find(|line| line.contains(", epoch ") || line.contains("error: ")).unwrap();
        assert!(line.contains(expected), "{line}");
    }
}

impl Drop for Training {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn list_directory(path: PathBuf) -> Vec<PathBuf> {
    path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn default_memory_budget_follows_the_cgroup_of_the_process() {
    let v2 = ("0::/job/step", "cgroup2 cgroup2 rw", ["memory.max", "memory.current"]);
    let v1_files = ["memory.limit_in_bytes", "memory.usage_in_bytes"];
    let v1 = ("4:memory:/job/step\n0::/", "cgroup cgroup rw,memory", v1_files);
    let v1_unlimited = "9223372036854771712";
    // The limits are those of the root, the job and the step.
    for ((membership, file_system, [limit_file, usage_file]), limits, expected_budget) in [
        (v2, ["max", "max", "8000000"], Some(" 4 MB")),
        (v2, ["max", "6000000", "8000000"], Some(" 3 MB")),
        (v1, [v1_unlimited, "8000000", v1_unlimited], Some(" 4 MB")),
        (v2, ["max", "max", "max"], None),
    ] {
        let directory = TestDirectory::new();
        let root = directory.path("cgroups");
        for (cgroup, limit) in ["", "job", "job/step"].into_iter().zip(limits) {
            let cgroup = root.join(cgroup);
            fs::create_dir_all(&cgroup).unwrap();
            fs::write(cgroup.join(limit_file), limit).unwrap();
            fs::write(cgroup.join(usage_file), "0").unwrap();
            fs::write(cgroup.join("memory.stat"), "anon 0\ntotal_rss 0\n").unwrap();
        }
        let mount = format!("40 36 0:36 / {} rw - {file_system}\n", root.display());
        fs::write(directory.path("mountinfo"), mount).unwrap();
        fs::write(directory.path("cgroup"), membership).unwrap();
        let arguments = "train shapes --recipe least-squares --widths 32,32";
        let output = run_to_completion(&mut build_shim_command(
            &directory,
            arguments,
            &[("SHIM_PROC", ".")],
        ));
        match expected_budget {
            Some(budget) => output.assert_exit_and_stderr(1, budget),
            None => drop(output.assert_success()),
        }
    }
}

#[test]
fn training_and_eviction_work_without_flock() {
    let directory = TestDirectory::new();
    let arguments = format!("train shapes {SMALL_OPTIONS} -o run");
    run_to_completion(&mut build_shim_command(&directory, &arguments, NO_FLOCK)).assert_success();
    assert_eq!(list_directory(directory.path("cache/decoded")).len(), 1);
    let mut resume = build_shim_command(&directory, "train --resume run", NO_FLOCK);
    run_to_completion(resume.env("FLCNN_CACHE_LIMIT", "0")).assert_success();
    assert!(list_directory(directory.path("cache/decoded")).is_empty());
}

#[test]
fn entry_that_is_being_filled_is_evicted_only_after_its_process_exits() {
    let directory = TestDirectory::new();
    let other_data = TestDirectory::new();
    let other_path = other_data.path("shapes");
    let arguments = format!("train {} {SMALL_OPTIONS} --threads 1", other_path.display());
    let evict_entries = |environment| {
        let mut command = build_shim_command(&directory, &arguments, environment);
        run_to_completion(command.env("FLCNN_CACHE_LIMIT", "0")).assert_success();
        list_directory(directory.path("cache/decoded"))
    };
    let mut training = Training::spawn(&directory, ENDLESS_TRAINING, &[]);
    training.assert_next_report("epoch");
    let entries = list_directory(directory.path("cache/decoded"));
    // An entry has no index while it is being filled.
    fs::remove_file(entries[0].join("index")).unwrap();
    for environment in [OTHER_NODE, NO_FLOCK, &[]] {
        assert_eq!(evict_entries(environment), entries, "{environment:?}");
        assert!(entries[0].join("pixels").exists());
    }
    drop(training);
    assert!(evict_entries(&[]).is_empty());
}

#[test]
fn run_has_one_writer_without_flock_and_across_nodes() {
    for (writer_environment, second_environment) in [(NO_FLOCK, NO_FLOCK), (&[], OTHER_NODE)] {
        let directory = TestDirectory::new();
        let resume = || Training::spawn(&directory, "train --resume run", second_environment);
        let mut writer = Training::spawn(&directory, ENDLESS_TRAINING, writer_environment);
        writer.assert_next_report("epoch");
        resume().assert_next_report("another process is writing this run");

        drop(writer);
        let lease = fs::File::open(&list_directory(directory.path("run/state/leases"))[0]).unwrap();
        lease.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        resume().assert_next_report("epoch");
    }
}

#[test]
fn writer_stops_when_its_lease_is_revoked() {
    let directory = TestDirectory::new();
    let mut writer = Training::spawn(&directory, ENDLESS_TRAINING, NO_FLOCK);
    writer.assert_next_report("epoch");
    fs::remove_file(&list_directory(directory.path("run/state/leases"))[0]).unwrap();
    let mut lines = writer.stderr.by_ref().map(Result::unwrap).take(2000);
    assert!(lines.any(|line| line.contains("another process has resumed it")));
}

#[test]
fn pals_ranks_without_mpi_connection_are_an_error() {
    let directory = TestDirectory::new();
    let arguments = format!("train shapes {SMALL_OPTIONS}");
    for (rank, local_size) in [("0", "4"), ("3", "1")] {
        let mut command = directory.build_command(&arguments);
        command.env("PALS_RANKID", rank).env("PALS_LOCAL_SIZE", local_size);
        // Slurm's step count is 1 in an interactive shell.
        run_to_completion(command.env("SLURM_STEP_NUM_TASKS", "1"))
            .assert_exit_and_stderr(1, "at least 4 processes");
    }
    assert!(!directory.path("runs").exists());
    run_to_completion(
        directory.build_command(&arguments).env("PALS_RANKID", "0").env("PALS_LOCAL_SIZE", "1"),
    )
    .assert_success();
}

/// Starts two ranks under `mpirun`, each as `env ENV_ARGUMENTS flcnn train`.
#[cfg(feature = "mpi")]
fn train_on_two_ranks(directory: &TestDirectory, env_arguments: &[&str]) -> CommandOutput {
    let training = directory.build_command(&format!("train shapes {SMALL_OPTIONS} -o run"));
    let mut command = Command::new("env");
    command.args(env_arguments).arg(training.get_program()).args(training.get_args());
    command.envs(training.get_envs().filter_map(|(name, value)| Some((name, value?))));
    run_to_completion(&mut ranks::build_mpirun_command(
        command.current_dir(directory.path("")),
        &[("", ""); 2],
    ))
}

#[cfg(feature = "mpi")]
#[test]
fn pals_ranks_take_the_world_size_from_mpi() {
    let directory = TestDirectory::new();
    let pals = ["-u", "OMPI_COMM_WORLD_SIZE", "PALS_RANKID=0", "PALS_LOCAL_SIZE=1"];
    train_on_two_ranks(&directory, &pals).assert_success();
    assert_eq!(list_directory(directory.path("cache/decoded")).len(), 2, "one shard per rank");
}

#[cfg(feature = "mpi")]
#[test]
fn mpi_without_thread_support_is_refused() {
    let directory = TestDirectory::new();
    let preload = format!("LD_PRELOAD={}", SHIM.display());
    train_on_two_ranks(&directory, &[&preload, "SHIM_MPI_THREAD_SINGLE=1"])
        .assert_exit_and_stderr(1, "requires MPI_THREAD_FUNNELED");
    assert!(!directory.path("run").exists());
}
