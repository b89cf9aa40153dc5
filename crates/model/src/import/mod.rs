//! Imports frozen units from a trained flcnn model or from a published checkpoint.
//!
//! To support another architecture, implement [`BackboneImporter`], add it to
//! [`detect_importer`], and pin its hosted weights in [`hub`].

mod checkpoint;
mod convnext;
mod graph_builder;
mod hub;
mod hub_environment;
mod importer;
mod mobilenet;
mod resnet;
mod timm_config;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flcnn_compute::Shape;
use flcnn_image::Sizing;
use flcnn_runtime::{Cancel, DownloadProgress, Error, Result, reject_special_file};

use crate::format::resolve_model_path;
use crate::model::{Model, Unit};
use checkpoint::has_tensor;
use convnext::ConvNext;
use hub::HostedModel;
pub(crate) use importer::PRETRAINED_SOLVER;
use importer::{BackboneImporter, import_checkpoint};
use mobilenet::MobileNetV3;
use resnet::Resnet;
use timm_config::load_config;

/// A selection of pretrained units: `MODEL` (all), `MODEL:N` (the first N) or `MODEL:A-B`.
pub struct BackboneSpec<'a> {
    /// A path, or the name of a hosted model.
    model_name: &'a str,
    /// One-based. `None` selects all units.
    unit_numbers: Option<RangeInclusive<usize>>,
}

enum BackboneSource {
    Model(Box<Model>),
    Checkpoint(Box<dyn BackboneImporter>),
}

/// Returns the importer for the file at `path`, or `None` if the file is not a supported checkpoint.
fn detect_importer(path: &Path) -> Result<Option<Box<dyn BackboneImporter>>, String> {
    if let Some(hosted) = HostedModel::find_by_content(path) {
        return Ok(Some((hosted.create_importer)()));
    }
    Ok(if has_tensor(path, Resnet::IDENTIFYING_TENSOR) {
        Some(Box::new(load_config(path, Resnet::from_config)?))
    } else if has_tensor(path, ConvNext::IDENTIFYING_TENSOR) {
        Some(Box::new(load_config(path, ConvNext::from_config)?))
    } else if has_tensor(path, MobileNetV3::IDENTIFYING_TENSOR) {
        Some(Box::new(load_config(path, MobileNetV3::from_config)?))
    } else {
        None
    })
}

impl<'a> BackboneSpec<'a> {
    /// Parses `text`. An existing path has no unit selection, even if it contains a colon.
    pub fn parse(text: &'a str) -> Self {
        let parse_range = |(model_name, range): (&'a str, &str)| {
            let (first, last) = range.split_once('-').unwrap_or(("1", range));
            Some(Self { model_name, unit_numbers: Some(first.parse().ok()?..=last.parse().ok()?) })
        };
        let parts = text.rsplit_once(':').filter(|_| !Path::new(text).exists());
        parts.and_then(parse_range).unwrap_or(Self { model_name: text, unit_numbers: None })
    }

    /// Returns the number of selected units. Nothing is downloaded.
    pub fn count_units(&self) -> Result<usize> {
        Ok(self.resolve_unit_numbers(&self.open_source()?)?.count())
    }

    /// Returns the sizing for these units, given the `requested` one. The units of an flcnn model
    /// require that model's preprocessing. Nothing is downloaded.
    pub fn resolve_sizing(&self, requested: Sizing) -> Result<Sizing> {
        match self.open_source()? {
            BackboneSource::Checkpoint(importer) if requested == Sizing::Auto => {
                let side = importer.native_image_side();
                Ok(Sizing::Size { height: side, width: side })
            }
            BackboneSource::Checkpoint(_) => Ok(requested),
            BackboneSource::Model(model) => {
                let shape = model.preprocessing.shape;
                if let Sizing::Size { height, width } = requested
                    && (height, width) != (shape.height, shape.width)
                {
                    return Err(self.create_error(format!(
                        "the model takes images of {shape}, not of {height}×{width}"
                    )));
                }
                Ok(Sizing::Like(model.preprocessing))
            }
        }
    }

