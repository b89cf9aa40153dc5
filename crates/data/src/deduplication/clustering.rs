//! Clusters measured pairs into groups of duplicates.
//!
//! No fixed threshold fits all data: two different trousers are closer than a photo and its
//! recoloured crop. So a single-linkage cluster counts as duplicates only if it is much tighter
//! than its distance to the nearest image outside it. The neighbour search misses some outside
//! images, so that distance is capped by a statistic of the dataset.

use super::union_find::UnionFind;

/// Images within this distance are duplicates, even if their cluster is not isolated.
const CERTAIN_DISTANCE: f32 = 0.005;
/// The limit on the longest edge within a cluster, relative to the shortest edge that leaves it.
const MAX_DISTANCE_RATIO: f32 = 0.27;
/// The distance between unrelated images.
const UNRELATED_DISTANCE: f32 = 1.0;
/// The cap is this multiple of the lower quartile of the distances between neighbouring groups.
/// That quartile is about 0.2 for garments on a plain background, and 0.5 to 1 for photos.
const QUARTILE_FACTOR: f32 = 1.5;
/// Beyond this distance, chains of similar photos connect much of a dataset.
const MAX_CLOSE_DISTANCE: f32 = 0.33;
/// A larger cluster is treated as a class of similar images, unless all its edges are within
/// [`CERTAIN_DISTANCE`].
pub const MAX_DUPLICATE_COUNT: usize = 64;

/// A pair of image indices and the distance between the images after alignment.
#[derive(Clone, Copy)]
pub struct Edge {
    pub images: [usize; 2],
    pub distance: f32,
}

pub struct Clustering {
    pub duplicates: UnionFind,
    /// The distance up to which a pair may be duplicates, even if it is not isolated.
    pub max_close_distance: f32,
}

/// An inner node of the single-linkage dendrogram.
struct Cluster {
    /// The edge that merged the two children, which is the longest in the cluster.
    edge: Edge,
    edge_count: usize,
    parent_index: Option<usize>,
}

/// Groups `image_count` images by `edges`, which must be sorted by distance.
pub fn cluster_duplicates(image_count: usize, edges: &[Edge]) -> Clustering {
    let dendrogram = build_dendrogram(image_count, edges);
    let uncapped_groups = group_isolated_clusters(image_count, &dendrogram, UNRELATED_DISTANCE);
    let quartile = compute_quartile(image_count, edges, uncapped_groups);
    let max_outside_distance = (QUARTILE_FACTOR * quartile).min(UNRELATED_DISTANCE);
    Clustering {
        duplicates: group_isolated_clusters(image_count, &dendrogram, max_outside_distance),
        // Squaring the quartile brings it close to zero in a dataset of similar images.
        max_close_distance: (1.2 * quartile.powi(2)).min(MAX_CLOSE_DISTANCE),
    }
}

/// Returns the clusters in the order of their merges, so children precede their parent.
fn build_dendrogram(image_count: usize, edges: &[Edge]) -> Vec<Cluster> {
    let mut components = UnionFind::new(image_count);
    let mut cluster_by_root = vec![None::<usize>; image_count];
    let mut clusters = Vec::<Cluster>::new();
    for &edge in edges {
        let roots = edge.images.map(|image| components.find_root(image));
        if roots[0] == roots[1] {
            continue;
        }
        let index = clusters.len();
        let mut edge_count = 1;
        for child_index in roots.into_iter().filter_map(|root| cluster_by_root[root]) {
            clusters[child_index].parent_index = Some(index);
            edge_count += clusters[child_index].edge_count;
        }
        components.union(roots);
        cluster_by_root[components.find_root(roots[0])] = Some(index);
        clusters.push(Cluster { edge, edge_count, parent_index: None });
    }
    clusters
}

/// Groups the images of each cluster that is isolated, or is contained in an isolated cluster.
fn group_isolated_clusters(
    image_count: usize,
    dendrogram: &[Cluster],
    max_outside_distance: f32,
) -> UnionFind {
    let mut groups = UnionFind::new(image_count);
    let mut is_accepted = vec![false; dendrogram.len()];
    for (index, &Cluster { edge, edge_count, parent_index }) in dendrogram.iter().enumerate().rev()
    {
        let outside_distance = parent_index.map_or(max_outside_distance, |parent| {
            dendrogram[parent].edge.distance.min(max_outside_distance)
        });
        let is_isolated = edge_count < MAX_DUPLICATE_COUNT
            && edge.distance <= MAX_DISTANCE_RATIO * outside_distance;
        is_accepted[index] = is_isolated
            || edge.distance <= CERTAIN_DISTANCE
            || parent_index.is_some_and(|parent| is_accepted[parent]);
        if is_accepted[index] {
            groups.union(edge.images);
        }
    }
    groups
}

/// Returns the lower quartile, over the images, of the distance from an image's group to the
/// nearest other group.
fn compute_quartile(image_count: usize, edges: &[Edge], mut groups: UnionFind) -> f32 {
    let mut outside_distances = vec![UNRELATED_DISTANCE; image_count];
    for edge in edges {
        let roots = edge.images.map(|image| groups.find_root(image));
        for root in roots.into_iter().filter(|_| roots[0] != roots[1]) {
            outside_distances[root] = outside_distances[root].min(edge.distance);
        }
    }
    let roots = (0..image_count).map(|image| groups.find_root(image));
    let mut distances = Vec::from_iter(roots.map(|root| outside_distances[root]));
    distances.sort_by(f32::total_cmp);
    distances.get(distances.len() / 4).copied().unwrap_or(UNRELATED_DISTANCE)
}
