//! Builds a stage from a recipe and the shape of a dataset, and validates it before any training.

use flcnn_compute::Shape;
use flcnn_data::Dataset;
use flcnn_model::{Graph, Head, Layer, Mode};
use flcnn_runtime::escape::escape_controls;
use flcnn_runtime::{Error, Result};

use super::{FrozenBackboneSpec, select_solver};
use crate::recipe::{
    Augment, ClassWeights, KernelSource, KernelSources, LayerSpec, Recipe, Solver, UnitSpec,
    append_layers,
};

pub(super) const MISPLACED_KERNELS_MESSAGE: &str =
    "with the gradient solver, only the first layer of a stage may have `kernels`";

/// Units that are fitted together, and their head. The weights are empty until a solver fits them.
#[derive(Clone)]
pub struct Stage {
    pub(super) units: Vec<Graph>,
    pub(super) head: Graph,
    /// Copies of the head on earlier frozen units, which least squares fits jointly with `head`.
    pub(super) side_heads: Vec<Head>,
    /// The number of frozen units that precede the head, or `None` if the head follows all units.
    pub input_unit_count: Option<usize>,
    /// The index of the last unit's value that the head reads, or `None` for that unit's output.
    pub(super) input_value_index: Option<usize>,
    /// The kernel sources of the first unit.
    pub(super) unit_kernel_sources: KernelSources,
    pub(super) head_kernel_sources: KernelSources,
    pub(super) solver: Solver,
    pub(super) augment: Augment,
    /// Whether the stage retrains all units and the head of the model, from their current weights.
    pub(super) is_fine_tuning: bool,
}

