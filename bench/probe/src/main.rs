//! Prints one measurement for the benchmarks:
//!
//! - `peak THREADS SECONDS`: the f32 GFLOP/s of a loop of fused multiply-adds.
//! - `predict THREADS SECONDS MODEL IMAGE_COUNT`: the images/s of the library, with IMAGE_COUNT
//!   images per call.
//! - `novelty THREADS SECONDS MODEL IMAGE_COUNT`: the median time of a prediction with the novelty
//!   score, divided by the time without it.
//! - `load THREADS DIRECTORY SIDE EPOCHS`: reads DIRECTORY and copies its pixels into shuffled
//!   batches. The caller times the process.
//! - `ridge THREADS DIRECTORY PENALTY`: the seconds of a fit on the files `rows` (f32) and `labels`
//!   (u8) in DIRECTORY. Writes the file `weights` (f32) to DIRECTORY.

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use flcnn::recipe::LeastSquaresSolver;
use flcnn::{Cpu, Dataset, Device, Isa, Model, Precision, Predictor, Sizing};
use flcnn_ridge::RidgeProblem;
use rand::prelude::{SeedableRng, SliceRandom};
use rand::rngs::ChaCha8Rng;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let measurement = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["peak", threads, seconds] => measure_peak_gflops(threads.parse()?, seconds.parse()?)?,
        ["predict", threads, seconds, model_path, image_count] => {
            let model = Model::load(model_path)?;
            measure_prediction_rate(
                threads.parse()?,
                seconds.parse()?,
                &model,
                image_count.parse()?,
            )?
        }
        ["novelty", threads, seconds, model_path, image_count] => {
            let model = Model::load(model_path)?;
            measure_novelty_overhead(
                threads.parse()?,
                seconds.parse()?,
                model,
                image_count.parse()?,
            )?
        }
        ["ridge", threads, directory, penalty] => {
            time_ridge_fit(threads.parse()?, directory.as_ref(), penalty.parse()?)?
        }
        ["load", threads, directory, side, epochs] => {
            load_batches(threads.parse()?, directory.as_ref(), side.parse()?, epochs.parse()?)?
        }
        _ => bail!(
            "expected `peak THREADS SECONDS`, `predict THREADS SECONDS MODEL IMAGE_COUNT`, \
             `novelty THREADS SECONDS MODEL IMAGE_COUNT`, \
             `load THREADS DIRECTORY SIDE EPOCHS` or `ridge THREADS DIRECTORY PENALTY`"
        ),
    };
    println!("{measurement}");
    Ok(())
}

/// Calls `run_iteration` once to warm up, then repeatedly for `seconds`. Each call returns the
/// number of items that it processed, and the result is in items per second.
fn measure_rate(seconds: f64, mut run_iteration: impl FnMut() -> Result<usize>) -> Result<f64> {
    run_iteration()?;
    let start_time = Instant::now();
    let mut item_count = 0;
    while start_time.elapsed().as_secs_f64() < seconds {
        item_count += run_iteration()?;
    }
    Ok(item_count as f64 / start_time.elapsed().as_secs_f64())
}

fn measure_prediction_rate(
    thread_count: usize,
    seconds: f64,
    model: &Model,
    image_count: usize,
) -> Result<f64> {
    let mut predictor = Predictor::new(model, &Cpu::new(Some(thread_count), Precision::Auto)?)?;
    let pixels = create_pixels(model, image_count);
    measure_rate(seconds, || Ok(predictor.predict(pixels.clone())?.len()))
}

fn create_pixels(model: &Model, image_count: usize) -> Arc<[u8]> {
    let value_count = image_count * model.preprocessing().shape.value_count();
    (0..value_count).map(|index| (index * 7919 % 251) as u8).collect()
}

