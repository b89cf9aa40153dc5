//! The naive device: single-threaded loops in f64, which define the result of each operation.

mod design_matrix;
mod layers;
mod update;

use std::sync::Arc;

use crate::formulas::CUTOUT_VALUE;
use crate::*;
use layers::*;

/// The slow device against which all other devices are tested.
#[derive(Clone, Copy, Debug)]
pub struct Reference;

impl Device for Reference {
    fn name(&self) -> String {
        "reference".into()
    }

    fn load(&self, program: Program) -> Result<Box<dyn Runner>, DeviceError> {
        let allocate = |buffer: &ActivationBuffer| {
            vec![f64::NAN; program.batch_size * buffer.shape.value_count()]
        };
        let activations = program.activations.iter().map(allocate).collect();
        let buffers = HostBuffers::new(program.persistent_buffers);
        Ok(Box::new(ReferenceRunner {
            ops: program.ops,
            memory: Memory { activations, buffers, image_count: 0 },
            pixels: Arc::new([]),
            cursor: Cursor::new(&[], Step::FIRST),
        }))
    }

    fn create_design_matrix(
        &self,
        column_count: usize,
        _batch_capacity: usize,
        _is_exact: bool,
    ) -> Result<Box<dyn DesignMatrix>, DeviceError> {
        Ok(Box::new(design_matrix::ReferenceMatrix { column_count, batches: Vec::new() }))
    }

    fn estimate_macs_per_second(&self) -> f64 {
        1e8
    }

    fn footprint(&self) -> Footprint {
        Footprint {
            fixed_bytes: 0.0,
            bytes_per_activation: 8.0,
            bytes_per_matrix_value: 8.0,
            matrix_device_bytes: 0.0,
            thread_count: 1,
        }
    }
}

struct ReferenceRunner {
    ops: Vec<Op>,
    memory: Memory,
    pixels: Pixels,
    cursor: Cursor,
}

impl Runner for ReferenceRunner {
    fn set_images(&mut self, pixels: Pixels) -> Result<(), DeviceError> {
        self.pixels = pixels;
        Ok(())
    }

    fn run(&mut self, samples: &[Sample], step: Step) -> Result<(), DeviceError> {
        self.memory.image_count = samples.len();
        self.cursor = Cursor::new(samples, step);
        self.resume()
    }

    fn resume(&mut self) -> Result<(), DeviceError> {
        for op in &self.ops[self.cursor.advance(&self.ops)] {
            self.memory.run_op(op, (*self.pixels).as_ref(), &self.cursor.samples, self.cursor.step);
        }
        Ok(())
    }

    fn read(&mut self, buffer: PersistentBuffer) -> Result<Vec<f32>, DeviceError> {
        Ok(self.memory.buffers[buffer].clone())
    }

    fn write(&mut self, buffer: PersistentBuffer, values: &[f32]) -> Result<(), DeviceError> {
        self.memory.buffers[buffer].copy_from_slice(values);
        Ok(())
    }

    fn read_activations(
        &mut self,
        buffer: ActivationBuffer,
        image_count: usize,
    ) -> Result<Vec<f32>, DeviceError> {
        let len = image_count * buffer.shape.value_count();
        Ok(to_f32(&self.memory.activations[buffer.index][..len]))
    }

    fn write_activations(
        &mut self,
        buffer: ActivationBuffer,
        values: &[f32],
    ) -> Result<(), DeviceError> {
        self.memory.activations[buffer.index][..values.len()].copy_from_slice(&to_f64(values));
        Ok(())
    }
}

struct Memory {
    activations: Vec<Vec<f64>>,
    buffers: HostBuffers,
    /// The number of images in the current batch.
    image_count: usize,
}

