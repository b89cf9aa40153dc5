//! The `flcnn` binary.

fn main() -> std::process::ExitCode {
    flcnn_cli::run(std::env::args_os()).into()
}
