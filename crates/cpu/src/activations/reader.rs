//! The prologue of every operation. It converts stored activations to f32 and applies batch norm
//! and the nonlinearity, or backpropagates a stored gradient through its batch norm.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;
use flcnn_compute::{Activation, FusedInput, Gradient, HostBuffers, PersistentBuffer, Shape};

use super::arena::ArenaView;
use super::nonlinearity::{apply_activation, specialize};
use crate::block::{BlockFormat, BlockSlice, ChannelBlock, LANES, ZERO_BLOCK, count_blocks};
use crate::isa::IsaToken;
use crate::simd::prefetch_ahead;

/// A batch of feature maps that can be read row by row.
pub trait PixelSource {
    fn shape(&self) -> Shape;

    fn blocks_per_pixel(&self) -> usize;

    /// Fills `out` with whole pixels, starting at `first_pixel`, indexed across the batch.
    fn read_pixels(&self, first_pixel: usize, out: &mut [ChannelBlock]);

    /// Fills `out` with `row` of `image`, starting at column `left`. Pixels outside the image are
    /// zero.
    fn read_padded_row(&self, image: usize, row: isize, left: isize, out: &mut [ChannelBlock]) {
        let Shape { height, width, .. } = self.shape();
        let padding = (-left).max(0) as usize;
        let first_column = left.max(0) as usize;
        if !(0..height as isize).contains(&row) || first_column >= width {
            return out.fill(ZERO_BLOCK);
        }
        let pixel_len = self.blocks_per_pixel();
        let (left_padding, out) = out.split_at_mut(out.len().min(padding * pixel_len));
        let valid_len = out.len().min((width - first_column) * pixel_len);
        let (valid, right_padding) = out.split_at_mut(valid_len);
        left_padding.fill(ZERO_BLOCK);
        self.read_pixels((image * height + row as usize) * width + first_column, valid);
        right_padding.fill(ZERO_BLOCK);
    }
}

/// Reads `activation(blocks · scale + norm_input · norm_input_scale + shift)`.
pub struct Reader<'a> {
    pub shape: Shape,
    pub(super) blocks: BlockSlice<'a>,
    /// The forward input of the batch norm through which a gradient is backpropagated.
    norm_input: Option<BlockSlice<'a>>,
    /// One element per block of a pixel.
    pub(super) coefficients: Vec<AffineBlock>,
    pub(super) activation: Option<Activation>,
    pub(super) isa: IsaToken,
}

/// The affine coefficients of one block of channels.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct AffineBlock {
    pub scale: ChannelBlock,
    pub shift: ChannelBlock,
    norm_input_scale: ChannelBlock,
}

impl AffineBlock {
    /// Returns the scale and shift of `input`, one element per block of a pixel.
    pub fn from_input(input: &FusedInput, buffers: &HostBuffers) -> Vec<Self> {
        let identity =
            Self { scale: [1.0; LANES], shift: ZERO_BLOCK, norm_input_scale: ZERO_BLOCK };
        let mut coefficients = vec![identity; count_blocks(input.buffer.shape.channels)];
        let get_values = |id: Option<PersistentBuffer>| id.map_or(&[][..], |id| &buffers[id]);
        set_field(&mut coefficients, get_values(input.scale), |affine| &mut affine.scale);
        set_field(&mut coefficients, get_values(input.shift), |affine| &mut affine.shift);
        coefficients
    }
}

impl<'a> Reader<'a> {
    pub fn for_input(
        input: &FusedInput,
        view: ArenaView<'a>,
        buffers: &HostBuffers,
        isa: IsaToken,
    ) -> Self {
        let FusedInput { buffer, activation, .. } = *input;
        let coefficients = AffineBlock::from_input(input, buffers);
        let blocks = view.get_blocks(buffer);
        Self { shape: buffer.shape, blocks, norm_input: None, coefficients, activation, isa }
    }

    pub fn for_gradient(
        gradient: &Gradient,
        view: ArenaView<'a>,
        buffers: &HostBuffers,
        isa: IsaToken,
    ) -> Self {
        let mut reader = Self::for_input(&gradient.buffer.into(), view, buffers, isa);
        if let Some((norm_input, coefficients)) = gradient.norm {
            let len = reader.shape.channels;
            let [a, b, c] = [0, 1, 2].map(|index| &buffers[coefficients][index * len..][..len]);
            set_field(&mut reader.coefficients, a, |affine| &mut affine.scale);
            set_field(&mut reader.coefficients, b, |affine| &mut affine.norm_input_scale);
            set_field(&mut reader.coefficients, c, |affine| &mut affine.shift);
            reader.norm_input = Some(view.get_blocks(norm_input));
        }
        reader
    }

    #[inline(always)]
    fn read_blocks<S: Simd, B: BlockFormat>(
        &self,
        simd: S,
        blocks: &[B],
        start: usize,
        out: &mut [ChannelBlock],
    ) {
        let blocks = &blocks[start..][..out.len()];
        match self.norm_input {
            Some(norm_input) => {
                let norm_input = &B::downcast(norm_input)[start..][..out.len()];
                self.apply_prologue(simd, blocks, Some(norm_input), None, out);
            }
            None => specialize!(self.activation, activation => {
                self.apply_prologue(simd, blocks, None, activation, out)
            }),
        }
    }

    /// Uses one flat loop, so that memory is read sequentially for any channel count.
    #[inline(always)]
    fn apply_prologue<S: Simd, B: BlockFormat>(
        &self,
        simd: S,
        blocks: &[B],
        norm_input: Option<&[B]>,
        activation: Option<Activation>,
        out: &mut [ChannelBlock],
    ) {
        for (i, affine) in (0..out.len()).zip(self.coefficients.iter().cycle()) {
            prefetch_ahead(&blocks[i]);
            let mut z =
                blocks[i].load(simd).mul_add(affine.scale.load(simd), affine.shift.load(simd));
            if let Some(norm_input) = norm_input {
                prefetch_ahead(&norm_input[i]);
                z = norm_input[i].load(simd).mul_add(affine.norm_input_scale.load(simd), z);
            }
            out[i].store(apply_activation(activation, z));
        }
    }
}

impl PixelSource for Reader<'_> {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn blocks_per_pixel(&self) -> usize {
        self.coefficients.len()
    }

    fn read_pixels(&self, first_pixel: usize, out: &mut [ChannelBlock]) {
        let start = first_pixel * self.blocks_per_pixel();
        dispatch!(self.isa.level(), simd => match self.blocks {
            BlockSlice::F32(blocks) => self.read_blocks(simd, blocks, start, out),
            BlockSlice::Bf16(blocks) => self.read_blocks(simd, blocks, start, out),
        });
    }
}

/// Copies the per-channel `values` into one `field` of `coefficients`.
fn set_field(
    coefficients: &mut [AffineBlock],
    values: &[f32],
    field: fn(&mut AffineBlock) -> &mut ChannelBlock,
) {
    for (affine, values) in coefficients.iter_mut().zip(values.chunks(LANES)) {
        field(affine)[..values.len()].copy_from_slice(values);
    }
}
