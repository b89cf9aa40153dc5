//! The source and destination pixel indices of a direct convolution.
//!
//! The backward pass uses a polyphase decomposition: a stride of s gives s phases along each axis.
//! All input pixels of one phase use the same taps, so each phase is a separate GEMM and no
//! inserted zero is multiplied.

use flcnn_compute::Axis;

use super::{Direction, Geometry};

/// How a pass slides its window along one axis. Each window position writes one pixel per phase.
pub struct AxisIndexing {
    pub position_count: usize,
    /// The first source pixel of position 0. Negative values are in the padding.
    pub src_start: isize,
    /// The number of source pixels between consecutive positions.
    pub stride: usize,
    /// The number of source pixels that one position reads.
    pub window_size: usize,
    /// The taps of each phase, as (index in the window, index in the kernel).
    pub phases: Vec<Vec<(usize, usize)>>,
}

impl AxisIndexing {
    /// Returns the indexing of the rows and of the columns.
    pub fn from_geometry(geometry: Geometry, direction: Direction) -> [Self; 2] {
        let Geometry { input, window, .. } = geometry;
        [(window.rows, input.height), (window.columns, input.width)]
            .map(|(axis, input_len)| Self::new(axis, input_len, direction))
    }

    fn new(axis: Axis, input_len: usize, direction: Direction) -> Self {
        let Axis { size, stride, padding_before: padding, .. } = axis;
        if direction == Direction::Forward {
            let phases = vec![(0..size).map(|tap| (tap, tap)).collect()];
            let position_count = axis.output_length(input_len);
            let src_start = -(padding as isize);
            return Self { position_count, src_start, stride, window_size: size, phases };
        }
        // Tap t connects input pixel i to output (i + padding − t) / stride, if that is an integer.
        let src_padding = (size - 1 - padding) / stride;
        let list_taps = |phase: usize| {
            let locate_tap = move |tap: usize| {
                let offset = (src_padding * stride + phase + padding).checked_sub(tap)?;
                offset.is_multiple_of(stride).then_some((offset / stride, tap))
            };
            (0..size).rev().filter_map(locate_tap).collect()
        };
        Self {
            position_count: input_len.div_ceil(stride),
            src_start: -(src_padding as isize),
            stride: 1,
            window_size: src_padding + padding.div_ceil(stride) + 1,
            phases: (0..stride).map(list_taps).collect(),
        }
    }

    /// Returns the number of source pixels that `position_count` consecutive positions read.
    pub fn get_src_extent(&self, position_count: usize) -> usize {
        (position_count - 1) * self.stride + self.window_size
    }

    /// Returns the number of source pixels, including padding, that all positions read.
    pub fn padded_len(&self) -> usize {
        self.get_src_extent(self.position_count)
    }
}
