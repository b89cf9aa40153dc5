//! Collectives for data-parallel training.
//!
//! All ranks run the same trainer in lockstep. Each has the names and labels of all images, but
//! only the pixels of its shard. Sums over images are all-reduced. Any value that could differ
//! between ranks, because of a clock, a file or rounding, is broadcast from rank 0.

mod errors;
mod exchange;
mod sharding;

use std::fmt;
use std::hash::Hash;
use std::ops::AddAssign;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::hashing::compute_hash;
use exchange::SingleProcess;
pub use exchange::{Exchange, Part};

/// The most values in one all-reduce, which bounds the size of its buffers.
const ALL_REDUCE_CHUNK_LENGTH: usize = 1 << 20;

/// A process group. A dataset that is read with it is sharded over it, and all training on that
/// dataset is distributed. The default is a single process.
///
/// Methods that exchange values are collectives, which every rank must call. They cost nothing in
/// a single process.
#[derive(Clone)]
pub struct Ranks {
    exchange: Arc<dyn Exchange>,
    rank: usize,
    world_size: usize,
    /// The ranks on this host.
    local_ranks: Vec<usize>,
}

impl Default for Ranks {
    fn default() -> Self {
        Self::new(Arc::new(SingleProcess), "")
    }
}

impl Ranks {
    /// Creates the group, as a collective. Ranks with the same `host_name` divide its memory and GPUs.
    pub fn new(exchange: Arc<dyn Exchange>, host_name: &str) -> Self {
        let host_names = exchange.gather(host_name.into());
        let rank = exchange.rank();
        let world_size = exchange.count();
        let local_ranks =
            (0..world_size).filter(|&other| host_names[other] == host_names[rank]).collect();
        Self { exchange, rank, world_size, local_ranks }
    }

    /// Returns the number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Whether this is rank 0, which prints and writes the run directory.
    pub fn is_root(&self) -> bool {
        self.rank == 0
    }

    /// Returns the ranks on this host, including this one.
    pub fn local_ranks(&self) -> &[usize] {
        &self.local_ranks
    }

    /// Returns the zero-based rank of this process.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Whether the world size is 1.
    pub fn is_single_process(&self) -> bool {
        self.world_size == 1
    }

    /// Returns each rank's `local_value`, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, local_value: T) -> Vec<T> {
        if self.is_single_process() {
            return vec![local_value];
        }
        let bytes = postcard::to_vec(&local_value).expect("ranks exchange plain data");
        let parse = |bytes: Vec<u8>| {
            postcard::from_bytes(&bytes).expect("all ranks call the same collective")
        };
        self.exchange.gather(bytes).into_iter().map(parse).collect()
    }

    /// Returns the `local_value` of rank 0.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, local_value: T) -> T {
        let mut gathered = self.all_gather(self.is_root().then_some(local_value));
        gathered.swap_remove(0).expect("rank 0 sent a value")
    }

    /// Fails on all ranks unless `value` is equal on all. The error names it by `description`.
    pub fn require_same(&self, description: &str, value: impl Hash) -> Result<()> {
        if self.is_single_process() {
            return Ok(());
        }
        let hashes = self.all_gather(compute_hash(value));
        match hashes.iter().position(|other| *other != hashes[0]) {
            Some(rank) => {
                Err(Error::InvalidInput(format!("ranks 0 and {rank} differ in {description}")))
            }
            None => Ok(()),
        }
    }

    /// Replaces `values` by their sums over all ranks.
    pub fn all_reduce_sum(&self, values: &mut [f32]) {
        if self.is_single_process() {
            return;
        }
        for values in values.chunks_mut(ALL_REDUCE_CHUNK_LENGTH) {
            let mut part = [Part::new(values.len())];
            self.exchange.sum(&mut part, &mut |_, buffer| buffer.copy_from_slice(values));
            values.copy_from_slice(&part[0].sum);
        }
    }

    /// Replaces `values` of any numeric type by their sums. It uses an all-gather, so keep it short.
    pub fn all_reduce_sum_generic<T>(&self, values: &mut [T])
    where
        T: Copy + Default + AddAssign + Serialize + DeserializeOwned,
    {
        let gathered = self.all_gather(values.to_vec());
        values.fill(T::default());
        for terms in gathered {
            values.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }

    /// Calls [`Exchange::sum`].
    pub fn all_reduce_parts(
        &self,
        parts: &mut [Part],
        fill_part: &mut dyn FnMut(usize, &mut [f32]),
    ) {
        self.exchange.sum(parts, fill_part);
    }

    /// Replaces `values` by the values of rank 0.
    pub fn broadcast_slice(&self, values: &mut [f32]) {
        if !self.is_root() {
            values.fill(0.0);
        }
        self.all_reduce_sum(values);
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.world_size)
    }
}
