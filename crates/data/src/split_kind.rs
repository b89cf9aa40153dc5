//! The three kinds of split, and the words that name them in paths, arrays and tables.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Identifies one of the splits of a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SplitKind {
    /// The training split.
    Train,
    /// The validation split, for model selection.
    Val,
    /// The test split, for the final evaluation.
    Test,
}

impl SplitKind {
    /// All kinds, in the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    /// Returns the split that `word` names, ignoring case.
    pub(crate) fn from_word(word: &str) -> Option<Self> {
        match word.to_lowercase().as_str() {
            "train" | "training" | "trainval" => Some(Self::Train),
            "val" | "valid" | "validation" | "dev" => Some(Self::Val),
            "test" | "testing" | "eval" | "evaluation" => Some(Self::Test),
            _ => None,
        }
    }

    /// Returns the split that the words of `name` refer to, as in `x_test` or `trainLabels.csv`.
    /// Returns `None` if they refer to none, or to several.
    pub(crate) fn find_in_name(name: &str) -> Option<Self> {
        let mut words = vec![String::new()];
        let mut previous = ' ';
        for letter in name.chars() {
            if !letter.is_alphabetic() || (letter.is_uppercase() && previous.is_lowercase()) {
                words.push(String::new());
            }
            words.last_mut()?.extend(Some(letter).filter(|letter| letter.is_alphabetic()));
            previous = letter;
        }
        let parse_word = |word: &str| {
            let suffixes = ["", "set", "data", "images", "list", "labels", "files"];
            suffixes.iter().find_map(|suffix| Self::from_word(word.strip_suffix(suffix)?))
        };
        words.retain(|word| parse_word(word).is_some());
        // Beside another split, `eval` is part of a title, as in `SemEval_train`.
        let is_eval = |word: &String| word.to_lowercase().starts_with("eval");
        if !words.iter().all(is_eval) {
            words.retain(|word| !is_eval(word));
        }
        let mut kinds = words.iter().filter_map(|word| parse_word(word));
        kinds.next().filter(|&first| kinds.all(|other| other == first))
    }
}

impl fmt::Display for SplitKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["train", "val", "test"][*self as usize])
    }
}
