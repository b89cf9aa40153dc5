//! Static partitioning of work among threads. Partitions depend only on the problem size and the
//! thread count, so reductions have a fixed order and runs are reproducible.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::block::ChannelBlock;
use crate::isa::IsaToken;
use crate::memory::AlignedBuffer;
use crate::thread_pool::ThreadPool;

/// One program's handle to the thread pool, with a scratch buffer per thread.
pub struct ParallelContext {
    pub isa: IsaToken,
    pool: Arc<ThreadPool>,
    scratch_buffers: Vec<AlignedBuffer>,
}

impl ParallelContext {
    pub fn new(isa: IsaToken, pool: Arc<ThreadPool>) -> Self {
        let scratch_buffers = (0..pool.thread_count()).map(|_| AlignedBuffer::default()).collect();
        Self { isa, pool, scratch_buffers }
    }

    pub fn thread_count(&self) -> usize {
        self.scratch_buffers.len()
    }

    /// Splits `0..item_count` into non-empty partitions, at most one per thread.
    pub fn partition(&self, item_count: usize) -> Vec<Range<usize>> {
        split_evenly(item_count, self.thread_count().min(item_count)).collect()
    }

    /// Calls `kernel(scratch, task)` in parallel on `tasks`, at most one per thread. Task i gets
    /// scratch buffer i.
    pub fn run_tasks<T: Send>(
        &mut self,
        tasks: impl IntoIterator<Item = T>,
        kernel: impl Fn(&mut AlignedBuffer, T) + Sync,
    ) {
        let mut buffers = self.scratch_buffers.iter_mut();
        let attach_scratch = |task| (buffers.next().expect("at most one task per thread"), task);
        let tasks = tasks.into_iter().map(attach_scratch);
        dispatch_tasks(&self.pool, tasks, |(scratch, task)| kernel(scratch, task));
    }

    /// Calls `kernel(index, chunk)` in parallel on each chunk of `chunk_len` elements of `values`.
    pub fn for_each_chunk<T: Send>(
        &self,
        values: &mut [T],
        chunk_len: usize,
        kernel: impl Fn(usize, &mut [T]) + Sync,
    ) {
        // A smaller task finishes in less time than dispatching it to another thread takes.
        const GRAIN_BYTES: usize = 16 << 10;
        let min_chunks = GRAIN_BYTES.div_ceil(chunk_len * size_of::<T>());
        let task_chunks = values.len().div_ceil(chunk_len * self.thread_count()).max(min_chunks);
        let tasks = values.chunks_mut(task_chunks * chunk_len).enumerate();
        dispatch_tasks(&self.pool, tasks, |(task_index, values)| {
            let chunks = (task_index * task_chunks..).zip(values.chunks_mut(chunk_len));
            chunks.for_each(|(index, chunk)| kernel(index, chunk));
        });
    }

    /// Sets `total` to the sum of the partial sums that the first `task_count` tasks of
    /// [`Self::run_tasks`] stored at the start of their scratch buffers.
    pub fn reduce_partial_sums(&self, task_count: usize, total: &mut [ChannelBlock]) {
        const CHUNK_LEN: usize = 128;
        self.for_each_chunk(total, CHUNK_LEN, |index, total| {
            let partial = |task: usize| &self.scratch_buffers[task].blocks()[index * CHUNK_LEN..];
            total.copy_from_slice(&partial(0)[..total.len()]);
            for task in 1..task_count {
                let pairs = total.as_flattened_mut().iter_mut().zip(partial(task).as_flattened());
                pairs.for_each(|(total, partial)| *total += partial);
            }
        });
    }
}

fn dispatch_tasks<T: Send>(
    pool: &ThreadPool,
    tasks: impl Iterator<Item = T>,
    kernel: impl Fn(T) + Sync,
) {
    let tasks: Vec<_> = tasks.map(|task| Mutex::new(Some(task))).collect();
    pool.run_tasks(tasks.len(), &|index| {
        let task = tasks[index].lock().ok().and_then(|mut task| task.take());
        kernel(task.expect("each task runs once"));
    });
}

/// Splits `0..len` into `part_count` ranges whose lengths differ by at most one.
pub fn split_evenly(len: usize, part_count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..part_count).map(move |part| len * part / part_count..len * (part + 1) / part_count)
}

/// Splits `range` evenly into the fewest chunks of at most `max_len` items.
pub fn split_chunks(range: Range<usize>, max_len: usize) -> impl Iterator<Item = Range<usize>> {
    let chunks = split_evenly(range.len(), range.len().div_ceil(max_len));
    chunks.map(move |chunk| range.start + chunk.start..range.start + chunk.end)
}

/// Splits `batch_rows`, indexed across the batch, into (image index, rows within that image).
pub fn split_by_image(
    batch_rows: Range<usize>,
    height: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    (batch_rows.start / height..batch_rows.end.div_ceil(height)).map(move |image| {
        let top = image * height;
        (image, batch_rows.start.saturating_sub(top)..(batch_rows.end - top).min(height))
    })
}
