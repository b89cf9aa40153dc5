//! Tests that combine the dataset readers with training, recipes or models.

#[cfg(feature = "parquet")]
mod corrupt_files;

use std::path::Path;

use flcnn::data::{Cache, HoldOut, Reading};
use flcnn::{Dataset, Options, Recipe, Sizing};

use crate::{CLOSED_FORM_RECIPE, SMALL_RECIPE, train_on_cpu};

#[test]
fn paged_and_resident_datasets_train_the_same_model() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/assets/fashion-mnist");
    let datasets = [None, Some(1000)].map(|memory_budget| {
        let cache = Some(Cache::temporary().unwrap());
        let reading = Reading { cache, memory_budget, ..Reading::default() };
        let mut data = Dataset::read(&path, &Sizing::Auto, &reading).unwrap();
        data.train = data.train.take(300);
        data.hold_out(&HoldOut { fraction: 0.2, seed: 0, group_by: None }).unwrap();
        data
    });
    for recipe_text in [SMALL_RECIPE, CLOSED_FORM_RECIPE] {
        let recipe = Recipe::parse("small", recipe_text).unwrap();
        let [resident, paged] = datasets
            .each_ref()
            .map(|data| train_on_cpu(&recipe, data, &Options::default()).unwrap());
        assert!(resident.model == paged.model);
        assert_eq!(resident.stages[1].test, paged.stages[1].test);
    }
}
