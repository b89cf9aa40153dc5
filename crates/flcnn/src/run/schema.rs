//! The schema of `state/run.json`, and the migration of its older formats. Field order and
//! serialized names are part of the format.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use flcnn_compute::Precision;
use flcnn_data::LabelOptions;
use flcnn_image::Preprocessing;
use flcnn_runtime::escape::{escape_path, unescape_path};
use flcnn_runtime::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::config::RunConfig;
use crate::events::StageReport;
use crate::planning::Options;
use crate::report::Conclusion;

/// The format of new runs. Every earlier format can be resumed, and keeps its version number.
pub const FORMAT_VERSION: u32 = 3;

#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    pub format_version: u32,
    #[serde(rename = "job")]
    pub config: ConfigRecord,
    pub data_name: String,
    pub notes: Vec<String>,
    pub classes: Vec<String>,
    pub preprocessing: Preprocessing,
    pub recipe_name: String,
    /// The recipe, with all sizes resolved.
    #[serde(rename = "recipe")]
    pub recipe_toml: String,
    /// The escaped directory that relative paths in the recipe are resolved against.
    #[serde(rename = "working_folder")]
    pub working_directory: String,
    /// The digest of each auxiliary dataset, by name.
    #[serde(rename = "targets")]
    pub auxiliary_digests: BTreeMap<String, u64>,
    #[serde(rename = "borrowed")]
    pub pretrained_unit_count: usize,
    /// Whether `state/folds.json` assigns the training images to cross-validation folds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_folds: bool,
    /// The finished stages, in the schema of the `--json` output.
    pub stages: Vec<StageReport>,
    /// Set once all outputs of the finished run are written. Formats 1 and 2 have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conclusion: Option<Conclusion>,
}

/// The stored form of a [`RunConfig`].
#[derive(Serialize, Deserialize)]
pub struct ConfigRecord {
    #[serde(rename = "data")]
    escaped_data_path: Option<String>,
    #[serde(default)]
    label_options: LabelOptions,
    #[serde(rename = "held_out")]
    is_val_held_out: bool,
    #[serde(rename = "device")]
    device_name: String,
    #[serde(rename = "threads")]
    thread_count: usize,
    #[serde(rename = "ranks")]
    world_size: usize,
    precision: Precision,
    #[serde(rename = "checkpoint_every")]
    checkpoint_interval: Duration,
    options: OptionsRecord,
}

#[derive(Serialize, Deserialize)]
struct OptionsRecord {
    seed: u64,
    end_to_end: bool,
    #[serde(rename = "memory")]
    memory_budget: Option<usize>,
    #[serde(rename = "time")]
    time_budget: Option<Duration>,
}

impl RunRecord {
    /// Parses `bytes` in any supported format. `path` is used only in errors.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        let to_error = |error| Error::file(path, format!("the run is corrupt: {error}"));
        let mut record: Value = serde_json::from_slice(bytes).map_err(to_error)?;
        if let Some(version) = record["format_version"].as_u64()
            && version > FORMAT_VERSION.into()
        {
            let reason = format!(
                "the run has format version {version}, expected at most {FORMAT_VERSION}; resume it \
                 with a newer flcnn"
            );
            return Err(Error::file(path, reason));
        }
        migrate_record(&mut record);
        serde_json::from_value(record).map_err(to_error)
    }

    /// Returns whether the outputs are complete, provided that no stage or fold remains.
    pub fn is_assessed(&self) -> bool {
        self.conclusion.is_some() || self.format_version < 3
    }

    /// Returns whether `auxiliary_digests` can be recomputed. Formats 1 and 2 hashed validation
    /// splits that an earlier duplicate detector made, so a different digest proves no change.
    pub fn has_reproducible_digests(&self) -> bool {
        self.format_version >= 3
    }
}

/// Inserts the keys that older formats lack, with the values that those formats imply. Optional keys
/// need no entry.
fn migrate_record(record: &mut Value) {
    insert_missing_keys(record, &json!({ "working_folder": "", "targets": {}, "borrowed": 0 }));
    if let Some(config) = record.get_mut("job") {
        insert_missing_keys(config, &json!({ "ranks": 1 }));
    }
    let stage_defaults =
        json!({ "fine_tuned": false, "adopted": true, "share": 1.0, "candidates": [] });
    for stage in record.get_mut("stages").and_then(Value::as_array_mut).into_iter().flatten() {
        insert_missing_keys(stage, &stage_defaults);
    }
}

fn insert_missing_keys(object: &mut Value, defaults: &Value) {
    if let (Value::Object(object), Value::Object(defaults)) = (object, defaults) {
        for (key, value) in defaults {
            object.entry(key).or_insert_with(|| value.clone());
        }
    }
}

impl From<&RunConfig> for ConfigRecord {
    fn from(config: &RunConfig) -> Self {
        let Options { seed, end_to_end, memory_budget, time_budget, .. } = config.options;
        Self {
            escaped_data_path: config.data_path.as_deref().map(|path| escape_path(path).into()),
            label_options: config.label_options.clone(),
            is_val_held_out: config.is_val_held_out,
            device_name: config.device_name.clone(),
            thread_count: config.thread_count,
            world_size: config.world_size,
            precision: config.precision,
            checkpoint_interval: config.checkpoint_interval,
            options: OptionsRecord { seed, end_to_end, memory_budget, time_budget },
        }
    }
}

impl From<&ConfigRecord> for RunConfig {
    fn from(record: &ConfigRecord) -> Self {
        let OptionsRecord { seed, end_to_end, memory_budget, time_budget } = record.options;
        Self {
            data_path: record.escaped_data_path.as_deref().map(unescape_path),
            label_options: record.label_options.clone(),
            is_val_held_out: record.is_val_held_out,
            device_name: record.device_name.clone(),
            // The file stores the device type only as the first word of the name.
            uses_gpu: !record.device_name.starts_with("cpu"),
            thread_count: record.thread_count,
            world_size: record.world_size,
            precision: record.precision,
            checkpoint_interval: record.checkpoint_interval,
            options: Options { seed, end_to_end, memory_budget, time_budget, ..Options::default() },
        }
    }
}
