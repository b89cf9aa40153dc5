"""Times flcnn and its peers alternately. Per-shape rows go to docs/performance.csv."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import flcnn_cli
import peers
from cases import BLOCKS, CASES, FLCNN_9, LARGE, Case
from peers import TorchSetting
from speed_table import record_row

AVX2 = {"FLCNN_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
WINDOW_SECONDS = 0.5
# A precision that runs this many times slower than the other, eagerly, is not compiled.
MAX_COMPILATION_SPEEDUP = 1.5
BULK_IMAGES = 256
PEER_BULK_BATCHES = (8, 64)

RateMeasurement = Callable[[], float]


@dataclass
class Benchmark:
    threads: int
    round_count: int
    cases: list[Case]
    settings: list[TorchSetting]
    ratios: dict[str, list[float]] = field(default_factory=dict)

    def measure_peak_gflops(self, threads: int) -> float:
        return max(flcnn_cli.run_probe("peak", threads, WINDOW_SECONDS) for _ in range(3))

    def prepare_cases(self, cases: list[Case]) -> Iterator[tuple[Case, Path]]:
        for case in cases:
            with tempfile.TemporaryDirectory() as directory:
                case.write_data(Path(directory))
                yield case, Path(directory)
            peers.reset_compiler()

    def measure_flcnn_rates(
        self, case: Case, directory: Path, threads: int, *options: str
    ) -> list[float]:
        """Returns the images/s of each stage in its second epoch, including augmentation."""
        stages = case.train(directory, "timed", 2, "--threads", threads, *options)["units"]
        return [
            case.batch_size * case.step_count / stage["epochs"][1]["seconds"] for stage in stages
        ]

    def measure_end_to_end_rate(self, case: Case, directory: Path) -> float:
        return self.measure_flcnn_rates(case, directory, self.threads, "--end-to-end")[0]

    def benchmark_cnn9(self) -> None:
        """Times an FLCNN-9 step in each PyTorch setting, and drops the much slower settings."""
        print_table_header("FLCNN-9 step", "images/s", "flcnn's speedup")
        for case, directory in self.prepare_cases([FLCNN_9]):
            model = Path(case.train(directory, "start", 0, "--end-to-end")["model"])
            rates: dict[str, RateMeasurement] = {
                "flcnn": partial(self.measure_end_to_end_rate, case, directory)
            }
            rates |= {
                str(s): create_rate_measurement(
                    peers.create_training_step(model, 0, case.batch_size, case.shape, s),
                    case.batch_size,
                )
                for s in self.settings
            }
            measured = self.measure_interleaved(rates)
            for name, rate in measured.items():
                print_row(name, f"{rate:.0f}", f"{measured['flcnn'] / rate:.2f}")
            best = max(measured[str(setting)] for setting in self.settings)
            self.settings = [s for s in self.settings if measured[str(s)] > best / 5]

    def create_peer_measurements(
        self, case: Case, model: Path, frozen_unit_count: int
    ) -> dict[str, RateMeasurement]:
        step = partial(
            peers.create_training_step, model, frozen_unit_count, case.batch_size, case.shape
        )
        return self.select_peer_settings(step, case.batch_size)

    def select_peer_settings(
        self, prepare: Callable[[TorchSetting], peers.Workload], image_count: int
    ) -> dict[str, RateMeasurement]:
        """Returns the eager settings, and the compiled ones that could be the fastest."""
        rates = {
            str(s): create_rate_measurement(prepare(s), image_count)
            for s in self.settings
            if not s.compiled
        }
        eager = {name: rate() for name, rate in rates.items()}
        for setting in (setting for setting in self.settings if setting.compiled):
            eager_rate = eager.get(str(replace(setting, compiled=False)), inf)
            if eager_rate * MAX_COMPILATION_SPEEDUP >= max(eager.values()):
                rates[str(setting)] = create_rate_measurement(prepare(setting), image_count)
        return rates

    def measure_interleaved(self, rates: dict[str, RateMeasurement]) -> dict[str, float]:
        rounds = [{name: rate() for name, rate in rates.items()} for _ in range(self.round_count)]
        return {name: median(measured[name] for measured in rounds) for name in rates}

    def benchmark_train(self) -> None:
        peak = self.measure_peak_gflops(self.threads)
        for case, directory in self.prepare_cases(self.cases):
            for options in (["--end-to-end"], []):
                stages = range(len(case.train(directory, "start", 0, *options)["units"]))
                models = [
                    directory / "start" / f"stage-{stage + 1}.safetensors" for stage in stages
                ]
                peer_rates = [
                    self.create_peer_measurements(case, models[stage], stage) for stage in stages
                ]
                flcnn_results, peer_results = [], []
                for _ in range(self.round_count):
                    flcnn_results.append(
                        self.measure_flcnn_rates(case, directory, self.threads, *options)
                    )
                    peer_results.append(
                        [{name: rate() for name, rate in s.items()} for s in peer_rates]
                    )
                for stage in stages:
                    rate = median(measured[stage] for measured in flcnn_results)
                    peer = {
                        n: median(measured[stage][n] for measured in peer_results)
                        for n in peer_rates[stage]
                    }
                    best = max(peer, key=peer.__getitem__)
                    kind = "end to end" if options else "unit by unit"
                    peak_fraction = rate * count_flops(models[stage], stage) / peak / 1e9
                    record_row(
                        "training",
                        case,
                        batch_size=case.batch_size,
                        stage="all" if options else stage + 1,
                        flcnn_images_per_second=round(rate),
                        pytorch_images_per_second=round(peer[best]),
                        pytorch_setting=best,
                        speedup=self.record_speedup(kind, rate / peer[best]),
                        percent_of_f32_peak=round(100 * peak_fraction),
                    )
                del peer_rates

    def benchmark_predict(self) -> None:
        peak = self.measure_peak_gflops(self.threads)
        for case, directory in self.prepare_cases(self.cases):
            model = Path(case.train(directory, "start", 0, "--end-to-end")["model"])
            for image_count, batch_sizes in ((1, (1,)), (BULK_IMAGES, PEER_BULK_BATCHES)):
                measured = self.measure_interleaved(
                    self.create_prediction_measurements(case, model, image_count, batch_sizes)
                )
                onnx, torch = (
                    max(r for n, r in measured.items() if n.startswith(p))
                    for p in ("onnx", "torch")
                )
                rate = measured["flcnn"]
                ratio = self.record_speedup(
                    "one image" if image_count == 1 else "bulk", rate / max(onnx, torch)
                )
                peak_fraction = rate * count_flops(model, None) / peak / 1e9
                record_row(
                    "prediction",
                    case,
                    batch_size=image_count,
                    flcnn_images_per_second=round(rate),
                    pytorch_images_per_second=round(torch),
                    onnx_runtime_images_per_second=round(onnx),
                    speedup=ratio,
                    percent_of_f32_peak=round(100 * peak_fraction),
                )

    def create_prediction_measurements(
        self, case: Case, model: Path, image_count: int, batch_sizes: tuple[int, ...]
    ) -> dict[str, RateMeasurement]:
        rates = {
            "flcnn": lambda: flcnn_cli.run_probe(
                "predict", self.threads, WINDOW_SECONDS, model, image_count
            )
        }
        for batch_size in batch_sizes:
            onnx = peers.create_onnx_prediction(model, batch_size, case.shape, self.threads)
            rates[f"onnx {batch_size}"] = create_rate_measurement(onnx, batch_size)
            torch = self.select_peer_settings(
                partial(peers.create_torch_prediction, model, batch_size, case.shape), batch_size
            )
            rates |= {f"torch {name} {batch_size}": rate for name, rate in torch.items()}
        return rates

    def benchmark_memory(self) -> None:
        print_table_header(f"{LARGE}, batch {LARGE.batch_size}", "peak MB of the process")
        for case, directory in self.prepare_cases([LARGE]):
            for name, options in (("unit by unit", []), ("end to end", ["--end-to-end"])):
                result = case.train(directory, "run", 1, "--threads", self.threads, *options)
                print_row(name, f"{result['peak_memory_bytes'] / 1e6:.0f}")
            # A fresh process for each, without the allocator settings, which retain memory.
            with mock.patch.dict(os.environ, GLIBC_TUNABLES=""):
                job = (Path(result["model"]), case.batch_size, case.shape, self.threads)
                peaks = {}
                for setting in (setting for setting in self.settings if not setting.compiled):
                    with multiprocessing.get_context("spawn").Pool(1) as pool:
                        peaks[setting] = pool.apply(peers.measure_peak_bytes, (*job, setting))
            best = min(peaks, key=peaks.__getitem__)
            print_row(f"PyTorch end to end, {best}", f"{peaks[best] / 1e6:.0f}")

    def benchmark_depth(self) -> None:
        print_table_header(
            "equal units of 6 x 32 channels", "MB of their weights", "peak MB of the process"
        )
        text = flcnn_cli.run_binary("flcnn", "recipe", "paper-21")
        start, unit = text.split("[[units]]")[:2]
        unit = unit.replace('{ type = "max-pool", size = 2 },', "")
        unit += 'head = [{ type = "global-average-pool" }]\n'
        for case, directory in self.prepare_cases([FLCNN_9]):
            for count in (3, 12):
                (directory / "deep.toml").write_text(start + f"[[units]]{unit}" * count)
                deep = replace(case, recipe=str(directory / "deep"), widths=(32,) * count)
                result = deep.train(directory, "run", 1, "--threads", self.threads)
                weights = 4 * flcnn_cli.run_json("show", result["model"])["parameters"]
                print_row(count, f"{weights / 1e6:.1f}", f"{result['peak_memory_bytes'] / 1e6:.0f}")

    def benchmark_scaling(self) -> None:
        print_table_header(
            f"{self.threads} threads against 1", "flcnn speedup", "arithmetic speedup", "efficiency"
        )
        for case, directory in self.prepare_cases([FLCNN_9]):
            for name, options in (("end to end", ["--end-to-end"]), ("unit by unit", [])):
                flcnn_results, arithmetic_speedups = [], []
                for _ in range(3 * self.round_count):
                    single_thread, all_threads = (
                        sum(1 / r for r in self.measure_flcnn_rates(case, directory, t, *options))
                        for t in (1, self.threads)
                    )
                    flcnn_results.append(single_thread / all_threads)
                    single_thread, all_threads = (
                        flcnn_cli.run_probe("peak", t, WINDOW_SECONDS) for t in (1, self.threads)
                    )
                    arithmetic_speedups.append(all_threads / single_thread)
                print_row(
                    name,
                    f"{median(flcnn_results):.2f}",
                    f"{median(arithmetic_speedups):.2f}",
                    f"{median(flcnn_results) / median(arithmetic_speedups):.0%}",
                )

    def record_speedup(self, kind: str, ratio: float) -> str:
        self.ratios.setdefault(kind, []).append(ratio)
        return f"{ratio:.2f}"


def create_rate_measurement(workload: peers.Workload, image_count: int) -> RateMeasurement:
    def rate() -> float:
        measured = image_count * peers.measure_call_rate(workload, WINDOW_SECONDS)
        # The peer's threads spin for a while, and would slow the next measurement.
        time.sleep(0.1)
        return measured

    return rate


def count_flops(model: Path, frozen_unit_count: int | None) -> int:
    """Returns direct-convolution FLOPs per image: of training, or of prediction for None."""
    summary = flcnn_cli.run_json("show", model)
    layers = [
        layer["multiplications"]
        for part in summary["units"] + summary["heads"]
        for layer in part["layers"]
    ]
    if frozen_unit_count is None:
        return 2 * sum(layers)
    frozen_layer_count = sum(len(unit["layers"]) for unit in summary["units"][:frozen_unit_count])
    first, *rest = filter(None, layers[frozen_layer_count:])
    return int(2 * (sum(layers[:frozen_layer_count]) + 2 * first + 3 * sum(rest)))


def print_table_header(*header: str) -> None:
    print()
    print_row(*header)
    print_row(*("---" for _ in header))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parts = ["cnn9", "train", "predict", "memory", "depth", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="parts to run")
    parser.add_argument("--cases", nargs="+", type=int, help="indices")
    parser.add_argument(
        "--blocks", action="store_true", help="use the residual, ResNeXt and Inception cases"
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    parser.add_argument("--f32", action="store_true", help="do not try the peer in bf16")
    parser.add_argument("--avx2", action="store_true", help="restrict flcnn and PyTorch to AVX2")
    options = parser.parse_args()

    peers.restart_with_environment(AVX2 if options.avx2 else {})
    flcnn_cli.build_binaries()
    peers.configure_torch(options.threads)
    settings = [
        TorchSetting(bf16, compiled) for bf16 in (False, True) for compiled in (False, True)
    ]
    settings = [s for s in settings if not (s.compiled and options.eager or s.bf16 and options.f32)]
    cases = BLOCKS if options.blocks else CASES
    cases = [cases[index] for index in options.cases or range(len(cases))]
    bench = Benchmark(options.threads, options.rounds, cases, settings)
    isa = flcnn_cli.run_json("devices")["cpu"]["isa"]
    print(
        f"{isa}, {bench.threads} threads,",
        f"f32 peak {bench.measure_peak_gflops(bench.threads):.0f} GFLOP/s",
    )
    for part in parts:
        if part in options.only:
            getattr(bench, f"benchmark_{part}")()
    if bench.ratios:
        print_table_header("ratio to the fastest peer", "geometric mean", "minimum")
    for kind, ratios in bench.ratios.items():
        print_row(kind, f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}")


if __name__ == "__main__":
    main()
