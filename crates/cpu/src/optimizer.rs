//! The optimizer kernels. SGD and Adam make a single pass over the weights.

use fearless_simd::dispatch;
use flcnn_compute::formulas::{MUON_EPSILON, NEWTON_SCHULZ_COEFFICIENTS};
use flcnn_compute::{HostBuffers, OptimizerKind, Step, Update};

use crate::block::LANES;
use crate::gemm::{Matrix, matmul};
use crate::memory::AlignedBuffer;
use crate::parallel::ParallelContext;

/// The number of Newton–Schulz iterations after which the Gram matrix is recomputed from X. Each
/// iteration without recomputation amplifies its rounding error twelvefold.
const RESTART_INTERVAL: usize = 3;

/// The minimum number of weights per thread.
const MIN_CHUNK_LEN: usize = 1 << 13;

/// Applies one optimizer step to the weights of `update`.
pub fn apply_update(
    context: &mut ParallelContext,
    scratch: &mut AlignedBuffer,
    update: &Update,
    step: Step,
    buffers: &mut HostBuffers,
) {
    let Update { weights, gradient, velocity, momentum, .. } = *update;
    let learning_rate = update.learning_rate * step.learning_rate_factor;
    let level = context.isa.level();
    let chunk_len =
        weights.len.div_ceil(context.thread_count()).max(MIN_CHUNK_LEN).next_multiple_of(LANES);
    match update.optimizer {
        OptimizerKind::Sgd { weight_decay, nesterov } => {
            let operands = buffers.get_disjoint_mut([weights, gradient, velocity]);
            let [w, g, v] = operands.map(|values| values.chunks_mut(chunk_len));
            context.run_tasks(w.zip(g).zip(v), |_, ((w, g), v)| {
                dispatch!(level, _ => for ((w, g), v) in w.iter_mut().zip(g).zip(v) {
                    let g = *g + weight_decay * *w;
                    *v = momentum * *v + g;
                    *w -= learning_rate * if nesterov { g + momentum * *v } else { *v };
                });
            });
        }
        OptimizerKind::Adam {
            second_moment,
            beta2,
            epsilon,
            epsilon_before_correction,
            weight_decay,
        } => {
            // The bias corrections are folded into the step size and epsilon.
            let correction = |beta: f32| 1.0 - f64::from(beta).powf(step.update_count.into());
            let sqrt_correction = correction(beta2).sqrt();
            let step_size = learning_rate * (sqrt_correction / correction(momentum)) as f32;
            let epsilon =
                if epsilon_before_correction { epsilon } else { epsilon * sqrt_correction as f32 };
            let decay_factor = 1.0 - learning_rate * weight_decay;
            let operands = buffers.get_disjoint_mut([weights, gradient, velocity, second_moment]);
            let [w, g, v, s] = operands.map(|values| values.chunks_mut(chunk_len));
            context.run_tasks(w.zip(g).zip(v).zip(s), |_, (((w, g), v), s)| {
                // Local copies cannot alias the buffers, so the loop need not reload them.
                let (momentum, beta2, decay_factor, step_size, epsilon) =
                    (momentum, beta2, decay_factor, step_size, epsilon);
                dispatch!(level, _ => for (((w, g), v), s) in w.iter_mut().zip(g).zip(v).zip(s) {
                    *v = momentum * *v + (1.0 - momentum) * *g;
                    *s = beta2 * *s + (1.0 - beta2) * *g * *g;
                    *w = decay_factor * *w - step_size * *v / (s.sqrt() + epsilon);
                });
            });
        }
        OptimizerKind::Muon { column_count, iteration_count } => {
            let [w, g, v] = buffers.get_disjoint_mut([weights, gradient, velocity]);
            let scratch = scratch.reserve_f32(2 * w.len() + 4 * column_count * column_count);
            let (iterates, square_matrices) = scratch.split_at_mut(2 * w.len());
            let (mut x, mut next_x) = iterates.split_at_mut(w.len());
            for ((x, g), v) in x.iter_mut().zip(&*g).zip(v) {
                *v = momentum * *v + g;
                *x = g + momentum * *v;
            }
            let inverse_norm = compute_inverse_norm(x);
            x.iter_mut().for_each(|x| *x *= inverse_norm);
            for iteration in (0..iteration_count).step_by(RESTART_INTERVAL) {
                let count = RESTART_INTERVAL.min(iteration_count - iteration);
                run_newton_schulz(context, x, column_count, count, square_matrices, next_x);
                std::mem::swap(&mut x, &mut next_x);
            }
            let weight_scale = (column_count as f32).sqrt() * compute_inverse_norm(w);
            w.iter_mut().zip(x).for_each(|(w, x)| *w = weight_scale * *w - learning_rate * *x);
        }
    }
}

/// Runs `iteration_count` iterations of X ← XF, with F = aI + bS + cS² and S = XᵀX, and stores the
/// result in `out`. The next S is FSF, so only the first and the last GEMM involve the tall matrix
/// `x`. `scratch` must hold four matrices of the size of S.
fn run_newton_schulz(
    context: &mut ParallelContext,
    x: &[f32],
    column_count: usize,
    iteration_count: usize,
    scratch: &mut [f32],
    out: &mut [f32],
) {
    let [a, b, c] = NEWTON_SCHULZ_COEFFICIENTS;
    let isa = context.isa.without_bf16();
    let mut matrices = scratch.chunks_mut(column_count * column_count);
    let [s, factor, mut factor_product, mut temporary] =
        [(); 4].map(|()| matrices.next().expect("scratch holds four square matrices"));
    let x_matrix = Matrix::new(x, column_count);
    matmul(context, isa, x_matrix.transpose(), x_matrix, s);
    let mut multiply = |lhs: &[f32], rhs: &[f32], out: &mut [f32]| {
        matmul(context, isa, Matrix::new(lhs, column_count), Matrix::new(rhs, column_count), out);
    };
    for iteration in 1..=iteration_count {
        multiply(s, s, factor);
        factor.iter_mut().zip(&*s).for_each(|(factor, s)| *factor = b * s + c * *factor);
        factor.iter_mut().step_by(column_count + 1).for_each(|diagonal| *diagonal += a);
        if iteration == 1 {
            factor_product.copy_from_slice(factor);
        } else {
            multiply(factor_product, factor, temporary);
            std::mem::swap(&mut factor_product, &mut temporary);
        }
        if iteration < iteration_count {
            multiply(s, factor, temporary);
            multiply(factor, temporary, s);
        }
    }
    multiply(x, factor_product, out);
}

/// Returns 1 / (the L2 norm of `values` + [`MUON_EPSILON`]).
fn compute_inverse_norm(values: &[f32]) -> f32 {
    // Independent accumulators let the compiler vectorize the loop.
    let mut sums = [0.0; LANES];
    for chunk in values.chunks(LANES) {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value * value);
    }
    1.0 / (sums.iter().sum::<f32>().sqrt() + MUON_EPSILON)
}
