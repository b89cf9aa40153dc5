//! Reads a safetensors file only after its header is validated, so that rejecting a wrong file
//! takes no time or memory in proportion to its size.
//!
//! The format is a little-endian `u64`, a JSON header of that length, and the tensor data.

use std::io::{self, ErrorKind};
use std::path::Path;

use flcnn_runtime::InputFile;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};

const LENGTH_FIELD_SIZE: u64 = size_of::<u64>() as u64;
/// The limit of the `safetensors` crate.
const MAX_HEADER_LENGTH: u64 = 100_000_000;

/// Returns the length of the JSON header, if `prefix` starts like a safetensors file.
pub(super) fn parse_header_length(prefix: &[u8]) -> Option<u64> {
    let (length_field, header) = prefix.split_first_chunk()?;
    let header_length = u64::from_le_bytes(*length_field);
    (header.starts_with(b"{") && header_length <= MAX_HEADER_LENGTH).then_some(header_length)
}

/// Returns the header of `file`, and the file size that it declares. If `metadata_key` is given, the
/// header must have a metadata entry of that name.
pub(crate) fn read_header(
    file: &mut InputFile,
    metadata_key: Option<&str>,
) -> io::Result<(Metadata, u64)> {
    let header_length = parse_header_length(file.read_prefix(LENGTH_FIELD_SIZE + 1)?)
        .ok_or_else(|| io::Error::other("no model file: expected a safetensors header"))?;
    let data_offset = LENGTH_FIELD_SIZE + header_length;
    let prefix = file.read_prefix(data_offset)?;
    if (prefix.len() as u64) < data_offset {
        return Err(io::Error::other("the file is truncated within its safetensors header"));
    }
    let header: Metadata = serde_json::from_slice(&prefix[LENGTH_FIELD_SIZE as usize..])
        .map_err(|error| io::Error::other(format!("corrupt safetensors header: {error}")))?;
    if let Some(key) = metadata_key
        && !header.metadata().as_ref().is_some_and(|entries| entries.contains_key(key))
    {
        return Err(io::Error::other(format!(
            "a safetensors file, but no flcnn model: its metadata has no `{key}` entry"
        )));
    }

    let expected_size = data_offset.saturating_add(header.data_len() as u64);
    file.size().map_or(Ok(()), |size| validate_size(size, expected_size))?;
    Ok((header, expected_size))
}

/// Returns the bytes of the safetensors file or pipe at `path`, after [`read_header`] accepts it.
pub(super) fn read_safetensors(path: &Path, metadata_key: Option<&str>) -> io::Result<Vec<u8>> {
    let mut file = InputFile::open(path)?;
    let (_, expected_size) = read_header(&mut file, metadata_key)?;
    let bytes = file.read_all(expected_size).map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => describe_trailing_data(expected_size),
        _ => error,
    })?;
    validate_size(bytes.len() as u64, expected_size)?;
    Ok(bytes)
}

/// Returns the dimensions and the values of the tensor `name`. `decode` converts one value of `dtype`.
pub(super) fn read_tensor<T, const N: usize>(
    file: &SafeTensors,
    name: &str,
    dtype: Dtype,
    decode: impl Fn([u8; N]) -> T,
) -> Result<(Vec<usize>, Vec<T>), String> {
    let view = file.tensor(name).ok().filter(|view| view.dtype() == dtype);
    let view = view.ok_or_else(|| format!("expected a tensor `{name}` of type {dtype}"))?;
    Ok((view.shape().into(), view.data().as_chunks().0.iter().copied().map(decode).collect()))
}

/// Calls [`read_tensor`] for `f32` values.
pub(super) fn read_f32_tensor(
    file: &SafeTensors,
    name: &str,
) -> Result<(Vec<usize>, Vec<f32>), String> {
    read_tensor(file, name, Dtype::F32, f32::from_le_bytes)
}

fn validate_size(size: u64, expected_size: u64) -> io::Result<()> {
    if size < expected_size {
        return Err(io::Error::other(format!(
            "the file is truncated: its header declares {expected_size} bytes, found {size}"
        )));
    }
    if size > expected_size { Err(describe_trailing_data(expected_size)) } else { Ok(()) }
}

fn describe_trailing_data(expected_size: u64) -> io::Error {
    io::Error::other(format!(
        "the file is longer than the {expected_size} bytes that its header declares"
    ))
}
