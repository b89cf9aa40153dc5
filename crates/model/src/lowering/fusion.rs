//! Defers per-channel affine transforms and activation functions, to fuse them into the operations
//! that consume them.

use flcnn_compute::{
    Activation, ActivationBuffer, BatchNorm, Dropout, FusedInput, Op, PersistentBuffer, Term,
};

use super::Lowering;
use super::backward::GradientState;

/// An activation buffer with a pending affine transform, followed by a pending activation function.
#[derive(Clone)]
pub struct Value {
    pub(super) buffer: ActivationBuffer,
    pub(super) affine: Affine,
    pub(super) activation: Option<Activation>,
    /// Whether the value has several consumers, so that none may fuse a further layer into it.
    pub(super) is_shared: bool,
    /// Whether the value depends on a trainable parameter.
    pub(super) requires_grad: bool,
}

/// A per-channel scale and shift.
#[derive(Clone)]
pub(super) enum Affine {
    Identity,
    Constant {
        scale: Vec<f32>,
        shift: Vec<f32>,
    },
    /// A trainable shift.
    Bias(PersistentBuffer),
    /// A constant `scale` and a trainable `shift`.
    ScaledBias {
        scale: Vec<f32>,
        shift: PersistentBuffer,
    },
    /// A `scale` and a `shift` that `norm` computes for each batch.
    BatchNorm {
        norm: BatchNorm,
        scale: PersistentBuffer,
        shift: PersistentBuffer,
    },
}

impl Value {
    pub(super) fn from_buffer(buffer: ActivationBuffer, requires_grad: bool) -> Self {
        Self { buffer, affine: Affine::Identity, activation: None, is_shared: false, requires_grad }
    }
}

impl Lowering {
    /// Applies the scale and shift that `get_coefficients` returns for each channel. They are folded
    /// into a pending constant transform, if `input` has one.
    pub(super) fn fuse_constant_affine(
        &mut self,
        input: Value,
        get_coefficients: impl Fn(usize) -> [f32; 2],
    ) -> Value {
        let is_fusable = input.activation.is_none()
            && matches!(input.affine, Affine::Identity | Affine::Constant { .. });
        let input = self.materialize_unless(input, is_fusable);
        let fold = |channel| match (&input.affine, get_coefficients(channel)) {
            (Affine::Constant { scale, shift }, [factor, offset]) => {
                (factor * scale[channel], factor * shift[channel] + offset)
            }
            (_, [factor, offset]) => (factor, offset),
        };
        let (scale, shift) = (0..input.buffer.shape.channels).map(fold).unzip();
        Value { affine: Affine::Constant { scale, shift }, ..input }
    }

    /// Returns `value` if the next layer `is_fusable` and is its only consumer. Otherwise writes
    /// `value` to a new buffer, with nothing pending.
    pub(super) fn materialize_unless(&mut self, value: Value, is_fusable: bool) -> Value {
        if is_fusable && !value.is_shared {
            return value;
        }
        self.add_weighted_sum(vec![(1.0, value)], None)
    }

    /// Writes the weighted sum of `terms` to a new buffer. `dropout` applies to each term.
    pub(super) fn add_weighted_sum(
        &mut self,
        terms: Vec<(f32, Value)>,
        dropout: Option<Dropout>,
    ) -> Value {
        let requires_grad = terms.iter().any(|(_, value)| value.requires_grad);
        let buffer = self.program.add_activation(terms[0].1.buffer.shape);
        let create_term =
            |(weight, value)| Term { input: self.add_consumer(&value), weight, dropout };
        let terms = terms.into_iter().map(create_term).collect();
        self.program.ops.push(Op::WeightedSum { terms, output: buffer.into() });
        Value::from_buffer(buffer, requires_grad)
    }

    /// Registers one more consumer of `value`, and returns the operand that the consumer reads.
    pub(super) fn add_consumer(&mut self, value: &Value) -> FusedInput {
        if value.requires_grad {
            let state = self.gradient_states.entry(value.buffer.index).or_insert_with(|| {
                GradientState { affine: value.affine.clone(), consumer_count: 0, gradient: None }
            });
            state.consumer_count += 1;
        }
        let mut add_constant = |values: &[f32]| Some(self.program.add_constant(values.to_vec()));
        let (scale, shift) = match &value.affine {
            Affine::Identity => (None, None),
            Affine::Constant { scale, shift } => (add_constant(scale), add_constant(shift)),
            Affine::Bias(shift) => (None, Some(*shift)),
            Affine::ScaledBias { scale, shift } => (add_constant(scale), Some(*shift)),
            Affine::BatchNorm { scale, shift, .. } => (Some(*scale), Some(*shift)),
        };
        FusedInput { buffer: value.buffer, scale, shift, activation: value.activation }
    }
}
