"""Trains FLCNN-9 on CIFAR-10 at both precisions, with three seeds, and compares test accuracies."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean

import flcnn_cli

PRECISIONS = ("auto", "f32")
SEEDS = (0, 1, 2)


def measure_accuracies(
    data: Path, epochs: int, threads: int, seed: int, precision: str
) -> list[float]:
    """Trains one model at `precision`, and returns its test accuracy at each of PRECISIONS."""
    with tempfile.TemporaryDirectory() as run:
        recipe = flcnn_cli.ROOT / "examples" / "plain-9.toml"
        options = ["--recipe", recipe, "--epochs", epochs, "--val-fraction", 0, "--seed", seed]
        flcnn_cli.run_json(
            "train", data, *options, "--threads", threads, "--precision", precision, "-o", run
        )
        score = partial(flcnn_cli.run_json, "eval", run, data, "--threads", threads, "--precision")
        return [score(scoring_precision)["accuracy"] for scoring_precision in PRECISIONS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of CIFAR-10's binary batches")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--threads", type=int, default=1, help="per run; two runs train concurrently"
    )
    options = parser.parse_args()
    flcnn_cli.build_binaries()

    results: dict[str, list[float]] = {precision: [] for precision in PRECISIONS}
    with ThreadPoolExecutor(len(PRECISIONS)) as pool:
        for seed in SEEDS:
            train = partial(measure_accuracies, options.data, options.epochs, options.threads, seed)
            for precision, scores in zip(PRECISIONS, pool.map(train, PRECISIONS), strict=True):
                results[precision].append(scores[PRECISIONS.index(precision)])
                auto, f32 = scores
                print(
                    f"seed {seed}, trained in {precision}: {auto:.2%} in auto, {f32:.2%} in f32",
                    flush=True,
                )
    for precision, scores in results.items():
        print(f"mean in {precision}: {mean(scores):.2%}")


if __name__ == "__main__":
    main()
