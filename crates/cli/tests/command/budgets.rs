//! `--memory` in every command, and `--time`.

use super::auto::{assert_notes, create_photo_directory, install_small_convnext};
use super::*;

#[test]
fn an_exceeded_time_budget_is_reported_in_the_notes_and_on_the_terminal() {
    let workspace = TestDirectory::new();
    let expected = "the time budget of 0 s was exceeded";
    let output = workspace.run_ok(&format!("train shapes {SMALL_OPTIONS} --time 0s --json"));
    output.assert_exit_and_stderr(0, expected);
    assert_notes(&serde_json::from_str(&output.stdout).unwrap(), &[expected]);
    assert!(!workspace.train("--time 1h")["notes"].to_string().contains("exceeded"));
}

#[test]
fn a_time_budget_below_the_setup_of_a_backbone_selects_a_cheaper_network() {
    let workspace = create_photo_directory(5);
    install_small_convnext(&workspace);
    let result = workspace.run_json("train photos --time 3s --val-fraction 0.1");
    let expected = [
        "skipped the pretrained convnext-tiny: the time budget is too short",
        "least squares, at 32×32",
    ];
    assert_notes(&result, &expected);
}

#[test]
fn auto_narrows_least_squares_to_the_time_remaining_after_reading() {
    let workspace = TestDirectory::new();
    let options = flcnn::Options {
        time_budget: Some(std::time::Duration::from_secs(20)),
        start_time: std::time::Instant::now().checked_sub(std::time::Duration::from_secs(20)),
        ..Default::default()
    };
    let reading = flcnn::data::Reading {
        cache: Some(flcnn::data::Cache::new(workspace.path("cache"), u64::MAX)),
        ..Default::default()
    };
    let cpu = flcnn::Cpu::new(Some(2), flcnn::Precision::Auto).unwrap();
    let request = flcnn::Request { options, ..Default::default() };
    let prepared = request.prepare(workspace.path("shapes").as_path(), &cpu, &reading).unwrap();
    assert_eq!(Vec::from_iter(prepared.plan.recipe().widths()), [32, 32]);
}

#[cfg(not(target_os = "linux"))]
#[test]
fn peak_memory_is_within_the_budget() {
    eprintln!("skipped: the peak memory of a child process is read from Linux's /proc");
}

#[cfg(target_os = "linux")]
mod peak_memory {
    use super::*;

    /// Runs `arguments`, which must succeed, and returns its peak resident set size in bytes.
    fn measure_peak_bytes(workspace: &TestDirectory, arguments: &str) -> u64 {
        let stderr = fs::File::create(workspace.path("stderr")).unwrap();
        let mut child = workspace
            .build_command(arguments)
            .stdout(Stdio::null())
            .stderr(stderr)
            .spawn()
            .unwrap();
        let status_path = format!("/proc/{}/status", child.id());
        let mut peak_kibibytes = 0;
        while child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(&status_path).unwrap_or_default();
            if let Some(value) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
                peak_kibibytes = value.trim_end_matches("kB").trim().parse().unwrap();
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert!(child.wait().unwrap().success(), "{arguments}: {}", workspace.read_text("stderr"));
        assert!(peak_kibibytes > 0, "{arguments}: the peak was never read");
        1024 * peak_kibibytes
    }

    /// Asserts that `arguments` is refused under 20 MB, and then runs within the amount that the refusal
    /// reports.
    fn assert_reported_amount_suffices(workspace: &TestDirectory, arguments: &str) {
        let refusal = workspace.run(&format!("{arguments} --memory 20M"));
        refusal.assert_exit_and_stderr(1, "MB of memory");
        let (_, rest) = refusal.stderr.rsplit_once("this job needs ").unwrap();
        let megabytes: u64 = rest.split(' ').next().unwrap().parse().unwrap();
        let peak_bytes =
            measure_peak_bytes(workspace, &format!("{arguments} --memory {megabytes}M"));
        assert!(peak_bytes <= megabytes * 1_000_000, "{arguments}: {peak_bytes} of {megabytes} MB");
    }

