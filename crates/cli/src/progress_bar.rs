//! Progress bars on standard error, for reading data and for single passes over it.

use std::path::Path;

use flcnn::data::{Reading, ReadingProgress};
use flcnn::session::Session;
use flcnn::{Dataset, Result, Sizing};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::{is_silent, print_message};

/// Returns a bar that is cleared when it is dropped.
pub fn create_bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}%  {msg}");
    let bar = if is_silent() { ProgressBar::hidden() } else { ProgressBar::new(length) };
    bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}

/// Returns a callback that shows the completed fraction of `task` on a new bar.
pub fn create_progress_callback(task: &'static str) -> impl Fn(f64) {
    let bar = create_bar(100).with_prefix(task);
    move |fraction| bar.set_position((100.0 * fraction) as u64)
}

pub fn read_dataset(session: &Session, path: &Path, sizing: &Sizing) -> Result<Dataset> {
    with_reading_progress(session, |reading| Ok(Dataset::read(path, sizing, reading)?))
}

/// Calls `read`, and shows the progress of its downloads and decoding.
pub fn with_reading_progress<T>(session: &Session, read: impl FnOnce(&Reading) -> T) -> T {
    let bar = create_bar(100);
    let update_bar = |task: &'static str, position: u64, length: u64, message: String| {
        bar.update(|state| {
            state.set_len(length);
            state.set_pos(position);
        });
        bar.set_prefix(task);
        bar.set_message(message);
    };
    let show_progress = |progress: ReadingProgress| match progress {
        ReadingProgress::Downloading { url, downloaded_bytes, total_bytes } => {
            if downloaded_bytes == 0 {
                let size = HumanBytes(total_bytes);
                bar.suspend(|| print_message(format_args!("downloading {url} ({size})")));
            }
            let message = HumanBytes(downloaded_bytes).to_string();
            update_bar("downloading", downloaded_bytes, total_bytes, message);
        }
        ReadingProgress::Retrying { url, cause, delay } => {
            bar.suspend(|| print_message(format_args!("{url}: {cause}; retrying in {delay:?}")));
        }
        ReadingProgress::Unpacking { file_count } => {
            update_bar("unpacking", 0, 1, format!("{file_count} files"));
        }
        ReadingProgress::Decoding { decoded_count, image_count } => {
            let message = format!("{decoded_count} of {image_count} images");
            update_bar("reading", decoded_count as u64, image_count as u64, message);
        }
    };
    read(&session.create_reading(&show_progress))
}
