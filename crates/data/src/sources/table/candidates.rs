//! Loads the files that may contain labels or splits: those that the options name, or else those
//! below the dataset that mention its images.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use flcnn_image::DataError;

use super::mentions::{StemIndex, has_annotation_words};
use super::text::{TABLE_EXTENSIONS, TableText};
use super::{TableFindings, TableSearch};
use crate::sources::files::{
    find_split_in_name, format_relative_path, get_lowercase_name, has_extension, parse_split_name,
};
use crate::split_kind::SplitKind;

/// Text formats that can annotate images, but that no reader parses as a table.
const OTHER_TEXT_EXTENSIONS: [&str; 5] = ["yaml", "yml", "toml", "jsonc", "ini"];
/// Words in the names of files that list images for another purpose. A competition's sample submission
/// has dummy labels.
const IRRELEVANT_WORDS: [&str; 9] = [
    "submission",
    "readme",
    "license",
    "licence",
    "credits",
    "attribution",
    "checksum",
    "md5",
    "sha256",
];

pub struct Candidate {
    pub path: PathBuf,
    /// The split that the name of the file, its directory or its worksheet specifies.
    pub split_kind: Option<SplitKind>,
    pub text: TableText,
}

impl TableSearch<'_> {
    /// Returns the tables of the candidate files, and adds the files that it cannot parse to `findings`.
    pub(super) fn load_candidates(
        &self,
        findings: &mut TableFindings,
    ) -> Result<Vec<Candidate>, DataError> {
        let mut candidates = Vec::new();
        for path in &self.options.tables {
            let path = self.resolve_table_path(path);
            candidates
                .extend(self.load_tables(&path).map_err(|reason| DataError::file(&path, reason))?);
        }
        if !self.options.tables.is_empty() || self.listing.images.is_empty() {
            return Ok(candidates);
        }
        let stems = LazyCell::new(|| StemIndex::new(&self.listing.images));
        for path in self.list_candidate_files() {
            let is_delimited = has_extension(path, &["csv", "tsv"]);
            let is_text = !TableText::is_binary_format(path);
            let text = is_text.then(|| TableText::read_bytes(path).ok()).flatten();
            if text
                .as_ref()
                .is_some_and(|text| !is_delimited && !stems.is_mentioned_in(text, false))
            {
                continue;
            }
            let is_annotation = || {
                text.as_ref().is_some_and(|text| {
                    stems.is_mentioned_in(text, true) && has_annotation_words(text)
                })
            };
            let tables = if has_extension(path, &TABLE_EXTENSIONS) {
                self.load_tables(path)
            } else {
                Ok(Vec::new())
            };
            match tables {
                Ok(tables)
                    if tables
                        .iter()
                        .any(|table| !is_text || table.text.mentions_images(&stems)) =>
                {
                    candidates.extend(tables)
                }
                Ok(tables) if is_delimited => candidates.extend(tables),
                Ok(_) => findings.unread_files.extend(is_annotation().then(|| path.clone())),
                Err(reason) if !self.has_path_labels || is_annotation() => {
                    return Err(self.create_error(path, reason));
                }
                Err(reason) => findings.notes.push(format!(
                    "{} was not read as a table of labels: {reason}",
                    format_relative_path(self.root, path)
                )),
            }
        }
        let is_matlab_annotation = |path: &&PathBuf| {
            let name = get_lowercase_name(path);
            has_extension(path, &["mat"])
                && (find_split_in_name(path).is_some()
                    || ["label", "anno", "split", "setid"].iter().any(|word| name.contains(word)))
        };
        findings
            .unread_files
            .extend(self.listing.other_files.iter().filter(is_matlab_annotation).cloned());
        // With a label pattern, no file can have the labels.
        if self.options.label_regex.is_some() {
            findings.unread_files.clear();
        }
        Ok(candidates)
    }

    /// Returns the files that may be tables, without those that annotate one image each.
    fn list_candidate_files(&self) -> Vec<&PathBuf> {
        let is_candidate = |path: &&PathBuf| {
            let name = get_lowercase_name(path);
            (has_extension(path, &TABLE_EXTENSIONS) || has_extension(path, &OTHER_TEXT_EXTENSIONS))
                && !IRRELEVANT_WORDS.iter().any(|word| name.contains(word))
                // Excel keeps such a lock file beside an open workbook.
                && !name.starts_with("~$")
        };
        let mut files = Vec::from_iter(self.listing.other_files.iter().filter(is_candidate));
        if files.len() > self.listing.images.len() / 10 {
            let stems: HashSet<_> = self
                .listing
                .images
                .iter()
                .flat_map(|image| [image.file_stem(), image.file_name()])
                .collect();
            files.retain(|path| {
                !stems.contains(&path.file_stem()) || has_extension(path, &["csv", "tsv"])
            });
        }
        files
    }

    /// Returns `path` in the form that the listing has, if the file is below the dataset.
    fn resolve_table_path(&self, path: &Path) -> PathBuf {
        let in_dataset = self.root.join(path);
        if !path.exists() && in_dataset.exists() {
            return in_dataset;
        }
        let find_relative_path = || {
            let directory = std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?;
            Some(
                directory
                    .strip_prefix(self.root.canonicalize().ok()?)
                    .ok()?
                    .join(path.file_name()?),
            )
        };
        find_relative_path().map_or(path.into(), |relative_path| self.root.join(relative_path))
    }

    fn load_tables(&self, path: &Path) -> Result<Vec<Candidate>, String> {
        let directory = path.parent().filter(|directory| *directory != self.root);
        let file_split = find_split_in_name(path).or_else(|| parse_split_name(directory?));
        let create_candidate = |(sheet_name, text): (String, _)| Candidate {
            path: path.into(),
            split_kind: SplitKind::find_in_name(&sheet_name).or(file_split),
            text,
        };
        Ok(TableText::read(path)?.into_iter().map(create_candidate).collect())
    }
}
