//! Closed-form convolution kernels: PCA, k-means and a supervised projection. Each is computed in
//! the eigenbasis of the patch covariance.

use faer::{Mat, MatRef};
use flcnn_compute::formulas::argmax;
use flcnn_ridge::{compute_eigendecomposition, to_row_major};
use flcnn_runtime::Result;

use super::patches::Patches;
use crate::events::Reporter;
use crate::recipe::KernelSource;

/// Returns the kernel and the bias of a convolution with `filter_count` output channels.
/// `head_weights` is the last matrix of the unit's head, as pixels × input channels ×
/// `class_count`.
pub fn compute_kernels(
    source: KernelSource,
    patches: &Patches,
    filter_count: usize,
    head_weights: &[f32],
    class_count: usize,
    reporter: &Reporter,
) -> Result<[Vec<f32>; 2]> {
    let (variances, eigenvectors) = compute_eigendecomposition(patches.compute_covariance())?;
    let patch_length = variances.len();
    let mean_variance = variances.iter().sum::<f32>() / patch_length as f32;
    // The regularized inverse standard deviation. The last term keeps constant patches finite.
    let compute_whitening_scale = |variance: f32, whitening: f64| {
        (variance + whitening as f32 * mean_variance + 1e-8).sqrt().recip()
    };
    let mut bias_offset = 0.0;
    let eigenbasis_filters = match source {
        KernelSource::Random { .. } => unreachable!("random kernels need no patches"),
        KernelSource::Principal { whitening } => {
            Mat::from_fn(patch_length, filter_count, |component, filter| {
                f32::from(component == filter)
                    * compute_whitening_scale(variances[component], whitening)
            })
        }
        KernelSource::Clusters { whitening, rounds, threshold } => {
            bias_offset = threshold as f32;
            let scales = Vec::from_iter(
                variances.iter().map(|&variance| compute_whitening_scale(variance, whitening)),
            );
            let whitened = scale_rows(eigenvectors.transpose(), &scales) * &patches.centered;
            let centroids =
                run_spherical_kmeans(whitened.as_ref(), filter_count, rounds, reporter)?;
            let mut filters = scale_rows(centroids.as_ref(), &scales);
            for mut filter in filters.col_iter_mut() {
                let variance = compute_output_variance(filter.as_ref().iter(), &variances);
                filter /= f64::from(variance + 1e-4).sqrt();
            }
            filters
        }
        KernelSource::Head { whitening, principal } => {
            let mut filters = compute_supervised_projection(
                &eigenvectors,
                &variances,
                head_weights,
                class_count,
                principal.min(filter_count),
                filter_count,
            )?;
            for mut filter in filters.col_iter_mut() {
                let variance = compute_output_variance(filter.as_ref().iter(), &variances);
                filter *= f64::from(compute_whitening_scale(variance, whitening));
            }
            filters
        }
    };
    let filters = eigenvectors * eigenbasis_filters;
    let mean_outputs = MatRef::from_row_major_slice(&patches.mean, 1, patch_length) * &filters;
    let bias = mean_outputs.row(0).iter().map(|mean| -mean - bias_offset).collect();
    Ok([to_row_major(filters.as_ref()), bias])
}

/// Returns the output variance of `filter` on uncorrelated inputs with the given `variances`.
fn compute_output_variance<'a>(filter: impl Iterator<Item = &'a f32>, variances: &[f32]) -> f32 {
    filter.zip(variances).map(|(weight, variance)| weight * weight * variance).sum()
}

fn scale_rows(matrix: MatRef<f32>, scales: &[f32]) -> Mat<f32> {
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |row, column| matrix[(row, column)] * scales[row])
}

fn normalize_columns(mut matrix: Mat<f32>) -> Mat<f32> {
    matrix.col_iter_mut().for_each(|mut column| column /= f64::from(column.norm_l2()) + 1e-20);
    matrix
}

/// Returns `cluster_count` centroids of the columns of `points`, by spherical k-means with the
/// damped updates of Coates and Ng (2012). The first points are the initial centroids.
fn run_spherical_kmeans(
    points: MatRef<f32>,
    cluster_count: usize,
    iteration_count: usize,
    reporter: &Reporter,
) -> Result<Mat<f32>> {
    const POINTS_PER_CHUNK: usize = 1024;
    let mut centroids = normalize_columns(points.subcols(0, cluster_count).to_owned());
    for _ in 0..iteration_count {
        let mut updated = centroids.clone();
        for start in (0..points.ncols()).step_by(POINTS_PER_CHUNK) {
            reporter.check_cancelled()?;
            let chunk = points.subcols(start, POINTS_PER_CHUNK.min(points.ncols() - start));
            let similarities = centroids.transpose() * chunk;
            for (index, point) in chunk.col_iter().enumerate() {
                let nearest = argmax(similarities.col_as_slice(index));
                let pairs = updated.col_as_slice_mut(nearest).iter_mut().zip(point.iter());
                pairs.for_each(|(sum, value)| *sum += similarities[(nearest, index)] * value);
            }
        }
        centroids = normalize_columns(updated);
    }
    Ok(centroids)
}

/// Returns `direction_count` uncorrelated unit vectors in the eigenbasis: the first
/// `principal_count` principal components, followed by the directions in the residual subspace that
/// contribute the most variance to the logits of the head.
fn compute_supervised_projection(
    eigenvectors: &Mat<f32>,
    variances: &[f32],
    head_weights: &[f32],
    class_count: usize,
    principal_count: usize,
    direction_count: usize,
) -> Result<Mat<f32>> {
    let channel_count = variances.len();
    let residual_count = channel_count - principal_count;
    let supervised_count = direction_count - principal_count;
    let mut directions = Mat::identity(channel_count, direction_count);
    if supervised_count == 0 {
        return Ok(directions);
    }
    // Components with almost no variance are mostly rounding error, which must not be amplified.
    let epsilon = 1e-5 * variances[0] + 1e-20;
    let stds = Vec::from_iter(
        variances[principal_count..].iter().map(|variance| (variance + epsilon).sqrt()),
    );
    let unwhitening =
        scale_rows(eigenvectors.subcols(principal_count, residual_count).transpose(), &stds);
    let mut sensitivity = Mat::<f32>::zeros(residual_count, residual_count);
    for pixel_weights in head_weights.chunks(channel_count * class_count) {
        let jacobian =
            &unwhitening * MatRef::from_row_major_slice(pixel_weights, channel_count, class_count);
        sensitivity += &jacobian * jacobian.transpose();
    }
    // If `sensitivity` has too low a rank, this term selects the next principal components.
    let tie_breaker = 1e-4 * sensitivity.diagonal().column_vector().sum() / stds[0].powi(2) + 1e-20;
    (0..residual_count)
        .for_each(|index| sensitivity[(index, index)] += tie_breaker * stds[index].powi(2));
    let inverse_stds = Vec::from_iter(stds.iter().map(|std| std.recip()));
    let (_, whitened_directions) = compute_eigendecomposition(sensitivity)?;
    let supervised = scale_rows(whitened_directions.subcols(0, supervised_count), &inverse_stds);
    directions
        .submatrix_mut(principal_count, principal_count, residual_count, supervised_count)
        .copy_from(normalize_columns(supervised));
    Ok(directions)
}
