//! Plans the optimizer steps.

use std::ffi::CStr;

use flcnn_compute::formulas::NEWTON_SCHULZ_COEFFICIENTS;
use flcnn_compute::{OptimizerKind, Update};

use super::Planner;
use super::launch::LaunchBuilder;
use crate::ffi::{BLAS_WORKSPACE_BYTES, Gemm, MatrixLayout};

impl<'b> Planner<'b> {
    pub fn plan_update(&mut self, update: &Update) {
        self.reduce_pending_sums();
        let len = update.weights.len;
        match update.optimizer {
            OptimizerKind::Sgd { weight_decay, nesterov } => {
                let launch = self.launch_update(c"sgd_step", update);
                launch.float(weight_decay).flag(nesterov).submit_per_value(len)
            }
            OptimizerKind::Adam {
                second_moment,
                beta2,
                epsilon,
                epsilon_before_correction,
                weight_decay,
            } => {
                let launch = self.launch_update(c"adam_step", update).mut_pointer(second_moment);
                let launch = launch.float(beta2).float(epsilon).flag(epsilon_before_correction);
                launch.float(weight_decay).submit_per_value(len)
            }
            OptimizerKind::Muon { column_count, iteration_count } => {
                self.plan_muon(update, column_count, iteration_count)
            }
        }
    }

    fn plan_muon(&mut self, update: &Update, column_count: usize, iteration_count: usize) {
        let len = update.weights.len;
        let row_count = len / column_count;
        let gram_len = column_count * column_count;
        let [mut x, mut next_x, gram, gram_squared, partial_norms] =
            [len, len, gram_len, gram_len, 2 * self.count_blocks(len)]
                .map(|len| self.allocate_values(len, true));
        let launch = self.launch_update(c"muon_update_velocity", update).mut_pointer(x);
        launch.mut_pointer(partial_norms).submit_per_value(len);
        let target_norm = (column_count as f32).sqrt();
        let launch = self.launch_update(c"muon_rescale", update).mut_pointer(x);
        launch.const_pointer(partial_norms).float(target_norm).submit_per_value(len);

        let [a, b, c] = NEWTON_SCHULZ_COEFFICIENTS;
        let workspace = self.allocate_bytes(BLAS_WORKSPACE_BYTES);
        let layout = MatrixLayout::f32(column_count);
        let allow_tf32 = !self.is_f32;
        let describe_gemm = |m, k, lhs| Gemm {
            allow_tf32,
            ..Gemm::new([m, k, column_count], [lhs, layout, layout])
        };
        for _ in 0..iteration_count {
            let gemm = describe_gemm(column_count, row_count, layout.transpose());
            self.plan_gemm(gemm, [x, x, gram, workspace]);
            let gemm = describe_gemm(column_count, column_count, layout);
            self.plan_gemm(gemm, [gram, gram, gram_squared, workspace]);
            let launch =
                self.launch(c"muon_polynomial").mut_pointer(gram).const_pointer(gram_squared);
            launch.unsigned(column_count).float(a).float(b).float(c).submit_per_value(gram_len);
            let gemm = describe_gemm(row_count, column_count, layout);
            self.plan_gemm(gemm, [x, gram, next_x, workspace]);
            (x, next_x) = (next_x, x);
        }
        self.launch_update(c"muon_step", update).const_pointer(x).submit_per_value(len);
    }

    /// Starts a launch of the kernel `name`, whose first parameter is an `Update`.
    fn launch_update(&mut self, name: &'static CStr, update: &Update) -> LaunchBuilder<'_, 'b> {
        let Update { weights, gradient, velocity, momentum, learning_rate, .. } = *update;
        let launch = self.launch(name).batch_pointer().mut_pointer(weights).const_pointer(gradient);
        launch
            .mut_pointer(velocity)
            .unsigned(weights.len)
            .float(momentum)
            .float(learning_rate)
            .align()
    }
}
