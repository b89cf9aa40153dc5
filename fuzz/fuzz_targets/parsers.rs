//! Fuzzes the file parsers. The first input byte selects the parser, and the remaining bytes are
//! the file content.

#![no_main]

#[path = "../../crates/flcnn/tests/library/data_pipeline/parser_harness.rs"]
mod parser_harness;

use parser_harness::{FILE_NAMES, run_parser};

// libFuzzer's panic hook aborts the process, even on a decoder panic that the library catches.
libfuzzer_sys::fuzz_target!(init: flcnn::data::silence_decoder_panics(), |input: &[u8]| {
    if let [parser_index, content @ ..] = input {
        let scratch_directory =
            std::env::temp_dir().join(format!("flcnn-fuzz-{}", std::process::id()));
        let file_name = FILE_NAMES[usize::from(*parser_index) % FILE_NAMES.len()];
        run_parser(&scratch_directory, file_name, content);
    }
});
