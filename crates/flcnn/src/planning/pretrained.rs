//! Reads the models that `Recipe::from` names: their input size, their unit count and their weights.

use flcnn_data::{Dataset, Reading};
use flcnn_image::Sizing;
use flcnn_model::{BackboneSpec, Model};
use flcnn_runtime::{DownloadProgress, Result};

use crate::recipe::{Overrides, Recipe};

impl Recipe {
    /// Applies `overrides` and validates the result. If `overrides.from` names a model file, the file
    /// is read to count its units.
    pub fn apply(&mut self, overrides: &Overrides) -> Result<()> {
        self.apply_overrides(overrides, |spec| BackboneSpec::parse(spec).count_units())
    }
}

/// Returns the sizing with which to read a dataset for `recipe`. Units from a trained model keep that
/// model's preprocessing.
pub fn resolve_sizing(recipe: &Recipe) -> Result<Sizing> {
    let requested = recipe.img_size.map_or(Sizing::Auto, |size| {
        let [height, width] = size.to_array();
        Sizing::Size { height, width }
    });
    match recipe.from.first() {
        Some(spec) => BackboneSpec::parse(spec).resolve_sizing(requested),
        None => Ok(requested),
    }
}

/// Returns a model with the classes and the preprocessing of `data`, and no units or heads.
pub fn create_empty_model(data: &Dataset) -> Model {
    Model::new(data.classes.clone(), data.preprocessing.clone())
}

/// Returns a model for `data` with the pretrained units of `recipe` and no head. Hosted weights are
/// downloaded if they are not cached.
pub fn load_base_model(recipe: &Recipe, data: &Dataset, reading: &Reading) -> Result<Model> {
    let mut model = create_empty_model(data);
    let on_progress = |progress: DownloadProgress| reading.report_download_progress(progress);
    for spec in &recipe.from {
        BackboneSpec::parse(spec).append_frozen_units(&mut model, &reading.cancel, &on_progress)?;
    }
    Ok(model)
}

/// Returns the total size, in bytes, of the files that [`load_base_model`] reads for `recipe`.
pub fn measure_backbone_files(recipe: &Recipe, reading: &Reading) -> Result<u64> {
    let on_progress = |progress: DownloadProgress| reading.report_download_progress(progress);
    let specs = recipe.from.iter().map(|spec| BackboneSpec::parse(spec));
    specs.map(|spec| spec.get_file_size(&reading.cancel, &on_progress)).sum()
}
