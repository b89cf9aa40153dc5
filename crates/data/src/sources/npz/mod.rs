//! Reads NumPy's `.npz` archives, with an image array and a label array for each split.
//!
//! An array's name determines its split, as in `x_train` or `val_labels`, and its shape determines
//! whether it contains images or labels.

mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use flcnn_compute::Shape;
use flcnn_image::{DataError, NominalRange, Picture, Preprocessing};
use flcnn_runtime::escape::escape_name;
use npyz::{NpyFile, Order};
use zip::ZipArchive;

use super::files::{escape_file_name, find_split_in_name};
use super::{ItemSink, Source, SourceItem, SourceMetadata, archive};
use crate::dataset::{MAX_CLASSES, validate_classes, validate_counts};
use crate::split_kind::SplitKind;
use values::{NpyReader, ValueRange};

const CLASS_ARRAY_NAMES: [&str; 4] = ["classes", "class_names", "label_names", "target_names"];
const LABEL_ARRAY_WORDS: [&str; 5] = ["y", "label", "labels", "target", "targets"];

#[derive(Clone, PartialEq)]
struct Array {
    path: PathBuf,
    /// The index among the members of the zip archive.
    member_index: usize,
    name: String,
    dtype: String,
    dimensions: Vec<usize>,
}

struct SplitArrays {
    split_kind: SplitKind,
    images: Array,
    labels: Array,
    shape: Shape,
}

/// The arrays of one file that contain images, with or without labels.
pub struct ImageArrays(Vec<Array>);

impl ImageArrays {
    pub fn open(path: &Path) -> Result<Self, DataError> {
        let mut arrays = list_arrays(path)?;
        arrays.retain(Array::has_images);
        if arrays.is_empty() {
            let reason = "the file has no array of images; expected N×H×W or N×H×W×C";
            return Err(DataError::file(path, reason));
        }
        for array in &arrays {
            if let [0, ..] | [_, _, 3 | 4] = array.dimensions[..] {
                let reason = format!(
                    "expected one or more images as N×H×W or N×H×W×C, found {:?}",
                    array.dimensions
                );
                return Err(array.create_error(reason));
            }
            validate_counts(array.dimensions[0], 0).map_err(|reason| array.create_error(reason))?;
        }
        Ok(Self(arrays))
    }

    pub fn count_images(&self) -> usize {
        self.0.iter().map(|array| array.dimensions[0]).sum()
    }

    /// Passes each image to `sink`, with the name `ARRAY#INDEX`.
    pub fn read_pictures(
        &self,
        sink: &mut dyn FnMut(String, Picture) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        // Arrays of one dtype use the same scale, since all images of one array may be dark.
        let mut range_by_dtype = BTreeMap::<_, ValueRange>::new();
        for array in &self.0 {
            let range = range_by_dtype.entry(&array.dtype).or_default();
            array.read_unverified(|file| range.include_array(file))?;
        }
        self.0.iter().try_for_each(|array| {
            array.read_pictures(range_by_dtype[&array.dtype].infer_nominal_range(), sink)
        })
    }
}

pub fn read_source(files: &[PathBuf]) -> Result<Source, DataError> {
    let mut arrays_by_split = BTreeMap::<_, Vec<_>>::new();
    let mut classes = None;
    for path in files {
        for array in list_arrays(path)? {
            if CLASS_ARRAY_NAMES.contains(&array.name.to_lowercase().as_str()) {
                let names =
                    array.read_and_verify(|file| values::read_strings(file, MAX_CLASSES))?;
                validate_classes(&names).map_err(|reason| array.create_error(reason))?;
                classes = Some(names);
            } else {
                let kind = SplitKind::find_in_name(&array.name).or(find_split_in_name(path));
                arrays_by_split.entry(kind.unwrap_or(SplitKind::Train)).or_default().push(array);
            }
        }
    }
    let mut splits = Vec::new();
    let mut notes = Vec::new();
    for (split_kind, arrays) in arrays_by_split {
        let split = SplitArrays::select(split_kind, &arrays)?;
        let unused = arrays.iter().filter(|array| {
            split.as_ref().is_none_or(|split| ![&split.images, &split.labels].contains(array))
        });
        notes.extend(unused.map(|array| format!("array `{}` was not used", array.name)));
        splits.extend(split);
    }
    let Some(first) = splits.first() else {
        let reason = "the file has no labelled array of images; expected N×H×W or N×H×W×C";
        return Err(DataError::file(&files[0], reason));
    };
    let shape = first.shape;
    Ok(Source {
        metadata: SourceMetadata {
            layout: "NumPy arrays".into(),
            classes: classes.clone(),
            // NumPy's type characters for text are U and S.
            has_numeric_labels: !first.labels.dtype.contains(['U', 'S']),
            notes,
            ..SourceMetadata::default()
        },
        files: files.into(),
        item_count: splits.iter().map(|split| split.images.dimensions[0]).sum(),
        array_shape: Some(shape),
        has_image_files: false,
        has_columns: false,
        read_items: Box::new(move |sink| read_splits(&splits, classes.as_deref(), sink)),
    })
}

