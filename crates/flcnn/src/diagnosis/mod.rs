//! Examines a trained model together with its data: which labels are probably wrong, and what the
//! training images look like to the network.

mod label_issues;
mod novelty;

pub use label_issues::{LabelIssue, rank_label_issues};
pub use novelty::{NoveltySample, assign_block_folds, choose_sample_size};
