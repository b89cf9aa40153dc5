//! Liveness analysis and static allocation: buffers with disjoint lifetimes reuse the same bytes of
//! one arena. Every device allocates with this module, and memory estimates use the same plan.

use std::cmp::Reverse;
use std::ops::Range;

use crate::{ActivationBuffer, Footprint, Program};

/// In a host arena, the channels of each pixel are padded to a multiple of this count.
pub const HOST_CHANNEL_ALIGNMENT: usize = 16;

const CACHE_LINE_BYTES: usize = 64;

/// Reuse across buffer sizes maps one thread's images onto another thread's addresses, which moves
/// cache lines between cores. That cost matters only for arenas up to this size, which fit in
/// cache.
const MAX_CACHED_ARENA_BYTES: usize = 96 << 20;

/// Which buffers with disjoint lifetimes may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferReuse {
    /// Any buffers, which minimizes the arena.
    AnySize,
    /// Only buffers of equal size, so that each image of a batch always has the same addresses.
    EqualSize,
}

/// The assignment of buffers to the bytes of one arena.
#[derive(Clone, Debug)]
pub struct ArenaLayout {
    /// The byte range of each buffer, by buffer index.
    pub ranges: Vec<Range<usize>>,
}

impl ArenaLayout {
    /// Lays out buffers of the given `sizes` so that two overlap only if their lifetimes do not.
    ///
    /// `accesses` lists, for each operation in order, the indices of the buffers that it reads or
    /// writes. The buffers in `pinned` are always live.
    pub fn plan(
        sizes: &[usize],
        accesses: &[Vec<usize>],
        pinned: &[usize],
        reuse: BufferReuse,
    ) -> Self {
        let lifetimes = compute_lifetimes(sizes.len(), accesses, pinned);
        let mut largest_first = Vec::from_iter(0..sizes.len());
        largest_first.sort_by_key(|&index| Reverse(sizes[index]));
        let mut ranges = vec![0..0; sizes.len()];
        for index in largest_first {
            let size = sizes[index];
            let conflicts = |&other: &usize| {
                ranges_overlap(&lifetimes[index], &lifetimes[other])
                    || (reuse == BufferReuse::EqualSize && ranges[other].len() != size)
            };
            let mut conflicting = Vec::from_iter((0..sizes.len()).filter(conflicts));
            conflicting.sort_by_key(|&other| ranges[other].start);
            let mut start = 0;
            for other in conflicting {
                if ranges_overlap(&ranges[other], &(start..start + size)) {
                    start = ranges[other].end;
                }
            }
            ranges[index] = start..start + size;
        }
        Self { ranges }
    }

    /// Returns the size of the arena.
    pub fn total_bytes(&self) -> usize {
        self.ranges.iter().map(|range| range.end).max().unwrap_or(0)
    }
}

impl Program {
    /// Lays out all activation buffers in host memory, at `bytes_per_value`. One-pixel buffers
    /// (logits and dense features) are f32: they are small, and sensitive to rounding.
    ///
    /// Because buffers are reused, frozen units cost no memory except for their weights.
    pub fn plan_host_arena(&self, bytes_per_value: usize) -> ArenaLayout {
        self.plan_host_arena_with_reuse(bytes_per_value).0
    }

    /// Returns an upper estimate of the host bytes that the activation buffers take on a device
    /// with `footprint`. The values of the persistent buffers are not read.
    pub fn estimate_activation_bytes(&self, footprint: Footprint) -> f64 {
        let (layout, reuse) =
            self.plan_host_arena_with_reuse(footprint.bytes_per_activation as usize);
        // With a smaller batch or with fused operations, an `EqualSize` layout may fill the limit.
        let min_bytes = if reuse == BufferReuse::AnySize { MAX_CACHED_ARENA_BYTES } else { 0 };
        layout.total_bytes().max(min_bytes) as f64
    }

