//! The near-duplicate detector. It proposes pairs of images by their descriptors, measures each
//! pair by aligning it, and clusters the measured pairs.
//!
//! Each image proposes one pair in each of a few rounds, so only the depth of the neighbour
//! search's trees makes the time more than linear in the image count.

use std::sync::{Arc, Mutex};

use flcnn_image::Thumbnail;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::alignment::measure_distance;
use super::clustering::{Edge, cluster_duplicates};
use super::descriptor::{Descriptor, MAX_LOCAL_DESCRIPTORS, UNIT_SIMILARITY, Window};
use super::neighbors::{Point, visit_close_pairs};
use super::plane::Plane;
use super::thumbnail::convert_to_plane;

/// An upper estimate of the duplicate detector's memory per image, including the thumbnail.
pub const DETECTOR_BYTES_PER_IMAGE: usize =
    size_of::<Thumbnail>() + MAX_LOCAL_DESCRIPTORS * size_of::<Point>() + 400;

const TREES_PER_ROUND: u64 = 3;
/// Pairs of descriptors with a lower correlation are not proposed.
const MIN_CORRELATION: f32 = 0.88;
const MIN_KEYPOINT_ROUNDS: usize = 2;
const MAX_KEYPOINT_ROUNDS: usize = 8;
/// The next round includes all images if a round merges at least one group per this many images.
const IMAGES_PER_MERGE: usize = 500;
/// Bounds the temporary memory of computing the descriptors.
const IMAGES_PER_CHUNK: usize = 4096;

/// The most similar descriptor of another image. The order is total, so threads agree on the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    similarity: i32,
    other_image: u32,
    windows: [Window; 2],
}

struct Detector<'a> {
    thumbnails: &'a [Arc<Thumbnail>],
    round_count: u64,
    /// For each image, the indices of the images that it has been paired with as the proposer.
    proposed: Vec<Vec<u32>>,
    /// Sorted by distance.
    edges: Vec<Edge>,
    /// For each image, the lowest index in its group of duplicates.
    roots: Vec<usize>,
    /// From the latest round's clustering.
    max_close_distance: f32,
}

/// Pairs of indices into the detector's thumbnails.
#[derive(Serialize, Deserialize)]
pub struct NearDuplicates {
    /// Pairs that connect the images of each group of duplicates.
    pub duplicate_pairs: Vec<[usize; 2]>,
    /// Possible duplicates, which are not isolated from other similar images. Keeping them in one
    /// split costs nothing, but they never justify excluding an image.
    pub close_pairs: Vec<[usize; 2]>,
}

/// Finds the images that are flipped, rotated, cropped, rescaled or recoloured copies of each
/// other.
pub fn find_near_duplicates(thumbnails: &[Arc<Thumbnail>]) -> NearDuplicates {
    let image_count = thumbnails.len();
    let mut detector = Detector {
        thumbnails,
        round_count: 0,
        proposed: vec![Vec::new(); image_count],
        edges: Vec::new(),
        roots: (0..image_count).collect(),
        max_close_distance: 0.0,
    };
    detector.run_round(&mut compute_descriptors(thumbnails, 1, Descriptor::describe_image));
    let mut points =
        compute_descriptors(thumbnails, MAX_LOCAL_DESCRIPTORS, Descriptor::describe_keypoints);
    for round in 1..=MAX_KEYPOINT_ROUNDS {
        let merge_count = detector.run_round(&mut points);
        if round < MIN_KEYPOINT_ROUNDS || merge_count * IMAGES_PER_MERGE >= image_count {
            continue;
        }
        if merge_count == 0 {
            break;
        }
        // Few duplicates remain undetected, but a large group may still be in several parts.
        let roots = &detector.roots;
        let mut group_sizes = vec![0; image_count];
        roots.iter().for_each(|&root| group_sizes[root] += 1);
        points.retain(|point| group_sizes[roots[point.image_index as usize]] > 2);
    }
    let Detector { edges, roots, max_close_distance, .. } = detector;
    let select_pairs = |is_selected: &dyn Fn(&Edge) -> bool| {
        edges.iter().filter(|edge| is_selected(edge)).map(|edge| edge.images).collect()
    };
    NearDuplicates {
        duplicate_pairs: select_pairs(&|edge| roots[edge.images[0]] == roots[edge.images[1]]),
        close_pairs: select_pairs(&|edge| edge.distance <= max_close_distance),
    }
}

