//! The options that select labels and files.

use super::*;

#[test]
fn options_select_the_table_its_columns_and_the_files() {
    let directory = TestDirectory::with_flat_photos();
    let rows = join_rows(|sample| {
        format!("images/photo{}.png  {:8} {}", sample.id, sample.class, (sample.id - 1) / 3)
    });
    directory.write("cells.csv", rows);
    let results = directory.resolve_each("label column is ambiguous");
    assert_samples(&results[0], SplitKind::Train);
    assert_eq!(results[1].classes.len(), 6);

    let by_column = LabelOptions { label_column: Some("2".into()), ..LabelOptions::default() };
    let mut data = directory
        .open_with(LabelOptions { group_column: Some("3".into()), ..by_column.clone() })
        .unwrap();
    data.hold_out(&HoldOut { fraction: 0.2, seed: 0, group_by: None }).unwrap();
    let mut ids = Vec::from_iter(data.val.members().iter().map(|&example| {
        data.val.name(example)[12..].trim_end_matches(".png").parse::<usize>().unwrap()
    }));
    ids.sort();
    assert!(ids.len() == 3 && ids[0] % 3 == 1 && ids[2] == ids[0] + 2, "{ids:?}");

    let data = directory
        .open_with(LabelOptions { excludes: vec!["photo1?.*".into()], ..by_column.clone() })
        .unwrap();
    assert_eq!([data.train.len(), data.skipped.len(), count_role(&data, "excluded")], [9, 0, 9]);

    let elsewhere = TestDirectory::new();
    let table = elsewhere
        .write("t.csv", join_rows(|sample| format!("photo{}.png,{}", sample.id, sample.class)));
    let options = LabelOptions { tables: vec![table], ..LabelOptions::default() };
    assert_samples(&directory.open_with(options).unwrap(), SplitKind::Train);

    for (options, expected_message) in [
        (
            LabelOptions { label_column: Some("kind".into()), ..LabelOptions::default() },
            "no column `kind`",
        ),
        (LabelOptions { group_column: Some("patient".into()), ..by_column }, "column `patient`"),
        (
            LabelOptions { tables: vec!["absent.csv".into()], ..LabelOptions::default() },
            "absent.csv",
        ),
        (
            LabelOptions { label_regex: Some("photo".into()), ..LabelOptions::default() },
            "no capture group",
        ),
        (
            LabelOptions { label_regex: Some("(zebra)".into()), ..LabelOptions::default() },
            "matches no path",
        ),
        (
            LabelOptions { excludes: vec!["[".into()], ..LabelOptions::default() },
            "not a valid glob",
        ),
    ] {
        assert_contains(directory.open_with(options).unwrap_err(), expected_message);
    }
}

#[test]
fn label_pattern_keeps_the_splits_and_invalidates_the_cache() {
    let directory = TestDirectory::with_photos(|sample| {
        format!(
            "{}/site{}/{}-{}.png",
            sample.select_by_split("train", "test"),
            sample.id % 2,
            sample.id,
            sample.class
        )
    });
    let cache = Cache::temporary().unwrap();
    let open = |pattern: Option<&str>| {
        let label_options =
            LabelOptions { label_regex: pattern.map(Into::into), ..LabelOptions::default() };
        let reading = Reading { cache: Some(cache.clone()), label_options, ..Reading::default() };
        Dataset::read(directory.root(), &Sizing::Auto, &reading).unwrap()
    };
    for pattern in [r"-(\w+)\.png", r"^\d+-([a-z]+)"] {
        assert_eq!(open(None).classes, ["site0", "site1"]);
        assert_samples(&open(Some(pattern)), SplitKind::Test);
    }
}
