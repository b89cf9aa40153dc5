//! Splits, column selection, missing labels and page checksums in Parquet files.

use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::file::metadata::{KeyValue, ParquetMetaDataReader, ParquetMetaDataWriter};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::json;

use super::*;

const ROW_COUNT: usize = 4;

#[derive(Clone, Copy)]
enum Column {
    /// Images with this brightness.
    Images(u8),
    Integers([i64; ROW_COUNT]),
    Floats([f64; ROW_COUNT]),
    Strings([&'static str; ROW_COUNT]),
    /// Indices into the names `web` and `lab`.
    ClassLabel([i64; ROW_COUNT]),
    /// Lists of one integer each.
    Lists,
}

const IMAGES: (&str, Column) = ("image", Column::Images(0));
const ANIMALS: Column = Column::Strings(["cat", "dog", "cat", "dog"]);
const SOURCES: Column = Column::ClassLabel([0, 0, 1, 1]);
const IDS: Column = Column::Integers([10, 11, 12, 13]);

fn build_parquet(columns: &[(&str, Column)]) -> Vec<u8> {
    let fields = String::from_iter(columns.iter().map(|(name, column)| match column {
        Column::Images(_) => format!("required group {name} {{ required binary bytes; }}"),
        Column::Integers(_) | Column::ClassLabel(_) => format!("required int64 {name};"),
        Column::Floats(_) => format!("required double {name};"),
        Column::Strings(_) => format!("required binary {name} (UTF8);"),
        Column::Lists => format!(
            "required group {name} (LIST) {{ repeated group list {{ required int64 element; }} }}"
        ),
    }));
    let schema = parse_message_type(&format!("message schema {{ {fields} }}")).unwrap();
    let mut info = json!({ "info": { "features": {} } });
    for (name, _) in columns.iter().filter(|(_, column)| matches!(column, Column::ClassLabel(_))) {
        info["info"]["features"][name] = json!({ "_type": "ClassLabel", "names": ["web", "lab"] });
    }
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_key_value_metadata(Some(vec![KeyValue::new("huggingface".into(), info.to_string())]))
        .build();
    let mut file =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties)).unwrap();
    let mut row_group = file.next_row_group().unwrap();
    for &(_, column) in columns {
        let mut writer = row_group.next_column().unwrap().unwrap();
        let result = match column {
            Column::Images(brightness) => {
                let images = vec![ByteArray::from(build_gray_png(brightness)); ROW_COUNT];
                writer.typed::<ByteArrayType>().write_batch(&images, None, None)
            }
            Column::Integers(values) | Column::ClassLabel(values) => {
                writer.typed::<Int64Type>().write_batch(&values, None, None)
            }
            Column::Floats(values) => writer.typed::<DoubleType>().write_batch(&values, None, None),
            Column::Strings(values) => {
                let values = values.map(ByteArray::from);
                writer.typed::<ByteArrayType>().write_batch(&values, None, None)
            }
            Column::Lists => writer.typed::<Int64Type>().write_batch(
                &[0, 1, 0, 1],
                Some(&[1; ROW_COUNT]),
                Some(&[0; ROW_COUNT]),
            ),
        };
        result.unwrap();
        writer.close().unwrap();
    }
    row_group.close().unwrap();
    file.into_inner().unwrap()
}

fn open_columns(columns: &[(&str, Column)]) -> Result<Dataset, DataError> {
    open_bytes("set.parquet", &build_parquet(&[&[IMAGES], columns].concat()))
}

#[test]
fn parquet_splits_come_from_file_names_and_classes_from_metadata() {
    let directory = TestDirectory::with_images("assets/cover.png figures/1.png");
    for (path, labels) in [
        ("data/train-00000-of-00002.parquet", &[1, 0, 7][..]),
        ("data/train-00001-of-00002.parquet", &[0]),
        ("data/validation-00000-of-00001.parquet", &[1]),
        ("data/test-00000-of-00001.parquet", &[-1, -1]),
    ] {
        directory.write(path, build_hugging_face_parquet(labels));
    }
    let data = directory.open_dataset();
    assert_eq!(data.classes, ["zebra", "ant"]);
    assert_eq!([&data.train, &data.val, &data.test].map(list_labels), [&[1, 0, 0][..], &[1], &[]]);
    assert_eq!(get_pixels(&data.train, 1), [1; 72]);
    assert_eq!(
        list_skipped_files(&data),
        ["data/train-00000-of-00002.parquet#2: label 7 is out of range for 2 classes"]
    );
    assert_contains(&data.notes[0], "test-00000-of-00001.parquet has no labels");
    directory.write("other/train.parquet", build_hugging_face_parquet(&[0]));
    directory.assert_open_fails("several datasets");
}

#[test]
fn unambiguous_label_column_is_selected() {
    for (columns, expected) in [
        (&[("source", SOURCES), ("label", ANIMALS)][..], "label"),
        (&[("class", SOURCES), ("labels", Column::Lists), ("Label", ANIMALS)], "Label"),
        (&[("id", IDS), ("labels", ANIMALS), ("source", SOURCES)], "labels"),
        (&[("id", IDS), ("species", ANIMALS)], "species"),
        (&[("id", IDS), ("y", ANIMALS)], "y"),
        (&[("id", IDS), ("source", SOURCES)], "source"),
        (&[("coarse_label", SOURCES), ("fine_label", SOURCES)], "fine_label"),
        (&[("animal", ANIMALS)], "animal"),
    ] {
        let data = open_columns(columns).unwrap();
        assert_eq!(data.layout, format!("Parquet, by column `{expected}`"));
        assert_eq!((data.classes.len(), data.train.len()), (2, ROW_COUNT), "{expected}");
    }
}

