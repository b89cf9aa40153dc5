//! Unpacks zip and tar archives, within size limits and never outside the output directory.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use flcnn_image::DataError;
use flcnn_runtime::escape::{escape_path_bytes, replace_backslashes};
use zip::ZipArchive;
use zip::read::{Config, ZipReadOptions};
use zip::unstable::read::ZipIterable;

use super::extraction::ExtractionDirectory;
use super::files::{escape_file_name, get_lowercase_name, has_extension};
use crate::dataset::{MAX_IMAGES, SkippedFile};
use crate::reading::{Reading, ReadingProgress};

const MAX_UNPACKED_BYTES: u64 = 500_000_000_000;
/// The limit on the unpacked size relative to the archive's size.
const MAX_COMPRESSION_RATIO: u64 = 200;
/// Every archive may unpack to this size, whatever its compression ratio.
const ALWAYS_ALLOWED_BYTES: u64 = 1_000_000_000;
/// A tar file's long names are entries that the `tar` crate reads into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

const ARCHIVE_SUFFIXES: [&str; 4] = [".zip", ".tar", ".tar.gz", ".tgz"];

/// Returns the file name of `path` without its archive suffix, or `None` if `path` is not an
/// archive.
pub fn get_archive_stem(path: &Path) -> Option<String> {
    let suffix =
        ARCHIVE_SUFFIXES.iter().find(|&suffix| get_lowercase_name(path).ends_with(suffix))?;
    let name = escape_file_name(path);
    let stem = name.get(..name.len().checked_sub(suffix.len())?)?;
    path.is_file().then(|| stem.to_owned())
}

/// Fails if `unpacked_bytes` exceeds the limit for the compressed file at `path`.
pub fn validate_unpacked_size(path: &Path, unpacked_bytes: u64) -> io::Result<()> {
    let limit = fs::metadata(path)?
        .len()
        .saturating_mul(MAX_COMPRESSION_RATIO)
        .clamp(ALWAYS_ALLOWED_BYTES, MAX_UNPACKED_BYTES);
    if unpacked_bytes <= limit {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "the file unpacks to {} MB or more, over the limit of {MAX_COMPRESSION_RATIO} times its size or {} GB",
        unpacked_bytes / 1_000_000,
        MAX_UNPACKED_BYTES / 1_000_000_000
    )))
}

pub fn open_zip(path: &Path) -> Result<ZipArchive<BufReader<File>>, DataError> {
    let open = || {
        let mut zip = ZipArchive::new(BufReader::new(File::open(path)?))?;
        let mut unpacked_bytes = 0u64;
        for index in 0..zip.len() {
            unpacked_bytes = unpacked_bytes.saturating_add(zip.by_index_raw(index)?.size());
        }
        validate_unpacked_size(path, unpacked_bytes).map(|()| zip)
    };
    open().map_err(|error| DataError::from_read_error(path, error))
}

