//! Imports a timm ResNet. Each of its four stages becomes a unit, and the first includes the stem. The
//! tensors determine the blocks and the widths, and the timm configuration determines the rest.

use flcnn_compute::{Activation, Axis, Pooling, Window};
use regex_lite::Regex;

use super::checkpoint::Checkpoint;
use super::graph_builder::{GraphBuilder, create_padded_window};
use super::importer::BackboneImporter;
use super::timm_config::{Normalization, TimmConfig};
use crate::graph::{Graph, Layer};

/// Captures the anti-aliasing variant and the depth from the name of a supported architecture.
const ARCHITECTURE_PATTERN: &str =
    r"^(?:wide_)?resne(?:t|xt)(aa|blur)?(\d+)[cdst]?(?:_2|_\d+x\d+d)?(?:\.|$)";

/// `model_args` that the tensors determine, or that affect only training.
#[rustfmt::skip]
const IGNORED_ARGUMENTS: [&str; 11] = [
    "avg_down", "base_width", "block_reduce_first", "cardinality", "channels", "down_kernel_size",
    "drop_block_rate", "layers", "stem_type", "stem_width", "zero_init_last",
];

/// The filter that replaces the stride of a convolution.
#[derive(Clone, Copy, PartialEq)]
enum AntiAliasing {
    Average,
    Blur,
}

pub struct Resnet {
    anti_aliasing: Option<AntiAliasing>,
    /// The depth in the architecture's name, unless `model_args` overrides the block counts.
    depth: Option<usize>,
    normalization: Normalization,
}

impl BackboneImporter for Resnet {
    fn classifier_bias_name(&self) -> &'static str {
        "fc.bias"
    }

    fn validate_checkpoint(&self, checkpoint: &Checkpoint) -> Result<(), String> {
        let is_block_conv = |name: &String| {
            let parts = Vec::from_iter(name.split('.'));
            matches!(parts[..], [_, _, "conv1" | "conv2" | "conv3", "weight"])
        };
        // The depth in a ResNet's name counts the blocks' convolutions, the stem and the classifier.
        let depth = checkpoint.list_tensor_names().into_iter().filter(is_block_conv).count() + 2;
        match self.depth {
            Some(expected) if expected != depth => Err(format!(
                "config.json describes another model: expected {expected} layers, found {depth}"
            )),
            _ => Ok(()),
        }
    }

    fn is_unit_tensor(&self, unit_number: usize, name: &str) -> bool {
        let is_in_stem = unit_number == 1 && !name.starts_with("layer") && !name.starts_with("fc.");
        is_in_stem || name.starts_with(&format!("layer{unit_number}."))
    }

    fn build_unit(&self, unit_number: usize, builder: &mut GraphBuilder) -> Result<(), String> {
        if unit_number == 1 {
            self.add_stem(builder)?;
        }
        for index in 0.. {
            let block = format!("layer{unit_number}.{index}");
            if index > 0 && !builder.has_module(&format!("{block}.conv1")) {
                break;
            }
            self.add_block(builder, &block, if unit_number > 1 && index == 0 { 2 } else { 1 })?;
        }
        Ok(())
    }
}

impl Resnet {
    /// The architecture without anti-aliasing, with ImageNet's normalization.
    pub const STANDARD: Self =
        Self { anti_aliasing: None, depth: None, normalization: Normalization::IMAGENET };

    /// A tensor that identifies a checkpoint of this architecture or of a variant.
    pub const IDENTIFYING_TENSOR: &str = "layer1.0.conv1.weight";

    pub fn from_config(config: TimmConfig) -> Result<Self, String> {
        let architecture = &config.architecture;
        let pattern = Regex::new(ARCHITECTURE_PATTERN).expect("the pattern is valid");
        let captures = pattern.captures(architecture).ok_or_else(|| {
            format!(
                "unsupported architecture {architecture:?}; expected a resnet, wide_resnet, \
                 resnext, resnetaa or resnetblur with batch norms"
            )
        })?;
        config.validate_model_args(|name, value| match name {
            "act_layer" => value == "relu",
            "output_stride" => value == 32,
            _ => IGNORED_ARGUMENTS.contains(&name),
        })?;
        let anti_aliasing = captures.get(1).map(|variant| match variant.as_str() {
            "aa" => AntiAliasing::Average,
            _ => AntiAliasing::Blur,
        });
        let has_block_counts = config.model_args.iter().any(|args| args.contains_key("layers"));
        let depth = captures[2].parse().ok().filter(|_| !has_block_counts);
        Ok(Self { anti_aliasing, depth, normalization: config.get_normalization()? })
    }

