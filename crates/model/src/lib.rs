//! Networks as graphs of layers, their lowering to a device program, inference, model files, ONNX
//! export, and the import of pretrained backbones. The crate has no access to datasets or recipes.

mod format;
mod graph;
mod import;
mod inference;
mod lowering;
mod model;
mod novelty;
mod ridge_state;

pub use format::{
    FORMAT_VERSION, OutputFormat, get_run_fingerprint_path, get_run_model_path, resolve_model_path,
    write_fingerprint_file,
};
pub use graph::{Graph, Layer, Node, ParameterKind, TensorSpec};
pub use import::BackboneSpec;
pub use inference::{
    BatchRunner, ClassifierRunner, ExtraOutputs, HeatmapGenerator, Prediction, PredictionOutputs,
    Predictor, choose_inference_batch_size,
};
pub use lowering::{Lowering, Mode, Parameter, Parametrization, Value};
pub use model::{ArrayEncoding, Head, Model, Origin, Unit};
pub use novelty::{FeatureGaussian, NOVELTY_THRESHOLD, NoveltyDetector, NoveltyInputs};
pub use ridge_state::{ClassWeights, RidgeState, ViewConfig};
