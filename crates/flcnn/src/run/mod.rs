//! Training into a run directory, which holds all outputs and the state for resuming.
//!
//! `state/run.json` is the only record of the finished stages. A stage's files are written before
//! the record, so a run that is killed at any point resumes to the same result.

mod config;
mod directory;
mod manifest;
mod metrics_log;
mod resume;
mod schema;
mod stages;
mod tensorboard;

use std::fs;
use std::path::{Path, PathBuf};

use flcnn_data::Dataset;
use flcnn_image::Sizing;
use flcnn_model::{Model, get_run_fingerprint_path, get_run_model_path, write_fingerprint_file};
use flcnn_runtime::escape::escape_path;
use flcnn_runtime::run_layout::{RECORD_FILE, STATE_DIRECTORY, is_run_directory};
use flcnn_runtime::{Error, Ranks, Result, read_on_root, write_atomically};

use crate::events::StageReport;
use crate::planning::Plan;
use crate::report::Conclusion;
pub use config::RunConfig;
pub use directory::OutputDirectory;
use directory::RunDirectory;
use schema::{FORMAT_VERSION, RunRecord};
pub use stages::RemainingStages;

/// A training and its directory, which no other process can write to while this value exists. All
/// ranks make the same calls, but only the root rank accesses the directory.
pub struct Run {
    directory: RunDirectory,
    config: RunConfig,
    record: RunRecord,
}

impl Run {
    /// Creates a run of `plan` on `data` in `output`, which must be new or empty.
    pub fn create(
        output: OutputDirectory,
        config: RunConfig,
        plan: &Plan,
        data: &Dataset,
    ) -> Result<Self> {
        let record = RunRecord {
            format_version: FORMAT_VERSION,
            config: (&config).into(),
            data_name: data.name.clone(),
            notes: data.notes.clone(),
            classes: data.classes.clone(),
            preprocessing: data.preprocessing.clone(),
            recipe_name: plan.recipe().name.clone(),
            recipe_toml: plan.recipe().to_toml(),
            working_directory: escape_path(&std::env::current_dir().unwrap_or_default()).into(),
            auxiliary_digests: plan.config.auxiliary_datasets.compute_digests(),
            pretrained_unit_count: plan.base_model.units().len(),
            has_folds: !plan.config.fold_indices.is_empty(),
            stages: Vec::new(),
            conclusion: None,
        };
        let directory =
            RunDirectory::acquire_on_root(data.ranks(), || RunDirectory::create(output))?;
        let run = Self { directory, config, record };
        run.directory.write_on_root(|| {
            manifest::write_manifest(&run.directory.manifest_path(), data)?;
            if run.record.has_folds {
                manifest::write_folds(&run.directory.folds_path(), &plan.config.fold_indices)?;
            }
            if run.record.pretrained_unit_count > 0 {
                run.save_pretrained_units(&plan.base_model)?;
            }
            run.save_record()
        })?;
        Ok(run)
    }

    /// Opens the run at `path` for resuming on `ranks`, whose number may differ from the original.
    pub fn open(path: &Path, ranks: &Ranks) -> Result<Self> {
        let directory = RunDirectory::acquire_on_root(ranks, || RunDirectory::open(path))?;
        let record_path = directory.record_path();
        let record = RunRecord::parse(&read_on_root(&record_path, ranks)?, &record_path)?;
        Ok(Self { directory, config: (&record.config).into(), record })
    }

    /// Reads the reports of the finished stages of the run at `path`, which may still be training.
    /// Returns no reports if `path` is not a run directory.
    pub fn read_finished_stages(path: &Path) -> Result<Vec<StageReport>> {
        if !is_run_directory(path) {
            return Ok(Vec::new());
        }
        let record_path = path.join(STATE_DIRECTORY).join(RECORD_FILE);
        let bytes = fs::read(&record_path).map_err(|error| Error::file(&record_path, error))?;
        Ok(RunRecord::parse(&bytes, &record_path)?.stages)
    }

    /// Returns the path of the run directory.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the path of the selected stage's model.
    pub fn model_path(&self) -> PathBuf {
        get_run_model_path(self.path())
    }

    /// Returns the path of the HTML report.
    pub fn report_path(&self) -> PathBuf {
        self.path().join("report.html")
    }

    /// Returns the path of the page for reviewing labels, which exists only if a label is suspect.
    pub fn review_path(&self) -> PathBuf {
        self.path().join("review.html")
    }

    /// Returns the verdict, the next steps and the label issues, or `None` if the run has not ended or
    /// was finished by a release that records none.
    pub fn conclusion(&self) -> Option<&Conclusion> {
        self.record.conclusion.as_ref()
    }

    /// Returns the configuration with which the run was started.
    pub fn config(&self) -> &RunConfig {
        &self.config
    }

    /// Returns the name of the recipe.
    pub fn recipe_name(&self) -> &str {
        &self.record.recipe_name
    }

    /// Returns the reports of the finished stages.
    pub fn finished_stages(&self) -> &[StageReport] {
        &self.record.stages
    }

    /// Returns the sizing with which to read the data for [`restore`](Self::restore).
    pub fn sizing(&self) -> Sizing {
        Sizing::Like(self.record.preprocessing.clone())
    }

    /// Saves a copy of the pretrained units, so that resuming does not need their source.
    fn save_pretrained_units(&self, model: &Model) -> Result<()> {
        let path = self.directory.pretrained_model_path();
        fs::create_dir_all(path.with_file_name("")).map_err(|error| Error::file(&path, error))?;
        model.save(path)?;
        self.save_fingerprints(model)
    }

    fn save_fingerprints(&self, model: &Model) -> Result<()> {
        write_fingerprint_file(&get_run_fingerprint_path(self.path()), &model.training_set, None)
    }

    fn save_record(&self) -> Result<()> {
        let text =
            serde_json::to_string_pretty(&self.record).expect("the record has only string keys");
        write_atomically(&self.directory.record_path(), text)
    }

    /// Loads the model of the selected stage, unless that is the latest stage or none is selected.
    fn load_earlier_selected_model(&self, ranks: &Ranks) -> Result<Option<Model>> {
        let stages = &self.record.stages;
        let stage = StageReport::find_result_index(stages).map(|index| index + 1);
        stage
            .filter(|&stage| stage < stages.len())
            .map(|stage| Model::load_on_ranks(&self.directory.stage_model_path(stage), ranks))
            .transpose()
    }
}
