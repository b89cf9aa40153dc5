//! Trains on labelled images as `flcnn train` does, and saves the model and its export.
//!
//! `cargo run --release --example train -- DATA MODEL`

use std::path::PathBuf;

use flcnn::data::Reading;
use flcnn::{Cpu, Event, Precision, Prepared, Request, StageReport};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let [data, file] = &paths[..] else { return Err("give DATA and MODEL".into()) };

    let cpu = Cpu::new(None, Precision::Auto)?;
    let Prepared { plan, data, .. } =
        Request::default().prepare(data.as_path(), &cpu, &Reading::default())?;
    plan.notes(&data).iter().for_each(|note| println!("{note}"));
    let trained = plan.train(&data, &cpu, |event| {
        match event {
            Event::StageEnded { stage, .. } => println!("stage {stage} done"),
            Event::FoldStarted { fold, fold_count } => println!("fold {fold} of {fold_count}"),
            _ => {}
        }
        Ok(())
    })?;
    let accuracy = StageReport::result(&trained.stages).and_then(|stage| stage.val_accuracy);
    println!("validation accuracy {accuracy:?}");
    trained.model.save(file)?;
    Ok(trained.model.export(file.with_extension("onnx"))?)
}
