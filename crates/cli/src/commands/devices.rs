//! `flcnn devices`: lists the compute devices, and runs their self-test.

use std::io;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use flcnn::session::{ComputeOptions, DeviceChoice};
use flcnn::{Cuda, Device, GpuInfo, Isa, Precision, Ranks, list_gpus};
use flcnn_compute::conformance::{generate_cases, generate_matrix_cases};
use serde::Serialize;
use serde_json::json;

use crate::compute::{CUDA_ERROR_CONTEXT, ComputeArgs, start_session};
use crate::output::{print_json, print_line};

#[derive(Args)]
pub struct DevicesCommand {
    /// Test every operation of each device against the reference implementation
    #[arg(long)]
    self_test: bool,
    #[command(flatten)]
    compute: ComputeArgs,
}

#[derive(Default, Serialize)]
struct SelfTestReport {
    devices: Vec<String>,
    #[serde(rename = "passed")]
    passed_count: usize,
    failures: Vec<String>,
    /// The largest error of a passed case, as a fraction of its tolerance.
    largest_error: f32,
}

impl DevicesCommand {
    pub fn run(self, json: bool) -> Result<()> {
        let options @ ComputeOptions { device, precision, .. } = self.compute.to_options();
        let cpu = start_session(options, None, &Ranks::default())?.cpu;
        let available_isas = Isa::ALL.into_iter().filter(|isa| isa.is_available());
        let isa_names = Vec::from_iter(available_isas.map(|isa| isa.to_string()));
        // The smoke test in `Cuda::new` stops at the first failure; the self-test reports all.
        let open_gpu = if self.self_test { Cuda::new_unchecked } else { Cuda::new };
        let cuda = match device {
            DeviceChoice::Auto => open_gpu(precision).map_err(|error| error.to_string()),
            DeviceChoice::Cpu => Err("--device is cpu".into()),
            DeviceChoice::Cuda => Ok(open_gpu(precision).context(CUDA_ERROR_CONTEXT)?),
        };
        let tested_cpu = (device != DeviceChoice::Cuda).then_some(&cpu as &dyn Device);
        let tested_devices =
            Vec::from_iter(tested_cpu.into_iter().chain(cuda.iter().map(|cuda| cuda as _)));
        let self_test = self.self_test.then(|| run_self_test(&tested_devices, precision));
        let gpus = list_gpus().unwrap_or_default();
        let no_gpu_reason = cuda.as_ref().err();
        if json {
            let gpus =
                gpus.iter().map(|gpu| json!({ "name": gpu.name, "bytes": gpu.memory_bytes }));
            print_json(&json!({
                "cpu": { "isa": cpu.isa().to_string(), "available": isa_names, "threads": cpu.thread_count() },
                "gpus": Vec::from_iter(gpus),
                "no_gpu": no_gpu_reason,
                "self_test": self_test,
            }))?;
        } else {
            print_line(cpu.name())?;
            print_line(format_args!(
                "instruction sets of this processor: {}",
                isa_names.join(", ")
            ))?;
            for GpuInfo { name, memory_bytes, .. } in &gpus {
                print_line(format_args!("cuda ({name}, {})", ByteSize(*memory_bytes as u64)))?;
            }
            if let Some(reason) = no_gpu_reason {
                print_line(format_args!("no GPU is used: {reason}"))?;
            }
            self_test.iter().try_for_each(SelfTestReport::print)?;
        }
        let has_passed = self_test.is_none_or(|report| report.failures.is_empty());
        ensure!(has_passed, "a device failed the self-test");
        Ok(())
    }
}

fn run_self_test(devices: &[&dyn Device], precision: Precision) -> SelfTestReport {
    let names = devices.iter().map(|device| device.name()).collect();
    let mut report = SelfTestReport { devices: names, ..SelfTestReport::default() };
    for expected in generate_cases().map(|case| case.run_reference()) {
        devices
            .iter()
            .for_each(|&device| report.add_result(expected.check_device(device, precision)));
    }
    for case in generate_matrix_cases() {
        devices.iter().for_each(|&device| report.add_result(case.check_device(device, precision)));
    }
    report
}

impl SelfTestReport {
    fn add_result(&mut self, result: Result<f32, String>) {
        match result {
            Ok(error) => {
                self.passed_count += 1;
                self.largest_error = self.largest_error.max(error);
            }
            Err(failure) => self.failures.push(failure),
        }
    }

    fn print(&self) -> io::Result<()> {
        self.failures.iter().try_for_each(print_line)?;
        print_line(format_args!(
            "self-test of {}: {} passed, {} failed; the largest error is {:.0}% of its tolerance",
            self.devices.join(" and "),
            self.passed_count,
            self.failures.len(),
            100.0 * self.largest_error
        ))
    }
}
