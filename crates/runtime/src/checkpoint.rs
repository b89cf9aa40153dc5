//! Checkpoints of an unfinished stage.
//!
//! A solver's work is a sequence of deterministic computations, each with a key. A checkpoint holds
//! the progress of one computation. If it is missing, that computation is repeated.
//!
//! Only rank 0 accesses the files, and broadcasts what it loads.
//!
//! A file is a line of JSON with the state and the lengths of the arrays, then the arrays as
//! little-endian f32, then the XXH3 of both.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use xxhash_rust::xxh3::Xxh3;

use crate::atomic_file::{create_partial_file, replace_file};
use crate::distributed::Ranks;
use crate::error::{Error, Result};

/// A finished computation is saved if writing it at this rate is faster than repeating it.
const ASSUMED_WRITE_BYTES_PER_SECOND: f64 = 30e6;

/// The disk space that feature batches leave free for required checkpoints and models.
const RESERVED_DISK_BYTES: u64 = 5_000_000_000;

/// The checkpoint store of one stage. The default is disabled, and stores nothing.
#[derive(Clone, Debug, Default)]
pub struct Checkpoints(Option<Rc<CheckpointDirectory>>);

#[derive(Debug)]
struct CheckpointDirectory {
    path: PathBuf,
    interval: Duration,
    last_save_time: Cell<Instant>,
    ranks: Ranks,
}

impl CheckpointDirectory {
    fn is_due(&self) -> bool {
        self.last_save_time.get().elapsed() >= self.interval
    }
}

impl Checkpoints {
    /// Returns a store in the directory `path`, whose checkpoints are due every `interval`.
    pub fn new(path: PathBuf, interval: Duration, ranks: Ranks) -> Self {
        Self(Some(Rc::new(CheckpointDirectory {
            path,
            interval,
            last_save_time: Cell::new(Instant::now()),
            ranks,
        })))
    }

    /// Returns the saved result for `checkpoint_key`, or calls `compute` with a temporary nested store
    /// and saves its result. A choice that depends on the machine or the clock is thus made once.
    pub fn load_or_compute<T: Serialize + DeserializeOwned>(
        &self,
        checkpoint_key: &str,
        compute: impl FnOnce(Self) -> Result<T>,
    ) -> Result<T> {
        let Some(directory) = &self.0 else { return compute(Self::default()) };
        if let Some(result) = self.load(checkpoint_key, &mut [])? {
            return Ok(result);
        }
        let nested_path = directory.path.join(format!("{checkpoint_key}-work"));
        let result =
            compute(Self::new(nested_path.clone(), directory.interval, directory.ranks.clone()))?;
        self.save(checkpoint_key, &result, &[])?;
        if directory.ranks.is_root() {
            fs::remove_dir_all(nested_path).ok();
        }
        Ok(result)
    }

    /// Whether this store saves anything.
    pub fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    /// Whether the interval has elapsed on rank 0 since the last save. This is a collective.
    pub fn is_due(&self) -> bool {
        self.0.as_ref().is_some_and(|directory| directory.ranks.broadcast(directory.is_due()))
    }

    /// Whether the interval has elapsed on this rank. Only rank 0's result is meaningful.
    pub fn is_due_locally(&self) -> bool {
        self.0.as_deref().is_some_and(CheckpointDirectory::is_due)
    }

    /// Saves `state` and `arrays` under `checkpoint_key`.
    pub fn save(
        &self,
        checkpoint_key: &str,
        state: &impl Serialize,
        arrays: &[&[f32]],
    ) -> Result<()> {
        let Some(directory) = self.0.as_ref().filter(|directory| directory.ranks.is_root()) else {
            return Ok(());
        };
        let path = directory.path.join(checkpoint_key);
        let result = fs::create_dir_all(&directory.path)
            .and_then(|()| replace_file(&path, |file| write_checkpoint(file, state, arrays)));
        directory.last_save_time.set(Instant::now());
        result.map_err(|error| Error::file(&path, error))
    }

    /// Saves if a checkpoint is due, or if `is_finished` and saving is faster than recomputing.
    pub fn save_if_due(
        &self,
        checkpoint_key: &str,
        is_finished: bool,
        state: &impl Serialize,
        arrays: &[&[f32]],
    ) -> Result<()> {
        let Some(directory) = &self.0 else { return Ok(()) };
        let seconds = directory.last_save_time.get().elapsed().as_secs_f64();
        let bytes = 1e6 + arrays.iter().map(|array| size_of_val(*array) as f64).sum::<f64>();
        if directory.is_due() || (is_finished && bytes < seconds * ASSUMED_WRITE_BYTES_PER_SECOND) {
            self.save(checkpoint_key, state, arrays)?;
        }
        Ok(())
    }

