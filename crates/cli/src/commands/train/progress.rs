//! Shows training events: a progress bar on a terminal, and one line per epoch elsewhere.

use std::time::{Duration, Instant};

use flcnn::report::format_percent;
use flcnn::{Event, Phase, Progress, RidgeReport, StageReport};
use indicatif::{HumanDuration, ProgressBar};

use crate::output::print_message;
use crate::progress_bar::create_bar;

const BAR_LENGTH: u64 = 1_000_000;

pub struct TrainingProgressBar {
    bar: ProgressBar,
    shows_solver_details: bool,
    stage_count: usize,
    /// `fold N/M` during cross-validation.
    fold_label: Option<String>,
    completed_fraction: f64,
    /// The time and the completed fraction of the first progress event. In a resumed run, that
    /// fraction is above 0.
    first_progress: Option<(Instant, f64)>,
}

impl TrainingProgressBar {
    pub fn new(shows_solver_details: bool) -> Self {
        Self {
            shows_solver_details,
            bar: create_bar(BAR_LENGTH),
            stage_count: 0,
            fold_label: None,
            completed_fraction: 0.0,
            first_progress: None,
        }
    }

    pub fn show_event(&mut self, event: &Event) {
        match *event {
            Event::PreliminaryModelSaved { image_count } => self.bar.suspend(|| {
                print_message(format_args!(
                    "saved a preliminary model, fitted on {image_count} images; stage 1 will replace it"
                ))
            }),
            Event::StageStarted { stage, remaining_stage_count } => {
                self.stage_count = stage + remaining_stage_count;
            }
            Event::TrialEnded { stage, round, candidate, accuracy } => {
                let result = accuracy
                    .map_or("diverged".into(), |_| format!("val {}", format_percent(accuracy)));
                self.print_stage_message(stage, format!(", round {round}, {candidate}: {result}"));
            }
            Event::Progress(progress) => self.update_bar(progress),
            Event::EpochEnded { stage, epochs: epochs @ [.., last] } if self.bar.is_hidden() => {
                let mut text = format!(", epoch {}: loss {:.3}", epochs.len(), last.loss);
                if last.val_accuracy.is_some() {
                    text += &format!(", val {}", format_percent(last.val_accuracy));
                }
                self.print_stage_message(stage, text + &self.format_remaining_time());
            }
            Event::StageEnded { stage, report, .. } => {
                self.print_stage_message(stage, format_stage_result(report, self.shows_solver_details));
            }
            Event::FoldStarted { fold, fold_count } => {
                let label = self.fold_label.insert(format!("fold {fold}/{fold_count}")).clone();
                if self.bar.is_hidden() {
                    print_message(label + &self.format_remaining_time());
                }
            }
            Event::CrossValidationEnded {
                report: StageReport { val: Some(score), .. }, ..
            } => {
                let accuracy = score.format_accuracy();
                self.bar.suspend(|| {
                    print_message(format_args!("cross-validation done, val {accuracy}"))
                });
            }
            _ => {}
        }
    }

    fn update_bar(&mut self, Progress { stage, candidate, phase, completed_fraction }: Progress) {
        self.completed_fraction = completed_fraction;
        self.first_progress.get_or_insert((Instant::now(), completed_fraction));
        let (phase, loss) = match phase {
            Phase::Epoch { epoch, epoch_count, loss } => {
                (format!("epoch {epoch}/{epoch_count}"), format!("loss {loss:.3}"))
            }
            Phase::Kernels => ("kernels".into(), String::new()),
            Phase::Head => ("head".into(), String::new()),
        };
        let candidate = candidate.map(|number| format!("candidate {number}, ")).unwrap_or_default();
        let task = self
            .fold_label
            .clone()
            .unwrap_or_else(|| format!("stage {stage}/{}", self.stage_count));
        self.bar.set_prefix(format!("{task}, {candidate}{phase}"));
        let message = loss + &self.format_remaining_time();
        self.bar.set_message(message.trim_start_matches(", ").to_owned());
        self.bar.set_position((completed_fraction * BAR_LENGTH as f64) as u64);
    }

    /// Prints `stage N/M`, directly followed by `suffix`, above the bar.
    fn print_stage_message(&self, stage: usize, suffix: String) {
        self.bar
            .suspend(|| print_message(format_args!("stage {stage}/{}{suffix}", self.stage_count)));
    }

    /// Returns `, <duration> left`, or an empty string if there is no estimate yet.
    fn format_remaining_time(&self) -> String {
        let remaining = self.first_progress.and_then(|(start_time, start_fraction)| {
            let seconds = start_time.elapsed().as_secs_f64() * (1.0 - self.completed_fraction)
                / (self.completed_fraction - start_fraction);
            Duration::try_from_secs_f64(seconds).ok()
        });
        remaining.map(|duration| format!(", {} left", HumanDuration(duration))).unwrap_or_default()
    }
}

fn format_stage_result(report: &StageReport, shows_solver_details: bool) -> String {
    let mut text = report.data.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    text += &format!(" done in {:.1} s", report.seconds);
    if let Some(RidgeReport { method, feature_count, penalty, .. }) = &report.ridge
        && shows_solver_details
    {
        text += &format!(" ({feature_count} features, {method}, penalty {penalty:.3})");
    }
    for (split, score) in [("val", report.val), ("test", report.test)] {
        text.extend(score.map(|score| format!(", {split} {}", score.format_accuracy())));
    }
    text
}
