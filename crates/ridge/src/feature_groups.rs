//! Separate penalties for consecutive groups of features, such as the outputs of several units.
//!
//! Under one penalty, a group's influence is proportional to its feature count. Instead, the groups'
//! total weights form a geometric sequence, whose ratio is selected by cross-validation.

use std::iter::repeat_n;

use flcnn_runtime::Result;

/// The ratios are the powers of 2 with exponents up to this magnitude.
const MAX_RATIO_EXPONENT: i32 = 2;

/// Returns the penalty factor of each feature. Without groups, each of the `feature_count` is 1.
pub fn expand_factors(group_sizes: &[usize], factors: &[f32], feature_count: usize) -> Vec<f64> {
    let groups = factors.iter().zip(group_sizes);
    let mut expanded =
        Vec::from_iter(groups.flat_map(|(&factor, &size)| repeat_n(f64::from(factor), size)));
    expanded.resize(feature_count, 1.0);
    expanded
}

/// Returns each group's penalty factor if its total weight is `ratio` times the previous group's.
/// The reciprocals of the factors average 1 over all features.
fn compute_factors(group_sizes: &[usize], ratio: f64) -> Vec<f32> {
    let weights = Vec::from_iter((0..group_sizes.len()).map(|index| ratio.powi(index as i32)));
    let mean_weight = weights.iter().sum::<f64>() / group_sizes.iter().sum::<usize>() as f64;
    let compute_factor = |(&size, weight)| (size as f64 * mean_weight / weight) as f32;
    group_sizes.iter().zip(weights).map(compute_factor).collect()
}

/// Returns the group factors with the lowest loss, and their result. `evaluate` takes factors, and
/// returns a loss and a result. The search starts at equal weights and stops at a local minimum.
pub fn search_factors<T>(
    group_sizes: &[usize],
    mut evaluate: impl FnMut(&[f32]) -> Result<(f64, T)>,
) -> Result<(Vec<f32>, T)> {
    let mut best_factors = compute_factors(group_sizes, 1.0);
    let (mut min_loss, mut best_result) = evaluate(&best_factors)?;
    let equal_weights_loss = min_loss;
    for step in [1, -1] {
        if group_sizes.len() < 2 || min_loss < equal_weights_loss {
            break;
        }
        for exponent in 1..=MAX_RATIO_EXPONENT {
            let factors = compute_factors(group_sizes, 2f64.powi(step * exponent));
            let (loss, result) = evaluate(&factors)?;
            if loss >= min_loss {
                break;
            }
            (min_loss, best_factors, best_result) = (loss, factors, result);
        }
    }
    Ok((best_factors, best_result))
}
