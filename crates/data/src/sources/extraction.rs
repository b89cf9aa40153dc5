//! Writes archive members below one directory, and never overwrites or merges any.
//!
//! The file system decides which names collide, since it may ignore case or Unicode normalization.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Component, Path, PathBuf};

use flcnn_runtime::escape::convert_to_path;

use super::files::is_ignored;

const BUFFER_SIZE: usize = 1 << 17;

pub struct ExtractionDirectory<'a> {
    root: &'a Path,
    /// The directories that exist, spelled as they were created.
    directories: HashSet<PathBuf>,
}

impl<'a> ExtractionDirectory<'a> {
    /// `root` must be an empty directory.
    pub fn new(root: &'a Path) -> Self {
        Self { root, directories: HashSet::from([root.to_owned()]) }
    }

    /// Returns the path for the member `name`, or `None` if it is outside `root`.
    pub fn resolve_path(&self, name: &[u8]) -> Option<PathBuf> {
        let mut relative_path = PathBuf::new();
        for component in convert_to_path(name).components() {
            match component {
                Component::Normal(component) => relative_path.push(component),
                Component::ParentDir if !relative_path.pop() => return None,
                _ => {}
            }
        }
        // On Windows, a component such as `C:` replaces the path that it is joined to.
        Some(self.root.join(relative_path)).filter(|path| path.starts_with(self.root))
    }

    /// Writes the `size` bytes of `content` to a `path` from [`Self::resolve_path`]. An existing
    /// file is an error, unless it has the same content or the readers ignore it.
    pub fn write_file(&mut self, path: &Path, size: u64, content: impl Read) -> io::Result<()> {
        self.create_parent_directories(path)?;
        // The extra byte reaches the end of the member, where its checksum is verified.
        let mut content = content.take(size.saturating_add(1));
        let mut file = match File::create_new(path) {
            Ok(file) => BufWriter::with_capacity(BUFFER_SIZE, file),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if is_ignored(path) => return io::copy(&mut content, &mut io::sink()).map(drop),
            Err(_) if path.is_file() && has_content(path, content)? => return Ok(()),
            Err(_) => return Err(create_collision_error()),
        };
        if io::copy(&mut content, &mut file)? != size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        file.flush()
    }

    fn create_parent_directories(&mut self, path: &Path) -> io::Result<()> {
        let is_missing = |directory: &&Path| !self.directories.contains(*directory);
        let ancestors = path.ancestors().skip(1).take_while(|path| path.starts_with(self.root));
        for directory in Vec::from_iter(ancestors.take_while(is_missing)).into_iter().rev() {
            fs::create_dir(directory).map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => create_collision_error(),
                _ => error,
            })?;
            self.directories.insert(directory.to_owned());
        }
        Ok(())
    }
}

fn create_collision_error() -> io::Error {
    io::Error::other(
        "the path collides with a different member of the archive (the same name, or one that \
         differs only in case if the cache's file system ignores case); rename one of them, or \
         extract the archive and pass the directory",
    )
}

/// Returns whether the file at `path` has exactly the bytes of `content`.
fn has_content(path: &Path, content: impl Read) -> io::Result<bool> {
    let mut existing = BufReader::new(File::open(path)?);
    let mut content = BufReader::new(content);
    loop {
        let existing_bytes = existing.fill_buf()?;
        let new_bytes = content.fill_buf()?;
        let length = existing_bytes.len().min(new_bytes.len());
        if length == 0 || existing_bytes[..length] != new_bytes[..length] {
            return Ok(existing_bytes.is_empty() && new_bytes.is_empty());
        }
        existing.consume(length);
        content.consume(length);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Symbolic links make two spellings resolve to one entry, as a case-insensitive file system
    /// does.
    #[test]
    fn names_that_the_file_system_equates_are_not_overwritten_or_merged() {
        let root = tempfile::tempdir().unwrap();
        let mut directory = ExtractionDirectory::new(root.path());
        let original = root.path().join("cat/a.png");
        directory.write_file(&original, 3, &b"one"[..]).unwrap();
        symlink("a.png", root.path().join("cat/A.png")).unwrap();
        symlink("cat", root.path().join("Cat")).unwrap();
        for name in ["cat/A.png", "Cat/b.png"] {
            let error = directory.write_file(&root.path().join(name), 3, &b"two"[..]).unwrap_err();
            assert!(error.to_string().contains("collides"), "{name}: {error}");
        }
        assert_eq!(fs::read(original).unwrap(), b"one");
        assert!(!root.path().join("cat/b.png").exists());
    }
}
