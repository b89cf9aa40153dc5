//! Compares every method with the definition of the regression in f64.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use faer::Mat;
use faer::linalg::solvers::Solve;
use flcnn_compute::{
    DesignMatrix, Device, DeviceError, Footprint, Precision, Program, Reference, Runner,
};
use flcnn_cpu::Cpu;
use flcnn_runtime::{Checkpoints, Error, Result};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;
use crate::standardization::regularize_variances;

const PENALTY: f64 = 0.05;
const BLOCKS: [RidgeMethod; 2] = [
    RidgeMethod::Blocks { block_size: 32, max_passes: 60, is_cached: true },
    RidgeMethod::Blocks { block_size: 64, max_passes: 60, is_cached: false },
];
const METHODS: [RidgeMethod; 5] =
    [RidgeMethod::Primal, RidgeMethod::ExactPrimal, RidgeMethod::Dual, BLOCKS[0], BLOCKS[1]];

#[derive(Clone)]
struct TestProblem {
    rows: Vec<f32>,
    labels: Vec<u32>,
    class_weights: Vec<f64>,
}

impl TestProblem {
    /// Correlated features of unequal scales, far from zero. Feature 0 is constant, feature 1 is
    /// zero, and features 2 and 3 are equal.
    fn new(seed: u64, row_count: usize, feature_count: usize, signal: f32) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let class_weights = vec![1.0, 3.0, 0.4];
        let labels: Vec<u32> = (0..row_count).map(|_| rng.random_range(0..3)).collect();
        let mut rows = Vec::new();
        for &label in &labels {
            let shared = rng.random_range(-1.0..1.0);
            let mut row = Vec::from_iter((0..feature_count).map(|index| {
                let class_signal = signal * f32::from(index % 3 == label as usize);
                (30.0 + shared + class_signal + rng.random_range(-1.0..1.0))
                    * (1 + index % 5) as f32
            }));
            (row[0], row[1], row[2]) = (7.0, 0.0, row[3]);
            rows.extend(row);
        }
        Self { rows, labels, class_weights }
    }

    fn feature_count(&self) -> usize {
        self.rows.len() / self.labels.len()
    }

    fn to_ridge_problem<'a>(
        &'a self,
        device: &'a dyn Device,
        penalty: Option<f64>,
    ) -> RidgeProblem<'a> {
        let Self { labels, class_weights, .. } = self;
        let feature_count = self.feature_count();
        let image_count = labels.len();
        RidgeProblem {
            device,
            feature_count,
            group_sizes: &[],
            labels,
            image_count,
            class_weights,
            penalty,
        }
    }

    fn fit(&self, device: &dyn Device, penalty: Option<f64>, method: RidgeMethod) -> RidgeSolution {
        self.to_ridge_problem(device, penalty).fit(&mut &self.rows[..], method).unwrap()
    }

    fn filter_rows(&self, predicate: impl Fn(usize, u32) -> bool) -> Self {
        let all = self.rows.chunks(self.feature_count()).zip(&self.labels).enumerate();
        let (rows, labels): (Vec<_>, Vec<u32>) = all
            .filter(|(index, (_, label))| predicate(*index, **label))
            .map(|(_, row)| row)
            .unzip();
        Self { rows: rows.concat(), labels, ..self.clone() }
    }

    /// Returns the rows with an appended 1 for the bias.
    fn build_design_matrix(&self) -> Mat<f64> {
        let feature_count = self.feature_count();
        let value = |row: usize, index| {
            if index < feature_count { self.rows[row * feature_count + index] } else { 1.0 }
        };
        Mat::from_fn(self.labels.len(), feature_count + 1, |row, index| value(row, index).into())
    }

    /// Returns both sides of the normal equations, with the bias as the last unknown.
    fn build_normal_equations(&self, penalty: f64) -> (Mat<f64>, Mat<f64>) {
        let x = self.build_design_matrix();
        let last = self.feature_count();
        let weight = |row: usize| self.class_weights[self.labels[row] as usize];
        let weighted =
            Mat::from_fn(x.ncols(), x.nrows(), |index, row| weight(row) * x[(row, index)]);
        let one_hot = |row: usize, class| f64::from(self.labels[row] as usize == class);
        let mut lhs = &weighted * &x;
        let rhs = &weighted * Mat::from_fn(x.nrows(), self.class_weights.len(), one_hot);
        let total = lhs[(last, last)];
        let means = Vec::from_iter((0..last).map(|index| lhs[(index, last)] / total));
        let variances = Vec::from_iter(
            (0..last).map(|index| lhs[(index, index)] / total - means[index].powi(2)),
        );
        for (index, variance) in
            regularize_variances(&variances, means.into_iter()).into_iter().enumerate()
        {
            lhs[(index, index)] += penalty * total * variance;
        }
        (lhs, rhs)
    }

    fn solve_directly(&self, penalty: f64) -> Mat<f64> {
        let (lhs, rhs) = self.build_normal_equations(penalty);
        lhs.partial_piv_lu().solve(rhs)
    }

    /// Returns the largest difference between the scores of `fit` and of the solution `expected`.
    fn measure_error(&self, fit: &Coefficients, expected: &Mat<f64>) -> f64 {
        let difference = self.build_design_matrix() * (stack_unknowns(fit) - expected);
        assert!(difference.is_all_finite());
        difference.norm_max()
    }
}

