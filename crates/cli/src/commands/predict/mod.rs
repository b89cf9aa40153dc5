//! `flcnn predict`: classifies images. It works in chunks, so its memory use is bounded.

mod array_writer;
mod heatmap_writer;
mod inputs;

use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use flcnn::data::list_image_files;
use flcnn::escape::escape_path;
use flcnn::model::OutputFormat;
use flcnn::{Model, Prediction, PredictionOutputs, Predictor};
use serde::Serialize;

use crate::compute::{InferenceArgs, report_device, validate_memory};
use crate::output;
use crate::output_path::{resolve_lexically, validate_output_path};
use array_writer::ArrayWriter;
use heatmap_writer::HeatmapWriter;
use inputs::IMAGES_PER_CHUNK;

const UNSURE_LABEL: &str = "unsure";

#[derive(Args)]
pub struct PredictCommand {
    /// A model file or a run directory
    model: PathBuf,
    /// Image files, directories of images, tables that name images, or .npz files
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print the K most probable classes
    #[arg(long, default_value = "1", value_name = "K")]
    top_k: NonZero<usize>,
    /// Print "unsure" if the top probability is below P, or if P is above 0 and the image is unknown
    #[arg(long, default_value_t = 0.0, value_name = "P", value_parser = parse_probability)]
    min_probability: f32,
    /// Print the result as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Also save the last unit's output, one row per prediction
    #[arg(long, value_name = "FILE.npy")]
    features: Option<PathBuf>,
    /// Also save the pooled vector that the head reads, one row per prediction
    #[arg(long, value_name = "FILE.npy")]
    embeddings: Option<PathBuf>,
    /// Also save a picture of the regions that decided each class
    #[arg(long, value_name = "DIRECTORY")]
    heatmaps: Option<PathBuf>,
    /// Add the columns `novelty` and `unknown` to text and CSV output
    #[arg(long)]
    novelty: bool,
    /// Overwrite the features, the embeddings and the heatmaps
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    inference: InferenceArgs,
}

fn parse_probability(text: &str) -> Result<f32, &'static str> {
    let probability = text.parse().ok().filter(|value| (0.0..=1.0).contains(value));
    probability.ok_or("expected a number from 0 to 1")
}

/// The output for one image.
#[derive(Serialize)]
struct PredictionRecord<'a> {
    path: String,
    /// The most probable class, or [`UNSURE_LABEL`].
    #[serde(flatten)]
    predicted: ClassProbability<'a>,
    #[serde(rename = "unsure")]
    is_unsure: bool,
    /// The `top_k` most probable classes, regardless of `min_probability`.
    top: Vec<ClassProbability<'a>>,
    #[serde(rename = "unknown")]
    is_unknown: bool,
    novelty: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    heatmap: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
struct ClassProbability<'a> {
    class: &'a str,
    probability: f32,
}

