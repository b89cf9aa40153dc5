//! Decides whether `auto` uses a pretrained backbone, and plans a least-squares head on it.

use flcnn_data::Dataset;
use flcnn_image::Sizing;
use flcnn_model::Layer;
use flcnn_runtime::{Error, Result};

use super::backbone::{BackboneCandidate, CONVNEXT_TINY};
use super::backbone_search::BackboneSearch;
use super::comparison::Approach;
use super::{AutoPlanner, Selection, format_size, get_image_size};
use crate::planner::probe::{
    LinearProbe, ProbePrediction, ProbeSplitConfig, compute_accuracy, compute_accuracy_difference,
    compute_downscaled_size,
};
use crate::recipe::{LayerSpec, Recipe, Solver};

/// From this many small images, training from scratch gains so much over its probe that a backbone
/// must halve the error.
const MANY_IMAGE_COUNT: usize = 10_000;
/// The smallest sample of many small images that a head is fitted on.
const MIN_SAMPLE_COUNT: usize = 4_000;
/// The fraction of a time budget that a sample is sized for, which leaves a margin for measuring it.
const SAMPLED_TIME_FRACTION: f64 = 0.8;
/// Images with a shorter side have too little photographic structure for ImageNet features.
const MIN_IMAGE_SIDE: usize = 24;
/// The input side of a backbone for small images. On 3,000 CIFAR-10 images, 96 is 3.7 points worse.
const SMALL_INPUT_SIDE: usize = 128;
/// The maximum input side in the probe of a backbone.
const MAX_PROBE_SIDE: usize = 160;
/// The maximum number of training images, and of scored images, in the probe of a backbone. The
/// probe without a backbone trains on ten times as many, because it gains more from each image.
const MAX_PROBE_IMAGE_COUNT: usize = 150;
/// The target feature count of a head on user-supplied units.
const TARGET_FEATURE_COUNT: usize = 2000;

