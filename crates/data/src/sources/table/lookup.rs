//! Resolves a table cell to the image files that it may refer to.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use flcnn_runtime::escape::{convert_to_path, escape_name, replace_backslashes};
use percent_encoding::percent_decode_str;
use unicode_normalization::UnicodeNormalization;

use crate::sources::files::{
    DirectoryListing, IMAGE_EXTENSIONS, format_relative_path, has_extension,
};
use crate::split_kind::SplitKind;

/// The limit on the images that are indexed under one key.
const MAX_CANDIDATES: usize = 16;

pub struct ImageLookup<'a> {
    root: &'a Path,
    /// Each image under each suffix of its normalized path, with and without the extension.
    images_by_suffix: HashMap<String, Vec<&'a Path>>,
    /// The splits that have a directory.
    directory_splits: HashSet<SplitKind>,
    /// The excluded images and the masks. They are indexed, so that their rows are not reported.
    omitted_images: HashSet<&'a Path>,
}

impl<'a> ImageLookup<'a> {
    pub fn new(root: &'a Path, listing: &'a DirectoryListing) -> Self {
        let omitted_files = listing.omitted.iter().map(|(path, _)| path.as_path());
        let omitted_images =
            Vec::from_iter(omitted_files.filter(|path| has_extension(path, &IMAGE_EXTENSIONS)));
        let images = &listing.images;
        let mut images_by_suffix = HashMap::<_, Vec<_>>::new();
        for image in images.iter().map(PathBuf::as_path).chain(omitted_images.iter().copied()) {
            let mut keys = vec![normalize_path(get_relative_bytes(root, image))];
            if image.extension().is_some() {
                keys.push(normalize_path(get_relative_bytes(root, &image.with_extension(""))));
            }
            let numeric_key = image.file_stem().and_then(|stem| format_numeric_key(stem.to_str()?));
            let suffixes = keys.iter().flat_map(|key| list_suffixes(key));
            for suffix in suffixes.chain(numeric_key.as_deref()) {
                let candidates = images_by_suffix.entry(suffix.to_owned()).or_default();
                candidates.extend((candidates.len() < MAX_CANDIDATES).then_some(image));
            }
        }
        let directories: HashSet<_> = images.iter().filter_map(|image| image.parent()).collect();
        let directory_splits =
            directories.into_iter().flat_map(|directory| find_splits(root, directory)).collect();
        Self {
            root,
            images_by_suffix,
            directory_splits,
            omitted_images: omitted_images.into_iter().collect(),
        }
    }

    pub fn is_omitted(&self, image: &Path) -> bool {
        self.omitted_images.contains(image)
    }

    /// Returns the images that `cell` may refer to, for a table in `directory` and a row in the
    /// split `split_kind`.
    pub fn find_images(
        &self,
        cell: &[u8],
        directory: &Path,
        split_kind: Option<SplitKind>,
    ) -> Vec<PathBuf> {
        let cell_path = replace_backslashes(cell);
        let cell_path = convert_to_path(&cell_path);
        // A table outside the dataset names images within it.
        let directory = if directory.starts_with(self.root) { directory } else { self.root };
        let literal_path = join_lexically(directory, &cell_path);
        if has_extension(&literal_path, &IMAGE_EXTENSIONS) && literal_path.is_file() {
            return vec![literal_path];
        }
        // The cell may omit leading directories, or start with the directories of another machine.
        let sibling_key =
            normalize_path(&[get_relative_bytes(self.root, directory), b"/", cell].concat());
        let key = normalize_path(cell);
        let numeric_key = format_numeric_key(&key).unwrap_or_default();
        let queries = [(sibling_key.as_str(), true), (&key, false), (&numeric_key, false)];
        let mut matches = (queries.into_iter())
            .chain(list_suffixes(&key).skip(1).map(|suffix| (suffix, true)))
            .map(|(suffix, is_full_path)| self.find_by_suffix(suffix, is_full_path))
            .find(|matches| !matches.is_empty())
            .or_else(|| self.find_uploaded_images(cell))
            .unwrap_or_default();

        // `test/1.jpg` is not the training image `1`, even if the training image is missing.
        let find_image_splits = |image: &Path| {
            let omitted_directory = image.ancestors().nth(key.matches('/').count() + 1);
            omitted_directory.map_or(Vec::new(), |directory| find_splits(self.root, directory))
        };
        let split_kind = split_kind.filter(|kind| self.directory_splits.contains(kind));
        if let Some(kind) = split_kind {
            matches.retain(|image| {
                let image_splits = find_image_splits(image);
                image_splits.is_empty() || image_splits.contains(&kind)
            });
        }
        let is_in_directory = |image: &Path| image.starts_with(directory);
        let is_in_split =
            |image: &Path| split_kind.is_some() && !find_image_splits(image).is_empty();
        let is_listed = |image: &Path| !self.is_omitted(image);
        let preferences: [&dyn Fn(&Path) -> bool; 3] = [&is_listed, &is_in_directory, &is_in_split];
        for is_preferred in preferences {
            if matches.len() > 1 && matches.iter().any(|image| is_preferred(image)) {
                matches.retain(|image| is_preferred(image));
            }
        }
        matches.into_iter().map(PathBuf::from).collect()
    }

