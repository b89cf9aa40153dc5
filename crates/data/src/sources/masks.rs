//! Finds segmentation masks: images with few distinct values that are paired with photos by name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use flcnn_image::ImageSource;

use super::files::{DirectoryListing, OmissionReason, escape_file_name, format_relative_path};

/// Words in the names of masks and of their directories. The short ones must be whole words.
const MASK_WORDS: [&str; 9] =
    ["mask", "annot", "label", "segment", "trimap", "truth", "gt", "seg", "ann"];
const MIN_PAIR_COUNT: usize = 3;
const SAMPLED_PAIR_COUNT: usize = 7;
/// A mask may have antialiased edges, or the noise of JPEG.
const MIN_MASK_COVERAGE: f32 = 0.9;
/// The values of a photo are less concentrated than those of its mask, by at least this fraction.
const MIN_COVERAGE_GAP: f32 = 0.1;

/// An image, and the image that it may be a mask of.
pub type ImagePair<'a> = [&'a Path; 2];

/// What the pixels of paired images show.
#[derive(PartialEq)]
pub enum MaskEvidence {
    None,
    /// The sampled masks are constant, as for images without a defect.
    Blanks,
    Shapes,
}

/// The naming scheme that the masks of a dataset share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NamingScheme<'a> {
    extension: &'a OsStr,
    /// The word that follows the name of the photo, as in `1_lesion.png`.
    suffix: &'a str,
    /// Whether the name of the file or of a directory has one of [`MASK_WORDS`].
    has_mask_word: bool,
}

/// Omits the masks from `listing`, and returns a note on them.
pub fn omit_masks(root: &Path, listing: &mut DirectoryListing) -> Option<String> {
    let mut pairs_by_scheme = pair_siblings(&listing.images);
    pair_named_masks(listing, &mut pairs_by_scheme);
    // A name with a mask word is enough evidence for a mask of another size.
    pairs_by_scheme
        .retain(|scheme, pairs| detect_masks(pairs, !scheme.has_mask_word) != MaskEvidence::None);
    let masks = HashSet::<_>::from_iter(
        pairs_by_scheme.values().flatten().map(|[mask, _]| mask.to_path_buf()),
    );
    let example = format_relative_path(root, masks.iter().min()?);
    let count = listing.omit_files(OmissionReason::Mask, |path| masks.contains(path));
    Some(format!("{count} images, such as {example}, are masks of other images and were left out"))
}

type PairsByScheme<'a> = BTreeMap<NamingScheme<'a>, Vec<ImagePair<'a>>>;

fn get_stem(image: &Path) -> &str {
    image.file_stem().and_then(OsStr::to_str).unwrap_or_default()
}

fn get_directory(image: &Path) -> &OsStr {
    image.parent().unwrap_or(image).as_os_str()
}

fn has_mask_word(name: &str) -> bool {
    name.split(|letter: char| !letter.is_ascii_alphabetic()).filter(|word| word.len() > 1).any(
        |word| {
            let word = word.to_ascii_lowercase();
            MASK_WORDS
                .iter()
                .any(|&known| word == known || (known.len() > 3 && word.contains(known)))
        },
    )
}

/// Pairs each of `images` with one in its directory that has its stem, with or without its last word.
fn pair_siblings(images: &[PathBuf]) -> PairsByScheme<'_> {
    let mut pairs = PairsByScheme::new();
    // A listing has the images of one directory in few runs, and a mask sorts next to its photo.
    for run in images.chunk_by(|left, right| get_directory(left) == get_directory(right)) {
        let mut siblings = HashMap::<_, [&Path; 2]>::with_capacity(run.len());
        run.iter()
            .for_each(|image| siblings.entry(get_stem(image)).or_insert([image; 2])[1] = image);
        for image in run {
            let find_partner = |(stem, suffix)| {
                let partner = siblings
                    .get(stem)?
                    .iter()
                    .find(|other| other.as_os_str() != image.as_os_str())?;
                Some((*partner, suffix))
            };
            let stem = get_stem(image);
            if let Some((partner, suffix)) =
                [(stem, "")].into_iter().chain(split_suffix(stem)).find_map(find_partner)
            {
                let extension = image.extension().unwrap_or_default();
                let scheme =
                    NamingScheme { extension, suffix, has_mask_word: has_mask_word(suffix) };
                pairs.entry(scheme).or_default().push([image, partner]);
            }
        }
    }
    pairs
}

