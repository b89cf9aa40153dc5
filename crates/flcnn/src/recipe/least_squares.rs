//! The settings of closed-form stages: the ridge head, and the source of each convolution's
//! kernels.

use serde::{Deserialize, Serialize};

use super::ClassWeights;

/// The settings of a ridge regression head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LeastSquaresSolver {
    /// The L2 penalty per image, on standardized features. If `None`, it is selected by
    /// leave-one-out cross-validation on the training images.
    pub penalty: Option<f64>,
    /// The solution method. If `None`, it is the fastest method that fits the memory budget.
    pub form: Option<RidgeMethodKind>,
    /// The maximum number of conjugate gradient passes of the block method, after its first pass.
    pub passes: usize,
    /// The approximate maximum number of training images, subsampled evenly from each class.
    pub images: Option<usize>,
    /// The number of views of each image: the original, followed by augmented views.
    pub copies: usize,
    /// The sample weight of each class.
    pub class_weights: ClassWeights,
    /// Whether to keep the heads of the previous stage, and to solve their last layers jointly
    /// with the new head.
    pub join: bool,
    /// Whether to store the sufficient statistics in the model, which [`update`](crate::update)
    /// requires.
    pub keep_sums: bool,
}

impl Default for LeastSquaresSolver {
    fn default() -> Self {
        Self {
            penalty: None,
            form: None,
            passes: 6,
            images: None,
            copies: 1,
            class_weights: ClassWeights::default(),
            join: false,
            keep_sums: false,
        }
    }
}

/// A method of solving a ridge regression.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RidgeMethodKind {
    /// Factorizes the features × features Gram matrix.
    Primal,
    /// Factorizes the rows × rows Gram matrix.
    Dual,
    /// Runs conjugate gradients with a block-diagonal preconditioner.
    Blocks,
}

/// How a convolution's kernels are computed without gradients. `whitening` regularizes the patch
/// covariance: that fraction of the mean eigenvalue is added to each eigenvalue.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", deny_unknown_fields)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum KernelSource {
    /// Random kernels, as in an extreme learning machine. With `zero_mean`, the weights of each
    /// pair of an input and an output channel sum to 0 over the window.
    Random {
        #[serde(default)]
        zero_mean: bool,
    },
    /// The whitened principal components of the patches.
    Principal { whitening: f64 },
    /// The centroids of the whitened patches after `rounds` iterations of spherical k-means. Each
    /// output has standard deviation 1 and mean −`threshold`.
    Clusters { whitening: f64, rounds: usize, threshold: f64 },
    /// A supervised projection, for a 1×1 convolution. The unit's head reads the convolution's
    /// input. The outputs are the first `principal` principal components of the channels, followed
    /// by the directions that contribute most to the logits of that head.
    Head { whitening: f64, principal: usize },
}