    fn add_stem(&self, builder: &mut GraphBuilder) -> Result<(), String> {
        builder.add_input_normalization(self.normalization)?;
        // A deep stem has three 3×3 convolutions instead of one 7×7.
        let modules: &[_] = if builder.has_module("conv1.0") {
            &[("conv1.0", "conv1.1", 2), ("conv1.3", "conv1.4", 1), ("conv1.6", "bn1", 1)]
        } else {
            &[("conv1", "bn1", 2)]
        };
        for &(conv, norm, stride) in modules {
            add_conv_norm(builder, conv, norm, builder.output_index(), stride)?;
            builder.add_activation(Activation::Relu)?;
        }
        let graph = &mut builder.graph;
        let create_max_pool =
            |stride| Layer::Pool { kind: Pooling::Max, window: create_padded_window(3, stride) };
        match self.anti_aliasing {
            None => graph.push(create_max_pool(2)),
            Some(filter @ AntiAliasing::Average) => add_anti_aliasing(graph, filter),
            Some(filter @ AntiAliasing::Blur) => {
                graph.push(create_max_pool(1))?;
                add_anti_aliasing(graph, filter)
            }
        }
    }

    fn add_block(
        &self,
        builder: &mut GraphBuilder,
        block: &str,
        stride: usize,
    ) -> Result<(), String> {
        let input_index = builder.output_index();
        let conv_count = if builder.has_module(&format!("{block}.conv3")) { 3 } else { 2 };
        for number in 1..=conv_count {
            // The first 3×3 convolution has the stride, or the anti-aliasing filter after it does.
            let stride = if number == conv_count - 1 { stride } else { 1 };
            let filter = self.anti_aliasing.filter(|_| stride > 1);
            let conv_stride = if filter.is_some() { 1 } else { stride };
            let [conv, norm] = ["conv", "bn"].map(|kind| format!("{block}.{kind}{number}"));
            add_conv_norm(builder, &conv, &norm, builder.output_index(), conv_stride)?;
            if number < conv_count {
                builder.add_activation(Activation::Relu)?;
            }
            if let Some(filter) = filter {
                add_anti_aliasing(&mut builder.graph, filter)?;
            }
        }
        let terms = [builder.output_index(), add_shortcut(builder, block, input_index, stride)?];
        let [branch, shortcut] = terms.map(|index| builder.graph.shapes()[index]);
        if self.anti_aliasing == Some(AntiAliasing::Average)
            && branch.pixel_count() != shortcut.pixel_count()
        {
            return Err(
                "resnetaa cannot halve an odd size; use an image size divisible by 32".into()
            );
        }
        builder.graph.connect(Layer::Add, terms.into())?;
        builder.add_activation(Activation::Relu)
    }
}

/// Returns the index of the value that is added to the output of `block`.
fn add_shortcut(
    builder: &mut GraphBuilder,
    block: &str,
    mut input_index: usize,
    stride: usize,
) -> Result<usize, String> {
    let modules = [0, 1, 2].map(|index| format!("{block}.downsample.{index}"));
    if builder.has_module(&modules[0]) {
        add_conv_norm(builder, &modules[0], &modules[1], input_index, stride)?;
    } else if builder.has_module(&modules[2]) {
        // With timm's `avg_down`, a pool that rounds its output size up has the stride.
        if stride > 1 {
            let pool = create_average_pool(Axis { padding_after: 1, ..Axis::valid(2, stride) });
            builder.graph.connect(pool, vec![input_index])?;
            input_index = builder.output_index();
        }
        add_conv_norm(builder, &modules[1], &modules[2], input_index, 1)?;
    } else {
        return Ok(input_index);
    }
    Ok(builder.output_index())
}

/// Adds the convolution `conv` on the value at `input_index`, followed by the batch norm `norm`.
fn add_conv_norm(
    builder: &mut GraphBuilder,
    conv: &str,
    norm: &str,
    input_index: usize,
    stride: usize,
) -> Result<(), String> {
    // Only the middle convolution of a bottleneck has groups, as in ResNeXt.
    builder.add_conv(conv, input_index, stride, conv.ends_with("conv2"))?;
    builder.add_batch_norm(norm, 1e-5)
}

/// Halves the height and the width of the last value of `graph`.
fn add_anti_aliasing(graph: &mut Graph, filter: AntiAliasing) -> Result<(), String> {
    match filter {
        AntiAliasing::Average => graph.push(create_average_pool(Axis::valid(2, 2))),
        // timm's filter is [1, 2, 1] / 4 with reflection padding. That equals two averages of
        // pairs: reflection only repeats the outermost pair, and pools exclude their padding.
        AntiAliasing::Blur => {
            graph.push(create_average_pool(Axis::valid(2, 1)))?;
            graph.push(Layer::Pool { kind: Pooling::Average, window: create_padded_window(2, 2) })
        }
    }
}

fn create_average_pool(axis: Axis) -> Layer {
    Layer::Pool { kind: Pooling::Average, window: Window::square(axis) }
}
