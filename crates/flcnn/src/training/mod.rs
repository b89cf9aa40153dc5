//! Executes a [`Plan`]. Each stage fits new units under a temporary head, on top of the frozen units,
//! and ends with a usable model. End-to-end training is a single stage that contains all units.

mod assessment;
mod cross_validation;
mod notes;
mod preliminary;
mod selection;
mod state;
mod successive_halving;
mod trainer;

use flcnn_compute::Device;
use flcnn_data::Dataset;
use flcnn_model::Model;
use flcnn_runtime::{Checkpoints, Result};

use crate::events::{Event, StageReport};
use crate::planning::Plan;
pub(crate) use preliminary::fit_preliminary_model;
pub(crate) use state::TrainingState;
pub(crate) use trainer::run_stages;

/// The result of a training run.
#[derive(Clone, Debug)]
pub struct Trained {
    /// The model of the stage that [`StageReport::result`] returns.
    pub model: Model,
    /// The report of each stage.
    pub stages: Vec<StageReport>,
}

impl Plan {
    /// Trains as [`train`](crate::train) does. `data` and `device` must be the dataset and the
    /// device that the plan was created for.
    pub fn train(
        self,
        data: &Dataset,
        device: &dyn Device,
        mut observer: impl FnMut(Event) -> Result<()>,
    ) -> Result<Trained> {
        let Self { config, base_model } = self;
        let state = TrainingState::new(base_model);
        let open_checkpoints = |_| Checkpoints::default();
        let cancel = &config.options.cancel;
        run_stages(&config, state, data, device, &open_checkpoints, cancel, &mut observer)
    }
}
