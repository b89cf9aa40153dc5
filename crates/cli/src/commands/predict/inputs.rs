//! Decodes the image files and the array files to predict, in chunks.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flcnn::data::{ArrayImages, DataError, Preprocessing};
use flcnn::escape::escape_path;

use crate::output::print_message;

pub const IMAGES_PER_CHUNK: usize = 256;

/// One decoded image.
pub struct InputImage<'a> {
    pub file: &'a Path,
    /// The name of the image within an array file.
    pub member: Option<String>,
    /// The network's input.
    pub pixels: Vec<u8>,
}

impl InputImage<'_> {
    pub fn format_name(&self) -> String {
        format_name(self.file, self.member.as_deref())
    }
}

fn format_name(file: &Path, member: Option<&str>) -> String {
    format!("{}{}", escape_path(file), member.map(|name| format!("/{name}")).unwrap_or_default())
}

/// Returns the number of images in `files`. An unreadable file counts as one.
pub fn count_images(files: &[PathBuf]) -> usize {
    let count_array_images = |file: &PathBuf| {
        ArrayImages::is_array_file(file)
            .then(|| ArrayImages::open(file).ok())
            .flatten()
            .map_or(1, |arrays| arrays.count_images())
    };
    files.iter().map(count_array_images).sum()
}

/// Passes the images in `files` to `visit`, in order. It decodes `concurrency` files at a time, prints a
/// message for each unreadable image, and returns their number.
pub fn for_each_chunk<'a>(
    files: &'a [PathBuf],
    preprocessing: &Preprocessing,
    concurrency: usize,
    mut visit: impl FnMut(&[InputImage<'a>]) -> Result<()>,
) -> Result<usize> {
    let mut chunk = Vec::new();
    let mut unreadable_count = 0;
    let mut add_image = |image: Result<InputImage<'a>, String>| {
        match image {
            Ok(image) => chunk.push(image),
            Err(error) => {
                unreadable_count += 1;
                print_message(format_args!("skipped {error}"));
            }
        }
        if chunk.len() == IMAGES_PER_CHUNK { visit(&std::mem::take(&mut chunk)) } else { Ok(()) }
    };
    let is_same_group = |left: &PathBuf, right: &PathBuf| {
        ![left, right].iter().any(|file| ArrayImages::is_array_file(file))
    };
    for files in files.chunk_by(is_same_group).flat_map(|group| group.chunks(concurrency)) {
        let file = files[0].as_path();
        if !ArrayImages::is_array_file(file) {
            for (file, pixels) in files.iter().zip(preprocessing.read_each(files)) {
                add_image(
                    pixels
                        .map(|pixels| InputImage { file, member: None, pixels })
                        .map_err(|error| error.to_string()),
                )?;
            }
            continue;
        }
        let result = ArrayImages::open(file).map_err(anyhow::Error::from).and_then(|arrays| {
            arrays.for_each_image(|name, picture| {
                add_image(match preprocessing.apply(&[picture]) {
                    Ok(pixels) => Ok(InputImage { file, member: Some(name), pixels }),
                    Err(error) => Err(format!("{}: {error}", format_name(file, Some(&name)))),
                })
            })
        });
        if let Err(error) = result {
            add_image(Err(error.downcast::<DataError>()?.to_string()))?;
        }
    }
    visit(&chunk).map(|()| unreadable_count)
}
