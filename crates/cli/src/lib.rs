//! The `flcnn` command. Flags become library calls; results go to standard output, and progress
//! and messages to standard error. It is a library so that the Python package can install it.

mod class_map;
mod commands;
mod compute;
mod error;
mod label_arguments;
mod output;
mod output_path;
mod progress_bar;
mod ranks;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};

use clap::{CommandFactory, Parser, Subcommand};
use commands::{check, devices, eval, export, predict, recipe, show, train, update};
use flcnn::escape::escape_controls;

/// Trains convolutional image classifiers unit by unit.
#[derive(Parser)]
#[command(name = "flcnn", bin_name = "flcnn", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train on a built-in sample of Fashion-MNIST, in seconds
    Demo(train::DemoCommand),
    /// Train a model on labelled images
    Train(Box<train::TrainCommand>),
    /// Evaluate a model on labelled images
    Eval(eval::EvalCommand),
    /// Classify image files
    Predict(predict::PredictCommand),
    /// Add images or classes to a least-squares head, without the original training images
    Update(update::UpdateCommand),
    /// Summarize a dataset, and report unreadable files, duplicates, leaks and label issues
    Check(check::CheckCommand),
    /// Export a model to ONNX, for other runtimes
    Export(export::ExportCommand),
    /// List the layers, sizes and training data of a model
    Show(show::ShowCommand),
    /// List the built-in recipes, or print one as TOML
    Recipe(recipe::RecipeCommand),
    /// List the compute devices, or test them
    Devices(devices::DevicesCommand),
    /// Print a shell completion script
    Completions {
        /// The target shell
        shell: clap_complete::Shell,
    },
}

/// Runs the command line `arguments`, which start with the program name, and returns the exit
/// status. Call it at most once per process: it installs process-wide handlers and a thread pool.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    flcnn::data::silence_decoder_panics();
    let arguments = Vec::from_iter(arguments);
    let Arguments { command, json } = parse_arguments(&arguments);
    let result = match command {
        Command::Demo(command) => ranks::run_on_all_ranks(|ranks| command.run(ranks, json)),
        Command::Train(command) => ranks::run_on_all_ranks(|ranks| command.run(ranks, json)),
        Command::Eval(command) => command.run(json),
        Command::Predict(command) => command.run(json),
        Command::Update(command) => command.run(json),
        Command::Check(command) => command.run(json),
        Command::Export(command) => command.run(json),
        Command::Show(command) => command.run(json),
        Command::Recipe(command) => command.run(json),
        Command::Devices(command) => command.run(json),
        Command::Completions { shell } => print_completions(shell, json),
    };
    let Err(error) = result else { return 0 };
    // A reader such as `head` closes the pipe when it needs no more output.
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe) {
        return 0;
    }
    let is_interrupted = matches!(error.downcast_ref(), Some(flcnn::Error::Cancelled));
    let status = if is_interrupted { error::INTERRUPTED_STATUS } else { 1 };
    let resolutions = error::format_resolutions(&error, &arguments);
    ranks::report_and_abort(
        format_args!("error: {}{resolutions}", error::format_error(&error)),
        status,
    );
    status
}

/// Exits on a usage error. Its message quotes an argument, which may be a file name from a glob, so
/// it is generated from the escaped `arguments`.
fn parse_arguments(arguments: &[OsString]) -> Arguments {
    Arguments::try_parse_from(arguments).unwrap_or_else(|error| {
        let escaped = arguments.iter().map(|argument| escape_controls(argument.display()));
        Arguments::try_parse_from(escaped).err().unwrap_or(error).exit()
    })
}

fn print_completions(shell: clap_complete::Shell, json: bool) -> anyhow::Result<()> {
    // The script is buffered, because the generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "flcnn", &mut script);
    if json {
        let script = String::from_utf8(script)?;
        return Ok(output::print_json(&serde_json::json!({ "script": script }))?);
    }
    Ok(io::stdout().write_all(&script)?)
}
