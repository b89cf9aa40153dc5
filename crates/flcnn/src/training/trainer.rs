//! The stage loop, and the steps that it takes for each stage.

use std::time::{Duration, Instant};

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_runtime::{Cancel, Checkpoints, Error, MemoryMonitor, Result};

use super::assessment::{assess_result, count_timed_passes};
use super::cross_validation::{CrossValidator, estimate_fold_cost_factor};
use super::selection::ModelSelector;
use super::successive_halving::{Trial, compute_cost_factor};
use super::{Trained, TrainingState};
use crate::events::{CandidateReport, Event, Observer, Reporter, StageReport, StopReason};
use crate::features::{FeatureSource, predict_splits};
use crate::metrics::{Score, SplitPredictions};
use crate::planning::{PlannedStage, StageKind, TrainingConfig};
use crate::recipe::Recipe;
use crate::solver::{FitJob, FitReport, RngFactory, Stage, TimeBudget, calibrate_and_score};

/// Another stage starts only if the remaining time is at least this multiple of the time that scoring
/// the previous stage took.
const MIN_REMAINING_SCORING_TIMES: u32 = 5;

/// Trains the stages of `config` that `state` has not finished, on the primary dataset `data`.
/// Then trains its folds, and assesses the result. `open_checkpoints` takes a stage number, and the folds use the number
/// after the last stage.
pub fn run_stages(
    config: &TrainingConfig,
    state: TrainingState,
    data: &Dataset,
    device: &dyn Device,
    open_checkpoints: &dyn Fn(usize) -> Checkpoints,
    cancel: &Cancel,
    observer: &mut Observer,
) -> Result<Trained> {
    let mut trainer = Trainer::new(config, state, data, device, Reporter::new(cancel, observer));
    trainer.reporter.emit(Event::Started { recipe: &config.recipe })?;
    let mut result_predictions = None;
    while let Some(stage) = trainer.start_next_stage()? {
        let start_time = Instant::now();
        let checkpoints = open_checkpoints(trainer.reporter.stage);
        let candidates = trainer.run_trials(&stage, &checkpoints)?;
        let fit_report = trainer.fit_selected_candidate(&stage, &candidates, checkpoints)?;
        let scoring_start = Instant::now();
        let (report, predictions) =
            trainer.score_stage(&stage, start_time, candidates, fit_report)?;
        let is_selected = report.is_selected;
        trainer.finalize_stage(stage.kind, report, &predictions, scoring_start.elapsed())?;
        result_predictions = is_selected.then_some(predictions).or(result_predictions);
        trainer.state.is_assessed = false;
    }
    let Trainer { mut state, mut reporter, deadline, .. } = trainer;
    let has_pending_folds = state.has_pending_folds(config);
    if has_pending_folds {
        let checkpoints = open_checkpoints(state.stages.len() + 1);
        let validator = CrossValidator { config, data, device, reporter: &mut reporter, deadline };
        let val = validator.run(&mut state, &checkpoints)?;
        // The folds change the temperature, and so the probabilities of the test images.
        let test = FeatureSource::for_logits(&state.model, device)?.predict(&data.test)?;
        result_predictions = Some(SplitPredictions { val, test });
    }
    let needs_assessment = config.assesses_result && (has_pending_folds || !state.is_assessed);
    let mut trained = state.into_trained();
    if needs_assessment {
        let predictions = &match result_predictions {
            Some(predictions) => predictions,
            None => predict_splits(&trained.model, data, device)?,
        };
        let audit = &assess_result(
            config,
            &mut trained,
            &predictions.val,
            data,
            device,
            deadline,
            &reporter,
        )?;
        let Trained { model, stages } = &trained;
        reporter.emit(Event::TrainingEnded { stages, model, predictions, audit })?;
    }
    Ok(trained)
}

