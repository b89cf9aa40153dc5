//! `eval` and `evaluation` as names of the test split.

use super::*;

/// Returns the sizes of the train, val and test splits.
fn count_images(data: &Dataset) -> [usize; 3] {
    SplitKind::ALL.map(|kind| data.split(kind).len())
}

#[test]
fn eval_directory_is_the_test_split() {
    for name in ["eval", "Evaluation", "eval_set"] {
        let data =
            TestDirectory::with_images(&format!("train/a/1.png train/b/1.png {name}/b/1.png"))
                .open_dataset();
        assert_eq!(data.classes, ["a", "b"], "{name}");
        assert_eq!(count_images(&data), [2, 0, 1], "{name}");
    }
    let data = TestDirectory::with_images("train/a/1.png train/b/1.png eval/a/1.png test/a/1.png")
        .open_dataset();
    assert_eq!(count_images(&data), [2, 0, 2]);
    let data =
        TestDirectory::with_images("bus/1.png car/1.png eval/1.png train/1.png").open_dataset();
    assert_eq!(data.classes, ["bus", "car", "eval", "train"]);
}

#[test]
fn eval_does_not_override_another_split_name_or_a_label_column() {
    for (names, expected) in [
        (&["SemEval_train", "SemEval_test"][..], [2, 0, 2]),
        (&["train_set", "test_set", "eval_set"], [2, 0, 4]),
    ] {
        let paths = names.iter().map(|name| format!("{name}/a/1.png {name}/b/1.png "));
        assert_eq!(
            count_images(&TestDirectory::with_images(&String::from_iter(paths)).open_dataset()),
            expected
        );
    }
    let directory = TestDirectory::with_images("i/a.png i/b.png i/c.png");
    directory.write("labels.csv", "file,label,evaluation\na,x,0\nb,y,1\nc,x,1");
    assert_eq!(count_images(&directory.open_dataset()), [3, 0, 0]);
}

#[test]
fn eval_is_the_test_split_in_tables_and_arrays() {
    let by_column = TestDirectory::with_images("i/a.png i/b.png i/c.png");
    by_column.write("labels.csv", "file,label,split\na,x,train\nb,y,train\nc,x,eval");

    let by_table_name = TestDirectory::with_images("i/a.png i/b.png i/c.png");
    by_table_name.write("train.csv", "file,label\na,x\nb,y");
    by_table_name.write("evaluation.csv", "file,label\nc,x");

    let by_array_name = TestDirectory::new();
    let arrays = [
        ("x_train.npy", build_npy("|u1", "2, 1, 1", [1, 2])),
        ("y_train.npy", build_npy("|u1", "2", [0, 1])),
        ("x_eval.npy", build_npy("|u1", "1, 1, 1", [3])),
        ("y_eval.npy", build_npy("|u1", "1", [0])),
    ];
    by_array_name.write("set.npz", build_zip(&arrays));

    for directory in [&by_column, &by_table_name, &by_array_name] {
        assert_eq!(count_images(&directory.open_dataset()), [2, 0, 1]);
    }
}

#[cfg(feature = "parquet")]
#[test]
fn eval_is_the_test_split_in_parquet_shards() {
    let directory = TestDirectory::new();
    directory.write("train/0.parquet", build_hugging_face_parquet(&[0, 1]));
    directory.write("eval/0.parquet", build_hugging_face_parquet(&[0]));
    assert_eq!(count_images(&directory.open_dataset()), [2, 0, 1]);
    directory.write("test/0.parquet", build_hugging_face_parquet(&[1]));
    assert_eq!(count_images(&directory.open_dataset()), [2, 0, 2]);
}
