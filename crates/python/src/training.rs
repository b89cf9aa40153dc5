//! The binding of `Classifier.fit`.

use flcnn::session::{Note, TrainOptions, list_result_notes, prepare_training};
use flcnn::{Event, LabelIssue, Prepared};
use pyo3::prelude::*;
use serde_json::json;

use crate::error::{to_device_error, to_python_error};
use crate::inputs::{DataInput, OwnedSource};
use crate::model::Model;
use crate::parameters::Parameters;
use crate::worker::Worker;

/// Trains a model on `data`, and stores `label_type` in it. If `label_type` is
/// `None`, the label type that was recorded from the data is kept.
#[pyfunction]
pub fn train(
    python: Python,
    data: DataInput,
    parameters: Parameters,
    label_type: Option<String>,
    listener: Py<PyAny>,
) -> PyResult<Model> {
    let source = data.into_source(python)?;
    let options = parameters.to_train_options()?;
    let compute = parameters.to_compute_options()?;
    let memory_budget = parameters.to_memory_budget()?;
    let label_options = parameters.to_label_options(&source)?;
    let mut model =
        Worker::run(python, compute, memory_budget, label_options, &listener, |worker| {
            train_model(worker, &source, options)
        })?;
    model.array_encoding.label_type = label_type.or(model.array_encoding.label_type);
    Ok(model.into())
}

fn train_model(
    worker: &Worker,
    source: &OwnedSource,
    options: TrainOptions,
) -> PyResult<flcnn::Model> {
    let session = &worker.session;
    let request = session.build_request(options).map_err(to_python_error)?;
    let device = session.select_training_device().map_err(to_device_error)?;
    let Prepared { plan, data, .. } = worker
        .with_reading_progress(|reading| prepare_training(&request, source, &*device, reading))
        .map_err(to_python_error)?;
    let recipe = plan.recipe().to_toml();
    worker.send_event(json!({ "notes": data.notes, "skipped": data.skipped, "recipe": recipe }));

    let mut task = String::new();
    let observer = |event: Event| {
        match event {
            Event::StageStarted { stage, remaining_stage_count } => {
                task = format!("stage {stage}/{}", stage + remaining_stage_count);
            }
            Event::Progress(progress) => worker.send_progress(&task, progress.completed_fraction),
            Event::StageEnded { report, .. } => {
                worker.send_event(json!({ "task": task, "stage": report }));
            }
            Event::FoldStarted { fold, fold_count } => task = format!("fold {fold}/{fold_count}"),
            Event::CrossValidationEnded { report, .. } => {
                worker.send_event(json!({ "cross_validated_stage": report }));
            }
            Event::TrainingEnded { audit, .. } => {
                let issues =
                    audit.issues.iter().map(|issue| LabelIssue::from_prediction(issue, &data));
                worker.send_event(json!({ "label_issues": Vec::from_iter(issues) }));
            }
            _ => {}
        }
        Ok(())
    };
    let trained = plan.train(&data, &*device, observer).map_err(to_python_error)?;
    let elapsed = session.start_time.elapsed();
    for Note { text, is_warning } in list_result_notes(&trained, &request.options, elapsed) {
        let kind = if is_warning { "warning" } else { "note" };
        worker.send_event(json!({ kind: text }));
    }
    Ok(trained.model)
}
