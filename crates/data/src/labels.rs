//! The encodings of labels, and the normalization of class names.

use unicode_normalization::UnicodeNormalization;

/// How a dataset stores its labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LabelEncoding {
    /// As text, such as directory names. The order of the classes carries no meaning.
    Names,
    /// As indices into a stored list of class names, so the index of a class is part of the data.
    Indices,
    /// As integers without names. Each class is named by its integer.
    Integers,
}

/// Returns a key that is equal for names that differ only in letter case, Unicode form, separators
/// or leading zeros.
pub fn normalize_class_name(name: &str) -> String {
    let name = String::from_iter(name.trim().trim_end_matches('.').nfkc()).to_lowercase();
    match name.parse::<f64>() {
        Ok(number) if number.abs() < 1e15 => number.to_string(),
        _ => {
            let words = name.split([' ', '_', '-']).filter(|word| !word.is_empty());
            // A leading or trailing sign is part of the name, as in the blood group `a-`.
            let signs = [name.starts_with('-'), name.ends_with('-')];
            format!("{}{signs:?}", String::from_iter(words))
        }
    }
}