impl Memory {
    /// Runs `op`. Below, `x`, `w` and `y` are the input, weights and output, `dx`, `dw` and `dy`
    /// are their gradients, and `i`, `k` and `j` index them respectively.
    fn run_op(&mut self, op: &Op, pixels: &[u8], samples: &[Sample], step: Step) {
        let image_count = self.image_count;
        match op {
            Op::LoadImages { fill, output } => {
                let shape = output.shape;
                let y = (0..image_count * shape.value_count()).map(|j| {
                    let sample = &samples[j / shape.value_count()];
                    let pixel = j % shape.value_count() / shape.channels;
                    let (row, column) = (pixel / shape.width, pixel % shape.width);
                    let offset = sample.row_offset(shape, *fill, row)
                        + sample.column_offset(shape, *fill, column)
                        + j % shape.channels;
                    let is_cut_out = sample.cutout_columns(row).contains(&column);
                    f64::from(if is_cut_out { CUTOUT_VALUE } else { pixels[offset] })
                });
                self.write_output(&(*output).into(), y.collect());
            }
            Op::Conv { convolution, output } => {
                let x = self.read_input(&convolution.input);
                let w = &self.buffers[convolution.weights];
                let mut y = self.zeros_like(output.buffer);
                for_each_conv_connection(
                    convolution,
                    output.buffer.shape,
                    image_count,
                    |i, k, j| {
                        y[j] += x[i] * f64::from(w[k]);
                    },
                );
                self.write_output(output, y);
            }
            Op::ConvBackward { convolution, gradient, weight_gradient, input_gradient } => {
                let x = self.read_input(&convolution.input);
                let w = &self.buffers[convolution.weights];
                let dy = self.read_gradient(gradient);
                let (mut dx, mut dw) = (vec![0.0; x.len()], vec![0.0; w.len()]);
                let output_shape = gradient.buffer.shape;
                for_each_conv_connection(convolution, output_shape, image_count, |i, k, j| {
                    dx[i] += dy[j] * f64::from(w[k]);
                    dw[k] += dy[j] * x[i];
                });
                self.buffers[*weight_gradient] = to_f32(&dw);
                if let Some(input_gradient) = input_gradient {
                    self.write_gradient(&convolution.input, input_gradient, dx);
                }
            }
            Op::Pool { pool, output } => {
                let x = self.read_input(&pool.input);
                let mut y = self.zeros_like(output.buffer);
                for_each_pool_connection(pool, &x, |i, weight, j| y[j] += x[i] * weight);
                self.write_output(output, y);
            }
            Op::PoolBackward { pool, gradient, input_gradient } => {
                let x = self.read_input(&pool.input);
                let dy = self.read_gradient(gradient);
                let mut dx = vec![0.0; x.len()];
                for_each_pool_connection(pool, &x, |i, weight, j| dx[i] += dy[j] * weight);
                self.write_gradient(&pool.input, input_gradient, dx);
            }
            Op::WeightedSum { terms, output } => {
                let mut y = self.zeros_like(output.buffer);
                for term in terms {
                    let x = self.read_input(&term.input);
                    let multipliers = compute_term_multipliers(term, samples);
                    (0..y.len()).for_each(|i| y[i] += x[i] * multipliers[i]);
                }
                self.write_output(output, y);
            }
            Op::WeightedSumBackward { term, gradient, input_gradient } => {
                let dy = self.read_gradient(gradient);
                let multipliers = compute_term_multipliers(term, samples);
                let dx = (0..dy.len()).map(|i| dy[i] * multipliers[i]).collect();
                self.write_gradient(&term.input, input_gradient, dx);
            }
            Op::Concat { inputs, output } => {
                let mut y = self.zeros_like(output.buffer);
                let mut channel_offset = 0;
                for input in inputs {
                    let x = self.read_input(input);
                    let channel_count = input.buffer.shape.channels;
                    let output_pixels = y.chunks_mut(output.buffer.shape.channels);
                    for (output_pixel, input_pixel) in output_pixels.zip(x.chunks(channel_count)) {
                        output_pixel[channel_offset..][..channel_count]
                            .copy_from_slice(input_pixel);
                    }
                    channel_offset += channel_count;
                }
                self.write_output(output, y);
            }
            Op::ConcatBackward { input, channel_offset, gradient, input_gradient } => {
                let dy = self.read_gradient(gradient);
                let channels = *channel_offset..channel_offset + input.buffer.shape.channels;
                let pixels = dy.chunks(gradient.buffer.shape.channels);
                let dx = pixels.flat_map(|pixel| &pixel[channels.clone()]).copied().collect();
                self.write_gradient(input, input_gradient, dx);
            }
            Op::ContrastNorm { input, epsilon, output } => {
                let mut y = self.read_input(input);
                for pixel in y.chunks_mut(input.buffer.shape.channels) {
                    let mean_square = pixel.iter().map(|x| x * x).sum::<f64>() / pixel.len() as f64;
                    pixel.iter_mut().for_each(|x| *x /= (mean_square + f64::from(*epsilon)).sqrt());
                }
                self.write_output(output, y);
            }
            Op::ImageNorm { input, epsilon, output } | Op::LayerNorm { input, epsilon, output } => {
                let shape = input.buffer.shape;
                let is_per_image = matches!(op, Op::ImageNorm { .. });
                let group_len = if is_per_image { shape.value_count() } else { shape.channels };
                let mut y = self.read_input(input);
                for group in y.chunks_mut(group_len) {
                    standardize_values(group, *epsilon);
                }
                self.write_output(output, y);
            }
            Op::LayerNormBackward { input, epsilon, gradient, input_gradient } => {
                let x = self.read_input(input);
                let dy = self.read_gradient(gradient);
                let channel_count = input.buffer.shape.channels;
                let pixels = x.chunks(channel_count).zip(dy.chunks(channel_count));
                let dx = pixels.flat_map(|(x, dy)| backpropagate_layer_norm(x, *epsilon, dy));
                self.write_gradient(input, input_gradient, dx.collect());
            }
            Op::Gate { input, gate, output } => {
                let y = self.apply_gate(self.read_input(input), input.buffer.shape, gate);
                self.write_output(output, y);
            }
            Op::GateBackward { input, gate, operand, gradient, input_gradient } => {
                let dy = self.read_gradient(gradient);
                let shape = input.buffer.shape;
                match operand {
                    GateOperand::Input => {
                        let dx = self.apply_gate(dy, shape, gate);
                        self.write_gradient(input, input_gradient, dx);
                    }
                    GateOperand::Gate => {
                        let x = self.read_input(input);
                        let mut dw = self.zeros_like(gate.buffer);
                        (0..x.len()).for_each(|i| dw[get_gate_index(shape, i)] += dy[i] * x[i]);
                        self.write_gradient(gate, input_gradient, dw);
                    }
                }
            }
            Op::BatchNorm { norm, scale, shift } => {
                self.buffers.run_batch_norm(norm, image_count, *scale, *shift);
            }
            &Op::BatchNormBackward { ref norm, sums, gamma_gradient, coefficients } => {
                let buffers = &mut self.buffers;
                buffers.run_batch_norm_backward(
                    norm,
                    image_count,
                    sums,
                    gamma_gradient,
                    coefficients,
                );
            }
            Op::Loss { logits, loss, accumulator, input_gradient } => {
                let mut values = to_f32(&self.read_input(logits));
                for (row, sample) in values.chunks_mut(logits.buffer.shape.channels).zip(samples) {
                    let [loss, correct_count] =
                        loss.compute_gradient(row, sample.label, image_count);
                    self.buffers[*accumulator][0] += loss;
                    self.buffers[*accumulator][1] += correct_count;
                }
                self.write_gradient(logits, input_gradient, to_f64(&values));
            }
            Op::Update(update) => update::apply_update(update, step, &mut self.buffers),
            Op::HostSync => {}
        }
    }

