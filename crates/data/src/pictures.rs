//! A data source for the images that a program passes as arrays or paths.

use std::path::MAIN_SEPARATOR;

use flcnn_compute::Shape;
use flcnn_image::{
    DECODE_SAMPLE_COUNT, DataError, ImageSource, ImageStatistics, Picture, Preprocessing,
    SIZE_SAMPLE_COUNT, Sizing, compute_auto_size, compute_median_size, infer_preprocessing,
    refine_preprocessing, validate_pictures,
};
use flcnn_runtime::Error;
use flcnn_runtime::escape::escape_path;
use rayon::prelude::*;

use crate::dataset::Dataset;
use crate::reading::{DataSource, Reading, ReadingProgress};

const IMAGES_PER_PROGRESS_REPORT: usize = 1024;

/// Training images with their labels. They are decoded into memory, and an unreadable image is an
/// error.
#[derive(Clone)]
pub struct Pictures {
    /// The dataset's name, for messages and for the model's record of its training data.
    pub name: String,
    /// The class names, indexed by label.
    pub classes: Vec<String>,
    /// The images.
    pub images: Vec<Picture>,
    /// The label of each image.
    pub labels: Vec<u32>,
}

impl Pictures {
    /// Returns the height and width that `sizing` selects. By default, arrays of one size keep it.
    fn resolve_size(&self, sizing: &Sizing) -> [usize; 2] {
        let stride = self.images.len().div_ceil(SIZE_SAMPLE_COUNT).max(1);
        let sample = self.images.par_iter().step_by(stride);
        let sizes = Vec::from_par_iter(sample.filter_map(Picture::read_size));
        let median_size = compute_median_size(&sizes);
        let is_median_sized_array = |picture: &Picture| {
            matches!(picture.source(), ImageSource::Decoded(_))
                && picture.read_size() == Some(median_size)
        };
        let keeps_size = !sizes.is_empty() && self.images.iter().all(is_median_sized_array);
        let default_size = if keeps_size { median_size } else { compute_auto_size(median_size) };
        sizing.resolve_size(median_size, self.images.len()).unwrap_or(default_size)
    }

    fn decode_all(
        &self,
        preprocessing: &Preprocessing,
        reading: &Reading,
    ) -> Result<(Vec<u8>, Vec<ImageStatistics>), DataError> {
        let image_count = self.images.len();
        let required_bytes = image_count * preprocessing.shape.value_count();
        if let Some(budget_bytes) = reading.memory_budget.filter(|&budget| required_bytes > budget)
        {
            let refusal = Error::MemoryBudgetExceeded { required_bytes, budget_bytes };
            return Err(DataError::Invalid(format!(
                "{refusal}; raise the budget, or pass a directory, whose images stay on disk"
            )));
        }
        let mut pixels = Vec::with_capacity(required_bytes);
        let mut statistics = Vec::new();
        for pictures in self.images.chunks(IMAGES_PER_PROGRESS_REPORT) {
            let decoded_count = statistics.len();
            reading.report_progress(ReadingProgress::Decoding { decoded_count, image_count })?;
            let (chunk_pixels, chunk_statistics) = preprocessing.decode_pictures(pictures)?;
            pixels.extend(chunk_pixels);
            statistics.extend(chunk_statistics);
        }
        Ok((pixels, statistics))
    }
}

impl DataSource for Pictures {
    fn read(&self, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError> {
        let (preprocessing, pixels) = if let Sizing::Like(preprocessing) = sizing {
            (preprocessing.clone(), preprocessing.apply(&self.images)?)
        } else {
            self.images.iter().try_for_each(Picture::validate_rereadable)?;
            let [height, width] = self.resolve_size(sizing);
            let shape = Shape::new(height, width, 3);
            let sample = &self.images[..self.images.len().min(DECODE_SAMPLE_COUNT)];
            let (_, statistics) = Preprocessing::new(shape).decode_pictures(sample)?;
            let guess = infer_preprocessing(&statistics, shape);
            let decode_all = |candidate: &Preprocessing| {
                let (pixels, statistics) = self.decode_all(candidate, reading)?;
                Ok(((pixels, validate_pictures(&self.images, &statistics)), statistics))
            };
            let (preprocessing, (pixels, validation)) =
                refine_preprocessing(guess, decode_all, drop)?;
            validation?;
            (preprocessing, pixels)
        };
        let get_path = |index: usize| match self.images[index].source() {
            ImageSource::File(path) => Some(escape_path(path).replace(MAIN_SEPARATOR, "/")),
            _ => None,
        };
        let classes = self.classes.clone();
        Dataset::from_preprocessed(
            &self.name,
            classes,
            preprocessing,
            pixels,
            &self.labels,
            get_path,
        )
    }
}