fn stack_unknowns(fit: &Coefficients) -> Mat<f64> {
    let values = [&fit.weights[..], &fit.bias].concat();
    let class_count = fit.bias.len();
    Mat::from_fn(values.len() / class_count, class_count, |index, class| {
        values[index * class_count + class].into()
    })
}

fn create_cpu(precision: Precision) -> Cpu {
    Cpu::new(Some(3), precision).unwrap()
}

#[test]
fn every_method_satisfies_the_normal_equations() {
    let problem = TestProblem::new(0, 300, 70, 0.5);
    let (lhs, rhs) = problem.build_normal_equations(PENALTY);
    for method in METHODS {
        let fit = problem.fit(&Reference, Some(PENALTY), method).coefficients;
        let residual = (&lhs * stack_unknowns(&fit) - &rhs).norm_max() / rhs.norm_max();
        assert!(residual < 1e-5, "{method:?}: {residual:e}");
    }
}

#[test]
fn every_method_agrees_with_a_direct_solve() {
    // More rows than one chunk, a last batch of one row, and more features than rows.
    for (seed, (row_count, feature_count)) in
        (0..).zip([(2305, 70), (90, 150), (257, 2100), (5, 4)])
    {
        let problem = TestProblem::new(seed, row_count, feature_count, 0.5);
        let expected = problem.solve_directly(1.0);
        for (precision, tolerance) in [(Precision::F32, 1e-3), (Precision::Auto, 3e-2)] {
            for method in METHODS {
                let error = problem.measure_error(
                    &problem.fit(&create_cpu(precision), Some(1.0), method).coefficients,
                    &expected,
                );
                assert!(
                    error < tolerance,
                    "{row_count}×{feature_count}, {method:?}, {precision:?}: {error:e}"
                );
            }
        }
    }
}

#[test]
fn low_rank_features_tolerate_quantization_and_a_small_penalty() {
    let narrow = TestProblem::new(3, 200, 8, 0.5);
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    let mixing = Mat::<f32>::from_fn(8, 600, |_, _| rng.random_range(-1.0..1.0));
    let wide = faer::MatRef::from_row_major_slice(&narrow.rows, 200, 8) * mixing;
    let problem = TestProblem { rows: to_row_major(wide.as_ref()), ..narrow };
    let expected = problem.solve_directly(0.01);
    for method in METHODS {
        let fit = problem.fit(&create_cpu(Precision::Auto), Some(0.01), method).coefficients;
        let error = problem.measure_error(&fit, &expected);
        assert!(error < 0.1, "{method:?}: {error:e}");
    }
}

