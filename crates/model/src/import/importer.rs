//! The interface by which an architecture converts a published checkpoint to units.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use flcnn_compute::Shape;

use super::checkpoint::Checkpoint;
use super::graph_builder::GraphBuilder;
use crate::model::{Origin, Unit};

/// The value that model files store as the solver of an imported unit.
pub const PRETRAINED_SOLVER: &str = "its makers";

/// An architecture with its input normalization. Unit numbers are one-based.
pub trait BackboneImporter {
    /// Returns the number of units that a checkpoint is divided into.
    fn unit_count(&self) -> usize {
        4
    }

    /// Returns the height and width of the images that the checkpoint was trained on.
    fn native_image_side(&self) -> usize {
        224
    }

    /// Returns the name of the classifier's bias, whose length is the class count of pretraining.
    fn classifier_bias_name(&self) -> &'static str;

    /// Fails if the checkpoint does not match the configured architecture.
    fn validate_checkpoint(&self, _checkpoint: &Checkpoint) -> Result<(), String> {
        Ok(())
    }

    /// Returns whether the unit with `unit_number` must consume the tensor `tensor_name`.
    fn is_unit_tensor(&self, unit_number: usize, tensor_name: &str) -> bool;

    /// Adds the layers of the unit with `unit_number` to `builder`. The first unit takes pixels from 0
    /// to 1, and starts with the input normalization.
    fn build_unit(&self, unit_number: usize, builder: &mut GraphBuilder) -> Result<(), String>;
}

/// Reads the units with `unit_numbers` from the safetensors file at `path`. The first of them takes
/// `input_shape`. If `origin` is `None`, it is derived from the file.
pub fn import_checkpoint(
    importer: &dyn BackboneImporter,
    path: &Path,
    unit_numbers: RangeInclusive<usize>,
    mut input_shape: Shape,
    origin: Option<Origin>,
) -> Result<Vec<Unit>, String> {
    let checkpoint = Checkpoint::open(path).map_err(|error| error.to_string())?;
    importer.validate_checkpoint(&checkpoint)?;
    let bias_dimensions = checkpoint.get_dimensions(importer.classifier_bias_name());
    let origin = origin.unwrap_or_else(|| Origin {
        data: path.file_stem().unwrap_or_default().to_string_lossy().into(),
        image_count: 0,
        class_count: bias_dimensions.map_or(0, |dimensions| dimensions.iter().product()),
        solver: PRETRAINED_SOLVER.into(),
    });
    let mut units = Vec::new();
    for number in unit_numbers {
        let mut unread_names = BTreeSet::from_iter(checkpoint.list_tensor_names());
        // PyTorch's batch norms store a step counter, which inference does not use.
        unread_names.retain(|name| {
            importer.is_unit_tensor(number, name) && !name.ends_with("num_batches_tracked")
        });
        let mut builder = GraphBuilder::new(&checkpoint, unread_names, input_shape);
        importer
            .build_unit(number, &mut builder)
            .map_err(|reason| format!("stage {number}: {reason}"))?;
        let graph = builder.finish()?;
        input_shape = graph.output_shape();
        units.push(Unit::new(graph, origin.clone()));
    }
    Ok(units)
}
