//! The HTML pages of a run. Each is one file with no external resource, and `maud` escapes all text.

mod charts;
mod confusion;
mod failures;
mod pictures;
mod review;
mod run_report;
mod training_details;

use flcnn_runtime::escape::escape_each_line;
use maud::{DOCTYPE, Html, html};

pub use review::ReviewPage;
pub use run_report::ReportPage;

/// Returns the document with `title` and `body`.
fn render_document(title: &str, body: Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · flcnn" }
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body { (body) }
        }
    };
    escape_each_line(page.into_string())
}
