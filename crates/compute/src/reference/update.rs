//! The naive definition of each optimizer.

use super::{to_f32, to_f64};
use crate::formulas::{MUON_EPSILON, NEWTON_SCHULZ_COEFFICIENTS};
use crate::{HostBuffers, OptimizerKind, Step, Update};

/// Runs `update`. Below, `w`, `g`, `v` and `s` are the weights, the gradient, the velocity and the
/// second moment.
pub fn apply_update(update: &Update, step: Step, buffers: &mut HostBuffers) {
    let [mut w, g, mut v] =
        [update.weights, update.gradient, update.velocity].map(|buffer| to_f64(&buffers[buffer]));
    let learning_rate = f64::from(update.learning_rate * step.learning_rate_factor);
    let momentum = f64::from(update.momentum);
    match update.optimizer {
        OptimizerKind::Sgd { weight_decay, nesterov } => {
            for i in 0..w.len() {
                let g = g[i] + f64::from(weight_decay) * w[i];
                v[i] = momentum * v[i] + g;
                w[i] -= learning_rate * if nesterov { g + momentum * v[i] } else { v[i] };
            }
        }
        OptimizerKind::Adam {
            second_moment,
            beta2,
            epsilon,
            epsilon_before_correction,
            weight_decay,
        } => {
            let [beta2, epsilon, weight_decay] = [beta2, epsilon, weight_decay].map(f64::from);
            let [correction1, correction2] =
                [momentum, beta2].map(|beta| 1.0 - beta.powf(step.update_count.into()));
            let mut s = to_f64(&buffers[second_moment]);
            for i in 0..w.len() {
                v[i] = momentum * v[i] + (1.0 - momentum) * g[i];
                s[i] = beta2 * s[i] + (1.0 - beta2) * g[i] * g[i];
                let denominator = match epsilon_before_correction {
                    true => (s[i].sqrt() + epsilon) / correction2.sqrt(),
                    false => (s[i] / correction2).sqrt() + epsilon,
                };
                w[i] -= learning_rate * (weight_decay * w[i] + v[i] / correction1 / denominator);
            }
            buffers[second_moment] = to_f32(&s);
        }
        OptimizerKind::Muon { column_count, iteration_count } => {
            (0..v.len()).for_each(|i| v[i] = momentum * v[i] + g[i]);
            let nesterov = Vec::from_iter((0..v.len()).map(|i| g[i] + momentum * v[i]));
            let direction = (0..iteration_count)
                .fold(normalize(&nesterov), |x, _| iterate_newton_schulz(&x, column_count));
            let target_norm = (column_count as f64).sqrt();
            let pairs = normalize(&w).into_iter().zip(direction);
            w = pairs.map(|(w, direction)| w * target_norm - learning_rate * direction).collect();
        }
    }
    buffers[update.weights] = to_f32(&w);
    buffers[update.velocity] = to_f32(&v);
}

/// Returns `values` scaled to unit L2 norm.
fn normalize(values: &[f64]) -> Vec<f64> {
    let norm = values.iter().map(|value| value * value).sum::<f64>().sqrt();
    values.iter().map(|value| value / (norm + f64::from(MUON_EPSILON))).collect()
}

/// Returns aX + bXS + cXS², with S = XᵀX, for the row-major matrix `x` with `n` columns.
fn iterate_newton_schulz(x: &[f64], n: usize) -> Vec<f64> {
    let [a, b, c] = NEWTON_SCHULZ_COEFFICIENTS.map(f64::from);
    let s: Vec<f64> =
        (0..n * n).map(|i| x.chunks(n).map(|row| row[i / n] * row[i % n]).sum()).collect();
    let multiply_by_s = |lhs: &[f64]| -> Vec<f64> {
        let dot = |row: &[f64], j| (0..n).map(|k| row[k] * s[k * n + j]).sum::<f64>();
        lhs.chunks(n).flat_map(|row| (0..n).map(move |j| dot(row, j))).collect()
    };
    let xs = multiply_by_s(x);
    let xss = multiply_by_s(&xs);
    (0..x.len()).map(|i| a * x[i] + b * xs[i] + c * xss[i]).collect()
}
