//! CSV and TSV label tables: their dialects, columns, and matching of rows to images.

use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use super::*;

const IMAGE_PATHS: &str = "images/a1.png images/a2.png images/b1.png images/café.png";
const CANONICAL_TABLE: &str =
    "path,label\nimages/a1.png,1\nimages/a2.png,2\nimages/b1.png,10\nimages/café.png,2\n";

/// Creates a directory with the whitespace-separated `image_paths`, and `table` as `labels.csv`.
fn create_directory(image_paths: &str, table: impl AsRef<[u8]>) -> TestDirectory {
    let directory = TestDirectory::with_images(image_paths);
    directory.write("labels.csv", table);
    directory
}

/// Returns `FILE_NAME=CLASS` for each image, sorted and separated by spaces.
fn format_labels(data: &Dataset) -> String {
    let mut labels = Vec::from_iter(data.examples().map(|(_, example)| {
        let file_name = data.train.name(example).rsplit('/').next().unwrap();
        format!("{file_name}={}", get_class_name(data, example))
    }));
    labels.sort();
    labels.join(" ")
}

#[test]
fn common_table_variants_equal_the_canonical_table() {
    let table = CANONICAL_TABLE;
    let expected = create_directory(IMAGE_PATHS, table).open_dataset();
    assert_eq!(list_labels(&expected.train), [0, 1, 1, 2]);
    assert_eq!(expected.classes, ["1", "2", "10"]);
    let rewrite_rows = |format_row: fn(&str, &str) -> String| {
        let rows = table.lines().filter_map(|row| row.split_once(','));
        String::from_iter(rows.map(|(path, label)| format_row(path, label) + "\n"))
    };
    let variants = [
        format!("\u{feff}{table}"),
        table.replace(',', ";"),
        table.replace(',', "\t"),
        table.replace('\n', "\r\n"),
        table.replace('\n', "\r"),
        table.replace('\n', "\n\n,\n"),
        table.trim_end().into(),
        format!("My images, spring 2024\n\nLabel list,\n{table}"),
        format!("sep=;\n{}", table.replace(',', ";")),
        table.replace("path,label", " FILE NAME , Class "),
        table.replace("path,label", "Datei,Art"),
        table.replace("path,label", "Image No. 1,Class"),
        table.replace("path,label\n", ""),
        table.replace("images/b1", "path,label\nimages/b1"),
        table.replace('/', "\\"),
        table.replace("images/", ""),
        table.replace("images/", "./images/"),
        table.replace("images/", r"C:\Users\me\data\images\"),
        table.replace("images/", "").replace(".png", ""),
        table.replace(".png", ".PNG"),
        table.replace('é', "e\u{301}"),
        table.replace(",2\n", ",2.0\n"),
        table.replace(",10\n", ",1.000e+01\0\n"),
        rewrite_rows(|path, label| format!("\"{path}\", \"{label}\"")),
        rewrite_rows(|path, label| format!("{label},{path}")),
        rewrite_rows(|path, label| format!(",{path},{label},,")),
        rewrite_rows(|path, label| format!("{path},{label},\"a note, with\ntwo lines\"")),
        format!("path,label\n{}", Vec::from_iter(table.lines().rev().take(4)).join("\n")),
    ];
    let utf16_variant =
        Vec::from_iter(format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes));
    for variant in variants.map(String::into_bytes).into_iter().chain([utf16_variant]) {
        let directory = create_directory(IMAGE_PATHS, &variant);
        let text = String::from_utf8_lossy(&variant);
        for path in ["", "labels.csv"] {
            let data =
                open_path(&directory.join(path)).unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(describe_examples(&data), describe_examples(&expected), "{text}");
            assert!(data.skipped.is_empty() && data.notes.is_empty(), "{text}: {data:?}");
        }
    }
}

#[test]
fn random_labels_round_trip_through_a_table() {
    const LABEL_CHARACTERS: [char; 10] = [',', ';', '\t', '"', ' ', '|', '\\', '猫', '0', '.'];
    let directory = TestDirectory::with_images("i/0.png i/1.png i/2.png i/3.png");
    for seed in 0..100 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let delimiter = *b",;\t".choose(&mut rng).unwrap();
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        writer.write_record(["path", "label"]).unwrap();
        let expected = [0, 1, 2, 3].map(|index| {
            let characters =
                (0..rng.random_range(0..5)).map(|_| *LABEL_CHARACTERS.choose(&mut rng).unwrap());
            let label = format!("<{}>", String::from_iter(characters));
            writer.write_record([&format!("i/{index}.png"), &label]).unwrap();
            format!("{index}.png={label}")
        });
        directory.write("labels.csv", writer.into_inner().unwrap());
        assert_eq!(format_labels(&directory.open_dataset()), expected.join(" "), "seed {seed}");
    }
}

