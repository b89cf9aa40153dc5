//! Loads a table's file. Only a byte-order mark selects a text encoding.

use std::fs;
use std::path::Path;

use encoding_rs::Encoding;
use flcnn_runtime::reject_special_file;

use super::formats::{Cells, parse_cvat, parse_json, read_spreadsheet};
use super::mentions::StemIndex;
use crate::sources::files::has_extension;
use crate::sources::parquet;

/// The extensions of the files that are searched for labels.
pub const TABLE_EXTENSIONS: [&str; 14] = [
    "csv", "tsv", "txt", "lst", "list", "json", "jsonl", "ndjson", "xml", "xlsx", "xlsm", "xls",
    "ods", "parquet",
];
const SPREADSHEET_EXTENSIONS: [&str; 4] = ["xlsx", "xlsm", "xls", "ods"];
const MAX_TABLE_BYTES: u64 = 256 << 20;

pub enum TableText {
    Delimited {
        /// The content, with `\n` as its line terminator.
        bytes: Vec<u8>,
        /// `false` for a legacy encoding, whose `bytes` are not converted.
        is_utf8: bool,
    },
    Parsed {
        rows: Cells,
        /// The number of the first row: 0 for a header that is not in the file.
        first_number: usize,
    },
}

impl TableText {
    /// Returns each table in the file at `path`, with the name of its worksheet if it has one.
    pub fn read(path: &Path) -> Result<Vec<(String, Self)>, String> {
        validate_file(path)?;
        if has_extension(path, &SPREADSHEET_EXTENSIONS) {
            let worksheets = read_spreadsheet(path)?.into_iter();
            return Ok(worksheets
                .map(|(name, rows)| (name, Self::Parsed { rows, first_number: 1 }))
                .collect());
        }
        let rows = if has_extension(path, &["parquet"]) {
            parquet::read_label_table(path)?
        } else if has_extension(path, &["json", "jsonl", "ndjson"]) {
            parse_json(&Self::read_bytes(path)?)?
        } else if has_extension(path, &["xml"]) {
            parse_cvat(&Self::read_bytes(path)?)?
        } else {
            return Ok(vec![(String::new(), Self::read_text(path)?)]);
        };
        Ok(vec![(String::new(), Self::Parsed { rows, first_number: 0 })])
    }

    pub fn is_binary_format(path: &Path) -> bool {
        has_extension(path, &SPREADSHEET_EXTENSIONS) || has_extension(path, &["parquet"])
    }

    /// Reads the file at `path` as delimited text.
    pub fn read_text(path: &Path) -> Result<Self, String> {
        let mut bytes = Self::read_bytes(path)?;
        let mut follows_cr = false;
        bytes.retain_mut(|byte| {
            let ends_crlf = follows_cr && *byte == b'\n';
            follows_cr = *byte == b'\r';
            if follows_cr {
                *byte = b'\n';
            }
            !ends_crlf
        });
        Ok(Self::Delimited { is_utf8: str::from_utf8(&bytes).is_ok(), bytes })
    }

    /// Reads the text file at `path`, and converts it to UTF-8 if it has a byte-order mark.
    pub fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
        validate_file(path)?;
        let bytes = fs::read(path).map_err(|error| error.to_string())?;
        let Some((encoding, bom_length)) = Encoding::for_bom(&bytes) else { return Ok(bytes) };
        let text =
            encoding.decode_without_bom_handling_and_without_replacement(&bytes[bom_length..]);
        let reason = format!(
            "the file has a {} byte-order mark, but is not valid in that encoding",
            encoding.name()
        );
        Ok(text.ok_or(reason)?.into_owned().into_bytes())
    }

    pub fn is_utf8(&self) -> bool {
        !matches!(self, Self::Delimited { is_utf8: false, .. })
    }

    /// Returns whether the cells mention images. A parsed table may lack the nested parts of its file.
    pub fn mentions_images(&self, stems: &StemIndex) -> bool {
        match self {
            Self::Delimited { bytes, .. } => stems.is_mentioned_in(bytes, false),
            Self::Parsed { rows, .. } => {
                let cells = rows.iter().flatten().filter(|cell| !cell.contains('\n'));
                stems.is_mentioned_in(
                    Vec::from_iter(cells.map(String::as_str)).join(",").as_bytes(),
                    false,
                )
            }
        }
    }
}

fn validate_file(path: &Path) -> Result<(), String> {
    reject_special_file(path).map_err(|error| error.to_string())?;
    if fs::metadata(path).map_err(|error| error.to_string())?.len() > MAX_TABLE_BYTES {
        return Err("the file is over the limit of 256 MiB for a table".into());
    }
    Ok(())
}