    /// Writes a black PPM image of `side` × `side` pixels.
    fn write_black_image(path: &Path, side: usize) {
        let header = format!("P6 {side} {side} 255 ");
        fs::write(path, &header).unwrap();
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len((header.len() + 3 * side * side) as u64).unwrap();
    }

    #[test]
    fn auto_probes_stay_within_the_budget() {
        let workspace = create_photo_directory(5);
        // Reading these weights alone would exceed the budget.
        let weights_path = install_small_convnext(&workspace);
        fs::File::options().write(true).open(weights_path).unwrap().set_len(400_000_000).unwrap();
        assert_reported_amount_suffices(&workspace, "train photos --threads 2");
    }

    #[test]
    fn a_refusal_covers_the_largest_image_and_the_later_phases() {
        let workspace = TestDirectory::new();
        // Decoding the first takes less than training, and the second more.
        for (name, side) in [("across/large.ppm", 1500), ("down/huge.ppm", 4200)] {
            write_black_image(&workspace.path("shapes").join(name), side);
            for arguments in [format!("train shapes {SMALL_OPTIONS}"), "check shapes".into()] {
                fs::remove_dir_all(workspace.path("cache")).ok();
                assert_reported_amount_suffices(&workspace, &format!("{arguments} --threads 2"));
            }
        }
    }

    #[test]
    fn a_refusal_covers_images_that_the_larger_budget_holds_in_memory() {
        let workspace = TestDirectory::new();
        let recipe = "img_size = 512\nsolver = { type = 'gradient', epochs = 1, batch_size = 4 }\n\
            [[units]]\nwidth = 4\nlayers = [{ type = 'average-pool', size = 32 }]";
        fs::write(workspace.path("large.toml"), recipe).unwrap();
        assert_reported_amount_suffices(&workspace, "train shapes --recipe large.toml --threads 2");
    }

    #[test]
    fn eval_of_many_classes_takes_memory_in_proportion_to_its_output() {
        const CLASS_COUNT: usize = 2000;
        let workspace = TestDirectory::new();
        for class in 0..CLASS_COUNT {
            for (split, blue) in [("train", 0), ("test", 1)] {
                let directory = workspace.path(format!("many/{split}/c{class}"));
                fs::create_dir_all(&directory).unwrap();
                let pixel = [(class % 256) as u8, (class / 256) as u8, blue];
                fs::write(directory.join("0.ppm"), [b"P6 1 1 255 ", &pixel[..]].concat()).unwrap();
            }
        }
        let recipe = "solver = { type = 'gradient', epochs = 0 }\n\
            [[units]]\nwidth = 1\nlayers = [{ type = 'average-pool', size = 8 }]";
        fs::write(workspace.path("tiny.toml"), recipe).unwrap();
        workspace.run_ok("train many --recipe tiny.toml --val-fraction 0 -o run");
        // The matrix takes two bytes a cell as JSON, and 40 as a dense table with its JSON values.
        let peak_bytes = measure_peak_bytes(&workspace, "eval run many --json --threads 2");
        assert!(peak_bytes < 20 * CLASS_COUNT.pow(2) as u64, "{peak_bytes}");
    }

    #[test]
    fn eval_predict_and_update_stay_within_the_budget() {
        let workspace = TestDirectory::new();
        workspace.run_ok(
            "train shapes --recipe least-squares --widths 64,256 --mirror off --keep-sums -o run",
        );
        for class in ["across", "down"] {
            write_black_image(&workspace.path(format!("shapes/{class}/huge.ppm")), 3000);
        }
        for arguments in [
            "eval run shapes",
            "predict run shapes --features features.npy",
            "update run shapes -o updated.safetensors",
        ] {
            fs::remove_dir_all(workspace.path("cache")).ok();
            assert_reported_amount_suffices(&workspace, &format!("{arguments} --threads 4"));
        }
    }
}
