//! The JSON description in a model file, and its conversion from and to the runtime types.
//!
//! The names and the order of the fields are the file format. Value types that other formats also use
//! (`Shape`, `Window`, `BandScaling`, `ClassWeights`, `Origin`, `NoveltyInputs`) derive serde themselves.

use flcnn_compute::{Activation, Fill, Pooling, Shape, Window};
use flcnn_image::{Background, BandScaling, Preprocessing, Resize, TrainingSet};
use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Layer};
use crate::model::{ArrayEncoding, Head, Model, Origin, Unit};
use crate::novelty::{FeatureGaussian, NoveltyDetector, NoveltyInputs};
use crate::ridge_state::{ClassWeights, RidgeState, ViewConfig};

/// The version of the model files that this release writes.
pub const FORMAT_VERSION: u32 = 6;

const MAX_INPUT_DIMENSION: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
pub(super) struct Description<M> {
    pub format_version: u32,
    pub model: M,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelSchema {
    classes: Vec<String>,
    #[serde(with = "PreprocessingSchema")]
    preprocessing: Preprocessing,
    units: Vec<UnitSchema>,
    heads: Vec<HeadSchema>,
    #[serde(rename = "kept", skip_serializing_if = "Option::is_none")]
    ridge_state: Option<RidgeSchema>,
    #[serde(rename = "chosen_by_validation", default, skip_serializing_if = "is_default")]
    is_selected_by_validation: bool,
    #[serde(rename = "arrays", with = "ArraySchema", default, skip_serializing_if = "is_default")]
    array_encoding: ArrayEncoding,
    #[serde(default, skip_serializing_if = "is_default")]
    indexed_class_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    novelty: Option<NoveltySchema>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NoveltySchema {
    inputs: NoveltyInputs,
    weights: Vec<f32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct UnitSchema {
    graph: GraphSchema,
    origin: Origin,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct HeadSchema {
    graph: GraphSchema,
    #[serde(rename = "after")]
    input_unit_count: usize,
    #[serde(rename = "tap", skip_serializing_if = "Option::is_none")]
    input_value_index: Option<usize>,
    weight: f32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GraphSchema {
    input: Shape,
    nodes: Vec<NodeSchema>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeSchema {
    #[serde(with = "LayerSchema")]
    layer: Layer,
    inputs: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RidgeSchema {
    penalty: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    penalty_factors: Vec<f32>,
    weighting: ClassWeights,
    class_weights: Vec<f64>,
    #[serde(rename = "copies", with = "ViewSchema")]
    views: ViewConfig,
}

// The remaining schemas have the fields of their runtime types, so serde derives the conversions.

#[derive(Serialize, Deserialize)]
#[serde(remote = "Layer", tag = "type", rename_all = "kebab-case", deny_unknown_fields)]
#[rustfmt::skip]
enum LayerSchema {
    Normalize,
    ImageNorm { epsilon: f32 },
    Conv { window: Window, channels: usize, groups: usize, bias: bool },
    Dense { channels: usize, bias: bool },
    BatchNorm { epsilon: f32 },
    LayerNorm { epsilon: f32 },
    Scale,
    Activation { function: Activation },
    #[serde(rename = "contrast")]
    ContrastNorm { #[serde(rename = "floor")] epsilon: f32 },
    Pool { kind: Pooling, window: Window },
    Dropout { rate: f32 },
    Add,
    Concat,
    Gate,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Preprocessing", deny_unknown_fields)]
struct PreprocessingSchema {
    shape: Shape,
    resize: Resize,
    background: Background,
    #[serde(default = "Preprocessing::get_default_bits")]
    bits: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scaling: Option<BandScaling>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ViewConfig", deny_unknown_fields)]
struct ViewSchema {
    count: usize,
    #[serde(rename = "shift")]
    max_shift: f64,
    fill: Fill,
    #[serde(rename = "mirror")]
    flip: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ArrayEncoding", deny_unknown_fields)]
struct ArraySchema {
    range: Option<[f64; 2]>,
    #[serde(rename = "labels")]
    label_type: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ModelSchema {
    pub fn from_model(model: &Model) -> Self {
        let units = model.units.iter().map(|Unit { graph, origin, .. }| UnitSchema {
            graph: GraphSchema::from_graph(graph),
            origin: origin.clone(),
        });
        let heads = model.heads.iter().map(|head| HeadSchema {
            graph: GraphSchema::from_graph(&head.graph),
            input_unit_count: head.input_unit_count,
            input_value_index: head.input_value_index,
            weight: head.weight,
        });
        let ridge_state = model.ridge_state.as_ref().map(|state| RidgeSchema {
            penalty: state.penalty,
            penalty_factors: state.penalty_factors.clone(),
            weighting: state.weighting.clone(),
            class_weights: state.class_weights.clone(),
            views: state.views,
        });
        Self {
            classes: model.classes.clone(),
            preprocessing: model.preprocessing.clone(),
            units: units.collect(),
            heads: heads.collect(),
            ridge_state,
            is_selected_by_validation: model.is_selected_by_validation,
            array_encoding: model.array_encoding.clone(),
            indexed_class_count: model.indexed_class_count,
            novelty: model.novelty_detector.as_ref().map(|detector| NoveltySchema {
                inputs: detector.inputs,
                weights: detector.groups.iter().map(|group| group.weight).collect(),
            }),
        }
    }

    /// Returns the validated model, with empty tensors and without fingerprints.
    pub fn into_model(self) -> Result<Model, String> {
        let units = self
            .units
            .into_iter()
            .map(|UnitSchema { graph, origin }| Ok(Unit::new(graph.into_graph()?, origin)));
        let heads = self.heads.into_iter().map(|head| {
            let HeadSchema { graph, input_unit_count, input_value_index, weight } = head;
            Ok(Head { graph: graph.into_graph()?, input_unit_count, input_value_index, weight })
        });
        let ridge_state = self.ridge_state.map(|state| {
            let RidgeSchema { penalty, penalty_factors, weighting, class_weights, views } = state;
            RidgeState {
                penalty,
                penalty_factors,
                weighting,
                class_weights,
                views,
                statistics: Default::default(),
            }
        });
        let novelty_detector = self.novelty.map(|NoveltySchema { inputs, weights }| {
            let create_group =
                |weight| FeatureGaussian { mean: Vec::new(), axes: Vec::new(), weight };
            NoveltyDetector { inputs, groups: weights.into_iter().map(create_group).collect() }
        });
        let model = Model {
            novelty_detector,
            classes: self.classes,
            preprocessing: self.preprocessing,
            units: units.collect::<Result<_, String>>()?,
            heads: heads.collect::<Result<_, String>>()?,
            ridge_state,
            is_selected_by_validation: self.is_selected_by_validation,
            array_encoding: self.array_encoding,
            indexed_class_count: self.indexed_class_count,
            training_set: TrainingSet::unknown().into(),
        };
        model.validate()?;
        Ok(model)
    }
}

impl GraphSchema {
    fn from_graph(graph: &Graph) -> Self {
        let nodes = graph.nodes().iter();
        let nodes = nodes.map(|node| NodeSchema { layer: node.layer, inputs: node.inputs.clone() });
        Self { input: graph.input_shape(), nodes: nodes.collect() }
    }

    /// Rebuilds the graph node by node, which validates it.
    fn into_graph(self) -> Result<Graph, String> {
        let Self { input, nodes } = self;
        let dimensions = [input.height, input.width, input.channels];
        if !dimensions.iter().all(|size| (1..=MAX_INPUT_DIMENSION).contains(size)) {
            return Err(format!(
                "expected input dimensions from 1 to {MAX_INPUT_DIMENSION}, found {input}"
            ));
        }
        // `Add` preserves the shape, and validates it against the limits of a layer's output.
        let mut graph = Graph::new(Layer::Add.output_shape(input)?);
        nodes.into_iter().try_for_each(|node| graph.connect(node.layer, node.inputs))?;
        Ok(graph)
    }
}