#[test]
fn updates_with_new_rows_and_a_new_class_agree_with_a_direct_solve_on_all() {
    let all = TestProblem::new(1, 900, 70, 0.5);
    let cpu = create_cpu(Precision::Auto);
    let mut first = all.filter_rows(|row, label| row < 400 && label < 2);
    first.class_weights.truncate(2);
    let RidgeSolution { coefficients: mut fit, statistics, .. } =
        first.fit(&cpu, Some(PENALTY), RidgeMethod::ExactPrimal);
    assert!(first.measure_error(&fit, &first.solve_directly(PENALTY)) < 1e-3);
    let mut statistics = statistics.unwrap();
    for more in [
        all.filter_rows(|row, label| row >= 400 && label < 2),
        all.filter_rows(|_, label| label == 2),
    ] {
        (fit, statistics) = more
            .to_ridge_problem(&cpu, Some(PENALTY))
            .update(&mut &more.rows[..], statistics, &[])
            .unwrap();
    }
    let error = all.measure_error(&fit, &all.solve_directly(PENALTY));
    assert!(error < 1e-3, "{error:e}");
}

#[test]
fn constant_features_predict_the_class_priors() {
    for (value, method) in
        [0.0, 5.0].into_iter().flat_map(|value| METHODS.map(|method| (value, method)))
    {
        let labels = [0, 0, 0, 1].repeat(10);
        let class_weights = vec![1.0, 1.0, 1.0];
        let problem = TestProblem { rows: vec![value; 40 * 70], labels, class_weights };
        let fit = problem.fit(&create_cpu(Precision::Auto), None, method).coefficients;
        let scores = problem.build_design_matrix() * stack_unknowns(&fit);
        for (class, prior) in [0.75, 0.25, 0.0].into_iter().enumerate() {
            assert!((scores[(0, class)] - prior).abs() < 1e-3, "{value}, {method:?}: {scores:?}");
        }
    }
}

#[test]
fn selected_penalty_is_near_optimal_on_held_out_rows() {
    let cpu = create_cpu(Precision::F32);
    let mut penalties = Vec::new();
    for signal in [0.05, 1.0] {
        let all =
            TestProblem { class_weights: vec![1.0; 3], ..TestProblem::new(2, 2300, 200, signal) };
        let (train, test) =
            (all.filter_rows(|row, _| row < 300), all.filter_rows(|row, _| row >= 300));
        let targets =
            Mat::from_fn(2000, 3, |row, class| f64::from(test.labels[row] == class as u32));
        let loss = |penalty| {
            let fit = train.fit(&cpu, penalty, RidgeMethod::Primal).coefficients;
            (
                (test.build_design_matrix() * stack_unknowns(&fit) - &targets).squared_norm_l2(),
                fit.penalty,
            )
        };
        let best = (-3..=2).map(|power| loss(Some(10f64.powi(power))).0).fold(f64::MAX, f64::min);
        let (selected_loss, penalty) = loss(None);
        assert!(
            selected_loss < 1.03 * best,
            "signal {signal}: {selected_loss} at {penalty}, against {best}"
        );
        penalties.push(penalty);
    }
    assert!(penalties[0] > penalties[1], "{penalties:?}");
}

#[test]
fn fastest_method_depends_on_the_problem_size() {
    let footprint = create_cpu(Precision::Auto).footprint();
    let best = |row_count, feature_count| {
        ProblemSize { row_count, feature_count, class_count: 10 }.rank_methods(footprint, 6)[0]
    };
    assert_eq!(best(50_000, 2000), RidgeMethod::Primal);
    assert_eq!(best(500, 20_000), RidgeMethod::Dual);
    assert!(matches!(best(50_000, 30_000), RidgeMethod::Blocks { is_cached: true, .. }));
    let memory = |row_count| {
        RidgeMethod::Primal.estimate_bytes(
            ProblemSize { row_count, feature_count: 8192, class_count: 10 },
            footprint,
        )
    };
    assert_eq!(memory(50_000), memory(5_000_000));
}

/// Counts the rows that are read, and cancels the fit after `remaining_progress_calls` progress reports.
struct InterruptingSource<'a> {
    rows: &'a [f32],
    read_count: usize,
    remaining_progress_calls: usize,
    checkpoints: Checkpoints,
}

