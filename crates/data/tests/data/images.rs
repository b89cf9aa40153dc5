//! Image formats, and the conversion of their pixels.

use ImageFormat::{Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP};

use super::*;

/// Returns `jpeg` with an EXIF segment that contains `orientation`. The segment also contains an
/// end-of-image marker, as an embedded thumbnail would.
fn insert_orientation(jpeg: &[u8], orientation: u8) -> Vec<u8> {
    let header = b"\xFF\xD8\xFF\xE1\0\x24Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0";
    [header, &[orientation, 0, 0, 0, 0, 0, 0, 0xFF, 0xD9][..], &jpeg[2..]].concat()
}

#[test]
fn format_is_detected_from_the_content() {
    for format in [Png, WebP, Bmp, Tiff, Pnm] {
        let pixels =
            decode_image(&encode_image(create_pattern_image(), format), Shape::new(30, 40, 3));
        assert_eq!(pixels.unwrap(), create_pattern_image().into_raw(), "{format:?}");
    }
    let gif = encode_image(RgbaImage::from_pixel(4, 4, Rgba([9, 8, 7, 255])), Gif);
    assert_eq!(decode_image(&gif, Shape::new(1, 1, 3)).unwrap(), [9, 8, 7]);
}

#[test]
fn every_exif_orientation_is_applied() {
    // The brightness of each quadrant is 80 times its row-major index.
    let image = GrayImage::from_fn(32, 16, |x, y| Luma([(x / 16 + y / 8 * 2) as u8 * 80]));
    let jpeg = encode_image(image, Jpeg);
    let quadrant_orders = ["0123", "1032", "3210", "2301", "0213", "2031", "3120", "1302"];
    for (orientation, expected_order) in (1..).zip(quadrant_orders) {
        let directory = TestDirectory::new();
        directory.write("a/1.jpg", insert_orientation(&jpeg, orientation));
        let data = directory.open_dataset();
        let width = if orientation <= 4 { 32 } else { 16 };
        assert_eq!(data.train.shape(), Shape::new(512 / width, width, 1));
        let corners =
            [0, width - 1, 512 - width, 511].map(|index| get_pixels(&data.train, 0)[index]);
        assert_eq!(corners.map(|value| ((value + 8) / 80).to_string()).concat(), expected_order);
    }
}

#[test]
fn alpha_bit_depth_and_channels_are_converted() {
    let translucent = RgbaImage::from_fn(3, 1, |x, _| Rgba([0, 0, 0, [0, 128, 255][x as usize]]));
    let sixteen_bit = image::ImageBuffer::from_pixel(1, 1, Luma([100u16 * 257]));
    for (bytes, shape, expected) in [
        (encode_image(translucent, Png), Shape::new(1, 3, 1), &[255, 127, 0][..]),
        (encode_image(sixteen_bit, Png), Shape::new(1, 1, 3), &[100; 3]),
        (build_png(1, 1, [255, 0, 0]), Shape::new(1, 1, 1), &[76]),
        (b"P1 2 1 1 0".to_vec(), Shape::new(1, 2, 1), &[0, 255]),
    ] {
        assert_eq!(decode_image(&bytes, shape).unwrap(), expected);
    }
}

#[test]
fn cmyk_jpeg_is_converted_to_rgb() {
    // 100% magenta, 100% yellow and 20% black, stored inverted as in Adobe's files.
    let hex = "\
        ffd8ffee000e41646f626500640000000000ffdb00430001010101010101010101010101010101010101\
        010101010101010101010101010101010101010101010101010101010101010101010101010101010101\
        010101ffc000140800080008044311004d11005911004b1100ffc4001500010100000000000000000000\
        000000000a0bffc40014100100000000000000000000000000000000ffda000e0443004d0059004b0000\
        3f007f09ff00a7fe4c0fffd9";
    let parse_byte = |offset| u8::from_str_radix(&hex[offset..offset + 2], 16).unwrap();
    let jpeg = Vec::from_iter((0..hex.len()).step_by(2).map(parse_byte));
    assert_eq!(decode_image(&jpeg, Shape::new(1, 1, 3)).unwrap(), [204, 0, 0]);
}

