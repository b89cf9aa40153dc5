//! Successive halving (Jamieson and Talwalkar 2016): each round drops the worse half of the
//! candidates.
//!
//! A trial runs a complete but shortened learning-rate schedule, because stopping a long schedule
//! early would favor small learning rates.

use std::fmt::Display;

use flcnn_runtime::Result;

use crate::events::CandidateReport;

/// The cost of each round, as a fraction of the cost of one full fit.
const ROUND_COST: f64 = 0.5;

/// One shortened fit of one candidate.
#[derive(Clone, Copy)]
pub struct Trial {
    /// The round, starting at 1.
    pub round: usize,
    pub candidate_index: usize,
    /// The fraction of a full fit to run.
    pub fraction: f64,
}

/// Returns the cost of all trials and the final fit, as a multiple of the cost of one full fit.
pub fn compute_cost_factor(candidate_count: usize) -> f64 {
    1.0 + ROUND_COST * f64::from(candidate_count.next_power_of_two().ilog2())
}

/// Returns a report for each of the `candidates`, one of them selected. `run_trial` returns the
/// validation accuracy, or `None` if the trial diverged. A tie selects the lower index.
pub fn run_successive_halving<T: Display>(
    candidates: &[T],
    mut run_trial: impl FnMut(&T, Trial) -> Result<Option<f64>>,
) -> Result<Vec<CandidateReport>> {
    let mut reports = Vec::from_iter(candidates.iter().map(|candidate| CandidateReport {
        name: candidate.to_string(),
        accuracies: Vec::new(),
        is_selected: false,
    }));
    let mut remaining = Vec::from_iter(0..candidates.len());
    let mut round = 1;
    while remaining.len() > 1 {
        let fraction = ROUND_COST / remaining.len() as f64;
        for &candidate_index in &remaining {
            let trial = Trial { round, candidate_index, fraction };
            let accuracy = run_trial(&candidates[candidate_index], trial)?;
            reports[candidate_index].accuracies.push(accuracy);
        }
        let get_accuracy = |index: &usize| reports[*index].accuracies[round - 1].unwrap_or(-1.0);
        remaining.sort_by(|a, b| get_accuracy(b).total_cmp(&get_accuracy(a)).then(a.cmp(b)));
        remaining.truncate(remaining.len().div_ceil(2));
        round += 1;
    }
    remaining.iter().for_each(|&index| reports[index].is_selected = true);
    Ok(reports)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_accurate_candidate_is_selected_at_the_estimated_cost() {
        for candidate_count in 2..12 {
            let mut total_cost = 1.0;
            // Candidate 0 diverges, and candidate 1 is the most accurate.
            let reports = run_successive_halving(&vec!["name"; candidate_count], |_, trial| {
                total_cost += trial.fraction;
                Ok((trial.candidate_index > 0).then_some(1.0 / trial.candidate_index as f64))
            });
            let reports = reports.unwrap();
            assert!((total_cost - compute_cost_factor(candidate_count)).abs() < 1e-9);
            for (index, report) in reports.iter().enumerate() {
                assert_eq!(report.is_selected, index == 1);
            }
            assert_eq!(reports[0].accuracies, [None]);
        }
    }
}
