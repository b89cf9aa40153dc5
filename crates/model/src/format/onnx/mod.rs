//! Exports a model to ONNX.

mod band_scaling;
mod layers;
mod messages;
mod novelty;

use std::path::Path;

use flcnn_compute::Shape;
use flcnn_runtime::{Error, Result, write_atomically};
use prost::Message;
use serde_json::json;

use super::OutputFormat;
use crate::model::Model;
use crate::novelty::NoveltyDetector;
use messages::{GraphProto, MetadataEntry, ModelProto, OperatorSetId, ValueInfo};

/// Mobile and browser runtimes support these versions.
const OPSET_VERSION: i64 = 13;
const IR_VERSION: i64 = 7;
const INPUT_NAME: &str = "image";
const OUTPUT_NAME: &str = "probabilities";
const NOVELTY_NAME: &str = "novelty";

impl Model {
    /// Writes an ONNX file to `path`, which must pass [`OutputFormat::validate_path`]. Its graph takes
    /// `image` (N×C×H×W, from 0 to 1, or in the data's units if the model scales bands) and returns `probabilities`. Its metadata has `classes` and
    /// `preprocessing`, as JSON.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write_onnx(path.as_ref(), None)
    }

    /// Like [`Self::export`], with the second output `novelty`. Fails if the model has no detector.
    pub fn export_with_novelty(&self, path: impl AsRef<Path>) -> Result<()> {
        let reason = "the model has no novelty detector; a finished training run adds one";
        let detector = self.novelty_detector.as_ref().ok_or(Error::InvalidInput(reason.into()))?;
        self.write_onnx(path.as_ref(), Some(detector))
    }

    fn write_onnx(&self, path: &Path, detector: Option<&NoveltyDetector>) -> Result<()> {
        OutputFormat::Onnx.validate_path(path)?;
        let mut preprocessing = json!(self.preprocessing);
        preprocessing["filter"] = json!("antialiased bilinear");
        if let Some(range) = self.array_encoding.range {
            preprocessing["array_range"] = json!(range);
        }
        let metadata = [("classes", json!(self.classes)), ("preprocessing", preprocessing)]
            .map(|(key, value)| MetadataEntry { key: key.into(), value: value.to_string() });
        let proto = ModelProto {
            ir_version: IR_VERSION,
            producer_name: "flcnn".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: build_graph(self, detector),
            opset_import: OperatorSetId { domain: String::new(), version: OPSET_VERSION },
            metadata_props: metadata.into(),
        };
        if i32::try_from(proto.encoded_len()).is_err() {
            return Err(Error::file(path, "the model is over ONNX's limit of 2 GB"));
        }
        write_atomically(path, proto.encode_to_vec())
    }
}

fn build_graph(model: &Model, detector: Option<&NoveltyDetector>) -> GraphProto {
    let Shape { height, width, .. } = model.preprocessing.shape;
    let mut graph = GraphProto {
        name: "flcnn".into(),
        input: vec![ValueInfo::batched(
            INPUT_NAME,
            &[model.preprocessing.band_count(), height, width],
        )],
        output: vec![ValueInfo::batched(OUTPUT_NAME, &[model.classes.len()])],
        ..GraphProto::default()
    };
    let get_output = |names: &[String]| names[names.len() - 1].clone();
    // The name of the input, then the value names of each unit.
    let mut value_names = vec![vec![match &model.preprocessing.scaling {
        Some(scaling) => graph.add_band_scaling(INPUT_NAME, scaling),
        None => INPUT_NAME.to_owned(),
    }]];
    for (index, unit) in model.units.iter().enumerate() {
        value_names.push(graph.add_graph(&unit.graph, get_output(&value_names[index])));
    }
    let mut terms = Vec::new();
    let mut novelty_inputs = Vec::new();
    for head in &model.heads {
        let names = &value_names[head.input_unit_count];
        let input = head.input_value_index.map_or(get_output(names), |index| names[index].clone());
        let head_names = graph.add_graph(&head.graph, input);
        let head_logits = get_output(&head_names);
        novelty_inputs.push(head_names[head_names.len() - 2].clone());
        terms.push(graph.add_scalar_op("Mul", &head_logits, head.weight));
    }
    let logits = graph.add_sum(&Vec::from_iter(terms.iter().map(String::as_str)));
    let flat_logits = graph.add_op("Flatten", &[&logits], vec![]);
    graph.add_op("Softmax", &[&flat_logits], vec![]);
    graph.node.last_mut().expect("the softmax was just added").output = OUTPUT_NAME.into();
    if let Some(NoveltyDetector { inputs, groups }) = detector {
        let early_map = inputs.early_map.map(|[unit, value]| value_names[unit + 1][value].clone());
        novelty_inputs.extend(early_map);
        graph.add_novelty_score(groups, &novelty_inputs);
        graph.node.last_mut().expect("the score was just added").output = NOVELTY_NAME.into();
        graph.output.push(ValueInfo::batched(NOVELTY_NAME, &[]));
    }
    graph
}