impl AutoPlanner<'_> {
    /// Returns the total pixel count of all images that the best backbone can process in time.
    pub(super) fn compute_max_pixel_count(&self) -> u64 {
        (self.compute_mac_budget() / CONVNEXT_TINY.macs_per_pixel) as u64
    }

    /// Compares a probe on a backbone that fits the budgets with a probe without one. Returns `None`
    /// if the latter wins, or if no backbone is available. Loading `data` took `load_seconds`.
    pub(super) fn probe_backbones(
        &mut self,
        data: &Dataset,
        load_seconds: f64,
    ) -> Result<Option<BackboneSearch>> {
        let shape = data.train.shape();
        let is_large = Sizing::is_large(get_image_size(data));
        let is_tiny = shape.height.min(shape.width) < MIN_IMAGE_SIDE;
        if !is_large && self.overrides.img_size.is_some() {
            return self.reject_pretrained("the requested image size is too small for a backbone");
        } else if !is_large && (is_tiny || shape.channels == 1) {
            return self.reject_pretrained("tiny or small grayscale images differ from photos");
        }
        let has_many_small_images = !is_large && data.train.len() >= MANY_IMAGE_COUNT;
        if has_many_small_images && (self.overrides.keep_sums || self.has_fine_tuning()) {
            return self.reject_pretrained("a backbone would be too slow for all images");
        }
        let input_size = if is_large { get_image_size(data) } else { [SMALL_INPUT_SIDE; 2] };
        let mut search = self.start_search(data, input_size, is_large, load_seconds);
        // Cross-validation scores every training image.
        if has_many_small_images && !data.is_cross_validated() {
            search.allow_sampling(data.train.len() - MIN_SAMPLE_COUNT);
        }
        let probe_pixel_count =
            (0.05 * self.compute_mac_budget() / CONVNEXT_TINY.macs_per_pixel) as usize;
        let image_count =
            (probe_pixel_count / SMALL_INPUT_SIDE.pow(2)).clamp(30, MAX_PROBE_IMAGE_COUNT);
        let split_config = ProbeSplitConfig {
            max_class_count: MAX_PROBE_IMAGE_COUNT / 10,
            held_out_fraction: 0.25,
            max_scored_count: image_count,
        };
        let probe = LinearProbe::new(self.planner, data, split_config);
        let mut baseline = None;
        while let Some(BackboneCandidate { backbone, size }) =
            self.find_candidate(&mut search, 2 * image_count)
        {
            let Some(probe) = &probe else {
                search.evidence = "there are too few images for a linear probe".into();
                return self.accept_search_if(is_large, search);
            };
            let baseline = match &mut baseline {
                Some(predictions) => predictions,
                unset => match probe.run_from_scratch(compute_downscaled_size(shape, 32), false) {
                    Err(Error::MemoryBudgetExceeded { .. }) => {
                        return self.reject_pretrained("the probe exceeds the memory budget");
                    }
                    predictions => unset.insert(predictions?),
                },
            };
            if baseline.len() >= 50 && compute_accuracy(baseline) >= 0.98 {
                return self.reject_pretrained("probe accuracy is at least 98% without a backbone");
            }
            let probe_size = size.map(|length| length.min(MAX_PROBE_SIDE));
            let recipe = Recipe::find(backbone.name)?;
            match probe.run_recipe(&recipe, image_count, probe_size, false) {
                Ok(pretrained) => {
                    search.evidence = format!(
                        "probe accuracy on {} images is {:.0}% with {} and {:.0}% without",
                        baseline.len(),
                        100.0 * compute_accuracy(&pretrained),
                        backbone.name,
                        100.0 * compute_accuracy(baseline),
                    );
                    let is_preferred = is_backbone_preferred(&pretrained, baseline, is_large);
                    if is_preferred && !halves_error_rate(&pretrained, baseline) {
                        if has_many_small_images {
                            search.evidence +=
                                ", but with this many images a backbone must halve the error";
                            return self.accept_search_if(false, search);
                        }
                        let outcome = self.compare_approaches(data, Some((&recipe, probe_size)))?;
                        if let Some((approach, evidence)) = outcome {
                            search.evidence = evidence;
                            return self.accept_search_if(approach == Approach::Pretrained, search);
                        }
                    }
                    return self.accept_search_if(is_preferred, search);
                }
                Err(error) => search.reject_for_error(backbone, error)?,
            }
        }
        self.notes.extend(search.first_rejection);
        Ok(None)
    }

    /// Returns `search` if `is_accepted`, and otherwise notes its evidence against a backbone.
    fn accept_search_if(
        &mut self,
        is_accepted: bool,
        search: BackboneSearch,
    ) -> Result<Option<BackboneSearch>> {
        if is_accepted { Ok(Some(search)) } else { self.reject_pretrained(&search.evidence) }
    }

    fn reject_pretrained(&mut self, reason: &str) -> Result<Option<BackboneSearch>> {
        self.notes.push(format!("chose no pretrained units: {reason}"));
        Ok(None)
    }

    /// Plans the first candidate of `search` that fits the budgets, as measured on the device. If
    /// none fits, the inner error is the dataset at the size that was loaded last.
    pub(super) fn plan_pretrained(
        &mut self,
        mut search: BackboneSearch,
        mut data: Dataset,
    ) -> Result<Result<Selection, Dataset>> {
        while let Some(candidate) = self.find_candidate(&mut search, 0) {
            let BackboneCandidate { backbone, size } = candidate;
            data = self.resize_dataset(data, size)?;
            search.loaded_size = size;
            let selection = match self.plan_candidate(candidate, data.clone(), &search) {
                Ok(selection) => selection,
                Err(error) => {
                    search.reject_for_error(backbone, error)?;
                    continue;
                }
            };
            let time_ratio = self.planner.measure_time_ratio(&selection.plan, &data)?;
            if time_ratio <= 1.0 || search.is_at_fallback() {
                self.notes.extend(search.first_rejection);
                self.notes.push(format!(
                    "chose a least-squares head on the pretrained {}, at {}: {}",
                    backbone.name,
                    format_size(size),
                    search.evidence
                ));
                return Ok(Ok(selection));
            }
            let estimated_seconds =
                backbone.setup_seconds + selection.estimated_macs / self.macs_per_second;
            let measured_seconds = time_ratio * self.get_available_seconds();
            search.slowdown = search.slowdown.max(measured_seconds / estimated_seconds);
            // The larger slowdown shrinks a sample in the next iteration.
            let image_count = selection.plan.recipe().solver.limit_image_count(data.train.len());
            if !search.allows_sampling || image_count <= MIN_SAMPLE_COUNT {
                search.reject_for_time();
            }
        }
        self.notes.extend(search.first_rejection);
        Ok(Err(data))
    }

    /// Plans a least-squares head on `candidate`. If `search` allows sampling, the head is fitted on only as
    /// many images as the remaining time allows.
    fn plan_candidate(
        &self,
        candidate: BackboneCandidate,
        data: Dataset,
        search: &BackboneSearch,
    ) -> Result<Selection> {
        let mut recipe = self.apply_overrides(Recipe::find(candidate.backbone.name)?, &data)?;
        let scored_count = data.val.len() + data.test.len();
        let mut image_count = data.train.len();
        if let (true, Solver::LeastSquares(solver)) = (search.allows_sampling, &mut recipe.solver) {
            let mut seconds = self.get_available_seconds();
            if self.planner.options.time_budget.is_some() {
                seconds *= SAMPLED_TIME_FRACTION / search.slowdown;
            }
            seconds -= candidate.backbone.setup_seconds;
            let pass_count = seconds * self.macs_per_second / candidate.estimate_image_macs();
            let affordable_count = (pass_count as usize).saturating_sub(scored_count);
            image_count = affordable_count.clamp(MIN_SAMPLE_COUNT.min(image_count), image_count);
            solver.images = (image_count < data.train.len()).then_some(image_count);
        }
        let mut plan = self.planner.create_plan(&recipe, &data)?;
        plan.config.notes.extend((image_count < data.train.len()).then(|| {
            format!(
                "the head is fitted on about {image_count} of the {} training images; a larger \
                 time budget includes more",
                data.train.len()
            )
        }));
        // A fine-tuning epoch costs about four frozen forward passes.
        let fine_tuning_passes =
            plan.recipe().fine_tune.as_ref().map_or(0.0, |solver| 4.0 * solver.epochs);
        let pass_count =
            fine_tuning_passes * data.train.len() as f64 + (image_count + scored_count) as f64;
        Ok(Selection { plan, data, estimated_macs: candidate.estimate_image_macs() * pass_count })
    }

    /// Plans a least-squares head on the units of `Overrides::from`. On units with few channels, the
    /// head pools over a grid to retain spatial information.
    pub(super) fn plan_head_on_user_backbone(&mut self, data: Dataset) -> Result<Selection> {
        let recipe = Recipe { from: Vec::new(), ..Recipe::find("resnet50")? };
        let mut recipe = self.apply_overrides(recipe, &data)?;
        let base_model = self.planner.load_base_model(&recipe, &data)?;
        let last_unit = base_model.units().last();
        let output_shape = last_unit.map_or(data.train.shape(), |unit| unit.graph.output_shape());
        let cells = (TARGET_FEATURE_COUNT / output_shape.channels).isqrt();
        let last_layer =
            last_unit.and_then(|unit| unit.graph.nodes().last()).map(|node| node.layer);
        recipe.head = if last_layer == Some(Layer::Add) {
            // A residual stream has signed values, which a square root would discard.
            Recipe::find(CONVNEXT_TINY.name)?.head
        } else if cells > 1 {
            vec![LayerSpec::GridPool { cells }]
        } else {
            // The square roots of each channel's mean and maximum beat the mean alone.
            let branches =
                vec![vec![LayerSpec::GlobalAveragePool {}], vec![LayerSpec::GlobalMaxPool {}]];
            vec![
                LayerSpec::Inception { channels: None, branches: Some(branches) },
                LayerSpec::Sqrt {},
            ]
        };
        let plan = self.planner.resolve_plan(&recipe, base_model, &data, f64::INFINITY)?;
        self.notes.push("chose a least-squares head on the given units".into());
        Ok(Selection { estimated_macs: plan.validate(&data)?, plan, data })
    }
}

/// Returns whether the `pretrained` probe makes at most half as many errors as the `baseline` probe.
/// Training from scratch is then not expected to match it, and gets no further trial.
fn halves_error_rate(pretrained: &[ProbePrediction], baseline: &[ProbePrediction]) -> bool {
    2.0 * (1.0 - compute_accuracy(pretrained)) <= 1.0 - compute_accuracy(baseline)
}

/// Returns whether the `pretrained` probe beats the `baseline` probe. A difference within one
/// standard error favors the backbone if `is_large`, and the baseline otherwise.
fn is_backbone_preferred(
    pretrained: &[ProbePrediction],
    baseline: &[ProbePrediction],
    is_large: bool,
) -> bool {
    let difference = compute_accuracy_difference(pretrained, baseline);
    let standard_error = difference.standard_error();
    if is_large { difference.mean >= -standard_error } else { difference.mean > standard_error }
}
