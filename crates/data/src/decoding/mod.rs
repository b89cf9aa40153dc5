//! Decodes the images of a source into a cache entry, or finds an up-to-date entry for it.

mod decoder;
mod index;
mod initial_guess;
mod job;
mod key;
mod lookup;
mod pixel_files;
mod refusal;

pub use decoder::find_max_decode_bytes;
pub use index::{EntryIndex, ImageRecord, select_training_or_all};
pub use lookup::load_or_decode;
