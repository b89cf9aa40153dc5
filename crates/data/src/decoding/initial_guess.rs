//! Samples a few images before the first pass, to determine the size and to guess the rest of the
//! preprocessing.

use flcnn_compute::Shape;
use flcnn_image::{
    DECODE_SAMPLE_COUNT, DataError, Preprocessing, SIZE_SAMPLE_COUNT, compute_auto_size,
    compute_median_size, infer_preprocessing,
};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::job::DecodeJob;
use crate::sources::SourceItem;
use crate::split_kind::SplitKind;

impl DecodeJob<'_> {
    pub fn guess_preprocessing(&self) -> Result<Preprocessing, DataError> {
        let resolve_shape = |median_size, default_size, channels| {
            let size = self.sizing.resolve_size(median_size, self.source.item_count);
            let [height, width] = size.unwrap_or(default_size);
            Shape::new(height, width, channels)
        };
        if let Some(Shape { height, width, channels }) = self.source.array_shape {
            return Ok(Preprocessing::new(resolve_shape(
                [height, width],
                [height, width],
                channels,
            )));
        }
        let mut train_count = 0;
        let mut total_count = 0;
        (self.source.read_items)(&mut |item| {
            train_count += usize::from(item.split_kind == SplitKind::Train);
            total_count += 1;
            Ok(self.reading.cancel.check()?)
        })?;
        // Sampling by the hash of the name keeps the sample stable when a few images are added.
        let population_count = if train_count > 0 { train_count } else { total_count };
        let sampling_interval = 1 << (population_count / SIZE_SAMPLE_COUNT).max(1).ilog2();
        let is_sampled = |item: &SourceItem| {
            (item.split_kind == SplitKind::Train || train_count == 0)
                && xxh3_64(item.name.as_bytes()).is_multiple_of(sampling_interval)
        };
        let decoder = &self.decoder;
        let low_resolution = Preprocessing::new(Shape::new(16, 16, 3));
        let mut sizes = Vec::new();
        let mut statistics = Vec::new();
        self.for_each_batch(is_sampled, |items| {
            let contents = items.par_iter().map(|item| &item.content);
            if self.sizing.to_fixed_preprocessing().is_none() {
                let headers = contents.clone().filter_map(|content| content.read_header().ok());
                sizes.par_extend(headers.map(|header| header.size));
            }
            let missing_count = DECODE_SAMPLE_COUNT.saturating_sub(statistics.len());
            let sample =
                contents.step_by(items.len().div_ceil(DECODE_SAMPLE_COUNT)).take(missing_count);
            let images = sample.filter_map(|content| decoder.decode(content, &low_resolution).ok());
            statistics.par_extend(images.map(|(_, statistics)| statistics));
            Ok(())
        })?;
        let median_size = compute_median_size(&sizes);
        let shape = resolve_shape(median_size, compute_auto_size(median_size), 3);
        Ok(infer_preprocessing(&statistics, shape))
    }
}
