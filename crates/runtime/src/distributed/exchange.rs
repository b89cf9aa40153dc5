//! The interface to a communication backend, such as MPI.

/// The collectives that training needs. Every rank makes the same calls in the same order, from
/// one thread. Calls do not fail: the loss of one process must terminate all others.
pub trait Exchange: Send + Sync {
    /// Returns the zero-based rank of this process.
    fn rank(&self) -> usize;

    /// Returns the number of processes.
    fn count(&self) -> usize;

    /// All-gather: returns each rank's `local_bytes`, in rank order.
    fn gather(&self, local_bytes: Vec<u8>) -> Vec<Vec<u8>>;

    /// All-reduce: sums each of `parts` over all ranks. `fill_part(index, values)` writes a part's
    /// local values just before they are sent, so it overlaps with the transfer of earlier parts.
    fn sum(&self, parts: &mut [Part], fill_part: &mut dyn FnMut(usize, &mut [f32]));
}

/// The send and receive buffers of one all-reduce.
pub struct Part {
    /// This rank's values.
    pub own: Vec<f32>,
    /// The element-wise sum over all ranks.
    pub sum: Vec<f32>,
}

impl Part {
    /// Returns zeroed buffers of `length` values.
    pub fn new(length: usize) -> Self {
        Self { own: vec![0.0; length], sum: vec![0.0; length] }
    }
}

/// The backend for a world size of 1.
pub(super) struct SingleProcess;

impl Exchange for SingleProcess {
    fn rank(&self) -> usize {
        0
    }

    fn count(&self) -> usize {
        1
    }

    fn gather(&self, local_bytes: Vec<u8>) -> Vec<Vec<u8>> {
        vec![local_bytes]
    }

    fn sum(&self, parts: &mut [Part], fill_part: &mut dyn FnMut(usize, &mut [f32])) {
        parts.iter_mut().enumerate().for_each(|(index, part)| fill_part(index, &mut part.sum));
    }
}
