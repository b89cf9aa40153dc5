//! `flcnn export`: writes a model as ONNX.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use flcnn::model::OutputFormat;
use flcnn::{Model, Shape};
use serde_json::json;

use crate::output::{print_json, print_line};
use crate::output_path::validate_output_path;

#[derive(Args)]
pub struct ExportCommand {
    /// A model file or a run directory
    model: PathBuf,
    /// The ONNX file to write
    #[arg(short, long, value_name = "FILE.onnx")]
    output: PathBuf,
    /// Add the second output `novelty`. An image is unknown if it scores above 1
    #[arg(long)]
    novelty: bool,
    /// Overwrite the output file
    #[arg(long)]
    force: bool,
}

impl ExportCommand {
    pub fn run(self, json: bool) -> Result<()> {
        validate_output_path(&self.output, OutputFormat::Onnx, [&self.model], self.force)?;
        let model = Model::load_without_fingerprints(&self.model)?;
        if self.novelty {
            model
                .export_with_novelty(&self.output)
                .with_context(|| self.model.display().to_string())?;
        } else {
            model.export(&self.output)?;
        }
        let output_path = self.output.display().to_string();
        let input_shape @ Shape { height, width, channels } = model.preprocessing().shape;
        if json {
            let classes = model.classes();
            print_json(
                &json!({ "output": output_path, "input": input_shape, "classes": classes }),
            )?;
        } else {
            print_line(format_args!(
                "{output_path} has the input `image` (N×{channels}×{height}×{width}, from 0 to 1) \
                 and the output `probabilities` (N×{}){}",
                model.classes().len(),
                if self.novelty { ", followed by `novelty` (N)" } else { "" }
            ))?;
        }
        Ok(())
    }
}