fn read_splits(
    splits: &[SplitArrays],
    classes: Option<&[String]>,
    sink: &mut ItemSink,
) -> Result<(), DataError> {
    let mut split_labels = Vec::new();
    for split in splits {
        split_labels.push(split.labels.read_and_verify(values::read_labels)?);
    }
    if let Some(classes) = classes {
        values::resolve_class_indices(&mut split_labels, classes)
            .map_err(|reason| DataError::file(&splits[0].labels.path, reason))?;
    }
    let mut labels = (splits.iter().zip(split_labels))
        .flat_map(|(split, labels)| labels.into_iter().map(move |class| (split, class)));
    let arrays = ImageArrays(splits.iter().map(|split| split.images.clone()).collect());
    arrays.read_pictures(&mut |name, picture| {
        let (split, class) =
            labels.next().ok_or_else(|| splits[0].labels.create_error("an image has no label"))?;
        let name = format!("{}/{name}", escape_file_name(&split.images.path));
        let split_kind = split.split_kind;
        sink(SourceItem { name, split_kind, class, content: picture.into_source() })
    })
}

fn list_arrays(path: &Path) -> Result<Vec<Array>, DataError> {
    let zip = archive::open_zip(path)?;
    if zip.has_duplicate_names() {
        return Err(DataError::file(path, "several of its arrays have the same name"));
    }
    let members = zip.file_names_raw().enumerate();
    let members = members.filter_map(|(index, name)| Some((index, name.strip_suffix(b".npy")?)));
    let arrays = members.map(|(member_index, name)| {
        let name = escape_name(name);
        let array = Array {
            path: path.into(),
            member_index,
            name,
            dtype: String::new(),
            dimensions: vec![],
        };
        let (dtype, dimensions) = array.read_unverified(|file| {
            Ok((file.dtype().descr(), file.shape().iter().map(|&size| size as usize).collect()))
        })?;
        Ok(Array { dtype, dimensions, ..array })
    });
    arrays.collect()
}

impl Array {
    fn has_images(&self) -> bool {
        self.dimensions.len() > 2
    }

    /// `range` is `None` for 8-bit values.
    fn read_pictures(
        &self,
        range: Option<NominalRange>,
        sink: &mut dyn FnMut(String, Picture) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        let (shape, is_channels_first) =
            infer_image_shape(&self.dimensions).map_err(|reason| self.create_error(reason))?;
        let channel_count = shape.channels;
        let pixel_count = shape.pixel_count();
        self.read_and_verify(|file| {
            if file.order() == Order::Fortran {
                let reason = "Fortran order is not supported; save np.ascontiguousarray(array)";
                return Err(io::Error::other(reason));
            }
            let mut read_values = values::create_number_reader(file)?;
            let mut buffer = vec![0.0; shape.value_count()];
            for index in 0..self.dimensions[0] {
                read_values(&mut buffer)?;
                let values = (0..buffer.len()).map(|offset| match is_channels_first {
                    true => buffer[offset % channel_count * pixel_count + offset / channel_count],
                    false => buffer[offset],
                });
                create_picture(shape, values, range)
                    .and_then(|picture| sink(format!("{}#{index}", self.name), picture))
                    .map_err(io::Error::other)?;
            }
            Ok(())
        })
    }

    fn create_error(&self, reason: impl std::fmt::Display) -> DataError {
        DataError::file(&self.path, format!("array `{}`: {reason}", self.name))
    }

    /// Passes the array to `read`, without verifying its checksum.
    fn read_unverified<T>(
        &self,
        read: impl FnOnce(NpyReader) -> io::Result<T>,
    ) -> Result<T, DataError> {
        self.read_member(|member| read(NpyFile::new(member)?))
    }

