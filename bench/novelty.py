"""Measures how well the novelty score of a default run detects unrelated images and unseen classes.

Each dataset has the directories `train` and `test`, with one directory per class. The threshold of
the detection rates flags 5% of a dataset's own test images.
"""

import argparse
import glob
import json
import tempfile
from pathlib import Path

import flcnn_cli
import numpy as np
from numpy.typing import NDArray

FALSE_ALARM_RATE = 0.05
SYNTHETIC_SIDE = 256
SYNTHETIC_COUNT = 20
# One class in this many is left out, and at least one.
UNSEEN_CLASS_STEP = 6


def predict_novelty(run: Path, *paths: Path) -> NDArray[np.float64]:
    output = flcnn_cli.run_binary("flcnn", "predict", run, *paths, "--json")
    return np.array([json.loads(line)["novelty"] for line in output.splitlines()])


def write_synthetic_images(directory: Path) -> list[Path]:
    """Returns an array file of blank frames from black to white, and one of uniform noise."""
    shape = (SYNTHETIC_COUNT, SYNTHETIC_SIDE, SYNTHETIC_SIDE, 3)
    levels = np.linspace(0, 255, SYNTHETIC_COUNT).astype(np.uint8).reshape(-1, 1, 1, 1)
    np.savez(directory / "blank.npz", x=np.broadcast_to(levels, shape))
    np.savez(directory / "noise.npz", x=np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    return [directory / "blank.npz", directory / "noise.npz"]


def format_detection_rate(scores: NDArray[np.float64], own_scores: NDArray[np.float64]) -> str:
    return f"{np.mean(scores > np.quantile(own_scores, 1 - FALSE_ALARM_RATE)):.1%}"


def measure_unseen_classes(dataset: Path, run: Path) -> str:
    classes = sorted((dataset / "test").iterdir())
    unseen = classes[::UNSEEN_CLASS_STEP]
    exclusions = [f"--exclude=*/{glob.escape(directory.name)}" for directory in unseen]
    if not run.exists():
        flcnn_cli.run_json("train", dataset, *exclusions, "-o", run)
    own_scores = predict_novelty(run, *(path for path in classes if path not in unseen))
    return format_detection_rate(predict_novelty(run, *unseen), own_scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the directory for the runs, which are reused")
    parser.add_argument("datasets", type=Path, nargs="+")
    options = parser.parse_args()
    flcnn_cli.build_binaries()
    print(
        "| Dataset | Own, at the stored threshold | Other datasets | Blank | Noise | Unseen class |"
    )
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        synthetic_files = write_synthetic_images(Path(directory))
        for dataset in options.datasets:
            run = options.runs / dataset.name
            if not run.exists():
                flcnn_cli.run_json("train", dataset, "-o", run)
            own_scores = predict_novelty(run, dataset / "test")
            others = [other / "test" for other in options.datasets if other != dataset]
            cells = [dataset.name, f"{np.mean(own_scores > 1):.1%}"]
            for paths in (others, *([file] for file in synthetic_files)):
                cells.append(format_detection_rate(predict_novelty(run, *paths), own_scores))
            cells.append(measure_unseen_classes(dataset, options.runs / f"{dataset.name}-unseen"))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
