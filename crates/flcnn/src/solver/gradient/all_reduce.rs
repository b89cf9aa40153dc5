//! Data-parallel training steps. Each rank runs its shard of the batch, and sends the gradient of a
//! layer as soon as the backward pass has computed it. All ranks then apply the same update.

use flcnn_compute::{Op, PersistentBuffer, Program, Runner, Sample, Step};
use flcnn_data::Split;
use flcnn_runtime::{Part, Result};

use crate::features::{create_identity_view, run_batch};

/// Averages the gradients of a program over all ranks.
pub struct GradientAllReduce {
    /// The gradient buffers that are sent at each `Op::HostSync` of the program.
    gradients: Vec<Vec<PersistentBuffer>>,
    /// The communication buffers for each element of `gradients`.
    buckets: Vec<Part>,
    loss_accumulator: PersistentBuffer,
}

impl GradientAllReduce {
    /// Inserts `Op::HostSync` operations into `program`, which must end with its updates.
    pub fn new(program: &mut Program, loss_accumulator: PersistentBuffer) -> Self {
        let get_gradient =
            |op: &Op| if let Op::Update(update) = op { Some(update.gradient) } else { None };
        let mut unsent = Vec::from_iter(program.ops.iter().filter_map(get_gradient));
        let updates = program.ops.split_off(program.ops.len() - unsent.len());
        let mut gradients = Vec::new();
        for op in std::mem::take(&mut program.ops) {
            program.ops.push(op.clone());
            if let Op::ConvBackward { weight_gradient, .. } = op {
                gradients
                    .push(unsent.extract_if(.., |buffer| *buffer == weight_gradient).collect());
                program.ops.push(Op::HostSync);
            }
        }
        // The gradients of scales and biases are small, so they are sent in one bucket.
        if !unsent.is_empty() {
            gradients.push(unsent);
            program.ops.push(Op::HostSync);
        }
        program.ops.extend(updates);
        let create_bucket = |buffers: &Vec<PersistentBuffer>| {
            Part::new(buffers.iter().map(|buffer| buffer.len).sum())
        };
        Self { buckets: gradients.iter().map(create_bucket).collect(), gradients, loss_accumulator }
    }

    /// Runs one step on this rank's `local_samples` of a batch of `global_batch_size` samples.
    pub fn run_step(
        &mut self,
        runner: &mut dyn Runner,
        images: &Split,
        local_samples: &[Sample],
        global_batch_size: usize,
        step: Step,
    ) -> Result<()> {
        let Self { gradients, buckets, loss_accumulator } = self;
        let ranks = images.ranks();
        if local_samples.is_empty() {
            // The program must run to reach its updates, so it gets a dummy sample with weight 0.
            let accumulated = runner.read(*loss_accumulator)?;
            run_batch(
                runner,
                images,
                &[create_identity_view(ranks.find_first_local_image())],
                step,
            )?;
            runner.write(*loss_accumulator, &accumulated)?;
        } else {
            run_batch(runner, images, local_samples, step)?;
        }
        let weight = local_samples.len() as f32 / global_batch_size.max(1) as f32;
        let mut fill_bucket = |bucket_index: usize, mut terms: &mut [f32]| -> Result<()> {
            if bucket_index > 0 {
                runner.resume()?;
            }
            for &buffer in &gradients[bucket_index] {
                let terms =
                    terms.split_off_mut(..buffer.len).expect("a bucket holds its gradients");
                terms
                    .iter_mut()
                    .zip(runner.read(buffer)?)
                    .for_each(|(term, value)| *term = weight * value);
            }
            Ok(())
        };
        let mut fill_result = Ok(());
        ranks.all_reduce_parts(buckets, &mut |bucket_index, terms| {
            if fill_result.is_ok() {
                fill_result = fill_bucket(bucket_index, terms);
            }
        });
        fill_result?;
        for (buffers, bucket) in gradients.iter().zip(buckets) {
            let mut sums = &bucket.sum[..];
            for &buffer in buffers {
                runner.write(
                    buffer,
                    sums.split_off(..buffer.len).expect("a bucket holds its gradients"),
                )?;
            }
        }
        Ok(runner.resume()?)
    }
}
