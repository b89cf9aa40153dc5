//! The flags of `flcnn train` and `flcnn demo`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use flcnn::Overrides;
use flcnn::data::GroupBy;
use flcnn::recipe::{Mirror, Optimizer};
use flcnn::session::{
    TrainOptions, parse_fold_count, parse_image_size, parse_memory_size, parse_val_fraction,
};

use crate::compute::ComputeArgs;
use crate::label_arguments::LabelArgs;

#[derive(Args)]
pub struct TrainCommand {
    /// Labelled images: a directory, an archive, a label table, an array file, or one of the names
    /// cifar10, cifar100, mnist, fashion-mnist and imagenette
    #[arg(required_unless_present = "resume")]
    pub data: Option<PathBuf>,
    /// Resume an interrupted run. DATA is required only if it has moved
    #[arg(long, value_name = "RUN", conflicts_with_all = ["RecipeArgs", "RunArgs", "LabelArgs", "precision"])]
    pub resume: Option<PathBuf>,
    #[command(flatten)]
    pub recipe_args: RecipeArgs,
    #[command(flatten)]
    pub run_args: RunArgs,
    /// Print solver details
    #[arg(long)]
    pub verbose: bool,
    #[command(flatten)]
    pub label_args: LabelArgs,
    #[command(flatten)]
    pub compute: ComputeArgs,
}

#[derive(Args)]
pub struct DemoCommand {
    #[command(flatten)]
    pub run_args: RunArgs,
    #[command(flatten)]
    pub compute: ComputeArgs,
}

// The flags that only `train` accepts. A doc comment would replace the command's help text.
#[derive(Args)]
pub struct RecipeArgs {
    /// The network and its training settings: a built-in name or a TOML file. `auto` selects them
    /// from the data
    #[arg(long, default_value = "auto", value_name = "NAME|FILE")]
    recipe: PathBuf,
    /// Start from the (first N) frozen units of a model, or of a pretrained recipe such as
    /// convnext-tiny. They replace the recipe's first units
    #[arg(long, value_name = "MODEL[:N]")]
    from: Option<String>,
    /// Epochs per unit, such as 8 or 0.5
    #[arg(long, value_name = "N")]
    epochs: Option<f64>,
    /// Images per optimizer step
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
    /// The learning rate
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// Replace the recipe's optimizer. A different optimizer uses its default learning rate
    #[arg(long, value_name = "adam|adamw|sgd|muon")]
    optimizer: Option<Optimizer>,
    /// The channel count of each unit
    #[arg(long, value_delimiter = ',', value_name = "A,B,C")]
    widths: Option<Vec<usize>>,
    /// The input size
    #[arg(long, value_name = "N|HxW", value_parser = parse_image_size)]
    img_size: Option<[usize; 2]>,
    /// Horizontal flips; `auto` first tests whether flips preserve the labels
    #[arg(long, value_name = "auto|on|off")]
    mirror: Option<Mirror>,
    /// The fraction of the images to hold out when DATA has no validation split [default: 0.1, but
    /// `auto` cross-validates up to 5,000 images]
    #[arg(long, value_name = "X", value_parser = parse_val_fraction)]
    val_fraction: Option<f64>,
    /// Train on all images, and score by cross-validation with N folds
    #[arg(long, value_name = "N", value_parser = parse_fold_count)]
    folds: Option<usize>,
    /// Keep files on one side of the validation split, or in one fold, if this pattern's first
    /// capture is equal in their paths
    #[arg(long, value_name = "REGEX", conflicts_with = "group_column")]
    group_by: Option<GroupBy>,
    /// Store the sufficient statistics of a least-squares head in the model, for `flcnn update`
    #[arg(long)]
    keep_sums: bool,
    /// Add units while validation accuracy improves, and keep the best depth
    #[arg(long, conflicts_with = "end_to_end")]
    grow: bool,
    /// Add a final stage that trains all units jointly for N epochs
    #[arg(long, value_name = "N")]
    fine_tune: Option<usize>,
}

// The flags that both `train` and `demo` accept.
#[derive(Args)]
pub struct RunArgs {
    /// Train all units jointly by backpropagation
    #[arg(long)]
    end_to_end: bool,
    /// The random seed for the split, the initial weights and the order of the images
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// The memory budget of the process, such as 1500M or 2G
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_size)]
    pub memory: Option<usize>,
    /// The time budget of the run, such as 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// The run directory [default: a new directory under runs/]
    #[arg(short, long, value_name = "RUN")]
    pub output: Option<PathBuf>,
    /// The maximum interval between checkpoints. A checkpoint is also saved after every epoch
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub checkpoint_every: Duration,
}

impl RunArgs {
    /// Returns the default options, with the values of these flags.
    pub fn to_options(&self) -> TrainOptions {
        let Self { seed, end_to_end, time, .. } = *self;
        TrainOptions { seed, end_to_end, time_budget: time, ..TrainOptions::default() }
    }
}

impl RecipeArgs {
    /// Returns `options`, with the values of these flags.
    pub fn apply_to(self, options: TrainOptions) -> TrainOptions {
        let overrides = Overrides {
            from: self.from,
            epochs: self.epochs,
            batch_size: self.batch_size,
            optimizer: self.optimizer,
            lr: self.lr,
            widths: self.widths,
            img_size: self.img_size,
            mirror: self.mirror,
            keep_sums: self.keep_sums,
            grow: self.grow,
            fine_tune: self.fine_tune,
        };
        let Self { recipe, val_fraction, folds, group_by, .. } = self;
        TrainOptions { recipe, overrides, val_fraction, fold_count: folds, group_by, ..options }
    }
}
