"""Times loading from class directories to resized pixels, against PyTorch's DataLoader.

flcnn's time covers the whole process, with an empty cache. The peers' excludes Python's startup
and imports. The files are in the page cache.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import flcnn_cli
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2.functional import resize

EPOCHS = 3
REPEATS = 3


def load_with_pillow(path: str, side: int, draft: bool) -> torch.Tensor:
    with Image.open(path) as image:
        if draft:
            image.draft("RGB", (side, side))
        resized = image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized))


def load_with_torchvision(path: str, side: int) -> torch.Tensor:
    return resize(decode_image(path, ImageReadMode.RGB), [side, side])


def time_data_loader(
    directory: Path, load: Callable[[str], torch.Tensor], thread_count: int
) -> tuple[float, float]:
    """Returns the seconds until the end of the first and of the last epoch."""
    start_time = time.perf_counter()
    epoch_end_times = []
    images = ImageFolder(str(directory), loader=load)
    loader = DataLoader(
        images, 128, shuffle=True, num_workers=thread_count, persistent_workers=True
    )
    for _ in range(EPOCHS):
        assert sum(len(batch) for batch, _ in loader) == len(images)
        epoch_end_times.append(time.perf_counter() - start_time)
    return epoch_end_times[0], epoch_end_times[-1]


def time_binary(binary: str, *arguments: object, is_cache_empty: bool = True) -> float:
    if is_cache_empty:
        shutil.rmtree(os.environ["FLCNN_CACHE"], ignore_errors=True)
    start_time = time.perf_counter()
    flcnn_cli.run_binary(binary, *arguments)
    return time.perf_counter() - start_time


def compare_loaders(directory: Path, side: int, thread_count: int) -> None:
    loaders = {
        "Pillow": partial(load_with_pillow, side=side, draft=False),
        "Pillow, draft mode": partial(load_with_pillow, side=side, draft=True),
        "torchvision": partial(load_with_torchvision, side=side),
    }
    load = partial(time_binary, "flcnn-probe", "load", thread_count, directory, side)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in ["flcnn", *loaders]}
    for _ in range(REPEATS):
        times["flcnn"].append((load(1), load(EPOCHS)))
        for name, loader in loaders.items():
            times[name].append(time_data_loader(directory, loader, thread_count))
    best = {name: np.min(runs, axis=0) for name, runs in times.items()}
    for name, (first, last) in best.items():
        print(f"{side} px, {name}: first epoch {first:.2f} s, {EPOCHS} epochs {last:.2f} s")
    first, last = np.min([best[name] for name in loaders], axis=0) / best["flcnn"]
    print(
        f"{side} px: {first:.2f}x and {last:.2f}x;",
        f"from the cache {load(1, is_cache_empty=False):.2f} s",
    )


def measure_scaling(directory: Path, scratch_directory: Path, thread_count: int) -> None:
    """Compares the directory with ten different crops of each of its images."""
    for path in sorted(directory.glob("*/*.jpg")):
        with Image.open(path) as image:
            for crop in range(10):
                left, top = image.width * (crop % 5) // 25, image.height * (crop // 5) // 5
                cropped = image.crop(
                    (left, top, left + image.width * 4 // 5, top + image.height * 4 // 5)
                )
                for name in ["ten", "one"] if crop == 0 else ["ten"]:
                    (scratch_directory / name / path.parent.name).mkdir(parents=True, exist_ok=True)
                    cropped.save(
                        scratch_directory / name / path.parent.name / f"{crop}-{path.name}",
                        quality=90,
                    )
    jobs: dict[str, Callable[[Path], float]] = {
        "loading": lambda data: time_binary("flcnn-probe", "load", thread_count, data, 64, 1),
        "check": lambda data: time_binary("flcnn", "check", data, "--threads", thread_count),
    }
    for name, job in jobs.items():
        one, ten = np.min(
            [
                [job(scratch_directory / "one"), job(scratch_directory / "ten")]
                for _ in range(REPEATS)
            ],
            0,
        )
        print(f"{name}: {one:.2f} s, and {ten:.2f} s for ten times the files: {ten / one:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="class directories of JPEG files")
    parser.add_argument("--sides", type=int, nargs="*", default=[64, 224])
    parser.add_argument("--threads", dest="thread_count", type=int, default=os.cpu_count())
    parser.add_argument("--grow", action="store_true", help="also time ten times the files")
    arguments = parser.parse_args()
    flcnn_cli.build_binaries()
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["FLCNN_CACHE"] = str(Path(scratch_directory) / "cache")
        for side in arguments.sides:
            compare_loaders(arguments.directory, side, arguments.thread_count)
        if arguments.grow:
            measure_scaling(arguments.directory, Path(scratch_directory), arguments.thread_count)


if __name__ == "__main__":
    main()
