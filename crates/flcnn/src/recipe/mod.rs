//! Recipes: the architecture of a network and its training settings, as TOML.
//!
//! This module is pure configuration. It reads recipe files, but no model and no dataset. The
//! built-in recipes are TOML files too.

mod blocks;
mod builder;
mod layers;
mod least_squares;
mod mirror;
mod optimizer;
mod overrides;
mod solver;
mod standardization;
mod unit;
mod validation;

use std::io::Read;
use std::path::Path;

pub use flcnn_compute::Fill;
pub use flcnn_model::ClassWeights;
use flcnn_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

pub(crate) use builder::{KernelSources, append_layers};
pub use layers::{LayerSpec, Padding, Pair};
pub use least_squares::{KernelSource, LeastSquaresSolver, RidgeMethodKind};
pub use mirror::Mirror;
pub use optimizer::{Adam, Muon, Optimizer, Sgd};
pub use overrides::Overrides;
pub use solver::{GradientSolver, Init, LossKind, Schedule, Solver};
pub use standardization::Standardization;
pub use unit::{Candidate, UnitSpec};
pub(crate) use validation::MAX_UNITS;

const MAX_FILE_BYTES: u64 = 1 << 20;

macro_rules! include_recipes {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../recipes/", $name, ".toml")))),*]
    };
}

/// The name and the TOML text of each built-in recipe.
pub const BUILT_IN: &[(&str, &str)] = &include_recipes![
    "auto",
    "flcnn-9",
    "flcnn-15",
    "flcnn-21",
    "fast",
    "accurate",
    "sequential",
    "paper-9",
    "paper-15",
    "paper-21",
    "least-squares",
    "paper-signs-cnn",
    "paper-signs-elm",
    "resnet18",
    "resnet50",
    "convnext-tiny",
    "mobilenetv3-large",
    "mobilenetv3-small"
];

/// The architecture of a network and its training settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// The built-in name or the file path, for error messages.
    #[serde(skip)]
    pub name: String,
    /// A one-line, human-readable summary.
    #[serde(default)]
    pub description: String,
    /// Pretrained frozen units that precede `units`: `MODEL`, `MODEL:N` for the first N units, or
    /// `MODEL:A-B`. `MODEL` is a model file, a run directory, a timm ResNet, ConvNeXt or
    /// MobileNetV3 in safetensors format, or the name of a pretrained recipe such as `convnext-tiny`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub from: Vec<String>,
    /// The input height and width. If `None`, they are inferred from the dataset.
    pub img_size: Option<Pair>,
    /// The standardization of the input images.
    #[serde(default)]
    pub standardize: Standardization,
    /// Whether the widths are reduced to fit a small dataset or the memory and time budgets.
    #[serde(default)]
    pub elastic: bool,
    /// Whether units are added while validation accuracy improves: first `units`, then copies of
    /// the last unit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub grow: bool,
    /// Whether a stage's model is selected only if its validation accuracy is at least the best so
    /// far.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_best: bool,
    /// The default head of a unit. A dense layer with one output per class is appended.
    #[serde(default)]
    pub head: Vec<LayerSpec>,
    /// The default data augmentation of a unit.
    #[serde(default)]
    pub augment: Augment,
    /// The default solver of a unit.
    pub solver: Solver,
    /// The solver of a final stage that fine-tunes all units together.
    pub fine_tune: Option<GradientSolver>,
    /// The units, from input to output.
    pub units: Vec<UnitSpec>,
}

/// Data augmentation settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Augment {
    /// The maximum translation, as a fraction of each side. It is rounded to whole pixels.
    pub shift: f64,
    /// The padding mode for the pixels that a translation exposes.
    pub fill: Fill,
    /// Whether half of the images are flipped horizontally.
    pub mirror: Mirror,
    /// Whether each image is flipped in alternate epochs instead of at random.
    pub alternate: bool,
    /// The size of a gray cutout at a random position, as a fraction of each side. Only the
    /// gradient solver applies it.
    pub cutout: f64,
}

