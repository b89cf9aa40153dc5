//! Images with many bands or more than 8 bits: TIFF, DICOM and arrays.

use flcnn_image::{NominalRange, Picture};

use super::*;

// TIFF tags.
const BITS: u16 = 258;
const PHOTOMETRIC: u16 = 262;
const SAMPLES: u16 = 277;
const PLANAR: u16 = 284;
const EXTRA_SAMPLES: u16 = 338;
const SAMPLE_FORMAT: u16 = 339;

/// Returns the 8×8 values of one band, which span 0 to 255.
fn create_band(band: usize) -> Vec<u8> {
    (0..64).map(|pixel| ((pixel * (2 * band + 5) % 64) * 255 / 63) as u8).collect()
}

fn interleave_bands(band_count: usize) -> Vec<u8> {
    let bands = Vec::from_iter((0..band_count).map(create_band));
    (0..64 * band_count).map(|offset| bands[offset % band_count][offset / band_count]).collect()
}

fn open_image_file(bytes: &[u8]) -> Dataset {
    let directory = TestDirectory::new();
    directory.write("a/1", bytes);
    directory.open_dataset()
}

fn read_pictures(images: Vec<Picture>) -> Result<Dataset, DataError> {
    let labels = vec![0; images.len()];
    Pictures { name: "test".into(), classes: vec!["a".into()], images, labels }
        .read(&Sizing::Auto, &Reading::default())
}

fn create_gray_picture(values: impl IntoIterator<Item = f32>) -> Picture {
    let values = Vec::from_iter(values);
    let side = values.len().isqrt();
    Picture::from_f32_bands(Shape::new(side, side, 1), values, NominalRange::Unknown).unwrap()
}

#[track_caller]
fn assert_close(actual: &[u8], expected: &[u8], tolerance: u8) {
    let is_close = actual
        .iter()
        .zip(expected)
        .all(|(actual, &expected)| actual.abs_diff(expected) <= tolerance);
    assert!(actual.len() == expected.len() && is_close, "{actual:?}\n{expected:?}");
}

#[test]
fn tiff_keeps_every_band_and_page() {
    let planes = (0..5).flat_map(create_band).collect();
    for (band_count, bytes) in [
        (
            4,
            build_tiff(
                &[(BITS, &[8; 4]), (PHOTOMETRIC, &[2]), (SAMPLES, &[4]), (EXTRA_SAMPLES, &[0])],
                &[interleave_bands(4)],
            ),
        ),
        (
            13,
            build_tiff(
                &[
                    (BITS, &[8; 13]),
                    (PHOTOMETRIC, &[1]),
                    (SAMPLES, &[13]),
                    (EXTRA_SAMPLES, &[0; 12]),
                ],
                &[interleave_bands(13)],
            ),
        ),
        (
            5,
            build_tiff(
                &[(BITS, &[8]), (PHOTOMETRIC, &[1])],
                &Vec::from_iter((0..5).map(create_band)),
            ),
        ),
        (
            3,
            build_tiff(
                &[(BITS, &[8]), (PHOTOMETRIC, &[1])],
                &Vec::from_iter((0..3).map(create_band)),
            ),
        ),
    ] {
        assert_eq!(get_pixels(&open_image_file(&bytes).train, 0), interleave_bands(band_count));
    }
    // One strip cannot hold five planes.
    let truncated = build_tiff(
        &[(BITS, &[8; 5]), (PHOTOMETRIC, &[1]), (SAMPLES, &[5]), (PLANAR, &[2])],
        &[planes],
    );
    assert_contains(decode_image(&truncated, Shape::new(8, 8, 5)).unwrap_err(), "TIFF");
}

