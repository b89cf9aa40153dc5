//! 2×2 max pooling fused into an epilogue, for activations that no other operation reads.

use std::ops::Range;

use fearless_simd::prelude::*;
use flcnn_compute::{Activation, Axis, HostBuffers, Pool, Pooling, Shape, Window};

use super::nonlinearity::apply_activation;
use super::reader::AffineBlock;
use crate::block::{BlockFormat, ChannelBlock};
use crate::simd::prefetch_ahead;

pub struct FusedMaxPool {
    pub(super) input_shape: Shape,
    coefficients: Vec<AffineBlock>,
    has_relu: bool,
}

impl FusedMaxPool {
    /// Returns whether `pool` can be fused. Its nonlinearity must be monotonic, so that it commutes
    /// with the maximum.
    pub fn is_supported(pool: &Pool) -> bool {
        pool.kind == Pooling::Max
            && pool.window == Window::square(Axis::valid(2, 2))
            && matches!(pool.input.activation, None | Some(Activation::Relu))
    }

    pub fn new(Pool { input, .. }: &Pool, buffers: &HostBuffers) -> Self {
        let coefficients = AffineBlock::from_input(input, buffers);
        Self { input_shape: input.buffer.shape, coefficients, has_relu: input.activation.is_some() }
    }

    /// Pools two rows, whose pixels hold only the blocks in `block_range`, into the same blocks of
    /// the row `out`.
    #[inline(always)]
    pub(super) fn pool_rows<S: Simd, B: BlockFormat>(
        &self,
        simd: S,
        [top, bottom]: [&[ChannelBlock]; 2],
        block_range: Range<usize>,
        out: &mut [B],
    ) {
        let pixel_len = block_range.len();
        let has_relu = self.has_relu;
        for (block, affine) in self.coefficients[block_range.clone()].iter().enumerate() {
            let (scale, shift) = (affine.scale.load(simd), affine.shift.load(simd));
            let (mut src, mut dst) = (block, block_range.start + block);
            while dst < out.len() {
                let mut max = top[src].load(simd).mul_add(scale, shift);
                for neighbor in [&top[src + pixel_len], &bottom[src], &bottom[src + pixel_len]] {
                    max = max.max(neighbor.load(simd).mul_add(scale, shift));
                }
                prefetch_ahead(&out[dst]);
                if has_relu {
                    max = apply_activation(Some(Activation::Relu), max);
                }
                out[dst].store(max);
                (src, dst) = (src + 2 * pixel_len, dst + self.coefficients.len());
            }
        }
    }
}
