//! The transforms of Winograd's algorithm on 6×6 tiles (Lavin and Gray 2016).
//!
//! N values are the coefficients of a polynomial, and their transform is its value at 0, ±a, ±b
//! and ∞. For any N, every transform of a kernel or of a destination tile is that evaluation or its
//! adjoint, so F(4×4, 3×3) and F(2×2, 5×5) use the same code.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

/// The side length of a transformed tile.
pub const TILE_SIZE: usize = 6;

pub trait InterpolationPoints {
    /// The points a and b.
    const POINTS: [f32; 2];
}

/// The cheapest points, and the only ones that transform integers exactly.
pub struct IntegerPoints;

impl InterpolationPoints for IntegerPoints {
    const POINTS: [f32; 2] = [1.0, 2.0];
}

/// A linear map that is applied to the columns of a tile and then to its rows.
pub trait Transform {
    const SRC_SIZE: usize;
    const DST_SIZE: usize;

    fn apply<S: Simd>(values: [S::f32s; TILE_SIZE]) -> [S::f32s; TILE_SIZE];
}

/// Bᵀ, the transform of the overlapping source tiles.
pub struct InputTransform<P>(PhantomData<P>);

impl<P: InterpolationPoints> Transform for InputTransform<P> {
    const SRC_SIZE: usize = TILE_SIZE;
    const DST_SIZE: usize = TILE_SIZE;

    #[inline(always)]
    fn apply<S: Simd>(d: [S::f32s; TILE_SIZE]) -> [S::f32s; TILE_SIZE] {
        let [a, b] = P::POINTS;
        let (even_a, odd_a) = (d[2].mul_add(-b * b, d[4]), d[1].mul_add(-b * b, d[3]));
        let (even_b, odd_b) = (d[2].mul_add(-a * a, d[4]), d[1].mul_add(-a * a, d[3]));
        [
            d[0].mul_add(-a * a, d[2]).mul_add(-b * b, even_b),
            odd_a.mul_add(a, even_a),
            odd_a.mul_add(-a, even_a),
            odd_b.mul_add(b, even_b),
            odd_b.mul_add(-b, even_b),
            odd_b.mul_add(-b * b, d[3].mul_add(-a * a, d[5])),
        ]
    }
}

/// In the row of [`Int16InputTransform`] with the largest gain, the coefficients of one sign sum to
/// 8, and the remaining coefficients to 2. Over both axes, the sums are 8·8 + 2·2 and 2·8·2.
pub const INPUT_TRANSFORM_GAINS: [f32; 2] = [68.0, 32.0];

/// [`InputTransform`] at the [`IntegerPoints`], for vectors of 16-bit integers.
pub struct Int16InputTransform;

impl Transform for Int16InputTransform {
    const SRC_SIZE: usize = TILE_SIZE;
    const DST_SIZE: usize = TILE_SIZE;

    #[inline(always)]
    fn apply<S: Simd>(mut values: [S::f32s; TILE_SIZE]) -> [S::f32s; TILE_SIZE] {
        let mut d = [values[0].bitcast::<S::i16s>(); TILE_SIZE];
        for i in 1..TILE_SIZE {
            d[i] = values[i].bitcast();
        }
        let (even_a, odd_a) = (d[4] - (d[2] << 2), d[3] - (d[1] << 2));
        let (even_b, odd_b) = (d[4] - d[2], d[3] - d[1]);
        let out = [
            even_b - ((d[2] - d[0]) << 2),
            even_a + odd_a,
            even_a - odd_a,
            even_b + (odd_b + odd_b),
            even_b - (odd_b + odd_b),
            d[5] - d[3] - (odd_b << 2),
        ];
        for i in 0..TILE_SIZE {
            values[i] = out[i].bitcast();
        }
        values
    }
}

/// The matrix G for `N`×`N` kernels if `KERNEL` is set, and otherwise A for `N`×`N` tiles.
pub struct Evaluation<P, const N: usize, const KERNEL: bool>(PhantomData<P>);

impl<P: InterpolationPoints, const N: usize, const KERNEL: bool> Transform
    for Evaluation<P, N, KERNEL>
{
    const SRC_SIZE: usize = N;
    const DST_SIZE: usize = TILE_SIZE;

    #[inline(always)]
    fn apply<S: Simd>(d: [S::f32s; TILE_SIZE]) -> [S::f32s; TILE_SIZE] {
        let mut out = [d[0], d[0], d[0], d[0], d[0], d[N - 1]];
        for (index, point) in P::POINTS.into_iter().enumerate() {
            // The sum of the even terms, and the sum of the odd terms divided by `point`.
            let mut sums = [d[0], d[1]];
            for power in 2..N {
                sums[power % 2] = d[power].mul_add(pow(point, power & !1), sums[power % 2]);
            }
            out[2 * index + 1] = sums[1].mul_add(point, sums[0]);
            out[2 * index + 2] = sums[1].mul_add(-point, sums[0]);
        }
        scale_kernel::<S, P, KERNEL>(out)
    }
}

/// The adjoint of [`Evaluation`]: Gᵀ or Aᵀ.
pub struct AdjointEvaluation<P, const N: usize, const KERNEL: bool>(PhantomData<P>);

impl<P: InterpolationPoints, const N: usize, const KERNEL: bool> Transform
    for AdjointEvaluation<P, N, KERNEL>
{
    const SRC_SIZE: usize = TILE_SIZE;
    const DST_SIZE: usize = N;

    #[inline(always)]
    fn apply<S: Simd>(values: [S::f32s; TILE_SIZE]) -> [S::f32s; TILE_SIZE] {
        let [a, b] = P::POINTS;
        let m = scale_kernel::<S, P, KERNEL>(values);
        let (sums_a, sums_b) = ([m[1] + m[2], m[1] - m[2]], [m[3] + m[4], m[3] - m[4]]);
        let mut out = m;
        out[0] += sums_a[0] + sums_b[0];
        for power in 1..N {
            let sum_a = sums_a[power % 2];
            let factor = pow(a, power);
            let partial = if power == N - 1 { sum_a.mul_add(factor, m[5]) } else { sum_a * factor };
            out[power] = sums_b[power % 2].mul_add(pow(b, power), partial);
        }
        out
    }
}

#[inline(always)]
fn pow(point: f32, power: usize) -> f32 {
    [1.0, point, point * point, point * point * point, point * point * point * point][power]
}

/// If `KERNEL` is set, divides `values` by the Lagrange interpolation denominators. The kernels
/// take this factor because there are fewer kernels than tiles.
#[inline(always)]
fn scale_kernel<S: Simd, P: InterpolationPoints, const KERNEL: bool>(
    mut values: [S::f32s; TILE_SIZE],
) -> [S::f32s; TILE_SIZE] {
    let [a2, b2] = [pow(P::POINTS[0], 2), pow(P::POINTS[1], 2)];
    let (divisor_a, divisor_b) = (2.0 * a2 * (a2 - b2), 2.0 * b2 * (b2 - a2));
    if KERNEL {
        for i in 0..TILE_SIZE {
            values[i] *= 1.0 / [a2 * b2, divisor_a, divisor_a, divisor_b, divisor_b, 1.0][i];
        }
    }
    values
}
