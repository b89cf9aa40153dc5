//! Runs frozen graphs on images.

mod batch_runner;
mod classifier_runner;
mod heatmaps;
mod predictor;

pub use batch_runner::{BatchRunner, ExtraOutputs, choose_inference_batch_size};
pub use classifier_runner::ClassifierRunner;
pub use heatmaps::HeatmapGenerator;
pub use predictor::{Prediction, PredictionOutputs, Predictor};
