//! Infers the bands, the background and the value ranges of a dataset from its training images.

use std::collections::BTreeMap;

use flcnn_compute::Shape;

use crate::auto_scaling::infer_band_scaling;
use crate::band_scaling::BandScaling;
use crate::error::DataError;
use crate::preprocessing::Preprocessing;
use crate::raster::NominalRange;
use crate::statistics::{Background, ImageStatistics};

/// The number of images that are decoded for the initial guess of [`refine_preprocessing`].
pub const DECODE_SAMPLE_COUNT: usize = 4;

/// Successive passes fix the bit depth, the background and the channel count. The last one decodes
/// with the final settings.
const MAX_PASS_COUNT: usize = 4;

/// Calls `decode_all` with `guess`, and repeats with the inferred settings until they converge.
/// Returns the last settings and the output of their pass. Earlier outputs are passed to `discard`.
pub fn refine_preprocessing<T>(
    mut guess: Preprocessing,
    decode_all: impl Fn(&Preprocessing) -> Result<(T, Vec<ImageStatistics>), DataError>,
    discard: impl Fn(T),
) -> Result<(Preprocessing, T), DataError> {
    let mut pass_numbers = 1..;
    loop {
        let (output, statistics) = decode_all(&guess)?;
        let inferred = infer_preprocessing(&statistics, guess.shape);
        if inferred == guess || pass_numbers.next() == Some(MAX_PASS_COUNT) {
            return Ok((guess, output));
        }
        discard(output);
        guess = inferred;
    }
}

/// Returns settings with the height and width of `shape`, for the images with these `statistics`.
pub fn infer_preprocessing(statistics: &[ImageStatistics], shape: Shape) -> Preprocessing {
    // Gray and RGB images convert to each other. Among other band counts, the most frequent wins.
    // If every fourth band is opaque alpha, it carries no information.
    let is_color = |image: &ImageStatistics| image.band_count != 4 || image.is_opaque_rgba;
    let max_color_band_count = if statistics.iter().all(is_color) { 4 } else { 3 };
    let get_kind = |image: &ImageStatistics| match image.band_count {
        count if (3..=max_color_band_count).contains(&count) => 1,
        count => count,
    };
    let mut frequencies = BTreeMap::new();
    statistics.iter().for_each(|image| *frequencies.entry(get_kind(image)).or_insert(0) += 1);
    let kind = frequencies.into_iter().max_by_key(|&(_, count)| count).map_or(1, |(kind, _)| kind);
    let images = Vec::from_iter(statistics.iter().filter(|image| get_kind(image) == kind));
    let band_count = if kind == 1 && images.iter().any(|image| image.has_color) { 3 } else { kind };

    let count_invisible_on =
        |background| images.iter().filter(|image| image.invisible_on == Some(background)).count();
    let background =
        if count_invisible_on(Background::White) > count_invisible_on(Background::Black) {
            Background::Black
        } else {
            Background::White
        };

    let sixteen_bit_images =
        images.iter().filter(|image| image.nominal_range == Some(NominalRange::SixteenBit));
    let max_value =
        sixteen_bit_images.flat_map(|image| &image.bands).map(|band| band.highest[0] as u16).max();
    // Sensors have even bit depths. Rounding up also leaves headroom for brighter images.
    let count_bits = |value: u16| (u16::BITS - value.leading_zeros()).next_multiple_of(2).max(8);
    let bits = max_value.map_or(u16::BITS, count_bits);

    let scaling = infer_band_scaling(&images, band_count, bits);
    let channels = scaling.as_ref().map_or(band_count, BandScaling::count_channels);
    Preprocessing { background, bits, scaling, ..Preprocessing::new(Shape { channels, ..shape }) }
}
