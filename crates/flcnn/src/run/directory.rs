//! The layout of a run directory, and the lease that restricts writing to one process.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use flcnn_runtime::lease::{Conflict, Lease, Mode, POLL_INTERVAL, SHORT_EXPIRY};
use flcnn_runtime::run_layout::{RECORD_FILE, STATE_DIRECTORY, is_run_directory};
use flcnn_runtime::{Error, Ranks, Result, Setting, create_partial_file, remove_partial_files};

const LEASE_DIRECTORY: &str = "leases";

/// The location of a new run.
#[derive(Clone, Copy, Debug)]
pub enum OutputDirectory<'a> {
    /// This directory, which must be new or empty.
    Exact(&'a Path),
    /// The first of `parent/name-1`, `parent/name-2`, ... that does not exist.
    Numbered {
        /// The directory that contains the runs.
        parent: &'a Path,
        /// The prefix of the directory name, usually the name of the dataset.
        name: &'a str,
    },
}

impl OutputDirectory<'_> {
    /// Fails if the directory is not empty. Call it before reading the data, to fail early.
    pub fn validate(self) -> Result<()> {
        let Self::Exact(path) = self else { return Ok(()) };
        // A process that was killed before it wrote its record left no data to preserve.
        let is_reusable = |entry: fs::DirEntry| {
            entry.file_name() == STATE_DIRECTORY && is_uninitialized_state(&entry.path())
        };
        match fs::read_dir(path).map(|entries| entries.flatten().all(is_reusable)) {
            Ok(true) => Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(Error::file(path, error)),
            Ok(false) if is_run_directory(path) => {
                let reason = "the output directory already contains a run, which can be resumed";
                Err(Error::file(path, reason).with_setting(Setting::Resume))
            }
            Ok(false) => {
                let reason = "the output directory is not empty, and a run never overwrites files";
                Err(Error::file(path, reason))
            }
        }
    }
}

/// Returns whether `state_directory` has no record, and is either empty or has a lease directory.
fn is_uninitialized_state(state_directory: &Path) -> bool {
    let is_empty =
        || fs::read_dir(state_directory).is_ok_and(|mut entries| entries.next().is_none());
    !state_directory.join(RECORD_FILE).exists()
        && (state_directory.join(LEASE_DIRECTORY).exists() || is_empty())
}

/// Returns the checkpoint directory of the 1-based `stage` of the run at `run_path`.
pub fn get_checkpoint_path(run_path: &Path, stage: usize) -> PathBuf {
    run_path.join(STATE_DIRECTORY).join(format!("stage-{stage}"))
}

/// Atomically replaces the file at `path` with a hard link to `source`.
pub fn replace_with_hard_link(source: &Path, path: &Path) -> io::Result<()> {
    let partial_path = create_partial_file(path)?.into_temp_path();
    fs::remove_file(&partial_path)?;
    fs::hard_link(source, &partial_path)?;
    fs::rename(&partial_path, path)
}

/// Returns `None` if another process is writing the run. A holder that `flock` cannot detect is
/// polled until it renews its lease or the lease expires.
fn acquire_lease(directory: &Path) -> io::Result<Option<Lease>> {
    fs::create_dir_all(directory)?;
    let mut first_renewal = None;
    loop {
        match Lease::try_acquire(directory, Mode::Exclusive, SHORT_EXPIRY)? {
            Ok(lease) => return Ok(Some(lease)),
            Err(Conflict::Renewed(time)) if *first_renewal.get_or_insert(time) == time => {
                std::thread::sleep(POLL_INTERVAL);
            }
            Err(_) => return Ok(None),
        }
    }
}

pub struct RunDirectory {
    path: PathBuf,
    /// `None` on all ranks but the root.
    lease: Option<Lease>,
}

impl RunDirectory {
    /// Calls `acquire` on the root of `ranks`. The other ranks receive only the path.
    pub fn acquire_on_root(ranks: &Ranks, acquire: impl FnOnce() -> Result<Self>) -> Result<Self> {
        let acquired = ranks.synchronize_errors(ranks.is_root().then(acquire).transpose())?;
        let path = ranks.broadcast(
            acquired.as_ref().map(|directory| directory.path.to_string_lossy().into_owned()),
        );
        Ok(acquired.unwrap_or_else(|| Self { path: path.unwrap_or_default().into(), lease: None }))
    }

    pub fn create(output: OutputDirectory) -> Result<Self> {
        let (parent, name) = match output {
            OutputDirectory::Numbered { parent, name } => (parent, name),
            OutputDirectory::Exact(path) => {
                output.validate()?;
                fs::create_dir_all(path.join(STATE_DIRECTORY))
                    .map_err(|error| Error::file(path, error))?;
                let directory = Self::lock(path)?;
                // Another process may have written a run before the lease was acquired.
                output.validate()?;
                return Ok(directory);
            }
        };
        fs::create_dir_all(parent).map_err(|error| Error::file(parent, error))?;
        let mut number = 1;
        loop {
            let path = parent.join(format!("{name}-{number}"));
            match fs::create_dir(&path) {
                Ok(()) => return Self::create(OutputDirectory::Exact(&path)),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                Err(error) => return Err(Error::file(&path, error)),
            }
        }
    }

    pub fn open(path: &Path) -> Result<Self> {
        if !is_run_directory(path) {
            let reason = "there is no run to resume; if it was interrupted while reading its data, \
                          start it again";
            return Err(Error::file(path, reason));
        }
        Self::lock(path)
    }

    fn lock(path: &Path) -> Result<Self> {
        let lease = acquire_lease(&path.join(STATE_DIRECTORY).join(LEASE_DIRECTORY))
            .map_err(|error| Error::file(path, error))?
            .ok_or_else(|| Error::file(path, "another process is writing this run"))?;
        Ok(Self { path: path.into(), lease: Some(lease) })
    }

    /// Calls `write` on the root rank only. Fails if the lease was revoked.
    pub fn write_on_root(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        match &self.lease {
            None => Ok(()),
            Some(lease) if lease.is_revoked() => {
                let reason = "the run was removed, or another process has resumed it";
                Err(Error::file(&self.path, reason))
            }
            Some(_) => write(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn record_path(&self) -> PathBuf {
        self.path.join(STATE_DIRECTORY).join(RECORD_FILE)
    }

    pub fn manifest_path(&self) -> PathBuf {
        self.path.join(STATE_DIRECTORY).join("images.jsonl")
    }

    pub fn folds_path(&self) -> PathBuf {
        self.path.join(STATE_DIRECTORY).join("folds.json")
    }

    pub fn stage_model_path(&self, stage: usize) -> PathBuf {
        self.path.join(format!("stage-{stage}.safetensors"))
    }

    /// The file is among the checkpoints of stage 1, so it is removed when that stage ends.
    pub fn pretrained_model_path(&self) -> PathBuf {
        get_checkpoint_path(&self.path, 1).join("borrowed.safetensors")
    }

    /// Removes the checkpoints of `finished_stage`, and partial files. Errors are ignored, because a
    /// stale file only wastes disk space.
    pub fn remove_stale_files(&self, finished_stage: usize) {
        fs::remove_dir_all(get_checkpoint_path(&self.path, finished_stage)).ok();
        remove_partial_files(&self.path);
    }
}
