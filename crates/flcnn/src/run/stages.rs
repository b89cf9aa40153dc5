//! Trains the remaining stages of a run, and saves the outputs of each.

use std::io;

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::Model;
use flcnn_runtime::{Cancel, Checkpoints, Result, write_atomically};

use super::metrics_log::MetricsLog;
use super::{Run, directory, manifest};
use crate::events::{Event, LabelAudit, StageReport};
use crate::features::predict_splits;
use crate::metrics::SplitPredictions;
use crate::planning::{Plan, TrainingConfig};
use crate::report::page::{ReportPage, ReviewPage};
use crate::report::{Conclusion, OutOfFoldPredictions};
use crate::training::{Trained, TrainingState, fit_preliminary_model, run_stages};
use crate::update::StoredExamples;

/// The work that a run has left: a whole [`Plan`], or the result of [`Run::restore`].
pub struct RemainingStages {
    pub(super) config: TrainingConfig,
    pub(super) state: TrainingState,
}

/// The constant inputs from which a run's outputs are made.
#[derive(Clone, Copy)]
struct OutputContext<'a> {
    config: &'a TrainingConfig,
    data: &'a Dataset,
    device: &'a dyn Device,
}

impl From<Plan> for RemainingStages {
    fn from(Plan { config, base_model }: Plan) -> Self {
        Self { config, state: TrainingState::new(base_model) }
    }
}

impl Run {
    /// Trains `stages` as [`Plan::train`] does, and writes checkpoints, models, metrics and the
    /// report. `observer` receives each event after its files are written.
    pub fn train(
        &mut self,
        stages: impl Into<RemainingStages>,
        data: &Dataset,
        device: &dyn Device,
        cancel: &Cancel,
        mut observer: impl FnMut(Event) -> Result<()>,
    ) -> Result<Trained> {
        let RemainingStages { config, mut state } = stages.into();
        let path = self.path().to_owned();
        self.directory.write_on_root(|| {
            self.directory.remove_stale_files(self.record.stages.len());
            if self.record.stages.is_empty() {
                write_atomically(&path.join("recipe.toml"), &self.record.recipe_toml)?;
                manifest::write_split_csv(&path.join("split.csv"), data)?;
            }
            Ok(())
        })?;
        fit_preliminary_model(&config, &mut state, data, device, cancel, |model, image_count| {
            self.directory.write_on_root(|| {
                self.save_fingerprints(model)?;
                model.save(self.model_path())
            })?;
            observer(Event::PreliminaryModelSaved { image_count })
        })?;
        let interval = self.config.checkpoint_interval;
        let open_checkpoints = |stage| {
            Checkpoints::new(
                directory::get_checkpoint_path(&path, stage),
                interval,
                data.ranks().clone(),
            )
        };
        let mut metrics_log = MetricsLog::new(&path, &self.record.stages);
        let mut saved_training_set = None;

        run_stages(&config, state, data, device, &open_checkpoints, cancel, &mut |event| {
            self.directory.write_on_root(|| metrics_log.record_event(&event))?;
            match event {
                Event::StageEnded { stage, remaining_stage_count, report, model, predictions } => {
                    self.directory.write_on_root(|| {
                        // All stages share one file: each training set includes the earlier ones.
                        if saved_training_set.as_ref() != Some(&model.training_set) {
                            self.save_fingerprints(model)?;
                            saved_training_set = Some(model.training_set.clone());
                        }
                        model.save(self.directory.stage_model_path(stage))
                    })?;
                    self.record.stages.push(report.clone());
                    let context = OutputContext { config: &config, data, device };
                    self.publish_stage(context, remaining_stage_count, model, predictions)?;
                }
                Event::TrainingEnded { stages, model, predictions, audit } => {
                    self.record.stages = stages.into();
                    let context = OutputContext { config: &config, data, device };
                    self.publish_result(context, model, predictions, audit)?;
                }
                _ => {}
            }
            observer(event)
        })
    }