impl Stage {
    /// Builds the stage that trains `spec` on `data`, with the candidate at `candidate_index`.
    /// `unit_index` is the unit's position in `recipe`, for error messages.
    pub fn from_unit(
        recipe: &Recipe,
        spec: &UnitSpec,
        unit_index: usize,
        candidate_index: usize,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<Self> {
        validate_dataset(data)?;
        let specs = std::slice::from_ref(spec);
        Self::build(recipe, specs, unit_index, candidate_index, backbone, data)?
            .into_validated(backbone, data)
            .map_err(|reason| recipe.create_error(format!("stage {}: {reason}", unit_index + 1)))
    }

    /// Builds the stage that trains all units of `recipe` together, under the last unit's head.
    pub fn for_end_to_end(
        recipe: &Recipe,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<Self> {
        validate_dataset(data)?;
        let needs_separate_stage =
            |unit: &UnitSpec| unit.data.is_some() || !unit.candidates.is_empty();
        if recipe.grow || recipe.units.iter().any(needs_separate_stage) {
            return Err(recipe.create_error(
                "growth, candidates and auxiliary datasets need training unit by unit, not end to \
                 end",
            ));
        }
        if recipe.units.last().is_some_and(|unit| recipe.get_solver(unit).as_gradient().is_none()) {
            return Err(recipe.create_error("least squares cannot train end to end"));
        }
        let mut stage = Self::build(recipe, &recipe.units, 0, 0, backbone, data)?;
        // The last unit's solver may be tuned for a warm start, which end-to-end training lacks.
        if recipe.solver.as_gradient().is_some() {
            stage.solver = recipe.solver.clone();
        }
        stage
            .into_validated(backbone, data)
            .map_err(|reason| recipe.create_error(format!("stage 1: {reason}")))
    }

    /// Builds the stage that fine-tunes all units and the head of `backbone`.
    pub fn for_fine_tuning(
        recipe: &Recipe,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<Self> {
        validate_dataset(data)?;
        let stage = match (&recipe.fine_tune, &backbone.heads[..]) {
            (Some(solver), [Head { graph, input_unit_count, input_value_index: None, .. }])
                if *input_unit_count == backbone.units.len() =>
            {
                Ok(Self {
                    units: backbone.units.clone(),
                    head: graph.clone(),
                    side_heads: Vec::new(),
                    input_unit_count: None,
                    input_value_index: None,
                    unit_kernel_sources: KernelSources::new(),
                    head_kernel_sources: KernelSources::new(),
                    solver: Solver::Gradient(solver.clone()),
                    augment: recipe
                        .units
                        .last()
                        .and_then(|unit| unit.augment)
                        .unwrap_or(recipe.augment),
                    is_fine_tuning: true,
                })
            }
            _ => Err("expected exactly one head, on the output of the last unit".into()),
        };
        stage.and_then(|stage| stage.into_validated(backbone, data)).map_err(|reason| {
            recipe.create_error(format!("the model cannot be fine-tuned: {reason}"))
        })
    }

    /// Chains `specs` under the head of the last spec. `specs[0]` is at `first_index` in `recipe`.
    fn build(
        recipe: &Recipe,
        specs: &[UnitSpec],
        first_index: usize,
        candidate_index: usize,
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
    ) -> Result<Self> {
        let mut units = Vec::new();
        let mut unit_kernel_sources = KernelSources::new();
        let mut next_unit = backbone.next_unit_prefix.clone();
        let mut last_spec = None;
        for (spec, number) in specs.iter().zip(first_index + 1..) {
            let create_error = |reason| recipe.create_error(format!("unit {number}: {reason}"));
            let spec =
                spec.apply_candidate(candidate_index, &recipe.solver).map_err(create_error)?;
            let mut sources =
                append_layers(&mut next_unit, &spec.layers, spec.width).map_err(create_error)?;
            if !sources.is_empty() && !units.is_empty() {
                return Err(create_error(MISPLACED_KERNELS_MESSAGE.into()));
            }
            unit_kernel_sources.append(&mut sources);
            // A model has at least one unit, even if that unit has no layers.
            if !spec.layers.is_empty() || (backbone.units.is_empty() && units.is_empty()) {
                let following_unit = Graph::new(next_unit.output_shape());
                units.push(std::mem::replace(&mut next_unit, following_unit));
            }
            last_spec = Some(spec);
        }
        let spec = last_spec.expect("a stage has at least one unit spec");
        let number = first_index + specs.len();
        let solver = recipe.get_solver(&spec).clone();
        let input_value_index =
            iter_supervised_nodes(&unit_kernel_sources).next().filter(|_| specs.len() == 1);
        let head_input = match spec.after.map(|count| backbone.units.get(count.wrapping_sub(1))) {
            None => {
                input_value_index.map_or(next_unit.output_shape(), |index| units[0].shapes()[index])
            }
            Some(Some(unit)) if units.is_empty() && !solver.joins_heads() => unit.output_shape(),
            Some(_) => {
                return Err(recipe.create_error(format!(
                    "unit {number}: `after` must count frozen units, and cannot be combined with \
                     `layers` or `join`"
                )));
            }
        };
        let head_layers = spec.head.as_ref().unwrap_or(&recipe.head);
        let (head, head_kernel_sources) =
            build_head(head_layers, spec.width, head_input, data.classes.len())
                .map_err(|reason| recipe.create_error(format!("head {number}: {reason}")))?;
        let build_side_head = |&unit_count: &usize| {
            let frozen_units = &backbone.units[..spec.after.unwrap_or(backbone.units.len())];
            let unit = frozen_units.get(unit_count.wrapping_sub(1)).ok_or(format!(
                "`also_after` must be from 1 to {} frozen units, found {unit_count}",
                frozen_units.len()
            ))?;
            let (graph, _) =
                build_head(head_layers, spec.width, unit.output_shape(), data.classes.len())?;
            let has_batch_norm =
                graph.nodes().iter().any(|node| matches!(node.layer, Layer::BatchNorm { .. }));
            if solver.as_gradient().is_some() || has_batch_norm || !head_kernel_sources.is_empty() {
                return Err("`also_after` needs the least-squares solver, and a head without \
                    batch norm or `kernels`"
                    .to_owned());
            }
            Ok(attach_head(graph, unit_count))
        };
        let side_heads = (spec.also_after.iter().map(build_side_head).collect::<Result<_, _>>())
            .map_err(|reason| recipe.create_error(format!("unit {number}: {reason}")))?;
        Ok(Self {
            units,
            head,
            side_heads,
            input_unit_count: spec.after,
            input_value_index,
            unit_kernel_sources,
            head_kernel_sources,
            solver,
            augment: spec.augment.unwrap_or(recipe.augment),
            is_fine_tuning: false,
        })
    }

    fn into_validated(self, backbone: &FrozenBackboneSpec, data: &Dataset) -> Result<Self, String> {
        select_solver(&self.solver).validate(&self, backbone, data)?;
        if let ClassWeights::Named(weights) = self.solver.class_weights()
            && let Some(name) = weights.keys().find(|name| !data.classes.contains(name))
        {
            let name = escape_controls(name);
            return Err(format!("class_weights names `{name}`, but the data has no such class"));
        }
        Ok(self)
    }

    /// Returns the mode in which the gradient solver lowers the graphs of this stage.
    pub(super) fn get_training_mode(&self) -> Mode {
        if self.is_fine_tuning { Mode::FineTune } else { Mode::Train }
    }

    /// Iterates over the units, the head and the side heads.
    pub(super) fn iter_graphs(&self) -> impl Iterator<Item = &Graph> {
        self.units.iter().chain([&self.head]).chain(self.side_heads.iter().map(|head| &head.graph))
    }

    /// Returns the multiply-accumulate operations per image of the units and the heads.
    pub fn count_macs(&self) -> usize {
        self.iter_graphs().map(Graph::mac_count).sum()
    }

    pub(super) fn iter_graphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        let side_heads = self.side_heads.iter_mut().map(|head| &mut head.graph);
        self.units.iter_mut().chain([&mut self.head]).chain(side_heads)
    }

    /// Returns the number of leading nodes of the first unit that get no gradient: the nodes up to
    /// the last one with a kernel source, and a contrast normalization that directly follows. In
    /// fine-tuning, an earlier stage has already computed the kernels before that normalization.
    pub(super) fn count_frozen_nodes(&self) -> usize {
        let nodes = self.units.first().map_or(&[][..], Graph::nodes);
        let source_end =
            self.unit_kernel_sources.last_key_value().map_or(0, |(index, _)| index + 1);
        let mut layers = (0..).zip(nodes).filter(|(_, node)| !node.layer.standardizes_input());
        match layers.nth(1) {
            Some((index, node))
                if matches!(node.layer, Layer::ContrastNorm { .. })
                    && (self.is_fine_tuning || source_end == index) =>
            {
                index + 1
            }
            _ => source_end,
        }
    }
}

/// Returns `graph` as a head on the output of the first `input_unit_count` units.
pub(super) fn attach_head(graph: Graph, input_unit_count: usize) -> Head {
    Head { graph, input_unit_count, input_value_index: None, weight: 1.0 }
}

/// Iterates over the indices of the convolutions whose kernels are computed from the head.
pub(super) fn iter_supervised_nodes(sources: &KernelSources) -> impl Iterator<Item = usize> {
    let supervised =
        sources.iter().filter(|(_, source)| matches!(source, KernelSource::Head { .. }));
    supervised.map(|(&node_index, _)| node_index)
}

/// Fails if `data` has too few images or classes to train on.
pub fn validate_dataset(data: &Dataset) -> Result<()> {
    let examples = data.train.members();
    let reason = if examples.is_empty() {
        "the dataset has no training images"
    } else if data.examples().count() < data.ranks().world_size() {
        "the dataset has fewer images than there are ranks"
    } else if examples.iter().all(|example| example.label == examples[0].label) {
        "training needs images of two classes or more, but all are of one class"
    } else {
        return Ok(());
    };
    Err(Error::InvalidInput(format!("{}: {reason}", data.name)))
}

/// Returns `layers` followed by a dense layer with `class_count` outputs, and their kernel sources.
fn build_head(
    layers: &[LayerSpec],
    width: usize,
    input_shape: Shape,
    class_count: usize,
) -> Result<(Graph, KernelSources), String> {
    let mut head = Graph::new(input_shape);
    let kernel_sources = append_layers(&mut head, layers, width)?;
    head.push(Layer::Dense { channels: class_count, bias: true })?;
    Ok((head, kernel_sources))
}
