//! Plans convolutions as cuDNN calls, and dense layers as cuBLAS calls.

use flcnn_compute::*;

use super::launch::{Destination, LaunchBuilder};
use super::{BufferId, CHANNEL_ALIGNMENT, Call, Planner, Task, find_cached, pad_channel_count};
use crate::ffi::{BLAS_WORKSPACE_BYTES, ConvGeometry, ConvPass, Gemm, MatrixLayout, Result};

pub fn is_dense(convolution: &Convolution) -> bool {
    convolution.groups == 1 && convolution.window == Window::global(convolution.input.buffer.shape)
}

/// A convolution in the form that is passed to cuDNN or cuBLAS.
struct PreparedConv {
    convolution: Convolution,
    /// The materialized input. Asymmetric padding, which is slow in cuDNN, is already applied.
    input: ActivationBuffer,
    /// The window with the remaining padding.
    window: Window,
    output_shape: Shape,
    /// 1 if channels are padded: a grouped convolution then has block-diagonal weights.
    group_count: usize,
}

impl PreparedConv {
    fn inputs_per_group(&self) -> usize {
        pad_channel_count(self.input.shape) / self.group_count
    }

    fn packed_len(&self) -> usize {
        self.window.tap_count() * self.inputs_per_group() * pad_channel_count(self.output_shape)
    }
}