    /// Passes the array to `read`, then reads to the end of the member, where the `zip` crate
    /// verifies the CRC-32.
    fn read_and_verify<T>(
        &self,
        read: impl FnOnce(NpyReader) -> io::Result<T>,
    ) -> Result<T, DataError> {
        self.read_member(|member| {
            let result = read(NpyFile::new(&mut *member as &mut dyn io::Read)?)?;
            io::copy(member, &mut io::sink())?;
            Ok(result)
        })
    }

    fn read_member<T>(
        &self,
        read: impl FnOnce(&mut dyn io::Read) -> io::Result<T>,
    ) -> Result<T, DataError> {
        let open_and_read = || {
            let mut zip = ZipArchive::new(BufReader::new(File::open(&self.path)?))?;
            read(&mut BufReader::new(zip.by_index(self.member_index)?))
        };
        open_and_read()
            .map_err(|error| error.downcast().unwrap_or_else(|error| self.create_error(error)))
    }
}

impl SplitArrays {
    /// Selects the image array and the label array among the `arrays` of one split. Returns `None`
    /// if the split has no images, or is an unlabelled validation or test split.
    fn select(split_kind: SplitKind, arrays: &[Array]) -> Result<Option<Self>, DataError> {
        let (image_arrays, mut label_arrays): (Vec<_>, Vec<_>) =
            arrays.iter().partition(|array| array.has_images());
        let images = match image_arrays[..] {
            [] => return Ok(None),
            [only] => only.clone(),
            [first, second, ..] => {
                let reason =
                    format!("`{}` also contains {split_kind} images; keep only one", second.name);
                return Err(first.create_error(reason));
            }
        };
        let image_count = images.dimensions[0];
        validate_counts(image_count, 0).map_err(|reason| images.create_error(reason))?;
        label_arrays.retain(|array| array.dimensions.first() == Some(&image_count));
        if label_arrays.len() > 1 {
            label_arrays.retain(|array| {
                array.name.to_lowercase().split('_').any(|word| LABEL_ARRAY_WORDS.contains(&word))
            });
        }
        if label_arrays.is_empty() && split_kind != SplitKind::Train {
            return Ok(None);
        }
        let [labels] = label_arrays[..] else {
            let reason =
                format!("expected one array of {image_count} labels, such as `y_{split_kind}`");
            return Err(images.create_error(reason));
        };
        let (shape, _) =
            infer_image_shape(&images.dimensions).map_err(|reason| images.create_error(reason))?;
        Ok(Some(Self { split_kind, labels: labels.clone(), images, shape }))
    }
}

/// Returns the shape of each image in an array with these `dimensions`, and whether the channel
/// axis comes first.
fn infer_image_shape(dimensions: &[usize]) -> Result<(Shape, bool), String> {
    let (first, middle, last) = match dimensions[1..] {
        [height, width] => (height, width, None),
        [first, middle, last] => (first, middle, Some(last)),
        _ => return Err(format!("expected shape N×H×W, N×H×W×C or N×C×H×W, found {dimensions:?}")),
    };
    // The channel axis has at most four elements, or is beside a square, or is the shortest.
    let is_channel_axis = |size: usize, opposite: usize| match (size, opposite) {
        (_, ..=4) => false,
        (..=4, _) => true,
        _ => size != middle && (opposite == middle || size < opposite.min(middle)),
    };
    let (shape, is_channels_first) = match last {
        None => (Shape::new(first, middle, 1), false),
        Some(last) if is_channel_axis(last, first) => (Shape::new(first, middle, last), false),
        Some(last) if is_channel_axis(first, last) => (Shape::new(middle, last, first), true),
        _ => return Err("either its first or its last axis could be the channels".into()),
    };
    Preprocessing::new(shape).validate()?;
    Ok((shape, is_channels_first))
}

/// `range` is `None` for 8-bit `values`.
fn create_picture(
    shape: Shape,
    values: impl Iterator<Item = f64>,
    range: Option<NominalRange>,
) -> Result<Picture, DataError> {
    match range {
        None => Picture::from_u8_bands(shape, values.map(|value| value as u8).collect()),
        Some(range) => {
            Picture::from_f32_bands(shape, values.map(|value| value as f32).collect(), range)
        }
    }
}