    /// Saves one of `batch_count` feature batches, in a single process only. Features are large and
    /// can be recomputed, so this does not sync, ignores errors, and leaves disk space free.
    pub fn save_feature_batch(&self, batch_index: usize, batch_count: usize, words: &[f32]) {
        let Some(directory) = self.get_single_process_directory() else { return };
        let path = directory.path.join(format!("rows-{batch_index}"));
        let remaining_bytes = size_of_val(words) * (batch_count - batch_index);
        let try_save = || {
            fs::create_dir_all(&directory.path)?;
            if fs4::available_space(&directory.path)? > RESERVED_DISK_BYTES + remaining_bytes as u64
            {
                let mut file = create_partial_file(&path)?;
                write_checkpoint(&mut file, &(), &[words])?;
                file.persist(&path)?;
            }
            io::Result::Ok(())
        };
        try_save().ok();
    }

    /// Fills `words` with a saved feature batch. Returns `false` if it is missing or corrupt.
    pub fn load_feature_batch(&self, batch_index: usize, words: &mut [f32]) -> bool {
        self.get_single_process_directory().is_some()
            && matches!(self.load(&format!("rows-{batch_index}"), &mut [words]), Ok(Some(())))
    }

    fn get_single_process_directory(&self) -> Option<&CheckpointDirectory> {
        self.0.as_deref().filter(|directory| directory.ranks.is_single_process())
    }

    /// Whether `checkpoint_key` was saved. This is a collective.
    pub fn contains(&self, checkpoint_key: &str) -> bool {
        self.0.as_ref().is_some_and(|directory| {
            directory.ranks.broadcast(directory.path.join(checkpoint_key).exists())
        })
    }

    /// Fills `arrays`, and returns the state, if `checkpoint_key` was saved. This is a collective.
    pub fn load<T: DeserializeOwned>(
        &self,
        checkpoint_key: &str,
        arrays: &mut [&mut [f32]],
    ) -> Result<Option<T>> {
        let Some(CheckpointDirectory { path, ranks, .. }) = self.0.as_deref() else {
            return Ok(None);
        };
        let path = path.join(checkpoint_key);
        let to_corrupt_error = |error| {
            let reason = format!("the checkpoint is corrupt ({error}); remove it to recompute it");
            Error::file(&path, reason)
        };
        let state = ranks.run_on_root(|| match read_checkpoint(&path, arrays) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some).map_err(to_corrupt_error),
        })?;
        let Some(state) = state else { return Ok(None) };
        arrays.iter_mut().for_each(|array| ranks.broadcast_slice(array));
        let parsed = serde_json::from_slice(&state).map_err(|error| to_corrupt_error(error.into()));
        parsed.map(|(state, IgnoredAny)| Some(state))
    }
}

/// Fills `arrays`, and returns the line of JSON.
fn read_checkpoint(path: &Path, arrays: &mut [&mut [f32]]) -> io::Result<Vec<u8>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut line = Vec::new();
    let mut hasher = Xxh3::new();
    file.read_until(b'\n', &mut line)?;
    hasher.update(&line);
    let (IgnoredAny, lengths): (_, Vec<usize>) = serde_json::from_slice(&line)?;
    if !lengths.into_iter().eq(arrays.iter().map(|array| array.len())) {
        return Err(io::Error::other("array length mismatch"));
    }
    for bytes in arrays.iter_mut().map(|array| bytemuck::cast_slice_mut(array)) {
        file.read_exact(bytes)?;
        hasher.update(bytes);
    }
    let mut checksum = [0; 8];
    file.read_exact(&mut checksum)?;
    (checksum == hasher.digest().to_le_bytes())
        .then_some(line)
        .ok_or(io::Error::other("checksum mismatch"))
}

fn write_checkpoint(
    file: &mut dyn Write,
    state: &impl Serialize,
    arrays: &[&[f32]],
) -> io::Result<()> {
    let mut line =
        serde_json::to_vec(&(state, Vec::from_iter(arrays.iter().map(|array| array.len()))))?;
    line.push(b'\n');
    let mut hasher = Xxh3::new();
    for bytes in
        [&line[..]].into_iter().chain(arrays.iter().map(|array| bytemuck::cast_slice(array)))
    {
        hasher.update(bytes);
        file.write_all(bytes)?;
    }
    file.write_all(&hasher.digest().to_le_bytes())
}
