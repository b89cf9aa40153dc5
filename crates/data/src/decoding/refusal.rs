//! Measures a dataset that cannot be decoded within the memory budget. Its dimensions let a command
//! report the memory that all its phases require, not only decoding.

use std::collections::HashMap;

use flcnn_compute::Shape;
use flcnn_image::{
    DataError, DecodingRefusal, Preprocessing, Sizing, compute_auto_size, compute_median_size,
};
use rayon::prelude::*;

use super::decoder::compute_decoding_budget;
use super::job::DecodeJob;
use crate::dataset::Dataset;
use crate::image_store::ImageStore;
use crate::split::Example;

impl Dataset {
    /// Returns a dataset with the classes and the split sizes of `refusal`, and the shape that
    /// `sizing` selects. All examples refer to one black image, so it serves only for estimates.
    pub fn build_placeholder(refusal: &DecodingRefusal, sizing: &Sizing) -> Dataset {
        let image_count = refusal.labels.iter().map(Vec::len).sum();
        let [height, width] = sizing
            .resolve_size(refusal.median_size, image_count)
            .unwrap_or(compute_auto_size(refusal.median_size));
        let preprocessing = sizing
            .to_fixed_preprocessing()
            .unwrap_or(Preprocessing::new(Shape::new(height, width, 3)));
        let shape = preprocessing.shape;
        let store =
            ImageStore::from_pixels(shape, vec![0; shape.value_count()], vec![String::new()]);
        let examples = (refusal.labels.each_ref())
            .map(|labels| labels.iter().map(|&label| Example { image_index: 0, label }).collect());
        let classes = refusal.class_names.clone();
        Dataset::new("placeholder", "placeholder", classes, preprocessing, store, examples)
    }
}

impl DecodeJob<'_> {
    /// If the decoder has refused an image, replaces `error` by a refusal that covers all images.
    pub fn complete_refusal(&self, error: DataError) -> DataError {
        match self.decoder.get_exceeded_budget().map(|budget| self.scan_headers(budget)) {
            Some(Ok(refusal)) => DataError::MemoryBudgetExceeded(refusal.into()),
            Some(Err(scan_error)) => scan_error,
            None => error,
        }
    }

    fn scan_headers(&self, budget_bytes: usize) -> Result<DecodingRefusal, DataError> {
        let mut class_indices = HashMap::new();
        let mut class_names = Vec::new();
        let mut labels = <[Vec<u32>; 3]>::default();
        let mut sizes = Vec::new();
        let mut max_decode_bytes = 0;
        let mut image_name = String::new();
        let decoder = &self.decoder;
        self.for_each_batch(
            |_| true,
            |items| {
                let headers = items.par_iter().map(|item| decoder.read_header(&item.content));
                for (item, header) in items.iter().zip(Vec::from_par_iter(headers)) {
                    let label = class_indices.entry(item.class.clone()).or_insert_with(|| {
                        class_names.push(item.class.clone());
                        class_names.len() as u32 - 1
                    });
                    labels[item.split_kind as usize].push(*label);
                    let Some(header) = header else { continue };
                    sizes.push(header.size);
                    if header.decode_bytes > max_decode_bytes {
                        max_decode_bytes = header.decode_bytes;
                        image_name.clone_from(&item.name);
                    }
                }
                Ok(self.reading.cancel.check()?)
            },
        )?;
        Ok(DecodingRefusal {
            path: self.path.into(),
            image_name,
            required_bytes: compute_decoding_budget(max_decode_bytes),
            budget_bytes,
            class_names,
            labels,
            median_size: compute_median_size(&sizes),
        })
    }
}
