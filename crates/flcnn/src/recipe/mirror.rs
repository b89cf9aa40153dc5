//! The setting for horizontal flip augmentation.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Whether half of the training images are flipped horizontally. In TOML: `true`, `false` or
/// `"auto"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "MirrorSchema", into = "MirrorSchema")]
pub enum Mirror {
    /// Flips are disabled.
    #[default]
    Off,
    /// Flips are enabled.
    On,
    /// Flips are enabled if a linear probe, run during planning, shows that they preserve the
    /// labels.
    Auto,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = r#"expected true, false or "auto""#)]
enum MirrorSchema {
    Auto,
    #[serde(untagged)]
    Boolean(bool),
}

impl From<bool> for Mirror {
    fn from(is_enabled: bool) -> Self {
        if is_enabled { Self::On } else { Self::Off }
    }
}

impl From<MirrorSchema> for Mirror {
    fn from(schema: MirrorSchema) -> Self {
        if let MirrorSchema::Boolean(is_enabled) = schema { is_enabled.into() } else { Self::Auto }
    }
}

impl From<Mirror> for MirrorSchema {
    fn from(mirror: Mirror) -> Self {
        if mirror == Mirror::Auto { Self::Auto } else { Self::Boolean(mirror == Mirror::On) }
    }
}

impl FromStr for Mirror {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err("use auto, on or off"),
        }
    }
}
