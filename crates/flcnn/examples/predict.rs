//! Classifies image files with a saved model.
//!
//! `cargo run --release --example predict -- MODEL IMAGE...`

use std::path::PathBuf;

use flcnn::data::Picture;
use flcnn::{Cpu, Model, Precision, Predictor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let [model, files @ ..] = &paths[..] else { return Err("give MODEL and IMAGE...".into()) };

    let model = Model::load(model)?;
    let mut predictor = Predictor::new(&model, &Cpu::new(None, Precision::Auto)?)?;
    for files in files.chunks(256) {
        let pixels =
            model.preprocessing().apply(&Vec::from_iter(files.iter().map(Picture::file)))?;
        for (file, prediction) in files.iter().zip(predictor.predict(pixels)?) {
            println!("{}: {}", file.display(), model.classes()[prediction.class()]);
        }
    }
    Ok(())
}
