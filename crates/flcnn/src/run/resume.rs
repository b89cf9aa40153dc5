//! Restores the data split and the training state of an interrupted run.

use flcnn_compute::Device;
use flcnn_data::{Dataset, Reading};
use flcnn_model::Model;
use flcnn_runtime::escape::unescape_path;
use flcnn_runtime::{Error, Result};

use super::{RemainingStages, Run, manifest};
use crate::planning::{TrainingConfig, create_empty_model};
use crate::recipe::Recipe;
use crate::training::TrainingState;

impl Run {
    /// Applies the run's split, name and notes to `data`, which was read again, and returns the
    /// stages that remain. If the images have changed, the error lists the changes.
    pub fn restore(
        &self,
        data: &mut Dataset,
        device: &dyn Device,
        reading: &Reading,
    ) -> Result<RemainingStages> {
        let record = &self.record;
        let manifest_path = self.directory.manifest_path();
        manifest::restore_splits(
            &manifest_path,
            data,
            &record.classes,
            self.config.is_val_held_out,
        )?;
        data.name.clone_from(&record.data_name);
        data.notes.clone_from(&record.notes);

        let model = match (record.stages.len(), record.pretrained_unit_count) {
            (0, 0) => create_empty_model(data),
            (0, _) => Model::load_on_ranks(&self.directory.pretrained_model_path(), data.ranks())?,
            (stage, _) => {
                Model::load_on_ranks(&self.directory.stage_model_path(stage), data.ranks())?
            }
        };
        let recipe = Recipe::parse(&record.recipe_name, &record.recipe_toml)?;
        let selected_model = self.load_earlier_selected_model(data.ranks())?;
        let mut state = TrainingState {
            model,
            selected_model,
            stages: record.stages.clone(),
            pretrained_unit_count: record.pretrained_unit_count,
            units_before_fine_tuning: None,
            is_assessed: record.is_assessed(),
        };
        if !state.stages.iter().any(|stage| stage.is_fine_tuning) {
            let units = state.model.units_mut().iter_mut().take(record.pretrained_unit_count);
            units.for_each(|unit| unit.is_imported = true);
        }
        // Folds repeat all stages, so they need the input standardization and the auxiliary datasets
        // of the finished stages too.
        let has_pending_folds = record.has_folds && !state.has_validation_score();
        let empty_model = create_empty_model(data);
        let starts_empty = has_pending_folds && record.pretrained_unit_count == 0;
        let mut config = TrainingConfig::new(
            &recipe,
            if starts_empty { &empty_model } else { &state.model },
            if has_pending_folds { &[] } else { &state.stages },
            &unescape_path(&record.working_directory),
            data,
            device,
            &self.config.options,
            reading,
        )?;
        if has_pending_folds {
            config.fold_indices = manifest::read_folds(&self.directory.folds_path(), data)?;
        }
        if has_pending_folds && state.stages.iter().any(|stage| stage.is_fine_tuning) {
            let mut model =
                Model::load_on_ranks(&self.directory.stage_model_path(1), data.ranks())?;
            model.units_mut().truncate(record.pretrained_unit_count);
            state.units_before_fine_tuning = Some(std::mem::take(model.units_mut()));
        }
        if self.config.world_size != data.ranks().world_size() {
            config.validate(&state.model, &state.stages, data)?;
        }
        self.validate_auxiliary_datasets(&config, &mut data.notes)?;
        Ok(RemainingStages { config, state })
    }

    /// Fails if an auxiliary dataset of `config` has changed. If the recorded digests cannot prove a
    /// change, it adds a note to `notes` instead.
    fn validate_auxiliary_datasets(
        &self,
        config: &TrainingConfig,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let mut digests = config.auxiliary_datasets.compute_digests().into_iter();
        let Some((name, _)) =
            digests.find(|(name, digest)| self.record.auxiliary_digests.get(name) != Some(digest))
        else {
            return Ok(());
        };
        if self.record.has_reproducible_digests() {
            return Err(Error::InvalidInput(format!("{name}: {}", manifest::DATA_CHANGED_MESSAGE)));
        }
        notes.push(format!(
            "{name}: the validation split differs from the one that the run started with, because \
             this release detects more duplicates or because the images changed"
        ));
        Ok(())
    }
}
