//! Runs every file parser on random mutations of a valid file.

#[path = "../../../../data/tests/data/file_builders.rs"]
mod file_builders;
#[path = "parser_harness.rs"]
mod parser_harness;

use std::fs;
use std::path::Path;

use file_builders::*;
use image::ImageFormat;
use parser_harness::{FILE_NAMES, run_parser};
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;

use crate::CLOSED_FORM_RECIPE;

const MUTANTS_PER_FILE: usize = 150;

/// Returns a valid file for each of [`FILE_NAMES`].
fn build_valid_files() -> [Vec<u8>; FILE_NAMES.len()] {
    let rows = [["file", "label"], ["images/a1.png", "1"], ["a2", "b"]]
        .map(|row| row.map(String::from).to_vec());
    let task = r#"{"data":{"image":"/data/upload/1/a2.png"},"annotations":[{"result":[{"value":{"choices":["b"]}}]}]}"#;
    let color_map = Vec::from_iter((0..768).map(|index| 80 * index));
    let ramp = Vec::from_iter(0..=u8::MAX);
    [
        b"path,label,split\r\nimages/a1.png,1,train\r\n\"a2\",b,train\r\ntest\\a1.png,1,test\r\n"
            .into(),
        build_idx(&[2, 2, 2], &[0; 8]),
        build_cifar_record(3),
        // Without compression, a mutation reaches the array header, which is parsed before the
        // checksum is verified.
        build_stored_zip(&[
            (b"x.npy", build_npy("|u1", "2, 2, 2", [0; 8])),
            (b"y.npy", build_npy("|u1", "2", [0, 1])),
        ]),
        build_hugging_face_parquet(&[0, 1]),
        build_zip(&[("a/1.png", build_png(2, 2, [0; 3]))]),
        build_tar(&[(b"a/1.png", build_png(8, 8, [200, 100, 0]))]),
        encode_image(create_pattern_image(), ImageFormat::Jpeg),
        CLOSED_FORM_RECIPE.into(),
        include_bytes!("../../fixtures/format-1.safetensors").into(),
        b"images/a1.png 0\r\nimages/a2.png big cat\n".into(),
        b"{\"file\": \"images/a1.png\", \"label\": 1}\n{\"file\": \"a2\", \"label\": [2]}\n".into(),
        format!("[{task}]").into(),
        br#"<a><image name="images/a1.png"><tag label="&amp;"/></image><image name="a2.png"/></a>"#
            .into(),
        build_xlsx(&rows),
        build_text_parquet(&rows),
        format!("label,pixels\n1,{0}\n2,{0}\n", ["7"; 64].join(" ")).into(),
        // The tags are the bit depth, the photometric interpretation, and the samples or the palette.
        build_tiff(
            &[(258, &[8; 4]), (262, &[2]), (277, &[4]), (338, &[0])],
            std::slice::from_ref(&ramp),
        ),
        build_tiff(&[(258, &[32]), (262, &[1]), (339, &[3])], &[ramp.clone(), ramp.clone()]),
        build_tiff(&[(258, &[8]), (262, &[3]), (320, &color_map)], &[ramp[..64].into()]),
        build_dicom("MONOCHROME1", &[(0x1050, "128"), (0x1051, "256")], &[100; 64]),
    ]
}

/// Returns `valid_bytes` after one to three random truncations, insertions or substitutions.
fn mutate_bytes(valid_bytes: &[u8], rng: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = valid_bytes.to_vec();
    for _ in 0..rng.random_range(1..4) {
        // Headers are at the start of a file, and central directories and footers at its end.
        let distance = rng.random_range(0..bytes.len().min(600));
        let offset = if rng.random() { distance } else { bytes.len() - 1 - distance };
        match rng.random_range(0..5) {
            0 => bytes.truncate(offset + 1),
            1 => bytes.insert(offset, *b",\"\n\0\xFF9".choose(rng).unwrap()),
            2 => bytes[offset] = 0xFF,
            _ => bytes[offset] = rng.random(),
        }
    }
    bytes
}

/// Also writes the valid files to `target/tmp/seeds`, as the seed corpus of the fuzz target.
#[test]
fn parsers_never_panic_on_corrupt_files_and_errors_name_the_path() {
    let scratch_directory = tempfile::tempdir().unwrap();
    let corpus_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("seeds");
    fs::create_dir_all(&corpus_directory).unwrap();
    let valid_files = FILE_NAMES.into_iter().zip(build_valid_files());
    for (parser_index, (file_name, valid_bytes)) in (0u8..).zip(valid_files) {
        let is_accepted = |bytes: &[u8]| run_parser(scratch_directory.path(), file_name, bytes);
        assert!(is_accepted(&valid_bytes), "{file_name}");
        let fuzz_input = [&[parser_index], &valid_bytes[..]].concat();
        fs::write(corpus_directory.join(parser_index.to_string()), fuzz_input).unwrap();

        let mut rng = ChaCha8Rng::seed_from_u64(parser_index.into());
        let mutants = (0..MUTANTS_PER_FILE).map(|_| mutate_bytes(&valid_bytes, &mut rng));
        let rejected_count = mutants.filter(|bytes| !is_accepted(bytes)).count();
        assert!(rejected_count > 0, "{file_name}");
    }
}