    /// Returns the size of the model file plus its fingerprints, in bytes. May download the file.
    pub fn get_file_size(
        &self,
        cancel: &Cancel,
        on_progress: &dyn Fn(DownloadProgress),
    ) -> Result<u64> {
        let path = resolve_model_path(&self.fetch_file(cancel, on_progress)?);
        let model_bytes = path.metadata().map_err(|error| Error::file(&path, error))?.len();
        Ok(model_bytes + Model::get_fingerprint_size(&path))
    }

    /// Appends the selected units to the units of `model`. May download the file.
    pub fn append_frozen_units(
        &self,
        model: &mut Model,
        cancel: &Cancel,
        on_progress: &dyn Fn(DownloadProgress),
    ) -> Result<()> {
        let source = self.open_source()?;
        let unit_numbers = self.resolve_unit_numbers(&source)?;
        let input_shape =
            model.units.last().map_or(model.preprocessing.shape, |unit| unit.graph.output_shape());
        let units = match source {
            BackboneSource::Checkpoint(importer) => {
                let origin = HostedModel::find_by_name(self.model_name).map(HostedModel::origin);
                let path = self.fetch_file(cancel, on_progress)?;
                import_checkpoint(&*importer, &path, unit_numbers, input_shape, origin)
            }
            BackboneSource::Model(source) => take_units(*source, unit_numbers, input_shape, model),
        };
        let units = units.map_err(|reason| self.create_error(reason))?;
        model.units.extend(units.into_iter().map(|unit| Unit { is_imported: true, ..unit }));
        Ok(())
    }

    /// Returns the local path of the model, after downloading a hosted model that is not cached.
    fn fetch_file(
        &self,
        cancel: &Cancel,
        on_progress: &dyn Fn(DownloadProgress),
    ) -> Result<PathBuf> {
        match HostedModel::find_by_name(self.model_name) {
            Some(hosted) => hosted.fetch_weights(cancel, on_progress),
            None => Ok(self.model_name.into()),
        }
    }

    fn open_source(&self) -> Result<BackboneSource> {
        let path = Path::new(self.model_name);
        reject_special_file(path).map_err(|error| Error::file(path, error))?;
        if let Some(hosted) = HostedModel::find_by_name(self.model_name) {
            return Ok(BackboneSource::Checkpoint((hosted.create_importer)()));
        }
        Ok(match detect_importer(path).map_err(|reason| self.create_error(reason))? {
            Some(importer) => BackboneSource::Checkpoint(importer),
            None => BackboneSource::Model(Model::load(path)?.into()),
        })
    }

    fn resolve_unit_numbers(&self, source: &BackboneSource) -> Result<RangeInclusive<usize>> {
        let unit_count = match source {
            BackboneSource::Model(model) => model.units.len(),
            BackboneSource::Checkpoint(importer) => importer.unit_count(),
        };
        let (first, last) = self.unit_numbers.clone().unwrap_or(1..=unit_count).into_inner();
        if first == 0 || first > last || last > unit_count {
            return Err(self.create_error(format!(
                "the model has units 1 to {unit_count}, not {first} to {last}"
            )));
        }
        Ok(first..=last)
    }

    fn create_error(&self, reason: String) -> Error {
        Error::file(self.model_name.as_ref(), reason)
    }
}

/// Returns the units of `source` with `unit_numbers`, if they can follow the units of `target`, whose
/// output has `input_shape`. Adds the training images of `source` to `target`.
fn take_units(
    mut source: Model,
    unit_numbers: RangeInclusive<usize>,
    input_shape: Shape,
    target: &mut Model,
) -> Result<Vec<Unit>, String> {
    let (first, last) = unit_numbers.into_inner();
    let expected_shape = source.units[first - 1].graph.input_shape();
    if expected_shape != input_shape {
        let input_name = match target.units.len() {
            0 => "the images are".into(),
            unit_count => format!("unit {unit_count} outputs"),
        };
        return Err(format!(
            "the model's unit {first} takes {expected_shape}, but {input_name} {input_shape}"
        ));
    }
    if target.units.is_empty() && (first > 1 || source.preprocessing != target.preprocessing) {
        return Err(
            "the images must enter the model at unit 1, with the model's preprocessing".into()
        );
    }
    Arc::make_mut(&mut target.training_set).inherit(&source.training_set);
    Ok(source.units.drain(first - 1..last).collect())
}
