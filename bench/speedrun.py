"""Times the recipe `fast` against 8 in-memory PyTorch epochs of the speedrun network.

The speed of a shared machine drifts within minutes. So `fast` is paused every few seconds for some
PyTorch steps, and both run under the same conditions.
"""

import argparse
import json
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import mean

import flcnn_cli
import peers
from cases import Case
from peers import TorchSetting
from speed import Benchmark, RateMeasurement, print_row, print_table_header

IMAGE_COUNT = 8 * 50_000
BATCH_SIZES = (125, 250)
THREADS = 2
TIME_SLICE_SECONDS = 10


def select_fastest_peer() -> tuple[str, RateMeasurement]:
    settings = [
        TorchSetting(bf16, compiled) for bf16 in (True, False) for compiled in (False, True)
    ]
    bench = Benchmark(THREADS, round_count=3, cases=[], settings=settings)
    case = Case("speed-run", (24, 256), (32, 32, 3), batch_size=50, step_count=1)
    rates: dict[str, RateMeasurement] = {}
    with tempfile.TemporaryDirectory() as directory:
        case.write_data(Path(directory))
        model = Path(case.train(Path(directory), "start", 0)["model"])
        for batch_size in BATCH_SIZES:
            step = partial(peers.create_training_step, model, 1, batch_size, case.shape)
            candidates = bench.select_peer_settings(step, batch_size)
            rates |= {f"{name}, batch {batch_size}": rate for name, rate in candidates.items()}
    medians = bench.measure_interleaved(rates)
    best = max(medians, key=medians.__getitem__)
    return best, rates[best]


def run_interleaved(
    process: subprocess.Popen[str], measure_peer_rate: RateMeasurement
) -> tuple[float, list[float]]:
    """Returns the seconds for which `process` ran, and the peer's images/s in each pause."""
    seconds = 0.0
    rates = []
    while process.poll() is None:
        start_time = time.perf_counter()
        process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(TIME_SLICE_SECONDS)
        process.send_signal(signal.SIGSTOP)
        seconds += time.perf_counter() - start_time
        # The first step after a pause has cold caches.
        measure_peer_rate()
        rates.append(measure_peer_rate())
    return seconds, rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("run", type=Path, help="a new directory")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    peers.restart_with_environment({})
    peers.configure_torch(THREADS)
    flcnn_cli.build_binaries()
    setting, measure_peer_rate = select_fastest_peer()
    process = flcnn_cli.start_binary(
        "flcnn",
        *("train", arguments.cifar10, "--recipe", "fast", "--val-fraction", 0, "--json"),
        *("--threads", THREADS, "--seed", arguments.seed, "-o", arguments.run),
    )
    seconds, rates = run_interleaved(process, measure_peer_rate)
    accuracy = json.loads(flcnn_cli.wait_for_output(process))["test_accuracy"]
    peer_seconds = IMAGE_COUNT / mean(rates)
    print_table_header("accuracy", "flcnn, seconds", "PyTorch, seconds", "its setting", "ratio")
    print_row(
        f"{accuracy:.2%}",
        f"{seconds:.0f}",
        f"{peer_seconds:.0f}",
        setting,
        f"{peer_seconds / seconds:.2f}",
    )


if __name__ == "__main__":
    main()
