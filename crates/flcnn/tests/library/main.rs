//! Integration tests of the library, through its public API.

mod building;
mod data_pipeline;
mod least_squares;
mod mirroring;
mod model_file;
mod pretrained;
mod training;

use flcnn::{Cpu, Dataset, Options, Precision, Recipe, Result, Trained};

/// Two small units trained by gradient descent.
const SMALL_RECIPE: &str = include_str!("../fixtures/small.toml");
/// Two small units fitted by least squares.
const CLOSED_FORM_RECIPE: &str = include_str!("../fixtures/closed-form.toml");

fn create_cpu(thread_count: usize) -> Cpu {
    Cpu::new(Some(thread_count), Precision::Auto).unwrap()
}

/// Trains on two threads, and ignores the events.
fn train_on_cpu(recipe: &Recipe, data: &Dataset, options: &Options) -> Result<Trained> {
    flcnn::train(recipe, data, &create_cpu(2), options, |_| Ok(()))
}

/// Returns the first `train_count` training images and 200 test images of the built-in sample.
fn load_fashion_subset(train_count: usize) -> Dataset {
    let data = Dataset::fashion_sample();
    Dataset { train: data.train.take(train_count), test: data.test.take(200), ..data }
}
