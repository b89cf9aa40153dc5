use std::sync::atomic::{AtomicUsize, Ordering};

use flcnn_compute::{DesignMatrix, DeviceError, Footprint, Op, Precision, Program};
use flcnn_cpu::Cpu;

use super::*;
use crate::{Options, Recipe};

const RECIPE: &str = "
    head = [{ type = 'global-average-pool' }, { type = 'layer-norm' }]
    solver = { type = 'least-squares' }
    units = [{ also_after = [2] }]";

/// A CPU that counts the programs that read images.
struct CountingDevice {
    cpu: Cpu,
    load_count: AtomicUsize,
}

impl Device for CountingDevice {
    fn name(&self) -> String {
        self.cpu.name()
    }

    fn describe_arithmetic(&self) -> Option<String> {
        self.cpu.describe_arithmetic()
    }

    fn load(&self, program: Program) -> Result<Box<dyn Runner>, DeviceError> {
        let reads_images = matches!(program.ops[0], Op::LoadImages { .. });
        self.load_count.fetch_add(reads_images.into(), Ordering::Relaxed);
        self.cpu.load(program)
    }

    fn create_design_matrix(
        &self,
        column_count: usize,
        batch_capacity: usize,
        is_exact: bool,
    ) -> Result<Box<dyn DesignMatrix>, DeviceError> {
        self.cpu.create_design_matrix(column_count, batch_capacity, is_exact)
    }

    fn footprint(&self) -> Footprint {
        self.cpu.footprint()
    }

    fn estimate_macs_per_second(&self) -> f64 {
        self.cpu.estimate_macs_per_second()
    }
}

#[test]
fn cached_rows_yield_the_predictor_probabilities_without_loading_the_units() {
    let shape = Shape::new(64, 64, 3);
    let labels = [0, 1].repeat(6);
    let indices = 0..(labels.len() * shape.value_count()) as u32;
    let pixels = Vec::from_iter(indices.map(|index| (index.wrapping_mul(0x9E37_79B9) >> 24) as u8));
    let classes = vec!["even".into(), "odd".into()];
    let data = Dataset::from_pixels("noise", classes, shape, pixels.clone(), &labels).unwrap();
    let backbone = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/resnet-basic.safetensors");
    let recipe = Recipe { from: vec![backbone.into()], ..Recipe::parse("head", RECIPE).unwrap() };

    // Both precisions use one dataset, so the second must not read the rows of the first.
    for precision in [Precision::F32, Precision::Auto] {
        let cpu = Cpu::new(Some(2), precision).unwrap();
        let device = CountingDevice { cpu, load_count: AtomicUsize::new(0) };
        let train = || crate::train(&recipe, &data, &device, &Options::default(), |_| Ok(()));
        let model = train().unwrap().model;
        assert_eq!(device.load_count.swap(0, Ordering::Relaxed), 1);
        assert!(train().unwrap().model == model);
        let mut source = FeatureSource::for_logits(&model, &device).unwrap();
        let mut probabilities = Vec::new();
        let store_row = |_, logits: &[f32]| {
            flcnn_compute::formulas::softmax(probabilities.push_mut(logits.to_vec()));
        };
        source.for_each_row(&data.train, store_row).unwrap();
        assert_eq!(device.load_count.load(Ordering::Relaxed), 0);

        let mut predictor = crate::Predictor::new(&model, &device).unwrap();
        let predictions = predictor.predict(pixels.clone()).unwrap();
        let expected = predictions.into_iter().map(|prediction| prediction.probabilities);
        assert_eq!(probabilities, Vec::from_iter(expected));
    }
}
