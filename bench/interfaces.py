"""Times each job through the command, the Rust library and Python, against a peer.

The images are PNG files of the built-in sample. The command and the library's examples are timed as
whole processes. Python and the peers are timed from after their imports, but load their models
in each round. Each figure is the minimum of its rounds. It needs the wheel of this checkout.
"""

import gzip
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import flcnn
import flcnn_cli
import numpy as np
import onnxruntime
import torch
import torch_reference
from numpy.typing import NDArray
from PIL import Image
from sklearn.svm import SVC

SAMPLE = flcnn_cli.ROOT / "crates" / "data" / "assets" / "fashion-mnist"
SIZES = (100, 3000)
SECONDS_PER_ROW = 4
Workload = Callable[[], object]
run_indices = itertools.count()


def write_class_directories(image_count: int, first_index: int = 0) -> Path:
    directory = Path(f"images-{first_index}-{image_count}")
    pixels, labels = (
        np.frombuffer(gzip.decompress((SAMPLE / name).read_bytes()), np.uint8, offset=header)
        for name, header in [("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8)]
    )
    for index in range(first_index, first_index + image_count):
        (directory / f"c{labels[index]}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.reshape(-1, 28, 28)[index])
        image.save(directory / f"c{labels[index]}" / f"{index}.png")
    return directory


def measure_row(
    job: str,
    command: Workload,
    library: Workload | None,
    python: Workload,
    peer: Workload | None,
    min_round_count: int = 3,
) -> None:
    workloads = (command, library, python, peer)
    start_time = time.perf_counter()
    seconds: list[list[float]] = [[] for _ in workloads]
    while len(seconds[0]) < min_round_count or (
        len(seconds[0]) < 20 and time.perf_counter() < start_time + SECONDS_PER_ROW
    ):
        for workload, timings in zip(workloads, seconds, strict=True):
            if workload:
                round_start_time = time.perf_counter()
                workload()
                timings.append(time.perf_counter() - round_start_time)
    cells = (f"{min(timings):.3g}" if timings else "" for timings in seconds)
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def read_images(files: list[Path]) -> NDArray[np.float32]:
    return np.stack([np.asarray(Image.open(file), np.float32)[None] / 255 for file in files])


def time_training(directory: Path, image_count: int) -> None:
    files = sorted(directory.glob("*/*"))
    labels = [file.parent.name for file in files]
    measure_row(
        f"Train with defaults, {image_count} images",
        lambda: flcnn_cli.run_json("train", directory, "-o", f"run-{next(run_indices)}"),
        lambda: flcnn_cli.run_binary("examples/train", directory, "model"),
        lambda: flcnn.Classifier(verbose=False).fit(directory).save("model"),
        lambda: SVC().fit(read_images(files).reshape(image_count, -1), labels),
    )
    options = ("--recipe", "flcnn-9", "--epochs", 1, "--mirror", "off")
    model = flcnn.Classifier("flcnn-9", epochs=1, mirror=False, verbose=False)
    measure_row(
        f"Train `flcnn-9` for one epoch, {image_count} images",
        lambda: flcnn_cli.run_json("train", directory, *options, "-o", f"run-{next(run_indices)}"),
        None,
        lambda: model.fit(directory).save("flcnn-9"),
        None,
    )


def predict_with_onnx(files: list[Path]) -> None:
    session = onnxruntime.InferenceSession("flcnn-9.onnx")
    for first_index in range(0, len(files), 64):
        session.run(None, {"image": read_images(files[first_index : first_index + 64])})


def time_prediction(files: list[Path]) -> None:
    measure_row(
        f"Predict with FLCNN-9, {len(files)} images",
        partial(flcnn_cli.run_binary, "flcnn", "predict", "flcnn-9", *files),
        partial(flcnn_cli.run_binary, "examples/predict", "flcnn-9", *files),
        lambda: flcnn.load("flcnn-9").predict(files),
        partial(predict_with_onnx, files),
    )


def time_update(directory: Path, image_count: int) -> None:
    measure_row(
        f"Update, {image_count} images",
        partial(flcnn_cli.run_json, "update", "sums", directory, "-o", "model", "--force"),
        None,
        lambda: flcnn.load("sums").partial_fit(directory).save("model"),
        None,
        # It writes 135 MB, so its time varies more.
        min_round_count=12,
    )


def export_with_torch() -> None:
    network = torch.nn.Sequential(*torch_reference.load_modules(Path("flcnn-9"))).eval()
    torch.onnx.export(network, (torch.zeros(1, 1, 28, 28),), "torch.onnx", dynamo=False)


def main() -> None:
    flcnn_cli.build_binaries()
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.chdir(scratch_directory)
        os.environ |= {"FLCNN_CACHE": scratch_directory + "/cache", "CUDA_VISIBLE_DEVICES": ""}
        print("| Seconds | Command | Library | Python | Peer |\n|---|---|---|---|---|")
        directories = {image_count: write_class_directories(image_count) for image_count in SIZES}
        for image_count, directory in directories.items():
            time_training(directory, image_count)
        measure_row(
            "Export FLCNN-9",
            partial(flcnn_cli.run_json, "export", "flcnn-9", "-o", "flcnn-9.onnx", "--force"),
            None,
            lambda: flcnn.load("flcnn-9").export("flcnn-9.onnx"),
            export_with_torch,
        )
        files = sorted(directories[SIZES[1]].glob("*/*"))
        time_prediction(files[:1])
        time_prediction(files)
        flcnn.Classifier(verbose=False).partial_fit(
            write_class_directories(100, first_index=4900)
        ).save("sums")
        for image_count, directory in directories.items():
            time_update(directory, image_count)


if __name__ == "__main__":
    main()
