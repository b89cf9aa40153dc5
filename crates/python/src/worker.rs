//! Runs a long operation on a worker thread. The calling thread forwards its events to Python and
//! checks for Ctrl-C, and holds the GIL only while it does so.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use flcnn::data::{LabelOptions, Reading, ReadingProgress};
use flcnn::session::{ComputeOptions, Session};
use flcnn::{Cpu, Ranks};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::error::to_python_error;

const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The context of an operation on the worker thread.
pub struct Worker {
    pub session: Session,
    event_sender: mpsc::Sender<Value>,
}

impl Worker {
    /// Runs `operation`, and calls `listener` with each of its events as JSON. An exception from
    /// `listener` or from a signal handler cancels the operation.
    pub fn run<T: Send>(
        python: Python,
        compute: ComputeOptions,
        memory_budget: Option<usize>,
        label_options: LabelOptions,
        listener: &Py<PyAny>,
        operation: impl FnOnce(&Self) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        let mut session =
            Session::new(compute, memory_budget, &Ranks::default()).map_err(to_python_error)?;
        session.label_options = label_options;
        let cancel = session.cancel.clone();
        let thread_pool = create_thread_pool(&session.cpu)?;
        let (event_sender, event_receiver) = mpsc::channel();
        let worker = Self { session, event_sender };
        let forward_events = move || loop {
            let event = event_receiver.recv_timeout(SIGNAL_POLL_INTERVAL);
            if event == Err(RecvTimeoutError::Disconnected) {
                return Ok(());
            }
            Python::attach(|python| {
                python.check_signals()?;
                event
                    .into_iter()
                    .try_for_each(|event| listener.call1(python, (event.to_string(),)).map(drop))
            })?;
        };
        python.detach(move || {
            std::thread::scope(move |scope| {
                let thread = scope.spawn(move || thread_pool.install(move || operation(&worker)));
                let listener_result: PyResult<()> =
                    forward_events().inspect_err(|_| cancel.cancel());
                let result = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                listener_result.and(result)
            })
        })
    }

    pub fn send_event(&self, event: Value) {
        // The receiver is dropped only after an exception, which also cancels the operation.
        self.event_sender.send(event).ok();
    }

    pub fn send_progress(&self, task: &str, fraction: f64) {
        self.send_event(json!({ "task": task, "fraction": fraction }));
    }

    /// Calls `read`, and sends the progress of its downloads and decoding.
    pub fn with_reading_progress<T>(&self, read: impl FnOnce(&Reading) -> T) -> T {
        let send_progress = |progress: ReadingProgress| match progress {
            ReadingProgress::Downloading { url, downloaded_bytes: 0, total_bytes } => {
                let description = format!("{url} ({} MB)", total_bytes / 1_000_000);
                self.send_event(json!({ "download": description }));
            }
            ReadingProgress::Downloading { downloaded_bytes, total_bytes, .. } => {
                self.send_progress("downloading", downloaded_bytes as f64 / total_bytes as f64);
            }
            ReadingProgress::Decoding { decoded_count, image_count } => {
                self.send_progress("reading", decoded_count as f64 / image_count.max(1) as f64);
            }
            ReadingProgress::Retrying { .. } => self.send_progress("retrying the download", 0.0),
            ReadingProgress::Unpacking { .. } => self.send_progress("unpacking", 0.0),
        };
        read(&self.session.create_reading(&send_progress))
    }
}

/// Returns a pool for decoding and linear algebra, with the thread count of `cpu`. The global pool
/// would ignore the `threads` parameter, and its threads would not exist after a fork.
pub fn create_thread_pool(cpu: &Cpu) -> PyResult<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(cpu.thread_count());
    builder.build().map_err(|error| PyValueError::new_err(error.to_string()))
}
