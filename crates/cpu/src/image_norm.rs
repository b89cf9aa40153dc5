//! Standardization of each image over all its pixels and channels.

use flcnn_compute::formulas::Moments;

use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::parallel::{ParallelContext, split_by_image};

/// Writes (`input` − mean) / √(variance + `epsilon`). Each thread reads whole images for their
/// statistics, so the result does not depend on the partition of the rows.
pub fn standardize_images(
    context: &mut ParallelContext,
    image_count: usize,
    input: &Reader,
    epsilon: f32,
    destination: &mut Destination,
) {
    let shape = input.shape;
    let pixel_len = input.blocks_per_pixel();
    let strips = Strips { image_count, height: 1 };
    destination.write_strips(context, strips, |scratch, partition, writer| {
        let [values] = scratch.reserve_slices([shape.width * pixel_len]);
        for (image, rows) in split_by_image(partition, shape.height) {
            let get_first_pixel = |row| (image * shape.height + row) * shape.width;
            let mut sum = 0.0;
            let mut square_sum = 0.0;
            for row in 0..shape.height {
                input.read_pixels(get_first_pixel(row), values);
                for pixel in values.chunks_exact(pixel_len) {
                    for &value in &pixel.as_flattened()[..shape.channels] {
                        sum += f64::from(value);
                        square_sum += f64::from(value).powi(2);
                    }
                }
            }
            let Moments { mean, variance } =
                Moments::from_sums(sum, square_sum, shape.value_count() as f64);
            let factor = (variance + f64::from(epsilon)).sqrt().recip() as f32;
            for row in rows {
                input.read_pixels(get_first_pixel(row), values);
                for pixel in values.chunks_exact_mut(pixel_len) {
                    let (channels, padding) = pixel.as_flattened_mut().split_at_mut(shape.channels);
                    channels.iter_mut().for_each(|value| *value = (*value - mean as f32) * factor);
                    padding.fill(0.0);
                }
                writer.write_pixels(get_first_pixel(row), values);
            }
        }
    });
}
