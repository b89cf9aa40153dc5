"""Benchmarks `flcnn-9` on several ranks. It needs Open MPI.

speed    one rank against two, each with one thread
traffic  the bytes of a step between two hosts, and the time of a step with a rank's batch shard
kills    kills the rank of one of two hosts at random times, and resumes
"""

import argparse
import json
import math
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flcnn_cli
from hosts import Hosts, create_two_hosts

FLCNN_9 = ("--recipe", "flcnn-9", "--mirror", "on")
BATCH_SIZE = 250
SHARED_MEMORY = ("mpirun", "--allow-run-as-root", "-n", "2")


def start_training(launcher: Sequence[str], *arguments: object) -> subprocess.Popen[str]:
    return flcnn_cli.start_binary(
        "flcnn", "train", *arguments, "--threads", 1, "--json", launcher=launcher
    )


def train(launcher: Sequence[str], *arguments: object) -> Any:
    return json.loads(flcnn_cli.wait_for_output(start_training(launcher, *arguments)))


def measure_speed(data: Path, scratch_directory: Path, epochs: float, seeds: int) -> None:
    print("| Seed | Seconds: one rank, two | Ratio | Test accuracy: one rank, two |")
    for seed in range(seeds):
        seconds, accuracies = [], []
        for launcher in ((), SHARED_MEMORY):
            options = (
                "--epochs",
                epochs,
                "--seed",
                seed,
                "-o",
                tempfile.mkdtemp(dir=scratch_directory),
            )
            start_time = time.perf_counter()
            accuracies.append(train(launcher, data, *FLCNN_9, *options)["test_accuracy"])
            seconds.append(time.perf_counter() - start_time)
        times = f"{seconds[0]:.1f}, {seconds[1]:.1f} | {seconds[0] / seconds[1]:.2f}"
        print(f"| {seed} | {times} | {accuracies[0]:.2%}, {accuracies[1]:.2%} |", flush=True)


def measure_stage_bytes(hosts: Hosts, *arguments: object) -> tuple[list[int], int]:
    """Returns the bytes that host 2 sends in each stage, and the training image count."""
    previous_bytes = hosts.read_sent_bytes(2)
    stage_bytes = []
    process = start_training(hosts.build_mpirun_command(), *arguments)
    for line in process.stderr or ():
        if " done in " in line:
            stage_bytes.append(hosts.read_sent_bytes(2) - previous_bytes)
            previous_bytes += stage_bytes[-1]
    return stage_bytes, json.loads(flcnn_cli.wait_for_output(process))["images"]["train"]


def measure_traffic(data: Path, scratch_directory: Path) -> None:
    def options(*extra_options: object) -> list[object]:
        return [data, *FLCNN_9, "-o", tempfile.mkdtemp(dir=scratch_directory), *extra_options]

    for mode_options in ([], ["--end-to-end"]):
        with create_two_hosts(scratch_directory) as hosts:
            # The first run fills the caches. The other two differ only in their step counts.
            epoch_fractions = (0.01, 0.01, 0.25)
            _, (short_run_bytes, image_count), (long_run_bytes, _) = (
                measure_stage_bytes(hosts, *options(*mode_options, "--epochs", epoch_fraction))
                for epoch_fraction in epoch_fractions
            )
        steps = [
            math.ceil(math.ceil(image_count / BATCH_SIZE) * epoch_fraction)
            for epoch_fraction in epoch_fractions
        ]
        per_step = [
            (b - a) / (steps[2] - steps[1]) / 1e6
            for a, b in zip(short_run_bytes, long_run_bytes, strict=True)
        ]
        print(
            *mode_options, "MB sent in a step:", *(f"{size:.2f}" for size in per_step), flush=True
        )
        for world_size in (1, 8, 64):
            batch_size = round(BATCH_SIZE / world_size)
            count = 20 if world_size == 1 else 100
            epoch_fraction = count / math.ceil(image_count / batch_size)
            stages = train(
                (), *options(*mode_options, "-b", batch_size, "--epochs", epoch_fraction)
            )["units"]
            per_step = [1e3 * stage["epochs"][0]["seconds"] / count for stage in stages]
            print(
                f"  ms for {batch_size} images:", *(f"{time:.1f}" for time in per_step), flush=True
            )


def check_resume_after_kills(data: Path, scratch_directory: Path, count: int) -> None:
    options = [
        data,
        "--recipe",
        flcnn_cli.FIXTURES / "mixed.toml",
        "--checkpoint-every",
        "50ms",
        "-o",
    ]
    rng = random.Random(0)
    kill_count = 0
    with create_two_hosts(scratch_directory) as hosts:
        uninterrupted = train(hosts.build_mpirun_command(), *options, scratch_directory / "whole")
        while kill_count < count:
            run = Path(tempfile.mkdtemp(dir=scratch_directory))
            process = start_training(hosts.build_mpirun_command(), *options, run)
            run_json_path = run / "state" / "run.json"
            while not run_json_path.exists() and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.8 * uninterrupted["seconds"]))
            host = rng.choice([1, 2])
            stage = len(json.loads(run_json_path.read_text())["stages"]) + 1
            for pid in hosts.list_rank_pids(host):
                os.kill(pid, signal.SIGKILL)
            kill_time = time.perf_counter()
            process.communicate(timeout=60)
            if process.returncode == 0:
                continue
            stop_seconds = time.perf_counter() - kill_time
            kill_count += 1
            assert not hosts.list_rank_pids(1) and not hosts.list_rank_pids(2), (
                "a rank outlived the kill"
            )
            uses_two_ranks = kill_count % 3 > 0
            result = train(hosts.build_mpirun_command() if uses_two_ranks else (), "--resume", run)
            is_identical = (
                Path(result["model"]).read_bytes() == Path(uninterrupted["model"]).read_bytes()
            )
            print(
                f"host {host}, stage {stage}: all stopped in {stop_seconds:.1f} s;",
                f"resumed on {1 + uses_two_ranks}:",
                "the same bytes" if is_identical else f"{result['test_accuracy']:.2%}",
                f"(uninterrupted: {uninterrupted['test_accuracy']:.2%})",
                flush=True,
            )
            assert is_identical or not uses_two_ranks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=("speed", "traffic", "kills"))
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=12)
    arguments = parser.parse_args()
    flcnn_cli.build_binaries("--features", "flcnn-cli/mpi")
    with tempfile.TemporaryDirectory() as scratch_directory:
        if arguments.benchmark == "speed":
            measure_speed(
                arguments.data, Path(scratch_directory), arguments.epochs, arguments.seeds
            )
        elif arguments.benchmark == "traffic":
            measure_traffic(arguments.data, Path(scratch_directory))
        else:
            check_resume_after_kills(arguments.data, Path(scratch_directory), arguments.kills)


if __name__ == "__main__":
    main()
