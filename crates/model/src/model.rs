//! A trained network, with the metadata that prediction, evaluation and updates need.

use std::sync::Arc;

use flcnn_compute::Shape;
use flcnn_image::{Preprocessing, TrainingSet};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::graph::Graph;
use crate::import::PRETRAINED_SOLVER;
use crate::novelty::NoveltyDetector;
use crate::ridge_state::RidgeState;

/// A sequence of frozen units, and heads whose weighted logits are summed.
///
/// Code that modifies a model must keep the shapes of its units, heads and classes consistent.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) classes: Vec<String>,
    pub(crate) preprocessing: Preprocessing,
    pub(crate) units: Vec<Unit>,
    pub(crate) heads: Vec<Head>,
    /// The state of the last fit, if the model can be updated.
    pub ridge_state: Option<RidgeState>,
    /// Scores how unlike the training images an image is. Training adds it to its final model, and
    /// code that modifies a unit or a head must remove it.
    pub novelty_detector: Option<NoveltyDetector>,
    /// Whether validation accuracy selected the depth, the stage or any unit.
    pub is_selected_by_validation: bool,
    /// The conversion of the training arrays to images and class names.
    pub array_encoding: ArrayEncoding,
    /// The number of leading classes whose index is the label index of the training data.
    pub indexed_class_count: usize,
    /// The fingerprints by which evaluation and updates detect the training images.
    pub training_set: Arc<TrainingSet>,
}

/// Compares the content of the model files, which excludes the fingerprints.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            classes,
            preprocessing,
            units,
            heads,
            ridge_state,
            novelty_detector,
            is_selected_by_validation,
            array_encoding,
            indexed_class_count,
            training_set: _,
        } = self;
        *classes == other.classes
            && *preprocessing == other.preprocessing
            && *units == other.units
            && *heads == other.heads
            && *ridge_state == other.ridge_state
            && *novelty_detector == other.novelty_detector
            && *is_selected_by_validation == other.is_selected_by_validation
            && *array_encoding == other.array_encoding
            && *indexed_class_count == other.indexed_class_count
    }
}

/// The conversion of training arrays, which a program must repeat to predict on arrays.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArrayEncoding {
    /// The array values that map to black and to white. `None` for the standard range of the type.
    pub range: Option<[f64; 2]>,
    /// The type of the original labels: `int`, `float` or `bool`. `None` for strings.
    pub label_type: Option<String>,
}

/// A frozen part of a network.
#[derive(Clone, Debug)]
pub struct Unit {
    /// The layers and their weights.
    pub graph: Graph,
    /// The data and the solver that trained the unit.
    pub origin: Origin,
    /// Whether this process took the unit from another model. Model files do not store this.
    pub is_imported: bool,
}

/// Compares the content of the model files.
impl PartialEq for Unit {
    fn eq(&self, Self { graph, origin, is_imported: _ }: &Self) -> bool {
        self.graph == *graph && self.origin == *origin
    }
}

impl Unit {
    /// Returns a unit that is not imported.
    pub fn new(graph: Graph, origin: Origin) -> Self {
        Self { graph, origin, is_imported: false }
    }

    /// Returns whether the weights are imported, or are the unmodified weights of a checkpoint.
    pub fn is_pretrained(&self) -> bool {
        let solver = &self.origin.solver;
        self.is_imported
            || (solver.starts_with(PRETRAINED_SOLVER) && !solver.contains("fine-tuned"))
    }
}

/// The provenance of a unit. Model files and JSON summaries use its serialized form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    /// The name of the dataset.
    pub data: String,
    /// The number of training images.
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The number of classes.
    #[serde(rename = "classes")]
    pub class_count: usize,
    /// A human-readable description of the solver and its main settings.
    pub solver: String,
}

/// A classifier on top of the first units of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    /// The layers, whose output is one logit for each class.
    pub graph: Graph,
    /// The number of units that precede the head.
    pub input_unit_count: usize,
    /// The index of the head's input among the values of the last preceding unit. `None` selects
    /// that unit's output.
    pub input_value_index: Option<usize>,
    /// The factor on the head's logits.
    pub weight: f32,
}

impl Head {
    /// Returns the number of input values of the last layer.
    pub fn feature_count(&self) -> usize {
        self.graph.last_input_shape().value_count()
    }
}

impl Model {
    /// Returns a model without units or heads, from which training starts.
    pub fn new(classes: Vec<String>, preprocessing: Preprocessing) -> Self {
        Self {
            classes,
            preprocessing,
            units: Vec::new(),
            heads: Vec::new(),
            ridge_state: None,
            novelty_detector: None,
            is_selected_by_validation: false,
            array_encoding: ArrayEncoding::default(),
            indexed_class_count: 0,
            training_set: Arc::default(),
        }
    }

