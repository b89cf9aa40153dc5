//! A data source of one's own: it draws discs and rings.
//!
//! `cargo run --release --example own_data`

use flcnn::data::{DataError, DataSource, Picture, Pictures, Reading};
use flcnn::{Cpu, Dataset, Precision, Prepared, Request, Shape, Sizing, StageReport};
use rand::prelude::*;

const SIDE: usize = 20;

struct Circles {
    count: u32,
}

impl DataSource for Circles {
    fn read(&self, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError> {
        // It may be read twice, and must then give the same images.
        let mut rng = rand::rngs::ChaCha8Rng::seed_from_u64(0);
        let labels = Vec::from_iter((0..self.count).map(|index| index % 2));
        let draw = |&label: &u32| {
            let [row, column] = [(); 2].map(|()| rng.random_range(6.0..14.0f32));
            let inked = if label == 0 { 0.0..5.0 } else { 3.0..5.0 };
            let pixel = |at: usize| {
                let distance = ((at / SIDE) as f32 - row).hypot((at % SIDE) as f32 - column);
                rng.random_range(0..100) + 150 * u8::from(inked.contains(&distance))
            };
            Picture::from_u8(Shape::new(SIDE, SIDE, 1), (0..SIDE * SIDE).map(pixel).collect())
        };
        let images = labels.iter().map(draw).collect::<Result<_, _>>()?;
        let classes = vec!["disc".into(), "ring".into()];
        Pictures { name: "circles".into(), classes, images, labels }.read(sizing, reading)
    }
}

fn main() -> flcnn::Result<()> {
    let cpu = Cpu::new(None, Precision::Auto)?;
    let Prepared { plan, data, .. } =
        Request::default().prepare(&Circles { count: 400 }, &cpu, &Reading::default())?;
    let trained = plan.train(&data, &cpu, |_| Ok(()))?;
    let accuracy = StageReport::result(&trained.stages).and_then(|stage| stage.val_accuracy);
    println!("validation accuracy {accuracy:?}");
    Ok(())
}
