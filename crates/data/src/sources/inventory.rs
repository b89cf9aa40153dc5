//! Accounts for every file below a dataset's directory.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::files::{DirectoryListing, OmissionReason, format_relative_path};
use crate::inventory::InventoryEntry;

/// Returns the roles of the files of `listing`. `used_files` has the images that are examples, and the
/// other files that the dataset was read from, whose role is `used_role`.
pub fn list_roles(
    root: &Path,
    listing: &DirectoryListing,
    used_files: &[PathBuf],
    used_role: &str,
) -> Vec<InventoryEntry> {
    let used_files: HashSet<_> = used_files.iter().map(|path| path.as_os_str()).collect();
    let is_used = |path: &&PathBuf| used_files.contains(path.as_os_str());
    let (examples, unlabelled): (Vec<_>, Vec<_>) = listing.images.iter().partition(is_used);
    let (sources, unrelated): (Vec<_>, Vec<_>) = listing.other_files.iter().partition(is_used);
    let list_omitted = |expected| {
        Vec::from_iter(
            listing.omitted.iter().filter(|(_, reason)| *reason == expected).map(|(path, _)| path),
        )
    };
    let unreadable = listing.unreadable.iter().map(|(path, _)| path).chain(&listing.cyclic_links);
    let roles = [
        ("example", examples),
        (used_role, sources),
        ("ignored: an image without a label or a split", unlabelled),
        ("ignored: a segmentation mask", list_omitted(OmissionReason::Mask)),
        ("ignored: excluded by a pattern", list_omitted(OmissionReason::Excluded)),
        ("ignored: neither an image nor a source of labels", unrelated),
        ("ignored: hidden, special, or the output of a run", list_omitted(OmissionReason::Hidden)),
        ("ignored: cannot be opened, or is a cyclic link", unreadable.collect()),
    ];
    let create_entry = |(role, files): (&str, Vec<&PathBuf>)| {
        let example = format_relative_path(root, files.first()?);
        Some(InventoryEntry { role: role.into(), count: files.len(), example })
    };
    roles.into_iter().filter_map(create_entry).collect()
}