    /// If `cell` is the URL of an image on a labelling server, returns the images with its file name.
    /// Label Studio puts eight hexadecimal digits and a hyphen before the name of an upload.
    fn find_uploaded_images(&self, cell: &[u8]) -> Option<Vec<&'a Path>> {
        let url = str::from_utf8(cell)
            .ok()
            .filter(|url| url.starts_with("/data/") || url.contains("://"))?;
        let path = url.split_once("?d=").map_or(url.split('?').next()?, |(_, path)| path);
        let key = normalize_path(&Vec::from_iter(percent_decode_str(path)));
        let name = key.rsplit('/').next()?;
        let original_name =
            name.split_once('-').filter(|(hash, _)| hash.len() == 8).map(|(_, name)| name);
        let mut matches = list_suffixes(&key)
            .chain(original_name)
            .map(|suffix| self.find_by_suffix(suffix, false));
        matches.find(|matches| !matches.is_empty())
    }

    /// Returns the images under `suffix`. With `is_full_path`, `suffix` must start at the root.
    fn find_by_suffix(&self, suffix: &str, is_full_path: bool) -> Vec<&'a Path> {
        let count_separators = |path: &str| path.matches('/').count();
        let images = self.images_by_suffix.get(suffix).into_iter().flatten().copied();
        Vec::from_iter(images.filter(|image| {
            !is_full_path
                || count_separators(&format_relative_path(self.root, image))
                    == count_separators(suffix)
        }))
    }
}

/// Joins `directory` and `path`. Each leading `..` removes a component, as the listing has none.
fn join_lexically(mut directory: &Path, mut path: &Path) -> PathBuf {
    path = path.strip_prefix(".").unwrap_or(path);
    while let (Ok(rest), Some(parent)) = (path.strip_prefix(".."), directory.parent())
        && directory.file_name().is_some()
        && !directory.is_symlink()
    {
        (directory, path) = (parent, rest);
    }
    directory.join(path)
}

/// Returns `path` in lower case and NFC, since Windows and macOS ignore case, and macOS stores
/// decomposed Unicode.
fn normalize_path(path: &[u8]) -> String {
    let components = path.split(|byte| b"/\\".contains(byte));
    let components = components.filter(|component| !matches!(*component, b"" | b"."));
    Vec::from_iter(components.map(escape_name)).join("/").to_lowercase().nfc().collect()
}

fn get_relative_bytes<'a>(root: &Path, path: &'a Path) -> &'a [u8] {
    path.strip_prefix(root).unwrap_or(path).as_os_str().as_encoded_bytes()
}

/// Returns `path`, then `path` without its first component, and so on.
fn list_suffixes(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('/').map(|(offset, _)| &path[offset + 1..]))
}

/// Returns the splits that the components of `directory` below `root` name.
fn find_splits(root: &Path, directory: &Path) -> Vec<SplitKind> {
    format_relative_path(root, directory).split('/').filter_map(SplitKind::find_in_name).collect()
}

/// Returns a key without leading zeros, since a spreadsheet converts the ID `007` to 7. The key
/// starts with a slash, so it equals no normalized path.
fn format_numeric_key(stem: &str) -> Option<String> {
    Some(format!("/{}", stem.parse::<u64>().ok()?))
}
