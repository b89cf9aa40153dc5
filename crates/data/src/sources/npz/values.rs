//! Reads the values of a NumPy array of any common dtype, as pixels or as labels.

use std::collections::HashSet;
use std::io::{self, Read};

use flcnn_image::NominalRange;
use flcnn_runtime::escape::escape_name;
use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};

use crate::dataset::{MAX_IMAGES, validate_counts};

pub type NpyReader<'a> = NpyFile<&'a mut dyn Read>;

/// Fills a slice with the next values of an array.
type NumberReader<'a> = Box<dyn FnMut(&mut [f64]) -> io::Result<()> + 'a>;

/// NumPy pads every string of an array to the length of the longest.
const MAX_STRING_LENGTH: u64 = 1000;
const VALUES_PER_CHUNK: usize = 4096;

/// Returns the type character and the size field of a scalar dtype.
fn get_scalar_dtype(file: &NpyReader) -> Option<(TypeChar, u64)> {
    match file.dtype() {
        DType::Plain(dtype) => Some((dtype.type_char(), dtype.size_field())),
        _ => None,
    }
}

pub fn create_number_reader(file: NpyReader) -> io::Result<NumberReader> {
    match get_scalar_dtype(&file) {
        Some((TypeChar::Bool, _)) => create_typed_reader::<bool>(file, f64::from),
        Some((TypeChar::Uint, 1)) => create_typed_reader::<u8>(file, f64::from),
        Some((TypeChar::Uint, 2)) => create_typed_reader::<u16>(file, f64::from),
        Some((TypeChar::Uint, 4)) => create_typed_reader::<u32>(file, f64::from),
        Some((TypeChar::Uint, 8)) => create_typed_reader::<u64>(file, |value| value as f64),
        Some((TypeChar::Int, 1)) => create_typed_reader::<i8>(file, f64::from),
        Some((TypeChar::Int, 2)) => create_typed_reader::<i16>(file, f64::from),
        Some((TypeChar::Int, 4)) => create_typed_reader::<i32>(file, f64::from),
        Some((TypeChar::Int, 8)) => create_typed_reader::<i64>(file, |value| value as f64),
        Some((TypeChar::Float, 2)) => create_typed_reader::<npyz::half::f16>(file, f64::from),
        Some((TypeChar::Float, 4)) => create_typed_reader::<f32>(file, f64::from),
        Some((TypeChar::Float, 8)) => create_typed_reader::<f64>(file, f64::from),
        _ => Err(io::Error::other(
            "the values are neither numbers nor text; save the array with another dtype",
        )),
    }
}

fn create_typed_reader<'a, T: Deserialize + 'a>(
    file: NpyReader<'a>,
    convert: fn(T) -> f64,
) -> io::Result<NumberReader<'a>> {
    let mut values = file.data::<T>().map_err(io::Error::other)?;
    Ok(Box::new(move |output| {
        for value in output {
            *value = convert(values.next().ok_or(io::ErrorKind::UnexpectedEof)??);
        }
        Ok(())
    }))
}

/// Reads an array of at most `max_count` strings or integers as strings.
pub fn read_strings(file: NpyReader, max_count: usize) -> io::Result<Vec<String>> {
    let count = file.len() as usize;
    if count > max_count {
        return Err(io::Error::other(format!("{count} values are over the limit of {max_count}")));
    }
    match get_scalar_dtype(&file) {
        Some((TypeChar::UnicodeStr, 1..=MAX_STRING_LENGTH)) => {
            file.data::<String>().map_err(io::Error::other)?.collect()
        }
        Some((TypeChar::ByteStr, 1..=MAX_STRING_LENGTH)) => {
            let names = file.data::<Vec<u8>>().map_err(io::Error::other)?;
            names.map(|name| Ok(escape_name(&name?))).collect()
        }
        _ => {
            let mut values = vec![0.0; count];
            create_number_reader(file)?(&mut values)?;
            match values.iter().find(|value| value.fract() != 0.0) {
                Some(value) => Err(io::Error::other(format!("label {value} is not an integer"))),
                None => Ok(values.iter().map(|&value| (value as i64).to_string()).collect()),
            }
        }
    }
}

/// Returns the label of each image, from an array of labels or a one-hot matrix.
pub fn read_labels(file: NpyReader) -> io::Result<Vec<String>> {
    match *file.shape() {
        [row_count, column_count] if column_count > 1 => {
            read_one_hot_labels(file, row_count as usize, column_count as usize)
        }
        _ => read_strings(file, MAX_IMAGES),
    }
}

/// Replaces the `labels` of all splits by the `classes` that they index, unless all are class
/// names.
pub fn resolve_class_indices(labels: &mut [Vec<String>], classes: &[String]) -> Result<(), String> {
    let names: HashSet<_> = classes.iter().collect();
    if labels.iter().flatten().all(|label| names.contains(label)) {
        return Ok(());
    }
    labels.iter_mut().flatten().try_for_each(|label| {
        let class = label.parse().ok().and_then(|index: usize| classes.get(index));
        label.clone_from(class.ok_or_else(|| format!("label {label} is not among the classes"))?);
        Ok(())
    })
}

fn read_one_hot_labels(
    file: NpyReader,
    row_count: usize,
    column_count: usize,
) -> io::Result<Vec<String>> {
    validate_counts(row_count, column_count).map_err(io::Error::other)?;
    let order = file.order();
    let mut read_values = create_number_reader(file)?;
    let mut value = [0.0];
    // For each row, the number of nonzero values and the column of the last.
    let mut nonzeros = vec![(0, 0); row_count];
    for offset in 0..row_count * column_count {
        read_values(&mut value)?;
        let (row, column) = match order {
            Order::C => (offset / column_count, offset % column_count),
            Order::Fortran => (offset % row_count, offset / row_count),
        };
        if value[0] != 0.0 {
            nonzeros[row] = (nonzeros[row].0 + 1, column);
        }
    }
    let labels = nonzeros.into_iter().enumerate().map(|(index, (count, column))| match count {
        1 => Ok(column.to_string()),
        _ => {
            Err(io::Error::other(format!("image {index} has {count} labels; expected exactly one")))
        }
    });
    labels.collect()
}

/// The range of the pixel values in one or more arrays, extended to include zero. NaN is ignored.
#[derive(Default)]
pub struct ValueRange {
    min: f64,
    max: f64,
    is_eight_bit: bool,
}

impl ValueRange {
    pub fn include_array(&mut self, file: NpyReader) -> io::Result<()> {
        if get_scalar_dtype(&file) == Some((TypeChar::Uint, 1)) {
            self.is_eight_bit = true;
            return Ok(());
        }
        let mut remaining_count = file.len();
        let mut read_values = create_number_reader(file)?;
        let mut buffer = [0.0; VALUES_PER_CHUNK];
        while remaining_count > 0 {
            let chunk = &mut buffer[..remaining_count.min(VALUES_PER_CHUNK as u64) as usize];
            read_values(chunk)?;
            self.min = chunk.iter().copied().fold(self.min, f64::min);
            self.max = chunk.iter().copied().fold(self.max, f64::max);
            remaining_count -= chunk.len() as u64;
        }
        Ok(())
    }

    /// Returns `None` for 8-bit values.
    pub fn infer_nominal_range(&self) -> Option<NominalRange> {
        (!self.is_eight_bit).then(|| NominalRange::infer(self.min, self.max))
    }
}
