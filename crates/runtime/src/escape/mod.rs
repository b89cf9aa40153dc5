//! Escaping of user-supplied names for terminals, CSV files and UTF-8 text.

mod byte_names;
mod control_characters;

pub use byte_names::*;
pub use control_characters::*;