#[test]
fn downscaling_is_antialiased() {
    let stripes = GrayImage::from_fn(90, 9, |x, _| Luma([if x % 3 == 0 { 240 } else { 0 }]));
    let pixels = decode_image(&encode_image(stripes, Png), Shape::new(1, 10, 1)).unwrap();
    assert_eq!(pixels[1..9], [80; 8]);
}

#[test]
fn truncated_image_is_rejected() {
    let shape = Shape::new(8, 8, 3);
    let jpeg = insert_orientation(&encode_image(create_pattern_image(), Jpeg), 1);
    assert_eq!(decode_image(&[&jpeg[..], b"trailer"].concat(), shape), decode_image(&jpeg, shape));
    let error = decode_image(&jpeg[..jpeg.len() - 50], shape).unwrap_err();
    assert_contains(error, "x.jpg: the file is truncated");
    for format in [Jpeg, Png, WebP, Bmp, Gif, Tiff, Pnm] {
        let bytes = encode_image(create_pattern_image(), format);
        for percent in (0..100).step_by(10) {
            let truncated = &bytes[..bytes.len() * percent / 100];
            assert!(decode_image(truncated, shape).is_err(), "{format:?} truncated to {percent}%");
        }
    }
}

#[test]
fn header_over_the_pixel_limit_is_rejected() {
    let error = decode_image(b"P5 60000 60000 255 x", Shape::new(8, 8, 1)).unwrap_err();
    assert_contains(error, "limit of 256 megapixels");
}

#[test]
fn unreadable_files_are_skipped_unless_they_are_most_of_a_class() {
    let directory = TestDirectory::with_images("a/1.png a/2.png b/1.png");
    directory.write("a/3.jpg", "");
    directory.write("a/4.JXL", b"\0\0\0\x0cJXL \r\n\x87\n");
    assert_eq!(
        list_skipped_files(&directory.open_dataset()),
        ["a/3.jpg: the file is empty", "a/4.JXL: JPEG XL is not supported; convert it to PNG"]
    );
    directory.write("a/5.jpg", "<html>");
    directory.assert_open_fails(
        "3 of the 5 train images of class \"a\" cannot be read, such as a/3.jpg: the file is empty",
    );
}

#[test]
fn auto_size_is_the_clamped_median_size() {
    let infer_shape = |sizes: &[(u32, u32)]| {
        let directory = TestDirectory::new();
        for (index, &(height, width)) in sizes.iter().enumerate() {
            directory.write(format!("a/{index}.png"), build_png(height, width, [1, 2, 3]));
        }
        directory.open_dataset().preprocessing.shape
    };
    assert_eq!(infer_shape(&[(10, 10), (20, 30), (500, 500)]), Shape::new(20, 30, 3));
    assert_eq!(infer_shape(&[(300, 400)]), Shape::new(48, 64, 3));
    assert_eq!(infer_shape(&[(2, 900)]), Shape::new(8, 64, 3));
}

#[test]
fn training_and_prediction_produce_the_same_pixels() {
    let directory = TestDirectory::new();
    let gray_image = DynamicImage::from(create_pattern_image()).into_luma8();
    let train_path = directory.write("train/a/1.png", encode_image(gray_image, Png));
    let test_path = directory.write("test/a/1.png", encode_image(create_pattern_image(), Png));
    for channel_count in [1, 3] {
        let sizing = Sizing::Size { height: 9, width: 11 };
        let data = open_with_sizing(directory.root(), sizing).unwrap();
        assert_eq!(data.preprocessing.shape, Shape::new(9, 11, channel_count));
        assert_eq!(get_pixels(&data.train, 0), data.preprocessing.read(&train_path).unwrap());
        assert_eq!(get_pixels(&data.test, 0), data.preprocessing.read(&test_path).unwrap());
        // A colour training image gives the second iteration three channels.
        directory.write("train/a/2.png", encode_image(create_pattern_image(), Png));
    }
}

#[test]
fn transparent_background_contrasts_with_the_foreground() {
    for (foreground, background) in [(0, 255), (255, 0)] {
        let directory = TestDirectory::new();
        let image = RgbaImage::from_fn(8, 8, |x, _| {
            Rgba([foreground, foreground, foreground, if x < 2 { 255 } else { 0 }])
        });
        let path = directory.write("a/1.png", encode_image(image, Png));
        directory.write("b/1.png", build_gray_png(90));
        let data = directory.open_dataset();
        let pixels = get_pixels(&data.train, 0);
        assert_eq!(pixels[..4], [foreground, foreground, background, background]);
        assert_eq!(data.preprocessing.read(&path).unwrap(), pixels);
    }
}

