//! Measures throughput, so that a fit can meet its fraction of a time budget. Gradient descent shortens
//! its schedule while it runs. Least squares cannot stop early, so it subsamples its images first.

use std::time::{Duration, Instant};

use faer::Mat;
use flcnn_compute::Device;
use flcnn_data::{Dataset, Split};
use flcnn_model::{Graph, Head, ParameterKind, Unit};
use flcnn_runtime::Result;

use super::cost::{Cost, MandatoryWork};
use super::stage::attach_head;
use super::{FrozenBackboneSpec, Stage};
use crate::features::{FeatureSource, create_identity_view};

/// The fixed time to write the output files of a stage.
const FILE_WRITE_SECONDS: f64 = 0.2;
/// The approximate rate at which a stage writes its model, which it does twice.
const WRITTEN_WEIGHTS_PER_SECOND: f64 = 2.5e7;
/// The approximate MACs of the timed batch, because a full batch of a large network takes seconds.
const TIMED_BATCH_MACS: usize = 20_000_000_000;
const MIN_TIMED_IMAGES: usize = 8;
const MIN_MEASUREMENT_DURATION: Duration = Duration::from_millis(40);
/// The maximum time of a least-squares solve, relative to a matrix product with the same MACs.
const SOLVE_OVERHEAD_FACTOR: f64 = 2.0;

/// The part of a run's time budget that one fit may use.
#[derive(Clone, Copy)]
pub struct TimeBudget {
    /// The deadline of the whole run.
    pub deadline: Instant,
    /// The fit's fraction of the time that remains until `deadline`.
    pub fraction: f64,
}

/// The time budget of a fit, with the measurements that a solver needs to meet it.
#[derive(Clone, Copy)]
pub(super) struct TimeAllowance {
    pub budget: TimeBudget,
    pub throughput: ThroughputEstimate,
    /// The number of images that are scored after the fit.
    pub scored_image_count: usize,
}

impl TimeAllowance {
    /// Returns the seconds until the deadline of the whole run.
    pub fn get_remaining_seconds(&self) -> f64 {
        self.budget.deadline.saturating_duration_since(Instant::now()).as_secs_f64()
    }

    /// Returns the seconds to score and save the model after the fit.
    pub fn estimate_finalization_seconds(&self) -> f64 {
        self.throughput.estimate_finalization_seconds(self.scored_image_count)
    }
}

/// The measured inference speed of a stage and its frozen units on this machine.
#[derive(Clone, Copy)]
pub(super) struct ThroughputEstimate {
    /// The time to load the graphs on the device and to run a first batch.
    pub load_seconds: f64,
    pub seconds_per_image: f64,
    write_seconds: f64,
}

impl ThroughputEstimate {
    /// Times a few of `images` through `frozen_units` and `stage`.
    pub fn measure(
        device: &dyn Device,
        frozen_units: &[&Graph],
        stage: &Stage,
        images: &Split,
    ) -> Result<Self> {
        let load_start = Instant::now();
        let iter_graphs = || frozen_units.iter().copied().chain(stage.iter_graphs());
        let mac_count: usize = iter_graphs().map(Graph::mac_count).sum();
        let weight_count: usize = iter_graphs().map(Graph::parameter_count).sum();
        let stage_units = Vec::from_iter(stage.units.iter().map(create_constant_graph));
        let units = Vec::from_iter(frozen_units.iter().copied().chain(&stage_units));
        let head = attach_head(create_constant_graph(&stage.head), units.len());
        let heads = [Head { input_value_index: stage.input_value_index, ..head }];
        let mut source =
            FeatureSource::new(device, images.shape(), stage.augment.fill, &units, &heads)?;
        let sample_count =
            source.batch_size().min((TIMED_BATCH_MACS / mac_count).max(MIN_TIMED_IMAGES));
        let samples =
            vec![create_identity_view(images.ranks().find_first_local_image()); sample_count];
        let mut logits = vec![0.0; sample_count * stage.head.output_shape().channels];
        source.read_local(images, &samples, &mut logits)?;
        let load_seconds = load_start.elapsed().as_secs_f64();

        let run_start = Instant::now();
        let mut image_count = 0;
        while image_count == 0 || run_start.elapsed() < MIN_MEASUREMENT_DURATION {
            source.read_local(images, &samples, &mut logits)?;
            image_count += sample_count;
        }
        Ok(Self {
            load_seconds,
            seconds_per_image: run_start.elapsed().as_secs_f64() / image_count as f64,
            write_seconds: FILE_WRITE_SECONDS + weight_count as f64 / WRITTEN_WEIGHTS_PER_SECOND,
        })
    }

    /// Returns the seconds to complete `work`.
    pub fn estimate_work_seconds(self, work: MandatoryWork, solve_macs_per_second: f64) -> f64 {
        self.estimate_inference_seconds(work.forward_pass_count)
            + work.solve_macs / solve_macs_per_second
    }

    fn estimate_finalization_seconds(self, scored_image_count: usize) -> f64 {
        self.write_seconds + self.load_seconds + self.estimate_inference_seconds(scored_image_count)
    }

    fn estimate_inference_seconds(self, image_count: usize) -> f64 {
        self.load_seconds + 1.1 * self.seconds_per_image * image_count as f64
    }
}

impl Stage {
    /// Returns the seconds to fit and score this stage without dropping images, or 0 if its solver
    /// can stop early. `loaded_units` are the leading units of `backbone` that already have
    /// weights.
    pub fn measure_required_seconds(
        &self,
        cost: &Cost,
        loaded_units: &[Unit],
        backbone: &FrozenBackboneSpec,
        data: &Dataset,
        device: &dyn Device,
        solve_macs_per_second: f64,
    ) -> Result<f64> {
        let Some(work) = cost.mandatory_work else { return Ok(0.0) };
        let untrained_units = backbone.units.iter().skip(loaded_units.len());
        let untrained_units = Vec::from_iter(untrained_units.map(create_constant_graph));
        let units = loaded_units.iter().map(|unit| &unit.graph).chain(&untrained_units);
        let frozen_units = Vec::from_iter(units.take(self.input_unit_count.unwrap_or(usize::MAX)));
        let throughput = ThroughputEstimate::measure(device, &frozen_units, self, &data.train)?;
        Ok(throughput.estimate_work_seconds(work, solve_macs_per_second)
            + throughput.estimate_finalization_seconds(data.val.len() + data.test.len()))
    }
}

/// Returns `graph` with constant weights, which take as long to run as trained weights.
fn create_constant_graph(graph: &Graph) -> Graph {
    let mut graph = graph.without_weights();
    for (_, tensor, values) in graph.iter_weights_mut() {
        *values = vec![f32::from(tensor.kind == ParameterKind::Statistic); tensor.value_count()];
    }
    graph
}

/// Returns the MACs per second of a least-squares solve on this machine, by timing a matrix
/// product.
pub fn measure_solve_macs_per_second() -> f64 {
    const MATRIX_SIZE: usize = 512;
    let matrix = Mat::<f32>::ones(MATRIX_SIZE, MATRIX_SIZE);
    let time_product = |_| {
        let start = Instant::now();
        std::hint::black_box(&matrix * &matrix);
        start.elapsed().as_secs_f64()
    };
    let min_seconds = (0..4).map(time_product).fold(f64::INFINITY, f64::min);
    MATRIX_SIZE.pow(3) as f64 / (SOLVE_OVERHEAD_FACTOR * min_seconds)
}
