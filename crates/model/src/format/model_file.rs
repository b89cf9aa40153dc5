//! Encodes and decodes a model file: safetensors, with a JSON description as its only metadata entry.
//! The file contains no timestamp and no path, so equal models have equal files.

use std::collections::HashMap;
use std::fmt::Display;

use flcnn_runtime::{Error, Result, SufficientStatistics};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::Xxh3;

use super::migrate::migrate_model;
use super::safetensors_reader::{read_f32_tensor, read_tensor};
use super::schema::{Description, FORMAT_VERSION, ModelSchema};
use crate::model::{Head, Model};

pub(super) const METADATA_KEY: &str = "flcnn";
const CHECKSUM_TENSOR: &str = "checksum";
const CENTER_TENSOR: &str = "sums.centre";
const CLASS_TOTALS_TENSOR: &str = "sums.totals";
const CLASS_SUMS_TENSOR: &str = "sums.by_class";
const PACKED_GRAM_TENSOR: &str = "sums.triangle";

/// A tensor in the representation of the file.
struct EncodedTensor {
    name: String,
    dtype: Dtype,
    dimensions: Vec<usize>,
    bytes: Vec<u8>,
}

impl EncodedTensor {
    fn from_f32(name: String, dimensions: Vec<usize>, values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { name, dtype: Dtype::F32, dimensions, bytes }
    }

    fn from_bytes(name: &str, dtype: Dtype, bytes: Vec<u8>) -> Self {
        let dimensions = vec![bytes.len() * 8 / dtype.bitsize()];
        Self { name: name.into(), dtype, dimensions, bytes }
    }
}

impl Model {
    /// Parses the `bytes` of a model file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode_model(bytes).and_then(|(model, _)| require_head(model)).map_err(Error::InvalidInput)
    }

    /// Returns the bytes of the model file.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode_model(self).0
    }
}

/// Returns the bytes of the model file, and the checksum that they contain.
pub(super) fn encode_model(model: &Model) -> (Vec<u8>, u64) {
    let description =
        Description { format_version: FORMAT_VERSION, model: ModelSchema::from_model(model) };
    let description = serde_json::to_string(&description).expect("the schema is valid JSON");
    let mut tensors = Vec::new();
    for (graph, prefix) in model.graphs().zip(list_tensor_prefixes(model)) {
        for (node_index, tensor, values) in graph.iter_weights() {
            let name = format!("{prefix}.{node_index}.{}", tensor.name);
            tensors.push(EncodedTensor::from_f32(name, tensor.dimensions.clone(), values));
        }
    }
    if let Some(statistics) = model.ridge_state.as_ref().map(|state| &state.statistics) {
        for (name, values) in [
            (CENTER_TENSOR, &statistics.center),
            (CLASS_SUMS_TENSOR, &statistics.class_sums),
            (PACKED_GRAM_TENSOR, &*statistics.packed_gram),
        ] {
            tensors.push(EncodedTensor::from_f32(name.into(), vec![values.len()], values));
        }
        let bytes = statistics.class_totals.iter().flat_map(|total| total.to_le_bytes()).collect();
        tensors.push(EncodedTensor::from_bytes(CLASS_TOTALS_TENSOR, Dtype::F64, bytes));
    }
    let groups = model.novelty_detector.iter().flat_map(|detector| &detector.groups);
    for (index, group) in groups.enumerate() {
        let [mean_name, axes_name] = get_novelty_tensor_names(index);
        let size = group.mean.len();
        tensors.push(EncodedTensor::from_f32(mean_name, vec![size], &group.mean));
        tensors.push(EncodedTensor::from_f32(axes_name, vec![size, group.rank()], &group.axes));
    }
    let contents = tensors.iter().map(|tensor| (&tensor.name[..], &tensor.bytes[..]));
    let checksum = compute_checksum(&description, contents);
    tensors.push(EncodedTensor::from_bytes(
        CHECKSUM_TENSOR,
        Dtype::U64,
        checksum.to_le_bytes().into(),
    ));

    let views = tensors.iter().map(|EncodedTensor { name, dtype, dimensions, bytes }| {
        let view = TensorView::new(*dtype, dimensions.clone(), bytes);
        (name, view.expect("a tensor has its declared size"))
    });
    let metadata = HashMap::from([(METADATA_KEY.into(), description)]);
    let bytes = safetensors::serialize(views, Some(metadata));
    (bytes.expect("the header is far below the format's size limit"), checksum)
}

/// Returns the model in `bytes`, which may have no head, and its checksum.
pub(super) fn decode_model(bytes: &[u8]) -> Result<(Model, u64), String> {
    let describe_error = |error| format!("not a model file, or a truncated one ({error})");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(describe_error)?;
    let file = SafeTensors::deserialize(bytes).map_err(describe_error)?;
    let description = header.metadata().as_ref().and_then(|entries| entries.get(METADATA_KEY));
    let description = description.ok_or("a safetensors file, but no flcnn model")?;

    let (mut model, version) = parse_description(description)?;
    let checksum = verify_checksum(description, &file).map_err(describe_corruption)?;
    read_weights(&mut model, &file)
        .and_then(|()| read_statistics(&mut model, &file))
        .and_then(|()| read_novelty_detector(&mut model, &file))
        .and_then(|()| migrate_model(&mut model, &file, version))
        .map_err(describe_corruption)?;
    Ok((model, checksum))
}

