//! Lowers a recipe's optimizer to update operations at the end of a program.

use flcnn_compute::{Op, OptimizerKind, PersistentBuffer, Program, Update};
use flcnn_model::{Parameter, ParameterKind};

use crate::recipe::{Adam, Optimizer};

/// Returns the buffers that persist between steps: the updated weights and the optimizer state.
pub fn collect_checkpoint_tensors(program: &Program) -> Vec<PersistentBuffer> {
    let mut buffers = Vec::new();
    for op in &program.ops {
        let Op::Update(update) = op else { continue };
        buffers.extend([update.weights, update.velocity]);
        if let OptimizerKind::Adam { second_moment, .. } = update.optimizer {
            buffers.push(second_moment);
        }
    }
    buffers
}

/// Appends the update of `parameter` to `program`, unless `optimizer` keeps that parameter
/// constant.
pub fn append_update(program: &mut Program, parameter: &Parameter, optimizer: &Optimizer) {
    let Parameter { ref tensor, weights, gradient, .. } = *parameter;
    let has_decay = matches!(tensor.kind, ParameterKind::Kernel | ParameterKind::Matrix);
    let select_decay = |weight_decay: f64| if has_decay { weight_decay as f32 } else { 0.0 };
    let mut lower_adam = |Adam { lr, betas, epsilon, early_epsilon, weight_decay }| {
        let kind = OptimizerKind::Adam {
            second_moment: program.add_zeros(weights.len),
            beta2: betas[1] as f32,
            epsilon: epsilon as f32,
            epsilon_before_correction: early_epsilon,
            weight_decay: select_decay(weight_decay),
        };
        (lr, betas[0], kind)
    };
    let (learning_rate, momentum, kind) = match (*optimizer, tensor.kind) {
        (Optimizer::Adam(adam), _) => lower_adam(adam),
        (Optimizer::Sgd(sgd), _) => {
            let weight_decay = select_decay(sgd.weight_decay);
            (sgd.lr, sgd.momentum, OptimizerKind::Sgd { weight_decay, nesterov: sgd.nesterov })
        }
        (Optimizer::Muon(muon), ParameterKind::Kernel) => {
            let column_count = tensor.dimensions[3];
            let iteration_count = muon.iterations;
            (muon.lr, muon.momentum, OptimizerKind::Muon { column_count, iteration_count })
        }
        (Optimizer::Muon(muon), ParameterKind::Matrix) => lower_adam(Adam {
            lr: muon.dense_lr,
            weight_decay: muon.weight_decay,
            ..Adam::default()
        }),
        (Optimizer::Muon(muon), ParameterKind::Bias | ParameterKind::LayerScale) => {
            lower_adam(Adam { lr: muon.bias_lr, ..Adam::default() })
        }
        (Optimizer::Muon(_), ParameterKind::Scale | ParameterKind::Statistic) => return,
    };
    let velocity = program.add_zeros(weights.len);
    program.ops.push(Op::Update(Update {
        weights,
        gradient,
        velocity,
        momentum: momentum as f32,
        learning_rate: learning_rate as f32,
        optimizer: kind,
    }));
}
