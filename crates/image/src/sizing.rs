//! Selects the height and the width that the images of a dataset are resized to.

use flcnn_compute::Shape;

use crate::error::DataError;
use crate::preprocessing::Preprocessing;

/// The approximate number of image headers that are read to estimate the median size.
pub const SIZE_SAMPLE_COUNT: usize = 200;

const MAX_AUTO_SIDE: usize = 64;
const MIN_AUTO_SIDE: usize = 8;

/// The rule that determines the [`Preprocessing`] of a dataset.
// The `Debug` output is part of the key of image cache entries.
#[derive(Clone, Debug, PartialEq)]
pub enum Sizing {
    /// Arrays keep their size. Image files get their median height and width, scaled down until
    /// the longer side is at most 64, with no side under 8. The bands, the background and the value
    /// ranges are inferred from the training images.
    Auto,
    /// Like `Auto`, except that images with at least 96×96 pixels become squares for pretrained
    /// units. Their side is 160, or 128 if that keeps the dataset within `pixels`.
    Photos {
        /// The target pixel count of all images together.
        pixels: u64,
    },
    /// A fixed size. The other settings are inferred as for `Auto`.
    Size {
        /// The number of rows.
        height: usize,
        /// The number of columns.
        width: usize,
    },
    /// Exactly these settings, as a trained model requires.
    Like(Preprocessing),
}

impl Sizing {
    /// Returns whether an image has at least 96×96 pixels, and no side under 24.
    pub fn is_large([height, width]: [usize; 2]) -> bool {
        height * width >= 96 * 96 && height.min(width) >= 24
    }

    /// Returns the height and width for `image_count` images of `median_size`, or `None` if the rule
    /// of [`Self::Auto`] applies.
    pub fn resolve_size(&self, median_size: [usize; 2], image_count: usize) -> Option<[usize; 2]> {
        match *self {
            Self::Photos { pixels } if Self::is_large(median_size) => {
                let max_side = (pixels / image_count.max(1) as u64).isqrt() as usize;
                Some([(max_side / 32 * 32).clamp(128, 160); 2])
            }
            _ => self.to_fixed_preprocessing().map(|fixed| [fixed.shape.height, fixed.shape.width]),
        }
    }

    /// Fails if a fixed size or fixed settings are out of range.
    pub fn validate(&self) -> Result<(), DataError> {
        let fixed = self.to_fixed_preprocessing();
        fixed.map_or(Ok(()), |fixed| fixed.validate()).map_err(DataError::Invalid)
    }

    /// Returns settings of the requested size, or `None` if the size depends on the images.
    pub fn to_fixed_preprocessing(&self) -> Option<Preprocessing> {
        match *self {
            Self::Auto | Self::Photos { .. } => None,
            Self::Size { height, width } => Some(Preprocessing::new(Shape::new(height, width, 3))),
            Self::Like(ref preprocessing) => Some(preprocessing.clone()),
        }
    }
}

/// Returns the median height and the median width of `sizes`, or zeros if `sizes` is empty.
pub fn compute_median_size(sizes: &[[usize; 2]]) -> [usize; 2] {
    [0, 1].map(|axis| {
        let mut sides = Vec::from_iter(sizes.iter().map(|size| size[axis]));
        sides.sort_unstable();
        sides.get(sides.len() / 2).copied().unwrap_or(0)
    })
}

/// Returns the size that [`Sizing::Auto`] selects for image files of this median size.
pub fn compute_auto_size([height, width]: [usize; 2]) -> [usize; 2] {
    let longest_side = height.max(width).max(MAX_AUTO_SIDE);
    let scale = |side: usize| (side * MAX_AUTO_SIDE + longest_side / 2) / longest_side;
    [height, width].map(|side| scale(side).max(MIN_AUTO_SIDE))
}
