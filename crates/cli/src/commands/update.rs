//! `flcnn update`: adds images and classes to a least-squares head, or corrects its labels.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use flcnn::model::OutputFormat;
use flcnn::{Error, Model, Sizing, StoredExamples, Updated};
use serde_json::json;

use crate::class_map::ClassMapArgs;
use crate::compute::{InferenceArgs, cancel_on_interrupt, report_device, validate_memory};
use crate::label_arguments::LabelArgs;
use crate::output::{self, print_line, print_message, print_note};
use crate::output_path::validate_output_path;
use crate::progress_bar::{create_progress_callback, read_dataset};

#[derive(Args)]
pub struct UpdateCommand {
    /// The run directory of a least-squares head, an earlier update of one, or a model that was
    /// trained with --keep-sums
    model: PathBuf,
    /// Labelled images of existing or new classes. The training split is added
    data: PathBuf,
    /// The model file to write
    #[arg(short, long, value_name = "NEW")]
    output: PathBuf,
    /// Overwrite the output file
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    class_map: ClassMapArgs,
    #[command(flatten)]
    label_args: LabelArgs,
    #[command(flatten)]
    inference: InferenceArgs,
}

impl UpdateCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let mut session = self.inference.start_session()?;
        session.label_options = self.label_args.to_options();
        // The output may be `self.model`, which is then replaced by its update.
        validate_output_path(&self.output, OutputFormat::Safetensors, [&self.data], self.force)?;
        cancel_on_interrupt(&session)?;
        validate_memory(&session, |validator| validator.validate_update(&self.model, &self.data))?;
        let model = Model::load(&self.model)?;
        let mut examples = None;
        if !model.can_be_updated() {
            let stored =
                StoredExamples::load(&self.model, &model)?.ok_or(Error::NoSufficientStatistics);
            examples = Some(stored.with_context(|| self.model.display().to_string())?);
        }
        let sizing = Sizing::Like(model.preprocessing().clone());
        let mut data = read_dataset(&session, &self.data, &sizing)?;
        data.class_map = self.class_map.to_map()?;
        output::print_dataset_summary(&data);

        let device = report_device(session.select_inference_device(data.examples().count()))?;
        let progress = create_progress_callback("adding");
        let updated = match examples {
            Some(examples) => {
                let (updated, examples) = flcnn::refit(
                    model,
                    examples,
                    &data,
                    &*device,
                    &session.create_options(),
                    progress,
                )?;
                updated.model.save_with_fingerprints(&self.output)?;
                examples.save(&StoredExamples::get_path(&self.output))?;
                updated
            }
            None => {
                let updated = flcnn::update(model, &data, &*device, &session.cancel, progress)?;
                updated.model.save(&self.output)?;
                updated
            }
        };
        let Updated {
            model,
            added_count,
            known_count,
            relabeled_count,
            removed_count,
            new_classes,
            notes,
        } = updated;

        notes.iter().for_each(print_note);
        if let skipped_count @ 1.. = known_count.saturating_sub(relabeled_count) {
            print_note(format_args!(
                "{skipped_count} images are skipped, because the model was trained on them or on \
                 duplicates"
            ));
        }
        let output_path = self.output.display();
        if json {
            output::print_json(&json!({
                "model": output_path.to_string(),
                "classes": model.classes(),
                "new_classes": new_classes,
                "images": { "added": added_count, "known": known_count },
                "relabelled": relabeled_count,
                "removed": removed_count,
                "notes": notes,
                "skipped": data.skipped,
                "seconds": session.start_time.elapsed().as_secs_f64(),
            }))?;
        } else {
            let mut summary = format!("added {added_count} images");
            if !new_classes.is_empty() {
                summary += &format!(", and the classes {}", new_classes.join(", "));
            }
            if relabeled_count + removed_count > 0 {
                summary += &format!("; relabelled {relabeled_count} and removed {removed_count}");
            }
            print_line(summary)?;
        }
        print_message(format_args!(
            "{} identifies the training images for `eval` and `update`; keep it private",
            Model::get_fingerprint_path(&self.output).display()
        ));
        if !model.can_be_updated() {
            print_message(format_args!(
                "{} has their features or pixels for the next update; keep it private",
                StoredExamples::get_path(&self.output).display()
            ));
        }
        print_message(format_args!(
            "saved {output_path}; next: flcnn predict {output_path} IMAGE..."
        ));
        Ok(())
    }
}
