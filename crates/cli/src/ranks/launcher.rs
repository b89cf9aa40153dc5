//! Detects an MPI launcher from the environment, without initializing MPI.

use std::fmt;

/// What a launcher reports about the number of processes that it started.
pub struct Launch {
    /// The environment variable that identified the launcher.
    pub variable: &'static str,
    process_count: usize,
    /// Whether `process_count` is only a lower bound.
    is_lower_bound: bool,
}

impl Launch {
    /// Returns `None` if there is no launcher, or if it reports exactly one process.
    pub fn detect() -> Option<Self> {
        let is_parallel = |launch: &Self| launch.process_count > 1;
        // Open MPI, then MPICH and its derivatives. Either may run inside a step of another launcher.
        match ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().find_map(Self::read_exact_count) {
            Some(launch) => Some(launch).filter(is_parallel),
            None => Self::read_exact_count("SLURM_STEP_NUM_TASKS")
                .filter(is_parallel)
                .or_else(Self::detect_pals),
        }
    }

    pub fn allows_world_size(&self, world_size: usize) -> bool {
        world_size == self.process_count || (self.is_lower_bound && world_size > self.process_count)
    }

    fn read_exact_count(variable: &'static str) -> Option<Self> {
        Some(Self { variable, process_count: read_number(variable)?, is_lower_bound: false })
    }

    /// Cray PALS exports a process's rank and the number of ranks on its node, but no world size.
    fn detect_pals() -> Option<Self> {
        let variable = "PALS_RANKID";
        let rank = read_number(variable)?;
        let local_size = read_number("PALS_LOCAL_SIZE").unwrap_or(1);
        let process_count = local_size.max(rank.saturating_add(1));
        Some(Self { variable, process_count, is_lower_bound: true })
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let qualifier = if self.is_lower_bound { "at least " } else { "" };
        write!(formatter, "{qualifier}{} processes", self.process_count)
    }
}

fn read_number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}