fn compute_descriptors<Descriptors: IntoIterator<Item = Descriptor>>(
    thumbnails: &[Arc<Thumbnail>],
    max_per_image: usize,
    describe: impl Fn(&Plane) -> Descriptors + Sync,
) -> Vec<Point> {
    let mut points = Vec::with_capacity(thumbnails.len() * max_per_image);
    for first in (0..thumbnails.len()).step_by(IMAGES_PER_CHUNK) {
        let images = (first..thumbnails.len().min(first + IMAGES_PER_CHUNK)).into_par_iter();
        points.par_extend(images.flat_map_iter(|image| {
            let descriptors = describe(&convert_to_plane(&thumbnails[image])).into_iter();
            descriptors.map(move |descriptor| Point::new(descriptor, image))
        }));
    }
    points
}

impl Detector<'_> {
    /// Proposes, measures and clusters one pair per image. Returns the decrease in the group count.
    fn run_round(&mut self, points: &mut [Point]) -> usize {
        let mut pairs = Vec::new();
        for (image, candidate) in self.find_candidates(points).into_iter().enumerate() {
            if let Some(Candidate { other_image, windows, .. }) = candidate
                && !self.proposed[other_image as usize].contains(&(image as u32))
            {
                self.proposed[image].push(other_image);
                pairs.push(([image, other_image as usize], windows));
            }
        }
        self.edges.par_extend(pairs.into_par_iter().filter_map(|(images, windows)| {
            let [first, second] = images.map(|image| convert_to_plane(&self.thumbnails[image]));
            let distance = measure_distance([&first, &second], windows)?;
            Some(Edge { images, distance })
        }));
        self.edges.sort_by(|left, right| left.distance.total_cmp(&right.distance));
        let mut clustering = cluster_duplicates(self.thumbnails.len(), &self.edges);
        let group_count = self.count_groups();
        self.roots = (0..self.thumbnails.len())
            .map(|image| clustering.duplicates.find_root(image))
            .collect();
        self.max_close_distance = clustering.max_close_distance;
        self.round_count += 1;
        group_count.saturating_sub(self.count_groups())
    }

    fn count_groups(&self) -> usize {
        self.roots.iter().enumerate().filter(|&(image, &root)| image == root).count()
    }

    /// Returns, for each image, the best unmeasured match outside its group.
    fn find_candidates(&self, points: &mut [Point]) -> Vec<Option<Candidate>> {
        const POISONED: &str = "comparing candidates cannot panic";
        let candidates = Vec::from_iter(self.thumbnails.iter().map(|_| Mutex::new(None)));
        let propose = |[first, second]: [&Point; 2], similarity| {
            let first_index = first.image_index as usize;
            let second_index = second.image_index as usize;
            if self.roots[first_index] == self.roots[second_index]
                || self.proposed[first_index].contains(&second.image_index)
                || self.proposed[second_index].contains(&first.image_index)
            {
                return;
            }
            for (point, other) in [(first, second), (second, first)] {
                let windows = [point.descriptor.window, other.descriptor.window];
                let candidate = Candidate { similarity, other_image: other.image_index, windows };
                let mut best = candidates[point.image_index as usize].lock().expect(POISONED);
                *best = Some(candidate).max(*best);
            }
        };
        let min_similarity = (MIN_CORRELATION * UNIT_SIMILARITY) as i32;
        for tree in 0..TREES_PER_ROUND {
            let seed = self.round_count * TREES_PER_ROUND + tree;
            visit_close_pairs(points, seed, min_similarity, &propose);
        }
        candidates.into_iter().map(|best| best.into_inner().expect(POISONED)).collect()
    }
}