#[test]
fn only_a_declared_channel_is_alpha() {
    let values = Vec::from_iter((0..64).flat_map(|pixel| [40, if pixel < 32 { 255 } else { 0 }]));
    let build = |kind| {
        build_tiff(
            &[(BITS, &[8; 2]), (PHOTOMETRIC, &[1]), (SAMPLES, &[2]), (EXTRA_SAMPLES, &[kind])],
            std::slice::from_ref(&values),
        )
    };
    assert_eq!(get_pixels(&open_image_file(&build(2)).train, 0), [[40; 32], [255; 32]].concat());
    assert_eq!(get_pixels(&open_image_file(&build(0)).train, 0), values);

    let zero_fourth_band =
        Vec::from_iter(interleave_bands(3).chunks(3).flat_map(|rgb| [rgb, &[0]].concat()));
    let picture = Picture::from_u8_bands(Shape::new(8, 8, 4), zero_fourth_band.clone()).unwrap();
    assert_eq!(
        get_pixels(&read_pictures(vec![picture.clone()]).unwrap().train, 0),
        zero_fourth_band
    );
    let rgb_model = Preprocessing::new(Shape::new(8, 8, 3));
    assert_contains(
        rgb_model.apply(&[picture]).unwrap_err(),
        "has 4 bands, but the training images have 3",
    );
}

#[test]
fn rgb_model_reads_extra_bands_as_earlier_releases_did() {
    let rgb_model = Preprocessing::new(Shape::new(8, 8, 3));
    let transparent =
        Vec::from_iter((0..64).flat_map(|pixel| [9, 9, 9, if pixel == 0 { 255 } else { 0 }]));
    let pixels = rgb_model
        .apply(&[Picture::from_u8_bands(Shape::new(8, 8, 4), transparent).unwrap()])
        .unwrap();
    assert_eq!(pixels[..6], [9, 9, 9, 255, 255, 255]);
    let pages = build_tiff(&[(BITS, &[8]), (PHOTOMETRIC, &[1])], &[create_band(0), create_band(1)]);
    assert_eq!(decode_image(&pages, Shape::new(8, 8, 1)).unwrap(), create_band(0));
}

#[test]
fn every_sample_type_and_range_yields_the_8_bit_image() {
    type Encoding = (u16, u16, fn(u8) -> Vec<u8>);
    let encodings: [Encoding; 6] = [
        (16, 1, |level| (29_000 + u16::from(level)).to_le_bytes().into()),
        (16, 2, |level| (i16::from(level) * 8 - 1000).to_le_bytes().into()),
        (32, 1, |level| (u32::from(level) * 100_000).to_le_bytes().into()),
        (32, 3, |level| (f32::from(level) / 255.0).to_le_bytes().into()),
        (32, 3, |level| (f32::from(level) * 1e-6 - 1e-4).to_le_bytes().into()),
        (64, 3, |level| (f64::from(level) / 10.0 + 273.0).to_le_bytes().into()),
    ];
    for (bits, format, encode) in encodings {
        let page = create_band(0).into_iter().flat_map(encode).collect();
        let data = open_image_file(&build_tiff(
            &[(BITS, &[bits]), (PHOTOMETRIC, &[1]), (SAMPLE_FORMAT, &[format])],
            &[page],
        ));
        assert_eq!(get_pixels(&data.train, 0), create_band(0), "{bits} bits of format {format}");
    }
}

#[test]
fn each_band_has_its_own_limits() {
    let levels = interleave_bands(5).into_iter().enumerate();
    let values = levels
        .map(|(offset, level)| f32::from(level) * 10f32.powi(offset as i32 % 5) - 7.0)
        .collect();
    let picture =
        Picture::from_f32_bands(Shape::new(8, 8, 5), values, NominalRange::Unknown).unwrap();
    assert_eq!(get_pixels(&read_pictures(vec![picture]).unwrap().train, 0), interleave_bands(5));
}

#[test]
fn missing_data_does_not_flatten_the_other_values() {
    let create_values =
        || Vec::from_iter(create_band(0).into_iter().map(|level| f32::from(level) / 255.0));
    for marker in [-9999.0, f32::MIN, 65535.0, f32::NAN, f32::INFINITY] {
        for marked_count in [1, 40] {
            let mut marked = create_values();
            marked[..marked_count].fill(marker);
            let data = read_pictures(vec![
                create_gray_picture(create_values()),
                create_gray_picture(marked),
            ])
            .unwrap();
            assert_close(get_pixels(&data.train, 0), &create_band(0), 8);
            assert_eq!(
                get_pixels(&data.train, 1)[marked_count..],
                get_pixels(&data.train, 0)[marked_count..]
            );
        }
    }
}

