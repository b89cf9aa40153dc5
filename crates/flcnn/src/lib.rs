//! Trains convolutional image classifiers unit by unit, after Hu et al., "Forward Learning
//! Convolutional Neural Network". Each unit is trained under a temporary head and is then frozen.
//!
//! [`train`] takes a [`Recipe`] and a [`Dataset`], runs on a [`Device`], and returns a [`Model`]. The
//! library prints nothing: it emits [`Event`]s. A [`Request`] also reads the images of any
//! [`DataSource`](data::DataSource), and by default selects the recipe from them.
//!
//! ```
//! use flcnn::{Cpu, Dataset, Options, Overrides, Precision, Predictor, Recipe};
//!
//! let data = Dataset::fashion_sample();
//! let mut recipe = Recipe::find("flcnn-9")?;
//! recipe.apply(&Overrides { epochs: Some(1.0), widths: Some(vec![8, 8, 16]), ..Default::default() })?;
//! let cpu = Cpu::new(None, Precision::Auto)?;
//!
//! let trained = flcnn::train(&recipe, &data, &cpu, &Options::default(), |_event| Ok(()))?;
//! assert!(trained.stages[2].test_accuracy.unwrap() > 0.6);
//!
//! let image = data.test.image(data.test.members()[0]).to_vec();
//! let predictions = Predictor::new(&trained.model, &cpu)?.predict(image)?;
//! println!("{}", trained.model.classes()[predictions[0].class()]);
//! # Ok::<(), flcnn::Error>(())
//! ```
//!
//! # Cargo features
//!
//! All are enabled by default. An input that requires a disabled feature fails with an error that
//! names the feature.
//!
//! | Feature | Enables |
//! |---|---|
//! | `cuda` | The NVIDIA GPU device |
//! | `download` | Downloads of datasets and pretrained weights, with TLS |
//! | `parquet` | Datasets in Parquet files |

mod auto;
mod check;
mod diagnosis;
mod events;
mod features;
mod memory_validator;
mod metrics;
mod planner;
mod planning;
pub mod recipe;
pub mod report;
pub mod run;
pub mod session;
mod solver;
mod training;
mod update;

pub use auto::{Prepared, Request};
pub use check::{CheckReport, SplitCounts, check, check_with_default_recipe};
pub use diagnosis::LabelIssue;
pub use events::{
    CandidateReport, EpochReport, Event, LabelAudit, Phase, Progress, RidgeReport, StageReport,
    StopReason,
};
pub use flcnn_compute::{Device, Precision, Shape};
pub use flcnn_cpu::{Cpu, Isa};
#[cfg(feature = "cuda")]
pub use flcnn_cuda::{Cuda, GpuInfo, list_gpus};
pub use flcnn_data::Dataset;
pub use flcnn_image::{Heatmap, Rendering, Sizing};
pub use flcnn_model::{HeatmapGenerator, Model, Prediction, PredictionOutputs, Predictor};
pub use flcnn_runtime::{
    Cancel, Error, Ranks, Result, Setting, create_partial_file, write_atomically,
};
pub use memory_validator::MemoryValidator;
pub use planner::{create_plan, train};
pub use planning::{Options, Plan, resolve_sizing};
pub use recipe::{Overrides, Recipe};
pub use report::{Evaluation, evaluate};
pub use run::Run;
pub use training::Trained;
pub use update::{StoredExamples, Updated, refit, update};

/// Datasets: their sources, their splits, and the decoding and preprocessing of their images.
pub mod data {
    pub use flcnn_data::{
        ArrayImages, Cache, Correction, DataSource, Dataset, Example, GroupBy, HoldOut,
        InventoryEntry, LabelEncoding, LabelOptions, Pictures, Reading, ReadingProgress,
        SkippedFile, Split, SplitKind, list_image_files,
    };
    pub use flcnn_image::{
        Background, BandScaling, DataError, NominalRange, Picture, Preprocessing, Resize, Sizing,
        silence_decoder_panics,
    };
    pub use flcnn_runtime::{Ambiguity, DataOption, Resolution};
}

/// Escaping of untrusted text and paths, for terminals, CSV files and JSON.
pub mod escape {
    pub use flcnn_runtime::escape::{
        escape_controls, escape_csv_cell, escape_each_line, escape_path, unescape_path,
    };
}

/// The components of a [`Model`], and its file formats.
pub mod model {
    pub use flcnn_model::{
        ArrayEncoding, FeatureGaussian, Graph, Head, Layer, Node, NoveltyDetector, NoveltyInputs,
        Origin, OutputFormat, ParameterKind, TensorSpec, Unit,
    };
}

/// Distributed training: the collectives that a communication backend implements.
pub mod ranks {
    pub use flcnn_runtime::{Exchange, Part, Ranks};
}
