//! Builds valid files of each dataset format in memory. The parser tests of the crate `flcnn`
//! include this module too, so it imports nothing from its parent.

use std::io::{Cursor, Write};

use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// Returns an image of 30 rows and 40 columns whose three channels have different patterns.
pub fn create_pattern_image() -> RgbImage {
    RgbImage::from_fn(40, 30, |x, y| Rgb([(x * y) as u8, (x * 37) as u8, (y * 91) as u8]))
}

pub fn encode_image(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// Returns a PNG that is filled with `color`.
pub fn build_png(height: u32, width: u32, color: [u8; 3]) -> Vec<u8> {
    encode_image(RgbImage::from_pixel(width, height, Rgb(color)), ImageFormat::Png)
}

/// Returns a CIFAR-10 record. Red is the pixel index modulo 256, green is 20, and blue is 30.
pub fn build_cifar_record(label: u8) -> Vec<u8> {
    let red_plane = (0..1024).map(|pixel_index| pixel_index as u8);
    [label].into_iter().chain(red_plane).chain([20; 1024]).chain([30; 1024]).collect()
}

/// Returns an IDX array of unsigned bytes.
pub fn build_idx(dimensions: &[u32], values: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0, 0, 8, dimensions.len() as u8];
    bytes.extend(dimensions.iter().flat_map(|dimension| dimension.to_be_bytes()));
    bytes.extend(values);
    bytes
}

/// Returns a `.npy` file. `dtype` is a NumPy type string, and `shape` is comma-separated.
pub fn build_npy(dtype: &str, shape: &str, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape},), }}\n");
    let header_length = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\0", &header_length[..], header.as_bytes(), &Vec::from_iter(data)].concat()
}

/// Returns a Parquet file in the layout of the Hugging Face `datasets` library, with the classes
/// `zebra` and `ant`. The brightness of each image is its row index.
#[cfg(feature = "parquet")]
pub fn build_hugging_face_parquet(labels: &[i64]) -> Vec<u8> {
    use std::sync::Arc;

    use parquet::data_type::{ByteArrayType, Int64Type};
    use parquet::file::metadata::KeyValue;
    use parquet::file::properties::WriterProperties;
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;

    let schema = "message schema { \
        optional group image { optional binary bytes; optional binary path (UTF8); } \
        optional int64 label; }";
    let info =
        r#"{"info": {"features": {"label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}}}"#;
    let metadata = Some(vec![KeyValue::new("huggingface".into(), info.to_owned())]);
    let properties = WriterProperties::builder().set_key_value_metadata(metadata).build();
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties)).unwrap();
    let mut row_group = file.next_row_group().unwrap();
    let row_count = labels.len();
    let images = Vec::from_iter((0..row_count).map(|row| build_png(9, 8, [row as u8; 3]).into()));
    // Every `image.bytes` is present, and every `image.path` is null.
    for (values, definition_level) in [(&images[..], 2), (&[], 1)] {
        let definition_levels = vec![definition_level; row_count];
        let mut column = row_group.next_column().unwrap().unwrap();
        let writer = column.typed::<ByteArrayType>();
        writer.write_batch(values, Some(&definition_levels), None).unwrap();
        column.close().unwrap();
    }
    let mut column = row_group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(labels, Some(&vec![1; row_count]), None).unwrap();
    column.close().unwrap();
    row_group.close().unwrap();
    file.into_inner().unwrap()
}

