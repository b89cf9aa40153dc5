//! Maps the classes of an update's dataset to the classes of the model, and adds the new ones.

use std::collections::HashMap;

use flcnn_data::{Dataset, MAX_CLASSES, Split};
use flcnn_model::Model;
use flcnn_runtime::{Error, Result, Setting};

use crate::metrics::{ClassMatch, ClassMatches, match_classes};

pub fn create_dataset_error(data: &Dataset, reason: &str) -> Error {
    Error::InvalidInput(format!("{}: {reason}", data.name))
}

/// Matches the classes of `data` to the classes of `model`. Fails if a class could be either known or
/// new, or if the images have another shape.
pub fn match_classes_unambiguously<'a>(
    model: &Model,
    data: &'a Dataset,
) -> Result<Vec<ClassMatch<'a>>> {
    let [shape, expected_shape] = [data.train.shape(), model.preprocessing().shape];
    if shape != expected_shape {
        let reason = format!("the images are {shape}, but the model takes {expected_shape}");
        return Err(create_dataset_error(data, &reason));
    }
    let ClassMatches { classes: matches, is_by_index } = match_classes(model, data)?;
    let class_sizes = data.train.count_per_class(data.classes.len());
    let similar_names = matches.iter().zip(class_sizes).filter_map(|(class, size)| match class {
        ClassMatch::New { name, similar: Some(similar) } if size > 0 => Some((name, similar)),
        _ => None,
    });
    let reason = if let pairs @ [(name, similar), ..] = &Vec::from_iter(similar_names)[..] {
        let pairs = pairs.iter().map(|(name, similar)| format!("`{name}` and `{similar}`"));
        format!(
            "class names are nearly equal to the model's: {}; merge a pair with the class mapping \
             '{name}={similar}', or confirm a new class with '{name}={name}'",
            Vec::from_iter(pairs).join(", ")
        )
    } else if is_by_index {
        "the classes are only numbered, so each could be known or new; name the classes, or map \
         each number to a name"
            .into()
    } else {
        return Ok(matches);
    };
    Err(create_dataset_error(data, &reason).with_setting(Setting::ClassMap))
}

/// Appends each new class that occurs in `images` of `data` to `classes`. Returns the index in
/// `classes` of each label, or `None` for a new class without images.
pub fn append_new_classes(
    classes: &mut Vec<String>,
    class_matches: &[ClassMatch],
    images: &Split,
    data: &Dataset,
) -> Result<Vec<Option<usize>>> {
    // A class mapping may give several classes the same new name.
    let mut new_indices = HashMap::new();
    let get_index = |(class_match, size): (&ClassMatch<'_>, usize)| match *class_match {
        ClassMatch::New { name, .. } if size > 0 => {
            Some(*new_indices.entry(name.to_owned()).or_insert_with(|| {
                classes.push(name.to_owned());
                classes.len() - 1
            }))
        }
        _ => class_match.get_index(),
    };
    let class_sizes = images.count_per_class(class_matches.len());
    let class_indices = class_matches.iter().zip(class_sizes).map(get_index).collect();
    if classes.len() > MAX_CLASSES {
        let reason = format!("{} classes exceed the limit of {MAX_CLASSES}", classes.len());
        return Err(create_dataset_error(data, &reason));
    }
    Ok(class_indices)
}
