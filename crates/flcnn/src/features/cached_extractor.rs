//! Reads the features of pretrained units from the dataset's cache, and computes the missing rows.

use std::env::consts::{ARCH, OS};
use std::hash::Hash;

use flcnn_compute::{Device, Fill, Sample, Shape};
use flcnn_data::{Example, Split};
use flcnn_model::{BatchRunner, Graph, Head, choose_inference_batch_size};
use flcnn_runtime::{Result, compute_hash};
use xxhash_rust::xxh3::Xxh3;

/// Increment this if the bits of a row or the layout of a table change without a new crate version.
const FORMAT_VERSION: u32 = 1;
/// Storing and reading a value takes as long as a few hundred multiply-accumulates.
const MIN_MACS_PER_VALUE: usize = 5000;
/// Longer rows would fill the disk.
const MAX_ROW_LENGTH: usize = 1 << 14;
const WEIGHTS_PER_HASH_UPDATE: usize = 4096;

/// Pretrained units and branches on top of them, which are loaded at the first cache miss.
pub struct CachedExtractor<'a> {
    device: &'a dyn Device,
    image_shape: Shape,
    fill: Fill,
    units: Vec<&'a Graph>,
    branches: Vec<Head>,
    /// The hash of everything that determines a row, apart from the image and its view.
    key: u128,
    runner: Option<BatchRunner>,
}

impl<'a> CachedExtractor<'a> {
    /// Returns `None` if the outputs of `branches` should not be cached: if they depend on a unit
    /// after `pretrained_units` or on kernels of their own, which differ in each run, or if they
    /// are cheap to compute or too long.
    pub fn new(
        device: &'a dyn Device,
        image_shape: Shape,
        fill: Fill,
        pretrained_units: &[&'a Graph],
        branches: &[Head],
    ) -> Option<Self> {
        let unit_count = branches.iter().map(|branch| branch.input_unit_count).max()?;
        let units = pretrained_units.get(..unit_count)?;
        let row_length = compute_row_length(branches);
        let mac_count: usize = units.iter().map(|unit| unit.mac_count()).sum();
        if branches.iter().any(|branch| branch.graph.mac_count() > 0)
            || row_length > MAX_ROW_LENGTH.min(mac_count / MIN_MACS_PER_VALUE)
        {
            return None;
        }
        let key = compute_extractor_key(&device.describe_arithmetic()?, units, branches);
        let units = units.to_vec();
        let branches = branches.to_vec();
        Some(Self { device, image_shape, fill, units, branches, key, runner: None })
    }

    /// Returns the maximum number of samples in one device call.
    pub fn batch_size(&self) -> usize {
        let branches = self.branches.iter().map(|branch| &branch.graph);
        choose_inference_batch_size(self.units.iter().copied().chain(branches))
    }

    /// Returns the number of values for one sample.
    pub fn row_length(&self) -> usize {
        compute_row_length(&self.branches)
    }

    /// Writes one row for each of `samples` to `rows`. This rank must store their `images`.
    pub fn read_rows(
        &mut self,
        images: &Split,
        samples: &[Sample],
        rows: &mut [f32],
    ) -> Result<()> {
        let row_length = self.row_length();
        let Some(table) = images.open_feature_table(self.key, row_length) else {
            return self.compute_rows(images, samples, rows);
        };
        let mut misses = Vec::new();
        for (&sample, row) in samples.iter().zip(rows.chunks_mut(row_length)) {
            let key = self.compute_row_key(images, sample);
            if !table.read_row(key, row) {
                misses.push((sample, key, row));
            }
        }
        for batch in misses.chunks_mut(self.batch_size()) {
            let (samples, keys): (Vec<_>, Vec<_>) =
                batch.iter().map(|&(sample, key, _)| (sample, key)).unzip();
            let mut computed_rows = vec![0.0; batch.len() * row_length];
            self.compute_rows(images, &samples, &mut computed_rows)?;
            table.append_rows(&keys, &computed_rows);
            for ((_, _, row), values) in batch.iter_mut().zip(computed_rows.chunks(row_length)) {
                row.copy_from_slice(values);
            }
        }
        Ok(())
    }

    fn compute_rows(&mut self, images: &Split, samples: &[Sample], rows: &mut [f32]) -> Result<()> {
        let runner = match &mut self.runner {
            Some(runner) => runner,
            unloaded => unloaded.insert(BatchRunner::for_branches(
                self.device,
                self.image_shape,
                self.fill,
                &self.units,
                &self.branches,
            )?),
        };
        runner.run(samples, rows, |batch| Ok(images.load_batch(batch)?))
    }

    /// The fill is part of the key only for a shifted view, so that fitting and scoring share the
    /// unaugmented rows. Frozen graphs ignore the label and the dropout seed.
    fn compute_row_key(&self, images: &Split, sample: Sample) -> u64 {
        let Sample { image_index, label, shift, flip, cutout, dropout_seed: _ } = sample;
        let fill = (shift != [0, 0]).then_some(self.fill as u8);
        compute_hash((
            images.fingerprint(Example { image_index, label }),
            shift,
            flip,
            cutout,
            fill,
        ))
    }
}

fn compute_row_length(branches: &[Head]) -> usize {
    branches.iter().map(|branch| branch.graph.output_shape().value_count()).sum()
}

fn compute_extractor_key(arithmetic: &str, units: &[&Graph], branches: &[Head]) -> u128 {
    let mut hasher = Xxh3::new();
    (FORMAT_VERSION, env!("CARGO_PKG_VERSION"), ARCH, OS, arithmetic).hash(&mut hasher);
    let inputs = branches.iter().map(|branch| (branch.input_unit_count, branch.input_value_index));
    Vec::from_iter(inputs).hash(&mut hasher);
    let mut bits = Vec::new();
    for graph in units.iter().copied().chain(branches.iter().map(|branch| &branch.graph)) {
        format!("{:?}", graph.without_weights()).hash(&mut hasher);
        for (_, _, weights) in graph.iter_weights() {
            for chunk in weights.chunks(WEIGHTS_PER_HASH_UPDATE) {
                bits.clear();
                bits.extend(chunk.iter().map(|weight| weight.to_bits()));
                bits.hash(&mut hasher);
            }
        }
    }
    hasher.digest128()
}
