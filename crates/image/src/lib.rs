//! Converts one image, in a file or in memory, to a network's input. Training and prediction use
//! this code. The crate also defines the fingerprints that identify a model's training images.

mod auto_preprocessing;
mod auto_scaling;
mod band_scaling;
mod codecs;
mod color;
mod concentration;
mod decode;
mod error;
mod orientation;
mod panic_guard;
mod picture;
mod preprocessing;
mod raster;
mod rendering;
mod resize;
mod sizing;
mod statistics;
mod thumbnail;
mod training_set;

pub use auto_preprocessing::{DECODE_SAMPLE_COUNT, infer_preprocessing, refine_preprocessing};
pub use band_scaling::{BandScaling, DETAIL_WINDOW_SIZE};
pub use codecs::{MAX_PIXELS, SIGNATURE_LENGTH, has_image_signature};
pub use color::{compute_rgb_weights, convert_to_rgb};
pub use concentration::ValueConcentration;
pub use decode::{DecodeError, ImageHeader, ImageSource};
pub use error::{DataError, DecodingRefusal, TRUNCATED_MESSAGE};
pub use panic_guard::{catch_decoder_panic, silence_decoder_panics};
pub use picture::Picture;
pub use preprocessing::{MAX_SIDE, Preprocessing, Resize, validate_pictures};
pub use raster::{MAX_BANDS, NominalRange, Raster};
pub use rendering::{Heatmap, Rendering};
pub use resize::resize_plane;
pub use sizing::{SIZE_SAMPLE_COUNT, Sizing, compute_auto_size, compute_median_size};
pub use statistics::{Background, ImageStatistics};
pub use thumbnail::Thumbnail;
pub use training_set::{TrainingImage, TrainingSet, Usage};
