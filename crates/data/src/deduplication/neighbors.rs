//! Approximate nearest neighbours among descriptors, by random projection trees.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::descriptor::{DIMENSIONS, Descriptor};

/// All pairs of a leaf are compared.
const LEAF_SIZE: usize = 32;

/// A descriptor of the image at `image_index`.
#[derive(Clone, Copy)]
pub struct Point {
    pub descriptor: Descriptor,
    pub image_index: u32,
    /// A scratch value: the coordinate along the direction of the current split.
    projection: i32,
}

impl Point {
    pub fn new(descriptor: Descriptor, image_index: usize) -> Self {
        Self { descriptor, image_index: image_index as u32, projection: 0 }
    }

    #[inline(always)]
    fn widen(&self) -> [i16; DIMENSIONS] {
        let mut widened = [0; DIMENSIONS];
        widened
            .iter_mut()
            .zip(self.descriptor.values)
            .for_each(|(wide, value)| *wide = value.into());
        widened
    }
}

fn dot(left: &[i16; DIMENSIONS], right: &[i16; DIMENSIONS]) -> i32 {
    left.iter().zip(right).map(|(&left, &right)| i32::from(left) * i32::from(right)).sum()
}

/// Builds one tree by reordering `points`, and calls `visit` with each pair in a leaf whose dot
/// product reaches `min_similarity`. The pairs depend on `seed`, but not on the thread count.
pub fn visit_close_pairs(
    points: &mut [Point],
    seed: u64,
    min_similarity: i32,
    visit: &(impl Fn([&Point; 2], i32) + Sync),
) {
    if points.len() <= LEAF_SIZE {
        let mut widened = [[0; DIMENSIONS]; LEAF_SIZE];
        for (index, point) in points.iter().enumerate() {
            widened[index] = point.widen();
            for (other, values) in points[..index].iter().zip(&widened) {
                let similarity = dot(&widened[index], values);
                if similarity >= min_similarity {
                    visit([point, other], similarity);
                }
            }
        }
        return;
    }
    let seeds = [0, 1].map(|child| xxh3_64_with_seed(&[child], seed));
    let [start, end] = seeds.map(|seed| points[(seed % points.len() as u64) as usize].widen());
    let direction = std::array::from_fn(|index| end[index] - start[index]);
    points.iter_mut().for_each(|point| point.projection = dot(&point.widen(), &direction));
    let half = points.len() / 2;
    points.select_nth_unstable_by_key(half, |point| point.projection);
    let (low, high) = points.split_at_mut(half);
    rayon::join(
        || visit_close_pairs(low, seeds[0], min_similarity, visit),
        || visit_close_pairs(high, seeds[1], min_similarity, visit),
    );
}
