//! Lists the images to predict. Any labels are ignored.

use std::fs;
use std::path::{Path, PathBuf};

use flcnn_image::{DataError, Picture};

use super::files::{DirectoryListing, has_extension};
use super::npz;
use super::table::{TABLE_EXTENSIONS, list_table_images};

/// Returns the image files below the directories among `paths`, those that the tables among them
/// name, and the other files among them. Each directory is listed in natural order.
///
/// The result includes every directory or link that cannot be opened, so that reading it reports
/// the cause. A path that does not exist is an error.
pub fn list_image_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>, DataError> {
    let mut files = Vec::new();
    for path in paths {
        if fs::metadata(path).map_err(|error| DataError::file(path, error))?.is_dir() {
            let listing = DirectoryListing::scan(path);
            files.extend(listing.images);
            files.extend(listing.unreadable.into_iter().map(|(path, _)| path));
        } else if has_extension(path, &TABLE_EXTENSIONS) {
            // A table that names no image is reported like any other file that is not an image.
            match list_table_images(path).map_err(|reason| DataError::file(path, reason))? {
                images if images.is_empty() => files.push(path.clone()),
                images => files.extend(images),
            }
        } else {
            files.push(path.clone());
        }
    }
    Ok(files)
}

/// The image arrays of one `.npz` file.
pub struct ArrayImages(npz::ImageArrays);

impl ArrayImages {
    /// Returns whether `path` has the extension of an array file.
    pub fn is_array_file(path: &Path) -> bool {
        has_extension(path, &["npz"])
    }

    /// Reads the array headers of the file at `path`. Fails if no array contains images.
    pub fn open(path: &Path) -> Result<Self, DataError> {
        npz::ImageArrays::open(path).map(Self)
    }

    /// Returns the number of images in all arrays.
    pub fn count_images(&self) -> usize {
        self.0.count_images()
    }

    /// Calls `visit` with each image, in order, and with its name within the file: `ARRAY#INDEX`.
    pub fn for_each_image<E: From<DataError>>(
        &self,
        mut visit: impl FnMut(String, Picture) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut visit_error = None;
        let result = self.0.read_pictures(&mut |name, picture| {
            visit(name, picture).map_err(|error| {
                visit_error = Some(error);
                DataError::Invalid(String::new())
            })
        });
        visit_error.map_or_else(|| Ok(result?), Err)
    }
}
