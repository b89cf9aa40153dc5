//! Lists image files: the ignore rules, the handling of symbolic links, and the sort order.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use flcnn_image::SIGNATURE_LENGTH;
use flcnn_runtime::escape::escape_path;
use flcnn_runtime::run_layout::is_run_directory;
use walkdir::WalkDir;

use crate::split_kind::SplitKind;

/// A file with one of these extensions counts as an image, and is reported if it is unreadable.
pub const IMAGE_EXTENSIONS: [&str; 31] = [
    "arw", "avif", "bmp", "cr2", "cr3", "dcm", "dicom", "dng", "exr", "gif", "heic", "heif", "j2k",
    "jfif", "jp2", "jpe", "jpeg", "jpg", "jpx", "jxl", "nef", "pbm", "pgm", "png", "pnm", "ppm",
    "psd", "svg", "tif", "tiff", "webp",
];

/// Text can start with an image signature, such as `BM` or `P1`.
const TEXT_EXTENSIONS: [&str; 4] = ["csv", "md", "tsv", "txt"];

/// The recursive contents of a directory, in natural order. Every path starts with that directory.
#[derive(Default)]
pub struct DirectoryListing {
    pub images: Vec<PathBuf>,
    pub directories: Vec<PathBuf>,
    pub other_files: Vec<PathBuf>,
    /// The files that are in none of the other lists, and the hidden directories.
    pub omitted: Vec<(PathBuf, OmissionReason)>,
    /// Links to one of their ancestor directories. They are not followed.
    pub cyclic_links: Vec<PathBuf>,
    /// Directories and links that cannot be opened, with the reason.
    pub unreadable: Vec<(PathBuf, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OmissionReason {
    Hidden,
    Excluded,
    Mask,
}

impl DirectoryListing {
    pub fn scan(root: &Path) -> Self {
        let mut listing = Self::default();
        let mut walker = WalkDir::new(root)
            .min_depth(1)
            .follow_links(true)
            .sort_by(|left, right| compare_os_names(left.file_name(), right.file_name()))
            .into_iter();
        while let Some(entry) = walker.next() {
            match entry {
                Err(error) => listing.add_error(root, &error),
                Ok(entry) if entry.file_type().is_dir() => {
                    if is_ignored(entry.path()) || is_run_directory(entry.path()) {
                        walker.skip_current_dir();
                        listing.omitted.push((entry.into_path(), OmissionReason::Hidden));
                    } else if entry.path_is_symlink() && links_to_ancestor(entry.path(), root) {
                        walker.skip_current_dir();
                        listing.cyclic_links.push(entry.into_path());
                    } else {
                        listing.directories.push(entry.into_path());
                    }
                }
                Ok(entry) if entry.file_type().is_file() && is_image(entry.path()) => {
                    listing.images.push(entry.into_path());
                }
                Ok(entry) if entry.file_type().is_file() && !is_ignored(entry.path()) => {
                    listing.other_files.push(entry.into_path());
                }
                Ok(entry) => listing.omitted.push((entry.into_path(), OmissionReason::Hidden)),
            }
        }
        listing
    }

    /// Moves the files that satisfy `predicate` to `omitted`, and returns their number.
    pub fn omit_files(
        &mut self,
        reason: OmissionReason,
        predicate: impl Fn(&PathBuf) -> bool,
    ) -> usize {
        let previous_count = self.omitted.len();
        for files in [&mut self.images, &mut self.other_files] {
            self.omitted
                .extend(files.extract_if(.., |path| predicate(path)).map(|path| (path, reason)));
        }
        self.omitted.len() - previous_count
    }

    /// Returns the files with one of `extensions`, which must not be image extensions.
    pub fn find_by_extension(&self, extensions: &[&str]) -> Vec<PathBuf> {
        self.other_files.iter().filter(|path| has_extension(path, extensions)).cloned().collect()
    }

    fn add_error(&mut self, root: &Path, error: &walkdir::Error) {
        let path = error.path().unwrap_or(root).to_owned();
        match error.io_error() {
            _ if path != root && is_ignored(&path) => {}
            None => self.cyclic_links.push(path),
            // A broken link to an image counts as an unreadable image of its class.
            Some(_) if has_extension(&path, &IMAGE_EXTENSIONS) => self.images.push(path),
            Some(cause) => self.unreadable.push((path, cause.to_string())),
        }
    }
}

/// Orders `2` before `10`, and `a` before `B`. Only identical names compare equal.
pub fn compare_naturally(left: &str, right: &str) -> Ordering {
    if left == right {
        return Ordering::Equal;
    }
    natord::compare_ignore_case(left, right).then_with(|| left.cmp(right))
}

fn compare_os_names(left: &OsStr, right: &OsStr) -> Ordering {
    compare_naturally(&escape_path(left.as_ref()), &escape_path(right.as_ref()))
}

/// Returns the last component of `path`, escaped if it is not UTF-8.
pub fn escape_file_name(path: &Path) -> String {
    escape_path(path.file_name().unwrap_or_default().as_ref()).into_owned()
}

pub fn get_lowercase_name(path: &Path) -> String {
    escape_file_name(path).to_lowercase()
}

/// Returns the split that the whole last component of `path` names.
pub fn parse_split_name(path: &Path) -> Option<SplitKind> {
    SplitKind::from_word(&escape_file_name(path))
}

/// Returns the split that a word in the last component of `path` names.
pub fn find_split_in_name(path: &Path) -> Option<SplitKind> {
    SplitKind::find_in_name(&escape_file_name(path))
}

/// Returns `path` relative to `root`, with `/` as the separator.
pub fn format_relative_path(root: &Path, path: &Path) -> String {
    let Ok(relative_path) = path.strip_prefix(root) else { return escape_path(path).into_owned() };
    Vec::from_iter(relative_path.iter().map(|component| escape_path(component.as_ref()))).join("/")
}

pub fn is_ignored(path: &Path) -> bool {
    match get_lowercase_name(path).as_str() {
        "__macosx" | "__pycache__" | "@eadir" | "thumbs.db" | "desktop.ini" => true,
        // The default output directory contains only directories. With images, `runs` is a class.
        "runs" => !fs::read_dir(path)
            .is_ok_and(|entries| entries.flatten().any(|entry| is_image(&entry.path()))),
        name => name.starts_with('.'),
    }
}

fn is_image(path: &Path) -> bool {
    !is_ignored(path)
        && !has_extension(path, &TEXT_EXTENSIONS)
        && (has_extension(path, &IMAGE_EXTENSIONS) || has_image_signature(path))
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let Some(actual) = path.extension() else { return false };
    extensions.iter().any(|expected| actual.eq_ignore_ascii_case(expected))
}

fn has_image_signature(path: &Path) -> bool {
    let mut signature = Vec::new();
    let read_signature =
        |file: File| file.take(SIGNATURE_LENGTH as u64).read_to_end(&mut signature);
    // Opening a named pipe would block.
    path.is_file()
        && File::open(path).and_then(read_signature).is_ok_and(|length| length >= 12)
        && flcnn_image::has_image_signature(&signature)
}

/// Returns whether `link` resolves to `root` or one of its ancestors. `WalkDir` would detect that
/// cycle only after listing the siblings of `root`.
fn links_to_ancestor(link: &Path, root: &Path) -> bool {
    matches!(
        (link.canonicalize(), root.canonicalize()),
        (Ok(target), Ok(root)) if root.starts_with(&target)
    )
}