#[test]
fn missing_image_or_label_is_reported_with_its_row_number() {
    let table = CANONICAL_TABLE.replace("label\n", "label\n\nimages/missing.png,2\n");
    let table = table.replace('\n', "\r\n") + "images/c.png,NA";
    let data = create_directory(&format!("{IMAGE_PATHS} images/c.png"), table).open_dataset();
    assert_eq!(data.train.len(), 4);
    assert_eq!(
        list_skipped_files(&data),
        [
            "images/c.png: row 8 of labels.csv has no label",
            "images/missing.png: row 3 of labels.csv lists this image, but the file does not exist",
        ]
    );
}

#[test]
fn missing_image_is_not_matched_in_another_directory() {
    let directory = create_directory(
        "x/cat/1.png x/cat/2.png x/dog/3.png",
        "path,label\ncat/1.png,c\ncat/2.png,c\ncat/3.png,c",
    );
    let data = open_path(&directory.join("labels.csv")).unwrap();
    assert_contains(&list_skipped_files(&data)[0], "cat/3.png: row 4");
}

#[test]
fn missing_image_is_not_matched_in_another_split() {
    let directory =
        TestDirectory::with_images("train_x/1.png train_x/2.png test_x/1.png test_x/3.png");
    for table_name in ["train.csv", "test.csv"] {
        directory.write(table_name, "id,label\n1,a\n2,a\n3,a");
    }
    let data = directory.open_dataset();
    assert_eq!((data.train.len(), data.test.len(), data.skipped.len()), (2, 2, 2));
}

#[test]
fn ambiguous_or_malformed_table_is_rejected_with_the_reason() {
    for (table, expected_message) in [
        (&b"path,size,kind\nimages/a1.png,1,2"[..], "ambiguous: `size`, `kind`"),
        (b"path,label\nimages/a1.png,big, red", "row 2: found 3 cells, but the header has 2"),
        (
            b"path,label\nimages/a1.png,\"1\nimages/a2.png,2",
            "row 2: the image or the label spans several lines",
        ),
        (
            b"path,label\nimages/a1.png,1\nimages/caf\xE9.png,2",
            r"row 3: `images/caf\xe9.png` is not UTF-8",
        ),
        (
            b"path,label,split\nimages/a1.png,1,train\nimages/a2.png,1,spare",
            "row 3: its split `spare`",
        ),
        (b"id,label\nb1,1", "row 2: `b1` could be images/b1.jpg or images/b1.png"),
    ] {
        let directory = create_directory(&format!("{IMAGE_PATHS} images/b1.jpg"), table);
        directory.assert_open_fails(expected_message);
    }
}

#[test]
fn split_is_inferred_from_a_column_or_from_table_and_directory_names() {
    let image_paths = "train/1.png train/2.png test/1.png";
    let by_table_name = TestDirectory::with_images(image_paths);
    by_table_name.write("train.csv", "id,label\n1,2\n2,1");
    by_table_name.write("testLabels.csv", "id,label\n1,1");
    let by_column = create_directory(
        image_paths,
        ",file,label,Set\n0,1.png,2,Training\n1,2.png,1,train\n2,1.png,1,TEST",
    );
    let by_directory_name =
        create_directory(image_paths, "train/1.png,2\ntrain/2.png,1\ntest/1.png,1");
    let by_directory_suffix =
        create_directory("x_train/a.png x_train/b.png x_test/c.png", "a.png,2\nb.png,1\nc.png,1");
    let expected =
        TestDirectory::with_images("train/2/1.png train/1/2.png test/1/1.png").open_dataset();
    for directory in [by_table_name, by_column, by_directory_name, by_directory_suffix] {
        assert_eq!(describe_examples(&directory.open_dataset()), describe_examples(&expected));
    }
}

#[test]
fn sample_submission_does_not_label_the_test_images() {
    let directory = TestDirectory::with_images("train/a.png train/b.png test/c.png");
    directory.write("train.csv", "id,width,species\na,8,oak\nb,8,elm");
    directory.write("test.csv", "id,width\nc,8");
    directory.write("sample_submission.csv", "id,species\nc,oak");
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["elm", "oak"]);
    assert!(data.test.is_empty());
    assert_contains(
        &data.notes[1],
        "test/c.png, have no label or split and were skipped; label them with predict",
    );
}

