//! Loads and saves a model at a path, together with the fingerprints of its training images.

use std::path::{Path, PathBuf};

use flcnn_runtime::{
    Error, InputFile, Ranks, Result, read_on_root, reject_special_file, write_atomically,
};

use super::fingerprint_file::{parse_fingerprint_file, write_fingerprint_file};
use super::model_file::{
    METADATA_KEY, decode_model, encode_model, parse_description, require_head,
};
use super::output_format::OutputFormat;
use super::run_layout::{find_run_fingerprints, resolve_model_path};
use super::safetensors_reader::{read_header, read_safetensors};
use crate::model::Model;

/// Returns the model at `path` and its checksum on all `ranks`. Only the root rank reads the file.
fn read_model(path: &Path, ranks: &Ranks) -> Result<(Model, u64)> {
    let bytes = ranks.run_on_root(|| {
        read_safetensors(path, Some(METADATA_KEY)).map_err(|error| Error::file(path, error))
    })?;
    decode_model(&bytes).map_err(|reason| Error::file(path, reason))
}

/// Returns the fingerprint files that may belong to the model at `model_path`, in order of precedence.
fn list_fingerprint_files(model_path: &Path) -> Vec<PathBuf> {
    let resolved = model_path.canonicalize().unwrap_or(model_path.into());
    let paths = [Some(Model::get_fingerprint_path(&resolved)), find_run_fingerprints(&resolved)];
    paths.into_iter().flatten().filter(|path| path.is_file()).collect()
}

impl Model {
    /// Reads a model file, or the model of a run directory, with the fingerprints of its training
    /// images if they are in that directory or beside the file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = resolve_model_path(path.as_ref());
        let model = Self::load_on_ranks(&path, &Ranks::default())?;
        require_head(model).map_err(|reason| Error::file(&path, reason))
    }

    /// Like [`Self::load`], but reads no fingerprint file. Prediction needs none.
    pub fn load_without_fingerprints(path: impl AsRef<Path>) -> Result<Self> {
        let path = resolve_model_path(path.as_ref());
        let (model, _) = read_model(&path, &Ranks::default())?;
        require_head(model).map_err(|reason| Error::file(&path, reason))
    }

    /// Reads the model file at `path` and its fingerprints on the root rank, and returns the model on
    /// all `ranks`. The model may have no head.
    pub fn load_on_ranks(path: &Path, ranks: &Ranks) -> Result<Self> {
        let (mut model, checksum) = read_model(path, ranks)?;
        // Formats 1 to 5 embed their fingerprints.
        if !model.training_set.is_incomplete {
            return Ok(model);
        }
        let candidates = list_fingerprint_files(path);
        for index in 0..ranks.broadcast(candidates.len()) {
            // Only the root rank's path is read.
            let path = candidates.get(index).map_or(path, PathBuf::as_path);
            let bytes = read_on_root(path, ranks)?;
            if let Some(training_set) = parse_fingerprint_file(path, &bytes, checksum)? {
                model.training_set = training_set.into();
                break;
            }
        }
        Ok(model)
    }

    /// Reads only the header of a model file, or of the model of a run directory. Returns the model
    /// with empty weights, and the file size in bytes.
    pub fn load_without_weights(path: &Path) -> Result<(Self, u64)> {
        let path = &resolve_model_path(path);
        let (header, file_bytes) = reject_special_file(path)
            .and_then(|()| read_header(&mut InputFile::open(path)?, Some(METADATA_KEY)))
            .map_err(|error| Error::file(path, error))?;
        let description = header.metadata().as_ref().map_or("", |entries| &entries[METADATA_KEY]);
        let (model, _) =
            parse_description(description).map_err(|reason| Error::file(path, reason))?;
        Ok((model, file_bytes))
    }

    /// Returns an upper bound on the size of the fingerprints that [`Self::load`] reads for `path`.
    pub fn get_fingerprint_size(path: &Path) -> u64 {
        let files = list_fingerprint_files(&resolve_model_path(path));
        files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).max().unwrap_or(0)
    }

    /// Writes a model file to `path`, which must pass [`OutputFormat::validate_path`]. A model that
    /// can be updated also writes its fingerprints, to [`Self::get_fingerprint_path`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write_files(path.as_ref(), self.can_be_updated())
    }

    /// Like [`Self::save`], but always writes the fingerprints.
    pub fn save_with_fingerprints(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write_files(path.as_ref(), true)
    }

    fn write_files(&self, path: &Path, includes_fingerprints: bool) -> Result<()> {
        OutputFormat::Safetensors.validate_path(path)?;
        let (bytes, checksum) = encode_model(self);
        write_atomically(path, bytes)?;
        if includes_fingerprints && !self.training_set.images.is_empty() {
            let path = Self::get_fingerprint_path(path);
            write_fingerprint_file(&path, &self.training_set, Some(checksum))?;
        }
        Ok(())
    }

    /// Returns the path of the fingerprint file beside the model file at `model_path`.
    pub fn get_fingerprint_path(model_path: &Path) -> PathBuf {
        model_path.with_added_extension("fingerprints")
    }
}
