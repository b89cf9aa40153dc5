//! Plans channel sums and batch norm. A batch norm kernel also reduces the partial sums that it
//! reads.

use std::ffi::CStr;

use flcnn_compute::*;

use super::launch::LaunchBuilder;
use super::{BufferId, Planner};

const REDUCTION_THREADS: usize = 128;

/// The contributions of `block_count` thread blocks to `sums`, stored in `buffer`.
pub struct PartialSums {
    pub sums: ChannelSums,
    pub buffer: BufferId,
    pub block_count: usize,
}

impl<'b> Planner<'b> {
    pub fn reduce_pending_sums(&mut self) {
        while let Some(partial) = self.pending_sums.pop() {
            let launch = self.launch(c"reduce_sums").channel_sums(partial.sums, Some(&partial));
            launch.submit(partial.sums.sum.len, REDUCTION_THREADS);
        }
    }

    pub fn plan_batch_norm(
        &mut self,
        norm: &BatchNorm,
        scale: PersistentBuffer,
        shift: PersistentBuffer,
    ) {
        let launch = self.launch_batch_norm(c"batch_norm_forward", norm.sums, norm);
        let launch = launch.const_pointer(norm.beta).mut_pointer(scale).mut_pointer(shift);
        launch.submit(norm.gamma.len, REDUCTION_THREADS);
    }

    pub fn plan_batch_norm_backward(
        &mut self,
        norm: &BatchNorm,
        sums: ChannelSums,
        gamma_gradient: PersistentBuffer,
        coefficients: PersistentBuffer,
    ) {
        let launch = self.launch_batch_norm(c"batch_norm_backward", sums, norm);
        let launch = launch.mut_pointer(gamma_gradient).mut_pointer(coefficients);
        launch.submit(norm.gamma.len, REDUCTION_THREADS);
    }

    /// Starts a launch of the kernel `name`, which reduces `sums`, after reducing all other sums.
    fn launch_batch_norm(
        &mut self,
        name: &'static CStr,
        sums: ChannelSums,
        norm: &BatchNorm,
    ) -> LaunchBuilder<'_, 'b> {
        let partial =
            self.pending_sums.extract_if(.., |partial| partial.sums.sum == sums.sum).next();
        self.reduce_pending_sums();
        let launch = self.launch(name).channel_sums(sums, partial.as_ref()).batch_pointer();
        let launch = launch.const_pointer(norm.sums.sum).const_pointer(norm.sums.product_sum);
        launch.const_pointer(norm.gamma).unsigned(norm.pixel_count).float(norm.epsilon)
    }
}

impl LaunchBuilder<'_, '_> {
    /// Appends a `ChannelSums`. If `partial` is `None`, `sums` are already reduced.
    fn channel_sums(self, sums: ChannelSums, partial: Option<&PartialSums>) -> Self {
        self.pointer(partial.map(|partial| partial.buffer), false)
            .pointer(Some(sums.sum.into()), partial.is_some())
            .pointer(Some(sums.product_sum.into()), partial.is_some())
            .unsigned(partial.map_or(0, |partial| partial.block_count))
            .align()
    }
}
