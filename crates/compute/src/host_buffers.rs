//! Persistent buffers in host memory, and the operations that access no other buffers.

use std::ops::{Index, IndexMut};

use crate::formulas::Moments;
use crate::{BatchNorm, BufferInit, ChannelSums, PersistentBuffer};

/// The persistent buffers of a program, for devices that compute on the host.
pub struct HostBuffers(Vec<Vec<f32>>);

impl HostBuffers {
    /// Takes ownership of the initial values in `buffers`.
    pub fn new(buffers: Vec<BufferInit>) -> Self {
        Self(buffers.into_iter().map(|buffer| buffer.values).collect())
    }

    /// Returns mutable references to `buffers`, which must be distinct.
    pub fn get_disjoint_mut<const N: usize>(
        &mut self,
        buffers: [PersistentBuffer; N],
    ) -> [&mut Vec<f32>; N] {
        let indices = buffers.map(|buffer| buffer.index);
        self.0.get_disjoint_mut(indices).expect("the buffers are distinct")
    }

    /// Runs [`Op::BatchNorm`](crate::Op::BatchNorm) on a batch of `image_count` images.
    pub fn run_batch_norm(
        &mut self,
        norm: &BatchNorm,
        image_count: usize,
        scale: PersistentBuffer,
        shift: PersistentBuffer,
    ) {
        for channel in 0..norm.gamma.len {
            let moments = self.compute_moments(norm, image_count, channel);
            [self[scale][channel], self[shift][channel]] = moments.to_affine(
                self[norm.gamma][channel],
                self[norm.beta][channel],
                norm.epsilon,
            );
        }
    }

    /// Runs [`Op::BatchNormBackward`](crate::Op::BatchNormBackward) on a batch of `image_count`
    /// images.
    pub fn run_batch_norm_backward(
        &mut self,
        norm: &BatchNorm,
        image_count: usize,
        sums: ChannelSums,
        gamma_gradient: PersistentBuffer,
        coefficients: PersistentBuffer,
    ) {
        let channel_count = norm.gamma.len;
        let value_count = (image_count * norm.pixel_count) as f64;
        for channel in 0..channel_count {
            let sums = [self[sums.sum][channel], self[sums.product_sum][channel]];
            let moments = self.compute_moments(norm, image_count, channel);
            let [derivative, channel_coefficients @ ..] =
                moments.backpropagate(self[norm.gamma][channel], norm.epsilon, sums, value_count);
            self[gamma_gradient][channel] = derivative;
            for (row, coefficient) in channel_coefficients.into_iter().enumerate() {
                self[coefficients][row * channel_count + channel] = coefficient;
            }
        }
    }

    fn compute_moments(&self, norm: &BatchNorm, image_count: usize, channel: usize) -> Moments {
        let read_sum = |buffer: PersistentBuffer| f64::from(self[buffer][channel]);
        let value_count = (image_count * norm.pixel_count) as f64;
        Moments::from_sums(read_sum(norm.sums.sum), read_sum(norm.sums.product_sum), value_count)
    }
}

impl Index<PersistentBuffer> for HostBuffers {
    type Output = Vec<f32>;

    fn index(&self, buffer: PersistentBuffer) -> &Vec<f32> {
        &self.0[buffer.index]
    }
}

impl IndexMut<PersistentBuffer> for HostBuffers {
    fn index_mut(&mut self, buffer: PersistentBuffer) -> &mut Vec<f32> {
        &mut self.0[buffer.index]
    }
}
