//! Recomputes the running statistics of batch norms from the training images.

use flcnn_compute::formulas::Moments;
use flcnn_compute::{Op, Step};
use flcnn_model::{Layer, Lowering, Mode};
use flcnn_runtime::Result;
use rand::prelude::*;

use super::sampling::{sample_repeat_counts, split_into_batches};
use crate::features::{create_identity_view, run_batch};
use crate::solver::rng::RngStream;
use crate::solver::{FitContext, Stage};

/// More images than this change a mean by less than 1% of the channel's standard deviation.
pub const MAX_STATISTICS_IMAGES: usize = 10_000;

/// Sets the mean and variance of each batch norm of `stage` from up to `max_image_count` images,
/// with the current weights and without augmentation or dropout. Moving averages would lag behind
/// the weights, especially after few steps. `check_cancelled` is called before each batch.
///
/// A fine-tuning stage trains with the stored statistics, so they are left unchanged.
pub fn recompute_batch_norm_statistics(
    context: &FitContext,
    stage: &mut Stage,
    batch_size: usize,
    max_image_count: usize,
    check_cancelled: impl Fn() -> Result<()>,
) -> Result<()> {
    if stage.is_fine_tuning {
        return Ok(());
    }
    let images = &context.images;
    let (mut lowering, input) = Lowering::new(batch_size, images.shape(), context.augment.fill);
    let features = lowering.lower_chain(context.frozen_units.iter().copied(), input, Mode::Frozen);
    lowering.lower_chain(stage.iter_graphs(), features, Mode::Measure);
    let Lowering { mut program, batch_norms, .. } = lowering;
    let last_index = program.ops.iter().rposition(|op| matches!(op, Op::BatchNorm { .. }));
    let Some(last_index) = last_index else { return Ok(()) };
    program.ops.truncate(last_index);
    let mut runner = context.job.device.load(program)?;

    // The class distribution is the same as in training.
    let mut rng = context.job.rng_factory.create_rng(RngStream::BatchNormStatistics);
    let repeat_counts = sample_repeat_counts(images, &context.compute_class_weights(), &mut rng);
    let mut samples =
        Vec::from_iter(images.members().iter().zip(repeat_counts).flat_map(|(example, count)| {
            std::iter::repeat_n(create_identity_view(example.image_index), count)
        }));
    samples.shuffle(&mut rng);
    samples.truncate(max_image_count);
    let image_count = samples.len();
    samples.retain(|sample| context.ranks().owns_image(sample.image_index));

    // For each batch norm in turn: the sum of each channel, then its sum of squares.
    let sum_buffers =
        Vec::from_iter(batch_norms.iter().flat_map(|norm| [norm.sums.sum, norm.sums.product_sum]));
    let mut totals = vec![0.0; sum_buffers.iter().map(|buffer| buffer.len).sum()];
    for batch in split_into_batches(&samples, batch_size) {
        check_cancelled()?;
        run_batch(&mut *runner, images, batch, Step::FIRST)?;
        let mut totals = totals.iter_mut();
        for &buffer in &sum_buffers {
            let sums = runner.read(buffer)?.into_iter();
            sums.zip(&mut totals).for_each(|(sum, total)| *total += f64::from(sum));
        }
    }
    context.ranks().all_reduce_sum_generic(&mut totals);

    let layer_weights = stage.iter_graphs_mut().flat_map(|graph| {
        graph.filter_weights_mut(|layer| matches!(layer, Layer::BatchNorm { .. }))
    });
    let mut totals = totals.into_iter();
    for (weights, norm) in layer_weights.zip(&batch_norms) {
        let value_count = (image_count * norm.pixel_count) as f64;
        let sums = Vec::from_iter(totals.by_ref().take(norm.gamma.len));
        (weights[2], weights[3]) = (sums.into_iter().zip(&mut totals))
            .map(|(sum, square_sum)| Moments::from_sums(sum, square_sum, value_count))
            .map(|moments| (moments.mean as f32, moments.variance as f32))
            .unzip();
    }
    Ok(())
}
