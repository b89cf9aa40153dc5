//! Disjoint sets of indices.

use std::collections::HashMap;
use std::hash::Hash;

#[derive(Clone)]
pub struct UnionFind {
    parents: Vec<usize>,
}

impl UnionFind {
    /// Creates a singleton set for each index below `count`.
    pub fn new(count: usize) -> Self {
        Self { parents: (0..count).collect() }
    }

    /// Returns the lowest index in the set that contains `index`.
    pub fn find_root(&mut self, mut index: usize) -> usize {
        while self.parents[index] != index {
            self.parents[index] = self.parents[self.parents[index]];
            index = self.parents[index];
        }
        index
    }

    pub fn union(&mut self, pair: [usize; 2]) {
        let [first, second] = pair.map(|index| self.find_root(index));
        self.parents[first.max(second)] = first.min(second);
    }

    pub fn union_pairs(mut self, pairs: impl IntoIterator<Item = [usize; 2]>) -> Self {
        pairs.into_iter().for_each(|pair| self.union(pair));
        self
    }

    /// Merges the sets of all indices whose `keys` are equal. `None` equals no key.
    pub fn union_by_key<K: Eq + Hash>(&mut self, keys: impl Iterator<Item = Option<K>>) {
        let mut first_indices = HashMap::new();
        for (index, key) in keys.enumerate().filter_map(|(index, key)| Some((index, key?))) {
            self.union([*first_indices.entry(key).or_insert(index), index]);
        }
    }

    /// Returns all sets, each sorted, in the order of their roots.
    pub fn into_sets(mut self) -> Vec<Vec<usize>> {
        let mut sets = vec![Vec::new(); self.parents.len()];
        (0..sets.len()).for_each(|index| sets[self.find_root(index)].push(index));
        sets.retain(|set| !set.is_empty());
        sets
    }
}
