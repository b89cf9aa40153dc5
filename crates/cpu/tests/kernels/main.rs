//! Integration tests of the CPU kernels.

mod activations;
mod conformance;
mod denormals;
mod reduced_precision;

use std::io::Write;

/// Prints `message` even if the test passes.
#[expect(clippy::explicit_write, reason = "the test harness captures the output of `eprintln!`")]
fn print_uncaptured(message: &str) {
    writeln!(std::io::stderr(), "{message}").unwrap();
}
