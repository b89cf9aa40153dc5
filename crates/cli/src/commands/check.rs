//! `flcnn check`: reports the problems of a dataset.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use flcnn::data::GroupBy;
use flcnn::model::OutputFormat;
use flcnn::{CheckReport, Sizing};

use crate::compute::{InferenceArgs, cancel_on_interrupt, report_device, validate_memory};
use crate::label_arguments::LabelArgs;
use crate::output::{self, MAX_LISTED_ITEMS, print_line, print_message, print_note, quote_path};
use crate::output_path::validate_output_path;
use crate::progress_bar::{create_progress_callback, read_dataset, with_reading_progress};

const MAX_LISTED_CLASSES: usize = 100;
const MAX_LISTED_PATHS_PER_GROUP: usize = 4;

#[derive(Args)]
pub struct CheckCommand {
    /// Labelled images, as for `train`
    data: PathBuf,
    /// Keep files in one fold of the label check if this pattern's first capture is equal in their
    /// paths
    #[arg(long, value_name = "REGEX", conflicts_with = "group_column")]
    group_by: Option<GroupBy>,
    /// Rank the labels with a small network instead of the default recipe. This is faster and downloads
    /// nothing, but finds fewer wrong labels in photos
    #[arg(long)]
    quick: bool,
    /// Write a page for reviewing the suspect labels and the conflicting copies
    #[arg(long, value_name = "FILE.html")]
    review: Option<PathBuf>,
    /// Overwrite the review page
    #[arg(long, requires = "review")]
    force: bool,
    #[command(flatten)]
    label_args: LabelArgs,
    #[command(flatten)]
    inference: InferenceArgs,
}

impl CheckCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let mut session = self.inference.start_session()?;
        session.label_options = self.label_args.to_options();
        if let Some(path) = &self.review {
            validate_output_path(path, OutputFormat::Html, [&self.data], self.force)?;
        }
        cancel_on_interrupt(&session)?;
        validate_memory(&session, |validator| validator.validate_check(&self.data, &session.cpu))?;
        let data = read_dataset(&session, &self.data, &Sizing::Auto)?;
        print_message(output::describe_dataset(&data));
        let device = report_device(session.select_inference_device(data.examples().count()))?;
        let options = session.create_options();
        let progress = create_progress_callback("checking labels");
        let group_by = self.group_by.as_ref();
        let report = with_reading_progress(&session, |reading| match self.quick {
            true => flcnn::check(&data, group_by, &*device, &options, progress),
            false => flcnn::check_with_default_recipe(
                self.data.as_path(),
                &data,
                group_by,
                &*device,
                &options,
                reading,
                progress,
            ),
        })?;
        if let Some(path) = &self.review {
            flcnn::write_atomically(path, report.render_review_page(&data, &options)?)?;
            print_message(format_args!("saved {}", path.display()));
        }
        report.notes.iter().for_each(print_note);
        if json {
            return Ok(output::print_json(&report)?);
        }
        print_inventory(&report)?;
        print_class_counts(&report)?;
        print_line("")?;
        print_file_issues(&report)?;
        print_line("")?;
        print_label_issues(&report)?;
        let next_step = match report.per_class.iter().filter(|counts| counts.train > 0).count() {
            0 | 1 => "training needs training images of two classes or more".into(),
            _ => format!(
                "next: flcnn train {}{}",
                quote_path(&self.data),
                self.label_args.format_flags()
            ),
        };
        print_message(format_args!("--json prints the complete lists; {next_step}"));
        Ok(())
    }
}

fn print_inventory(report: &CheckReport) -> io::Result<()> {
    if report.inventory.is_empty() {
        return Ok(());
    }
    let mut rows = vec![["role", "first file", "files"].map(String::from).to_vec()];
    let entries = report.inventory.iter();
    rows.extend(
        entries
            .map(|entry| vec![entry.role.clone(), entry.example.clone(), entry.count.to_string()]),
    );
    output::print_table(&rows, 2)?;
    print_line("")
}

fn print_class_counts(report: &CheckReport) -> io::Result<()> {
    let class_counts = report.classes.iter().zip(&report.per_class).take(MAX_LISTED_CLASSES);
    let mut rows = vec![["class", "train", "val", "test"].map(String::from).to_vec()];
    for (class, counts) in class_counts.chain([(&"all".into(), &report.image_counts)]) {
        rows.push(vec![
            class.clone(),
            counts.train.to_string(),
            counts.val.to_string(),
            counts.test.to_string(),
        ]);
    }
    output::print_table(&rows, 1)?;
    if let unlisted_count @ 1.. = report.classes.len().saturating_sub(MAX_LISTED_CLASSES) {
        print_line(format_args!("{unlisted_count} more classes are not listed"))?;
    }
    Ok(())
}

fn print_file_issues(report: &CheckReport) -> io::Result<()> {
    let skipped = report.skipped.iter().map(|file| format!("{}: {}", file.path, file.reason));
    print_list("skipped files", skipped)?;
    for (title, groups) in [
        ("groups of identical images", &report.duplicates),
        ("groups of near-duplicates", &report.near_duplicates),
        ("groups that leak across splits", &report.leaks),
        ("groups with conflicting labels", &report.conflicts),
    ] {
        let lines =
            groups.iter().map(|group| match group.split_at_checked(MAX_LISTED_PATHS_PER_GROUP) {
                Some((listed, unlisted @ [_, ..])) => {
                    format!("{}, and {} more", listed.join(", "), unlisted.len())
                }
                _ => group.join(", "),
            });
        print_list(title, lines)?;
    }
    Ok(())
}

fn print_label_issues(report: &CheckReport) -> io::Result<()> {
    let Some(score) = report.score else {
        return print_line("there are too few images to check their labels");
    };
    print_line(format_args!("out-of-fold accuracy: {}", score.format_accuracy()))?;
    let lines = report.label_issues.iter().map(|issue| {
        let percent = 100.0 * issue.probability;
        format!(
            "{}: labelled {}, predicted {} ({percent:.0}%)",
            issue.path, issue.label, issue.predicted_class
        )
    });
    print_list("possible label errors, most likely first", lines)
}

/// Prints `title` with the item count, and then the first `items`.
fn print_list(title: &str, mut items: impl ExactSizeIterator<Item = String>) -> io::Result<()> {
    print_line(format_args!("{title}: {}", items.len()))?;
    items
        .by_ref()
        .take(MAX_LISTED_ITEMS)
        .try_for_each(|item| print_line(format_args!("  {item}")))?;
    if items.len() > 0 { print_line("  ...") } else { Ok(()) }
}
