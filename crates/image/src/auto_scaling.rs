//! Infers the value range of each band from the statistics of the training images.

use crate::band_scaling::BandScaling;
use crate::raster::NominalRange;
use crate::statistics::{BandStatistics, ImageStatistics};

/// The fraction of the images whose minimum, or maximum, may be clipped.
const CLIPPED_IMAGE_FRACTION: f64 = 0.005;
/// A clipped no-data value stays this fraction of the range away from the valid values.
const NO_DATA_MARGIN: f64 = 1.0 / 32.0;
/// A band needs a detail channel if its median detail is below this many 8-bit levels.
const MIN_DETAIL_LEVELS: f32 = 0.5;
/// A detail channel is clipped at this multiple of the median detail.
const DETAIL_HEADROOM: f32 = 6.0;
/// With more bands, detail channels would cost more than they add.
const MAX_DETAIL_BAND_COUNT: usize = 16;

/// Returns the scaling of `band_count` bands for `images`, or `None` if their nominal range suits
/// them. `bits` is the number of significant bits of the 16-bit images.
pub(crate) fn infer_band_scaling(
    images: &[&ImageStatistics],
    band_count: usize,
    bits: u32,
) -> Option<BandScaling> {
    let deep_images = Vec::from_iter(images.iter().filter(|image| !image.bands.is_empty()));
    let nominal_range = deep_images.first()?.nominal_range;
    // A gray image counts for all three bands of an RGB dataset.
    let bands = Vec::from_iter((0..band_count).map(|band| {
        Vec::from_iter(
            deep_images.iter().map(|image| &image.bands[band.min(image.bands.len() - 1)]),
        )
    }));
    let limits = Vec::from_iter(bands.iter().map(|band| compute_limits(band)));
    let detail_gains = compute_detail_gains(&bands, &limits);

    let is_within = |white: &f32| {
        let range = -0.002 * white..=1.002 * white;
        let is_band_within = |band: &&BandStatistics| {
            band.lowest[0] >= *range.start() && band.highest[0] <= *range.end()
        };
        deep_images.iter().all(|image| image.nominal_range == nominal_range)
            && bands.iter().flatten().all(is_band_within)
    };
    let white_level = nominal_range.unwrap_or(NominalRange::Unknown).get_white_level(bits);
    let white_level = white_level.filter(is_within);
    // The nominal range then wastes at most one bit.
    let fills_range = |white: f32| limits.iter().all(|[low, high]| high - low >= white / 2.0);
    if detail_gains.is_empty() && white_level.is_some_and(fills_range) {
        return None;
    }
    let eight_bit_range = if deep_images.len() < images.len() {
        limits.iter().copied().reduce(|[a, b], [low, high]| [a.min(low), b.max(high)])
    } else {
        white_level.map(|white| [0.0, white])
    };
    Some(BandScaling { limits, detail_gains, eight_bit_range })
}

/// Returns the range of one band over `images`, without a no-data value at either end, and without
/// the extremes of a few images.
fn compute_limits(images: &[&BandStatistics]) -> [f32; 2] {
    // Negating the highest values lets one function handle both ends.
    let lowest = Vec::from_iter(images.iter().map(|image| image.lowest.map(f64::from)));
    let highest = Vec::from_iter(images.iter().map(|image| image.highest.map(|x| -f64::from(x))));
    let inner_span = -find_two_smallest(&highest)[1] - find_two_smallest(&lowest)[1];
    let compute_bound = |pairs: &[[f64; 2]]| {
        let [first, second] = find_two_smallest(pairs);
        let is_no_data = inner_span > 0.0 && second - first > inner_span;
        let get_minimum = |pair: &[f64; 2]| pair[usize::from(is_no_data && pair[0] == first)];
        let mut minima = Vec::from_iter(pairs.iter().map(get_minimum).filter(|x| x.is_finite()));
        minima.sort_by(f64::total_cmp);
        let clipped_count = (CLIPPED_IMAGE_FRACTION * minima.len() as f64) as usize;
        (minima.get(clipped_count).copied().unwrap_or(0.0), f64::from(is_no_data) * NO_DATA_MARGIN)
    };
    let (low, low_margin) = compute_bound(&lowest);
    let (negated_high, high_margin) = compute_bound(&highest);
    let span = -negated_high - low;
    let limits = [low - low_margin * span, -negated_high + high_margin * span];
    // Half of the type's range keeps the span finite.
    let [low, high] = limits.map(|limit| (limit as f32).clamp(f32::MIN / 4.0, f32::MAX / 4.0));
    // Adding zero turns −0 into 0. A constant band gets an arbitrary span.
    [low + 0.0, if high > low { high + 0.0 } else { low + low.abs().max(1.0) }]
}

/// Returns the two smallest distinct values of `pairs`. An absent value is infinite.
fn find_two_smallest(pairs: &[[f64; 2]]) -> [f64; 2] {
    let find_above = |floor: f64| {
        pairs.iter().flatten().copied().filter(|&value| value > floor).fold(f64::INFINITY, f64::min)
    };
    let first = find_above(f64::NEG_INFINITY);
    [first, find_above(first)]
}

/// Returns the gain of each band's detail channel, or none if 8 bits keep the detail of all `bands`.
fn compute_detail_gains(bands: &[Vec<&BandStatistics>], limits: &[[f32; 2]]) -> Vec<f32> {
    let mut loses_detail = false;
    let gains = Vec::from_iter(bands.iter().zip(limits).map(|(images, [low, high])| {
        let level = (high - low) / 255.0;
        let compute_median = |get_value: fn(&BandStatistics) -> f32| {
            let values = images.iter().map(|image| get_value(image) / level);
            let mut values = Vec::from_iter(values.filter(|value| value.is_finite()));
            values.sort_by(f32::total_cmp);
            values.get(values.len() / 2).copied().unwrap_or(f32::INFINITY)
        };
        let detail_levels = compute_median(|image| image.median_detail);
        // If its values differ by whole levels, the band has no more than 8 bits.
        loses_detail |=
            detail_levels < MIN_DETAIL_LEVELS && compute_median(|image| image.min_step) < 0.9;
        // The upper bound keeps rounding errors of f32 below one level of the detail channel.
        (127.5 / (DETAIL_HEADROOM * detail_levels)).clamp(1.0, 16384.0)
    }));
    if loses_detail && bands.len() <= MAX_DETAIL_BAND_COUNT { gains } else { Vec::new() }
}
