//! Maps the classes of a dataset to the classes of a model.

use std::collections::HashMap;

use flcnn_data::{Dataset, normalize_class_name};
use flcnn_model::Model;
use flcnn_runtime::{Error, Result, Setting};

/// The maximum number of class names in a message.
const MAX_LISTED_CLASSES: usize = 10;

/// The match for one class of the dataset.
pub enum ClassMatch<'a> {
    /// The class is the model's class at this index.
    Known(usize),
    /// The model has no class called `name`. `similar` is a class of the model whose name differs
    /// only in spelling.
    New { name: &'a str, similar: Option<String> },
}

impl ClassMatch<'_> {
    pub fn get_index(&self) -> Option<usize> {
        if let Self::Known(index) = *self { Some(index) } else { None }
    }
}

/// The result of [`match_classes`].
pub struct ClassMatches<'a> {
    /// One match for each class of the dataset.
    pub classes: Vec<ClassMatch<'a>>,
    /// Whether the dataset's class names are numbers that were interpreted as class indices.
    pub is_by_index: bool,
}

/// Matches the classes of `data` to the classes of `model` by name, after [`Dataset::class_map`].
/// Numeric names that the model lacks match by index, but only if its training data had class indices.
pub fn match_classes<'a>(model: &Model, data: &'a Dataset) -> Result<ClassMatches<'a>> {
    let fail = |reason: String| {
        Err(Error::InvalidInput(format!("{}: {reason}", data.name)).with_setting(Setting::ClassMap))
    };
    if let Some(name) = data.class_map.keys().find(|name| !data.classes.contains(name)) {
        return fail(format!("the class map names `{name}`, which is not one of its classes"));
    }
    let indices: HashMap<_, _> = model.classes().iter().zip(0..).collect();
    let normalized_names: HashMap<_, _> =
        model.classes().iter().map(|name| (normalize_class_name(name), name)).collect();
    let match_name = |class: &'a String| {
        let mapped_name = data.class_map.get(class);
        let name = mapped_name.unwrap_or(class);
        match indices.get(name) {
            Some(&index) => ClassMatch::Known(index),
            // An explicit mapping confirms the spelling.
            None if mapped_name.is_some() => ClassMatch::New { name, similar: None },
            None => {
                let similar = normalized_names.get(&normalize_class_name(name));
                ClassMatch::New { name, similar: similar.map(|&name| name.clone()) }
            }
        }
    };

    let numbers =
        Option::<Vec<usize>>::from_iter(data.classes.iter().map(|name| name.parse().ok()));
    let has_numeric_names = model.classes().iter().any(|name| name.parse::<f64>().is_ok());
    let Some(numbers) = numbers.filter(|_| !has_numeric_names && data.class_map.is_empty()) else {
        let classes = data.classes.iter().map(match_name).collect();
        return Ok(ClassMatches { classes, is_by_index: false });
    };
    if numbers.iter().all(|&number| number < model.indexed_class_count) {
        let classes = numbers.into_iter().map(ClassMatch::Known).collect();
        return Ok(ClassMatches { classes, is_by_index: true });
    }
    fail(format!(
        "the class labels are numbers, but the model's classes ({}) were not trained with these \
         indices; map each number to a class name, as in {}=NAME",
        format_class_list(model),
        data.classes[0]
    ))
}

/// Formats the first class names of `model` for a message.
pub fn format_class_list(model: &Model) -> String {
    let classes = model.classes();
    let listed = &classes[..classes.len().min(MAX_LISTED_CLASSES)];
    listed.join(", ") + if listed.len() < classes.len() { ", ..." } else { "" }
}
