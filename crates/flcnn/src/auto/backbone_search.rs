//! The search for the most accurate backbone and input size that fit the budgets.

use std::collections::VecDeque;
use std::fmt::Display;

use flcnn_data::Dataset;
use flcnn_runtime::{Error, Result};

use super::backbone::{BACKBONES, Backbone, BackboneCandidate, list_candidates};
use super::{AutoPlanner, get_image_size};
use crate::solver::memory;

/// The remaining candidates of a search, and the evidence collected so far.
pub struct BackboneSearch {
    /// The candidates that have not been rejected, in order of preference.
    candidates: VecDeque<BackboneCandidate>,
    /// The minimum number of forward passes in a run.
    image_count: usize,
    /// The image size of the loaded dataset.
    pub loaded_size: [usize; 2],
    /// The time to load the dataset at another size.
    load_seconds: f64,
    /// The largest measured duration of a candidate divided by its estimate.
    pub slowdown: f64,
    /// Whether the last candidate is accepted even if it exceeds the time budget.
    has_fallback: bool,
    /// Whether the head may be fitted on a sample of the training images.
    pub allows_sampling: bool,
    /// The probe result that favors pretrained units, as text for a note.
    pub evidence: String,
    /// The note on the first rejected backbone.
    pub first_rejection: Option<String>,
}

impl BackboneSearch {
    /// Lets the run omit up to `omitted_count` training images. Training from scratch is then the
    /// fallback, because it can use all of them.
    pub fn allow_sampling(&mut self, omitted_count: usize) {
        self.image_count -= omitted_count;
        self.allows_sampling = true;
        self.has_fallback = false;
    }

    /// Removes `backbone` at all sizes, for `reason`.
    fn reject_backbone(&mut self, backbone: &Backbone, reason: impl Display) {
        self.candidates.retain(|candidate| candidate.backbone != backbone);
        let name = backbone.name;
        self.first_rejection.get_or_insert(format!("skipped the pretrained {name}: {reason}"));
    }

    /// Removes the first candidate, which cannot process all images in the remaining time.
    pub fn reject_for_time(&mut self) {
        let Some(BackboneCandidate { backbone, .. }) = self.candidates.pop_front() else { return };
        if self.candidates.front().is_none_or(|next| next.backbone != backbone) {
            self.reject_backbone(backbone, "the time budget is too short to process all images");
        }
    }

    /// Removes `backbone` if `error` means that it is unavailable or exceeds the memory budget.
    /// Returns any other error. Other ranks receive the root rank's error as `InvalidInput`.
    pub fn reject_for_error(&mut self, backbone: &Backbone, error: Error) -> Result<()> {
        let (Error::MemoryBudgetExceeded { .. } | Error::InvalidInput(_) | Error::File { .. }) =
            error.without_setting()
        else {
            return Err(error);
        };
        self.reject_backbone(backbone, error);
        Ok(())
    }

    /// Returns whether the first candidate must be accepted regardless of its duration.
    pub fn is_at_fallback(&self) -> bool {
        self.has_fallback && self.candidates.len() == 1
    }
}

impl AutoPlanner<'_> {
    /// Starts a search at the input `size`, and at smaller sizes if `is_large` and time is limited.
    /// Loading `data` took `load_seconds`.
    pub(super) fn start_search(
        &self,
        data: &Dataset,
        size: [usize; 2],
        is_large: bool,
        load_seconds: f64,
    ) -> BackboneSearch {
        let options = &self.planner.options;
        // At a fixed large size, a network trained from scratch is no cheaper than a backbone.
        let has_fallback = options.time_budget.is_none() || self.overrides.img_size.is_some();
        let mut search = BackboneSearch {
            candidates: list_candidates(size, is_large && !has_fallback).into(),
            image_count: data.examples().count(),
            loaded_size: get_image_size(data),
            load_seconds,
            slowdown: 1.0,
            has_fallback,
            allows_sampling: false,
            evidence: String::new(),
            first_rejection: None,
        };
        // Loading the weights alone could exceed the budget, so a lower bound is tested first.
        for backbone in &BACKBONES {
            let min_bytes = memory::PROCESS_BYTES
                + memory::BYTES_PER_FROZEN_KERNEL_WEIGHT * backbone.weight_count as f64;
            if options.memory_budget.is_some_and(|budget| min_bytes > budget as f64) {
                let reason = format!("the backbone needs over {:.0} MB of memory", min_bytes / 1e6);
                search.reject_backbone(backbone, reason);
            }
        }
        search
    }

    /// Returns the first candidate whose estimate fits the remaining time, and removes the earlier
    /// candidates. The estimate includes `probe_image_count` forward passes for a pending probe.
    pub(super) fn find_candidate(
        &self,
        search: &mut BackboneSearch,
        probe_image_count: usize,
    ) -> Option<BackboneCandidate> {
        let available_seconds = self.get_available_seconds();
        loop {
            let candidate = *search.candidates.front()?;
            let mut seconds =
                search.image_count as f64 * candidate.estimate_image_macs() / self.macs_per_second;
            if self.planner.options.time_budget.is_some() {
                let image_count = search.image_count + probe_image_count;
                seconds =
                    search.slowdown * candidate.estimate_seconds(image_count, self.macs_per_second);
                if candidate.size != search.loaded_size {
                    seconds += search.load_seconds;
                }
            }
            if seconds <= available_seconds || search.is_at_fallback() {
                return Some(candidate);
            }
            search.reject_for_time();
        }
    }
}
