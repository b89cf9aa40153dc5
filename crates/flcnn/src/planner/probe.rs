//! Linear probes: fast least-squares fits that measure a property of a dataset. A probe is trained
//! and scored on disjoint parts of the training split, so the validation split stays unused.

use flcnn_compute::Shape;
use flcnn_compute::formulas::{argmax, softmax};
use flcnn_data::{Dataset, Example, Split};
use flcnn_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Planner;
use crate::features::FeatureSource;
use crate::planning::Options;
use crate::recipe::Recipe;
use crate::solver::memory::estimate_dataset_bytes;

/// The training image count of a probe without pretrained units, which then takes under a second.
const SCRATCH_PROBE_IMAGE_COUNT: usize = 1500;
/// Grid pooling over a longer side would exceed the maximum stride.
const MAX_SIDE: usize = 256;
/// The indices of a class's two subsets in [`LinearProbe::class_subsets`].
const TRAIN_SUBSET: usize = 0;
const HELD_OUT_SUBSET: usize = 1;

/// A partition of the training split on which probes are trained and scored.
pub struct LinearProbe<'a> {
    planner: &'a Planner<'a>,
    data: &'a Dataset,
    /// For each class of the probe, its training images and its held-out images.
    class_subsets: Vec<[Split; 2]>,
    max_scored_count: usize,
    /// The bytes that the caller holds during a fit.
    retained_bytes: usize,
}

/// How a [`LinearProbe`] partitions the training split.
pub struct ProbeSplitConfig {
    /// The maximum number of classes. The largest classes are used.
    pub max_class_count: usize,
    /// The fraction of each class that is held out.
    pub held_out_fraction: f64,
    /// The approximate maximum number of held-out images that are scored, over all classes.
    pub max_scored_count: usize,
}

/// A probe's prediction for one held-out image. Each array has the value for the original image,
/// then the value for the flipped image. Without flips, both are for the original.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProbePrediction {
    /// The label, as an index into the probe's classes.
    pub label: u32,
    pub is_correct: [bool; 2],
    /// The predicted probability of `label`.
    pub label_probability: [f64; 2],
}

impl<'a> LinearProbe<'a> {
    /// Returns `None` unless at least two classes of `data.train` have two images each.
    pub fn new(
        planner: &'a Planner<'a>,
        data: &'a Dataset,
        config: ProbeSplitConfig,
    ) -> Option<Self> {
        let mut examples_by_class = vec![Vec::new(); data.classes.len()];
        for &example in data.train.members() {
            examples_by_class[example.label as usize].push(example);
        }
        examples_by_class.retain(|examples| examples.len() >= 2);
        examples_by_class.sort_by_key(|examples| std::cmp::Reverse(examples.len()));
        examples_by_class.truncate(config.max_class_count);
        let split_class = |examples: &Vec<Example>| {
            // Near-duplicates are mostly adjacent, so a contiguous split keeps them on one side.
            let held_out_count =
                ((examples.len() as f64 * config.held_out_fraction) as usize).max(1);
            let (train, held_out) = examples.split_at(examples.len() - held_out_count);
            [train, held_out].map(|subset| data.train.with_examples(subset.into()))
        };
        (examples_by_class.len() >= 2).then(|| Self {
            planner,
            data,
            class_subsets: examples_by_class.iter().map(split_class).collect(),
            max_scored_count: config.max_scored_count,
            retained_bytes: estimate_dataset_bytes(data) as usize,
        })
    }

    /// Sets the bytes that the caller holds during a fit. The default is the size of the dataset.
    pub fn with_retained_bytes(self, retained_bytes: usize) -> Self {
        Self { retained_bytes, ..self }
    }

    pub fn class_count(&self) -> usize {
        self.class_subsets.len()
    }

    /// Exchanges the training images and the held-out images.
    pub fn swap_subsets(&mut self) {
        self.class_subsets.iter_mut().for_each(|subsets| subsets.reverse());
    }