/// Returns the model of the JSON `description`, with empty tensors, and its format version.
pub(super) fn parse_description(description: &str) -> Result<(Model, u32), String> {
    // The version is validated first, because a newer schema may fail to parse.
    let Description::<serde_json::Value> { format_version, model } =
        serde_json::from_str(description).map_err(describe_corruption)?;
    if !(1..=FORMAT_VERSION).contains(&format_version) {
        return Err(format!(
            "the file has format {format_version}, and this flcnn reads formats up to \
             {FORMAT_VERSION}; use a newer flcnn"
        ));
    }
    let schema: ModelSchema = serde_json::from_value(model).map_err(describe_corruption)?;
    Ok((schema.into_model().map_err(describe_corruption)?, format_version))
}

pub(super) fn require_head(model: Model) -> Result<Model, String> {
    if model.heads.is_empty() {
        return Err(describe_corruption("expected at least one head"));
    }
    Ok(model)
}

fn read_weights(model: &mut Model, file: &SafeTensors) -> Result<(), String> {
    let prefixes = list_tensor_prefixes(model);
    for (graph, prefix) in model.graphs_mut().zip(prefixes) {
        for (node_index, tensor, values) in graph.iter_weights_mut() {
            let name = format!("{prefix}.{node_index}.{}", tensor.name);
            let dimensions;
            (dimensions, *values) = read_f32_tensor(file, &name)?;
            if dimensions != tensor.dimensions {
                let expected = &tensor.dimensions;
                return Err(format!("`{name}`: expected shape {expected:?}, found {dimensions:?}"));
            }
        }
    }
    Ok(())
}

fn read_statistics(model: &mut Model, file: &SafeTensors) -> Result<(), String> {
    let Some(state) = &mut model.ridge_state else { return Ok(()) };
    state.statistics = SufficientStatistics {
        center: read_f32_tensor(file, CENTER_TENSOR)?.1,
        class_totals: read_tensor(file, CLASS_TOTALS_TENSOR, Dtype::F64, f64::from_le_bytes)?.1,
        class_sums: read_f32_tensor(file, CLASS_SUMS_TENSOR)?.1,
        packed_gram: read_f32_tensor(file, PACKED_GRAM_TENSOR)?.1.into(),
    };
    let feature_count = model.heads.iter().map(Head::feature_count).sum();
    let class_count = model.classes.len();
    if !state.statistics.has_dimensions(feature_count, class_count) {
        return Err(format!(
            "expected sufficient statistics for {feature_count} features and {class_count} classes"
        ));
    }
    Ok(())
}

fn read_novelty_detector(model: &mut Model, file: &SafeTensors) -> Result<(), String> {
    let Some(mut detector) = model.novelty_detector.take() else { return Ok(()) };
    let sizes = detector.inputs.list_group_sizes(model).unwrap_or_default();
    for (index, (group, size)) in detector.groups.iter_mut().zip(sizes).enumerate() {
        let [mean_name, axes_name] = get_novelty_tensor_names(index);
        let dimensions;
        group.mean = read_f32_tensor(file, &mean_name)?.1;
        (dimensions, group.axes) = read_f32_tensor(file, &axes_name)?;
        if group.mean.len() != size || dimensions != [size, group.rank()] {
            return Err(format!("`{mean_name}` and `{axes_name}`: expected {size} rows"));
        }
    }
    model.novelty_detector = Some(detector);
    Ok(())
}

fn get_novelty_tensor_names(group_index: usize) -> [String; 2] {
    ["mean", "axes"].map(|name| format!("novelty.{group_index}.{name}"))
}

/// Returns the prefix of the tensor names for each of [`Model::graphs`].
fn list_tensor_prefixes(model: &Model) -> Vec<String> {
    let units = (0..model.units.len()).map(|index| format!("units.{index}"));
    units.chain((0..model.heads.len()).map(|index| format!("heads.{index}"))).collect()
}

/// Returns the checksum that `file` stores, if it matches the content.
fn verify_checksum(description: &str, file: &SafeTensors) -> Result<u64, String> {
    let tensors = file.iter().filter(|&(name, _)| name != CHECKSUM_TENSOR);
    let checksum = compute_checksum(description, tensors.map(|(name, view)| (name, view.data())));
    if read_tensor(file, CHECKSUM_TENSOR, Dtype::U64, u64::from_le_bytes)?.1 != [checksum] {
        return Err("the checksum does not match the content".into());
    }
    Ok(checksum)
}

/// Returns the XXH3 hash of `description`, followed by the bytes of `tensors` in name order.
fn compute_checksum<'a>(
    description: &str,
    tensors: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> u64 {
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|(name, _)| *name);
    let mut hasher = Xxh3::new();
    hasher.update(description.as_bytes());
    tensors.iter().for_each(|(_, bytes)| hasher.update(bytes));
    hasher.digest()
}

fn describe_corruption(reason: impl Display) -> String {
    format!("the model is corrupt: {reason}")
}
