//! One module per subcommand: its flags, its library calls and its output.

pub mod check;
pub mod devices;
pub mod eval;
pub mod export;
pub mod predict;
pub mod recipe;
pub mod show;
pub mod train;
pub mod update;