/// Pairs each image with a mask word in its path with an image without one: an image with its stem, or
/// else with the same digits, preferably in its directory.
fn pair_named_masks<'a>(listing: &'a DirectoryListing, pairs: &mut PairsByScheme<'a>) {
    let mask_directories =
        listing.directories.iter().filter(|directory| has_mask_word(&escape_file_name(directory)));
    let mask_directories =
        HashSet::<_>::from_iter(mask_directories.map(|directory| directory.as_os_str()));
    let (masks, photos): (Vec<&Path>, Vec<_>) =
        listing.images.iter().map(PathBuf::as_path).partition(|image| {
            has_mask_word(get_stem(image))
                || (!mask_directories.is_empty()
                    && image.ancestors().any(|path| mask_directories.contains(path.as_os_str())))
        });
    if masks.is_empty() {
        return;
    }
    let list_keys = |image: &'a Path| {
        let stem = get_stem(image);
        let digits = String::from_iter(stem.chars().filter(char::is_ascii_digit));
        let base = split_suffix(stem)
            .filter(|(_, suffix)| has_mask_word(suffix))
            .map_or(stem, |(base, _)| base);
        let keys =
            [(Some(get_directory(image)), digits.clone()), (None, base.into()), (None, digits)];
        keys.into_iter().filter(|(_, key)| !key.is_empty())
    };
    let photo_by_key = HashMap::<_, _>::from_iter(
        photos.into_iter().flat_map(|photo| list_keys(photo).map(move |key| (key, photo))),
    );
    for mask in masks {
        if let Some(photo) = list_keys(mask).find_map(|key| photo_by_key.get(&key)) {
            let scheme = NamingScheme {
                extension: mask.extension().unwrap_or_default(),
                suffix: "",
                has_mask_word: true,
            };
            pairs.entry(scheme).or_default().push([mask, photo]);
        }
    }
}

/// Splits `1_mask` and `1_mask_2` into `1` and `mask`.
fn split_suffix(stem: &str) -> Option<(&str, &str)> {
    let separators = ['_', '-', '.', ' '];
    let unnumbered = stem.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let (base, word) = unnumbered.trim_end_matches(separators).rsplit_once(separators)?;
    word.chars().all(char::is_alphabetic).then_some((base, word))
}

/// Decodes a sample of `pairs`, and tests whether most first images are masks of the second ones.
pub fn detect_masks(pairs: &[ImagePair], needs_equal_size: bool) -> MaskEvidence {
    if pairs.len() < MIN_PAIR_COUNT {
        return MaskEvidence::None;
    }
    let measure_image = |path: &Path| ImageSource::File(path.into()).measure_value_concentration();
    let sample = pairs.iter().step_by(pairs.len().div_ceil(SAMPLED_PAIR_COUNT));
    let sample_count = sample.len();
    let masks = Vec::from_iter(sample.filter_map(|[mask, photo]| {
        let mask = measure_image(mask).filter(|mask| mask.coverage >= MIN_MASK_COVERAGE)?;
        let photo =
            measure_image(photo).filter(|photo| photo.size == mask.size || !needs_equal_size)?;
        (photo.coverage <= mask.coverage - MIN_COVERAGE_GAP).then_some(mask)
    }));
    match masks.iter().all(|mask| mask.is_constant) {
        _ if 2 * masks.len() <= sample_count => MaskEvidence::None,
        true => MaskEvidence::Blanks,
        false => MaskEvidence::Shapes,
    }
}
