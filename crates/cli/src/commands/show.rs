//! `flcnn show`: prints the layers, sizes and training data of a model, and the cost of a run's stages.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use flcnn::model::Origin;
use flcnn::report::{GraphSummary, StageCost, Summary};
use flcnn::{Model, Run};
use indicatif::HumanCount;
use serde_json::json;

use crate::output::{print_json, print_line, print_table};

#[derive(Args)]
pub struct ShowCommand {
    /// A model file or a run directory
    model: PathBuf,
}

impl ShowCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let model = Model::load_without_fingerprints(&self.model)?;
        let summary = Summary::from_model(&model);
        let stage_costs = StageCost::list(&Run::read_finished_stages(&self.model)?, &model);
        if json {
            let mut object = json!(summary);
            object["stages"] = json!(stage_costs);
            return Ok(print_json(&object)?);
        }
        let units =
            (1..).zip(&summary.units).map(|(number, unit)| (format!("unit {number}"), unit));
        let heads = summary
            .heads
            .iter()
            .map(|head| (format!("head on {}", head.input_unit_count.unwrap_or(0)), head));
        let graphs: Vec<(_, &GraphSummary)> = units.chain(heads).collect();

        let header = ["", "layer", "output", "parameters", "multiplications"].map(String::from);
        let mut rows =
            vec![header.to_vec(), vec!["input".into(), String::new(), summary.input.to_string()]];
        for (name, graph) in &graphs {
            for (index, layer) in graph.layers.iter().enumerate() {
                rows.push(vec![
                    if index == 0 { name.clone() } else { String::new() },
                    layer.layer.clone(),
                    layer.output.to_string(),
                    format_count(layer.parameter_count),
                    format_count(layer.mac_count),
                ]);
            }
        }
        rows.push(vec![
            "total".into(),
            String::new(),
            String::new(),
            format_count(summary.parameter_count),
            format_count(summary.mac_count),
        ]);
        print_table(&rows, 2)?;

        if !stage_costs.is_empty() {
            let rows = stage_costs.iter().map(StageCost::format_cells);
            let rows = [StageCost::HEADER.map(String::from)].into_iter().chain(rows).map(Vec::from);
            print_line("")?;
            print_table(&Vec::from_iter(rows), 1)?;
        }

        print_line("")?;
        for (name, graph) in &graphs {
            if let Some(Origin { data, image_count, class_count, solver }) = &graph.trained_on {
                // A file of pretrained weights does not record its image count.
                let images = if *image_count > 0 {
                    format!("{image_count} images, ")
                } else {
                    String::new()
                };
                print_line(format_args!(
                    "{name} was trained on {data} ({images}{class_count} classes) by {solver}"
                ))?;
            }
        }
        Ok(print_line(format_args!("classes: {}", summary.classes.join(", ")))?)
    }
}

/// Returns `count` with thousands separators, or an empty string for 0.
fn format_count(count: usize) -> String {
    if count == 0 { String::new() } else { HumanCount(count as u64).to_string() }
}