    /// Writes the run's model and report after the latest stage, which produced `model` and
    /// `predictions`, and records that stage as finished.
    fn publish_stage(
        &self,
        context @ OutputContext { data, device, .. }: OutputContext,
        remaining_stage_count: usize,
        model: &Model,
        predictions: &SplitPredictions,
    ) -> Result<()> {
        let publish = |model, predictions| {
            let conclusion = &Conclusion::new(data, predictions, None, 0);
            let page = self.create_report_page(context, model, predictions, conclusion);
            self.save_model_and_report(
                &ReportPage { remaining_stage_count: Some(remaining_stage_count), ..page },
                device,
            )
        };
        let earlier_model = self.load_earlier_selected_model(data.ranks())?;
        let earlier_predictions =
            earlier_model.as_ref().map(|model| predict_splits(model, data, device)).transpose()?;
        if let Some((model, predictions)) = earlier_model.as_ref().zip(earlier_predictions.as_ref())
        {
            publish(model, predictions)?;
        } else if self.record.stages.last().is_some_and(|stage| stage.is_selected) {
            publish(model, predictions)?;
        }
        self.commit_record(self.record.stages.len())
    }

    /// Writes all outputs of the final `model`, and records the run as finished.
    fn publish_result(
        &mut self,
        context @ OutputContext { config, data, device }: OutputContext,
        model: &Model,
        predictions: &SplitPredictions,
        audit: &LabelAudit,
    ) -> Result<()> {
        let stages = &self.record.stages;
        let result_index =
            StageReport::find_result_index(stages).expect("a finished run has a selected stage");
        let examples = StoredExamples::collect(config, stages, model, data, device)?;
        self.directory.write_on_root(|| {
            if !config.fold_indices.is_empty() {
                OutOfFoldPredictions::save(self.path(), model, &data.train, &predictions.val)?;
            }
            examples.map_or(Ok(()), |examples| {
                examples.save(&StoredExamples::get_run_path(self.path()))
            })?;
            model.save(self.directory.stage_model_path(result_index + 1))
        })?;
        let review = ReviewPage::new(data, &audit.issues, &config.options)?;
        if !review.is_empty() {
            let html = review.render_html()?;
            self.directory.write_on_root(|| write_atomically(&self.review_path(), html))?;
        }
        let conclusion = Conclusion::new(data, predictions, Some(audit), review.count_conflicts());
        let page = self.create_report_page(context, model, predictions, &conclusion);
        self.save_model_and_report(&ReportPage { has_review: !review.is_empty(), ..page }, device)?;
        self.record.conclusion = Some(conclusion);
        // The checkpoints of the folds have the number after the last stage.
        self.commit_record(self.record.stages.len() + 1)
    }

    /// Saves the record, and removes the checkpoints of `finished_stage`.
    fn commit_record(&self, finished_stage: usize) -> Result<()> {
        self.directory.write_on_root(|| {
            self.save_record()?;
            self.directory.remove_stale_files(finished_stage);
            Ok(())
        })
    }

    /// Returns the page of a finished run without a review page.
    fn create_report_page<'a>(
        &'a self,
        OutputContext { config, data, .. }: OutputContext<'a>,
        model: &'a Model,
        predictions: &'a SplitPredictions,
        conclusion: &'a Conclusion,
    ) -> ReportPage<'a> {
        ReportPage {
            data,
            recipe: &config.recipe,
            options: &config.options,
            stages: &self.record.stages,
            remaining_stage_count: None,
            model,
            predictions,
            conclusion,
            has_review: false,
        }
    }

    /// Makes the run's model a hard link to the file of the selected stage, so that its weights are
    /// stored once. Fails if the file system has no hard links.
    fn link_selected_model(&self) -> io::Result<()> {
        let index = StageReport::find_result_index(&self.record.stages);
        let source = self.directory.stage_model_path(index.ok_or(io::ErrorKind::NotFound)? + 1);
        directory::replace_with_hard_link(&source, &self.model_path())?;
        let fingerprints = Model::get_fingerprint_path(&source);
        if !fingerprints.exists() {
            return Ok(());
        }
        directory::replace_with_hard_link(
            &fingerprints,
            &Model::get_fingerprint_path(&self.model_path()),
        )
    }

    /// Saves `page`, and its model as the run's model. All ranks render the page.
    fn save_model_and_report(&self, page: &ReportPage, device: &dyn Device) -> Result<()> {
        self.directory.write_on_root(|| {
            self.link_selected_model().or_else(|_| page.model.save(self.model_path()))
        })?;
        let html = page.render_html(device)?;
        self.directory.write_on_root(|| write_atomically(&self.report_path(), html))
    }
}
