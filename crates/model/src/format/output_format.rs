//! Validates the path of an output file: its extension, and the file that it would replace.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;

use flcnn_runtime::{Error, InputFile, Result, reject_special_file};
use image::ImageFormat;

use super::safetensors_reader::parse_header_length;

/// Covers the signatures of all output and image formats.
const SIGNATURE_LENGTH: u64 = 16;

/// Extensions that name a format, besides those in [`ImageFormat`]. Others, such as `.bin`, `.tmp`
/// or the `.5` of `model-0.5`, name no format and are valid for any output.
#[rustfmt::skip]
const FORMAT_EXTENSIONS: &[&str] = &[
    // Models
    "caffemodel", "ckpt", "dlc", "engine", "ggml", "gguf", "h5", "hdf5", "hef", "joblib", "keras",
    "lite", "litertlm", "mlmodel", "mlmodelc", "mlpackage", "mnn", "ncnn", "nnef", "onnx", "ort",
    "param", "pb", "pbtxt", "pdmodel", "pickle", "pkl", "plan", "pmml", "pt", "pt2", "pte", "pth",
    "ptl", "rknn", "rten", "safetensors", "skops", "tf", "tfjs", "tflite", "torchscript", "trt",
    // Arrays and tables
    "arrow", "csv", "db", "feather", "mat", "npy", "npz", "parquet", "sqlite", "tfrecord", "tsv",
    "xls", "xlsx",
    // Text and documents
    "htm", "html", "ipynb", "json", "jsonl", "md", "pdf", "py", "toml", "txt", "xml", "yaml", "yml",
    // Archives
    "7z", "bz2", "gz", "rar", "tar", "tgz", "xz", "zip", "zst",
    // Images
    "dcm", "dng", "heic", "heif", "jp2", "jxl", "psd", "svg",
];

/// The format of a file that is written to a user-specified path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputFormat {
    /// A model file.
    Safetensors,
    /// An exported model.
    Onnx,
    /// A NumPy array.
    Npy,
    /// A web page.
    Html,
}

impl OutputFormat {
    /// Fails if the extension of `path` names another format, or if writing there would replace a
    /// directory, a special file, or a file of another format, such as the model being exported.
    /// The content identifies that file, so links and renamed files are covered.
    pub fn validate_path(self, path: &Path) -> Result<()> {
        self.validate_extension(path)
            .and_then(|()| self.validate_existing_file(path))
            .map_err(|error| Error::file(path, error))
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Onnx => "onnx",
            Self::Npy => "npy",
            Self::Html => "html",
        }
    }

    fn from_signature(prefix: &[u8]) -> Option<Self> {
        match prefix {
            _ if parse_header_length(prefix).is_some() => Some(Self::Safetensors),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Some(Self::Npy),
            // ONNX has no magic number. These are the protobuf tags of its first two fields,
            // `ir_version` and `producer_name`.
            [0x08, _, 0x12, ..] => Some(Self::Onnx),
            _ => None,
        }
    }

    fn validate_extension(self, path: &Path) -> io::Result<()> {
        let extension = get_lowercase_extension(path);
        let is_format_extension = FORMAT_EXTENSIONS.contains(&extension.as_str())
            || ImageFormat::from_extension(&extension).is_some();
        if is_format_extension && extension != self.extension() {
            return Err(io::Error::other(format!(
                "the output format is {self}, but the extension .{extension} names another format; use .{}",
                self.extension()
            )));
        }
        Ok(())
    }

    fn validate_existing_file(self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return Err(io::Error::other("expected a file path, found a directory"));
        }
        reject_special_file(path)?;
        let mut file = match InputFile::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let prefix = file.read_prefix(SIGNATURE_LENGTH)?;
        let existing_format = match Self::from_signature(prefix) {
            Some(format) if format == self => return Ok(()),
            Some(format) => format!("is in {format} format"),
            None if image::guess_format(prefix).is_ok() => "is an image".into(),
            // A placeholder, such as a temporary file or a Git LFS pointer.
            None if prefix.is_empty() || get_lowercase_extension(path) == self.extension() => {
                return Ok(());
            }
            None => "is in another format".into(),
        };
        Err(io::Error::other(format!(
            "the existing file {existing_format}, so {self} output does not replace it; choose another path"
        )))
    }
}

impl fmt::Display for OutputFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Safetensors => "safetensors",
            Self::Onnx => "ONNX",
            Self::Npy => "NumPy",
            Self::Html => "HTML",
        })
    }
}

fn get_lowercase_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}
