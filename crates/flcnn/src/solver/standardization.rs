//! Creates the layer that standardizes the input images.

use flcnn_compute::formulas::Moments;
use flcnn_data::Split;
use flcnn_model::{Graph, Layer};
use flcnn_runtime::{Error, Result};

use super::noise_bands::find_noise_bands;
use crate::recipe::Standardization;

/// With this many independent accumulators, the inner loop vectorizes.
const MIN_LANE_COUNT: usize = 96;
/// The sum of the squares of this many bytes fits in 32 bits.
const BYTES_PER_LANE: usize = 1 << 16;

/// The standard deviation that a noise band gets, instead of 1.
const NOISE_BAND_GAIN: f32 = 0.01;

/// The variance of one gray level, which keeps a blank image finite.
const IMAGE_NORM_EPSILON: f32 = 1.0 / (255.0 * 255.0);

/// Appends the layer that `standardization` requires, if any, to `graph`.
pub fn append_standardization(
    graph: &mut Graph,
    standardization: Standardization,
    images: &Split,
) -> Result<()> {
    let (layer, weights) = match standardization {
        Standardization::Off => return Ok(()),
        Standardization::Dataset => (Layer::Normalize, compute_channel_statistics(images)?),
        Standardization::Image => (Layer::ImageNorm { epsilon: IMAGE_NORM_EPSILON }, Vec::new()),
    };
    graph.push(layer).map_err(Error::InvalidInput)?;
    graph.set_weights(graph.nodes().len() - 1, weights);
    Ok(())
}

/// Returns the means and the divisors that standardize the channels of `images`.
fn compute_channel_statistics(images: &Split) -> Result<Vec<Vec<f32>>> {
    let channel_count = images.shape().channels;
    // Each lane sums one channel.
    let lane_count = MIN_LANE_COUNT.next_multiple_of(channel_count);
    // The sum and the sum of squares of each channel.
    let mut channel_sums = vec![[0u64; 2]; channel_count];
    images.for_each_local_chunk(|pixels| {
        for block in pixels.chunks(lane_count * BYTES_PER_LANE) {
            let mut sums = vec![0u32; lane_count];
            let mut square_sums = vec![0u32; lane_count];
            for bytes in block.chunks(lane_count) {
                for ((sum, square_sum), &byte) in sums.iter_mut().zip(&mut square_sums).zip(bytes) {
                    *sum += u32::from(byte);
                    *square_sum += u32::from(byte).pow(2);
                }
            }
            for (lane, (sum, square_sum)) in sums.into_iter().zip(square_sums).enumerate() {
                channel_sums[lane % channel_count][0] += u64::from(sum);
                channel_sums[lane % channel_count][1] += u64::from(square_sum);
            }
        }
    })?;
    images.ranks().all_reduce_sum_generic(channel_sums.as_flattened_mut());
    let pixel_count = (images.len() * images.shape().pixel_count()) as f64;
    let (mean, mut std): (_, Vec<_>) = (channel_sums.into_iter())
        .map(|[sum, square_sum]| Moments::from_sums(sum as f64, square_sum as f64, pixel_count))
        // The standard deviation is at least one gray level, so that a constant channel stays
        // finite.
        .map(|moments| {
            (moments.mean as f32 / 255.0, moments.variance.sqrt().max(1.0) as f32 / 255.0)
        })
        .unzip();
    for (std, is_noise) in std.iter_mut().zip(find_noise_bands(images)?) {
        *std /= if is_noise { NOISE_BAND_GAIN } else { 1.0 };
    }
    Ok(vec![mean, std])
}
