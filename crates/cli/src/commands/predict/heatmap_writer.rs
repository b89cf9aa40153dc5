//! Writes a picture of each prediction's heatmap. The pictures mirror the directories of the inputs.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flcnn::{Device, HeatmapGenerator, Model, Rendering};

use super::inputs::InputImage;
use crate::output_path::resolve_lexically;

const PICTURE_SIDE: usize = 448;

pub struct HeatmapWriter<'a> {
    model: &'a Model,
    generator: HeatmapGenerator,
    output_directory: &'a Path,
    /// The deepest directory that contains all input files.
    input_directory: PathBuf,
}

impl<'a> HeatmapWriter<'a> {
    /// Fails if `output_directory` contains one of the input `files`, or any file without `force`, or
    /// if it is within one of the input `paths`.
    pub fn validate_directory(
        output_directory: &Path,
        paths: &[PathBuf],
        files: &[PathBuf],
        force: bool,
    ) -> Result<()> {
        let name = output_directory.display();
        let absolute_path = resolve_lexically(output_directory);
        if let Some(path) =
            paths.iter().find(|path| absolute_path.starts_with(resolve_lexically(path)))
        {
            anyhow::bail!(
                "{name}: the directory is within the input {}; choose another",
                path.display()
            );
        }
        let Ok(resolved) = output_directory.canonicalize() else { return Ok(()) };
        let is_inside = |file: &&PathBuf| {
            let directory = resolve_lexically(file).with_file_name("").canonicalize();
            [directory, file.canonicalize()]
                .iter()
                .flatten()
                .any(|path| path.starts_with(&resolved))
        };
        if let Some(file) = files.iter().find(is_inside) {
            anyhow::bail!(
                "{name}: the directory contains the input {}; choose another",
                file.display()
            );
        }
        let is_empty =
            fs::read_dir(output_directory).with_context(|| name.to_string())?.next().is_none();
        ensure!(
            force || is_empty,
            "{name}: the directory is not empty; pass --force to overwrite its heatmaps"
        );
        Ok(())
    }

    pub fn create(
        output_directory: &'a Path,
        files: &[PathBuf],
        model: &'a Model,
        device: &dyn Device,
    ) -> Result<Self> {
        fs::create_dir_all(output_directory)
            .with_context(|| output_directory.display().to_string())?;
        let directories = files.iter().map(|file| resolve_lexically(file).with_file_name(""));
        let input_directory = directories.reduce(|common, directory| {
            common
                .ancestors()
                .find(|ancestor| directory.starts_with(ancestor))
                .unwrap_or(Path::new(""))
                .into()
        });
        let generator = HeatmapGenerator::new(model, device)?;
        Ok(Self {
            model,
            generator,
            output_directory,
            input_directory: input_directory.unwrap_or_default(),
        })
    }

    /// Writes the heatmap of `class_index` on `image`, and returns the path of the picture.
    pub fn write_heatmap(&mut self, image: &InputImage, class_index: usize) -> Result<PathBuf> {
        let heatmap = self.generator.compute_heatmap(&image.pixels, class_index)?;
        let preprocessing = self.model.preprocessing();
        let original = image
            .member
            .is_none()
            .then(|| Rendering::read_file(image.file, preprocessing, PICTURE_SIDE));
        let picture = original.flatten().unwrap_or_else(|| {
            Rendering::new(&image.pixels, preprocessing.shape).resize(PICTURE_SIDE)
        });

        let file = resolve_lexically(image.file);
        let relative_path = file.strip_prefix(&self.input_directory).unwrap_or(&file);
        // The name of an array is untrusted, so only plain components are used.
        let components = relative_path
            .components()
            .chain(image.member.iter().flat_map(|name| Path::new(name).components()));
        let mut path = self.output_directory.to_owned();
        path.extend(components.filter(|component| matches!(component, Component::Normal(_))));
        path.add_extension("png");
        fs::create_dir_all(path.with_file_name("")).with_context(|| path.display().to_string())?;
        flcnn::write_atomically(&path, picture.overlay_heatmap(&heatmap).encode_png())?;
        Ok(path)
    }
}
