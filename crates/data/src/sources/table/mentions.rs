//! A quick test of whether a file names a dataset's images, so that most files need not be parsed.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::sources::files::{IMAGE_EXTENSIONS, has_extension};

/// A file with fewer mentions is ignored, unless the dataset is tiny.
const MIN_MENTION_COUNT: usize = 5;
/// Words that a file with labels or splits contains, in any structured format.
const ANNOTATION_WORDS: [&str; 8] =
    ["label", "class", "categor", "annotat", "split", "train", "test", "choice"];

/// The hashed stems of a dataset's images.
pub struct StemIndex {
    keys: HashSet<u64>,
    image_count: usize,
}

/// Returns the key of the last word of `stem`. Spreadsheets drop leading zeros, and Label Studio adds a
/// prefix that ends in a hyphen.
fn hash_stem(stem: &[u8]) -> u64 {
    let word = stem
        .rsplit(|&byte| byte == b' ' || byte == b'-' || !byte.is_ascii())
        .next()
        .unwrap_or(stem);
    let zero_count = word.iter().take_while(|&&byte| byte == b'0').count();
    xxh3_64(&word[zero_count..].to_ascii_lowercase())
}

fn hash_path(path: &Path) -> u64 {
    hash_stem(path.file_stem().unwrap_or_default().as_encoded_bytes())
}

impl StemIndex {
    pub fn new(images: &[PathBuf]) -> Self {
        Self {
            keys: images.iter().map(|image| hash_path(image)).collect(),
            image_count: images.len(),
        }
    }

    /// Returns whether `text` has enough words that are stems of images. With `needs_extension`, a word
    /// must have an image extension.
    pub fn is_mentioned_in(&self, text: &[u8], needs_extension: bool) -> bool {
        let words = text.split(|byte| byte.is_ascii_whitespace() || b",;|\"'<>=/\\".contains(byte));
        let is_image_name = |word: &&[u8]| {
            let name = String::from_utf8_lossy(word);
            let path = Path::new(&*name);
            let key = match has_extension(path, &IMAGE_EXTENSIONS) {
                true => hash_path(path),
                false if needs_extension || word.is_empty() => return false,
                false => hash_stem(word),
            };
            self.keys.contains(&key)
        };
        let min_count = MIN_MENTION_COUNT.min(self.image_count.div_ceil(3)).max(1);
        words.filter(is_image_name).nth(min_count - 1).is_some()
    }
}

/// Returns whether `text` has a word that suggests labels or splits.
pub fn has_annotation_words(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text).to_lowercase();
    ANNOTATION_WORDS.iter().any(|word| text.contains(word))
}
