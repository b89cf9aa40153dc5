//! The dimensions of one image or feature map.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The dimensions of one image, whose values are stored in HWC order (channels last).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
    /// The number of values per pixel.
    pub channels: usize,
}

impl Shape {
    /// Returns the shape `height` × `width` × `channels`.
    pub const fn new(height: usize, width: usize, channels: usize) -> Self {
        Self { height, width, channels }
    }

    /// Returns `height` × `width`.
    pub const fn pixel_count(self) -> usize {
        self.height * self.width
    }

    /// Returns `height` × `width` × `channels`.
    pub const fn value_count(self) -> usize {
        self.pixel_count() * self.channels
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{}×{}×{}", self.height, self.width, self.channels))
    }
}
