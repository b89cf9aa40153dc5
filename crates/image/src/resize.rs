//! Resizes images with an antialiased bilinear filter, and applies their orientation.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use flcnn_compute::Shape;
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage};

use crate::raster::interleave_planes;

/// Resizes HWC `pixels` of `shape` to the height and the width `size`.
pub fn resize_bytes(pixels: Vec<u8>, shape: Shape, size: [usize; 2]) -> Vec<u8> {
    let input_size = [shape.height, shape.width];
    match shape.channels {
        _ if input_size == size => pixels,
        1 => stretch::<U8, _>(&pixels, input_size, size),
        3 => stretch::<U8x3, _>(&pixels, input_size, size),
        count => map_planes(&pixels, count, |plane| stretch::<U8, _>(&plane, input_size, size)),
    }
}

/// Resizes one channel from `input_size` to `size`.
pub fn resize_plane(plane: Vec<f32>, input_size: [usize; 2], size: [usize; 2]) -> Vec<f32> {
    if input_size == size { plane } else { stretch::<F32, _>(&plane, input_size, size) }
}

/// Applies `orientation` to HWC `pixels` of `shape`.
pub fn orient_bytes(pixels: Vec<u8>, shape: Shape, orientation: Orientation) -> Vec<u8> {
    if orientation == Orientation::NoTransforms {
        return pixels;
    }
    map_planes(&pixels, shape.channels, |plane| {
        let plane = GrayImage::from_raw(shape.width as u32, shape.height as u32, plane);
        let mut image = DynamicImage::from(plane.expect("`pixels` has the shape `shape`"));
        image.apply_orientation(orientation);
        image.into_bytes()
    })
}

fn map_planes(pixels: &[u8], channel_count: usize, map: impl Fn(Vec<u8>) -> Vec<u8>) -> Vec<u8> {
    let extract = |channel| pixels[channel..].iter().step_by(channel_count).copied().collect();
    interleave_planes(&Vec::from_iter((0..channel_count).map(extract).map(map)))
}

/// Uses the typed resizer, because the untyped one would compile its kernels for every pixel type.
fn stretch<P: PixelTrait, T: bytemuck::Pod>(
    values: &[T],
    [input_height, input_width]: [usize; 2],
    [height, width]: [usize; 2],
) -> Vec<T> {
    let mut resized = vec![T::zeroed(); height * width * size_of::<P>() / size_of::<T>()];
    let input_bytes = bytemuck::cast_slice(values);
    let source =
        TypedImageRef::<P>::from_buffer(input_width as u32, input_height as u32, input_bytes)
            .expect("`values` has the input size");
    let output_bytes = bytemuck::cast_slice_mut(&mut resized);
    let mut destination = TypedImage::<P>::from_buffer(width as u32, height as u32, output_bytes)
        .expect("`resized` has the output size");
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
    Resizer::new().resize_typed(&source, &mut destination, &options).expect("no crop box is set");
    resized
}