    /// Returns the class names, in the order of the logits.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Returns the class names for modification.
    pub fn classes_mut(&mut self) -> &mut Vec<String> {
        &mut self.classes
    }

    /// Returns the settings that convert an image to the model's input.
    pub fn preprocessing(&self) -> &Preprocessing {
        &self.preprocessing
    }

    /// Returns the units in execution order.
    pub fn units(&self) -> &[Unit] {
        &self.units
    }

    /// Returns the units for modification.
    pub fn units_mut(&mut self) -> &mut Vec<Unit> {
        &mut self.units
    }

    /// Returns the heads.
    pub fn heads(&self) -> &[Head] {
        &self.heads
    }

    /// Returns the heads for modification.
    pub fn heads_mut(&mut self) -> &mut Vec<Head> {
        &mut self.heads
    }

    /// Yields the graphs of the units, then the graphs of the heads.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.units.iter().map(|unit| &unit.graph).chain(self.heads.iter().map(|head| &head.graph))
    }

    pub(crate) fn graphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        let heads = self.heads.iter_mut().map(|head| &mut head.graph);
        self.units.iter_mut().map(|unit| &mut unit.graph).chain(heads)
    }

    /// Returns the number of values that the last unit outputs for one image.
    pub fn count_features(&self) -> usize {
        self.units.last().map_or(0, |unit| unit.graph.output_shape().value_count())
    }

    /// Returns the number of values that the last layers of all heads read for one image.
    pub fn count_embedding_values(&self) -> usize {
        self.heads.iter().map(Head::feature_count).sum()
    }

    /// Returns a hash of the heads' weights, which binds a separate file to this model.
    pub fn compute_head_digest(&self) -> u64 {
        let mut hasher = Xxh3::new();
        for (.., values) in self.heads.iter().flat_map(|head| head.graph.iter_weights()) {
            values.iter().for_each(|value| hasher.update(&value.to_le_bytes()));
        }
        hasher.digest()
    }

    /// Returns whether the image with the pixel hash `fingerprint` is in the training set. The result
    /// is false for all images if the model was loaded without its fingerprints.
    pub fn was_trained_on(&self, fingerprint: u64) -> bool {
        self.training_set.images.contains_key(&fingerprint)
    }

    /// Returns whether the model has the sufficient statistics that an update extends.
    pub fn can_be_updated(&self) -> bool {
        self.ridge_state.is_some()
    }

    /// Fails if the units, the heads, the classes and the settings are inconsistent.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let class_count = self.classes.len();
        if self.units.is_empty() {
            return Err("expected at least one unit".into());
        }
        // Element n is the output shape of the first n units.
        let mut shapes = vec![self.preprocessing.shape];
        for (index, Unit { graph, .. }) in self.units.iter().enumerate() {
            validate_shape(&format!("unit {index} input"), shapes[index], graph.input_shape())?;
            shapes.push(graph.output_shape());
        }
        for (index, head) in self.heads.iter().enumerate() {
            let unit = head.input_unit_count.checked_sub(1).and_then(|last| self.units.get(last));
            let input_shape = match head.input_value_index {
                Some(value_index) => unit.and_then(|unit| unit.graph.shapes().get(value_index)),
                None => shapes.get(head.input_unit_count),
            };
            let Some(&input_shape) = input_shape.filter(|_| !head.graph.nodes().is_empty()) else {
                return Err(format!("head {index}: expected a layer, and an input that exists"));
            };
            validate_shape(&format!("head {index} input"), input_shape, head.graph.input_shape())?;
            let logit_shape = Shape::new(1, 1, class_count);
            validate_shape(
                &format!("head {index} output"),
                logit_shape,
                head.graph.output_shape(),
            )?;
        }
        if self.indexed_class_count > class_count {
            return Err(format!(
                "expected at most {class_count} indexed classes, found {}",
                self.indexed_class_count
            ));
        }
        if self
            .ridge_state
            .as_ref()
            .is_some_and(|state| !state.is_valid(class_count, self.heads.len()))
        {
            return Err("the least-squares settings are out of range".into());
        }
        if let Some(NoveltyDetector { inputs, groups }) = &self.novelty_detector
            && (inputs.list_group_sizes(self).is_none_or(|sizes| sizes.len() != groups.len())
                || !groups.iter().all(|group| group.weight.is_finite()))
        {
            return Err("the novelty detector does not match the units and heads".into());
        }
        self.preprocessing.validate()
    }
}

fn validate_shape(name: &str, expected: Shape, actual: Shape) -> Result<(), String> {
    if actual != expected {
        return Err(format!("{name}: expected shape {expected}, found {actual}"));
    }
    Ok(())
}