/// Returns a tar archive. The names of the `members` are arbitrary bytes, and may repeat.
pub fn build_tar(members: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in members {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, &content[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Returns a zip archive whose `members` are compressed.
pub fn build_zip(members: &[(impl AsRef<str>, Vec<u8>)]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        writer.start_file(name.as_ref(), SimpleFileOptions::default()).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// Returns a zip archive whose `members` are uncompressed. Their names are arbitrary bytes, and may
/// repeat.
pub fn build_stored_zip(members: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    // `ZipWriter` accepts only distinct UTF-8 names, so it writes placeholders of equal length.
    let placeholders =
        Vec::from_iter((b'A'..).zip(members).map(|(letter, (name, _))| {
            char::from(letter).to_string() + &"~".repeat(name.len() - 1)
        }));
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for (placeholder, (_, content)) in placeholders.iter().zip(members) {
        writer.start_file(placeholder, options).unwrap();
        writer.write_all(content).unwrap();
    }
    let mut bytes = writer.finish().unwrap().into_inner();
    for (placeholder, (name, _)) in placeholders.iter().zip(members) {
        for offset in 0..bytes.len() {
            if bytes[offset..].starts_with(placeholder.as_bytes()) {
                bytes[offset..][..name.len()].copy_from_slice(name);
            }
        }
    }
    bytes
}

/// Returns an Excel workbook with one worksheet. A cell that is a number is stored as one.
pub fn build_xlsx(rows: &[Vec<String>]) -> Vec<u8> {
    let format_cell = |cell: &String| match cell.parse::<f64>() {
        Ok(number) => format!("<c><v>{number}</v></c>"),
        Err(_) => format!(r#"<c t="inlineStr"><is><t>{cell}</t></is></c>"#),
    };
    let rows = rows
        .iter()
        .map(|row| format!("<row>{}</row>", String::from_iter(row.iter().map(format_cell))));
    let namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let format_relationship = |kind, target| {
        format!(
            r#"<Relationships><Relationship Id="r1" Type="{namespace}/{kind}" Target="{target}"/></Relationships>"#
        )
    };
    let workbook = format!(
        r#"<workbook xmlns:r="{namespace}"><sheets><sheet name="Sheet1" r:id="r1"/></sheets></workbook>"#
    );
    let sheet =
        format!("<worksheet><sheetData>{}</sheetData></worksheet>", String::from_iter(rows));
    build_stored_zip(&[
        (b"_rels/.rels", format_relationship("officeDocument", "xl/workbook.xml").into()),
        (
            b"xl/_rels/workbook.xml.rels",
            format_relationship("worksheet", "worksheets/sheet1.xml").into(),
        ),
        (b"xl/workbook.xml", workbook.into()),
        (b"xl/worksheets/sheet1.xml", sheet.into()),
    ])
}

/// Returns a Parquet file of text columns. The first of `rows` has their names.
#[cfg(feature = "parquet")]
pub fn build_text_parquet(rows: &[Vec<String>]) -> Vec<u8> {
    use parquet::data_type::{ByteArray, ByteArrayType};
    let fields =
        String::from_iter(rows[0].iter().map(|name| format!("required binary {name} (UTF8);")));
    let schema =
        parquet::schema::parser::parse_message_type(&format!("message schema {{ {fields} }}"))
            .unwrap();
    let mut file = parquet::file::writer::SerializedFileWriter::new(
        Vec::new(),
        schema.into(),
        Default::default(),
    )
    .unwrap();
    let mut row_group = file.next_row_group().unwrap();
    for column in 0..rows[0].len() {
        let values =
            Vec::from_iter(rows[1..].iter().map(|row| ByteArray::from(row[column].as_str())));
        let mut writer = row_group.next_column().unwrap().unwrap();
        writer.typed::<ByteArrayType>().write_batch(&values, None, None).unwrap();
        writer.close().unwrap();
    }
    row_group.close().unwrap();
    file.into_inner().unwrap()
}

/// Returns an uncompressed little-endian TIFF file with one 8×8 image for each of `pages`. `tags`
/// has the 16-bit values of the tags that describe the samples.
pub fn build_tiff(tags: &[(u16, &[u16])], pages: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = b"II*\0\0\0\0\0".to_vec();
    let mut link_offset = 4;
    for page in pages {
        let strip = [bytes.len(), page.len()].map(|value| [value as u16]);
        bytes.extend(page);
        let geometry: [(u16, &[u16]); 5] =
            [(256, &[8]), (257, &[8]), (273, &strip[0]), (278, &[8]), (279, &strip[1])];
        let mut entries = [&geometry, tags].concat();
        entries.sort();
        let mut directory = (entries.len() as u16).to_le_bytes().to_vec();
        for (tag, values) in entries {
            let mut field = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
            if field.len() > 4 {
                let offset = bytes.len() as u32;
                bytes.append(&mut field);
                field.extend(offset.to_le_bytes());
            }
            field.resize(4, 0);
            directory.extend(
                [tag, 3, values.len() as u16, 0]
                    .into_iter()
                    .flat_map(u16::to_le_bytes)
                    .chain(field),
            );
        }
        let directory_offset = (bytes.len() as u32).to_le_bytes();
        bytes[link_offset..][..4].copy_from_slice(&directory_offset);
        link_offset = bytes.len() + directory.len();
        bytes.extend(directory.into_iter().chain([0; 4]));
    }
    bytes
}

/// Returns a DICOM file with 8×8 unsigned 12-bit `values`. `attributes` has the element number and the
/// text of further attributes of group 0x28, such as the rescale and the window.
pub fn build_dicom(photometric: &str, attributes: &[(u16, &str)], values: &[u16]) -> Vec<u8> {
    let encode = |group: u16, element: u16, representation: &str, value: &[u8]| {
        let padding = &[if representation == "UI" { 0 } else { b' ' }][..value.len() % 2];
        let length = ((value.len() + padding.len()) as u32).to_le_bytes();
        let length = if representation == "OW" {
            [&[0, 0], &length[..]].concat()
        } else {
            length[..2].into()
        };
        [
            &group.to_le_bytes(),
            &element.to_le_bytes(),
            representation.as_bytes(),
            &length,
            value,
            padding,
        ]
        .concat()
    };
    let integers =
        [(2, 1), (0x10, 8), (0x11, 8), (0x100, 16), (0x101, 12), (0x102, 11), (0x103, 0_u16)];
    let mut elements = Vec::from_iter(
        integers.map(|(element, value)| encode(0x28, element, "US", &value.to_le_bytes())),
    );
    elements.insert(1, encode(0x28, 4, "CS", photometric.as_bytes()));
    elements.extend(
        attributes.iter().map(|&(element, text)| encode(0x28, element, "DS", text.as_bytes())),
    );
    elements.push(encode(
        0x7FE0,
        0x10,
        "OW",
        &Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())),
    ));
    let syntax = encode(2, 0x10, "UI", b"1.2.840.10008.1.2.1");
    let meta_length = encode(2, 0, "UL", &(syntax.len() as u32).to_le_bytes());
    [&[0; 128], &b"DICM"[..], &meta_length, &syntax, &elements.concat()].concat()
}
