//! What each stage of a run trained, and its time and memory.

use flcnn_model::{Graph, Model};
use serde::Serialize;

use crate::events::StageReport;
use crate::metrics::format_percent;

/// The cost of one stage.
#[derive(Clone, Debug, Serialize)]
pub struct StageCost {
    /// The 1-based stage number.
    pub stage: usize,
    /// The multiplications of the stage's units and heads, as a fraction of those of the run's model.
    /// A temporary head can raise it above 1.
    #[serde(rename = "trained_share")]
    pub trained_fraction: Option<f64>,
    /// The wall time of the fit.
    pub seconds: f64,
    /// The peak resident memory.
    pub peak_memory_bytes: Option<u64>,
}

impl StageCost {
    /// The column titles of [`Self::format_cells`].
    pub const HEADER: [&str; 4] = ["stage", "multiplications trained", "seconds", "peak memory"];

    /// Returns the cost of each of the `stages` of the run whose result is `model`.
    pub fn list(stages: &[StageReport], model: &Model) -> Vec<Self> {
        let model_mac_count = model.graphs().map(Graph::mac_count).sum::<usize>() as f64;
        let create_cost = |(report, stage): (&StageReport, usize)| Self {
            stage,
            trained_fraction: report.trained_mac_count.map(|count| count as f64 / model_mac_count),
            seconds: report.seconds,
            peak_memory_bytes: report.peak_memory_bytes,
        };
        stages.iter().zip(1..).map(create_cost).collect()
    }

    /// Returns a table row.
    pub fn format_cells(&self) -> [String; 4] {
        let megabytes = self.peak_memory_bytes.map(|bytes| format!("{:.0} MB", bytes as f64 / 1e6));
        [
            self.stage.to_string(),
            format_percent(self.trained_fraction),
            format!("{:.1}", self.seconds),
            megabytes.unwrap_or_default(),
        ]
    }
}
