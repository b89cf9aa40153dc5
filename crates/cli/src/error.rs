//! Formats the errors of a command, and names the flags that would resolve them.

use std::ffi::OsString;

use flcnn::escape::{escape_controls, escape_each_line};
use flcnn::{Error, Setting};
use flcnn_compute::DeviceError;

use crate::label_arguments::format_option;
use crate::output::quote_path;

/// The exit status after SIGINT, by shell convention.
pub const INTERRUPTED_STATUS: u8 = 130;

/// Returns `error` and its causes, with control characters escaped.
pub fn format_error(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| match cause.downcast_ref() {
        Some(error) => flcnn::session::format_error(error, get_flag_hint),
        // A kernel compiler's log keeps its line breaks.
        None if cause.is::<DeviceError>() => escape_each_line(cause),
        None => escape_controls(cause),
    });
    Vec::from_iter(causes).join(": ")
}

/// If `error` is about an ambiguous dataset, returns a line for each resolution with the command line
/// `arguments` and the flags to add. Each line starts with a line break.
pub fn format_resolutions(error: &anyhow::Error, arguments: &[OsString]) -> String {
    let Some(Error::AmbiguousDataset(ambiguity)) = error.downcast_ref() else {
        return String::new();
    };
    let words =
        Vec::from_iter(arguments.iter().skip(1).map(|argument| quote_path(argument.as_ref())));
    let lines = ambiguity.resolutions.iter().map(|resolution| {
        let flags = format_option(resolution.option, &resolution.values);
        let command = escape_controls(format_args!("flcnn {}{flags}", words.join(" ")));
        format!("\n{}:\n  {command}", escape_controls(&resolution.effect))
    });
    lines.collect()
}

fn get_flag_hint(setting: Setting) -> Option<&'static str> {
    Some(match setting {
        Setting::Memory => "raise --memory",
        Setting::Resume => "see --resume",
        Setting::KeepSums => "see --keep-sums",
        Setting::ValFraction => "see --val-fraction",
        Setting::ClassMap => "see --class-map",
        Setting::From => "see --from",
        Setting::GroupBy => "see --group-by",
    })
}
