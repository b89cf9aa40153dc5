//! Runs a command as one of several processes that `mpirun`, `mpiexec` or `srun` started.

mod launcher;
#[cfg(feature = "mpi")]
mod mpi;

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use flcnn::Ranks;
use flcnn::escape::escape_each_line;

use crate::output::is_silent;
use launcher::Launch;

/// Most errors occur on all ranks. A non-root rank waits this long before it reports one, so that
/// the root can report the error once and abort the job.
const ABORT_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Calls `command` with the ranks that the launcher started, or with a single rank.
pub fn run_on_all_ranks(command: impl FnOnce(&Ranks) -> Result<()>) -> Result<()> {
    match Launch::detect() {
        #[cfg(feature = "mpi")]
        Some(launch) => mpi::run_with_world(&launch, |ranks| {
            crate::output::IS_SILENT.store(!ranks.is_root(), std::sync::atomic::Ordering::Relaxed);
            ranks.require_same("their version of flcnn", env!("CARGO_PKG_VERSION"))?;
            command(ranks)
        }),
        #[cfg(not(feature = "mpi"))]
        Some(launch) if !launch.allows_world_size(1) => anyhow::bail!(
            "this flcnn was built without MPI, so {launch} would each train a separate model; \
             build it with `--features mpi`, or unset {} to train separate models",
            launch.variable
        ),
        _ => command(&Ranks::default()),
    }
}

/// Prints `error` on any rank, keeping its line breaks. Under MPI, aborts all ranks with `status`.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables, reason = "only MPI uses `status`"))]
pub fn report_and_abort(error: impl Display, status: u8) {
    if is_silent() {
        std::thread::sleep(ABORT_GRACE_PERIOD);
    }
    writeln!(io::stderr(), "{}", escape_each_line(error)).ok();
    #[cfg(feature = "mpi")]
    mpi::abort_world(status);
}