impl RowSource for InterruptingSource<'_> {
    fn read_rows(&mut self, rows: &[usize], output: &mut [f32]) -> Result<()> {
        self.read_count += rows.len();
        self.rows.read_rows(rows, output)
    }

    fn report_progress(&mut self, _: f64) -> Result<()> {
        self.remaining_progress_calls =
            self.remaining_progress_calls.checked_sub(1).ok_or(Error::Cancelled)?;
        Ok(())
    }

    fn checkpoints(&self) -> Checkpoints {
        self.checkpoints.clone()
    }
}

#[test]
fn uninformative_group_gets_a_larger_penalty_in_every_method() {
    let cpu = Cpu::new(Some(2), Precision::F32).unwrap();
    let group_sizes = [30, 30];
    for informative_group in [0, 1] {
        let parts = [0, 1].map(|group| {
            let signal = if group == informative_group { 0.2 } else { 0.0 };
            TestProblem::new(0, 300, 60, signal)
        });
        // Unequal class weights add offsets to the scores, which would dominate the loss.
        let mut data = TestProblem { class_weights: vec![1.0; 3], ..parts[0].clone() };
        for (row, other) in data.rows.chunks_mut(60).zip(parts[1].rows.chunks(60)) {
            row[30..].copy_from_slice(&other[30..]);
        }
        let problem =
            RidgeProblem { group_sizes: &group_sizes, ..data.to_ridge_problem(&cpu, None) };
        for method in METHODS {
            let RidgeSolution { coefficients, group_factors, .. } =
                problem.fit(&mut &data.rows[..], method).unwrap();
            assert!(
                group_factors[1 - informative_group] > 1.5 * group_factors[informative_group],
                "{method}: {group_factors:?}"
            );
            let (unpenalized, _) = data.build_normal_equations(0.0);
            let (mut lhs, rhs) = data.build_normal_equations(coefficients.penalty);
            for index in 0..60 {
                let term = lhs[(index, index)] - unpenalized[(index, index)];
                lhs[(index, index)] += f64::from(group_factors[index / 30] - 1.0) * term;
            }
            let error = data.measure_error(&coefficients, &lhs.partial_piv_lu().solve(rhs));
            assert!(error < 2e-3, "{method}: {error}");
        }
    }
}

#[test]
fn resumed_fit_is_bit_identical_and_reuses_saved_rows() {
    let [row_count, feature_count] = [2600, 70];
    let cpu = Cpu::new(Some(2), Precision::Auto).unwrap();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let rows = Vec::from_iter((0..row_count * feature_count).map(|_| rng.random::<f32>()));
    let labels = Vec::from_iter((0..row_count as u32).map(|row| row % 3));
    let problem = RidgeProblem {
        device: &cpu,
        feature_count,
        group_sizes: &[40, 30],
        labels: &labels,
        image_count: row_count,
        class_weights: &[1.0; 3],
        penalty: None,
    };
    let blocks = |is_cached| RidgeMethod::Blocks { block_size: 32, max_passes: 2, is_cached };
    for method in [
        RidgeMethod::Primal,
        RidgeMethod::ExactPrimal,
        RidgeMethod::Dual,
        blocks(true),
        blocks(false),
    ] {
        let expected = problem.fit(&mut &rows[..], method).unwrap().coefficients;
        let directory = tempfile::tempdir().unwrap();
        let checkpoints = Checkpoints::new(
            directory.path().into(),
            std::time::Duration::ZERO,
            Default::default(),
        );
        let mut source = InterruptingSource {
            rows: &rows,
            read_count: 0,
            remaining_progress_calls: 0,
            checkpoints,
        };
        let resumed = (1..).find_map(|attempt| {
            source.remaining_progress_calls = 5 * attempt;
            problem.fit(&mut source, method).ok()
        });
        assert!(resumed.unwrap().coefficients.weights == expected.weights, "{method:?}");
        source.read_count = 0;
        source.remaining_progress_calls = usize::MAX;
        assert!(
            problem.fit(&mut source, method).unwrap().coefficients.weights == expected.weights,
            "{method:?}"
        );
        if fs4::available_space(directory.path()).unwrap() < 6_000_000_000 {
            println!("skipped: the disk is too full to keep rows");
        } else {
            assert_eq!(source.read_count, 0, "{method:?}");
        }
    }
}

