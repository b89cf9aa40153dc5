//! Vectorized activation functions and their derivatives.

use std::f32::consts::{LN_2, LOG2_E};

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use flcnn_compute::Activation;
use flcnn_compute::formulas::SQRT_EPSILON;

/// Evaluates `$body` with `$name` bound to `$activation`. The identity and ReLU get separate copies
/// of `$body`, so that their loops contain no branch.
macro_rules! specialize {
    ($activation:expr, $name:ident => $body:expr) => {
        match $activation {
            None => {
                let $name = None;
                $body
            }
            Some(flcnn_compute::Activation::Relu) => {
                let $name = Some(flcnn_compute::Activation::Relu);
                $body
            }
            $name => $body,
        }
    };
}
pub(super) use specialize;

#[inline(always)]
pub fn apply_activation<S: Simd>(activation: Option<Activation>, z: f32x16<S>) -> f32x16<S> {
    match activation {
        None => z,
        // With this operand order x86 propagates a NaN, which then reaches the loss.
        Some(Activation::Relu) => splat_like(z, 0.0).max(z),
        Some(Activation::Gelu) => {
            let (magnitude, tail) = evaluate_normal_tail(z);
            (-magnitude).mul_add(tail, splat_like(z, 0.0).max(z))
        }
        Some(Activation::Tanh) => sigmoid(z + z).mul_add(2.0, -1.0),
        Some(Activation::Sigmoid) => sigmoid(z),
        Some(Activation::Sqrt) => rectified_sqrt(z),
        Some(Activation::Silu) => z * sigmoid(z),
        Some(Activation::HardSwish) => z * hard_sigmoid(z),
        Some(Activation::HardSigmoid) => hard_sigmoid(z),
    }
}

/// Returns the z at which `activation` is smallest. It decreases up to that z, and then increases.
pub fn get_argmin(activation: Option<Activation>) -> f32 {
    use Activation::*;
    match activation {
        None | Some(Relu | Tanh | Sigmoid | Sqrt | HardSigmoid) => f32::NEG_INFINITY,
        Some(Gelu) => -0.751_791_5,
        Some(Silu) => -1.278_464_6,
        Some(HardSwish) => -1.5,
    }
}

/// Returns `gradient` times the derivative of `activation` at `z`.
#[inline(always)]
pub fn backpropagate_activation<S: Simd>(
    activation: Option<Activation>,
    z: f32x16<S>,
    gradient: f32x16<S>,
) -> f32x16<S> {
    match activation {
        None => gradient,
        Some(Activation::Relu) => z.simd_gt(0.0).select(gradient, splat_like(z, 0.0)),
        Some(Activation::Gelu) => {
            const FRAC_1_SQRT_2PI: f32 = 0.398_942_3;
            let (_, tail) = evaluate_normal_tail(z);
            let cdf = z.simd_lt(0.0).select(tail, splat_like(z, 1.0) - tail);
            let density = exp(z * z * -0.5) * FRAC_1_SQRT_2PI;
            gradient * z.mul_add(density, cdf)
        }
        Some(Activation::Tanh) => {
            let value = apply_activation(activation, z);
            gradient * value.mul_add(-value, 1.0)
        }
        Some(Activation::Sigmoid) => {
            let value = sigmoid(z);
            gradient * value.mul_add(-value, value)
        }
        Some(Activation::Sqrt) => {
            z.simd_gt(0.0).select(gradient * 0.5 / rectified_sqrt(z), splat_like(z, 0.0))
        }
        Some(Activation::Silu) => {
            let value = sigmoid(z);
            gradient * z.mul_add(value.mul_add(-value, value), value)
        }
        Some(Activation::HardSwish) => {
            let is_linear = z.abs().simd_lt(3.0);
            let outer_slope = z.simd_gt(0.0).select(splat_like(z, 1.0), splat_like(z, 0.0));
            gradient * is_linear.select(z.mul_add(1.0 / 3.0, 0.5), outer_slope)
        }
        Some(Activation::HardSigmoid) => {
            z.abs().simd_lt(3.0).select(gradient * (1.0 / 6.0), splat_like(z, 0.0))
        }
    }
}

/// Broadcasts `value`, using the SIMD token of `vector`.
#[inline(always)]
fn splat_like<S: Simd>(vector: f32x16<S>, value: f32) -> f32x16<S> {
    f32x16::splat(vector.token(), value)
}

/// Evaluates a polynomial at `x` by Horner's method. `coefficients` start at the highest power.
#[inline(always)]
fn evaluate_polynomial<S: Simd, const N: usize>(x: f32x16<S>, coefficients: [f32; N]) -> f32x16<S> {
    let mut value = splat_like(x, coefficients[0]);
    for i in 1..N {
        value = value.mul_add(x, coefficients[i]);
    }
    value
}

/// Computes eˣ = 2ⁿ·eʳ with |r| ≤ ln 2 / 2, using the Taylor series of eʳ.
#[inline(always)]
fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this constant leaves n + 127, the biased exponent of 2ⁿ, in the lowest bits.
    const ROUNDING_BIAS: f32 = (3 << 22) as f32 + 127.0;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = splat_like(x, 80.0).min(splat_like(x, -80.0).max(x));
    let biased = x.mul_add(LOG2_E, ROUNDING_BIAS);
    let r = (biased - ROUNDING_BIAS).mul_add(-LN_2, x);
    evaluate_polynomial(r, TAYLOR) * f32x16::from_bits(biased.to_bits() << 23)
}

#[inline(always)]
fn rectified_sqrt<S: Simd>(z: f32x16<S>) -> f32x16<S> {
    (splat_like(z, 0.0).max(z) + SQRT_EPSILON).sqrt()
}

#[inline(always)]
fn sigmoid<S: Simd>(z: f32x16<S>) -> f32x16<S> {
    (exp(-z) + 1.0).recip()
}

#[inline(always)]
fn hard_sigmoid<S: Simd>(z: f32x16<S>) -> f32x16<S> {
    splat_like(z, 1.0).min(splat_like(z, 0.0).max(z.mul_add(1.0 / 6.0, 0.5)))
}

/// Returns a = min(|z|, 6) and Φ(−a), where Φ is the standard normal CDF. The errors of Φ(−a) and
/// of a·Φ(−a) are below 1e-6.
#[inline(always)]
fn evaluate_normal_tail<S: Simd>(z: f32x16<S>) -> (f32x16<S>, f32x16<S>) {
    // A minimax fit of the 16th root of Φ(−a), so that no exponential or division is needed.
    const ROOT: [f32; 7] = [
        -1.983_212_5e-6,
        -2.769_964_7e-5,
        6.321_998_7e-4,
        -1.301_319_5e-3,
        -1.783_903e-2,
        -4.775_640_4e-2,
        0.957_603_34,
    ];
    let magnitude = splat_like(z, 6.0).min(z.abs());
    let mut tail = evaluate_polynomial(magnitude, ROOT);
    for _ in 0..4 {
        tail *= tail;
    }
    (magnitude, tail)
}
