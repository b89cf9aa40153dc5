//! Invalidation and eviction in the cache of decoded images.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

/// Returns the dataset at `path`, and whether reading it was a cache miss.
fn read_through_cache(
    cache_directory: &TestDirectory,
    limit_bytes: u64,
    path: &Path,
    sizing: Sizing,
) -> (Dataset, bool) {
    let is_miss = AtomicBool::new(false);
    let on_progress = |_: ReadingProgress| is_miss.store(true, Ordering::Relaxed);
    let reading = Reading {
        cache: Some(Cache::new(cache_directory.root(), limit_bytes)),
        progress: &on_progress,
        ..Reading::default()
    };
    (Dataset::read(path, &sizing, &reading).unwrap(), is_miss.into_inner())
}

fn list_entries(cache_directory: &TestDirectory) -> Vec<PathBuf> {
    let entries = cache_directory.join("decoded").read_dir().unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn images_are_decoded_once_and_every_change_invalidates_the_entry() {
    let directory = TestDirectory::with_images("a/1.png a/2.png b/1.png");
    let cache_directory = TestDirectory::new();
    let changes: [&dyn Fn(); 8] = [
        &|| (),
        &|| drop(directory.write("b/2.png", build_gray_png(1))),
        &|| drop(directory.write("b/2.png", build_gray_png(2))),
        &|| fs::rename(directory.join("a/2.png"), directory.join("b/3.png")).unwrap(),
        &|| fs::rename(directory.join("a"), directory.join("c")).unwrap(),
        &|| fs::remove_file(directory.join("b/1.png")).unwrap(),
        &|| fs::write(list_entries(&cache_directory)[0].join("index"), "corrupt").unwrap(),
        &|| fs::write(list_entries(&cache_directory)[0].join("pixels"), "truncated").unwrap(),
    ];
    for (index, apply_change) in changes.into_iter().enumerate() {
        apply_change();
        let expected = directory.open_dataset();
        let equivalent_sizing = Sizing::Like(expected.preprocessing.clone());
        for (sizing, expects_miss) in
            [(Sizing::Auto, true), (Sizing::Auto, false), (equivalent_sizing, false)]
        {
            let limit_bytes = Cache::DEFAULT_LIMIT_BYTES;
            let (data, is_miss) =
                read_through_cache(&cache_directory, limit_bytes, directory.root(), sizing);
            assert_eq!(is_miss, expects_miss, "change {index}");
            assert_eq!(describe_examples(&data), describe_examples(&expected), "change {index}");
            assert_eq!(get_pixels(&data.train, 0), get_pixels(&expected.train, 0));
        }
        assert_eq!(list_entries(&cache_directory).len(), 1, "change {index}");
    }
}

#[test]
fn size_limit_evicts_least_recently_used_entries_unless_they_are_open() {
    let directories = [(); 3].map(|()| TestDirectory::with_images("a/1.png"));
    let cache_directory = TestDirectory::new();
    let read_dataset = |index: usize, limit_bytes| {
        let sizing = Sizing::Size { height: 100, width: 100 };
        read_through_cache(&cache_directory, limit_bytes, directories[index].root(), sizing)
    };
    // Each entry has 30,000 bytes of pixels, so two fit within the limit.
    let is_miss = [0, 1, 0, 2, 0, 1].map(|index| read_dataset(index, 70_000).1);
    assert_eq!(is_miss, [true, true, false, true, false, true]);

    let (open_data, _) = read_dataset(0, 0);
    drop(read_dataset(2, 0));
    assert_eq!(list_entries(&cache_directory).len(), 1);
    assert_eq!(get_pixels(&open_data.train, 0)[..3], [200, 100, 0]);
    assert_contains(&open_data.notes[0], "FLCNN_CACHE_LIMIT");
    drop(open_data);
    assert!(list_entries(&cache_directory).is_empty());
}