    /// Multiplies `values`, a batch of `shape`, by `gate`.
    fn apply_gate(&self, values: Vec<f64>, shape: Shape, gate: &FusedInput) -> Vec<f64> {
        let w = self.read_input(gate);
        values.iter().enumerate().map(|(i, x)| x * w[get_gate_index(shape, i)]).collect()
    }

    fn get_values(&self, buffer: ActivationBuffer) -> &[f64] {
        &self.activations[buffer.index][..self.image_count * buffer.shape.value_count()]
    }

    fn zeros_like(&self, buffer: ActivationBuffer) -> Vec<f64> {
        vec![0.0; self.get_values(buffer).len()]
    }

    /// Returns z = y · scale + shift for `input`.
    fn read_preactivation(&self, input: &FusedInput) -> Vec<f64> {
        let read_or = |buffer: Option<PersistentBuffer>, default, i: usize| {
            buffer.map_or(default, |buffer| f64::from(self.buffers[buffer][i % buffer.len]))
        };
        let values = self.get_values(input.buffer).iter().enumerate();
        values
            .map(|(i, y)| y * read_or(input.scale, 1.0, i) + read_or(input.shift, 0.0, i))
            .collect()
    }

    fn read_input(&self, input: &FusedInput) -> Vec<f64> {
        let preactivations = self.read_preactivation(input).into_iter();
        preactivations.map(|z| apply_activation(input.activation, z)).collect()
    }

    fn read_gradient(&self, gradient: &Gradient) -> Vec<f64> {
        let g = self.get_values(gradient.buffer);
        let Some((buffer, coefficients)) = gradient.norm else { return g.to_vec() };
        let y = self.get_values(buffer);
        let channel_count = buffer.shape.channels;
        let values = (0..g.len()).map(|i| {
            let [a, b, c] = [0, 1, 2].map(|row| {
                f64::from(self.buffers[coefficients][row * channel_count + i % channel_count])
            });
            a * g[i] + b * y[i] + c
        });
        values.collect()
    }

    fn write_output(&mut self, output: &Output, values: Vec<f64>) {
        self.write_with_sums(output, values, output.buffer);
    }

    /// Backpropagates `values` through the activation of `input`, and writes the result.
    fn write_gradient(
        &mut self,
        input: &FusedInput,
        destination: &GradientOutput,
        mut values: Vec<f64>,
    ) {
        for (i, z) in self.read_preactivation(input).into_iter().enumerate() {
            values[i] *= compute_derivative(input.activation, z);
            if destination.accumulate {
                values[i] += self.get_values(destination.output.buffer)[i];
            }
        }
        self.write_with_sums(&destination.output, values, input.buffer);
    }

    /// Writes `values`, their sums, and the sums of their products with `multiplicand`.
    fn write_with_sums(
        &mut self,
        output: &Output,
        values: Vec<f64>,
        multiplicand: ActivationBuffer,
    ) {
        self.activations[output.buffer.index][..values.len()].copy_from_slice(&values);
        let Some(sums) = output.sums else { return };
        let channel_count = output.buffer.shape.channels;
        let (mut sum, mut product_sum) = (vec![0.0; channel_count], vec![0.0; channel_count]);
        for (i, (value, y)) in values.iter().zip(self.get_values(multiplicand)).enumerate() {
            sum[i % channel_count] += value;
            product_sum[i % channel_count] += value * y;
        }
        self.buffers[sums.sum] = to_f32(&sum);
        self.buffers[sums.product_sum] = to_f32(&product_sum);
    }
}

fn to_f64(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

fn to_f32(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}
