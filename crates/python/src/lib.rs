//! `flcnn._native`: the bindings of the library and the command. `_native.pyi` declares their types.

mod error;
mod inputs;
mod model;
mod parameters;
mod training;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{model::Model, training::train};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn initialize(_module: &Bound<PyModule>) -> PyResult<()> {
        flcnn::data::silence_decoder_panics();
        Ok(())
    }

    /// Returns `text` with control characters escaped, as the command prints it.
    #[pyfunction]
    fn escape_controls(text: OsString) -> String {
        flcnn::escape::escape_controls(text.display())
    }

    /// Runs the command line `arguments`, and returns the exit status.
    #[pyfunction]
    fn run_command(python: Python, arguments: Vec<OsString>) -> u8 {
        python.detach(|| flcnn_cli::run(arguments))
    }
}
