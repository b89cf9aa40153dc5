//! The download loop: locking, resumption, retries and checksum verification.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::mpsc::RecvTimeoutError;
use std::thread;
use std::time::{Duration, Instant};

use super::transfer::{Event, Failure, Recovery, Transfer};
use super::{Download, DownloadProgress};
use crate::cancel::Cancel;
use crate::hashing::compute_sha256;
use crate::lease::{Lease, Mode, POLL_INTERVAL, SHORT_EXPIRY};

/// The limit on consecutive retries that add no bytes to the file.
const MAX_RETRIES: u32 = 4;
/// Doubles with each consecutive retry.
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// The limit on the total delay of consecutive retries. It exceeds Hugging Face's rate-limit window
/// of five minutes.
const MAX_TOTAL_DELAY: Duration = Duration::from_secs(330);

pub struct Downloader<'a> {
    pub download: &'a Download<'a>,
    pub cancel: &'a Cancel,
    pub on_progress: &'a dyn Fn(DownloadProgress),
}

impl Downloader<'_> {
    pub fn run(&self, path: &Path, lease_directory: &Path) -> io::Result<()> {
        let _lease = wait_for_lease(lease_directory, self.cancel)?;
        if path.exists() {
            return Ok(());
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let incomplete_path = path.with_added_extension("incomplete");
        self.report_received(0)?;
        loop {
            let is_resumed = fs::metadata(&incomplete_path).is_ok_and(|file| file.len() > 0);
            self.fill_file(&incomplete_path)?;
            if compute_sha256(&incomplete_path)? == self.download.sha256 {
                return fs::rename(&incomplete_path, path);
            }
            fs::remove_file(&incomplete_path)?;
            // After a resumption, the bytes of the earlier process may be the corrupt ones.
            if !is_resumed {
                let expected = self.download.sha256;
                let message = format!("SHA-256 checksum mismatch: expected {expected}");
                return Err(io::Error::other(message));
            }
        }
    }

    /// Requests the bytes that the file at `path` lacks, and retries after transient failures.
    fn fill_file(&self, path: &Path) -> io::Result<()> {
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        let mut token = self.download.token;
        let mut is_reachable = false;
        let mut retry_count = 0;
        let mut total_delay = Duration::ZERO;
        while let offset = file.metadata()?.len()
            && offset < self.download.size
        {
            let transfer = Transfer {
                url: self.download.url.into(),
                token: token.map(String::from),
                offset,
                size: self.download.size,
                read_timeout: self.download.read_timeout,
            };
            let Err(Failure { cause, recovery }) = self.receive_body(transfer, &mut file)? else {
                break;
            };
            if file.metadata()?.len() > offset {
                is_reachable = true;
                retry_count = 0;
                total_delay = Duration::ZERO;
            }
            let requested_delay = match recovery {
                Recovery::RetryAfter(delay) => delay,
                // Without a network the first attempt fails, and `auto` should continue immediately.
                Recovery::RetryIfReachable if is_reachable => Duration::ZERO,
                // The files are public, so an expired token must not block them.
                Recovery::RetryAnonymously if token.take().is_some() => continue,
                _ => return Err(io::Error::other(cause)),
            };
            is_reachable = true;
            if retry_count == MAX_RETRIES {
                return Err(io::Error::other(format!("{cause}, after {MAX_RETRIES} retries")));
            }
            let delay = requested_delay.max(INITIAL_BACKOFF * 2u32.pow(retry_count));
            retry_count += 1;
            total_delay = total_delay.saturating_add(delay);
            if total_delay > MAX_TOTAL_DELAY {
                let seconds = delay.as_secs();
                return Err(io::Error::other(format!(
                    "{cause}, with a retry delay of {seconds} s"
                )));
            }
            let progress =
                DownloadProgress::Retrying { url: self.download.url, cause: &cause, delay };
            (self.on_progress)(progress);
            sleep_unless_cancelled(delay, self.cancel)?;
        }
        file.sync_all()
    }

    /// Writes the body of one `transfer` to `file`. The outer error is local: a failed write or a cancellation.
    fn receive_body(&self, transfer: Transfer, file: &mut File) -> io::Result<Result<(), Failure>> {
        let events = transfer.spawn()?;
        loop {
            match events.recv_timeout(POLL_INTERVAL) {
                Ok(Event::Chunk { offset, bytes }) => {
                    file.seek(SeekFrom::Start(offset))?;
                    file.write_all(&bytes)?;
                    self.report_received(offset + bytes.len() as u64)?;
                }
                Ok(Event::Finished(result)) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => check_cancelled(self.cancel)?,
                Err(error @ RecvTimeoutError::Disconnected) => return Err(io::Error::other(error)),
            }
        }
    }

    fn report_received(&self, received_bytes: u64) -> io::Result<()> {
        let Download { url, size, .. } = *self.download;
        (self.on_progress)(DownloadProgress::Receiving { url, received_bytes, size });
        check_cancelled(self.cancel)
    }
}

fn wait_for_lease(directory: &Path, cancel: &Cancel) -> io::Result<Lease> {
    fs::create_dir_all(directory)?;
    loop {
        match Lease::try_acquire(directory, Mode::Exclusive, SHORT_EXPIRY)? {
            Ok(lease) => return Ok(lease),
            Err(_) => sleep_unless_cancelled(POLL_INTERVAL, cancel)?,
        }
    }
}

fn sleep_unless_cancelled(duration: Duration, cancel: &Cancel) -> io::Result<()> {
    let deadline = Instant::now() + duration;
    while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
        check_cancelled(cancel)?;
        thread::sleep(remaining.min(POLL_INTERVAL));
    }
    Ok(())
}

fn check_cancelled(cancel: &Cancel) -> io::Result<()> {
    cancel.check().map_err(io::Error::other)
}
