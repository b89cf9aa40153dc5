//! Supplies the pictures of a dataset's images for a page.

use base64::prelude::{BASE64_STANDARD, Engine};
use flcnn_compute::Shape;
use flcnn_data::{Dataset, Example};
use flcnn_image::Rendering;
use flcnn_runtime::Result;
use flcnn_runtime::escape::unescape_path;
use rayon::prelude::*;

use crate::planning::Options;

/// A network input with a longer side shows enough detail to judge a label.
const MIN_LEGIBLE_SIDE: usize = 128;
const IMAGES_PER_CHUNK: usize = 64;

pub struct PictureSource<'a> {
    pub data: &'a Dataset,
    /// Whether image files are decoded again, at the size of the picture.
    reads_files: bool,
}

impl<'a> PictureSource<'a> {
    /// Files are read only if `is_final`. The budgets of `options` do not cover decoding them.
    pub fn new(data: &'a Dataset, options: &Options, is_final: bool) -> Self {
        let has_budget = options.memory_budget.is_some() || options.time_budget.is_some();
        Self {
            data,
            reads_files: is_final && !has_budget && get_long_side(data) < MIN_LEGIBLE_SIDE,
        }
    }

    /// Returns the network's input for each of `examples`. This is a collective.
    pub fn gather_pixels(&self, examples: &[Example]) -> Result<Vec<u8>> {
        let Shape { height, width, .. } = self.data.train.shape();
        Ok(self.data.train.with_examples(examples.into()).gather_resized([height, width])?)
    }

    /// Returns a picture of each of `examples`, with at most `max_side` pixels per side. This is a collective.
    pub fn render_examples(&self, examples: &[Example], max_side: usize) -> Result<Vec<Rendering>> {
        let Dataset { train, image_directory, preprocessing, .. } = self.data;
        let directory =
            image_directory.as_ref().filter(|_| self.reads_files && train.ranks().is_root());
        let render_example = |(&example, pixels): (&Example, &[u8])| {
            let path =
                directory.map(|directory| directory.join(unescape_path(train.name(example))));
            path.and_then(|path| Rendering::read_file(&path, preprocessing, max_side))
                .unwrap_or_else(|| {
                    Rendering::new(pixels, train.shape())
                        .resize(max_side.min(2 * get_long_side(self.data)))
                })
        };
        let mut renderings = Vec::new();
        for examples in examples.chunks(IMAGES_PER_CHUNK) {
            let pixels = self.gather_pixels(examples)?;
            renderings.par_extend(
                examples
                    .par_iter()
                    .zip(pixels.par_chunks(train.shape().value_count()))
                    .map(render_example),
            );
        }
        Ok(renderings)
    }
}

fn get_long_side(data: &Dataset) -> usize {
    data.train.shape().height.max(data.train.shape().width)
}

/// Returns the data URL of a JPEG of `picture`.
pub fn encode_data_url(picture: &Rendering) -> String {
    format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(picture.encode_jpeg()))
}

/// Returns the data URL of a PNG with the HWC `pixels` of `shape`.
pub fn encode_png_data_url(pixels: &[u8], shape: Shape) -> String {
    format!(
        "data:image/png;base64,{}",
        BASE64_STANDARD.encode(Rendering::new(pixels, shape).encode_png())
    )
}
