//! Selects the device of a session, and divides a node's processors among its ranks.

use std::ops::Deref;

use flcnn_compute::{Device, DeviceError, Footprint};
use flcnn_runtime::{Ranks, Result};

use super::{DeviceChoice, Session, gpu};

/// A CPU runs inference on fewer images than this in the time that a GPU needs to initialize.
const MIN_GPU_IMAGE_COUNT: usize = 10_000;

/// The device that a [`Session`] selected. It dereferences to the [`Device`].
pub struct SelectedDevice {
    device: Box<dyn Device>,
    pub(super) is_gpu: bool,
    /// Why [`DeviceChoice::Auto`] could not use a GPU, if it tried to.
    pub cpu_fallback: Option<CpuFallback>,
}

/// Why [`DeviceChoice::Auto`] selected the CPU.
#[derive(Debug, thiserror::Error)]
pub enum CpuFallback {
    /// The CUDA libraries would take more than half of the memory budget.
    #[error("the memory budget is too small for the GPU libraries")]
    MemoryBudget,
    /// No GPU could be opened.
    #[error(transparent)]
    GpuUnavailable(DeviceError),
}

impl Deref for SelectedDevice {
    type Target = dyn Device;

    fn deref(&self) -> &Self::Target {
        &*self.device
    }
}

impl Session {
    /// Selects the device for training. It fails only if [`DeviceChoice::Cuda`] was requested and
    /// no GPU can be opened.
    pub fn select_training_device(&self) -> Result<SelectedDevice> {
        let local_rank = self.ranks.local_ranks().partition_point(|&rank| rank < self.ranks.rank());
        let open_gpu = || {
            let device = gpu::open_device(local_rank, self.compute.precision)?;
            Ok::<_, DeviceError>(SelectedDevice { device, is_gpu: true, cpu_fallback: None })
        };
        let is_budget_too_small =
            self.memory_budget.is_some_and(|bytes| !gpu_fits_in_budget(bytes));
        Ok(match self.compute.device {
            DeviceChoice::Cpu => self.select_cpu(None),
            DeviceChoice::Cuda => open_gpu()?,
            DeviceChoice::Auto if is_budget_too_small => {
                self.select_cpu(Some(CpuFallback::MemoryBudget))
            }
            DeviceChoice::Auto => open_gpu()
                .unwrap_or_else(|error| self.select_cpu(Some(CpuFallback::GpuUnavailable(error)))),
        })
    }

    /// Selects the device for one pass over `image_count` images. It fails as
    /// [`select_training_device`](Self::select_training_device) does.
    pub fn select_inference_device(&self, image_count: usize) -> Result<SelectedDevice> {
        if self.compute.device == DeviceChoice::Auto && image_count < MIN_GPU_IMAGE_COUNT {
            return Ok(self.select_cpu(None));
        }
        self.select_training_device()
    }

    /// Returns the footprint of the CPU, plus the host memory of a GPU if one may be selected.
    pub fn estimate_footprint(&self) -> Footprint {
        let may_use_gpu = match self.compute.device {
            DeviceChoice::Cpu => false,
            DeviceChoice::Cuda => true,
            DeviceChoice::Auto => {
                self.memory_budget.is_some_and(gpu_fits_in_budget) && gpu::is_present()
            }
        };
        let fixed_bytes = if may_use_gpu { gpu::HOST_BYTES as f64 } else { 0.0 };
        Footprint { fixed_bytes, ..self.cpu.footprint() }
    }

    fn select_cpu(&self, cpu_fallback: Option<CpuFallback>) -> SelectedDevice {
        SelectedDevice { device: Box::new(self.cpu.clone()), is_gpu: false, cpu_fallback }
    }
}

/// Returns whether the CUDA libraries take at most half of `memory_budget`.
fn gpu_fits_in_budget(memory_budget: usize) -> bool {
    memory_budget >= 2 * gpu::HOST_BYTES
}

/// Returns the available processor count, divided by the number of ranks on this node that have
/// the same CPU affinity. Returns `None` for a single rank. This is a collective.
pub(super) fn count_processors_per_rank(ranks: &Ranks) -> Option<usize> {
    if ranks.world_size() == 1 {
        return None;
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let affinity = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
    let affinities = ranks.all_gather(affinity.map(String::from));
    let sharing_rank_count =
        ranks.local_ranks().iter().filter(|&&rank| affinities[rank].as_deref() == affinity).count();
    Some((std::thread::available_parallelism().ok()?.get() / sharing_rank_count).max(1))
}