struct Trainer<'a> {
    config: &'a TrainingConfig,
    state: TrainingState,
    selector: ModelSelector<'a>,
    primary: &'a Dataset,
    device: &'a dyn Device,
    /// Also holds the number of the current stage.
    reporter: Reporter<'a>,
    /// The end of the time budget.
    deadline: Option<Instant>,
    /// The estimated MACs of all folds, once the stages are planned.
    fold_macs: Option<f64>,
    memory_monitor: MemoryMonitor,
}

impl<'a> Trainer<'a> {
    fn new(
        config: &'a TrainingConfig,
        state: TrainingState,
        primary: &'a Dataset,
        device: &'a dyn Device,
        reporter: Reporter<'a>,
    ) -> Self {
        // The stages that finished before a resume count against the time budget.
        let spent = Duration::from_secs_f64(state.stages.iter().map(|stage| stage.seconds).sum());
        let deadline = (config.options.start_time.zip(config.options.time_budget))
            .and_then(|(start_time, budget)| start_time.checked_add(budget.saturating_sub(spent)));
        let selector = ModelSelector::new(&config.recipe);
        let memory_monitor = MemoryMonitor::start();
        Self {
            config,
            state,
            selector,
            primary,
            device,
            reporter,
            deadline,
            fold_macs: None,
            memory_monitor,
        }
    }

