//! Converts Python's images and datasets to values that are usable without the GIL.

use std::path::PathBuf;

use flcnn::data::{DataError, DataSource, NominalRange, Picture, Pictures, Reading};
use flcnn::{Dataset, Shape, Sizing};
use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// An N×H×W×C array, or the path of one image file.
#[derive(FromPyObject)]
pub enum ImageInput {
    /// The values, and whether the last channel is alpha.
    U8(PyBuffer<u8>, bool),
    U16(PyBuffer<u16>),
    /// The values, and the nominal value of white, if they have one.
    F32(PyBuffer<f32>, Option<f32>),
    File(PathBuf),
}

/// Copies the arrays in `inputs`, so that Python may modify them while the GIL is released.
pub fn convert_images(python: Python, inputs: Vec<ImageInput>) -> PyResult<Vec<Picture>> {
    let mut pictures = Vec::new();
    for input in inputs {
        pictures.extend(match input {
            ImageInput::U8(buffer, true) => split_array(python, &buffer, Picture::from_u8)?,
            ImageInput::U8(buffer, false) => split_array(python, &buffer, Picture::from_u8_bands)?,
            ImageInput::U16(buffer) => split_array(python, &buffer, |shape, values| {
                let values = values.into_iter().map(f32::from).collect();
                Picture::from_f32_bands(shape, values, NominalRange::SixteenBit)
            })?,
            ImageInput::F32(buffer, white_level) => {
                split_array(python, &buffer, |shape, values| {
                    let range = white_level.map_or(NominalRange::Unknown, NominalRange::UpTo);
                    Picture::from_f32_bands(shape, values, range)
                })?
            }
            ImageInput::File(path) => vec![Picture::file(path)],
        });
    }
    Ok(pictures)
}

fn split_array<T: Element>(
    python: Python,
    buffer: &PyBuffer<T>,
    create_picture: impl Fn(Shape, Vec<T>) -> Result<Picture, DataError>,
) -> PyResult<Vec<Picture>> {
    let &[_, height @ (1..), width @ (1..), channels @ (1..)] = buffer.shape() else {
        let message = format!("expected a non-empty N×H×W×C array, found {:?}", buffer.shape());
        return Err(PyValueError::new_err(message));
    };
    let shape = Shape::new(height, width, channels);
    let values = buffer.to_vec(python)?;
    let pictures =
        values.chunks(shape.value_count()).map(|image| create_picture(shape, image.into()));
    pictures.collect::<Result<_, _>>().map_err(|error| PyValueError::new_err(error.to_string()))
}

/// The DATA argument of the command, or images with their class indices and the class names.
#[derive(FromPyObject)]
pub enum DataInput {
    Path(PathBuf),
    Labelled(Vec<ImageInput>, Vec<u32>, Vec<String>),
}

/// A [`DataInput`] that holds no Python object.
pub enum OwnedSource {
    Path(PathBuf),
    Pictures(Pictures),
}

impl DataInput {
    pub fn into_source(self, python: Python) -> PyResult<OwnedSource> {
        Ok(match self {
            Self::Path(path) => OwnedSource::Path(path),
            Self::Labelled(inputs, labels, classes) => OwnedSource::Pictures(Pictures {
                name: "images".into(),
                classes,
                images: convert_images(python, inputs)?,
                labels,
            }),
        })
    }
}

impl DataSource for OwnedSource {
    fn read(&self, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError> {
        match self {
            Self::Path(path) => path.as_path().read(sizing, reading),
            Self::Pictures(pictures) => pictures.read(sizing, reading),
        }
    }
}
