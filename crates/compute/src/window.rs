//! The sliding-window geometry of convolution and pooling.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Shape;

/// The size, stride and padding of a window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Axis {
    /// The window size in pixels.
    pub size: usize,
    /// The distance in pixels between consecutive window positions.
    pub stride: usize,
    /// The top or left padding.
    #[serde(rename = "before")]
    pub padding_before: usize,
    /// The bottom or right padding.
    #[serde(rename = "after")]
    pub padding_after: usize,
}

impl Axis {
    /// Returns an axis with "valid" padding, which is none.
    pub const fn valid(size: usize, stride: usize) -> Self {
        Self { size, stride, padding_before: 0, padding_after: 0 }
    }

    /// Returns an axis with TensorFlow's "same" padding: the output length is `input_length`
    /// divided by `stride`, rounded up, and an odd padding pixel goes at the end.
    pub fn same(size: usize, stride: usize, input_length: usize) -> Self {
        let last_start = (input_length.div_ceil(stride) - 1) * stride;
        let padding = size.saturating_sub(input_length - last_start);
        Self { size, stride, padding_before: padding / 2, padding_after: padding - padding / 2 }
    }

    /// Returns the number of window positions on `input_length` pixels, or 0 if the window is
    /// larger than the padded input.
    pub fn output_length(self, input_length: usize) -> usize {
        let padded_length = input_length + self.padding_before + self.padding_after;
        padded_length.checked_sub(self.size).map_or(0, |max_start| max_start / self.stride + 1)
    }

    /// Returns the input pixels that the window covers at `output_index`, excluding padding.
    #[inline]
    pub fn input_range(self, output_index: usize, input_length: usize) -> Range<usize> {
        let start = output_index * self.stride;
        start.saturating_sub(self.padding_before)
            ..(start + self.size - self.padding_before).min(input_length)
    }
}

/// A sliding window. Its padding is smaller than its size, so it always covers an input pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// The vertical axis.
    pub rows: Axis,
    /// The horizontal axis.
    pub columns: Axis,
}

impl Window {
    /// The 1×1 window with stride 1.
    pub const POINTWISE: Self = Self::square(Axis::valid(1, 1));

    /// Returns the window that uses `axis` in both dimensions.
    pub const fn square(axis: Axis) -> Self {
        Self { rows: axis, columns: axis }
    }

    /// Returns the window that covers all of `input`, for a dense layer or global pooling.
    pub const fn global(input: Shape) -> Self {
        Self { rows: Axis::valid(input.height, 1), columns: Axis::valid(input.width, 1) }
    }

    /// Returns the number of pixels in the window.
    pub const fn tap_count(self) -> usize {
        self.rows.size * self.columns.size
    }

    /// Returns the output shape for `input`, with `channel_count` channels.
    pub fn output_shape(self, input: Shape, channel_count: usize) -> Shape {
        let height = self.rows.output_length(input.height);
        Shape::new(height, self.columns.output_length(input.width), channel_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_lengths_match_table_3_of_the_paper() {
        assert_eq!(Axis::valid(5, 2).output_length(91), 44);
        let pool = Axis::same(5, 2, 44);
        assert_eq!((pool.padding_before, pool.padding_after, pool.output_length(44)), (1, 2, 22));
        assert_eq!(Axis::same(5, 1, 22).output_length(22), 22);
    }

    #[test]
    fn input_range_excludes_padding() {
        let axis = Axis::same(3, 2, 5);
        let ranges = (0..axis.output_length(5)).map(|index| axis.input_range(index, 5));
        assert_eq!(Vec::from_iter(ranges), [0..2, 1..4, 3..5]);
        assert_eq!(Axis::valid(3, 1).output_length(2), 0);
    }
}