    /// Emits [`Event::StageStarted`] for the next stage and returns that stage, or returns `None` if
    /// the run is complete.
    fn start_next_stage(&mut self) -> Result<Option<PlannedStage<'a>>> {
        self.state.roll_back_if_stopped();
        let TrainingState { model, stages, .. } = &self.state;
        let remaining = self.config.plan_remaining_stages(model, stages, 0, self.primary)?;
        if let Some(remaining_stage_count) = remaining.len().checked_sub(1) {
            let stage = stages.len() + 1;
            let macs = estimate_total_macs(&self.config.recipe, &remaining);
            let fold_macs =
                self.fold_macs.get_or_insert(macs * estimate_fold_cost_factor(self.config));
            self.reporter.begin_stage(stage, macs + *fold_macs);
            self.reporter.emit(Event::StageStarted { stage, remaining_stage_count })?;
        }
        Ok(remaining.into_iter().next())
    }

    /// Runs the trials that the selector requests for the candidates of `planned`. A trial whose
    /// result is stored in `checkpoints` is not run again.
    fn run_trials(
        &mut self,
        planned: &PlannedStage,
        checkpoints: &Checkpoints,
    ) -> Result<Vec<CandidateReport>> {
        let PlannedStage { kind, data, backbone, .. } = planned;
        self.selector.select_candidate(*kind, |candidate, trial| {
            let Trial { round, candidate_index, fraction } = trial;
            let job = self.begin_fit(planned, fraction, data.val.len());
            let checkpoint_key = format!("trial-{round}-{}", candidate_index + 1);
            let accuracy = checkpoints.load_or_compute(&checkpoint_key, |checkpoints| {
                let stage =
                    kind.build_stage(&self.config.recipe, candidate_index, backbone, data)?;
                let mut model = self.state.model.clone();
                self.reporter.candidate = Some(candidate_index + 1);
                let fit = FitJob { checkpoints, ..job }.run(stage, &mut model, &mut self.reporter);
                self.reporter.candidate = None;
                let logits = fit.and_then(|_| FeatureSource::for_logits(&model, self.device));
                match logits.and_then(|mut logits| logits.compute_accuracy(&data.val)) {
                    Err(error) if is_numerical_failure(&error) => Ok(None),
                    accuracy => accuracy.map(Some),
                }
            })?;
            let stage = self.reporter.stage;
            self.reporter.emit(Event::TrialEnded { stage, round, candidate, accuracy })?;
            Ok(accuracy)
        })
    }

    /// Runs the full fit of `planned` on the run's model, with the selected one of the `candidates`.
    fn fit_selected_candidate(
        &mut self,
        planned: &PlannedStage,
        candidates: &[CandidateReport],
        checkpoints: Checkpoints,
    ) -> Result<FitReport> {
        let PlannedStage { kind, data, .. } = planned;
        if *kind == StageKind::FineTune && self.state.has_pending_folds(self.config) {
            let units = &self.state.model.units()[..self.state.pretrained_unit_count];
            self.state.units_before_fine_tuning = Some(units.to_vec());
        }
        self.state.prepare_model(*kind, !self.primary.val.is_empty());
        self.state.model.is_selected_by_validation =
            self.config.selects_by_validation(self.primary);
        // After a rejected stage, the selected model is scored again. Time is reserved for that only
        // if the recipe rejects stages routinely.
        let may_rescore = self.state.selected_model.is_some() && self.selector.expects_rejections();
        let mut scored_count = (1 + usize::from(may_rescore)) * (data.val.len() + data.test.len());
        if self.config.list_remaining_stages(&self.state.stages).len() == 1
            && self.config.fold_indices.is_empty()
        {
            scored_count += count_timed_passes(self.config, self.primary);
        }
        let job = FitJob { checkpoints, ..self.begin_fit(planned, 1.0, scored_count) };
        job.run(
            self.build_selected_stage(planned, candidates)?,
            &mut self.state.model,
            &mut self.reporter,
        )
    }

    fn build_selected_stage(
        &self,
        planned: &PlannedStage,
        candidates: &[CandidateReport],
    ) -> Result<Stage> {
        let candidate_index = candidates.iter().position(|report| report.is_selected).unwrap_or(0);
        planned.kind.build_stage(
            &self.config.recipe,
            candidate_index,
            &planned.backbone,
            planned.data,
        )
    }

    /// Allocates progress and time to a fit of `work_fraction` of `planned`, after which
    /// `scored_image_count` images are scored. Returns its job, without checkpoints.
    fn begin_fit<'b>(
        &mut self,
        planned: &'b PlannedStage,
        work_fraction: f64,
        scored_image_count: usize,
    ) -> FitJob<'b>
    where
        'a: 'b,
    {
        let fraction = self.reporter.begin_fit(work_fraction * planned.cost.macs);
        let stage_index = self.state.stages.len();
        FitJob {
            device: self.device,
            data: planned.data,
            backbone: &planned.backbone,
            memory_budget: self.config.budget,
            rng_factory: RngFactory { seed: self.config.options.seed, stage_index },
            checkpoints: Checkpoints::default(),
            work_fraction,
            time_budget: self.deadline.map(|deadline| TimeBudget { deadline, fraction }),
            scored_image_count,
        }
    }

    /// Calibrates and scores the model of the stage that began at `start_time`, and asks the selector
    /// whether that model becomes the run's result.
    fn score_stage(
        &mut self,
        planned: &PlannedStage,
        start_time: Instant,
        candidates: Vec<CandidateReport>,
        FitReport { epochs, ridge, inverse_temperature, completed_fraction }: FitReport,
    ) -> Result<(StageReport, SplitPredictions)> {
        let &PlannedStage { kind, data, .. } = planned;
        let trained_mac_count = self.build_selected_stage(planned, &candidates)?.count_macs();
        // Epochs that ran before a resume count toward the stage's duration and the time budget.
        let elapsed = start_time.elapsed();
        let duration =
            elapsed.max(Duration::from_secs_f64(epochs.iter().map(|epoch| epoch.seconds).sum()));
        self.deadline = (self.deadline)
            .map(|deadline| deadline.checked_sub(duration - elapsed).unwrap_or(start_time));

        let model = &mut self.state.model;
        let predictions = match calibrate_and_score(model, inverse_temperature, data, self.device) {
            Err(Error::NonFiniteLogits) if !epochs.is_empty() => {
                return Err(Error::Diverged { stage: self.reporter.stage, epoch: epochs.len() });
            }
            predictions => predictions?,
        };
        let val = Score::from_predictions(&predictions.val, &data.classes);
        let test = Score::from_predictions(&predictions.test, &data.classes);
        let report = StageReport {
            unit_count: model.units().len(),
            data: kind.get_dataset_name(&self.config.recipe).map(|_| data.name.clone()),
            is_fine_tuning: kind == StageKind::FineTune,
            is_selected: self.selector.is_new_best_model(kind, &self.state.stages, val),
            stop_reason: None,
            val_accuracy: val.map(|score| score.accuracy),
            test_accuracy: test.map(|score| score.accuracy),
            val,
            test,
            seconds: duration.as_secs_f64(),
            trained_mac_count: Some(trained_mac_count),
            peak_memory_bytes: self.memory_monitor.take_peak_bytes(),
            completed_fraction,
            candidates,
            epochs,
            ridge,
            is_updatable: model.can_be_updated(),
        };
        Ok((report, predictions))
    }

    /// Records the `report` of a stage of `kind` with its stop reason, and emits [`Event::StageEnded`].
    fn finalize_stage(
        &mut self,
        kind: StageKind,
        report: StageReport,
        predictions: &SplitPredictions,
        scoring_time: Duration,
    ) -> Result<()> {
        self.state.record_stage(report);
        let index = self.state.stages.len() - 1;
        self.state.stages[index].stop_reason = self.find_stop_reason(kind, scoring_time);
        self.reporter.emit(Event::StageEnded {
            stage: index + 1,
            remaining_stage_count: self.config.list_remaining_stages(&self.state.stages).len(),
            report: &self.state.stages[index],
            model: &self.state.model,
            predictions,
        })
    }

    /// Returns why growth or the run stops after the latest stage, which is of `kind` and took
    /// `scoring_time` to score.
    fn find_stop_reason(&self, kind: StageKind, scoring_time: Duration) -> Option<StopReason> {
        let TrainingState { model, stages, .. } = &self.state;
        let recipe = &self.config.recipe;
        // A model without the primary classes, or without requested statistics, is not a result.
        let is_complete = kind.get_dataset_name(recipe).is_none() && !recipe.keeps_statistics();
        let is_out_of_time = |deadline| {
            let earliest_end = Instant::now() + MIN_REMAINING_SCORING_TIMES * scoring_time;
            self.primary.ranks().broadcast(earliest_end > deadline)
        };
        match self.config.list_remaining_stages(stages).first() {
            _ if self.selector.should_stop_growth(kind, stages) => Some(StopReason::NoImprovement),
            Some(_) if is_complete && self.deadline.is_some_and(is_out_of_time) => {
                Some(StopReason::TimeLimit)
            }
            Some(StageKind::Grown(_)) => {
                let validation = self.config.validate(model, stages, self.primary);
                validation.is_err().then_some(StopReason::ResourceLimit)
            }
            _ => None,
        }
    }
}

/// Returns the MACs of all `stages` of `recipe`, including their trials. Under growth, the total
/// includes one more copy of the last growing unit.
fn estimate_total_macs(recipe: &Recipe, stages: &[PlannedStage]) -> f64 {
    let grown_copy = (stages.iter())
        .rfind(|stage| matches!(stage.kind, StageKind::Unit(_)) && stage.kind.is_growth(recipe));
    let estimate_macs = |stage: &PlannedStage| {
        stage.cost.macs * compute_cost_factor(stage.kind.get_candidates(recipe).len())
    };
    stages.iter().chain(grown_copy).map(estimate_macs).sum()
}

/// Returns whether `error` eliminates only the candidate that caused it, and not the run.
fn is_numerical_failure(error: &Error) -> bool {
    use Error::{Diverged, NonFiniteFeatures, NonFiniteLogits, SingularSystem};
    matches!(error, Diverged { .. } | NonFiniteLogits | NonFiniteFeatures | SingularSystem)
}