#[test]
fn table_must_be_consistent_with_class_directories() {
    let image_paths = "part1/a.png part1/b.png part2/c.png";
    for (table, expected_classes) in [
        ("path,label\na.png,x\nb.png,x\nc.png,y", ["x", "y"]),
        ("path,label\na.png,x", ["part1", "part2"]),
        ("path,label\na.png,x\nb.png,y", ["x", "y"]),
        ("path,class_id\na.png,0\nb.png,0\nc.png,1", ["part1", "part2"]),
        ("path,source\na.png,x\nb.png,y\nc.png,y", ["part1", "part2"]),
        ("year,sales\n2020,3", ["part1", "part2"]),
    ] {
        let data = create_directory(image_paths, table).open_dataset();
        assert_eq!(data.classes, expected_classes, "{table}");
    }
    let directory = create_directory(image_paths, "path,label\na.png,x\nb.png,y\nc.png,y");
    directory.assert_open_fails("group the images differently");
    assert_eq!(list_labels(&open_path(&directory.join("labels.csv")).unwrap().train), [0, 1, 1]);
}

#[test]
fn labels_with_similar_spellings_are_reported() {
    for variant in ["Cat", "cat.", "ｃａｔ"] {
        let data = create_directory("i/a.png i/b.png", format!("a.png,cat\nb.png,{variant}"))
            .open_dataset();
        assert_contains(
            &data.notes[0],
            &format!("\"cat\" and \"{variant}\" have similar spellings"),
        );
    }
}

#[test]
fn numeric_columns_that_match_file_names_do_not_permute_the_labels() {
    let image_paths = "i/0.png i/1.png i/2.png";
    for table in [
        ",nr,label\n0,2,a\n1,0,b\n2,1,b",
        "Unnamed: 0,nr,label\n0,2,a\n1,0,b\n2,1,b",
        "id,image_id,label\n0,2,a\n1,0,b\n2,1,b",
        "file,name,id\n2,a,7\n0,b,8\n1,b,9",
        "filename, a, b, Y\n2.png, 1, 0, 0\n0.png, 0, 1, 0\n1.png, 0, 1, 0",
    ] {
        let data = create_directory(image_paths, table).open_dataset();
        assert_eq!(format_labels(&data), "0.png=b 1.png=b 2.png=a", "{table}");
    }
    let data = create_directory("i/007.png i/010.png", "id,label\n7,a\n10,b").open_dataset();
    assert_eq!(format_labels(&data), "007.png=a 010.png=b");
    for (table, expected_message) in [
        ("u,v,label\n0,2,a\n1,0,b\n2,1,b", "column 1 or 2 could name the images"),
        ("file,x,y,animal\n0,5,6,a", "ambiguous: `x`, `y`, `animal`"),
    ] {
        create_directory(image_paths, table).assert_open_fails(expected_message);
    }
}

#[test]
fn auxiliary_tables_do_not_add_labels() {
    for (table_name, table) in [
        ("guesses.csv", "path,class,probability\ntest_images/3.png,a,0.9"),
        ("sample.csv", "id,label\n3,a"),
        ("sizes.csv", "file,width\n1.png,8\n2.png,8"),
        ("all.csv", "id,label\n1,a\n2,b\n3,a"),
    ] {
        let directory =
            TestDirectory::with_images("train_images/1.png train_images/2.png test_images/3.png");
        directory.write("train.csv", "id,label\n1,a\n2,b");
        directory.write(table_name, table);
        assert_eq!(format_labels(&directory.open_dataset()), "1.png=a 2.png=b", "{table_name}");
    }
    let directory = create_directory("i/1.png i/2.png", "id,label\n1,b\n2,b");
    directory.write("test.csv", "id,label\n2,b");
    let data = directory.open_dataset();
    assert_eq!((data.train.len(), data.test.len()), (1, 1));
    directory.write("older.csv", "id,label\n1,b\n2,a");
    directory.assert_open_fails("labels.csv labels images too");
}

#[test]
fn each_subdirectory_may_have_a_table() {
    let image_paths = (0..20).map(|index| format!("b{index}/1.png b{index}/2.png "));
    let directory = TestDirectory::with_images(&String::from_iter(image_paths));
    for index in 0..20 {
        directory.write(format!("b{index}/l.csv"), "id,label\n1,a\n2,b");
    }
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["a", "b"]);
    assert_eq!(data.train.len(), 40);
}

#[test]
fn split_column_is_used_or_reported_as_unused() {
    let open_table = |image_paths, table| create_directory(image_paths, table).open_dataset();
    let data = open_table("i/a.png i/b.png", "file,label,is_train\na,x,True\nb,x,False");
    assert_eq!((data.train.len(), data.test.len()), (1, 1));
    let data = open_table("i/a.png i/b.png", "file,label,split\na,x,0\nb,x,1");
    assert_contains(&data.notes[0], "`split`, which was not used");
    let data = open_table("x/a.png y/b.png y/c.png", "file,split\na,train\nb,test\nc,train");
    assert_eq!((data.train.len(), data.test.len()), (2, 1));
}
