//! The setting for the standardization of input images.

use serde::{Deserialize, Serialize};

/// The statistics that standardize an input image. In TOML: `true`, `false` or `"image"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StandardizationSchema", into = "StandardizationSchema")]
pub enum Standardization {
    /// Pixels range from 0 to 1.
    Off,
    /// The mean and the standard deviation of each channel, over the training images.
    #[default]
    Dataset,
    /// The mean and the standard deviation of the image itself, over all channels.
    Image,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = r#"expected true, false or "image""#)]
enum StandardizationSchema {
    Image,
    #[serde(untagged)]
    Boolean(bool),
}

impl From<StandardizationSchema> for Standardization {
    fn from(schema: StandardizationSchema) -> Self {
        match schema {
            StandardizationSchema::Image => Self::Image,
            StandardizationSchema::Boolean(true) => Self::Dataset,
            StandardizationSchema::Boolean(false) => Self::Off,
        }
    }
}

impl From<Standardization> for StandardizationSchema {
    fn from(standardization: Standardization) -> Self {
        match standardization {
            Standardization::Image => Self::Image,
            other => Self::Boolean(other == Standardization::Dataset),
        }
    }
}
