//! Converts the parameters of `Classifier` to the library's typed options. An invalid value raises
//! a `ValueError` that names the parameter.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use flcnn::Overrides;
use flcnn::data::LabelOptions;
use flcnn::recipe::Mirror;
use flcnn::session::{
    ComputeOptions, TrainOptions, parse_device, parse_fold_count, parse_image_size,
    parse_memory_size, parse_precision, parse_val_fraction,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::inputs::OwnedSource;

/// A dictionary of all parameters. `None` selects a parameter's default.
#[derive(FromPyObject)]
pub struct Parameters<'py>(Bound<'py, PyAny>);

/// The result of converting one value. The error states what was expected.
type Conversion<T> = Result<T, String>;

impl Parameters<'_> {
    pub fn to_compute_options(&self) -> PyResult<ComputeOptions> {
        Ok(ComputeOptions {
            threads: self.parse_value("threads", str::parse)?,
            device: self.parse_value("device", parse_device)?.unwrap_or_default(),
            precision: self.parse_value("precision", parse_precision)?.unwrap_or_default(),
        })
    }

    pub fn to_memory_budget(&self) -> PyResult<Option<usize>> {
        self.convert_value("memory", |value| match value.extract::<f64>() {
            Ok(bytes) if bytes.is_finite() && bytes >= 0.0 => Ok(bytes.round_ties_even() as usize),
            _ => parse_text(value, parse_memory_size),
        })
    }

    /// Fails if a label option is set although `source` has its own labels.
    pub fn to_label_options(&self, source: &OwnedSource) -> PyResult<LabelOptions> {
        let options = LabelOptions {
            tables: self.convert_value("labels", convert_paths)?.unwrap_or_default(),
            label_column: self.parse_value("label_column", str::parse)?,
            group_column: self.parse_value("group_column", str::parse)?,
            label_regex: self.parse_value("label_regex", str::parse)?,
            excludes: (self.convert_value("exclude", convert_paths)?.iter().flatten())
                .map(|pattern| pattern.display().to_string())
                .collect(),
            corrections: self.convert_value("corrections", convert_path)?,
        };
        if matches!(source, OwnedSource::Pictures(_)) && options != LabelOptions::default() {
            return Err(PyValueError::new_err(
                "labels, label_column, group_column, label_regex, exclude and corrections apply only if \
                 X is the path of a dataset",
            ));
        }
        Ok(options)
    }

    pub fn to_train_options(&self) -> PyResult<TrainOptions> {
        let defaults = TrainOptions::default();
        let overrides = Overrides {
            from: self
                .convert_value("from_model", convert_path)?
                .map(|path| path.display().to_string()),
            epochs: self.parse_value("epochs", str::parse)?,
            batch_size: self.parse_value("batch_size", str::parse)?,
            optimizer: self.parse_value("optimizer", str::parse)?,
            lr: self.parse_value("lr", str::parse)?,
            widths: self.convert_value("widths", convert_widths)?,
            img_size: self.convert_value("img_size", convert_image_size)?,
            mirror: self.convert_value("mirror", convert_mirror)?,
            keep_sums: self.0.get_item("keep_sums")?.is_truthy()?,
            grow: self.0.get_item("grow")?.is_truthy()?,
            fine_tune: self.parse_value("fine_tune", str::parse)?,
        };
        let end_to_end = self.0.get_item("end_to_end")?.is_truthy()?;
        if overrides.grow && end_to_end {
            return Err(PyValueError::new_err("grow=True cannot be used with end_to_end=True"));
        }
        Ok(TrainOptions {
            recipe: self.convert_value("recipe", convert_path)?.unwrap_or(defaults.recipe),
            overrides,
            val_fraction: self.parse_value("val_fraction", parse_val_fraction)?,
            fold_count: self.parse_value("folds", parse_fold_count)?,
            group_by: self.parse_value("group_by", str::parse)?,
            seed: self.parse_value("seed", str::parse)?.unwrap_or(defaults.seed),
            end_to_end,
            time_budget: self.convert_value("time", convert_duration)?,
        })
    }

    /// Applies `convert` to the parameter `name`, unless it is `None`.
    fn convert_value<T>(
        &self,
        name: &str,
        convert: impl FnOnce(&Bound<PyAny>) -> Conversion<T>,
    ) -> PyResult<Option<T>> {
        let value = self.0.get_item(name)?;
        (!value.is_none()).then(|| convert(&value)).transpose().map_err(|reason| {
            PyValueError::new_err(format!("invalid value {value:?} for {name}: {reason}"))
        })
    }

    /// Applies `parse` to the `str` of the parameter `name`. Numbers are read this way too, so that
    /// `numpy.float32(0.1)` means 0.1, and not its nearest `f32`.
    fn parse_value<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> PyResult<Option<T>> {
        self.convert_value(name, |value| parse_text(value, parse))
    }
}

fn parse_text<T, E: Display>(
    value: &Bound<PyAny>,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Conversion<T> {
    parse(&value.to_string()).map_err(|error| error.to_string())
}

fn convert_path(value: &Bound<PyAny>) -> Conversion<PathBuf> {
    value.extract().map_err(|_| "expected a name or a path".into())
}

fn convert_paths(value: &Bound<PyAny>) -> Conversion<Vec<PathBuf>> {
    let single = value.extract().map(|path| vec![path]);
    single
        .or_else(|_| value.extract())
        .map_err(|_| "expected a string, a path or a list of them".into())
}

fn convert_widths(value: &Bound<PyAny>) -> Conversion<Vec<usize>> {
    let parse_list = |text: &str| text.split(',').map(usize::from_str).collect::<Result<_, _>>();
    value
        .extract()
        .or_else(|_| parse_text(value, parse_list).map_err(|_| "expected integers".into()))
}

fn convert_image_size(value: &Bound<PyAny>) -> Conversion<[usize; 2]> {
    match value.extract::<Vec<usize>>().as_deref() {
        Ok(&[side]) => Ok([side, side]),
        Ok(&[height, width]) => Ok([height, width]),
        _ => parse_text(value, parse_image_size),
    }
}

fn convert_mirror(value: &Bound<PyAny>) -> Conversion<Mirror> {
    if value.is_instance_of::<PyString>() {
        return parse_text(value, str::parse);
    }
    let is_enabled = value.is_truthy().map_err(|error| error.to_string())?;
    Ok(if is_enabled { Mirror::On } else { Mirror::Off })
}

/// Converts a number of seconds, which is rounded to milliseconds, or a string such as `5m`.
fn convert_duration(value: &Bound<PyAny>) -> Conversion<Duration> {
    match value.extract::<f64>() {
        Ok(seconds) if seconds.is_finite() && seconds >= 0.0 => {
            Ok(Duration::from_millis((1000.0 * seconds).round_ties_even() as u64))
        }
        _ => parse_text(value, humantime::parse_duration),
    }
}
