//! Prints the result of a finished run, as a table or as JSON.

use std::io;
use std::time::Duration;

use flcnn::report::{Conclusion, SELECTION_BIAS_NOTE, format_percent};
use flcnn::session::Note;
use flcnn::{Dataset, Run, StageReport, Trained};
use serde_json::json;

use super::peak_memory::read_peak_memory_bytes;
use crate::output::{print_json, print_message, print_note, print_table, quote_path};

pub fn print_summary(
    Trained { model, stages }: &Trained,
    notes: &[Note],
    run: &Run,
    data: &Dataset,
    elapsed: Duration,
    json: bool,
) -> io::Result<()> {
    let model_path = run.model_path().display().to_string();
    let report_path = run.report_path().display().to_string();
    let notes = notes.iter().map(|note| &note.text);
    let conclusion = run.conclusion();
    if json {
        let selected = StageReport::result(stages).expect("a finished run has a selected stage");
        let validation = selected.val.map(|_| match data.is_val_held_out {
            _ if data.val.is_empty() => "cross-validation",
            true => "holdout",
            false => "given",
        });
        print_json(&json!({
            "run": run.path().display().to_string(),
            "model": model_path,
            "report": report_path,
            "review": run.review_path().exists().then(|| run.review_path().display().to_string()),
            "verdict": conclusion.map(|conclusion| &conclusion.verdict),
            "next_steps": conclusion.map_or(&[][..], |conclusion| &conclusion.next_steps),
            "label_issues": conclusion.map_or(&[][..], |conclusion| &conclusion.label_issues),
            "classes": data.classes,
            "images": { "train": data.train.len(), "val": data.val.len(), "test": data.test.len() },
            "skipped": data.skipped,
            "notes": Vec::from_iter(data.notes.iter().chain(notes.clone())),
            "units": stages,
            "validation": validation,
            "val_accuracy": selected.val_accuracy,
            "test_accuracy": selected.test_accuracy,
            "val": selected.val,
            "test": selected.test,
            "seconds": elapsed.as_secs_f64(),
            "peak_memory_bytes": read_peak_memory_bytes(),
        }))?;
    } else {
        print_score_table(stages)?;
    }
    StageReport::list_decision_notes(stages).iter().for_each(print_message);
    notes.for_each(print_note);
    if model.is_selected_by_validation {
        print_note(SELECTION_BIAS_NOTE);
    }
    if let Some(Conclusion { verdict, next_steps, .. }) = conclusion {
        print_message(verdict);
        next_steps.iter().for_each(|step| print_message(format_args!("- {step}")));
    }
    print_message(format_args!(
        "saved {model_path} and {report_path}; next: flcnn predict {} IMAGE...",
        quote_path(run.path())
    ));
    Ok(())
}

/// Prints one row for each score of each of `stages`, or one row of dashes for an unscored stage.
fn print_score_table(stages: &[StageReport]) -> io::Result<()> {
    let header = [
        "after unit",
        "split",
        "accuracy (95% interval)",
        "balanced accuracy",
        "majority baseline",
        "seconds",
    ];
    let mut rows = vec![header.map(String::from).to_vec()];
    for stage in stages {
        let mut add_row = |cells: [String; 4]| {
            let seconds = format!("{:.1}", stage.seconds);
            rows.push([&[stage.format_label(stages)], &cells[..], &[seconds]].concat());
        };
        for (split, score) in [("val", stage.val), ("test", stage.test)] {
            let Some(score) = score else { continue };
            add_row([
                split.into(),
                score.format_accuracy(),
                score.format_balanced_accuracy(),
                format_percent(Some(score.majority_baseline)),
            ]);
        }
        if stage.val.or(stage.test).is_none() {
            add_row(["-"; 4].map(String::from));
        }
    }
    print_table(&rows, 2)
}