impl Recipe {
    /// Returns the built-in recipe called `name`, or else reads the recipe file at that path.
    pub fn find(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        let name = path.to_string_lossy();
        let built_in_text = Self::get_built_in_text(&name);
        if built_in_text.is_ok() || (!path.exists() && path.extension().is_none()) {
            return Self::parse(&name, built_in_text?);
        }
        let mut text = String::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| Error::file(path, error))?;
        if text.len() as u64 > MAX_FILE_BYTES {
            let reason = format!("a recipe may have at most {MAX_FILE_BYTES} bytes");
            return Err(Error::file(path, reason));
        }
        Self::parse(&name, &text)
    }

    /// Returns the TOML text of the built-in recipe called `name`.
    pub fn get_built_in_text(name: &str) -> Result<&'static str> {
        let entry = BUILT_IN.iter().find(|(built_in_name, _)| *built_in_name == name);
        entry.map(|(_, text)| *text).ok_or_else(|| {
            let names = Vec::from_iter(BUILT_IN.iter().map(|(name, _)| *name)).join(", ");
            let reason = format!("there is no such recipe; the built-in recipes are {names}");
            Error::Recipe { name: name.into(), reason }
        })
    }

    /// Parses and validates the TOML in `text`. `name` identifies the recipe in error messages.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let parsed = toml::from_str(text).map_err(|error| Error::Recipe {
            name: name.into(),
            reason: error.to_string().trim_end().into(),
        })?;
        let recipe = Self { name: name.into(), ..parsed };
        recipe.validate()?;
        Ok(recipe)
    }

    /// Serializes the recipe to TOML that round-trips through [`parse`](Self::parse).
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("every recipe field is representable in TOML")
    }

    /// Returns whether validation accuracy selects the depth, a stage or a candidate, which makes
    /// the reported validation accuracy optimistic.
    pub fn selects_by_validation(&self) -> bool {
        self.grow || self.keep_best || self.units.iter().any(|unit| unit.candidates.len() > 1)
    }

    /// Returns the width of each unit that has layers.
    pub fn widths(&self) -> impl Iterator<Item = usize> {
        self.units.iter().filter(|unit| !unit.layers.is_empty()).map(|unit| unit.width)
    }

    /// Formats [`widths`](Self::widths) as a comma-separated list.
    pub(crate) fn format_widths(&self) -> String {
        Vec::from_iter(self.widths().map(|width| width.to_string())).join(",")
    }

    /// Returns whether the last stage stores its sufficient statistics in the model.
    pub(crate) fn keeps_statistics(&self) -> bool {
        let solver = self.units.last().and_then(|unit| self.get_solver(unit).as_least_squares());
        solver.is_some_and(|solver| solver.keep_sums)
    }

    /// Returns the solver of `unit`, or the recipe's default solver if `unit` has none.
    pub(crate) fn get_solver<'a>(&'a self, unit: &'a UnitSpec) -> &'a Solver {
        unit.solver.as_ref().unwrap_or(&self.solver)
    }

    /// Iterates over the solvers of individual units, followed by the default solver.
    pub(crate) fn iter_solvers_mut(&mut self) -> impl Iterator<Item = &mut Solver> {
        self.units.iter_mut().filter_map(|unit| unit.solver.as_mut()).chain([&mut self.solver])
    }

    /// Applies `update` to every candidate, and removes the resulting duplicates within each unit.
    pub(crate) fn update_candidates(&mut self, update: impl Fn(&mut Candidate)) {
        for unit in &mut self.units {
            for mut candidate in std::mem::take(&mut unit.candidates) {
                update(&mut candidate);
                if !unit.candidates.contains(&candidate) {
                    unit.candidates.push(candidate);
                }
            }
        }
    }

    /// Returns an [`Error::Recipe`] that names this recipe.
    pub(crate) fn create_error(&self, reason: impl Into<String>) -> Error {
        Error::Recipe { name: self.name.clone(), reason: reason.into() }
    }
}
