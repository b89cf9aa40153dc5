//! Samples the order and the augmentation of the training images in an epoch, and divides the
//! samples into batches.

use flcnn_compute::Sample;
use flcnn_data::{MAX_CLASSES, Split};
use flcnn_runtime::Ranks;
use rand::prelude::*;

use crate::recipe::{Augment, Mirror};
use crate::solver::rng::RngStream;
use crate::solver::{FitContext, RngFactory};

/// Returns how often each of `images` occurs in an epoch: once on average, and in proportion to the
/// weight of its class.
pub fn sample_repeat_counts(
    images: &Split,
    class_weights: &[f64],
    rng: &mut impl Rng,
) -> Vec<usize> {
    let weights = Vec::from_iter(iter_image_weights(images, class_weights));
    let mut repeat_counts = vec![1; images.len()];
    if weights.iter().all(|&weight| weight == weights[0]) {
        return repeat_counts;
    }
    // Systematic sampling in random order: each count is its expectation, rounded up or down.
    let mut order = Vec::from_iter(0..images.len());
    order.shuffle(rng);
    let scale = images.len() as f64 / weights.iter().sum::<f64>();
    let mut cumulative_weight = 0.0;
    let mut cumulative_count = 0;
    for index in order {
        cumulative_weight += weights[index];
        repeat_counts[index] = (cumulative_weight * scale).round() as usize - cumulative_count;
        cumulative_count += repeat_counts[index];
    }
    repeat_counts
}

fn iter_image_weights(images: &Split, class_weights: &[f64]) -> impl Iterator<Item = f64> {
    images.members().iter().map(|example| class_weights[example.label as usize])
}

/// Returns the `images.len()` augmented samples of the epoch at `epoch_index`, in random order.
pub fn sample_epoch(
    images: &Split,
    class_weights: &[f64],
    augment: Augment,
    rng_factory: RngFactory,
    epoch_index: usize,
) -> Vec<Sample> {
    let mut rng = rng_factory.create_rng(RngStream::Epoch(epoch_index));
    let mut parity_rng = rng_factory.create_rng(RngStream::FlipParity);
    let side_lengths = [images.shape().height, images.shape().width];
    let max_shifts = side_lengths.map(|length| (augment.shift * length as f64).round() as i32);
    let repeat_counts = sample_repeat_counts(images, class_weights, &mut rng);
    let mut samples = Vec::with_capacity(images.len());
    for (example, repeat_count) in images.members().iter().zip(repeat_counts) {
        let starts_flipped: bool = parity_rng.random();
        for occurrence in epoch_index..epoch_index + repeat_count {
            let is_flipped = if augment.alternate {
                starts_flipped ^ (occurrence % 2 == 1)
            } else {
                rng.random()
            };
            samples.push(Sample {
                image_index: example.image_index,
                label: example.label,
                shift: max_shifts.map(|max_shift| rng.random_range(-max_shift..=max_shift)),
                flip: augment.mirror == Mirror::On && is_flipped,
                cutout: side_lengths.map(|length| sample_cutout(length, augment.cutout, &mut rng)),
                dropout_seed: rng.random(),
            });
        }
    }
    samples.shuffle(&mut rng);
    samples
}

/// Returns the start and the end of a cutout that spans `fraction` of an axis of `length` pixels.
/// The cutout may extend past the edge, so that some images remain almost unmasked.
fn sample_cutout(length: usize, fraction: f64, rng: &mut impl Rng) -> [u16; 2] {
    let size = (fraction * length as f64).round() as usize;
    let end = if size > 0 { rng.random_range(0..length) + size.div_ceil(2) } else { 0 };
    [end.saturating_sub(size), end.min(length)].map(|position| position as u16)
}

/// Returns one sample for each of `images`, augmented as in the first epoch of a run with `seed`.
pub fn sample_first_epoch(images: &Split, augment: Augment, seed: u64) -> Vec<Sample> {
    sample_epoch(images, &[1.0; MAX_CLASSES], augment, RngFactory { seed, stage_index: 0 }, 0)
}

/// Splits `samples` into the fewest batches of at most `max_size`. The sizes differ by at most one,
/// so there is no small final batch.
pub fn split_into_batches(samples: &[Sample], max_size: usize) -> impl Iterator<Item = &[Sample]> {
    let batch_count = samples.len().div_ceil(max_size);
    let compute_offset = move |batch_index| samples.len() * batch_index / batch_count;
    (0..batch_count).map(move |index| &samples[compute_offset(index)..compute_offset(index + 1)])
}

/// Returns the maximum number of samples that any rank gets of a batch of `global_batch_size`.
pub fn compute_max_local_batch_size(context: &FitContext, global_batch_size: usize) -> usize {
    let images = &context.images;
    if context.ranks().is_single_process() {
        return global_batch_size.min(images.len());
    }
    let class_weights = context.compute_class_weights();
    let sum_weights = |images| iter_image_weights(images, &class_weights).sum::<f64>();
    let shard = images.local_shard();
    // Repeat counts are rounded at random. This margin is eight standard deviations of that
    // rounding.
    let margin = 4.0 * (shard.len() as f64).sqrt();
    let samples_per_epoch =
        images.len() as f64 * sum_weights(&shard) / sum_weights(images) + margin;
    let steps_per_epoch = images.len().div_ceil(global_batch_size);
    let batch_size = (samples_per_epoch.ceil() as usize).div_ceil(steps_per_epoch);
    context.ranks().all_gather(batch_size).into_iter().fold(1, usize::max)
}