/// More classes than a batch has rows.
const LARGE_CLASS_COUNT: usize = 700;

#[test]
fn many_classes_give_the_direct_solution() {
    let mut problem = TestProblem::new(3, 2500, 40, 1.0);
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    problem.labels.fill_with(|| rng.random_range(0..LARGE_CLASS_COUNT as u32));
    problem.class_weights = (0..LARGE_CLASS_COUNT).map(|class| 0.5 + (class % 4) as f64).collect();
    let device = Cpu::new(Some(2), Precision::F32).unwrap();
    let expected = problem.solve_directly(PENALTY);
    for method in [RidgeMethod::Primal, RidgeMethod::ExactPrimal, BLOCKS[0]] {
        let error = problem
            .measure_error(&problem.fit(&device, Some(PENALTY), method).coefficients, &expected);
        assert!(error < 1e-4, "{method:?}: {error}");
    }
}

/// Wraps a device, or one of its design matrices, and counts the values of all right-hand sides.
struct CountingWrapper<T> {
    inner: T,
    rhs_value_count: Arc<AtomicUsize>,
}

impl Device for CountingWrapper<Cpu> {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn load(&self, program: Program) -> Result<Box<dyn Runner>, DeviceError> {
        self.inner.load(program)
    }

    fn create_design_matrix(
        &self,
        columns: usize,
        batches: usize,
        is_exact: bool,
    ) -> Result<Box<dyn DesignMatrix>, DeviceError> {
        let inner = self.inner.create_design_matrix(columns, batches, is_exact)?;
        Ok(Box::new(CountingWrapper { inner, rhs_value_count: self.rhs_value_count.clone() }))
    }

    fn estimate_macs_per_second(&self) -> f64 {
        self.inner.estimate_macs_per_second()
    }

    fn footprint(&self) -> Footprint {
        self.inner.footprint()
    }
}

impl DesignMatrix for CountingWrapper<Box<dyn DesignMatrix>> {
    fn push_batch(&mut self, rows: &[f32]) -> Result<(), DeviceError> {
        self.inner.push_batch(rows)
    }

    fn export_batch(&self, batch: usize) -> Result<Cow<'_, [f32]>, DeviceError> {
        self.inner.export_batch(batch)
    }

    fn import_batch(
        &mut self,
        read_words: &dyn Fn(&mut [f32]) -> bool,
    ) -> Result<bool, DeviceError> {
        self.inner.import_batch(read_words)
    }

    fn clear(&mut self) {
        self.inner.clear();
    }

    fn add_gram(
        &mut self,
        batches: Range<usize>,
        columns: Range<usize>,
        sum: &mut [f32],
    ) -> Result<(), DeviceError> {
        self.inner.add_gram(batches, columns, sum)
    }

    fn matmul(&mut self, rhs: &[f32]) -> Result<Vec<f32>, DeviceError> {
        self.rhs_value_count.fetch_add(rhs.len(), Ordering::Relaxed);
        self.inner.matmul(rhs)
    }

    fn add_transposed_matmul(
        &mut self,
        batches: Range<usize>,
        rhs: &[f32],
        sum: &mut [f32],
    ) -> Result<(), DeviceError> {
        self.rhs_value_count.fetch_add(rhs.len(), Ordering::Relaxed);
        self.inner.add_transposed_matmul(batches, rhs, sum)
    }
}

#[test]
fn ten_times_the_rows_and_classes_take_ten_times_the_products() {
    let count_rhs_values = |class_count: usize| {
        let mut problem = TestProblem::new(0, 4 * class_count, 8, 1.0);
        problem.labels = (0..4 * class_count as u32).map(|row| row / 4).collect();
        problem.class_weights = vec![1.0; class_count];
        let inner = Cpu::new(Some(1), Precision::F32).unwrap();
        let device = CountingWrapper { inner, rhs_value_count: Arc::default() };
        problem.fit(&device, Some(PENALTY), RidgeMethod::Primal);
        device.rhs_value_count.load(Ordering::Relaxed)
    };
    assert_eq!(count_rhs_values(5120), 10 * count_rhs_values(512));
}
