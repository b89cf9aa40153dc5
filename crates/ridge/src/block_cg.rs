//! Preconditioned conjugate gradients, with one independent system per class.

use flcnn_runtime::{Ranks, Result};

/// The iteration stops once every class's residual has shrunk by this factor.
const TOLERANCE: f64 = 1e-5;

/// Solves A · X = `rhs` for `class_count` columns, in at most `max_iterations`. `multiply` returns
/// A times its argument, and `precondition` applies an approximate inverse of A.
pub fn solve(
    rhs: Vec<f32>,
    class_count: usize,
    max_iterations: usize,
    ranks: &Ranks,
    mut multiply: impl FnMut(&[f32]) -> Result<Vec<f32>>,
    precondition: impl Fn(Vec<f32>) -> Vec<f32>,
) -> Result<Vec<f32>> {
    let dot_columns = |a: &[f32], b: &[f32]| {
        let mut dots = vec![0.0; class_count];
        for (index, (&a, &b)) in a.iter().zip(b).enumerate() {
            dots[index % class_count] += f64::from(a) * f64::from(b);
        }
        dots
    };
    // The denominator is zero for a class that has no rows or has converged.
    let divide = |a: &[f64], b: &[f64]| -> Vec<f32> {
        a.iter().zip(b).map(|(a, b)| if *b > 0.0 { (a / b) as f32 } else { 0.0 }).collect()
    };
    let mut residual = rhs;
    let mut solution = vec![0.0; residual.len()];
    let mut direction = precondition(residual.clone());
    let initial_norms = dot_columns(&residual, &direction);
    let mut norms = initial_norms.clone();
    for _ in 0..max_iterations {
        ranks.broadcast_slice(&mut direction);
        let product = multiply(&direction)?;
        let alphas = divide(&norms, &dot_columns(&direction, &product));
        for (index, alpha) in alphas.iter().cycle().take(solution.len()).enumerate() {
            solution[index] += alpha * direction[index];
            residual[index] -= alpha * product[index];
        }
        let preconditioned = precondition(residual.clone());
        let previous_norms = std::mem::replace(&mut norms, dot_columns(&residual, &preconditioned));
        let mut pairs = norms.iter().zip(&initial_norms);
        if ranks.broadcast(pairs.all(|(norm, initial)| *norm <= TOLERANCE.powi(2) * initial)) {
            break;
        }
        let betas = divide(&norms, &previous_norms);
        for ((direction, value), beta) in
            direction.iter_mut().zip(preconditioned).zip(betas.iter().cycle())
        {
            *direction = value + beta * *direction;
        }
    }
    Ok(solution)
}