    fn plan_host_arena_with_reuse(&self, bytes_per_value: usize) -> (ArenaLayout, BufferReuse) {
        let sizes = Vec::from_iter(self.activations.iter().map(|buffer| {
            let pixel_count = buffer.shape.pixel_count();
            let value_bytes = bytes_per_value.max(if pixel_count == 1 { 4 } else { 0 });
            let pixel_bytes =
                buffer.shape.channels.next_multiple_of(HOST_CHANNEL_ALIGNMENT) * value_bytes;
            (self.batch_size * pixel_count * pixel_bytes).next_multiple_of(CACHE_LINE_BYTES)
        }));
        let list_indices = |buffers: &[ActivationBuffer]| {
            Vec::from_iter(buffers.iter().map(|buffer| buffer.index))
        };
        let accesses =
            Vec::from_iter(self.ops.iter().map(|op| list_indices(&op.list_activations())));
        let pinned = list_indices(&self.host_visible);
        let plan = |reuse| (ArenaLayout::plan(&sizes, &accesses, &pinned, reuse), reuse);
        match plan(BufferReuse::EqualSize) {
            (layout, _) if layout.total_bytes() > MAX_CACHED_ARENA_BYTES => {
                plan(BufferReuse::AnySize)
            }
            cached => cached,
        }
    }
}

/// Returns, for each buffer, the range of operations from its first access to its last.
fn compute_lifetimes(
    buffer_count: usize,
    accesses: &[Vec<usize>],
    pinned: &[usize],
) -> Vec<Range<usize>> {
    let mut lifetimes = vec![accesses.len()..0; buffer_count];
    for (op_index, buffer_indices) in accesses.iter().enumerate() {
        for &index in buffer_indices {
            lifetimes[index] = lifetimes[index].start.min(op_index)..op_index + 1;
        }
    }
    pinned.iter().for_each(|&index| lifetimes[index] = 0..usize::MAX);
    lifetimes
}

fn ranges_overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand::rngs::ChaCha8Rng;

    use super::*;
    use crate::{Device, Op, Reference, Shape, Term};

    /// Returns a program in which each buffer of `shapes` is computed from the previous one.
    fn build_chain(batch_size: usize, shapes: &[Shape]) -> Program {
        let mut program = Program::new(batch_size);
        let buffers = Vec::from_iter(shapes.iter().map(|&shape| program.add_activation(shape)));
        for &[input, output] in buffers.array_windows() {
            let terms = vec![Term { input: input.into(), weight: 1.0, dropout: None }];
            program.ops.push(Op::WeightedSum { terms, output: output.into() });
        }
        program
    }

    #[test]
    fn chain_of_any_length_allocates_two_padded_buffers() {
        let program = build_chain(3, &[Shape::new(2, 2, 10); 21]);
        assert_eq!(program.plan_host_arena(2).total_bytes(), 2 * (3 * 4 * 16 * 2));
        let dense_program = build_chain(3, &[Shape::new(1, 1, 10); 21]);
        assert_eq!(dense_program.plan_host_arena(2).total_bytes(), 2 * (3 * 16 * 4));
    }

    #[test]
    fn estimate_covers_the_arena_and_never_decreases_with_the_batch_size() {
        let footprint = Footprint { bytes_per_activation: 2.0, ..Reference.footprint() };
        let shapes = [128, 112, 96, 80, 64, 48].map(|channels| Shape::new(32, 32, channels));
        let mut previous_estimate = 0.0;
        for batch_size in 1..300 {
            let program = build_chain(batch_size, &shapes);
            let arena_bytes = program.plan_host_arena(2).total_bytes() as f64;
            let estimate = program.estimate_activation_bytes(footprint);
            assert!(estimate >= arena_bytes.max(previous_estimate), "batch size {batch_size}");
            assert!(estimate == arena_bytes || estimate == MAX_CACHED_ARENA_BYTES as f64);
            previous_estimate = estimate;
        }
    }

    #[test]
    fn buffers_with_overlapping_lifetimes_never_overlap() {
        for seed in 0..100 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let sizes = Vec::from_iter((0..13).map(|_| rng.random_range(1..20)));
            let accesses =
                Vec::from_iter((1..13).map(|output| vec![rng.random_range(0..output), output]));
            let reuse = [BufferReuse::AnySize, BufferReuse::EqualSize][seed as usize % 2];
            let ranges = ArenaLayout::plan(&sizes, &accesses, &[0], reuse).ranges;
            // Replay the operations on an arena that records the last writer of each byte.
            let mut last_writers = vec![0; 300];
            for access in &accesses {
                let [input, output] = access[..] else { panic!("expected one input and output") };
                last_writers[ranges[output].clone()].fill(output);
                for index in [0, input] {
                    let writers = &last_writers[ranges[index].clone()];
                    assert!(writers.iter().all(|&writer| writer == index), "seed {seed}");
                }
            }
        }
    }
}
