//! The optimizers of the gradient solver, with their defaults.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An optimizer with its settings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Optimizer {
    /// Adam, or with weight decay, AdamW.
    Adam(Adam),
    /// SGD with momentum.
    Sgd(Sgd),
    /// Muon for convolution kernels, and AdamW for the other parameters.
    Muon(Muon),
}

/// The settings of Adam.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adam {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the first and second moment estimates.
    pub betas: [f64; 2],
    /// The term added to the square root of the second moment.
    pub epsilon: f64,
    /// Whether `epsilon` is added before the bias correction of the second moment, as in Keras.
    pub early_epsilon: bool,
    /// Decoupled weight decay, for kernels and dense weights.
    pub weight_decay: f64,
}

impl Default for Adam {
    fn default() -> Self {
        Self {
            lr: 0.001,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            early_epsilon: false,
            weight_decay: 0.0,
        }
    }
}

/// The settings of SGD.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sgd {
    /// The learning rate.
    pub lr: f64,
    /// The momentum coefficient.
    pub momentum: f64,
    /// Whether to use Nesterov momentum.
    pub nesterov: bool,
    /// The L2 penalty on kernels and dense weights: this multiple of a weight is added to its
    /// gradient.
    pub weight_decay: f64,
}

impl Default for Sgd {
    fn default() -> Self {
        Self { lr: 0.02, momentum: 0.9, nesterov: true, weight_decay: 5e-4 }
    }
}

/// The settings of Muon. Batch norm scales stay at 1, because kernels keep a fixed norm.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Muon {
    /// The learning rate of kernels.
    pub lr: f64,
    /// The Nesterov momentum of kernels.
    pub momentum: f64,
    /// The number of Newton–Schulz iterations per step.
    pub iterations: usize,
    /// The AdamW learning rate of dense weights.
    pub dense_lr: f64,
    /// The Adam learning rate of biases, and of the scales of layer norms and layer scales.
    pub bias_lr: f64,
    /// The AdamW weight decay of dense weights.
    pub weight_decay: f64,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            lr: 0.09,
            momentum: 0.7,
            iterations: 3,
            dense_lr: 0.002,
            bias_lr: 0.02,
            weight_decay: 0.01,
        }
    }
}

impl Optimizer {
    /// Returns the name that [`FromStr`] parses.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Adam(adam) if adam.weight_decay > 0.0 => "adamw",
            Self::Adam(_) => "adam",
            Self::Sgd(_) => "sgd",
            Self::Muon(_) => "muon",
        }
    }

    /// Returns the learning rate.
    pub fn lr(&self) -> f64 {
        let (Self::Adam(Adam { lr, .. }) | Self::Sgd(Sgd { lr, .. }) | Self::Muon(Muon { lr, .. })) =
            self;
        *lr
    }

    /// Sets the learning rate. Muon's `dense_lr` and `bias_lr` are scaled by the same factor.
    pub fn set_lr(&mut self, learning_rate: f64) {
        match self {
            Self::Adam(Adam { lr, .. }) | Self::Sgd(Sgd { lr, .. }) => *lr = learning_rate,
            Self::Muon(muon) => {
                let factor = learning_rate / muon.lr;
                muon.lr = learning_rate;
                muon.dense_lr *= factor;
                muon.bias_lr *= factor;
            }
        }
    }
}

/// Parses `adam`, `adamw`, `sgd` or `muon` to that optimizer with default settings.
impl FromStr for Optimizer {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "adam" => Ok(Self::Adam(Adam::default())),
            "adamw" => Ok(Self::Adam(Adam { weight_decay: 0.01, ..Adam::default() })),
            "sgd" => Ok(Self::Sgd(Sgd::default())),
            "muon" => Ok(Self::Muon(Muon::default())),
            _ => Err("use adam, adamw, sgd or muon".into()),
        }
    }
}
