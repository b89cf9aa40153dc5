//! Load-time planning: selects each convolution's algorithm, and fuses max pools into the preceding
//! convolution.

use flcnn_compute::{Op, Output, PersistentBuffer, Pool, Program};

use crate::activations::FusedMaxPool;
use crate::conv::{BackwardPlan, ForwardPlan, Geometry};
use crate::parallel::ParallelContext;

pub enum OpPlan {
    /// If a pool is fused, the operation writes the pool's output.
    Conv(Box<ForwardPlan>, Option<Pool>),
    ConvBackward(Box<BackwardPlan>),
    None,
}

/// Rewrites the operations of `program`, and returns one plan per remaining operation. Frees the
/// constant weights that a plan has prepacked and no other operation reads.
pub fn plan_program(program: &mut Program, context: &ParallelContext) -> Vec<OpPlan> {
    let mut ops = Vec::new();
    let mut plans = Vec::new();
    let mut remaining = &program.ops[..];
    while let Some(op) = remaining.split_off_first() {
        let mut op = op.clone();
        plans.push(match &mut op {
            Op::Conv { convolution, output } => {
                let weights = &program.persistent_buffers[convolution.weights.index];
                let constant_weights = weights.is_constant.then_some(&weights.values[..]);
                let geometry = Geometry::new(convolution, output.buffer.shape);
                let plan = ForwardPlan::new(geometry, constant_weights, context);
                if plan.has_prepacked_weights() && count_uses(program, convolution.weights) == 1 {
                    program.persistent_buffers[convolution.weights.index].values = Vec::new();
                }
                let fused = find_fusable_pool(program, output, remaining)
                    .filter(|_| plan.supports_fused_pool());
                if let Some((_, pool_output)) = fused {
                    *output = pool_output;
                    remaining = &remaining[1..];
                }
                OpPlan::Conv(Box::new(plan), fused.map(|(pool, _)| pool))
            }
            Op::ConvBackward { convolution, gradient, .. } => {
                let geometry = Geometry::new(convolution, gradient.buffer.shape);
                OpPlan::ConvBackward(Box::new(BackwardPlan::new(geometry, context.isa)))
            }
            _ => OpPlan::None,
        });
        ops.push(op);
    }
    program.ops = ops;
    plans
}

/// Returns the number of convolutions, forward or backward, that read `weights`.
fn count_uses(program: &Program, weights: PersistentBuffer) -> usize {
    let reads_weights = |op: &&Op| match op {
        Op::Conv { convolution, .. } | Op::ConvBackward { convolution, .. } => {
            convolution.weights == weights
        }
        _ => false,
    };
    program.ops.iter().filter(reads_weights).count()
}

/// Returns the first of `next_ops` with its output, if it is a pool that [`FusedMaxPool`] supports
/// and the only consumer of `output`.
fn find_fusable_pool(
    program: &Program,
    output: &Output,
    next_ops: &[Op],
) -> Option<(Pool, Output)> {
    let [Op::Pool { pool, output: pool_output }, later_ops @ ..] = next_ops else { return None };
    let has_other_consumer = program.host_visible.contains(&output.buffer)
        || later_ops.iter().any(|op| op.list_activations().contains(&output.buffer));
    let has_sums = output.sums.or(pool_output.sums).is_some();
    let is_supported = pool.input.buffer == output.buffer && FusedMaxPool::is_supported(pool);
    (is_supported && !has_other_consumer && !has_sums).then_some((*pool, *pool_output))
}