pub fn decompress_if_gzipped(mut file: impl BufRead + 'static) -> io::Result<Box<dyn Read>> {
    let is_gzipped = file.fill_buf()?.starts_with(&[0x1F, 0x8B]);
    Ok(if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// The skipped members and the warnings from unpacking an archive.
#[derive(Default)]
pub struct UnpackReport {
    pub skipped: Vec<SkippedFile>,
    pub notes: Vec<String>,
}

/// Unpacks the archive at `path` into the empty `output_directory`.
pub fn unpack_archive(
    path: &Path,
    output_directory: &Path,
    reading: &Reading,
) -> Result<UnpackReport, DataError> {
    let mut unpacker = Unpacker {
        archive_path: path,
        output_directory: ExtractionDirectory::new(output_directory),
        reading,
        unpacked_bytes: 0,
        member_count: 0,
        links: vec![],
        report: UnpackReport::default(),
    };
    let result = if has_extension(path, &["zip"]) {
        // This checks the total size before any member is written.
        open_zip(path)?;
        unpacker.unpack_zip()
    } else {
        unpacker.unpack_tar()
    };
    result.and_then(|()| unpacker.resolve_links()).map_err(|error| {
        error.downcast().unwrap_or_else(|error| DataError::from_read_error(path, error))
    })?;
    Ok(unpacker.report)
}

/// A symbolic or hard link. Both paths are relative to the root of the archive.
struct Link {
    name: Vec<u8>,
    target: Vec<u8>,
}

impl Link {
    fn from_symlink(name: Vec<u8>, relative_target: &[u8]) -> Self {
        Self { target: [&name[..], b"/../", relative_target].concat(), name }
    }
}

struct Unpacker<'a> {
    archive_path: &'a Path,
    output_directory: ExtractionDirectory<'a>,
    reading: &'a Reading<'a>,
    unpacked_bytes: u64,
    member_count: usize,
    links: Vec<Link>,
    report: UnpackReport,
}

impl Unpacker<'_> {
    /// Uses `ZipIterable`, because `ZipArchive` lists only the last of the members that share a
    /// name.
    fn unpack_zip(&mut self) -> io::Result<()> {
        let open_archive = || File::open(self.archive_path).map(BufReader::new);
        let mut zip = ZipIterable::try_new(open_archive()?, Config::default())?;
        let mut members = zip.files_with_reader(open_archive()?, ZipReadOptions::new())?;
        while let Some(member) = members.next() {
            let member = member?;
            let name = normalize_separators(member.name_raw());
            if member.is_symlink() {
                let mut target = Vec::new();
                member.take(4096).read_to_end(&mut target)?;
                self.links.push(Link::from_symlink(name, &target));
            } else if !name.ends_with(b"/") {
                self.write_member(&name, member.size(), member)?;
            }
        }
        Ok(())
    }

    fn unpack_tar(&mut self) -> io::Result<()> {
        let remaining_bytes = Cell::new(MAX_HEADER_BYTES);
        let file = decompress_if_gzipped(BufReader::new(File::open(self.archive_path)?))?;
        let mut tar = tar::Archive::new(LimitedReader {
            file,
            remaining_bytes: &remaining_bytes,
            reached_eof: false,
        });
        for entry in tar.entries()? {
            let entry = entry?;
            let name = entry.path_bytes().into_owned();
            let size = entry.size();
            let kind = entry.header().entry_type();
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            let has_content = kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse();
            remaining_bytes.set(size.saturating_add(MAX_HEADER_BYTES));
            if kind.is_symlink() {
                self.links.push(Link::from_symlink(name, &target));
            } else if kind.is_hard_link() {
                self.links.push(Link { name, target });
            } else if has_content && !name.ends_with(b"/") {
                self.write_member(&name, size, entry)?;
                remaining_bytes.set(MAX_HEADER_BYTES);
                continue;
            }
            self.count_member(size)?;
        }
        remaining_bytes.set(ALWAYS_ALLOWED_BYTES);
        self.verify_tar_end(tar.into_inner())
    }

    /// The `tar` crate stops without an error at the end of the file, and at the first block of
    /// zeros. Reading the `remainder` also verifies the checksum of a gzip stream.
    fn verify_tar_end(&mut self, remainder: LimitedReader) -> io::Result<()> {
        let has_end_marker = !remainder.reached_eof;
        let mut has_trailing_data = false;
        for byte in BufReader::new(remainder).bytes() {
            has_trailing_data |= byte? != 0;
        }
        let problem = match (has_end_marker, has_trailing_data) {
            (false, _) => "has no end-of-archive marker, so it may be truncated",
            (_, true) => {
                "has data after its end-of-archive marker, so it is corrupt or concatenated"
            }
            _ => return Ok(()),
        };
        let name = escape_file_name(self.archive_path);
        let member_count = self.member_count;
        self.report.notes.push(format!("{name} {problem}; only {member_count} members were read"));
        Ok(())
    }

    /// Adds a member of `size` bytes to the totals, validates them, and reports progress.
    fn count_member(&mut self, size: u64) -> io::Result<()> {
        self.unpacked_bytes = self.unpacked_bytes.saturating_add(size).saturating_add(512);
        self.member_count += 1;
        if self.member_count > MAX_IMAGES {
            return Err(io::Error::other(format!(
                "the archive is over the limit of {MAX_IMAGES} files"
            )));
        }
        if self.unpacked_bytes > ALWAYS_ALLOWED_BYTES {
            validate_unpacked_size(self.archive_path, self.unpacked_bytes)?;
        }
        self.reading
            .report_progress(ReadingProgress::Unpacking { file_count: self.member_count })
            .map_err(io::Error::other)
    }

    fn write_member(&mut self, name: &[u8], size: u64, content: impl Read) -> io::Result<()> {
        self.count_member(size)?;
        let Some(path) = self.output_directory.resolve_path(name) else {
            self.skip_member(name, "the path points outside the archive");
            return Ok(());
        };
        let result = self.output_directory.write_file(&path, size, content);
        result.map_err(|error| add_member_name(error, &escape_path_bytes(name)))
    }

    /// Replaces each link by a copy of its target, so no unpacked path resolves outside the
    /// directory.
    fn resolve_links(&mut self) -> io::Result<()> {
        for Link { name, target } in std::mem::take(&mut self.links) {
            let paths = [&target, &name].map(|name| self.output_directory.resolve_path(name));
            let [Some(target_path), Some(link_path)] = paths else {
                self.skip_member(&name, "the link leads out of the archive");
                continue;
            };
            if link_path.starts_with(&target_path) || !target_path.exists() {
                self.skip_member(&name, "the link is broken, or forms a loop");
                continue;
            }
            if link_path.exists() {
                self.skip_member(&name, "the link has the same path as another member");
                continue;
            }
            let entries: Vec<_> =
                walkdir::WalkDir::new(&target_path).into_iter().collect::<Result<_, _>>()?;
            for entry in entries.iter().filter(|entry| entry.file_type().is_file()) {
                let size = entry.metadata()?.len();
                self.count_member(size)?;
                let relative_components = entry.path().iter().skip(target_path.iter().count());
                let copy_path: PathBuf = link_path.iter().chain(relative_components).collect();
                let result =
                    self.output_directory.write_file(&copy_path, size, File::open(entry.path())?);
                result.map_err(|error| add_member_name(error, &escape_path_bytes(&name)))?;
            }
        }
        Ok(())
    }

    fn skip_member(&mut self, name: &[u8], reason: &str) {
        let path = escape_path_bytes(name).into_owned();
        self.report.skipped.push(SkippedFile { path, reason: reason.into() });
    }
}

fn add_member_name(error: io::Error, name: &str) -> io::Error {
    io::Error::new(error.kind(), format!("{name}: {error}"))
}

/// Some Windows tools separate the components of a zip member's `name` with backslashes. In Shift
/// JIS, GBK and Big5 that byte also ends characters, so a non-UTF-8 name that has slashes keeps it.
fn normalize_separators(name: &[u8]) -> Vec<u8> {
    if name.contains(&b'/') && str::from_utf8(name).is_err() {
        return name.to_vec();
    }
    replace_backslashes(name)
}

/// A reader that fails after `remaining_bytes`, which the caller resets for each member.
struct LimitedReader<'a> {
    file: Box<dyn Read>,
    remaining_bytes: &'a Cell<u64>,
    reached_eof: bool,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.file.read(buffer)?;
        self.reached_eof |= byte_count == 0 && !buffer.is_empty();
        let remaining = self.remaining_bytes.get().checked_sub(byte_count as u64);
        self.remaining_bytes
            .set(remaining.ok_or_else(|| io::Error::other("a header is over the limit of 1 MiB"))?);
        Ok(byte_count)
    }
}