#[test]
fn weak_signal_on_a_strong_gradient_gets_a_detail_channel() {
    let create_picture = |amplitude: f32| {
        create_gray_picture(
            (0..1024)
                .map(|pixel| (pixel % 32) as f32 * 2000.0 + amplitude * (pixel / 32 % 2) as f32),
        )
    };
    let data = read_pictures(vec![create_picture(20.0), create_picture(-20.0)]).unwrap();
    assert_eq!(data.preprocessing.shape.channels, 2);
    let [first, second] =
        [0, 1].map(|index| &get_pixels(&data.train, index)[2 * (16 * 32 + 16)..][..2]);
    assert!(
        first[0].abs_diff(second[0]) <= 1 && first[1].abs_diff(second[1]) > 30,
        "{first:?} {second:?}"
    );
}

#[test]
fn values_in_other_units_are_rejected_and_not_clipped() {
    let create_picture = |offset: f32, scale: f32| {
        create_gray_picture(
            create_band(0).into_iter().map(|level| offset + scale * f32::from(level)),
        )
    };
    let preprocessing = read_pictures(vec![create_picture(290.0, 0.1)]).unwrap().preprocessing;
    assert!(preprocessing.apply(&[create_picture(293.0, 0.1)]).is_ok());
    for picture in [create_picture(17.0, 0.1), create_picture(290.0, 10.0)] {
        assert_contains(
            preprocessing.apply(&[picture]).unwrap_err(),
            "those of the training images from 290 to 315.5",
        );
    }
    let eight_bit = Picture::from_u8(Shape::new(8, 8, 1), create_band(0)).unwrap();
    assert_contains(preprocessing.apply(&[eight_bit]).unwrap_err(), "has 8 bits");
}

#[test]
fn dicom_applies_the_rescale_the_window_and_the_inversion() {
    let encode = |convert: fn(u16) -> u16| {
        Vec::from_iter(create_band(0).into_iter().map(|level| convert(level.into())))
    };
    let window = [(0x1050, "128"), (0x1051, "256"), (0x1052, "-1000"), (0x1053, "0.5")];
    for bytes in [
        build_dicom("MONOCHROME2", &[], &encode(|level| level * 16 + level / 16)),
        build_dicom("MONOCHROME1", &[], &encode(|level| 4095 - level * 16 - level / 16)),
        build_dicom("MONOCHROME2", &window, &encode(|level| 2000 + 2 * level)),
    ] {
        assert_close(&decode_image(&bytes, Shape::new(8, 8, 1)).unwrap(), &create_band(0), 0);
        assert_close(get_pixels(&open_image_file(&bytes).train, 0), &create_band(0), 0);
    }
    let truncated = build_dicom("MONOCHROME2", &[], &[0; 10]);
    assert!(decode_image(&truncated, Shape::new(8, 8, 1)).is_err());
}

#[test]
fn heic_is_decoded() {
    let pixels = interleave_bands(3);
    let image = heic_rs::Image {
        data: pixels.clone(),
        width: 8,
        height: 8,
        layout: heic_rs::PixelLayout::Rgb8,
    };
    let bytes = heic_rs::encode(&image, &heic_rs::EncodeOptions::lossless()).unwrap();
    assert_eq!(get_pixels(&open_image_file(&bytes).train, 0), pixels);
}

#[test]
fn headers_over_a_limit_are_refused() {
    let dicom = build_dicom("MONOCHROME2", &[], &[0; 64]);
    // A meta element and the pixel data each declare nearly 4 GiB.
    for offset in [find_offset(&dicom, b"UI"), find_offset(&dicom, b"OW")] {
        let mut bytes = dicom.clone();
        bytes[offset..][..8].copy_from_slice(b"OW\0\0\0\0\0\xF0");
        assert_contains(decode_image(&bytes, Shape::new(8, 8, 1)).unwrap_err(), "is truncated");
    }
    let bytes = build_tiff(&[(BITS, &[8]), (PHOTOMETRIC, &[1]), (SAMPLES, &[300])], &[vec![0; 64]]);
    assert_contains(decode_image(&bytes, Shape::new(8, 8, 1)).unwrap_err(), "limit of 256 bands");
}
