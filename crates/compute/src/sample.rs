//! The inputs that change between two runs of a program: the samples and the optimizer step.

/// One image of a batch, with its label and its random augmentation parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    /// The index of the image in the pixels passed to [`set_images`](crate::Runner::set_images).
    pub image_index: u32,
    /// The class index.
    pub label: u32,
    /// The translation in pixels, down and right.
    pub shift: [i32; 2],
    /// Whether the image is flipped horizontally, after the shift.
    pub flip: bool,
    /// The half-open row range and column range that are set to
    /// [`CUTOUT_VALUE`](crate::formulas::CUTOUT_VALUE).
    pub cutout: [[u16; 2]; 2],
    /// The seed of the sample's dropout masks.
    pub dropout_seed: u32,
}

/// The state of the learning rate schedule for one run of a program.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The number of optimizer updates, including the current one.
    pub update_count: u32,
    /// The multiplier of every learning rate.
    pub learning_rate_factor: f32,
}

impl Step {
    /// The first step, at the full learning rate. Programs without updates also use this value.
    pub const FIRST: Self = Self { update_count: 1, learning_rate_factor: 1.0 };
}
