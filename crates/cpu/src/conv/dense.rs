//! Dense layers. Their weights are larger than their activations, so the threads partition the
//! weights instead of the batch.

use super::ConvArgs;
use crate::activations::{Destination, Reader};
use crate::elementwise::{read_contiguous, write_contiguous};
use crate::gemm::{Matrix, matmul};

pub fn forward(args: ConvArgs, destination: &mut Destination) {
    let ConvArgs { context, workspace, image_count, input, weights } = args;
    let (fan_in, fan_out) = (input.shape.value_count(), destination.shape().value_count());
    let x = workspace.packed.reserve_f32(image_count * fan_in);
    let y = workspace.transformed.reserve_f32(image_count * fan_out);
    read_contiguous(context, input, x);
    matmul(context, context.isa, Matrix::new(x, fan_in), Matrix::new(weights, fan_out), y);
    write_contiguous(context, y, destination);
}

pub fn backward(
    args: ConvArgs,
    gradient: &Reader,
    weight_gradient: &mut [f32],
    input_gradient: Option<&mut Destination>,
) {
    let ConvArgs { context, workspace, image_count, input, weights } = args;
    let isa = context.isa;
    let (fan_in, fan_out) = (input.shape.value_count(), gradient.shape.value_count());
    let x = workspace.packed.reserve_f32(image_count * fan_in);
    let gradients = workspace.transformed.reserve_f32(image_count * (fan_out + fan_in));
    let (dy, dx_transposed) = gradients.split_at_mut(image_count * fan_out);
    read_contiguous(context, input, x);
    read_contiguous(context, gradient, dy);
    let dy = Matrix::new(dy, fan_out);
    matmul(context, isa, Matrix::new(x, fan_in).transpose(), dy, weight_gradient);
    let Some(input_gradient) = input_gradient else { return };
    let dx = x;
    let weights = Matrix::new(weights, fan_out);
    // Transpose the smaller of the weights and the result. In bf16 the weights are packed in any
    // case, so transposing them adds little.
    if image_count < fan_out / if isa.allows_bf16() { 16 } else { 2 } {
        matmul(context, isa, weights, dy.transpose(), dx_transposed);
        Matrix::new(dx_transposed, image_count).transpose().copy_to(context, dx);
    } else {
        matmul(context, isa, dy, weights.transpose(), dx);
    }
    write_contiguous(context, dx, input_gradient);
}
