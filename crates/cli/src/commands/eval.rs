//! `flcnn eval`: evaluates a model on labelled images.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use flcnn::data::SkippedFile;
use flcnn::report::{Mistake, OutOfFoldPredictions, evaluate_with_folds, format_percent};
use flcnn::{Evaluation, Model, Sizing};
use serde::Serialize;

use crate::class_map::ClassMapArgs;
use crate::compute::{InferenceArgs, report_device, validate_memory};
use crate::label_arguments::LabelArgs;
use crate::output::{self, print_line, print_message, print_note};
use crate::progress_bar::read_dataset;

/// A wider confusion matrix does not fit a terminal.
const MAX_CONFUSION_COLUMNS: usize = 20;
const MAX_LISTED_MISTAKES: usize = 50;

#[derive(Args)]
pub struct EvalCommand {
    /// A model file or a run directory
    model: PathBuf,
    /// Labelled images. Uses the test split, else the validation split, else all images that the
    /// model was not trained on, else the run's out-of-fold predictions
    data: PathBuf,
    #[command(flatten)]
    class_map: ClassMapArgs,
    #[command(flatten)]
    label_args: LabelArgs,
    #[command(flatten)]
    inference: InferenceArgs,
}

#[derive(Serialize)]
struct JsonOutput<'a> {
    #[serde(flatten)]
    evaluation: &'a Evaluation,
    skipped: &'a [SkippedFile],
}

impl EvalCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let mut session = self.inference.start_session()?;
        session.label_options = self.label_args.to_options();
        validate_memory(&session, |validator| {
            validator.validate_evaluation(&self.model, &self.data)
        })?;
        let model = Model::load(&self.model)?;
        let sizing = Sizing::Like(model.preprocessing().clone());
        let mut data = read_dataset(&session, &self.data, &sizing)?;
        data.class_map = self.class_map.to_map()?;
        output::print_dataset_summary(&data);
        let device = report_device(session.select_inference_device(data.examples().count()))?;
        let out_of_fold = OutOfFoldPredictions::load(&self.model, &model)?;
        let evaluation = evaluate_with_folds(&model, out_of_fold.as_ref(), &data, &*device)?;
        evaluation.notes.iter().for_each(print_note);
        if !json {
            return Ok(print_evaluation(&evaluation)?);
        }
        Ok(output::print_json(&JsonOutput { evaluation: &evaluation, skipped: &data.skipped })?)
    }
}

fn print_evaluation(evaluation: &Evaluation) -> io::Result<()> {
    let Evaluation { score, split, classes, confusion, per_class, .. } = evaluation;
    print_line(format_args!(
        "accuracy {} on {} images ({split})",
        score.format_accuracy(),
        score.image_count
    ))?;
    print_line(format_args!(
        "balanced accuracy {}, majority baseline {}, calibration error {}",
        score.format_balanced_accuracy(),
        format_percent(Some(score.majority_baseline)),
        format_percent(Some(evaluation.calibration_error))
    ))?;
    print_line("")?;
    let column_count = if classes.len() > MAX_CONFUSION_COLUMNS { 0 } else { classes.len() };
    let header = ["", "class", "images", "recall", "precision"].map(String::from);
    let confusion_header = (0..column_count).map(|class_index| format!("→{class_index}"));
    let mut rows = vec![header.into_iter().chain(confusion_header).collect()];
    for (class_index, (metrics, counts)) in per_class.iter().zip(confusion.iter_rows()).enumerate()
    {
        let cells = [
            class_index.to_string(),
            metrics.class.clone(),
            metrics.image_count.to_string(),
            format_percent(metrics.recall),
            format_percent(metrics.precision),
        ];
        let confusion_cells = counts[..column_count].iter().map(usize::to_string);
        rows.push(cells.into_iter().chain(confusion_cells).collect());
    }
    output::print_table(&rows, 2)?;
    if column_count == 0 {
        print_message("the confusion matrix is too wide to print; --json includes it");
    }
    if evaluation.mistakes.is_empty() {
        return Ok(());
    }
    print_line("")?;
    print_line(format_args!("mistakes, the most confident first: {}", evaluation.mistakes.len()))?;
    for Mistake { path, label, predicted_class, probability } in
        evaluation.mistakes.iter().take(MAX_LISTED_MISTAKES)
    {
        print_line(format_args!(
            "  {path}: labelled {label}, predicted {predicted_class} ({:.0}%)",
            100.0 * probability
        ))?;
    }
    if evaluation.mistakes.len() > MAX_LISTED_MISTAKES {
        print_line("  ...")?;
        print_message("--json lists all mistakes");
    }
    Ok(())
}
