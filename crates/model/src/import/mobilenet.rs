//! Imports a timm MobileNetV3 as four units, whose outputs have 1/4, 1/8, 1/16 and 1/32 of the
//! image's height and width. The tensors determine the blocks, the widths and the kernel sizes, and
//! the architecture's name determines the strides and the activations.

use flcnn_compute::Activation::{self, HardSigmoid, HardSwish, Relu};
use flcnn_compute::{Pooling, Window};
use regex_lite::Regex;

use super::checkpoint::Checkpoint;
use super::graph_builder::GraphBuilder;
use super::importer::BackboneImporter;
use super::timm_config::{Normalization, TimmConfig};
use crate::graph::Layer;

/// Captures the size. The digits are the width multiplier.
const ARCHITECTURE_PATTERN: &str = r"^mobilenetv3_(large|small)_\d{3}(?:\.|$)";

/// One element of timm's `blocks`.
struct Stage {
    unit_number: usize,
    /// The stride of the first block.
    stride: usize,
    activation: Activation,
}

const LARGE_STAGES: [Stage; 7] = [
    Stage { unit_number: 1, stride: 1, activation: Relu },
    Stage { unit_number: 1, stride: 2, activation: Relu },
    Stage { unit_number: 2, stride: 2, activation: Relu },
    Stage { unit_number: 3, stride: 2, activation: HardSwish },
    Stage { unit_number: 3, stride: 1, activation: HardSwish },
    Stage { unit_number: 4, stride: 2, activation: HardSwish },
    Stage { unit_number: 4, stride: 1, activation: HardSwish },
];

const SMALL_STAGES: [Stage; 6] = [
    Stage { unit_number: 1, stride: 2, activation: Relu },
    Stage { unit_number: 2, stride: 2, activation: Relu },
    Stage { unit_number: 3, stride: 2, activation: HardSwish },
    Stage { unit_number: 3, stride: 1, activation: HardSwish },
    Stage { unit_number: 4, stride: 2, activation: HardSwish },
    Stage { unit_number: 4, stride: 1, activation: HardSwish },
];

pub struct MobileNetV3 {
    /// The last stage is a single convolution.
    stages: &'static [Stage],
    normalization: Normalization,
}

impl BackboneImporter for MobileNetV3 {
    fn classifier_bias_name(&self) -> &'static str {
        "classifier.bias"
    }

    fn validate_checkpoint(&self, checkpoint: &Checkpoint) -> Result<(), String> {
        let name = format!("blocks.{}.0.conv.weight", self.stages.len() - 1);
        match checkpoint.get_dimensions(&name) {
            Some(_) => Ok(()),
            None => Err(format!("config.json describes another model: expected a tensor `{name}`")),
        }
    }

    fn is_unit_tensor(&self, unit_number: usize, name: &str) -> bool {
        let mut parts = name.split('.');
        match parts.next() {
            // timm applies `conv_head` after the global pool.
            Some("conv_head" | "classifier") => false,
            Some("blocks") => {
                let stage =
                    parts.next().and_then(|part| self.stages.get(part.parse::<usize>().ok()?));
                stage.is_none_or(|stage| stage.unit_number == unit_number)
            }
            _ => unit_number == 1,
        }
    }

    fn build_unit(&self, unit_number: usize, builder: &mut GraphBuilder) -> Result<(), String> {
        if unit_number == 1 {
            builder.add_input_normalization(self.normalization)?;
            add_conv_norm(builder, "", "conv_stem", 1, 2)?;
            builder.add_activation(HardSwish)?;
        }
        let stages = self.stages.iter().enumerate();
        for (stage_index, stage) in stages.filter(|(_, stage)| stage.unit_number == unit_number) {
            for index in 0.. {
                let prefix = format!("blocks.{stage_index}.{index}.");
                if stage_index == self.stages.len() - 1 {
                    add_conv_norm(builder, &prefix, "conv", 1, 1)?;
                    return builder.add_activation(stage.activation);
                }
                if index > 0 && !builder.has_module(&format!("{prefix}conv_dw")) {
                    break;
                }
                let stride = if index == 0 { stage.stride } else { 1 };
                add_block(builder, &prefix, stride, stage.activation)?;
            }
        }
        Ok(())
    }
}

