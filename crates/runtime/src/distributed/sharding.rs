//! The assignment of images to ranks, and collectives that gather per-image results in image order.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Ranks;
use crate::error::Result;

impl Ranks {
    /// Returns the rank that holds `image`. Each block of `world_size` images is assigned round-robin
    /// from a hashed offset, so that a periodic label order cannot skew a shard.
    pub fn get_owner_rank(&self, image: u32) -> usize {
        let offset =
            xxhash_rust::xxh3::xxh3_64(&self.get_local_index(image).to_le_bytes()) as u32 as usize;
        (image as usize + offset % self.world_size) % self.world_size
    }

    /// Whether `image` is in this rank's shard.
    pub fn owns_image(&self, image: u32) -> bool {
        self.is_single_process() || self.get_owner_rank(image) == self.rank
    }

    /// Returns the lowest image index in this rank's shard.
    pub fn find_first_local_image(&self) -> u32 {
        (0..self.world_size as u32)
            .find(|&image| self.owns_image(image))
            .expect("each rank owns one image per block")
    }

    /// Returns the index of `image` within its owner's shard.
    pub fn get_local_index(&self, image: u32) -> u32 {
        image / self.world_size as u32
    }

    /// Fills `output` with one row per item. Each rank calls `compute_rows` on the items whose
    /// `get_image` it owns, and the rows are all-gathered.
    pub fn gather_rows<Item: Copy>(
        &self,
        items: &[Item],
        get_image: impl Fn(Item) -> u32,
        output: &mut [f32],
        compute_rows: impl FnOnce(&[Item], &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if self.is_single_process() || items.is_empty() {
            return compute_rows(items, output);
        }
        let row_bytes = size_of_val(output) / items.len();
        let local_items =
            Vec::from_iter(items.iter().copied().filter(|&item| self.owns_image(get_image(item))));
        let mut rows = vec![0.0; output.len() / items.len() * local_items.len()];
        self.synchronize_errors(if local_items.is_empty() {
            Ok(())
        } else {
            compute_rows(&local_items, &mut rows)
        })?;
        let gathered = self.exchange.gather(bytemuck::cast_slice(&rows).into());
        let mut rows_by_rank = Vec::from_iter(gathered.iter().map(|rows| rows.chunks(row_bytes)));
        for (&item, row) in items.iter().zip(bytemuck::cast_slice_mut(output).chunks_mut(row_bytes))
        {
            let owner_rows = &mut rows_by_rank[self.get_owner_rank(get_image(item))];
            row.copy_from_slice(owner_rows.next().expect("all ranks call the same collective"));
        }
        Ok(())
    }

    /// Returns one item per element of `images`. `local_items` are the items of this rank's images, in
    /// order. The result ends at the first image without an item.
    pub fn gather_in_image_order<T: Serialize + DeserializeOwned>(
        &self,
        images: impl Iterator<Item = u32>,
        local_items: Vec<T>,
    ) -> Vec<T> {
        if self.is_single_process() {
            return local_items;
        }
        let mut items_by_rank =
            Vec::from_iter(self.all_gather(local_items).into_iter().map(Vec::into_iter));
        images.map_while(|image| items_by_rank[self.get_owner_rank(image)].next()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_are_even_and_independent_of_periodic_labels() {
        for world_size in [2, 3, 8] {
            let ranks = Ranks { world_size, ..Ranks::default() };
            let mut local_indices = vec![Vec::new(); world_size];
            (0..2400).for_each(|image| {
                local_indices[ranks.get_owner_rank(image)].push(ranks.get_local_index(image))
            });
            assert!(local_indices.iter().all(|local_indices| {
                local_indices.iter().copied().eq(0..2400 / world_size as u32)
            }));
            let owned_class_images =
                (0..2400).step_by(world_size).filter(|&image| ranks.get_owner_rank(image) == 0);
            let relative_size =
                owned_class_images.count() as f64 * (world_size * world_size) as f64 / 2400.0;
            assert!((0.7..1.3).contains(&relative_size), "{world_size} ranks: {relative_size}");
        }
    }
}
