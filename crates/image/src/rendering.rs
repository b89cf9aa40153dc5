//! Converts a network's input to a picture for people, optionally under a heatmap.

use std::path::Path;

use flcnn_compute::Shape;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};

use crate::color::convert_to_rgb;
use crate::preprocessing::Preprocessing;
use crate::resize::{resize_bytes, resize_plane};

const JPEG_QUALITY: u8 = 85;
/// The colors of the weakest and of the strongest evidence.
const HEAT_COLORS: [[f32; 3]; 2] = [[220.0, 30.0, 20.0], [255.0, 235.0, 40.0]];
const MAX_HEAT_OPACITY: f32 = 0.65;
/// The brightness of a region without evidence, relative to the picture.
const COLD_BRIGHTNESS: f32 = 0.55;

/// How much each pixel of a network's input supports a class.
#[derive(Clone, Debug, PartialEq)]
pub struct Heatmap {
    /// The height and the width.
    pub size: [usize; 2],
    /// One value per pixel, row by row: 0 for no evidence, and 1 for the strongest in the image.
    pub values: Vec<f32>,
}

impl Heatmap {
    /// Scales the signed `evidence` to a maximum of 1, and removes its negative part.
    pub fn from_evidence(size: [usize; 2], mut evidence: Vec<f32>) -> Self {
        let max_evidence = evidence.iter().fold(f32::MIN_POSITIVE, |max, value| value.max(max));
        evidence.iter_mut().for_each(|value| *value = value.max(0.0) / max_evidence);
        Self { size, values: evidence }
    }
}

/// An 8-bit RGB image for display.
#[derive(Clone, Debug)]
pub struct Rendering {
    /// The height and the width.
    size: [usize; 2],
    pixels: Vec<u8>,
}

impl Rendering {
    /// Converts HWC `pixels` of `shape`, with any number of channels.
    pub fn new(pixels: &[u8], shape: Shape) -> Self {
        Self { size: [shape.height, shape.width], pixels: convert_to_rgb(pixels, shape.channels) }
    }

    /// Decodes the file at `path` as `preprocessing` does, but with `long_side` pixels along its longer
    /// side. A network's input is often too small to recognize. Returns `None` if the file is
    /// unreadable or cannot be read twice.
    pub fn read_file(path: &Path, preprocessing: &Preprocessing, long_side: usize) -> Option<Self> {
        let original_size = path.is_file().then(|| crate::Picture::file(path).read_size())??;
        let [height, width] = scale_size(original_size, long_side);
        let shape = Shape { height, width, ..preprocessing.shape };
        let pixels = Preprocessing { shape, ..preprocessing.clone() }.read(path).ok()?;
        Some(Self::new(&pixels, shape))
    }

    /// Returns the image with `long_side` pixels along its longer side.
    pub fn resize(self, long_side: usize) -> Self {
        let size = scale_size(self.size, long_side);
        Self {
            size,
            pixels: resize_bytes(self.pixels, Shape::new(self.size[0], self.size[1], 3), size),
        }
    }

    /// Darkens the image, and colors its regions from red to yellow by their value in `heatmap`.
    pub fn overlay_heatmap(mut self, heatmap: &Heatmap) -> Self {
        let values = resize_plane(heatmap.values.clone(), heatmap.size, self.size);
        for (pixel, heat) in self.pixels.chunks_mut(3).zip(values) {
            let interpolate =
                |start: f32, end: f32, fraction: f32| start + (end - start) * fraction;
            for (channel, value) in pixel.iter_mut().enumerate() {
                let color =
                    interpolate(HEAT_COLORS[0][channel], HEAT_COLORS[1][channel], heat * heat);
                let background = f32::from(*value) * interpolate(COLD_BRIGHTNESS, 1.0, heat);
                *value = interpolate(background, color, MAX_HEAT_OPACITY * heat).round() as u8;
            }
        }
        self
    }

    /// Returns the bytes of a PNG file.
    pub fn encode_png(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(PngEncoder::new(&mut bytes));
        bytes
    }

    /// Returns the bytes of a JPEG file.
    pub fn encode_jpeg(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.encode(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY));
        bytes
    }

    fn encode(&self, encoder: impl ImageEncoder) {
        let [height, width] = self.size.map(|length| length as u32);
        let result = encoder.write_image(&self.pixels, width, height, ExtendedColorType::Rgb8);
        result.expect("`pixels` matches `size`, and writing to memory cannot fail");
    }
}

fn scale_size(size: [usize; 2], long_side: usize) -> [usize; 2] {
    size.map(|length| (length * long_side / size[0].max(size[1]).max(1)).max(1))
}
