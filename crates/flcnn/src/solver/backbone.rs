//! The architecture that a stage builds on. It has no weights, so that all stages of a run can be
//! planned before any training.

use flcnn_compute::Shape;
use flcnn_data::Dataset;
use flcnn_model::{Graph, Head, Model};

use super::stage::Stage;

/// The frozen units and the heads of a model, without weights.
#[derive(Clone)]
pub struct FrozenBackboneSpec {
    pub(super) units: Vec<Graph>,
    pub(super) heads: Vec<Head>,
    /// The classes that `heads` predict.
    pub(super) classes: Vec<String>,
    /// The graph to which the next unit appends its layers. For the first unit it may contain the
    /// input standardization layer.
    pub(super) next_unit_prefix: Graph,
}

impl FrozenBackboneSpec {
    /// Describes `model`. If `model` has no units, its first unit starts with `input_graph`.
    pub fn from_model(model: &Model, input_graph: &Graph) -> Self {
        let strip_head = |head: &Head| Head { graph: head.graph.without_weights(), ..*head };
        let last_output = model.units().last().map(|unit| unit.graph.output_shape());
        Self {
            units: model.units().iter().map(|unit| unit.graph.without_weights()).collect(),
            heads: model.heads().iter().map(strip_head).collect(),
            classes: model.classes().to_vec(),
            next_unit_prefix: last_output.map_or_else(|| input_graph.clone(), Graph::new),
        }
    }

    /// Returns the input shape of the next unit.
    pub fn output_shape(&self) -> Shape {
        self.next_unit_prefix.input_shape()
    }

    /// Iterates over the units, followed by the graphs of the heads.
    pub(super) fn iter_graphs(&self) -> impl Iterator<Item = &Graph> {
        self.units.iter().chain(self.heads.iter().map(|head| &head.graph))
    }

    /// Appends `stage`, as if it had been trained on `data`.
    pub fn push(&mut self, stage: Stage, data: &Dataset) {
        if !stage.solver.joins_heads() {
            self.heads.clear();
        }
        if stage.is_fine_tuning {
            self.units.clear();
        }
        if let Some(unit) = stage.units.last() {
            self.next_unit_prefix = Graph::new(unit.output_shape());
        }
        self.units.extend(stage.units);
        self.heads.extend(stage.side_heads);
        self.heads.push(Head {
            graph: stage.head,
            input_unit_count: stage.input_unit_count.unwrap_or(self.units.len()),
            input_value_index: stage.input_value_index,
            weight: 1.0,
        });
        self.classes.clone_from(&data.classes);
    }
}
