//! Compares every kernel with the reference device, on every instruction set of this machine.

use flcnn_compute::Precision;
use flcnn_compute::conformance::{Case, generate_cases, generate_matrix_cases};
use flcnn_cpu::{Cpu, Isa};

use crate::print_uncaptured;

/// Runs all cases in both precisions on each (instruction set, thread count) of `configs`, and
/// prints each device's largest error.
fn assert_conformance(configs: impl IntoIterator<Item = (Isa, usize)>) {
    let mut devices = Vec::new();
    for (isa, thread_count) in configs {
        for precision in [Precision::F32, Precision::Auto] {
            devices.push((Cpu::with_isa(isa, thread_count, precision).unwrap(), precision));
        }
    }
    let mut max_errors = vec![0f32; devices.len()];
    for expected in generate_cases().map(Case::run_reference) {
        for ((cpu, precision), max_error) in devices.iter().zip(&mut max_errors) {
            let result = expected.check_device(cpu, *precision);
            *max_error = max_error.max(result.unwrap_or_else(|message| panic!("{message}")));
        }
    }
    for case in generate_matrix_cases() {
        for (cpu, precision) in &devices {
            case.check_device(cpu, *precision).unwrap_or_else(|message| panic!("{message}"));
        }
    }
    for ((cpu, precision), max_error) in devices.iter().zip(max_errors) {
        let config = (cpu.isa(), cpu.thread_count(), precision);
        let percent = 100.0 * max_error;
        print_uncaptured(&format!(
            "{config:?}: the largest error is {percent:.0}% of the tolerance"
        ));
    }
}

#[test]
fn every_instruction_set_matches_the_reference() {
    let (available, unavailable): (Vec<_>, Vec<_>) =
        Isa::ALL.into_iter().partition(|isa| isa.is_available());
    for isa in unavailable {
        print_uncaptured(&format!("skipped: this processor lacks {isa}"));
    }
    assert_conformance(available.into_iter().map(|isa| (isa, 2)));
}

#[test]
fn every_thread_count_matches_the_reference() {
    assert_conformance([1, 3, 7, 64].map(|thread_count| (Isa::best().unwrap(), thread_count)));
}
