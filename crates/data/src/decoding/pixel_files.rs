//! Writes and reads the pixel files of cache entries from many threads. Each record has a
//! fixed-size slot in the file, even if its image is unreadable.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::thread;

use flcnn_image::ImageStatistics;
use xxhash_rust::xxh3::xxh3_64;

use super::index::EntryIndex;
use crate::cache::CacheEntry;

/// A background sync starts after each interval, so that the final sync is short.
const SYNC_INTERVAL_BYTES: usize = 32 << 20;

pub struct PixelWriter {
    file: Mutex<File>,
    image_bytes: usize,
    sync_sender: mpsc::SyncSender<()>,
}

impl PixelWriter {
    pub fn create(path: &Path, image_bytes: usize) -> io::Result<Self> {
        let file = Mutex::new(File::create(path)?);
        // A separate file descriptor, so that a sync of `file` still reports every write error.
        let background_file = File::options().write(true).open(path)?;
        let (sync_sender, sync_receiver) = mpsc::sync_channel(1);
        thread::Builder::new()
            .spawn(move || sync_receiver.iter().try_for_each(|()| background_file.sync_data()))?;
        Ok(Self { file, image_bytes, sync_sender })
    }

    pub fn write_image(&self, index: usize, pixels: &[u8]) -> io::Result<()> {
        if (index + 1).is_multiple_of(SYNC_INTERVAL_BYTES.div_ceil(self.image_bytes)) {
            self.sync_sender.try_send(()).ok();
        }
        let mut file = self.file.lock().expect("no writer panics");
        file.seek(SeekFrom::Start(index as u64 * self.image_bytes as u64))?;
        file.write_all(pixels)
    }

    /// Blocks until the first `image_count` images are on disk.
    pub fn sync(&self, image_count: usize) -> io::Result<()> {
        let file = self.file.lock().expect("no writer panics");
        file.set_len(image_count as u64 * self.image_bytes as u64).and_then(|()| file.sync_data())
    }
}

/// The decoded images in older entries with the same preprocessing.
pub struct ReusableImages {
    files: Vec<(Mutex<File>, CacheEntry)>,
    /// Indexed by metadata hash.
    images: HashMap<u64, StoredImage>,
    image_bytes: usize,
}

struct StoredImage {
    file_index: usize,
    offset: u64,
    fingerprint: u64,
    statistics: ImageStatistics,
}

impl ReusableImages {
    pub fn new(entries: Vec<CacheEntry>, image_bytes: usize) -> Self {
        let mut files = Vec::new();
        let mut images = HashMap::new();
        for entry in entries {
            let Some(index) = EntryIndex::read(&entry) else { continue };
            let Ok(file) = File::open(entry.pixels_path()) else { continue };
            for (offset, record) in (0..).step_by(image_bytes).zip(index.records) {
                if let Ok((fingerprint, statistics)) = record.image {
                    let image =
                        StoredImage { file_index: files.len(), offset, fingerprint, statistics };
                    images.insert(record.metadata_hash, image);
                }
            }
            files.push((Mutex::new(file), entry));
        }
        Self { files, images, image_bytes }
    }

    /// Returns the pixels and the statistics of the image with `metadata_hash`, unless that image
    /// is absent or corrupt.
    pub fn read_image(&self, metadata_hash: u64) -> Option<(Vec<u8>, ImageStatistics)> {
        let image = self.images.get(&metadata_hash)?;
        let mut file = self.files[image.file_index].0.lock().ok()?;
        let mut pixels = vec![0; self.image_bytes];
        file.seek(SeekFrom::Start(image.offset)).ok()?;
        file.read_exact(&mut pixels).ok()?;
        (xxh3_64(&pixels) == image.fingerprint).then(|| (pixels, image.statistics.clone()))
    }
}
