//! Downloads files with known sizes and checksums. The network code needs the feature `download`.

#[cfg(all(test, feature = "download"))]
mod mock_server;
#[cfg(feature = "download")]
mod proxy;
#[cfg(feature = "download")]
mod retry;
#[cfg(all(test, feature = "download"))]
mod tests;
#[cfg(feature = "download")]
mod transfer;

use std::io;
use std::path::Path;
use std::time::Duration;

use crate::cancel::Cancel;

/// An attempt fails if no bytes arrive for this duration.
pub const DEFAULT_READ_TIMEOUT: Duration = Duration::from_secs(60);

/// A remote file.
pub struct Download<'a> {
    /// An HTTP or HTTPS URL.
    pub url: &'a str,
    /// The expected size in bytes.
    pub size: u64,
    /// The expected SHA-256, in lowercase hexadecimal.
    pub sha256: &'a str,
    /// A bearer token. It is sent to `url`, and never to the target of a redirect.
    pub token: Option<&'a str>,
    /// An attempt fails if no bytes arrive for this duration.
    pub read_timeout: Duration,
}

/// A progress report of a [`Download`].
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum DownloadProgress<'a> {
    /// `received_bytes` of the `size` bytes at `url` have been written.
    Receiving { url: &'a str, received_bytes: u64, size: u64 },
    /// A request for `url` failed with `cause`, and will be retried after `delay`.
    Retrying { url: &'a str, cause: &'a str, delay: Duration },
}

impl Download<'_> {
    /// Downloads to `path`, unless it exists. Until their checksum is verified the bytes are kept in
    /// `PATH.incomplete`, from which a later call resumes. Processes that pass the same
    /// `lease_directory` download one at a time.
    #[cfg_attr(not(feature = "download"), expect(unused_variables))]
    pub fn save_as(
        &self,
        path: &Path,
        lease_directory: &Path,
        cancel: &Cancel,
        on_progress: &dyn Fn(DownloadProgress),
    ) -> io::Result<()> {
        if path.exists() {
            return Ok(());
        }
        cfg_select! {
            feature = "download" => {
                retry::Downloader { download: self, cancel, on_progress }.run(path, lease_directory)
            }
            _ => Err(io::Error::other("flcnn was built without the feature `download`")),
        }
    }
}
