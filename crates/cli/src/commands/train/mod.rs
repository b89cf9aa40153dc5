//! `flcnn train` and `flcnn demo`: start or resume a run.

mod arguments;
mod output_directory;
mod peak_memory;
mod progress;
mod summary;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use flcnn::recipe::Mirror;
use flcnn::run::{OutputDirectory, RemainingStages, RunConfig};
use flcnn::session::{
    ComputeOptions, SelectedDevice, Session, TrainOptions, list_result_notes, prepare_training,
};
use flcnn::{Dataset, Error, Overrides, Prepared, Ranks, Run};

use crate::compute::{cancel_on_interrupt, report_device, start_session};
use crate::output::{print_dataset_summary, print_message, print_note, quote_path};
use crate::progress_bar::{read_dataset, with_reading_progress};
pub use arguments::{DemoCommand, TrainCommand};
use output_directory::{
    DEFAULT_RUNS_DIRECTORY, select_runs_directory, validate_outside_table_data,
};
use progress::TrainingProgressBar;

/// The session and the device of one invocation of `train` or `demo`.
struct Invocation {
    session: Session,
    device: SelectedDevice,
    style: OutputStyle,
}

#[derive(Clone, Copy)]
struct OutputStyle {
    json: bool,
    verbose: bool,
}

impl TrainCommand {
    pub fn run(self, ranks: &Ranks, json: bool) -> Result<()> {
        let Self { data: data_path, resume, recipe_args, run_args, verbose, label_args, compute } =
            self;
        let style = OutputStyle { json, verbose };
        ranks.require_same("their command", ("train", resume.is_some()))?;
        if let Some(run_directory) = resume {
            return resume_run(&run_directory, data_path, compute.to_options(), ranks, style);
        }
        let data_path = data_path.expect("clap requires DATA without --resume");
        let mut invocation =
            Invocation::start(compute.to_options(), run_args.memory, ranks, style)?;
        invocation.session.label_options = label_args.to_options();
        let Invocation { session, device, .. } = &invocation;
        let request = session.build_request(recipe_args.apply_to(run_args.to_options()))?;

        let output = run_args.output.as_deref();
        let runs_directory = select_runs_directory(&data_path, output)?;
        // Only the root rank accesses the run directory.
        let root_output = output.filter(|_| ranks.is_root());
        if let Some(path) = root_output {
            OutputDirectory::Exact(path).validate()?;
        }
        let prepared = with_reading_progress(session, |reading| {
            prepare_training(&request, data_path.as_path(), &**device, reading)
        })?;
        if let Some(path) = root_output {
            validate_outside_table_data(path, &data_path, &prepared.data)?;
        }
        // A path that does not exist is the name of a downloadable dataset.
        let data_path =
            if data_path.exists() { std::path::absolute(data_path)? } else { data_path };
        let config = RunConfig {
            data_path: Some(data_path),
            is_val_held_out: prepared.is_val_held_out,
            ..session.create_run_config(&request, device, run_args.checkpoint_every)
        };
        invocation.train_new_run(prepared, config, output, &runs_directory)
    }
}

impl DemoCommand {
    pub fn run(self, ranks: &Ranks, json: bool) -> Result<()> {
        let Self { run_args, compute } = self;
        ranks.require_same("their command", "demo")?;
        let invocation = Invocation::start(
            compute.to_options(),
            run_args.memory,
            ranks,
            OutputStyle { json, verbose: false },
        )?;
        let Invocation { session, device, .. } = &invocation;
        let overrides = Overrides {
            epochs: Some(2.0),
            widths: Some(vec![16, 32, 64]),
            mirror: Some(Mirror::Off),
            ..Overrides::default()
        };
        let options = TrainOptions { overrides, val_fraction: Some(0.0), ..run_args.to_options() };
        let request = session.build_request(options)?;
        let prepared = with_reading_progress(session, |reading| {
            prepare_training(&request, &Dataset::fashion_sample(), &**device, reading)
        })?;
        let config = session.create_run_config(&request, device, run_args.checkpoint_every);
        let runs_directory = Path::new(DEFAULT_RUNS_DIRECTORY);
        invocation.train_new_run(prepared, config, run_args.output.as_deref(), runs_directory)
    }
}