#[test]
fn high_bit_depth_images_are_scaled_to_8_bits_without_clipping() {
    // The 8-bit values rise from 0 to `max_value`, and 255 is stored as `white_level`.
    let build_ramp = |max_value: u32, white_level: u32| {
        let compute_pixel =
            |x: u32, y: u32| Luma([((x + 16 * y).min(max_value) * white_level / 255) as u16]);
        encode_image(image::ImageBuffer::from_fn(16, 16, compute_pixel), Png)
    };
    for bit_depth in [10, 12, 16] {
        let directory = TestDirectory::new();
        let white_level = (1 << bit_depth) - 1;
        // The only bright image is not in the sample that gives the initial estimate of the depth.
        for index in 0..9 {
            let max_value = if index == 1 { 255 } else { 9 };
            directory.write(format!("train/a/{index}.png"), build_ramp(max_value, white_level));
        }
        let dark_path = directory.write("val/a/1.png", build_ramp(20, white_level));
        let bright_path = directory.write("val/a/2.png", build_ramp(255, 65535));
        let data = directory.open_dataset();
        assert_eq!(data.preprocessing.bits, bit_depth);
        assert_eq!(get_pixels(&data.train, 1), Vec::from_iter(0..=255u8));
        assert_eq!(data.preprocessing.read(&dark_path).unwrap()[255], 20);
        if bit_depth < 16 {
            assert_contains(
                &list_skipped_files(&data)[0],
                "val/a/2.png: maximum pixel value 65535",
            );
            let error = data.preprocessing.read(&bright_path).unwrap_err();
            assert_contains(error, "maximum pixel value 65535");
        }
    }
}

#[test]
fn one_color_image_among_grayscale_images_selects_three_channels() {
    let gray_png = encode_image(GrayImage::from_pixel(8, 8, Luma([7])), Png);
    let color_png = build_png(8, 8, [1, 2, 3]);
    for color_index in 0..6 {
        let directory = TestDirectory::new();
        for index in 0..6 {
            let png = if index == color_index { &color_png } else { &gray_png };
            directory.write(format!("a/{index}.png"), png);
        }
        let data = directory.open_dataset();
        assert_eq!(get_pixels(&data.train, color_index)[..3], [1, 2, 3]);
        assert_eq!(get_pixels(&data.train, (color_index + 1) % 6)[..3], [7; 3]);
    }
}

#[test]
fn image_with_extreme_aspect_ratio_is_not_cropped() {
    let image =
        GrayImage::from_fn(4000, 3, |x, _| Luma([if (200..3800).contains(&x) { 0 } else { 250 }]));
    let pixels = decode_image(&encode_image(image, Png), Shape::new(8, 8, 1)).unwrap();
    assert!(pixels.chunks(8).all(|row| row[0] > 50 && row[7] > 50 && row[3] == 0), "{pixels:?}");
}

#[test]
fn palette_indices_are_converted_to_colors() {
    let gif = encode_image(RgbaImage::from_pixel(1, 1, Rgba([7, 8, 9, 255])), Gif);
    // The TIFF has two pixels at offset 8, the colour map at 10, and the image file directory at 1546.
    let color_map =
        (0..768u16).flat_map(|index| ((index % 256 + index / 256).min(255) * 257).to_le_bytes());
    let entries: [(u16, u32, u32); 9] = [
        (256, 1, 2),
        (257, 1, 1),
        (258, 1, 8),
        (259, 1, 1),
        (262, 1, 3),
        (273, 1, 8),
        (278, 1, 1),
        (279, 1, 2),
        (320, 768, 10),
    ];
    let entries = entries.map(|(tag, count, value)| {
        [&tag.to_le_bytes()[..], &[3, 0], &count.to_le_bytes(), &value.to_le_bytes()].concat()
    });
    let tiff = [
        b"II*\0\x0A\x06\0\0\x07\x07",
        &Vec::from_iter(color_map)[..],
        &[9, 0],
        &entries.concat(),
        &[0; 4],
    ]
    .concat();
    for bytes in [gif, tiff] {
        assert_eq!(decode_image(&bytes, Shape::new(1, 1, 3)).unwrap(), [7, 8, 9]);
    }
}