/// One rank's shard of each batch of an epoch. Each rank divides its samples evenly among the
/// steps, so that no rank waits for another that drew more samples by chance.
pub struct DistributedBatchSampler {
    local_samples: Vec<Sample>,
    /// The number of samples of each rank.
    sample_counts: Vec<usize>,
    rank: usize,
    step_count: usize,
}

impl DistributedBatchSampler {
    /// Divides `samples` into batches of about `global_batch_size`, with at most
    /// `max_local_batch_size` samples per rank. With one rank, the batches equal the batches of
    /// [`split_into_batches`].
    pub fn new(
        mut samples: Vec<Sample>,
        global_batch_size: usize,
        max_local_batch_size: usize,
        ranks: &Ranks,
    ) -> Self {
        let step_count = samples.len().div_ceil(global_batch_size);
        let mut sample_counts = vec![0; ranks.world_size()];
        samples
            .iter()
            .for_each(|sample| sample_counts[ranks.get_owner_rank(sample.image_index)] += 1);
        sample_counts
            .iter_mut()
            .for_each(|count| *count = (*count).min(max_local_batch_size * step_count));
        samples.retain(|sample| ranks.owns_image(sample.image_index));
        Self { local_samples: samples, sample_counts, rank: ranks.rank(), step_count }
    }

    /// Returns this rank's samples of the batch at `step_index`, and the global size of that batch.
    pub fn get_batch(&self, step_index: usize) -> (&[Sample], usize) {
        let world_size = self.sample_counts.len();
        let compute_range = |rank: usize| {
            // Ranks round up in different steps, which keeps the global batch size nearly constant.
            let phase = rank * self.step_count / world_size;
            let compute_offset =
                |index| (self.sample_counts[rank] * index + phase) / self.step_count;
            compute_offset(step_index)..compute_offset(step_index + 1)
        };
        let global_size = (0..world_size).map(|rank| compute_range(rank).len()).sum();
        (&self.local_samples[compute_range(self.rank)], global_size)
    }
}

#[cfg(test)]
mod tests {
    use flcnn_data::Dataset;

    use super::*;

    const RNG_FACTORY: RngFactory = RngFactory { seed: 0, stage_index: 0 };

    #[test]
    fn epoch_contains_each_image_once_and_alternates_its_flip() {
        let images = Dataset::fashion_sample().test;
        let augment =
            Augment { shift: 0.1, mirror: Mirror::On, alternate: true, ..Augment::default() };
        let [first, second] = [0, 1].map(|epoch_index| {
            let mut samples = sample_epoch(&images, &[2.0; 10], augment, RNG_FACTORY, epoch_index);
            assert!(!samples.is_sorted_by_key(|sample| sample.image_index));
            samples.sort_by_key(|sample| sample.image_index);
            samples
        });
        assert!(first.iter().map(|sample| sample.image_index).eq(5000..6000));
        assert!(first.iter().zip(&second).all(|(first, second)| first.flip != second.flip));
        let shifts = Vec::from_iter(first.iter().flat_map(|sample| sample.shift));
        assert_eq!((shifts.iter().min(), shifts.iter().max()), (Some(&-3), Some(&3)));
    }

    #[test]
    fn repeat_counts_are_proportional_to_class_weights() {
        let images = Dataset::fashion_sample().test;
        let mut class_weights = [1.0; 10];
        class_weights[3] = 9.0;
        let mut rng = RNG_FACTORY.create_rng(RngStream::Epoch(0));
        let repeat_counts = sample_repeat_counts(&images, &class_weights, &mut rng);
        assert_eq!(repeat_counts.iter().sum::<usize>(), 1000);
        for (example, count) in images.members().iter().zip(repeat_counts) {
            assert!((count as f64 - class_weights[example.label as usize] / 1.8).abs() < 1.0);
        }
    }

    #[test]
    fn cutout_has_the_requested_size_unless_clipped_by_an_edge() {
        let mut rng = RNG_FACTORY.create_rng(RngStream::Epoch(0));
        let cutouts = Vec::from_iter((0..500).map(|_| sample_cutout(20, 0.3, &mut rng)));
        assert!(cutouts.iter().all(|&[start, end]| end - start == 6 || start == 0 || end == 20));
        assert!(cutouts.contains(&[0, 3]) && cutouts.contains(&[16, 20]));
        assert_eq!(sample_cutout(20, 0.0, &mut rng), [0, 0]);
    }

    #[test]
    fn batch_sizes_differ_by_at_most_one() {
        let list_batch_sizes = |sample_count| {
            let samples = vec![Sample::default(); sample_count];
            Vec::from_iter(split_into_batches(&samples, 128).map(<[_]>::len))
        };
        assert_eq!(list_batch_sizes(129), [64, 65]);
        assert_eq!(list_batch_sizes(256), [128, 128]);
        assert_eq!(list_batch_sizes(3), [3]);
    }
}
