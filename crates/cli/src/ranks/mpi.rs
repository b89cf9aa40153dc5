//! Implements the library's [`Exchange`] over MPI. An MPI error aborts all ranks, by MPI's default
//! error handler.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flcnn::Ranks;
use flcnn::ranks::{Exchange, Part};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use mpi::{Threading, environment, request};

use super::launcher::Launch;

/// MPI counts are 32-bit signed integers, so a larger gather takes several rounds.
const MAX_BYTES_PER_ROUND: usize = 1 << 30;

struct World;

/// Initializes MPI, and calls `command` with the ranks of `launch`. After an error, MPI stays
/// initialized for [`abort_world`].
pub fn run_with_world(launch: &Launch, command: impl FnOnce(&Ranks) -> Result<()>) -> Result<()> {
    // The process has worker threads, but only this thread calls MPI.
    let (universe, thread_level) = mpi::initialize_with_threading(Threading::Funneled)
        .context("MPI is already initialized")?;
    ensure!(
        thread_level >= Threading::Funneled,
        "the MPI library provides only MPI_THREAD_SINGLE, but flcnn requires MPI_THREAD_FUNNELED; \
         use an MPI that was built with thread support"
    );
    ensure!(
        launch.allows_world_size(World.count()),
        "{launch} were started according to {}, but the MPI world size is {}; use the launcher of \
         the MPI that flcnn was built with, or `srun --mpi=pmix`",
        launch.variable,
        World.count()
    );
    // Finalizing after an error would deadlock: the other ranks are blocked in a collective.
    let universe = ManuallyDrop::new(universe);
    command(&Ranks::new(Arc::new(World), &environment::processor_name()?))?;
    drop(ManuallyDrop::into_inner(universe));
    Ok(())
}

/// Aborts all ranks with the exit `status`, if MPI is initialized.
pub fn abort_world(status: u8) {
    if environment::is_initialized() && !environment::is_finalized() {
        SimpleCommunicator::world().abort(status.into());
    }
}

impl Exchange for World {
    fn rank(&self) -> usize {
        SimpleCommunicator::world().rank() as usize
    }

    fn count(&self) -> usize {
        SimpleCommunicator::world().size() as usize
    }

    fn gather(&self, local_bytes: Vec<u8>) -> Vec<Vec<u8>> {
        let world = SimpleCommunicator::world();
        let mut remaining_lengths = vec![0; self.count()];
        world.all_gather_into(&local_bytes.len(), &mut remaining_lengths[..]);
        let chunk_size = MAX_BYTES_PER_ROUND / self.count();
        let mut chunks = local_bytes.chunks(chunk_size);
        let mut gathered = vec![Vec::new(); self.count()];
        while remaining_lengths.iter().any(|&length| length > 0) {
            let counts = Vec::from_iter(
                remaining_lengths.iter().map(|&length| chunk_size.min(length) as i32),
            );
            let advance =
                |offset: &mut i32, count| Some(std::mem::replace(offset, *offset + count));
            let offsets = Vec::from_iter(counts.iter().scan(0, advance));
            let mut buffer = vec![0u8; counts.iter().sum::<i32>() as usize];
            let mut partition = PartitionMut::new(&mut buffer[..], &counts[..], &offsets[..]);
            let chunk = chunks.next().unwrap_or(&local_bytes[..0]);
            world.all_gather_varcount_into(chunk, &mut partition);
            for (rank, (offset, count)) in offsets.into_iter().zip(counts).enumerate() {
                gathered[rank].extend(&buffer[offset as usize..][..count as usize]);
                remaining_lengths[rank] -= count as usize;
            }
        }
        gathered
    }

    fn sum(&self, parts: &mut [Part], fill_local: &mut dyn FnMut(usize, &mut [f32])) {
        let world = SimpleCommunicator::world();
        request::scope(|scope| {
            let mut pending_requests = Vec::new();
            for (index, Part { own: local, sum }) in parts.iter_mut().enumerate() {
                fill_local(index, local);
                pending_requests.push(world.immediate_all_reduce_into(
                    scope,
                    &local[..],
                    &mut sum[..],
                    SystemOperation::sum(),
                ));
                // Non-blocking operations make progress only inside MPI calls.
                pending_requests = pending_requests
                    .into_iter()
                    .filter_map(|request| request.test().err())
                    .collect();
            }
            pending_requests.into_iter().for_each(|request| request.wait_without_status());
        });
    }
}