impl PredictCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let session = self.inference.start_session()?;
        let files = list_image_files(&self.paths)?;
        let outputs = PredictionOutputs {
            embedding: self.embeddings.is_some(),
            features: self.features.is_some(),
        };
        let decode_concurrency = validate_memory(&session, |validator| {
            validator.validate_prediction(
                &self.model,
                &files,
                IMAGES_PER_CHUNK,
                outputs,
                self.heatmaps.is_some(),
            )
        })?;
        let model = Model::load_without_fingerprints(&self.model)?;
        ensure!(!files.is_empty(), "{}: no images were found", self.paths[0].display());
        self.validate_outputs(&files)?;
        let [mut feature_writer, mut embedding_writer] = [None, None];
        if let Some(path) = &self.features {
            feature_writer = Some(ArrayWriter::create(path, model.count_features())?);
        }
        if let Some(path) = &self.embeddings {
            embedding_writer = Some(ArrayWriter::create(path, model.count_embedding_values())?);
        }
        let image_count = inputs::count_images(&files);
        let device = report_device(session.select_inference_device(image_count))?;
        let mut predictor = Predictor::with_outputs(&model, &*device, outputs)?;
        let create_heatmap_writer =
            |directory| HeatmapWriter::create(directory, &files, &model, &*device);
        let mut heatmap_writer = self.heatmaps.as_deref().map(create_heatmap_writer).transpose()?;
        if self.csv {
            self.filter_broken_pipe(self.print_csv_header(model.classes().len()))?;
        }

        let mut unknown_images = (0, String::new());
        let unreadable_count =
            inputs::for_each_chunk(&files, model.preprocessing(), decode_concurrency, |images| {
                let pixels = Vec::from_iter(images.iter().map(|image| &image.pixels[..])).concat();
                for (image, prediction) in images.iter().zip(predictor.predict(pixels)?) {
                    let mut record =
                        self.create_record(image.format_name(), &prediction, model.classes());
                    if let Some(writer) = &mut heatmap_writer {
                        record.heatmap = Some(
                            escape_path(&writer.write_heatmap(image, prediction.class())?).into(),
                        );
                    }
                    self.filter_broken_pipe(self.print_record(&record, json))?;
                    feature_writer
                        .iter_mut()
                        .try_for_each(|writer| writer.write_row(&prediction.features))?;
                    embedding_writer
                        .iter_mut()
                        .try_for_each(|writer| writer.write_row(&prediction.embedding))?;
                    if record.is_unknown {
                        unknown_images = (unknown_images.0 + 1, record.path);
                    }
                }
                Ok(())
            })?;
        feature_writer.into_iter().chain(embedding_writer).try_for_each(ArrayWriter::finish)?;
        if let (unknown_count @ 1.., path) = unknown_images
            && !json
            && !self.novelty
        {
            output::print_note(format_args!(
                "{unknown_count} of {image_count} images are unlike the training images, such as {path}; \
                 --novelty marks them"
            ));
        }
        ensure!(
            unreadable_count == 0,
            "{unreadable_count} of {image_count} files could not be read"
        );
        Ok(())
    }

    fn validate_outputs(&self, files: &[PathBuf]) -> Result<()> {
        for path in self.features.iter().chain(&self.embeddings) {
            let inputs = files.iter().chain(&self.paths).chain([&self.model]);
            validate_output_path(path, OutputFormat::Npy, inputs, self.force)?;
        }
        if let Some((features, embeddings)) = self.features.as_ref().zip(self.embeddings.as_ref()) {
            let is_same_path = resolve_lexically(features) == resolve_lexically(embeddings);
            ensure!(
                !is_same_path,
                "{}: --features and --embeddings need different files",
                features.display()
            );
        }
        self.heatmaps.iter().try_for_each(|directory| {
            HeatmapWriter::validate_directory(directory, &self.paths, files, self.force)
        })
    }

    /// Ignores a broken pipe in `result` if output files must still be completed.
    fn filter_broken_pipe(&self, result: io::Result<()>) -> io::Result<()> {
        let writes_files =
            [&self.features, &self.embeddings, &self.heatmaps].iter().any(|path| path.is_some());
        match result {
            Err(error) if error.kind() == ErrorKind::BrokenPipe && writes_files => Ok(()),
            result => result,
        }
    }

    fn create_record<'a>(
        &self,
        path: String,
        prediction: &Prediction,
        classes: &'a [String],
    ) -> PredictionRecord<'a> {
        let mut top: Vec<_> = classes
            .iter()
            .zip(&prediction.probabilities)
            .map(|(class, &probability)| ClassProbability { class, probability })
            .collect();
        top.sort_by(|left, right| right.probability.total_cmp(&left.probability));
        top.truncate(self.top_k.get());
        let is_unknown = prediction.is_unknown();
        let is_unsure =
            top[0].probability < self.min_probability || (is_unknown && self.min_probability > 0.0);
        let class = if is_unsure { UNSURE_LABEL } else { top[0].class };
        let predicted = ClassProbability { class, ..top[0] };
        PredictionRecord {
            path,
            predicted,
            is_unsure,
            top,
            is_unknown,
            novelty: prediction.novelty,
            heatmap: None,
        }
    }

    fn print_csv_header(&self, class_count: usize) -> io::Result<()> {
        let top_k_columns = (2..=self.top_k.get().min(class_count))
            .flat_map(|rank| [format!("class_{rank}"), format!("probability_{rank}")]);
        let columns = ["path", "class", "probability"].map(String::from);
        let novelty_columns =
            ["novelty", "unknown"].map(String::from).into_iter().filter(|_| self.novelty);
        output::print_csv(columns.into_iter().chain(top_k_columns).chain(novelty_columns))
    }

    fn print_record(&self, record: &PredictionRecord, json: bool) -> io::Result<()> {
        if json {
            return output::print_json(record);
        }
        let entries = [&record.predicted].into_iter().chain(&record.top[1..]);
        let cells =
            entries.flat_map(|entry| [entry.class.into(), format!("{:.4}", entry.probability)]);
        let novelty = record.novelty.map(|novelty| format!("{novelty:.3}")).unwrap_or_default();
        let novelty_cells =
            [novelty, record.is_unknown.to_string()].into_iter().filter(|_| self.novelty);
        let cells = [record.path.clone()].into_iter().chain(cells).chain(novelty_cells);
        if self.csv { output::print_csv(cells) } else { output::print_tab_separated(cells) }
    }
}
