//! The flags that select the device and the memory budget, and the session that they start.

use std::num::NonZero;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use flcnn::session::{
    ComputeOptions, CpuFallback, DeviceChoice, SelectedDevice, Session, parse_device,
    parse_memory_size, parse_precision,
};
use flcnn::{MemoryValidator, Precision, Ranks};

use crate::error::INTERRUPTED_STATUS;
use crate::output::print_message;
use crate::progress_bar::with_reading_progress;

pub const CUDA_ERROR_CONTEXT: &str = "--device cuda cannot be used";

#[derive(Args)]
#[command(next_help_heading = "Compute options")]
pub struct ComputeArgs {
    /// The thread count [default: one per logical processor]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// The compute device; `auto` selects an NVIDIA GPU if one passes a short self-test
    #[arg(long, default_value = "auto", value_parser =
        PossibleValuesParser::new(["auto", "cpu", "cuda"]).try_map(|name| parse_device(&name)))]
    device: DeviceChoice,
    /// `auto` uses 16-bit arithmetic where it is faster
    #[arg(long, default_value = "auto", value_parser =
        PossibleValuesParser::new(["auto", "f32"]).try_map(|name| parse_precision(&name)))]
    precision: Precision,
}

// The flags of the commands that make one pass over their images. A doc comment would replace the
// commands' help text.
#[derive(Args)]
pub struct InferenceArgs {
    /// The memory budget of the process, such as 1500M or 2G
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_size)]
    memory: Option<usize>,
    #[command(flatten)]
    compute: ComputeArgs,
}

impl ComputeArgs {
    pub fn to_options(&self) -> ComputeOptions {
        ComputeOptions { threads: self.threads, device: self.device, precision: self.precision }
    }
}

impl InferenceArgs {
    pub fn start_session(&self) -> Result<Session> {
        start_session(self.compute.to_options(), self.memory, &Ranks::default())
    }
}

/// Starts a session, and limits the global thread pool, which decodes images, to its thread count.
pub fn start_session(
    options: ComputeOptions,
    memory_budget: Option<usize>,
    ranks: &Ranks,
) -> Result<Session> {
    let session = Session::new(options, memory_budget, ranks)?;
    rayon::ThreadPoolBuilder::new().num_threads(session.cpu.thread_count()).build_global()?;
    Ok(session)
}

/// Installs a Ctrl-C handler. The first interrupt cancels `session`, and the second exits at once.
pub fn cancel_on_interrupt(session: &Session) -> Result<()> {
    let cancel = session.cancel.clone();
    Ok(ctrlc::set_handler(move || {
        if cancel.is_cancelled() {
            std::process::exit(INTERRUPTED_STATUS.into());
        }
        cancel.cancel();
    })?)
}

/// Returns the device of `selection`, and prints why `--device auto` fell back to the CPU.
pub fn report_device(selection: flcnn::Result<SelectedDevice>) -> Result<SelectedDevice> {
    let device = selection.context(CUDA_ERROR_CONTEXT)?;
    if let Some(reason) = &device.cpu_fallback {
        let hint = if matches!(reason, CpuFallback::MemoryBudget) { " (--memory)" } else { "" };
        print_message(format_args!("computing on the CPU: {reason}{hint}"));
    }
    Ok(device)
}

/// Calls `validate` with a validator for the memory budget and the device of `session`.
pub fn validate_memory<T>(
    session: &Session,
    validate: impl FnOnce(MemoryValidator) -> flcnn::Result<T>,
) -> flcnn::Result<T> {
    let footprint = session.estimate_footprint();
    with_reading_progress(session, |reading| validate(MemoryValidator { footprint, reading }))
}
