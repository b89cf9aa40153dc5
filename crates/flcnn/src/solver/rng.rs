//! Random number generators that depend only on the seed, the stage and their purpose, so that any
//! epoch can be reproduced without replaying the earlier epochs.

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

/// Creates the independent random number generators of one stage.
#[derive(Clone, Copy)]
pub struct RngFactory {
    pub seed: u64,
    pub stage_index: usize,
}

/// The purpose of a random number generator.
#[derive(Clone, Copy)]
pub(super) enum RngStream {
    Weights,
    FlipParity,
    BatchNormStatistics,
    Epoch(usize),
}

impl RngFactory {
    pub(super) fn create_rng(self, stream: RngStream) -> ChaCha8Rng {
        let [stream_id, epoch_index] = match stream {
            RngStream::Weights => [0, 0],
            RngStream::FlipParity => [1, 0],
            RngStream::BatchNormStatistics => [2, 0],
            RngStream::Epoch(epoch_index) => [3, epoch_index as u64],
        };
        let words =
            [self.seed, self.stage_index as u64, stream_id, epoch_index].map(u64::to_le_bytes);
        ChaCha8Rng::from_seed(words.as_flattened().try_into().expect("four words are 32 bytes"))
    }
}