impl Planner<'_> {
    pub fn plan_conv(&mut self, convolution: &Convolution, output: Output) -> Result<()> {
        let conv = self.prepare_conv(convolution, output.buffer.shape);
        let needs_conversion =
            !is_dense(convolution) && self.get_storage(output.buffer).is_f32 != self.is_f32;
        let result = match needs_conversion {
            true => self.allocate_activation(conv.output_shape, self.is_f32),
            false => output.buffer,
        };
        let weights = self.pack_weights(&conv);
        self.plan_pass(&conv, ConvPass::Forward, conv.input, weights, result)?;
        if needs_conversion || output.sums.is_some() {
            let destination = Destination { stores_values: needs_conversion, ..output.into() };
            self.launch(c"copy_with_sums").tensor(result).submit_per_pixel(destination);
        }
        Ok(())
    }

    pub fn plan_conv_backward(
        &mut self,
        convolution: &Convolution,
        gradient: &Gradient,
        weight_gradient: PersistentBuffer,
        input_gradient: Option<GradientOutput>,
    ) -> Result<()> {
        let conv = self.prepare_conv(convolution, gradient.buffer.shape);
        let gradient = self.materialize_gradient(gradient);
        if let Some(input_gradient) = input_gradient {
            self.plan_input_gradient(&conv, gradient, (convolution.input, input_gradient).into())?;
        }
        let pass = ConvPass::WeightGradient;
        if is_dense(convolution) && conv.packed_len() == weight_gradient.len {
            return self.plan_pass(&conv, pass, conv.input, weight_gradient.into(), gradient);
        }
        let is_f32 = self.is_f32 || is_dense(convolution);
        let packed = self.allocate_values(conv.packed_len(), is_f32);
        self.plan_pass(&conv, pass, conv.input, packed, gradient)?;
        let launch =
            self.launch(c"unpack_weights").mut_pointer(weight_gradient).const_pointer(packed);
        launch.weight_layout(&conv, is_f32).submit_per_value(weight_gradient.len);
        Ok(())
    }

    fn plan_input_gradient(
        &mut self,
        conv: &PreparedConv,
        gradient: ActivationBuffer,
        destination: Destination,
    ) -> Result<()> {
        let weights = self.pack_weights(conv);
        let buffer = destination.output.buffer;
        let needs_crop = conv.input.shape != buffer.shape;
        let needs_epilogue = destination.accumulate || destination.forward_input.is_some();
        if !needs_crop && !needs_epilogue && self.is_library_compatible(buffer) {
            return self.plan_pass(conv, ConvPass::InputGradient, buffer, weights, gradient);
        }
        let result = self.allocate_activation(conv.input.shape, self.is_f32);
        self.plan_pass(conv, ConvPass::InputGradient, result, weights, gradient)?;
        if needs_crop {
            let Window { rows, columns } = conv.convolution.window;
            let offset = [rows, columns].map(|axis| -(axis.padding_before as isize));
            self.copy_regions(&[(result, 0)], offset, destination);
        } else {
            self.launch(c"write_gradient").tensor(result).submit_per_pixel(destination);
        }
        Ok(())
    }

    fn prepare_conv(&mut self, convolution: &Convolution, output_shape: Shape) -> PreparedConv {
        let mut input = self.materialize_input(&convolution.input);
        let mut window = convolution.window;
        let Window { rows, columns } = window;
        let shape = input.shape;
        if [rows, columns].iter().any(|axis| axis.padding_before != axis.padding_after) {
            input = find_cached(&self.cache.padded_inputs, &(input, window)).unwrap_or_else(|| {
                let height = rows.padding_before + shape.height + rows.padding_after;
                let width = columns.padding_before + shape.width + columns.padding_after;
                let padded =
                    self.allocate_activation(Shape { height, width, ..shape }, self.is_f32);
                let offset = [rows, columns].map(|axis| axis.padding_before as isize);
                self.copy_regions(&[(input, 0)], offset, padded.into());
                self.cache.padded_inputs.push(((input, window), padded));
                padded
            });
            let [rows, columns] = [rows, columns].map(|axis| Axis::valid(axis.size, axis.stride));
            window = Window { rows, columns };
        }
        let is_aligned = [shape, output_shape]
            .iter()
            .all(|shape| shape.channels.is_multiple_of(CHANNEL_ALIGNMENT));
        let group_count = if is_aligned { convolution.groups } else { 1 };
        PreparedConv { convolution: *convolution, input, window, output_shape, group_count }
    }

    /// Returns the weights in the library's layout. Constant weights are packed once, during setup.
    fn pack_weights(&mut self, conv: &PreparedConv) -> BufferId {
        let weights = conv.convolution.weights;
        let is_f32 = self.is_f32;
        find_cached(&self.cache.packed_weights, &weights).unwrap_or_else(|| {
            let packed = self.allocate_pinned(conv.packed_len(), is_f32);
            let launch = self.launch(c"pack_weights").const_pointer(weights).mut_pointer(packed);
            launch.weight_layout(conv, is_f32).submit_per_value(weights.len);
            if self.program.persistent_buffers[weights.index].is_constant {
                self.plan.setup_tasks.extend(self.plan.tasks.pop());
            }
            self.cache.packed_weights.push((weights, packed));
            packed
        })
    }

    /// Plans one `pass` of `y` = `x` ∗ `w`, which writes one of the three and reads the other two.
    fn plan_pass(
        &mut self,
        conv: &PreparedConv,
        pass: ConvPass,
        x: ActivationBuffer,
        w: BufferId,
        y: ActivationBuffer,
    ) -> Result<()> {
        let batch_size = self.program.batch_size;
        let [x, y] = [x, y].map(|buffer| self.get_storage(buffer));
        let output_len = pad_channel_count(conv.output_shape);
        if is_dense(&conv.convolution) {
            let input_len = conv.input.shape.pixel_count() * pad_channel_count(conv.input.shape);
            let [x_layout, w_layout, y_layout] =
                [(input_len, x.is_f32), (output_len, self.is_f32), (output_len, y.is_f32)].map(
                    |(row_stride, is_f32)| MatrixLayout {
                        row_stride,
                        is_f32,
                        is_transposed: false,
                    },
                );
            let (dimensions, layouts, [a, b, c]) = match pass {
                ConvPass::Forward => (
                    [batch_size, input_len, output_len],
                    [x_layout, w_layout, y_layout],
                    [x.id, w, y.id],
                ),
                ConvPass::InputGradient => (
                    [batch_size, output_len, input_len],
                    [y_layout, w_layout.transpose(), x_layout],
                    [y.id, w, x.id],
                ),
                ConvPass::WeightGradient => (
                    [input_len, batch_size, output_len],
                    [x_layout.transpose(), y_layout, MatrixLayout::f32(output_len)],
                    [x.id, y.id, w],
                ),
            };
            let workspace = self.allocate_bytes(BLAS_WORKSPACE_BYTES);
            self.plan_gemm(Gemm::new(dimensions, layouts), [a, b, c, workspace]);
            return Ok(());
        }
        let Window { rows, columns } = conv.window;
        let to_nhwc =
            |shape: Shape| [batch_size, shape.height, shape.width, pad_channel_count(shape)];
        let weight_shape = [output_len, rows.size, columns.size, conv.inputs_per_group()];
        let geometry = ConvGeometry {
            tensor_shapes: [to_nhwc(conv.input.shape), weight_shape, to_nhwc(conv.output_shape)],
            stride: [rows.stride, columns.stride],
            padding: [rows.padding_before, columns.padding_before],
            is_f32: self.is_f32,
        };
        self.validate_buffer_sizes()?;
        let workspace_bytes = self.gpu.lock()?.cudnn.prepare_convolution(geometry, pass)?;
        let workspace = self.allocate_bytes(workspace_bytes);
        let buffers = [x.id, w, y.id, workspace];
        let result = match pass {
            ConvPass::Forward => y.id,
            ConvPass::InputGradient => x.id,
            ConvPass::WeightGradient => w,
        };
        let call = Call::Convolution(geometry, pass, buffers);
        self.plan.tasks.push(Task {
            call,
            accesses: buffers.into(),
            writes: vec![result, workspace],
        });
        Ok(())
    }
}

impl LaunchBuilder<'_, '_> {
    /// Appends the fields of a `PackedWeights` that follow its pointer.
    fn weight_layout(self, conv: &PreparedConv, is_f32: bool) -> Self {
        let Convolution { input, window, groups, weights } = conv.convolution;
        let input_count = conv.inputs_per_group();
        let output_count = conv.output_shape.channels;
        let padded_output_count = pad_channel_count(conv.output_shape);
        // The strides of a tap, an input channel and an output channel.
        let strides = match is_dense(&conv.convolution) {
            true => [input_count * padded_output_count, padded_output_count, 1],
            false => [input_count, 1, window.tap_count() * input_count],
        };
        let launch =
            strides.into_iter().fold(self.flag(is_f32).unsigned(weights.len), Self::unsigned);
        let launch = launch.divisor(output_count).divisor(input.buffer.shape.channels / groups);
        launch.divisor(output_count * conv.group_count / groups).align()
    }
}
