//! Channel concatenation and its gradient.
//!
//! Copies move whole blocks, starting at any channel offset. The excess lanes either fall in
//! padding or are overwritten by the next copy.

use fearless_simd::dispatch;

use crate::activations::{Destination, PixelSource, Reader, Strips};
use crate::block::{LANES, count_blocks};
use crate::isa::IsaToken;
use crate::parallel::ParallelContext;

pub fn forward(
    context: &mut ParallelContext,
    image_count: usize,
    inputs: &[Reader],
    destination: &mut Destination,
) {
    let isa = context.isa;
    let shape = destination.shape();
    let pixel_len = count_blocks(shape.channels);
    destination.write_strips(
        context,
        Strips { image_count, height: 1 },
        |scratch, rows, writer| {
            // Each pixel of `padded` has an extra block, so no copy overruns into the next pixel.
            let [row_buffer, padded] =
                scratch.reserve_slices([pixel_len, pixel_len + 1].map(|len| shape.width * len));
            for row in rows {
                let mut channel_offset = 0;
                for input in inputs {
                    let input_len = input.blocks_per_pixel();
                    let input_row = &mut row_buffer[..shape.width * input_len];
                    input.read_pixels(row * shape.width, input_row);
                    let dst = (&mut padded.as_flattened_mut()[channel_offset..], pixel_len + 1);
                    copy_strided(isa, (input_row.as_flattened(), input_len), dst, input_len);
                    channel_offset += input.shape.channels;
                }
                let src = (padded.as_flattened(), pixel_len + 1);
                copy_strided(isa, src, (row_buffer.as_flattened_mut(), pixel_len), pixel_len);
                writer.write_pixels(row * shape.width, row_buffer);
            }
        },
    );
}

/// Writes the channels of `gradient` that start at `channel_offset` to `input_gradient`.
pub fn backward(
    context: &mut ParallelContext,
    image_count: usize,
    gradient: &Reader,
    channel_offset: usize,
    input_gradient: &mut Destination,
) {
    let isa = context.isa;
    let shape = input_gradient.shape();
    let pixel_len = count_blocks(shape.channels);
    let dy_len = shape.width * gradient.blocks_per_pixel();
    let strips = Strips { image_count, height: 1 };
    input_gradient.write_strips(context, strips, |scratch, rows, writer| {
        let [dy, dx] = scratch.reserve_slices([dy_len + 1, shape.width * pixel_len]);
        for row in rows {
            gradient.read_pixels(row * shape.width, &mut dy[..dy_len]);
            let src = (&dy.as_flattened()[channel_offset..], gradient.blocks_per_pixel());
            copy_strided(isa, src, (dx.as_flattened_mut(), pixel_len), pixel_len);
            writer.write_pixels(row * shape.width, dx);
        }
    });
}

/// Copies `block_count` blocks of each pixel. The strides are the distances between pixels.
fn copy_strided(
    isa: IsaToken,
    (src, src_stride): (&[f32], usize),
    (dst, dst_stride): (&mut [f32], usize),
    block_count: usize,
) {
    let (src, dst) = (src.as_chunks::<LANES>().0, dst.as_chunks_mut::<LANES>().0);
    let pixel_count = src.len().div_ceil(src_stride).min(dst.len().div_ceil(dst_stride));
    dispatch!(isa.level(), _ => for block in 0..block_count {
        for pixel in 0..pixel_count {
            dst[pixel * dst_stride + block] = src[pixel * src_stride + block];
        }
    });
}