    /// Returns up to `image_count` images of the subset `subset_index`, equally many from each class.
    /// Their labels are indices into the probe's classes.
    fn sample_subset(&self, subset_index: usize, image_count: usize) -> Split {
        let sample_class = |(subsets, label): (&[Split; 2], u32)| {
            let class_image_count = (image_count / self.class_count()).max(1);
            let sample = subsets[subset_index].subsample_evenly(class_image_count);
            Vec::from_iter(sample.members().iter().map(|&example| Example { label, ..example }))
        };
        let examples = self.class_subsets.iter().zip(0..).flat_map(sample_class);
        self.data.train.with_examples(examples.collect())
    }

    /// Calls [`run_recipe`](Self::run_recipe) with the network of [`create_probe_recipe`].
    pub fn run_from_scratch(
        &self,
        size: [usize; 2],
        with_flips: bool,
    ) -> Result<Vec<ProbePrediction>> {
        let shape = Shape { height: size[0], width: size[1], ..self.data.train.shape() };
        let image_count = SCRATCH_PROBE_IMAGE_COUNT.max(2 * self.class_count());
        self.run_recipe(&create_probe_recipe(shape, usize::MAX)?, image_count, size, with_flips)
    }

    /// Trains `recipe` on up to `image_count` images, resized to `size`, and predicts the held-out
    /// images. If that exceeds the memory budget, all ranks fail with
    /// [`Error::MemoryBudgetExceeded`] before the fit.
    pub fn run_recipe(
        &self,
        recipe: &Recipe,
        image_count: usize,
        size: [usize; 2],
        with_flips: bool,
    ) -> Result<Vec<ProbePrediction>> {
        let Planner { device, ref options, reading } = *self.planner;
        let train = self.sample_subset(TRAIN_SUBSET, image_count);
        let held_out = self.sample_subset(HELD_OUT_SUBSET, self.max_scored_count);
        let shape = Shape { height: size[0], width: size[1], ..train.shape() };
        let list_labels =
            |images: &Split| Vec::from_iter(images.members().iter().map(|example| example.label));
        let classes = Vec::from_iter((0..self.class_count()).map(|class| class.to_string()));
        let train_pixels = train.gather_resized(size)?;
        let data = self.data.derive_from_pixels(
            classes.clone(),
            shape,
            train_pixels,
            &list_labels(&train),
        )?;
        let mut pixels = held_out.gather_resized(size)?;
        // Each scored image needs its pixels and its probabilities, original and flipped.
        let probability_bytes = 2 * size_of::<f32>() * held_out.len() * self.class_count();
        let retained_bytes = self.retained_bytes + 3 * pixels.len() + probability_bytes;
        let probe_options = Options {
            seed: options.seed,
            memory_budget: options
                .memory_budget
                .map(|budget| budget.saturating_sub(retained_bytes)),
            cancel: options.cancel.clone(),
            ..Options::default()
        };
        // A memory error travels in the inner result, so that every rank receives both byte counts.
        let predictions = self.data.ranks().run_on_root(|| {
            let plan =
                match Planner::new(device, &probe_options, reading).create_plan(recipe, &data) {
                    Err(Error::MemoryBudgetExceeded { required_bytes, budget_bytes }) => {
                        return Ok(Err((required_bytes + retained_bytes, budget_bytes)));
                    }
                    plan => plan?,
                };
            let model = plan.without_assessment().train(&data, device, |_| Ok(()))?.model;
            if with_flips {
                let rows = pixels.chunks(shape.width * shape.channels);
                let flipped = rows.flat_map(|row| row.rchunks(shape.channels).flatten().copied());
                pixels.extend(Vec::from_iter(flipped));
            }
            let view_count = 1 + usize::from(with_flips);
            let labels = list_labels(&held_out).repeat(view_count);
            let views = self.data.derive_from_pixels(classes, shape, pixels, &labels)?.train;
            let mut outcomes = Vec::new();
            FeatureSource::for_logits(&model, device)?.for_each_row(
                &views,
                |example, logits| {
                    let mut probabilities = logits.to_vec();
                    softmax(&mut probabilities);
                    let label = example.label as usize;
                    outcomes.push((argmax(&probabilities) == label, probabilities[label]));
                },
            )?;
            let collect_views = |(index, &Example { label, .. }): (usize, &Example)| {
                let views = [outcomes[index], outcomes[(index + held_out.len()) % outcomes.len()]];
                ProbePrediction {
                    label,
                    is_correct: views.map(|(is_correct, _)| is_correct),
                    label_probability: views.map(|(_, probability)| probability.into()),
                }
            };
            Ok(Ok(held_out.members().iter().enumerate().map(collect_views).collect()))
        })?;
        predictions.map_err(|(required_bytes, default_budget)| Error::MemoryBudgetExceeded {
            required_bytes,
            budget_bytes: options.memory_budget.unwrap_or(default_budget),
        })
    }
}

