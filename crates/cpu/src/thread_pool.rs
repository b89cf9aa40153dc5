//! A low-latency fork-join thread pool.
//!
//! An operation on one image takes a few microseconds, far less than waking a thread. So, unlike in
//! a general-purpose pool, the caller runs tasks too, workers spin briefly before they park, and
//! the caller steals any task that its worker has not started. Otherwise task i always runs on
//! thread i, which preserves cache affinity.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use flcnn_compute::DeviceError;

use crate::denormals::FlushToZeroGuard;

/// A waiting thread spins for this duration before it parks or sleeps.
const SPIN_TIMEOUT: Duration = Duration::from_micros(500);

pub struct ThreadPool {
    shared: Arc<SharedState>,
    workers: Vec<Thread>,
    /// Serializes concurrent callers of [`Self::run_tasks`].
    caller_lock: Mutex<()>,
}

/// The state through which a caller publishes tasks to the workers.
#[derive(Default)]
#[repr(align(128))]
struct SharedState {
    task_fn: AtomicPtr<TaskFn<'static>>,
    /// One flag per worker.
    pending_flags: Vec<PendingFlag>,
    unfinished_count: AtomicUsize,
    has_panicked: AtomicBool,
    is_shut_down: AtomicBool,
}

/// Set while a worker's task is published but unclaimed. Aligned to avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
struct PendingFlag(AtomicBool);

/// Runs the task with the given index.
type TaskFn<'a> = &'a (dyn Fn(usize) + Sync);

impl ThreadPool {
    /// Spawns `thread_count` − 1 workers. The caller is the remaining thread.
    pub fn new(thread_count: usize) -> Result<Self, DeviceError> {
        let pending_flags = (1..thread_count).map(|_| PendingFlag::default()).collect();
        let shared = Arc::new(SharedState { pending_flags, ..SharedState::default() });
        let mut pool = Self { shared, workers: Vec::new(), caller_lock: Mutex::new(()) };
        for task_index in 1..thread_count {
            let shared = pool.shared.clone();
            let spawned = thread::Builder::new().spawn(move || shared.run_worker(task_index));
            let worker = spawned.map_err(|error| {
                DeviceError::Unavailable(format!("cannot start {thread_count} threads: {error}"))
            })?;
            pool.workers.push(worker.thread().clone());
        }
        Ok(pool)
    }

    pub fn thread_count(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task_fn` once with each index below `task_count`, which must not exceed the thread
    /// count. Not reentrant: `task_fn` must not call this method.
    pub fn run_tasks(&self, task_count: usize, task_fn: TaskFn) {
        assert!(task_count <= self.thread_count());
        if task_count <= 1 {
            return (0..task_count).for_each(task_fn);
        }
        let _lock = self.caller_lock.lock().unwrap_or_else(PoisonError::into_inner);
        let Self { shared, workers, .. } = self;
        shared.task_fn.store(std::ptr::from_ref(&task_fn).cast_mut().cast(), Relaxed);
        shared.unfinished_count.store(task_count - 1, Relaxed);
        for (pending, worker) in shared.pending_flags.iter().zip(workers).take(task_count - 1) {
            pending.0.store(true, Release);
            worker.unpark();
        }
        shared.run_catching_panic(task_fn, 0);
        (1..task_count).for_each(|task_index| shared.claim_and_run(task_index));
        while !spin_until(|| shared.unfinished_count.load(Acquire) == 0) {
            thread::sleep(Duration::from_micros(20));
        }
        assert!(!shared.has_panicked.swap(false, Relaxed), "a task panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_shut_down.store(true, Release);
        self.workers.iter().for_each(Thread::unpark);
    }
}

impl SharedState {
    fn run_worker(&self, index: usize) {
        let _flush_to_zero = FlushToZeroGuard::new();
        let PendingFlag(flag) = &self.pending_flags[index - 1];
        while !self.is_shut_down.load(Acquire) {
            let is_pending = spin_until(|| flag.load(Relaxed));
            if is_pending { self.claim_and_run(index) } else { thread::park() }
        }
    }

    /// Runs task `index`, unless another thread has claimed it.
    fn claim_and_run(&self, index: usize) {
        let PendingFlag(flag) = &self.pending_flags[index - 1];
        if flag.load(Relaxed) && flag.swap(false, Acquire) {
            // SAFETY: the pointer was stored before the flag was set, and `run_tasks` keeps its
            // target alive and unmoved until `unfinished_count` reaches zero.
            self.run_catching_panic(unsafe { *self.task_fn.load(Relaxed) }, index);
            self.unfinished_count.fetch_sub(1, Release);
        }
    }

    /// Defers a panic: the caller must not unwind while other tasks borrow from its stack.
    fn run_catching_panic(&self, task_fn: TaskFn, index: usize) {
        if catch_unwind(AssertUnwindSafe(|| task_fn(index))).is_err() {
            self.has_panicked.store(true, Relaxed);
        }
    }
}

/// Returns whether `is_ready` became true within [`SPIN_TIMEOUT`]. Yields periodically, in case
/// the processors are oversubscribed.
fn spin_until(is_ready: impl Fn() -> bool) -> bool {
    let start_time = Instant::now();
    while start_time.elapsed() < SPIN_TIMEOUT {
        for _ in 0..1000 {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_with_concurrent_callers_and_parked_workers() {
        let pool = ThreadPool::new(4).unwrap();
        let run_caller = || {
            for iteration in 0..2000 {
                let counts: Vec<_> = (0..iteration % 5).map(|_| AtomicUsize::new(0)).collect();
                pool.run_tasks(counts.len(), &|index| _ = counts[index].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
                if iteration % 500 == 0 {
                    thread::sleep(4 * SPIN_TIMEOUT);
                }
            }
        };
        thread::scope(|scope| _ = [scope.spawn(run_caller), scope.spawn(run_caller)]);
    }

    #[test]
    fn task_panic_propagates_to_the_caller_and_the_pool_stays_usable() {
        let pool = ThreadPool::new(3).unwrap();
        assert!(catch_unwind(|| pool.run_tasks(3, &|index| assert_ne!(index, 2))).is_err());
        assert!(catch_unwind(|| pool.run_tasks(3, &|index| assert_ne!(index, 3))).is_ok());
    }
}
