//! Plans the layers without weights, and materializes fused inputs and gradients for cuDNN and
//! cuBLAS, which cannot apply them while reading.

use flcnn_compute::*;

use super::launch::{Destination, MAX_BLOCK_THREADS};
use super::{Planner, find_cached};

/// The length of `Regions` in `layers.cu`.
const REGIONS_PER_LAUNCH: usize = 4;
/// The number of values of `enum Statistic` in `layers.cu`.
const NORM_STATISTIC_COUNT: usize = 4;
/// Every integer up to this value is exact in bf16.
const MAX_EXACT_BF16_INTEGER: usize = 256;

impl Planner<'_> {
    /// Whether cuDNN and cuBLAS can access `buffer` directly. A host-visible buffer does not
    /// qualify, because its rows beyond the current batch may be nonzero.
    pub fn is_library_compatible(&self, buffer: ActivationBuffer) -> bool {
        self.get_storage(buffer).is_f32 == self.is_f32
            && !self.program.host_visible.contains(&buffer)
    }

    /// Returns a library-compatible buffer with the values of `input`.
    pub fn materialize_input(&mut self, input: &FusedInput) -> ActivationBuffer {
        if *input == input.buffer.into() && self.is_library_compatible(input.buffer) {
            return input.buffer;
        }
        find_cached(&self.cache.inputs, input).unwrap_or_else(|| {
            let buffer = self.allocate_activation(input.buffer.shape, self.is_f32);
            self.launch(c"materialize_input").fused_input(Some(*input)).submit_per_pixel(buffer);
            self.cache.inputs.push((*input, buffer));
            buffer
        })
    }

    /// Returns a library-compatible buffer with the values of `gradient`.
    pub fn materialize_gradient(&mut self, gradient: &Gradient) -> ActivationBuffer {
        let Some((norm_input, coefficients)) = gradient.norm else {
            return self.materialize_input(&gradient.buffer.into());
        };
        find_cached(&self.cache.gradients, gradient).unwrap_or_else(|| {
            let buffer = self.allocate_activation(gradient.buffer.shape, self.is_f32);
            let launch = self.launch(c"materialize_gradient").tensor(gradient.buffer);
            launch.tensor(norm_input).const_pointer(coefficients).submit_per_pixel(buffer);
            self.cache.gradients.push((*gradient, buffer));
            buffer
        })
    }

    pub fn plan_pool(&mut self, pool: &Pool, output: Output) {
        let is_max = pool.kind == Pooling::Max;
        let is_backward =
            |op: &Op| matches!(op, Op::PoolBackward { pool: other, .. } if other == pool);
        let argmax = (is_max && self.program.ops.iter().any(is_backward)).then(|| {
            let requires_f32 = pool.window.tap_count() > MAX_EXACT_BF16_INTEGER;
            self.allocate_activation(output.buffer.shape, requires_f32)
        });
        self.cache.pool_argmaxes.extend(argmax.map(|argmax| (*pool, argmax)));
        let launch = self.launch(c"pool_forward").fused_input(Some(pool.input)).pool_axes(pool);
        launch.flag(is_max).optional_tensor(argmax, true).submit_per_pixel(output);
    }

    pub fn plan_pool_backward(
        &mut self,
        pool: &Pool,
        gradient: &Gradient,
        input_gradient: GradientOutput,
    ) {
        let gradient = self.materialize_gradient(gradient);
        let argmax = find_cached(&self.cache.pool_argmaxes, pool);
        assert_eq!(argmax.is_some(), pool.kind == Pooling::Max, "Pool must precede PoolBackward");
        let launch = self.launch(c"pool_backward").tensor(gradient).pool_axes(pool);
        launch.optional_tensor(argmax, false).submit_per_pixel((pool.input, input_gradient));
    }

    /// Plans the backward pass of a layer norm if there is a `gradient`, or else its forward pass.
    pub fn plan_layer_norm(
        &mut self,
        input: &FusedInput,
        epsilon: f32,
        gradient: Option<&Gradient>,
        destination: Destination,
    ) {
        let shape = input.buffer.shape;
        let values = self.materialize_f32_input(input);
        let gradient = gradient.map(|gradient| self.materialize_gradient(gradient));
        let statistics =
            self.allocate_activation(Shape { channels: NORM_STATISTIC_COUNT, ..shape }, true);
        let launch = self.launch(c"layer_norm_statistics").tensor(values);
        launch.optional_tensor(gradient, false).float(epsilon).submit_per_pixel(statistics);
        let launch = self.launch(c"layer_norm").tensor(values).optional_tensor(gradient, false);
        launch.tensor(statistics).submit_per_pixel(destination);
    }

    pub fn plan_image_norm(&mut self, input: &FusedInput, epsilon: f32, output: Output) {
        let values = self.materialize_f32_input(input);
        let statistics = self.allocate_activation(Shape::new(1, 1, NORM_STATISTIC_COUNT), true);
        let launch = self.launch(c"image_norm_statistics").tensor(values);
        launch.unsigned(values.shape.pixel_count()).float(epsilon).submit_per_pixel(statistics);
        self.launch(c"image_norm").tensor(values).tensor(statistics).submit_per_pixel(output);
    }

    /// Returns a buffer with the values of `input`. A new buffer is f32, because subtracting a mean
    /// would amplify bf16 rounding errors.
    fn materialize_f32_input(&mut self, input: &FusedInput) -> ActivationBuffer {
        if *input == input.buffer.into() {
            return input.buffer;
        }
        let values = self.allocate_activation(input.buffer.shape, true);
        self.launch(c"materialize_input").fused_input(Some(*input)).submit_per_pixel(values);
        values
    }

    pub fn plan_gate(&mut self, input: FusedInput, gate: FusedInput, destination: Destination) {
        let launch = self.launch(c"apply_gate").fused_input(Some(input)).fused_input(Some(gate));
        launch.submit_per_pixel(destination);
    }

    pub fn plan_gate_backward(
        &mut self,
        input: FusedInput,
        gate: FusedInput,
        operand: GateOperand,
        gradient: &Gradient,
        input_gradient: GradientOutput,
    ) {
        let gradient = self.materialize_gradient(gradient);
        match operand {
            GateOperand::Input => {
                self.plan_gate(gradient.into(), gate, (input, input_gradient).into())
            }
            GateOperand::Gate => {
                let launch =
                    self.launch(c"gate_gradient").fused_input(Some(input)).tensor(gradient);
                launch
                    .unsigned(gradient.shape.pixel_count())
                    .submit_per_pixel((gate, input_gradient));
            }
        }
    }

    pub fn plan_weighted_sum(&mut self, terms: &[Term], destination: Destination) {
        for (terms, destination) in split_into_launches(terms, 2, destination) {
            let launch = self.launch(c"weighted_sum").term(terms.first()).term(terms.get(1));
            launch.submit_per_pixel(destination);
        }
    }

    pub fn plan_concat(&mut self, inputs: &[FusedInput], output: Output) {
        let mut regions = Vec::new();
        let mut channel_offset = 0;
        for input in inputs {
            regions.push((self.materialize_input(input), channel_offset));
            channel_offset += input.buffer.shape.channels as isize;
        }
        self.copy_regions(&regions, [0, 0], output.into());
    }

    /// Copies each buffer of `regions` into `destination`, at its channel offset and at the pixel
    /// offset (`top`, `left`).
    pub fn copy_regions(
        &mut self,
        regions: &[(ActivationBuffer, isize)],
        [top, left]: [isize; 2],
        destination: Destination,
    ) {
        for (regions, destination) in split_into_launches(regions, REGIONS_PER_LAUNCH, destination)
        {
            let mut launch = self.launch(c"copy_regions");
            for index in 0..REGIONS_PER_LAUNCH {
                let (buffer, channel_offset) = regions.get(index).copied().unzip();
                launch = launch
                    .optional_tensor(buffer, false)
                    .signed(channel_offset.unwrap_or(0))
                    .align();
            }
            let Shape { height, width, .. } = regions[0].0.shape;
            launch
                .unsigned(height)
                .unsigned(width)
                .signed(top)
                .signed(left)
                .submit_per_pixel(destination);
        }
    }

    pub fn plan_loss(
        &mut self,
        logits: &FusedInput,
        loss: Loss,
        accumulator: PersistentBuffer,
        input_gradient: GradientOutput,
    ) {
        let shape = logits.buffer.shape;
        let batch_size = self.program.batch_size;
        // Contains the logits first, and then their gradient.
        let values = self.allocate_activation(shape, true);
        let sample_metrics = self.allocate_values(2 * batch_size, true);
        let smoothing = if let Loss::CrossEntropy { smoothing } = loss { smoothing } else { 0.0 };
        self.launch(c"materialize_input").fused_input(Some(*logits)).submit_per_pixel(values);
        let launch =
            self.launch(c"compute_loss").batch_pointer().optional_tensor(Some(values), true);
        let launch = launch.flag(loss == Loss::Hinge).float(smoothing).mut_pointer(sample_metrics);
        launch.submit(batch_size, shape.channels.next_power_of_two().min(MAX_BLOCK_THREADS));
        self.launch(c"write_gradient").tensor(values).submit_per_pixel((*logits, input_gradient));
        let launch = self.launch(c"accumulate_loss").batch_pointer().const_pointer(sample_metrics);
        launch.mut_pointer(accumulator).submit(1, MAX_BLOCK_THREADS);
    }
}

/// Splits a sum over `terms` into launches of up to `max_term_count` terms. Each launch after the
/// first accumulates, and only the last one computes the channel sums.
fn split_into_launches<T>(
    terms: &[T],
    max_term_count: usize,
    destination: Destination,
) -> impl Iterator<Item = (&[T], Destination)> {
    let last_index = terms.len().div_ceil(max_term_count) - 1;
    terms.chunks(max_term_count).enumerate().map(move |(index, terms)| {
        let mut destination = destination;
        destination.output.sums = destination.output.sums.filter(|_| index == last_index);
        destination.accumulate |= index > 0;
        (terms, destination)
    })
}
