//! Converts library errors to Python exceptions, and names the parameters that would resolve them.

use flcnn::data::{DataOption, Resolution};
use flcnn::escape::escape_controls;
use flcnn::session::format_error;
use flcnn::{Error, Setting};
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use serde_json::json;

pub fn to_python_error(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = format_error(&error, get_parameter_hint);
    match error.without_setting() {
        Error::AmbiguousDataset(ambiguity) => PyOSError::new_err(
            message + &String::from_iter(ambiguity.resolutions.iter().map(format_resolution)),
        ),
        Error::File { .. } => PyOSError::new_err(message),
        Error::MemoryBudgetExceeded { .. } => PyMemoryError::new_err(message),
        Error::Device(_)
        | Error::Diverged { .. }
        | Error::NonFiniteFeatures
        | Error::NonFiniteLogits
        | Error::SingularSystem => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// Converts an error of device selection, which fails only if a GPU was requested.
pub fn to_device_error(error: Error) -> PyErr {
    let cause = format_error(&error, get_parameter_hint);
    PyRuntimeError::new_err(format!("device='cuda' cannot be used: {cause}"))
}

/// Returns a line break, followed by the parameter that applies `resolution`.
fn format_resolution(Resolution { effect, option, values }: &Resolution) -> String {
    // JSON strings and lists are also Python literals.
    let argument = match option {
        DataOption::Labels => format!("labels={}", json!(values)),
        DataOption::Exclude => format!("exclude={}", json!(values)),
        DataOption::LabelColumn => format!("label_column={}", json!(values[0])),
        DataOption::LabelRegex => format!("label_regex={}", json!(values[0])),
    };
    format!("\n{}: {argument}", escape_controls(effect))
}

fn get_parameter_hint(setting: Setting) -> Option<&'static str> {
    match setting {
        Setting::Memory => Some("raise the parameter `memory`"),
        Setting::KeepSums => Some("see the parameter `keep_sums`"),
        Setting::ValFraction => Some("see the parameter `val_fraction`"),
        Setting::ClassMap => Some("see the parameter `classes` of partial_fit"),
        Setting::From => Some("see the parameter `from_model`"),
        Setting::GroupBy => Some("see the parameter `group_by`"),
        Setting::Resume => None,
    }
}
