//! Imports a timm ConvNeXt V1. Each of its four stages becomes a unit, and the first includes the
//! stem. The tensors determine the depths, the widths and the kernel sizes.

use flcnn_compute::Activation;
use regex_lite::Regex;

use super::graph_builder::GraphBuilder;
use super::importer::BackboneImporter;
use super::timm_config::{Normalization, TimmConfig};
use crate::graph::Layer;

/// The other variants differ in their stem, their norms or `EPSILON`.
const ARCHITECTURE_PATTERN: &str =
    r"^convnext_(?:atto|femto|pico|nano|tiny|small|base|large|large_mlp|xlarge)(?:\.|$)";

/// `model_args` that the tensors determine, or that affect only the classifier.
#[rustfmt::skip]
const IGNORED_ARGUMENTS: [&str; 8] = [
    "conv_bias", "conv_mlp", "depths", "dims", "head_hidden_size", "head_init_scale",
    "kernel_sizes", "ls_init_value",
];

/// The default of timm's layer norms.
const EPSILON: f32 = 1e-6;

pub struct ConvNext {
    normalization: Normalization,
}

impl BackboneImporter for ConvNext {
    fn classifier_bias_name(&self) -> &'static str {
        "head.fc.bias"
    }

    fn is_unit_tensor(&self, unit_number: usize, name: &str) -> bool {
        let is_in_stem =
            unit_number == 1 && !name.starts_with("stages.") && !name.starts_with("head.");
        is_in_stem || name.starts_with(&format!("stages.{}.", unit_number - 1))
    }

    fn build_unit(&self, unit_number: usize, builder: &mut GraphBuilder) -> Result<(), String> {
        let stage = format!("stages.{}", unit_number - 1);
        if unit_number == 1 {
            builder.add_input_normalization(self.normalization)?;
            builder.add_patch_conv("stem.0", 4)?;
            builder.add_layer_norm("stem.1", EPSILON)?;
        } else {
            builder.add_layer_norm(&format!("{stage}.downsample.0"), EPSILON)?;
            builder.add_patch_conv(&format!("{stage}.downsample.1"), 2)?;
        }
        for index in 0.. {
            let block = format!("{stage}.blocks.{index}");
            if index > 0 && !builder.has_module(&format!("{block}.conv_dw")) {
                break;
            }
            add_block(builder, &block)?;
        }
        Ok(())
    }
}

impl ConvNext {
    /// The architecture with ImageNet's normalization.
    pub const STANDARD: Self = Self { normalization: Normalization::IMAGENET };

    /// A tensor that identifies a checkpoint of this architecture or of a variant.
    pub const IDENTIFYING_TENSOR: &str = "stages.0.blocks.0.conv_dw.weight";

    pub fn from_config(config: TimmConfig) -> Result<Self, String> {
        let architecture = &config.architecture;
        if !Regex::new(ARCHITECTURE_PATTERN).expect("the pattern is valid").is_match(architecture) {
            return Err(format!(
                "unsupported architecture {architecture:?}; expected a ConvNeXt V1 from \
                 convnext_atto to convnext_xlarge, without the suffix _ols, _rms or _hnf"
            ));
        }
        config.validate_model_args(|name, value| match name {
            "act_layer" => value == "gelu",
            "output_stride" => value == 32,
            _ => IGNORED_ARGUMENTS.contains(&name),
        })?;
        Ok(Self { normalization: config.get_normalization()? })
    }
}

fn add_block(builder: &mut GraphBuilder, block: &str) -> Result<(), String> {
    let input_index = builder.output_index();
    builder.add_conv(&format!("{block}.conv_dw"), input_index, 1, true)?;
    builder.add_layer_norm(&format!("{block}.norm"), EPSILON)?;
    builder.add_pointwise_conv(&format!("{block}.mlp.fc1"))?;
    builder.add_activation(Activation::Gelu)?;
    builder.add_pointwise_conv(&format!("{block}.mlp.fc2"))?;
    let scale_name = format!("{block}.gamma");
    if builder.has_tensor(&scale_name) {
        builder.add_layer_scale(&scale_name)?;
    }
    builder.graph.connect(Layer::Add, vec![builder.output_index(), input_index])
}
