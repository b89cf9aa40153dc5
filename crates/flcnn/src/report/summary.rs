//! Lists the layers of a model, with their shapes and costs.

use flcnn_compute::Shape;
use flcnn_model::{Graph, Model, Origin};
use serde::Serialize;

/// The units and heads of a model, with their sizes.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The shape of an input image.
    pub input: Shape,
    /// The class names.
    pub classes: Vec<String>,
    /// The units, from input to output.
    pub units: Vec<GraphSummary>,
    /// The heads.
    pub heads: Vec<GraphSummary>,
    /// The total number of trainable parameters.
    #[serde(rename = "parameters")]
    pub parameter_count: usize,
    /// The total number of multiply-accumulate operations per image.
    #[serde(rename = "multiplications")]
    pub mac_count: usize,
}

/// A unit or a head.
#[derive(Clone, Debug, Serialize)]
pub struct GraphSummary {
    /// For a unit, its training data and solver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trained_on: Option<Origin>,
    /// For a head, the number of units that precede it.
    #[serde(rename = "after", skip_serializing_if = "Option::is_none")]
    pub input_unit_count: Option<usize>,
    /// The layers, in execution order.
    pub layers: Vec<LayerSummary>,
}

/// One layer.
#[derive(Clone, Debug, Serialize)]
pub struct LayerSummary {
    /// A human-readable description of the layer.
    pub layer: String,
    /// The output shape.
    pub output: Shape,
    /// The number of trainable parameters.
    #[serde(rename = "parameters")]
    pub parameter_count: usize,
    /// The number of multiply-accumulate operations per image.
    #[serde(rename = "multiplications")]
    pub mac_count: usize,
}

impl Summary {
    /// Returns the summary of `model`.
    pub fn from_model(model: &Model) -> Self {
        let units = model.units().iter().map(|unit| GraphSummary {
            trained_on: Some(unit.origin.clone()),
            input_unit_count: None,
            layers: summarize_layers(&unit.graph),
        });
        let heads = model.heads().iter().map(|head| GraphSummary {
            trained_on: None,
            input_unit_count: Some(head.input_unit_count),
            layers: summarize_layers(&head.graph),
        });
        Self {
            input: model.preprocessing().shape,
            classes: model.classes().to_vec(),
            units: units.collect(),
            heads: heads.collect(),
            parameter_count: model.graphs().map(Graph::parameter_count).sum(),
            mac_count: model.graphs().map(Graph::mac_count).sum(),
        }
    }
}

fn summarize_layers(graph: &Graph) -> Vec<LayerSummary> {
    let layers =
        graph.nodes().iter().zip(&graph.shapes()[1..]).map(|(node, &output)| LayerSummary {
            layer: node.layer.to_string(),
            output,
            parameter_count: node.parameter_count(),
            mac_count: node.mac_count(output),
        });
    layers.collect()
}
