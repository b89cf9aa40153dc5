//! Finds the bands of multispectral images that contain only sensor noise. At unit variance they would
//! dominate the kernels that are computed from patches.

use flcnn_compute::Shape;
use flcnn_data::Split;
use flcnn_runtime::Result;

const MAX_SAMPLE_IMAGES: usize = 500;
const MIN_SAMPLE_IMAGES: usize = 30;
const MAX_SAMPLE_VALUES: usize = 20_000_000;
/// The pixel distances at which correlation is measured. Resizing correlates closer pixels.
const LAGS: [usize; 2] = [3, 4];
/// The limit on the magnitude of each correlation of a noise band.
const MAX_NOISE_CORRELATION: f64 = 0.03;
/// The limit on the coefficient of variation of a noise band's energy among the images.
const MAX_NOISE_ENERGY_VARIATION: f64 = 0.15;

/// Returns, for each channel of `images`, whether it is spatially uncorrelated and equally strong in
/// all images. Gray and RGB images have no such channel, and neither have images with only noise.
pub fn find_noise_bands(images: &Split) -> Result<Vec<bool>> {
    let shape = images.shape();
    let is_too_small = shape.height.min(shape.width) <= 2 * LAGS[1];
    if matches!(shape.channels, 1 | 3) || is_too_small || images.len() < MIN_SAMPLE_IMAGES {
        return Ok(vec![false; shape.channels]);
    }
    let image_count =
        (MAX_SAMPLE_VALUES / shape.value_count()).clamp(MIN_SAMPLE_IMAGES, MAX_SAMPLE_IMAGES);
    let pixels =
        images.subsample_evenly(image_count).gather_resized([shape.height, shape.width])?;
    let mut flags = Vec::from_iter((0..shape.channels).map(|channel| {
        let values =
            pixels[channel..].iter().step_by(shape.channels).map(|&value| f64::from(value));
        is_noise(values.collect(), shape)
    }));
    if !flags.contains(&false) {
        flags.fill(false);
    }
    Ok(flags)
}

/// `values` has one channel of several images of `shape`.
fn is_noise(mut values: Vec<f64>, shape: Shape) -> bool {
    let compute_mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let compute_mean_product = |left: &[f64], right: &[f64]| {
        left.iter().zip(right).map(|(left, right)| left * right).sum::<f64>() / right.len() as f64
    };
    let mean = compute_mean(&values);
    values.iter_mut().for_each(|value| *value -= mean);
    let images = values.chunks(shape.pixel_count());
    let energies = Vec::from_iter(images.map(|image| compute_mean_product(image, image)));
    let variance = compute_mean(&energies);
    let energy_variance = compute_mean_product(&energies, &energies) - variance * variance;
    let mut offsets = LAGS.into_iter().flat_map(|lag| [lag, lag * shape.width]);
    energy_variance < (MAX_NOISE_ENERGY_VARIATION * variance).powi(2)
        && offsets.all(|offset| {
            compute_mean_product(&values, &values[offset..]).abs()
                < MAX_NOISE_CORRELATION * variance
        })
}

#[cfg(test)]
mod tests {
    use flcnn_data::Dataset;
    use rand::prelude::*;
    use rand::rngs::ChaCha8Rng;

    use super::*;

    #[test]
    fn only_uncorrelated_bands_of_equal_strength_are_noise() {
        let shape = Shape::new(24, 24, 5);
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let pixels = Vec::from_iter((0..60 * shape.value_count()).map(|offset| {
            let image = offset / shape.value_count();
            let column = offset / shape.channels % shape.width;
            let noise = rng.random_range(-50..50);
            let stripes = 25 * (column % 2) as i32;
            let brightness = 20 * (image % 2) as i32;
            (128 + [noise, noise + stripes, noise + brightness, noise >> (image % 2), 0]
                [offset % 5]) as u8
        }));
        let data =
            Dataset::from_pixels("bands", vec!["a".into()], shape, pixels, &[0; 60]).unwrap();
        assert_eq!(find_noise_bands(&data.train).unwrap(), [true, false, false, false, false]);
    }
}
