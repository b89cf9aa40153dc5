"""Trains recipes on an NVIDIA GPU, and checks repeatability, resuming and agreement with the CPU.

It needs NumPy, but no network, and with FLCNN_BINARIES no Rust.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import flcnn_cli

POLL_INTERVAL_SECONDS = 0.01
COLUMNS = [
    "Recipe",
    "GPU: accuracy, seconds",
    "CPU: accuracy, seconds",
    "Second run",
    "Resumed run",
    "Equal predictions",
    "Largest probability difference",
]


def run_timed(*arguments: object) -> tuple[Any, str]:
    """Returns the command's JSON, and its test accuracy and wall-clock seconds as a table cell."""
    start_time = time.perf_counter()
    result = flcnn_cli.run_json(*arguments)
    return result, f"{result['test_accuracy']:.2%}, {time.perf_counter() - start_time:.1f}"


def kill_and_resume(arguments: list[object], run_directory: Path) -> None:
    """Kills a run as soon as it has written a checkpoint, and resumes it to its end."""
    process = flcnn_cli.start_binary(
        "flcnn", *arguments, "-o", run_directory, "--checkpoint-every", "100ms"
    )
    while process.poll() is None and not any(run_directory.glob("state/stage-*/[!.]*")):
        time.sleep(POLL_INTERVAL_SECONDS)
    process.kill()
    _, errors = process.communicate()
    if process.returncode >= 0:
        raise RuntimeError(f"{process.args!r} exited before its first checkpoint:\n{errors}")
    flcnn_cli.run_json("train", "--resume", run_directory, "--device", "cuda")


def predict_images(model: Path, images: Path, device: str) -> list[Any]:
    output = flcnn_cli.run_binary("flcnn", "predict", model, images, "--device", device, "--json")
    return [json.loads(line) for line in output.splitlines()]


def compare_predictions(model: Path, images: Path) -> list[str]:
    """Returns two cells: the count of equal classes, and their largest probability difference."""
    on_cpu = predict_images(model, images, "cpu")
    on_gpu = predict_images(model, images, "cuda")
    differences = [
        abs(cpu["probability"] - gpu["probability"])
        for cpu, gpu in zip(on_cpu, on_gpu, strict=True)
        if cpu["class"] == gpu["class"]
    ]
    return [f"{len(differences)} of {len(on_cpu)}", f"{max(differences):.3f}"]


def check_recipe(recipe: str, options: argparse.Namespace, directory: Path) -> list[str]:
    """Returns one cell for each of COLUMNS."""
    arguments: list[object] = ["train", options.data, "--recipe", recipe]
    gpu_arguments = [*arguments, "--device", "cuda"]
    result, gpu_cell = run_timed(*gpu_arguments, "-o", directory / "first")
    model = Path(result["model"])
    cpu_cell = "not run"
    if recipe in options.cpu_recipes:
        _, cpu_cell = run_timed(*arguments, "--device", "cpu", "-o", directory / "cpu")
    flcnn_cli.run_json(*gpu_arguments, "-o", directory / "second")
    kill_and_resume(gpu_arguments, directory / "resumed")
    comparisons = [
        "identical"
        if (directory / run / model.name).read_bytes() == model.read_bytes()
        else "DIFFERS"
        for run in ("second", "resumed")
    ]
    return [recipe, gpu_cell, cpu_cell, *comparisons, *compare_predictions(model, options.images)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with a test split")
    parser.add_argument("images", type=Path, help="a directory of image files to predict")
    parser.add_argument("--recipes", nargs="+", default=["fast", "least-squares"])
    parser.add_argument(
        "--cpu-recipes", nargs="+", default=[], help="recipes to also train on the CPU"
    )
    options = parser.parse_args()
    flcnn_cli.build_binaries()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    has_difference = False
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as directory:
            cells = check_recipe(recipe, options, Path(directory))
        print(f"| {' | '.join(cells)} |", flush=True)
        has_difference |= "DIFFERS" in cells
    raise SystemExit(has_difference)


if __name__ == "__main__":
    main()