fn measure_novelty_overhead(
    thread_count: usize,
    seconds: f64,
    mut model: Model,
    image_count: usize,
) -> Result<f64> {
    let cpu = Cpu::new(Some(thread_count), Precision::Auto)?;
    let mut with_detector = Predictor::new(&model, &cpu)?;
    model.novelty_detector = None;
    let mut without_detector = Predictor::new(&model, &cpu)?;
    let pixels = create_pixels(&model, image_count);
    let time_prediction = |predictor: &mut Predictor| {
        let start_time = Instant::now();
        predictor.predict(pixels.clone()).map(|_| start_time.elapsed().as_secs_f64())
    };
    let mut ratios = Vec::new();
    measure_rate(seconds, || {
        ratios.push(time_prediction(&mut with_detector)? / time_prediction(&mut without_detector)?);
        Ok(image_count)
    })?;
    ratios.sort_by(f64::total_cmp);
    Ok(ratios[ratios.len() / 2])
}

/// Returns a checksum of the batches, which keeps the copies from being optimized away.
fn load_batches(
    thread_count: usize,
    directory: &Path,
    side: usize,
    epoch_count: u64,
) -> Result<f64> {
    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build_global()?;
    let split = Dataset::open(directory, Sizing::Size { height: side, width: side })?.train;
    let mut examples = split.members().to_vec();
    let mut checksum = 0.0;
    for epoch in 0..epoch_count {
        examples.shuffle(&mut ChaCha8Rng::seed_from_u64(epoch));
        for batch in examples.chunks(128) {
            let pixels = Vec::from_iter(batch.iter().map(|&example| split.image(example))).concat();
            checksum += f64::from(black_box(pixels)[0]);
        }
    }
    Ok(checksum)
}

fn time_ridge_fit(thread_count: usize, directory: &Path, penalty: f64) -> Result<f64> {
    let labels = Vec::from_iter(fs::read(directory.join("labels"))?.into_iter().map(u32::from));
    let rows: Vec<f32> = bytemuck::pod_collect_to_vec(&fs::read(directory.join("rows"))?);
    let class_count = labels.iter().max().map_or(0, |&max_label| max_label as usize + 1);
    let start_time = Instant::now();
    let cpu = Cpu::new(Some(thread_count), Precision::Auto)?;
    let problem = RidgeProblem {
        device: &cpu,
        feature_count: rows.len() / labels.len(),
        group_sizes: &[],
        labels: &labels,
        image_count: labels.len(),
        class_weights: &vec![1.0; class_count],
        penalty: Some(penalty),
    };
    let method =
        problem.size().rank_methods(cpu.footprint(), LeastSquaresSolver::default().passes)[0];
    let weights = problem.fit(&mut &rows[..], method)?.coefficients.weights;
    let seconds = start_time.elapsed().as_secs_f64();
    fs::write(directory.join("weights"), bytemuck::cast_slice(&weights))?;
    Ok(seconds)
}

fn measure_peak_gflops(thread_count: usize, seconds: f64) -> Result<f64> {
    let level = match Isa::best()? {
        Isa::Portable => Level::baseline(),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => Level::new().as_avx2().map_or(Level::baseline(), Level::Avx2),
        _ => Level::new(),
    };
    let measure_flops =
        || measure_rate(seconds, || Ok(dispatch!(level, simd => run_fma_loop(simd))));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..thread_count).map(|_| scope.spawn(measure_flops)));
        threads
            .into_iter()
            .map(|thread| Ok(thread.join().expect("the loop cannot panic")? / 1e9))
            .sum()
    })
}

/// Returns the number of floating-point operations. Twelve independent accumulators hide the
/// latency of the fused multiply-add.
#[inline(always)]
fn run_fma_loop<S: Simd>(simd: S) -> usize {
    const ITERATION_COUNT: usize = 100_000;
    let [a, b] = black_box([S::f32s::splat(simd, 1e-3); 2]);
    let mut accumulators = black_box([a; 12]);
    for _ in 0..ITERATION_COUNT {
        for accumulator in &mut accumulators {
            *accumulator = accumulator.mul_add(a, b);
        }
    }
    2 * ITERATION_COUNT * black_box(accumulators).len() * S::f32s::LEN
}
