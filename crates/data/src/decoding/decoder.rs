//! Decodes images from many threads, and limits the memory of the concurrent decodes.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};

use flcnn_image::{DecodeError, ImageHeader, ImageSource, ImageStatistics, Preprocessing};
use flcnn_runtime::{Cancel, Error, compute_default_memory_budget, is_special_file};
use rayon::prelude::*;

use crate::reading::Reading;

/// The memory of the process and the current batch of items.
const BASE_BYTES: usize = 60_000_000;
/// The limit without a budget, so that many threads on huge photos use no more memory than a few
/// threads.
const DEFAULT_LIMIT_BYTES: usize = 1_000_000_000;
/// A decode of at most this size is never refused: the estimate of every command exceeds it.
const SMALL_DECODE_BYTES: usize = 10_000_000;
/// A thread reads a file before the header gives the size of the decode. These file buffers are
/// limited to the budget divided by this.
const FILE_BUFFER_DIVISOR: usize = 16;

pub struct Decoder {
    budget: Option<usize>,
    /// Counts the bytes of the decodes in progress, including their file buffers.
    decodes: ByteSemaphore,
    /// Counts the bytes of the files that are read, and have no permit of `decodes` yet.
    file_buffers: ByteSemaphore,
    has_refused: AtomicBool,
    cancel: Cancel,
}

/// Grants permits for `limit` bytes in total. A larger request is granted when no permit is held.
struct ByteSemaphore {
    limit: usize,
    acquired_bytes: Mutex<usize>,
    released: Condvar,
}

/// Releases `bytes` when dropped.
struct MemoryPermit<'a> {
    semaphore: &'a ByteSemaphore,
    bytes: usize,
}

/// Returns the smallest budget in which an image that takes `decode_bytes` is decoded.
pub fn compute_decoding_budget(decode_bytes: usize) -> usize {
    (BASE_BYTES + decode_bytes).div_ceil(FILE_BUFFER_DIVISOR - 1) * FILE_BUFFER_DIVISOR
}

/// Returns the most memory that decoding one of the image `files` requires. Reads the headers
/// within [`Reading::memory_budget`], and ignores unreadable files.
pub fn find_max_decode_bytes(files: &[PathBuf], reading: &Reading) -> usize {
    let decoder = Decoder::new(reading);
    // A pipe can be read only once.
    let regular_files = files.par_iter().filter(|path| !is_special_file(path));
    let headers =
        regular_files.filter_map(|path| decoder.read_header(&ImageSource::File(path.clone())));
    headers.map(|header| header.decode_bytes).max().unwrap_or(0)
}

impl Decoder {
    pub fn new(reading: &Reading) -> Self {
        let limit = match reading.memory_budget {
            // The other half is for the index of the images, and for what the allocator retains.
            Some(budget) => budget.saturating_sub(BASE_BYTES) / 2,
            None => DEFAULT_LIMIT_BYTES.min(compute_default_memory_budget(&reading.ranks)),
        };
        let file_limit =
            reading.memory_budget.map_or(usize::MAX, |budget| budget / FILE_BUFFER_DIVISOR);
        Self {
            budget: reading.memory_budget,
            decodes: ByteSemaphore::new(limit),
            file_buffers: ByteSemaphore::new(file_limit),
            has_refused: AtomicBool::new(false),
            cancel: reading.cancel.clone(),
        }
    }

    /// Returns the budget if an image has exceeded it.
    pub fn get_exceeded_budget(&self) -> Option<usize> {
        self.budget.filter(|_| self.has_refused.load(Ordering::Relaxed))
    }

    pub fn decode(
        &self,
        content: &ImageSource,
        preprocessing: &Preprocessing,
    ) -> Result<(Vec<u8>, ImageStatistics), DecodeError> {
        self.cancel.check().map_err(|_| DecodeError::Transient("interrupted".into()))?;
        let (file_permit, mut decode_permit) = self.acquire_file_permits(content);
        preprocessing.decode_source(content, |header| {
            self.validate_decode_size(header.decode_bytes)?;
            decode_permit.get_or_insert_with(|| self.decodes.acquire_permit(header.decode_bytes));
            drop(file_permit);
            Ok(())
        })
    }

    fn validate_decode_size(&self, decode_bytes: usize) -> Result<(), DecodeError> {
        let required_bytes = compute_decoding_budget(decode_bytes);
        match self.budget {
            Some(budget_bytes)
                if required_bytes > budget_bytes && decode_bytes > SMALL_DECODE_BYTES =>
            {
                self.has_refused.store(true, Ordering::Relaxed);
                Err(DecodeError::Fatal(
                    Error::MemoryBudgetExceeded { required_bytes, budget_bytes }.to_string(),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Returns the permit to read the file of `content`. For a file that exceeds `file_buffers`, it
    /// also returns an exclusive permit of `decodes`.
    fn acquire_file_permits(
        &self,
        content: &ImageSource,
    ) -> (MemoryPermit<'_>, Option<MemoryPermit<'_>>) {
        let file_bytes = match content {
            ImageSource::File(path) if self.budget.is_some() => {
                path.metadata().map_or(0, |metadata| metadata.len() as usize)
            }
            _ => 0,
        };
        let file_permit = self.file_buffers.acquire_permit(file_bytes);
        let is_large = file_bytes > self.file_buffers.limit;
        (file_permit, is_large.then(|| self.decodes.acquire_permit(self.decodes.limit + 1)))
    }

    /// Reads the header of `content` within the budget. Returns `None` if it is unreadable.
    pub fn read_header(&self, content: &ImageSource) -> Option<ImageHeader> {
        let _permits = self.acquire_file_permits(content);
        content.read_header().ok()
    }
}

impl ByteSemaphore {
    fn new(limit: usize) -> Self {
        Self { limit, acquired_bytes: Mutex::new(0), released: Condvar::new() }
    }

    fn acquire_permit(&self, bytes: usize) -> MemoryPermit<'_> {
        let acquired = self.acquired_bytes.lock().expect("counting cannot panic");
        let is_full = |acquired: &mut usize| *acquired > 0 && *acquired + bytes > self.limit;
        *self.released.wait_while(acquired, is_full).expect("counting cannot panic") += bytes;
        MemoryPermit { semaphore: self, bytes }
    }
}

impl Drop for MemoryPermit<'_> {
    fn drop(&mut self) {
        *self.semaphore.acquired_bytes.lock().expect("counting cannot panic") -= self.bytes;
        self.semaphore.released.notify_all();
    }
}
