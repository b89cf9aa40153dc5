//! The mapping of any number of channels to RGB, for pretrained units, thumbnails and reports.

/// Returns, for each of `channel_count` channels, its weight in red, green and blue.
///
/// One or two channels are averaged into gray. A fourth channel, such as near infrared, is a quarter
/// of each color. More channels are averaged in three consecutive groups.
pub fn compute_rgb_weights(channel_count: usize) -> Vec<[f32; 3]> {
    let get_color = |channel: usize| 3 * channel / channel_count;
    let compute_weight = |channel: usize, color: usize| match channel_count {
        1 | 2 => 1.0 / channel_count as f32,
        4 if channel == 3 => 0.25,
        4 => 0.75 * f32::from(channel == color),
        _ if get_color(channel) != color => 0.0,
        _ => 1.0 / (0..channel_count).filter(|&other| get_color(other) == color).count() as f32,
    };
    (0..channel_count)
        .map(|channel| [0, 1, 2].map(|color| compute_weight(channel, color)))
        .collect()
}

/// Converts `pixels` with `channel_count` channels to RGB, by [`compute_rgb_weights`].
pub fn convert_to_rgb(pixels: &[u8], channel_count: usize) -> Vec<u8> {
    let weights = compute_rgb_weights(channel_count);
    let convert_pixel = |pixel: &[u8]| {
        [0, 1, 2].map(|color| {
            let terms = pixel.iter().zip(&weights);
            (terms.map(|(&value, weight)| f32::from(value) * weight[color]).sum::<f32>() + 0.5)
                as u8
        })
    };
    pixels.chunks_exact(channel_count).flat_map(convert_pixel).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_channel_contributes_and_gray_stays_gray() {
        for channel_count in 1..=40 {
            let weights = compute_rgb_weights(channel_count);
            assert!(weights.iter().all(|weight| weight.iter().sum::<f32>() > 0.0));
            assert_eq!(convert_to_rgb(&vec![200; channel_count], channel_count), [200; 3]);
        }
        assert_eq!(convert_to_rgb(&[1, 2, 3], 3), [1, 2, 3]);
    }
}