/// Resumes the run in `run_directory`. `data_path` replaces the path that the run recorded.
fn resume_run(
    run_directory: &Path,
    data_path: Option<PathBuf>,
    compute: ComputeOptions,
    ranks: &Ranks,
    style: OutputStyle,
) -> Result<()> {
    let run = Run::open(run_directory, ranks)?;
    let config = run.config();
    let compute = compute.inherit_from_run(config, ranks.world_size());
    let mut invocation = Invocation::start(compute, config.options.memory_budget, ranks, style)?;
    invocation.session.label_options = config.label_options.clone();
    let Invocation { session, device, .. } = &invocation;
    let mut data = match data_path.as_ref().or(config.data_path.as_ref()) {
        Some(path) => read_dataset(session, path, &run.sizing())?,
        None => Dataset::fashion_sample().into_sharded(ranks)?,
    };
    let stages =
        with_reading_progress(session, |reading| run.restore(&mut data, &**device, reading))?;
    print_dataset_summary(&data);
    if device.name() != config.device_name || ranks.world_size() != config.world_size {
        print_note(format_args!(
            "the run was started on {}, so floating-point rounding will differ",
            describe_hardware(&config.device_name, config.world_size)
        ));
    }
    invocation.train_stages(run, stages, &data, "resuming")
}

impl Invocation {
    fn start(
        compute: ComputeOptions,
        memory_budget: Option<usize>,
        ranks: &Ranks,
        style: OutputStyle,
    ) -> Result<Self> {
        let session = start_session(compute, memory_budget, ranks)?;
        cancel_on_interrupt(&session)?;
        let device = report_device(session.select_training_device())?;
        Ok(Self { session, device, style })
    }

    /// Trains into `output`, or else into a new directory under `runs_directory`. The directory is
    /// created after planning, so an invalid recipe leaves no files.
    fn train_new_run(
        &self,
        Prepared { plan, data, .. }: Prepared,
        config: RunConfig,
        output: Option<&Path>,
        runs_directory: &Path,
    ) -> Result<()> {
        print_dataset_summary(&data);
        let numbered = OutputDirectory::Numbered { parent: runs_directory, name: &data.name };
        let run =
            Run::create(output.map_or(numbered, OutputDirectory::Exact), config, &plan, &data)?;
        self.train_stages(run, plan.into(), &data, "training")
    }

    /// Trains `stages`, and prints the result. `action` is the first word of the start message.
    fn train_stages(
        &self,
        mut run: Run,
        stages: RemainingStages,
        data: &Dataset,
        action: &str,
    ) -> Result<()> {
        let Self { session, device, style } = self;
        let hardware = describe_hardware(&device.name(), session.ranks.world_size());
        print_message(format_args!(
            "{action} {} on {hardware} into {}",
            run.recipe_name(),
            run.path().display()
        ));
        // The stages that a resumed run has finished count against its time budget.
        let previous_seconds = run.finished_stages().iter().map(|stage| stage.seconds).sum();
        let mut progress_bar = TrainingProgressBar::new(style.verbose);
        let result = run.train(stages, data, &**device, &session.cancel, |event| {
            progress_bar.show_event(&event);
            Ok(())
        });
        drop(progress_bar);
        let trained = match result {
            Err(error @ (Error::Cancelled | Error::File { .. })) => Err(error).context(format!(
                "stopped (resume with `flcnn train --resume {}`)",
                quote_path(run.path())
            ))?,
            result => result?,
        };
        if !session.ranks.is_root() {
            return Ok(());
        }
        let elapsed = session.start_time.elapsed();
        let total_elapsed = elapsed + Duration::from_secs_f64(previous_seconds);
        let notes = list_result_notes(&trained, &run.config().options, total_elapsed);
        Ok(summary::print_summary(&trained, &notes, &run, data, elapsed, style.json)?)
    }
}

fn describe_hardware(device_name: &str, world_size: usize) -> String {
    if world_size > 1 { format!("{world_size} ranks of {device_name}") } else { device_name.into() }
}