impl MobileNetV3 {
    /// The large architecture with ImageNet's normalization.
    pub const LARGE: Self = Self { stages: &LARGE_STAGES, normalization: Normalization::IMAGENET };

    /// The small architecture with ImageNet's normalization.
    pub const SMALL: Self = Self { stages: &SMALL_STAGES, normalization: Normalization::IMAGENET };

    /// A tensor that identifies a checkpoint of this architecture or of a related one.
    pub const IDENTIFYING_TENSOR: &str = "blocks.0.0.conv_dw.weight";

    pub fn from_config(config: TimmConfig) -> Result<Self, String> {
        let architecture = &config.architecture;
        let pattern = Regex::new(ARCHITECTURE_PATTERN).expect("the pattern is valid");
        let captures = pattern.captures(architecture).ok_or_else(|| {
            format!(
                "unsupported architecture {architecture:?}; expected a mobilenetv3_large or \
                 mobilenetv3_small, without the prefix tf_, which selects asymmetric padding"
            )
        })?;
        config.validate_model_args(|name, value| name == "act_layer" && value == "hard_swish")?;
        let stages: &[_] = if &captures[1] == "large" { &LARGE_STAGES } else { &SMALL_STAGES };
        Ok(Self { stages, normalization: config.get_normalization()? })
    }
}

/// Adds the inverted residual block or the depthwise separable block whose modules have `prefix`.
fn add_block(
    builder: &mut GraphBuilder,
    prefix: &str,
    stride: usize,
    activation: Activation,
) -> Result<(), String> {
    let input_index = builder.output_index();
    // A depthwise separable block has no expansion, and its projection is named `conv_pw`.
    let has_expansion = builder.has_module(&format!("{prefix}conv_pwl"));
    if has_expansion {
        add_conv_norm(builder, prefix, "conv_pw", 1, 1)?;
        builder.add_activation(activation)?;
    }
    let (norm_number, projection) = if has_expansion { (2, "conv_pwl") } else { (1, "conv_pw") };
    add_conv_norm(builder, prefix, "conv_dw", norm_number, stride)?;
    builder.add_activation(activation)?;
    if builder.has_module(&format!("{prefix}se.conv_reduce")) {
        add_squeeze_excitation(builder, &format!("{prefix}se"))?;
    }
    add_conv_norm(builder, prefix, projection, norm_number + 1, 1)?;
    if stride == 1 && builder.graph.output_shape() == builder.graph.shapes()[input_index] {
        builder.graph.connect(Layer::Add, vec![builder.output_index(), input_index])?;
    }
    Ok(())
}

fn add_squeeze_excitation(builder: &mut GraphBuilder, module: &str) -> Result<(), String> {
    let input_index = builder.output_index();
    let window = Window::global(builder.graph.output_shape());
    builder.graph.push(Layer::Pool { kind: Pooling::Average, window })?;
    builder.add_pointwise_conv(&format!("{module}.conv_reduce"))?;
    builder.add_activation(Relu)?;
    builder.add_pointwise_conv(&format!("{module}.conv_expand"))?;
    builder.add_activation(HardSigmoid)?;
    builder.graph.connect(Layer::Gate, vec![input_index, builder.output_index()])
}

/// Adds the convolution `conv` and the batch norm with `norm_number`, whose names have `prefix`.
fn add_conv_norm(
    builder: &mut GraphBuilder,
    prefix: &str,
    conv: &str,
    norm_number: usize,
    stride: usize,
) -> Result<(), String> {
    let input_index = builder.output_index();
    builder.add_conv(&format!("{prefix}{conv}"), input_index, stride, conv == "conv_dw")?;
    builder.add_batch_norm(&format!("{prefix}bn{norm_number}"), 1e-5)
}
