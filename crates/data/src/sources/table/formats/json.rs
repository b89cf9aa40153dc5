//! Reads JSON Lines, a JSON array of records, a map from images to labels, and Label Studio exports.

use std::collections::BTreeSet;

use serde_json::{Deserializer, Map, Value};

use super::{Cells, VALUE_SEPARATOR};

/// The records of a label table have few keys. Other JSON is not a table.
const MAX_KEY_COUNT: usize = 1000;

/// Returns a header and one row for each record, or no rows if `bytes` has another structure.
pub fn parse_json(bytes: &[u8]) -> Result<Cells, String> {
    let values = Deserializer::from_slice(bytes).into_iter().collect::<Result<Vec<Value>, _>>();
    let values = match <[_; 1]>::try_from(values.map_err(|error| format!("invalid JSON: {error}"))?)
    {
        Ok([Value::Array(values)]) | Err(values) => values,
        Ok([Value::Object(map)])
            if map.len() > 2
                && !map.values().any(Value::is_object)
                && !map.contains_key("file_name") =>
        {
            let rows = map.iter().map(|(image, label)| vec![image.clone(), format_value(label)]);
            return Ok([vec!["key".into(), "value".into()]].into_iter().chain(rows).collect());
        }
        Ok(values) => values.into(),
    };
    let convert_record = |value| match value {
        Value::Object(record) if record.get("data").is_some_and(Value::is_object) => {
            Some(flatten_task(record))
        }
        Value::Object(record) => Some(record),
        _ => None,
    };
    let records =
        Option::<Vec<_>>::from_iter(values.into_iter().map(convert_record)).unwrap_or_default();
    let keys = BTreeSet::from_iter(records.iter().flat_map(Map::keys));
    if keys.len() > MAX_KEY_COUNT {
        return Ok(Cells::new());
    }
    let rows = records.iter().map(|record| {
        keys.iter().map(|&key| record.get(key).map(format_value).unwrap_or_default()).collect()
    });
    Ok([keys.iter().map(|&key| key.clone()).collect()].into_iter().chain(rows).collect())
}

/// Returns the data of a Label Studio `task`, with the choices of its annotations as `label`. The
/// label is empty if the task was skipped, or if the annotators disagree.
fn flatten_task(mut task: Map<String, Value>) -> Map<String, Value> {
    let list_items = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let annotations =
        task.get("annotations").or(task.get("completions")).map(list_items).unwrap_or_default();
    let finished = annotations.iter().filter(|annotation| annotation["was_cancelled"] != true);
    let labels = BTreeSet::from_iter(finished.map(|annotation| {
        let results = list_items(&annotation["result"]);
        format_value(
            &results.iter().flat_map(|result| list_items(&result["value"]["choices"])).collect(),
        )
    }));
    let mut labels = labels.into_iter().filter(|label| !label.is_empty());
    let label = labels.next().filter(|_| labels.next().is_none()).unwrap_or_default();
    let Some(Value::Object(mut data)) = task.remove("data") else { return task };
    data.insert("label".into(), label.into());
    data
}

fn format_value(value: &Value) -> String {
    match value {
        Value::Null | Value::Object(_) => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(values) => {
            Vec::from_iter(values.iter().map(format_value)).join(VALUE_SEPARATOR)
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}