/// The mean and the standard deviation of a sample.
#[derive(Clone, Copy)]
pub struct SampleStatistics {
    pub mean: f64,
    pub std: f64,
    pub count: f64,
}

impl SampleStatistics {
    pub fn from_values(values: impl Iterator<Item = f64> + Clone) -> Self {
        let count = values.clone().count() as f64;
        let mean = values.clone().sum::<f64>() / count;
        let sum_of_squares: f64 = values.map(|value| (value - mean).powi(2)).sum();
        Self { mean, std: (sum_of_squares / (count - 1.0).max(1.0)).sqrt(), count }
    }

    /// Returns the standard error of the mean.
    pub fn standard_error(self) -> f64 {
        self.std / self.count.sqrt()
    }
}

/// Returns the accuracy of `predictions` on the original images.
pub fn compute_accuracy(predictions: &[ProbePrediction]) -> f64 {
    let correct_count = predictions.iter().filter(|prediction| prediction.is_correct[0]).count();
    correct_count as f64 / predictions.len() as f64
}

/// Returns the paired accuracy difference, `candidate` minus `baseline`, with its standard error.
pub fn compute_accuracy_difference(
    candidate: &[ProbePrediction],
    baseline: &[ProbePrediction],
) -> SampleStatistics {
    SampleStatistics::from_values(candidate.iter().zip(baseline).map(|(candidate, baseline)| {
        f64::from(candidate.is_correct[0]) - f64::from(baseline.is_correct[0])
    }))
}

/// Returns a height and width with the aspect ratio of `shape` and about `side`² pixels. A smaller
/// `shape` is not upscaled.
pub fn compute_downscaled_size(shape: Shape, side: usize) -> [usize; 2] {
    let scale = side as f64 / (shape.pixel_count() as f64).sqrt();
    let scale_length = |length: usize| (4 * (length as f64 * scale / 4.0).round() as usize).max(4);
    [shape.height, shape.width]
        .map(|length| if scale < 1.0 { scale_length(length) } else { length }.min(MAX_SIDE))
}

/// Returns a recipe with one narrow unit of whitened patches, which first downsamples images of
/// `image_shape` to at most `max_side`.
pub fn create_probe_recipe(image_shape: Shape, max_side: usize) -> Result<Recipe> {
    let pool_size =
        [image_shape.height, image_shape.width].map(|length| length.div_ceil(max_side).min(64));
    let component_count = if image_shape.channels == 1 { 9 } else { 16 };
    let text = format!(
        r#"
        head = [{{ type = "grid-pool", cells = 4 }}, {{ type = "sqrt" }}]
        solver = {{ type = "least-squares" }}
        [[units]]
        layers = [
          {{ type = "average-pool", size = {pool_size:?} }},
          {{ type = "conv", size = 3, channels = {component_count}, kernels = {{ type = "principal", whitening = 0.01 }} }},
          {{ type = "contrast", floor = 0.03 }},
          {{ type = "conv", size = 3, channels = 128, kernels = {{ type = "clusters", whitening = 1, rounds = 2, threshold = 0.25 }} }},
          {{ type = "relu" }}, {{ type = "average-pool", size = 2, padding = "same" }},
        ]"#
    );
    Recipe::parse("linear-probe", &text)
}
