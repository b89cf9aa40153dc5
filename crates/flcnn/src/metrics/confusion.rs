//! The confusion matrix, stored sparsely: with thousands of classes nearly all counts are zero.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::LabeledPrediction;

/// Image counts by true class and predicted class. Serializes as a list of dense rows.
#[derive(Clone, Debug)]
pub struct ConfusionMatrix {
    /// For each true class, the nonzero counts by predicted class.
    rows: Vec<BTreeMap<u32, usize>>,
}

impl ConfusionMatrix {
    pub(crate) fn from_predictions(predictions: &[LabeledPrediction], class_count: usize) -> Self {
        let mut rows = vec![BTreeMap::new(); class_count];
        for LabeledPrediction { example, predicted_class, .. } in predictions {
            *rows[example.label as usize].entry(*predicted_class).or_default() += 1;
        }
        Self { rows }
    }

    /// Returns one dense row for each true class, indexed by predicted class.
    pub fn iter_rows(&self) -> impl ExactSizeIterator<Item = Vec<usize>> {
        self.rows.iter().map(|counts| {
            let mut row = vec![0; self.rows.len()];
            counts.iter().for_each(|(&class, &count)| row[class as usize] = count);
            row
        })
    }
}

impl Serialize for ConfusionMatrix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter_rows())
    }
}
