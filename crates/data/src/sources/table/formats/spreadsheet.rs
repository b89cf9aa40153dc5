//! Reads the worksheets of Excel and OpenDocument spreadsheets.

use std::path::Path;

use calamine::{Data, Reader, SheetVisible, Sheets, open_workbook_auto};
use flcnn_image::catch_decoder_panic;

use super::Cells;
use crate::sources::archive::open_zip;

/// The limit on the uncompressed XML of a spreadsheet.
const MAX_UNCOMPRESSED_BYTES: u128 = 1 << 30;
/// The rows of Excel. Later columns cannot hold labels that a table's header search would find.
const MAX_ROW_COUNT: u32 = 1 << 20;
const MAX_COLUMN_COUNT: u32 = 1000;

/// Returns the name and the cells of each visible worksheet. Rows keep their numbers.
pub fn read_spreadsheet(path: &Path) -> Result<Vec<(String, Cells)>, String> {
    if open_zip(path).is_ok_and(|zip| zip.decompressed_size() > Some(MAX_UNCOMPRESSED_BYTES)) {
        return Err("the spreadsheet is over the limit of 1 GiB, uncompressed".into());
    }
    let result =
        catch_decoder_panic(|| read_worksheets(path)).ok_or("the spreadsheet is corrupt")?;
    result.map_err(|error| error.to_string())
}

fn read_worksheets(path: &Path) -> Result<Vec<(String, Cells)>, calamine::Error> {
    let mut workbook = open_workbook_auto(path)?;
    let visible =
        workbook.sheets_metadata().iter().filter(|sheet| sheet.visible == SheetVisible::Visible);
    let mut worksheets = Vec::new();
    for name in Vec::from_iter(visible.map(|sheet| sheet.name.clone())) {
        let mut rows = Cells::new();
        let mut set_cell = |(row, column): (u32, u32), value: &Data| {
            if row < MAX_ROW_COUNT && column < MAX_COLUMN_COUNT && *value != Data::Empty {
                let [row, column] = [row, column].map(|index| index as usize);
                rows.resize(rows.len().max(row + 1), Vec::new());
                let cells = &mut rows[row];
                cells.resize(cells.len().max(column + 1), String::new());
                cells[column] = value.to_string();
            }
        };
        // A range is dense, so one distant cell would make it huge. Only this format can be streamed.
        if let Sheets::Xlsx(xlsx) = &mut workbook {
            let Ok(mut reader) = xlsx.worksheet_cells_reader(&name) else { continue };
            while let Some(cell) = reader.next_cell()? {
                set_cell(cell.get_position(), &cell.get_value().clone().into());
            }
        } else {
            let range = workbook.worksheet_range(&name)?;
            let (top, left) = range.start().unwrap_or_default();
            for (row, column, value) in range.used_cells() {
                set_cell((top + row as u32, left + column as u32), value);
            }
        }
        worksheets.push((name, rows));
    }
    Ok(worksheets)
}
