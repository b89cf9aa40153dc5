//! Model files, their fingerprint files, and ONNX export. All files are written atomically.

mod fingerprint_file;
mod migrate;
mod model_file;
mod model_io;
mod onnx;
mod output_format;
mod run_layout;
mod safetensors_reader;
mod schema;

pub use fingerprint_file::write_fingerprint_file;
pub use output_format::OutputFormat;
pub use run_layout::{get_run_fingerprint_path, get_run_model_path, resolve_model_path};
pub(crate) use safetensors_reader::read_header;
pub use schema::FORMAT_VERSION;
