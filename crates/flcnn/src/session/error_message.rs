//! Formats library errors for display to a user.

use flcnn_runtime::escape::{escape_controls, escape_each_line};
use flcnn_runtime::{Error, Setting};

/// Returns the message of `error`, with control characters escaped. It is one line, unless it quotes
/// a recipe's source or a kernel compiler's log.
///
/// If a [`Setting`] would resolve the error, the result of `get_hint` for that setting is appended.
/// The hint is the caller's name for the setting, such as a flag.
pub fn format_error(error: &Error, get_hint: fn(Setting) -> Option<&'static str>) -> String {
    let message = match error.without_setting() {
        Error::Recipe { name, reason } => {
            escape_each_line(Error::Recipe { name: escape_controls(name), reason: reason.clone() })
        }
        Error::Device(cause) => escape_each_line(cause),
        cause => escape_controls(cause),
    };
    match error.get_setting().and_then(get_hint) {
        Some(hint) => format!("{message}; {hint}"),
        None => message,
    }
}
