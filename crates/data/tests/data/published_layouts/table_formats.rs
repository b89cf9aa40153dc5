//! Label tables, lists and pixel tables, in the formats in which they are published.

use super::*;

/// Returns the bytes of a table with these `rows`, of which the first is the header, in each format.
fn encode_table(rows: &[Vec<String>]) -> Vec<(&'static str, Vec<u8>)> {
    let records = Vec::from_iter(rows[1..].iter().map(|row| {
        let cells = rows[0].iter().zip(row);
        let parse = |cell: &String| cell.parse().unwrap_or(serde_json::json!(cell));
        serde_json::Value::from_iter(cells.map(|(key, cell)| (key.clone(), parse(cell))))
    }));
    let json_lines = String::from_iter(records.iter().map(|record| format!("{record}\r\n")));
    vec![
        ("labels.tsv", String::from_iter(rows.iter().map(|row| row.join("\t") + "\n")).into()),
        ("labels.jsonl", format!("\u{feff}{json_lines}\n").into()),
        ("labels.json", serde_json::to_vec_pretty(&records).unwrap()),
        ("labels.xlsx", build_xlsx(rows)),
        #[cfg(feature = "parquet")]
        ("labels.parquet", build_text_parquet(rows)),
    ]
}

#[test]
fn ordinary_table_variants_give_one_result_in_every_format() {
    type Variant = ([&'static str; 3], fn(&Sample) -> String);
    let variants: [Variant; 6] = [
        (["file_name", "label", "split"], |sample| format!("images/photo{}.png", sample.id)),
        (["Image", "CLASS", "Set"], |sample| format!("images\\photo{}.png", sample.id)),
        (["id", "species", "split"], |sample| format!("photo{}", sample.id)),
        (["path", "category", "subset"], |sample| format!(" ./images/Photo{}.PNG ", sample.id)),
        (["path", "finding", "usage"], |sample| {
            format!("C:\\data\\images\\photo{}.png", sample.id)
        }),
        (["image", "choice", "split"], |sample| {
            format!("/data/upload/1/0a1b2c3d-photo{}.png", sample.id)
        }),
    ];
    for (header, format_image) in variants {
        let mut rows = vec![header.map(String::from).to_vec()];
        rows.extend(list_samples().map(|sample| {
            vec![
                format_image(&sample),
                sample.class.into(),
                sample.select_by_split("Train", "test").into(),
            ]
        }));
        rows.push(vec!["images/unlabelled.png".into(), String::new(), "train".into()]);
        for (file_name, bytes) in encode_table(&rows) {
            println!("{file_name} with {header:?}");
            let directory = TestDirectory::with_flat_photos();
            let path = directory.write(file_name, bytes);
            for data in [directory.open_dataset(), open_path(&path).unwrap()] {
                assert_samples(&data, SplitKind::Test);
                assert_eq!(data.skipped.len(), 1);
            }
        }
    }
}

#[test]
fn exports_of_labelling_tools_are_read_without_their_unlabelled_images() {
    let tasks = list_samples().map(|sample| {
        let create_annotation = |class, was_cancelled| {
            let result = serde_json::json!([{ "value": { "choices": [class] } }]);
            serde_json::json!({ "was_cancelled": was_cancelled, "result": result })
        };
        let annotations = [create_annotation("bird", true), create_annotation(sample.class, false)];
        let image = format!("/data/local-files/?d=export%2Fimages/photo{}.png", sample.id);
        serde_json::json!({ "data": { "image": image }, "annotations": annotations })
    });
    let unlabelled_task =
        serde_json::json!({ "data": { "image": "/data/upload/1/extra.png" }, "annotations": [] });
    let cvat_images = join_rows(|sample| {
        format!(r#"<image name="photo{}.png"><tag label="{}"/></image>"#, sample.id, sample.class)
    });
    let one_hot_rows = join_rows(|sample| {
        format!(
            "photo{}.png, {}, 0",
            sample.id,
            ["1, 0, 0", "0, 1, 0", "0, 0, 1"][sample.class_index]
        )
    });
    for (name, text) in [
        ("project.json", serde_json::Value::from_iter(tasks.chain([unlabelled_task])).to_string()),
        (
            "annotations.xml",
            format!(r#"<annotations>{cvat_images}<image name="extra.png"/></annotations>"#),
        ),
        (
            "images/_classes.csv",
            format!("filename, cat, dog, fox, Unlabeled\n{one_hot_rows}extra.png, 0, 0, 0, 1\n"),
        ),
    ] {
        let directory = TestDirectory::with_flat_photos();
        directory.write("images/extra.png", build_photo(100));
        directory.write(name, text);
        let data = directory.open_dataset();
        assert_samples(&data, SplitKind::Train);
        assert_eq!(count_role(&data, "without a label"), 1, "{name}");
    }
    let directory = TestDirectory::with_class_directories();
    directory.write("no_label/extra.png", build_photo(100));
    assert_samples(&directory.open_dataset(), SplitKind::Train);
}

#[test]
fn lists_give_labels_and_splits() {
    let caffe = TestDirectory::with_photos(|sample| format!("images/my photo {}.png", sample.id));
    caffe.write_split_files(["train.txt", "val.txt"], "", |sample| {
        format!("my photo {}.png {}", sample.id, sample.class_index)
    });
    caffe.write("synsets.txt", CLASSES.join("\r\n"));
    assert_samples(&caffe.open_dataset(), SplitKind::Val);

    let food = TestDirectory::with_class_directories();
    food.write_split_files(["meta/train.txt", "meta/test.txt"], "", |sample| {
        format!("{}/photo{}", sample.class, sample.id)
    });
    assert_samples(&food.open_dataset(), SplitKind::Test);
    fs::remove_file(food.join("meta/train.txt")).unwrap();
    assert_samples(&food.open_dataset(), SplitKind::Test);

    let birds = TestDirectory::with_class_directories();
    birds.write(
        "images.txt",
        join_rows(|sample| format!("{} {}/photo{0}.png", sample.id, sample.class)),
    );
    birds.write(
        "train_test_split.txt",
        join_rows(|sample| format!("{} {}", sample.id, sample.select_by_split(1, 0))),
    );
    assert_samples(&birds.open_dataset(), SplitKind::Test);

    let split_table = TestDirectory::with_class_directories();
    let rows = join_rows(|sample| {
        format!("photo{}.png,{}", sample.id, sample.select_by_split("train", "val"))
    });
    split_table.write("splits.csv", format!("file,split\n{rows}"));
    assert_samples(&split_table.open_dataset(), SplitKind::Val);

    let hugging_face = TestDirectory::with_photos(|sample| {
        format!("{}/{}.png", sample.select_by_split("train", "test"), sample.id)
    });
    hugging_face.write_split_files(["train/metadata.jsonl", "test/metadata.jsonl"], "", |sample| {
        format!(r#"{{"file_name": "{}.png", "label": "{}"}}"#, sample.id, sample.class)
    });
    assert_samples(&hugging_face.open_dataset(), SplitKind::Test);
}

#[test]
fn table_labels_a_validation_directory_beside_class_directories() {
    for (val_directory, table, format_row) in [
        (
            "val",
            "val.csv",
            (|sample| format!("{},{}", sample.id, sample.class)) as fn(&Sample) -> String,
        ),
        ("val/images", "val/val_annotations.txt", |sample| {
            format!("{}.png\t{}\t0\t{}", sample.id, sample.class, sample.id % 2)
        }),
    ] {
        let directory = TestDirectory::with_photos(|sample| {
            format!(
                "{}/{}.png",
                sample.select_by_split(format!("train/{}", sample.class), val_directory.into()),
                sample.id
            )
        });
        directory.write_split_files([".unused", table], "", format_row);
        assert_samples(&directory.open_dataset(), SplitKind::Val);
    }
}

#[test]
fn pixel_tables_equal_the_image_files() {
    let join_pixels = |sample: &Sample, separator| {
        let pixels = image::load_from_memory(&build_photo(sample.id)).unwrap().into_bytes();
        Vec::from_iter(pixels.iter().map(u8::to_string)).join(separator)
    };
    let pixel_headers = Vec::from_iter((0..64).map(|index| format!("pixel{index}"))).join(",");
    let [packed, label_first, label_last] = [(); 3].map(|()| TestDirectory::new());
    let rows = join_rows(|sample| {
        format!(
            "{},{},{}",
            sample.class,
            join_pixels(sample, " "),
            sample.select_by_split("Training", "PublicTest")
        )
    });
    packed.write("faces.csv", format!("emotion,pixels,Usage\n{rows}"));
    label_first.write_split_files(["a_train.csv", "a_test.csv"], "", |sample| {
        format!("{},{}", sample.class, join_pixels(sample, ","))
    });
    label_last.write_split_files(
        ["train.csv", "test.csv"],
        &format!("{pixel_headers},label\r\n"),
        |sample| format!("{},{}", join_pixels(sample, ","), sample.class),
    );
    for directory in [&packed, &label_first, &label_last] {
        assert_samples(&directory.open_dataset(), SplitKind::Test);
    }
    packed.write("faces.csv", format!("emotion,pixels,Usage\n{rows}cat,1 2 3,Training\n"));
    packed.assert_open_fails("row 20: expected 64 numbers");
}

#[test]
fn color_pixel_tables_may_be_planar_or_interleaved() {
    let get_value = |index: usize, pixel: usize, color: usize| {
        (pixel / 8 * 20 + pixel % 8 * 9 + 15 * color + index) as u8
    };
    let orders: [fn(usize) -> [usize; 2]; 2] =
        [|offset| [offset / 3, offset % 3], |offset| [offset % 64, offset / 64]];
    for locate in orders {
        let rows = (0..6).map(|index| {
            let values = (0..192)
                .map(locate)
                .map(|[pixel, color]| format!(",{}", get_value(index, pixel, color)));
            format!("{}{}\n", CLASSES[index % 2], String::from_iter(values))
        });
        let data = open_bytes("images.csv", String::from_iter(rows).as_bytes()).unwrap();
        assert_eq!(
            get_pixels(&data.train, 0),
            Vec::from_iter((0..192).map(|offset| get_value(0, offset / 3, offset % 3)))
        );
    }
}

#[test]
fn splits_in_a_second_file_apply_to_a_label_table() {
    let split_rows = |[train, test]: [&str; 2]| {
        join_rows(|sample| {
            format!("photo{}.png,{}", sample.id, sample.select_by_split(train, test))
        })
    };
    let test_list = list_samples()
        .filter(|sample| sample.is_held_out)
        .map(|sample| format!("photo{}.png\n", sample.id));
    for (name, text) in [
        ("splits.csv", format!("image,split\n{}", split_rows(["train", "test"]))),
        ("partitions.csv", format!("image,partition\n{}", split_rows(["0", "2"]))),
        ("testlist01.txt", test_list.collect()),
    ] {
        let directory = TestDirectory::with_flat_photos();
        let rows = join_rows(|sample| format!("photo{}.png,{}", sample.id, sample.class));
        let table = directory.write("labels.csv", format!("image,label\n{rows}"));
        directory.write(name, text);
        assert_samples(&directory.open_dataset(), SplitKind::Test);
        assert_samples(&open_path(&table).unwrap(), SplitKind::Test);
    }

    let pets =
        TestDirectory::with_photos(|sample| format!("images/{}_{}.png", sample.class, sample.id));
    pets.write_split_files(["annotations/trainval.txt", "annotations/test.txt"], "", |sample| {
        format!(
            "{}_{} {} {}",
            sample.class,
            sample.id,
            sample.class_index.min(1),
            sample.class_index
        )
    });
    assert_samples(&pets.open_dataset(), SplitKind::Test);
}

#[test]
fn table_that_is_passed_as_the_dataset_has_the_only_labels() {
    let directory = TestDirectory::with_class_directories();
    let table = directory.write("a.csv", "file,grade\ncat/photo1.png,good\ndog/photo2.png,good\n");
    assert_eq!(open_path(&table).unwrap().classes, ["good"]);
    directory.write("extra.png", build_photo(100));
    let table = directory.write("a.csv", "file,label\nextra.png,cat\n");
    assert_eq!(open_path(&table).unwrap().train.len(), 1);
}