#[test]
fn ambiguous_or_multi_valued_labels_are_rejected() {
    for (columns, expected) in [
        (&[("id", IDS), ("label", Column::Lists)][..], "label column `label` holds lists"),
        (&[("label", Column::Images(1)), ("id", IDS)], "label column `label` holds lists"),
        (&[("id", IDS), ("tags", Column::Lists)], "ambiguous: `id`, `tags`"),
        (&[("category", ANIMALS), ("source", SOURCES)], "ambiguous: `category`, `source`"),
        (&[("class", ANIMALS), ("species", ANIMALS)], "ambiguous: `class`, `species`"),
        (&[("patient_id", Column::Integers([1, 1, 2, 2]))], "`patient_id` identifies the images"),
        (&[("text", Column::Strings(["a", "b", "c", "d"]))], "no value of `text` repeats"),
    ] {
        let error = open_columns(columns).unwrap_err().to_string();
        assert_contains(&error, "set.parquet: ");
        assert_contains(&error, expected);
    }
}

#[test]
fn minus_one_and_nan_are_missing_labels() {
    for (column, missing_count) in [
        (Column::Integers([0, 1, -1, 1]), 1),
        (Column::ClassLabel([0, 1, -1, 1]), 1),
        (Column::Floats([0.0, 1.0, -1.0, f64::NAN]), 2),
    ] {
        let data = open_columns(&[("label", column)]).unwrap();
        assert_eq!((data.classes.len(), data.train.len()), (2, ROW_COUNT - missing_count));
        assert_eq!(list_skipped_files(&data)[0], "set.parquet#2: the row has no label");
    }
}

#[test]
fn all_files_use_the_same_label_column() {
    let directory = TestDirectory::new();
    directory.write("train-0.parquet", build_parquet(&[IMAGES, ("id", IDS), ("label", ANIMALS)]));
    let unlabelled = build_parquet(&[IMAGES, ("id", IDS)]);
    directory.write("test-0.parquet", &unlabelled);
    assert_eq!(directory.open_dataset().notes, ["test-0.parquet has no labels, and was skipped"]);
    directory.write("train-1.parquet", &unlabelled);
    directory.assert_open_fails("train-1.parquet: the file lacks the label column `label`");
}

#[test]
fn image_column_is_selected_by_name() {
    let masks = ("mask", Column::Images(255));
    let bytes = build_parquet(&[masks, IMAGES, ("label", ANIMALS)]);
    assert_eq!(get_pixels(&open_bytes("set.parquet", &bytes).unwrap().train, 0)[0], 0);
    let bytes = build_parquet(&[masks, ("scan", Column::Images(0)), ("label", ANIMALS)]);
    assert_contains(open_bytes("set.parquet", &bytes).unwrap_err(), "ambiguous: `mask`, `scan`");
}

/// Adds the optional `crc` field, which the `parquet` crate never writes, to the header of the last page.
fn insert_page_crc(bytes: &[u8], crc: u32) -> Vec<u8> {
    let directory = TestDirectory::new();
    let file = fs::File::open(directory.write("set.parquet", bytes)).unwrap();
    let mut builder = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap().into_builder();
    let mut row_groups = builder.take_row_groups();
    let column = row_groups[0].columns_mut().last_mut().unwrap();
    let page_offset = column.data_page_offset() as usize;
    let mut page = bytes[page_offset..][..column.compressed_size() as usize].to_vec();

    // In Thrift's compact protocol, a field starts with its ID's increment and its type. Fields 1 to 3
    // occupy two bytes each in this small page. Field 4 is a zigzag varint, and field 5 is a struct.
    assert_eq!(page[6], 0x2C);
    let zigzag = (crc << 1) ^ ((crc as i32 >> 31) as u32);
    let varint =
        (0..5).map(|index| (zigzag >> (7 * index)) as u8 & 0x7F | u8::from(index < 4) << 7);
    page.splice(6..7, [0x15].into_iter().chain(varint).chain([0x1C]));
    let column_builder = column.clone().into_builder();
    *column = column_builder.set_total_compressed_size(page.len() as i64).build().unwrap();

    let mut output = [&bytes[..page_offset], &page].concat();
    let metadata = builder.set_row_groups(row_groups).build();
    ParquetMetaDataWriter::new(&mut output, &metadata).finish().unwrap();
    output
}

#[test]
fn page_with_wrong_crc_is_rejected() {
    let labels = [0, 1, 0, 1];
    let bytes = build_parquet(&[IMAGES, ("label", Column::Integers(labels))]);
    let mut crc = flate2::Crc::new();
    crc.update(labels.map(i64::to_le_bytes).as_flattened());
    let data = open_bytes("set.parquet", &insert_page_crc(&bytes, crc.sum())).unwrap();
    assert_eq!(data.train.len(), ROW_COUNT);
    let error = open_bytes("set.parquet", &insert_page_crc(&bytes, crc.sum() ^ 1)).unwrap_err();
    assert_contains(error, "CRC checksum mismatch");
}
