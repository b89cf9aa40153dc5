//! Upgrades a model that was read from a file of an earlier format.
//!
//! | Format | Change | Migration of earlier files |
//! |---|---|---|
//! | 2 | Sufficient statistics | None: they are optional |
//! | 3 | Bit depth and black background | None: the schema defaults to 16 bits |
//! | 4 | Concatenation, and the tensor `sums.images` | All training images are in the statistics |
//! | 5 | Array encoding | None: it is optional |
//! | 6 | Fingerprint file, `indexed_class_count` and band scaling | Hashes are read from tensors; all classes are indexed |

use flcnn_image::{TrainingImage, TrainingSet, Usage};
use safetensors::{Dtype, SafeTensors};

use super::safetensors_reader::read_tensor;
use crate::model::Model;

/// The pixel hashes of all training images, in formats 1 to 5.
const TRAINING_HASHES_TENSOR: &str = "trained_on";
/// The pixel hashes of the images in the sufficient statistics, in formats 4 and 5.
const STATISTICS_HASHES_TENSOR: &str = "sums.images";

/// Completes `model`, which was read from `file` in format `version`.
pub(super) fn migrate_model(
    model: &mut Model,
    file: &SafeTensors,
    version: u32,
) -> Result<(), String> {
    if version < 6 {
        model.training_set = read_embedded_hashes(file, version, model.can_be_updated())?.into();
        // These formats do not record the label encoding, so numeric labels keep matching by index.
        model.indexed_class_count = model.classes.len();
    }
    Ok(())
}

fn read_embedded_hashes(
    file: &SafeTensors,
    version: u32,
    has_statistics: bool,
) -> Result<TrainingSet, String> {
    let mut tensors = vec![(TRAINING_HASHES_TENSOR, Usage::Units)];
    if has_statistics {
        let name = if version < 4 { TRAINING_HASHES_TENSOR } else { STATISTICS_HASHES_TENSOR };
        tensors.push((name, Usage::Statistics { label: None }));
    }
    let mut training_set = TrainingSet::default();
    for (name, usage) in tensors {
        for hash in read_tensor(file, name, Dtype::U64, u64::from_le_bytes)?.1 {
            training_set.images.insert(hash, TrainingImage { usage, thumbnail: None });
        }
    }
    Ok(training_set)
}
