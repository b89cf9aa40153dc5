//! Logs the metrics of each epoch and stage to `metrics.csv` and to TensorBoard event files.

use std::io;
use std::path::{Path, PathBuf};

use flcnn_runtime::{Error, Result, write_with};
use serde::Serialize;

use super::tensorboard::EventWriter;
use crate::events::{EpochReport, Event, StageReport};

/// The schema of `metrics.csv`. A row without an epoch marks the end of a stage.
#[derive(Clone, Default, Serialize)]
struct Row {
    stage: usize,
    epoch: Option<usize>,
    loss: Option<f32>,
    train_accuracy: Option<f32>,
    val_accuracy: Option<f32>,
    test_accuracy: Option<f32>,
    seconds: f32,
}

fn create_epoch_rows(stage: usize, epochs: &[EpochReport]) -> impl Iterator<Item = Row> {
    epochs.iter().zip(1..).map(move |(report, epoch)| Row {
        stage,
        epoch: Some(epoch),
        loss: Some(report.loss as f32),
        train_accuracy: Some(report.accuracy as f32),
        val_accuracy: report.val_accuracy.map(|accuracy| accuracy as f32),
        test_accuracy: None,
        seconds: report.seconds as f32,
    })
}

fn create_stage_rows(stage: usize, report: &StageReport) -> impl Iterator<Item = Row> {
    let final_row = Row {
        stage,
        val_accuracy: report.val_accuracy.map(|accuracy| accuracy as f32),
        test_accuracy: report.test_accuracy.map(|accuracy| accuracy as f32),
        seconds: report.seconds as f32,
        ..Row::default()
    };
    create_epoch_rows(stage, &report.epochs).chain([final_row])
}

pub struct MetricsLog {
    run_directory: PathBuf,
    /// The rows of the finished stages.
    finished_rows: Vec<Row>,
    /// The event file of the current stage, and the number of rows that were written to it.
    event_writer: Option<(EventWriter, usize)>,
}

impl MetricsLog {
    pub fn new(run_directory: &Path, finished_stages: &[StageReport]) -> Self {
        let rows = finished_stages
            .iter()
            .zip(1..)
            .flat_map(|(report, stage)| create_stage_rows(stage, report));
        Self {
            run_directory: run_directory.into(),
            finished_rows: rows.collect(),
            event_writer: None,
        }
    }

    pub fn record_event(&mut self, event: &Event) -> Result<()> {
        match *event {
            Event::EpochEnded { stage, epochs } => {
                self.write_rows(stage, &Vec::from_iter(create_epoch_rows(stage, epochs)))
            }
            Event::StageEnded { stage, report, .. } => {
                let rows = Vec::from_iter(create_stage_rows(stage, report));
                self.write_rows(stage, &rows)?;
                self.finished_rows.extend(rows);
                self.event_writer = None;
                Ok(())
            }
            Event::CrossValidationEnded { stage, report, .. } => {
                self.finished_rows.retain(|row| row.stage != stage);
                self.write_rows(stage, &Vec::from_iter(create_stage_rows(stage, report)))
            }
            _ => Ok(()),
        }
    }

    /// `rows` are all rows of `stage` so far, so the files of a resumed stage are complete.
    fn write_rows(&mut self, stage: usize, rows: &[Row]) -> Result<()> {
        write_with(&self.run_directory.join("metrics.csv"), |file| {
            let mut writer = csv::Writer::from_writer(file);
            self.finished_rows.iter().chain(rows).try_for_each(|row| writer.serialize(row))?;
            writer.flush()
        })?;
        let directory = self.run_directory.join("tensorboard").join(format!("stage-{stage}"));
        self.append_events(&directory, rows).map_err(|error| Error::file(&directory, error))
    }

    /// Appends the `rows` that the event file in `directory` does not contain yet.
    fn append_events(&mut self, directory: &Path, rows: &[Row]) -> io::Result<()> {
        let (writer, written_count) = match &mut self.event_writer {
            Some(state) => state,
            None => self.event_writer.insert((EventWriter::create(directory)?, 0)),
        };
        for (index, row) in rows.iter().enumerate().skip(*written_count) {
            let scalars = match row.epoch {
                Some(_) => vec![
                    ("loss", row.loss),
                    ("accuracy/train", row.train_accuracy),
                    ("accuracy/val", row.val_accuracy),
                ],
                None => vec![("final/val", row.val_accuracy), ("final/test", row.test_accuracy)],
            };
            writer.write_scalars(row.epoch.unwrap_or(index), &scalars)?;
        }
        *written_count = rows.len();
        Ok(())
    }
}
