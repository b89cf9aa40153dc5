//! Reads timm's `config.json`, for the properties of a model that its tensors do not determine.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

/// Several times the size of a configuration with the names of 21,841 classes.
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// `model_args` of all architectures that the tensors determine, or that affect only the classifier
/// or training.
const IGNORED_ARGUMENTS: [&str; 5] =
    ["drop_path_rate", "drop_rate", "global_pool", "in_chans", "num_classes"];

/// The input normalization for each RGB channel, for pixel values from 0 to 1.
#[derive(Clone, Copy, Deserialize)]
pub struct Normalization {
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl Normalization {
    pub const IMAGENET: Self = Self { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };
}

#[derive(Deserialize)]
pub struct TimmConfig {
    pub architecture: String,
    pub model_args: Option<Map<String, Value>>,
    pretrained_cfg: Option<Normalization>,
    /// Older exports have the keys of `pretrained_cfg` at the top level.
    #[serde(flatten)]
    top_level: Option<Normalization>,
}

impl TimmConfig {
    /// Fails if `is_supported` rejects the name and the value of an entry of `model_args`.
    pub fn validate_model_args(
        &self,
        is_supported: fn(&str, &Value) -> bool,
    ) -> Result<(), String> {
        for (name, value) in self.model_args.iter().flatten() {
            if !IGNORED_ARGUMENTS.contains(&name.as_str()) && !is_supported(name, value) {
                return Err(format!("unsupported model_args entry {name:?}: {value}"));
            }
        }
        Ok(())
    }

    /// Returns the validated input normalization.
    pub fn get_normalization(&self) -> Result<Normalization, String> {
        let normalization = self.pretrained_cfg.or(self.top_level);
        let Normalization { mean, std } =
            normalization.ok_or("expected `mean` and `std` in `pretrained_cfg`")?;
        let is_finite = mean.iter().chain(&std).all(|value| value.is_finite());
        if !is_finite || std.iter().any(|&value| value <= 0.0) {
            return Err(format!(
                "expected a finite `mean` and a positive `std`: {mean:?}, {std:?}"
            ));
        }
        Ok(Normalization { mean, std })
    }
}

/// Reads `NAME.config.json` beside the `weights_path` `NAME.safetensors`, or else `config.json`, and
/// passes it to `convert`.
pub fn load_config<T>(
    weights_path: &Path,
    convert: impl FnOnce(TimmConfig) -> Result<T, String>,
) -> Result<T, String> {
    let paths =
        [weights_path.with_extension("config.json"), weights_path.with_file_name("config.json")];
    let Some(path) = paths.iter().find(|path| path.exists()) else {
        return Err(format!(
            "cannot identify the architecture and normalization from the tensors alone; \
             save the model's timm config.json as {} or {}",
            paths[1].display(),
            paths[0].display()
        ));
    };
    read_config(path).and_then(convert).map_err(|reason| format!("{}: {reason}", path.display()))
}

fn read_config(path: &Path) -> Result<TimmConfig, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    serde_json::from_reader(BufReader::new(file.take(MAX_CONFIG_BYTES)))
        .map_err(|error| format!("invalid timm configuration: {error}"))
}
