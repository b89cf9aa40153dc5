"""Times one ridge regression on 50,000 × 8,192 features of CIFAR-10, by flcnn and by its peers."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import flcnn_cli
import hpelm
import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, cho_factor, cho_solve
from sklearn.linear_model import Ridge

Floats = NDArray[np.float32]
TRAIN_COUNT = 50_000
CLASS_COUNT = 10
PENALTY = 0.03


def extract_features(data: Path, directory: Path) -> tuple[Floats, NDArray[np.uint8]]:
    """Returns the standardised features and the labels of the training and then the test images."""
    files = [*sorted(data.glob("data_batch_*.bin")), data / "test_batch.bin"]
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
    (directory / "images").mkdir()
    for index, record in enumerate(records):
        pixels = record[1:].reshape(3, -1).T.tobytes()
        (directory / "images" / f"{index:05}.pnm").write_bytes(b"P6 32 32 255\n" + pixels)
    flcnn_cli.run_json(
        "train", data, "--recipe", flcnn_cli.RECIPES / "features.toml", "-o", directory / "run"
    )
    flcnn_cli.run_binary(
        "flcnn",
        "predict",
        directory / "run",
        directory / "images",
        "--features",
        directory / "x.npy",
    )
    x = np.load(directory / "x.npy")
    x -= x[:TRAIN_COUNT].mean(0, np.float64)
    x /= np.sqrt(np.square(x[:TRAIN_COUNT]).mean(0, np.float64)).clip(1e-6)
    return x, records[:, 0]


def fit_with_scipy(x: Floats, y: Floats) -> Floats:
    gram = blas.ssyrk(1.0, x.T)
    gram[np.diag_indices_from(gram)] += PENALTY * len(x)
    return cho_solve(cho_factor(gram, overwrite_a=True, check_finite=False), x.T @ y)


def fit_with_scikit_learn(x: Floats, y: Floats) -> Floats:
    ridge = Ridge(PENALTY * len(x), fit_intercept=False, copy_X=False, solver="cholesky")
    return ridge.fit(x, y).coef_.T


def fit_with_hpelm(x: Floats, y: Floats) -> Floats:
    elm = hpelm.ELM(x.shape[1], CLASS_COUNT, batch=5000, precision="single", norm=PENALTY * len(x))
    # The features are precomputed, so hpelm's hidden layer is replaced by the identity.
    elm.add_neurons(x.shape[1], "lin")
    elm.nnet._project = lambda rows: rows
    elm.train(x, y)
    return elm.nnet.get_B()


def time_fit(fit: Callable[[Floats, Floats], Floats], x: Floats, y: Floats) -> tuple[float, Floats]:
    start_time = time.perf_counter()
    weights = fit(x, y)
    return time.perf_counter() - start_time, weights


def fit_with_flcnn(directory: Path, threads: int) -> tuple[float, Floats]:
    seconds = flcnn_cli.run_probe("ridge", threads, directory, PENALTY)
    return seconds, np.fromfile(directory / "weights", np.float32).reshape(-1, CLASS_COUNT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of CIFAR-10's binary batches")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    flcnn_cli.build_binaries()

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        x, labels = extract_features(options.data, directory)
        x[:TRAIN_COUNT].tofile(directory / "rows")
        labels[:TRAIN_COUNT].tofile(directory / "labels")
        y = np.eye(CLASS_COUNT, dtype=np.float32)[labels[:TRAIN_COUNT]]
        fits = {
            "flcnn": partial(fit_with_flcnn, directory, os.cpu_count() or 1),
            "SciPy's syrk and Cholesky": partial(time_fit, fit_with_scipy, x[:TRAIN_COUNT], y),
            "scikit-learn": partial(time_fit, fit_with_scikit_learn, x[:TRAIN_COUNT], y),
            "hpelm": partial(time_fit, fit_with_hpelm, x[:TRAIN_COUNT], y),
        }
        rounds = [[fit() for fit in fits.values()] for _ in range(options.rounds)]

    print("| | seconds | flcnn's speedup | test accuracy |\n|---|---|---|---|")
    flcnn_seconds = median(results[0][0] for results in rounds)
    for name, results in zip(fits, zip(*rounds, strict=True), strict=True):
        seconds = median(seconds for seconds, _ in results)
        # The features are centred and the classes balanced, so a bias would change no prediction.
        accuracy = np.mean((x[TRAIN_COUNT:] @ results[0][1]).argmax(1) == labels[TRAIN_COUNT:])
        print(f"| {name} | {seconds:.1f} | {seconds / flcnn_seconds:.2f} | {accuracy:.2%} |")


if __name__ == "__main__":
    main()
